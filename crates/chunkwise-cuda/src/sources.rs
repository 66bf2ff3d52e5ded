//! The text of the kernels.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::path::Path;
use std::sync::LazyLock;
use std::{env, fs};

use crate::kernel::CONFIG_HEADER;
use crate::{Arch, Kernel};

const EMBEDDED: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/sources.rs"));

/// Every file under `kernels/`, as its path from there and its text.
///
/// A debug build prefers the files in the folder `CHUNKWISE_KERNEL_DIR`, so that a kernel can be
/// edited without a rebuild.
static SOURCES: LazyLock<Vec<(&str, &str)>> = LazyLock::new(|| {
    let folder = env::var_os("CHUNKWISE_KERNEL_DIR").filter(|_| cfg!(debug_assertions));
    let edited = |name| fs::read_to_string(Path::new(folder.as_ref()?).join(name)).ok();
    EMBEDDED.iter().map(|&(name, text)| (name, edited(name).map_or(text, |x| x.leak()))).collect()
});

/// Source files, by path.
pub type Files = BTreeMap<String, Cow<'static, str>>;

/// The text of the file that `kernel` gets when it includes `path`.
pub fn source(kernel: &Kernel, arch: Arch, path: &str) -> Option<Cow<'static, str>> {
    if path == CONFIG_HEADER {
        return Some(kernel.config(arch).into());
    }
    let mut files = kernel.own_source().into_iter().chain(SOURCES.iter().copied());
    files.find(|file| file.0 == path).map(|file| file.1.into())
}

/// The file `root` and all that it includes, directly or not. A file that `read` does not have is
/// left out, for the compiler to report.
pub fn include_closure(root: &str, read: impl Fn(&str) -> Option<Cow<'static, str>>) -> Files {
    let included = |line: &str| {
        Some(line.trim_start().strip_prefix("#include \"")?.split('"').next()?.to_owned())
    };
    let (mut files, mut wanted) = (Files::new(), vec![root.to_owned()]);
    while let Some(path) = wanted.pop() {
        if let Entry::Vacant(entry) = files.entry(path)
            && let Some(text) = read(entry.key())
        {
            wanted.extend(text.lines().filter_map(included));
            entry.insert(text);
        }
    }
    files
}

/// The files that a kernel is compiled from. NVRTC sees no others, so they can key a cache.
pub(crate) fn files_of(kernel: &Kernel, arch: Arch) -> Files {
    include_closure(kernel.path, |path| source(kernel, arch, path))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_closure_holds_what_is_included_and_nothing_else() {
        let files = include_closure("a", |path| match path {
            "a" => Some("#include \"b\"\n#include \"missing\"".into()),
            "b" => Some("#if 1\n  #include \"c\"  // why\n#endif\n#include \"a\"".into()),
            "c" | "unused" => Some("// #include \"unused\"".into()),
            _ => None,
        });
        assert_eq!(Vec::from_iter(files.keys()), ["a", "b", "c"]);
    }
}
