//! The text of the kernels.

use std::path::Path;
use std::sync::LazyLock;
use std::{env, fs};

const EMBEDDED: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/sources.rs"));

/// Every file under `kernels/`, as its path from there and its text.
///
/// A debug build prefers the files in the folder `CHUNKWISE_KERNEL_DIR`, so that a kernel can be
/// edited without a rebuild.
pub static SOURCES: LazyLock<Vec<(&str, &str)>> = LazyLock::new(|| {
    let folder = env::var_os("CHUNKWISE_KERNEL_DIR").filter(|_| cfg!(debug_assertions));
    let edited = |name| fs::read_to_string(Path::new(folder.as_ref()?).join(name)).ok();
    EMBEDDED.iter().map(|&(name, text)| (name, edited(name).map_or(text, |x| x.leak()))).collect()
});
