//! A kernel compiled for the host and loaded, and the cache of those under `emulator/` in the
//! kernel cache's folder.

use std::collections::HashMap;
use std::error::Error;
use std::fs;
use std::ops::Range;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{LazyLock, Mutex, OnceLock};

use chunkwise_cuda::runtime::cache_folder;
use chunkwise_cuda::{Arch, Kernel};
use libloading::Library;

use crate::lock::lock;
use crate::sources;

const COMPILER: &str = "g++";
const LIBRARY: &str = "kernel.so";

/// The sanitizers only make the compiler call `include/emulator/instrument.h` at each access. The
/// lines from `-fira-region` on turn off passes that take nearly half of the compile time and gain little.
const OPTIONS: &str = "-std=c++17 -O1 -g1 -I. -shared -fPIC -pipe -fvisibility=hidden \
    -fno-exceptions -fno-rtti -fno-strict-aliasing -fwrapv -ffp-contract=off -fno-math-errno \
    -ftrivial-auto-var-init=pattern -fno-stack-protector -fno-optimize-sibling-calls \
    -fsanitize=thread,alignment,bounds,integer-divide-by-zero -fno-sanitize-recover=all \
    --param=tsan-instrument-func-entry-exit=0 -Werror=frame-larger-than=32768 -Wno-psabi \
    -fira-region=one -fira-algorithm=priority -fno-ivopts -fno-move-loop-invariants \
    -fno-forward-propagate -fno-dse -fno-dce -fno-if-conversion -fno-if-conversion2 \
    -fno-cprop-registers -fno-compare-elim -fno-shrink-wrap -fno-reorder-blocks -fno-tree-sink \
    -fno-combine-stack-adjustments -fno-branch-count-reg -fno-split-wide-types -fno-thread-jumps \
    -Wno-narrowing -fmax-errors=5 -nostdlib -Wl,--no-undefined -lm -lc -lgcc";

/// The arguments of `__launch_bounds__`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct LaunchBounds {
    /// The most threads in a block, or 0 where none is declared.
    pub threads: u32,
    /// The blocks that fit an SM.
    pub blocks: u32,
}

/// A call in a program's code, as the low bits of the address that it returns to.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Site(pub u32);

/// The name and address of each function that a kernel can call in the machine.
pub type Hooks = Vec<(&'static str, *const ())>;

/// A loaded kernel. It stays loaded.
pub struct Program {
    pub entry: unsafe extern "C" fn(params: usize),
    pub bounds: LaunchBounds,
    /// The addresses of its code and constants.
    pub image: Range<usize>,
    path: PathBuf,
    _library: Library,
}

impl Program {
    /// Compiles and loads a kernel, once, and binds the `hooks` that it declares.
    pub fn get(kernel: &Kernel, arch: Arch, hooks: fn() -> Hooks) -> Result<&'static Self, String> {
        type Slot = &'static OnceLock<Result<Program, String>>;
        static LOADED: LazyLock<Mutex<HashMap<(Kernel, Arch), Slot>>> =
            LazyLock::new(Mutex::default);
        let slot: Slot = lock(&LOADED)
            .entry((kernel.clone(), arch))
            .or_insert_with(|| Box::leak(Box::default()));
        let load = || Self::load(compiled(kernel, arch)?, hooks());
        slot.get_or_init(|| load().map_err(|error| error.to_string())).as_ref().map_err(Into::into)
    }

    fn load(path: PathBuf, hooks: Hooks) -> Result<Self, Box<dyn Error>> {
        // SAFETY: `sources::collect` wrote the library's main file, which gives these symbols these
        // types. A hook is a function pointer, and each loading stores the same value in it.
        unsafe {
            let library = Library::new(&path)?;
            for (name, function) in hooks {
                if let Ok(hook) = library.get::<*mut *const ()>(format!("hook_{name}").as_str()) {
                    hook.write(function);
                }
            }
            let [start, end] = library.get::<*const [usize; 2]>("kernel_image")?.read();
            let bounds = library.get::<*const LaunchBounds>("kernel_bounds")?.read();
            let entry = *library.get("kernel_entry")?;
            Ok(Self { entry, bounds, image: start..end, path, _library: library })
        }
    }

    /// The lines of the kernel's own files that a site was inlined from, the innermost first.
    pub fn locate(&self, site: Site) -> String {
        let address =
            format!("{:#x}", site.0.wrapping_sub(self.image.start as u32).wrapping_sub(1));
        let output = Command::new("addr2line").arg("-ie").arg(&self.path).arg(&address).output();
        let text = output.map(|x| String::from_utf8_lossy(&x.stdout).into_owned());
        let text = text.unwrap_or_default();
        let lines = text.lines().filter_map(|line| line.rsplit("./").next()?.split(' ').next());
        let is_stand_in = |line: &str| line.starts_with("ptx/") || line.starts_with("emulator/");
        let own: Vec<_> = lines.filter(|x| !is_stand_in(x) && !x.contains(sources::MAIN)).collect();
        if own.is_empty() { format!("{}+{address}", self.path.display()) } else { own.join(" < ") }
    }
}

fn options() -> Vec<&'static str> {
    let options = OPTIONS.split_whitespace();
    #[cfg(target_arch = "x86_64")]
    let options = {
        let fast = is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        options.chain(["-mfma", "-mf16c"].into_iter().filter(move |_| fast))
    };
    options.collect()
}

/// The path of a kernel's library. An entry is a folder, which appears by rename.
fn compiled(kernel: &Kernel, arch: Arch) -> Result<PathBuf, Box<dyn Error>> {
    let (files, options) = (sources::collect(kernel, arch), options());
    let cache =
        cache_folder().ok_or("there is no cache folder: set CHUNKWISE_CACHE_DIR")?.join("emulator");
    let key = blake3::hash(format!("{files:?} {options:?}").as_bytes());
    let entry = cache.join(format!("{}-{:.24}", kernel.name, key.to_hex()));
    let library = entry.join(LIBRARY);
    if library.exists() {
        return Ok(library);
    }
    fs::create_dir_all(&cache)?;
    let (work, built) = (tempfile::tempdir_in(&cache)?, tempfile::tempdir_in(&cache)?);
    for (path, text) in &files {
        let path = work.path().join(path);
        fs::create_dir_all(path.parent().ok_or("a source has no folder")?)?;
        fs::write(path, text.as_bytes())?;
    }
    let mut command = Command::new(COMPILER);
    command.current_dir(&work).arg(sources::MAIN).arg("-o").arg(built.path().join(LIBRARY));
    command.arg(format!("-fdebug-prefix-map={}=.", work.path().display())).args(options);
    let output = command.output().map_err(|error| format!("{COMPILER} cannot be run: {error}"))?;
    if !output.status.success() {
        let log = String::from_utf8_lossy(&output.stderr);
        return Err(format!("{COMPILER} cannot compile the kernel:\n{log}").into());
    }
    match fs::rename(&built, &entry) {
        // Another process may have been first.
        Err(error) if !library.exists() => Err(error.into()),
        _ => Ok(library),
    }
}
