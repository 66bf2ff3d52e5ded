//! NVRTC, which compiles CUDA C++ to machine code with neither a toolkit nor a GPU.

use std::ffi::{CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr::null_mut;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::{env, fmt};

use chunkwise_core::{Error, Result};
use libloading::Library;

use super::locate::{OVERRIDE, entries, library_folders, library_names};
use crate::sources::files_of;
use crate::{Arch, Kernel};

type Program = *mut c_void;
type Strings = *const *const c_char;
type GetSize = unsafe extern "C" fn(Program, *mut usize) -> c_int;
type GetBytes = unsafe extern "C" fn(Program, *mut u8) -> c_int;
type Create = unsafe extern "C" fn(
    *mut Program,
    *const c_char,
    *const c_char,
    c_int,
    Strings,
    Strings,
) -> c_int;

/// The oldest that is tested, and that a supported torch brings. 12.1 serialises the `wgmma`s of the
/// main attention kernel, and 12.0 rejects `st.async`.
const OLDEST: (c_int, c_int) = (12, 6);
const INSTALL: &str =
    "`pip install -U nvidia-cuda-nvrtc` (`nvidia-cuda-nvrtc-cu12` for a CUDA 12 driver)";

/// The loaded compiler.
pub struct Nvrtc {
    path: PathBuf,
    version: (c_int, c_int),
    /// The architectures that it can name.
    archs: Vec<Arch>,
    create: Create,
    compile: unsafe extern "C" fn(Program, c_int, Strings) -> c_int,
    destroy: unsafe extern "C" fn(*mut Program) -> c_int,
    log: (GetSize, GetBytes),
    cubin: (GetSize, GetBytes),
    _libraries: Vec<Library>,
}

/// A compiled kernel.
pub struct Compiled {
    /// Its machine code.
    pub cubin: Vec<u8>,
    /// The compiler's warnings, and its count of registers and spills.
    pub log: String,
}

impl Nvrtc {
    /// The compiler, or why there is none. A failed search is repeated on the next call.
    pub fn get() -> Result<&'static Self> {
        static FOUND: OnceLock<Nvrtc> = OnceLock::new();
        // A second search would take the first one's library for the process's own, and keep it
        // without its built-ins.
        static SEARCH: Mutex<()> = Mutex::new(());
        let _alone = SEARCH.lock().unwrap_or_else(PoisonError::into_inner);
        match FOUND.get() {
            Some(nvrtc) => Ok(nvrtc),
            None => Self::find().map(|nvrtc| FOUND.get_or_init(|| nvrtc)),
        }
    }

    fn find() -> Result<Self> {
        let names = library_names();
        let within = |folder: &Path| names.iter().map(|name| folder.join(name)).collect::<Vec<_>>();
        if let Some(given) = env::var_os(OVERRIDE).filter(|given| !given.is_empty()) {
            let given = PathBuf::from(given);
            let file = within(&given).into_iter().find(|file| file.exists());
            let nvrtc = Self::load(file.as_ref().unwrap_or(&given)).map_err(|_| {
                Error::Unavailable(format!("{OVERRIDE} is {given:?}, where no NVRTC can be loaded"))
            });
            return nvrtc?.unless_too_old();
        }
        let bare = || names.iter().map(PathBuf::from);
        let installed = std::iter::once_with(library_folders).flatten().flat_map(|x| within(&x));
        let candidates = bare()
            .filter(|name| is_loaded(name))
            .chain(installed.filter(|file| file.exists()))
            .chain(bare());
        let mut refusal = None;
        for nvrtc in candidates.filter_map(|path| Self::load(&path).ok()) {
            match nvrtc.unless_too_old() {
                Ok(nvrtc) => return Ok(nvrtc),
                Err(error) => refusal = refusal.or(Some(error)),
            }
        }
        Err(refusal.unwrap_or_else(|| {
            Error::Unavailable(format!(
                "NVRTC ({}) was not found; install it with {INSTALL}, or set {OVERRIDE} to its path",
                names.join(" or ")
            ))
        }))
    }

    fn unless_too_old(self) -> Result<Self> {
        let (major, minor) = OLDEST;
        if self.version < OLDEST {
            return Err(self.refusal(format_args!("is older than {major}.{minor}")));
        }
        Ok(self)
    }

    fn refusal(&self, why: fmt::Arguments<'_>) -> Error {
        Error::Unavailable(format!(
            "{self} {why}; install a newer one with {INSTALL}, and set {OVERRIDE} to its folder"
        ))
    }

    /// The architecture to compile for, so that the code runs on `arch`.
    pub fn target(&self, arch: Arch) -> Result<Arch> {
        nearest(&self.archs, arch)
            .ok_or_else(|| self.refusal(format_args!("cannot compile for {arch}")))
    }

    fn load(path: &Path) -> Result<Self, libloading::Error> {
        // NVRTC opens its built-ins by bare name, which finds them only if they are loaded already.
        let builtins = path.parent().map(|folder| entries(folder, "libnvrtc-builtins.so."));
        // SAFETY: NVIDIA's libraries are safe to load, and the signatures are those of `nvrtc.h`.
        // The functions stay valid because `_libraries` keeps the library loaded.
        unsafe {
            let builtins = builtins.iter().flatten().filter_map(|file| Library::new(file).ok());
            let mut libraries: Vec<Library> = builtins.collect();
            let library = Library::new(path)?;
            let mut version = (0, 0);
            type Version = unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int;
            library.get::<Version>("nvrtcVersion")?(&mut version.0, &mut version.1);
            type GetInts = unsafe extern "C" fn(*mut c_int) -> c_int;
            let mut count = 0;
            library.get::<GetInts>("nvrtcGetNumSupportedArchs")?(&mut count);
            let mut archs = vec![0; count as usize];
            library.get::<GetInts>("nvrtcGetSupportedArchs")?(archs.as_mut_ptr());
            let archs = archs.into_iter().map(|arch| Arch(arch.cast_unsigned())).collect();
            let create = *library.get("nvrtcCreateProgram")?;
            let compile = *library.get("nvrtcCompileProgram")?;
            let destroy = *library.get("nvrtcDestroyProgram")?;
            let log =
                (*library.get("nvrtcGetProgramLogSize")?, *library.get("nvrtcGetProgramLog")?);
            let cubin = (*library.get("nvrtcGetCUBINSize")?, *library.get("nvrtcGetCUBIN")?);
            libraries.push(library);
            let path = path.to_owned();
            Ok(Self {
                path,
                version,
                archs,
                create,
                compile,
                destroy,
                log,
                cubin,
                _libraries: libraries,
            })
        }
    }

    /// Its major and minor version.
    pub fn version(&self) -> (i32, i32) {
        self.version
    }

    /// The size of its library, which tells patch releases apart where the file's path is known.
    pub(super) fn file_bytes(&self) -> u64 {
        self.path.metadata().map_or(0, |file| file.len())
    }

    pub(super) fn options(arch: Arch) -> [String; 5] {
        let target = format!("--gpu-architecture={arch}");
        let fixed = ["--std=c++17", "--device-as-default-execution-space", "--ptxas-options=-v"];
        let [a, b, c] = fixed.map(str::to_owned);
        [target, a, b, c, "--generate-line-info".to_owned()]
    }

    /// Compiles a kernel for `arch`.
    pub fn compile(&self, kernel: &Kernel, arch: Arch) -> Result<Compiled> {
        let text = |text: &str| CString::new(text).expect("kernel sources have no NUL");
        let pointers = |texts: &[CString]| texts.iter().map(|x| x.as_ptr()).collect::<Vec<_>>();
        let files = files_of(kernel, arch);
        let (names, sources): (Vec<_>, Vec<_>) =
            files.iter().map(|(name, source)| (text(name), text(source))).unzip();
        let main = text(&format!("#include \"{}\"\n", kernel.path));
        let options = Self::options(self.target(arch)?).map(|option| text(&option));
        let (mut program, count) = (null_mut(), names.len() as c_int);
        // SAFETY: each array holds as many NUL-terminated strings as is said, each buffer has the
        // size that NVRTC asked for, and the program is destroyed last.
        let (status, cubin, log) = unsafe {
            let (sources, names) = (pointers(&sources), pointers(&names));
            let (main, name) = (main.as_ptr(), c"main.cu".as_ptr());
            if (self.create)(&mut program, main, name, count, sources.as_ptr(), names.as_ptr()) != 0
            {
                return Err(Error::Runtime(format!("{self} cannot start compiling {kernel}")));
            }
            let status =
                (self.compile)(program, options.len() as c_int, pointers(&options).as_ptr());
            let fetch = |(get_size, get_bytes): (GetSize, GetBytes)| {
                let mut size = 0;
                get_size(program, &mut size);
                let mut bytes = vec![0; size];
                if size > 0 {
                    get_bytes(program, bytes.as_mut_ptr());
                }
                bytes
            };
            let results = (status, fetch(self.cubin), fetch(self.log));
            (self.destroy)(&mut program);
            results
        };
        let log = String::from_utf8_lossy(&log).trim_end_matches('\0').to_owned();
        if status != 0 || cubin.is_empty() {
            return Err(Error::Runtime(format!(
                "{self} cannot compile {kernel} for {arch}:\n{log}"
            )));
        }
        Ok(Compiled { cubin, log })
    }
}

/// Machine code runs on the GPUs of its major version whose minor version is no lower. That of an
/// embedded GPU, which is sm_87 or sm_101, runs on no other.
fn nearest(known: &[Arch], arch: Arch) -> Option<Arch> {
    let runs =
        |x: &Arch| *x == arch || x.0 / 10 == arch.0 / 10 && *x < arch && !matches!(x.0, 87 | 101);
    known.iter().copied().filter(runs).max()
}

impl fmt::Display for Nvrtc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "NVRTC {}.{} ({})", self.version.0, self.version.1, self.path.display())
    }
}

/// Whether the process holds this library already, as it does once torch is imported.
#[cfg(target_os = "linux")]
fn is_loaded(name: &Path) -> bool {
    use libloading::os::unix::{Library, RTLD_LAZY};
    const RTLD_NOLOAD: c_int = 4;
    // SAFETY: with this flag nothing is loaded, so no initialiser runs.
    unsafe { Library::open(Some(name), RTLD_LAZY | RTLD_NOLOAD).is_ok() }
}

#[cfg(not(target_os = "linux"))]
fn is_loaded(_: &Path) -> bool {
    false
}

#[cfg(test)]
mod tests {
    use std::thread;
    use std::time::Duration;

    use super::*;

    #[test]
    fn an_unknown_architecture_takes_the_nearest_that_runs_on_it() {
        let known = [80, 86, 87, 89, 90, 100, 101, 120].map(Arch);
        let targets =
            [86, 88, 90, 103, 110, 121, 130].map(|arch| nearest(&known, Arch(arch)).map(|x| x.0));
        assert_eq!(targets, [Some(86), Some(86), Some(90), Some(100), None, Some(120), None]);
    }

    #[test]
    fn threads_that_look_for_it_together_can_all_compile() {
        let compile = |n: u64| {
            thread::sleep(Duration::from_millis(n));
            match Nvrtc::get() {
                Ok(nvrtc) => drop(nvrtc.compile(&crate::copy::kernel(), Arch::HOPPER).unwrap()),
                Err(error) => eprintln!("SKIPPED: {error}"),
            }
        };
        thread::scope(|scope| (0..8).for_each(|n| drop(scope.spawn(move || compile(n)))));
    }
}
