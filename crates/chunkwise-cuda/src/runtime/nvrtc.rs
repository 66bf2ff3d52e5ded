//! NVRTC, which compiles CUDA C++ to machine code with neither a toolkit nor a GPU.

use std::ffi::{CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr::null_mut;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::{env, fmt};

use chunkwise_core::{Error, Result};
use libloading::Library;

use super::locate::{OVERRIDE, entries, library_folders, library_names};
use crate::{Arch, CONFIG_HEADER, Kernel, SOURCES};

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

/// The loaded compiler.
pub struct Nvrtc {
    path: PathBuf,
    version: (c_int, c_int),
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
            return Self::load(file.as_ref().unwrap_or(&given)).map_err(|_| {
                Error::Unavailable(format!("{OVERRIDE} is {given:?}, where no NVRTC can be loaded"))
            });
        }
        let bare = || names.iter().map(PathBuf::from);
        let installed = std::iter::once_with(library_folders).flatten().flat_map(|x| within(&x));
        let mut candidates = bare()
            .filter(|name| is_loaded(name))
            .chain(installed.filter(|file| file.exists()))
            .chain(bare());
        candidates.find_map(|path| Self::load(&path).ok()).ok_or_else(|| {
            Error::Unavailable(format!(
                "NVRTC ({}) was not found; install it with `pip install nvidia-cuda-nvrtc` \
                 (`nvidia-cuda-nvrtc-cu12` for a CUDA 12 driver), or set {OVERRIDE} to its path",
                names.join(" or ")
            ))
        })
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
            let create = *library.get("nvrtcCreateProgram")?;
            let compile = *library.get("nvrtcCompileProgram")?;
            let destroy = *library.get("nvrtcDestroyProgram")?;
            let log =
                (*library.get("nvrtcGetProgramLogSize")?, *library.get("nvrtcGetProgramLog")?);
            let cubin = (*library.get("nvrtcGetCUBINSize")?, *library.get("nvrtcGetCUBIN")?);
            libraries.push(library);
            let path = path.to_owned();
            Ok(Self { path, version, create, compile, destroy, log, cubin, _libraries: libraries })
        }
    }

    /// Its major and minor version.
    pub fn version(&self) -> (i32, i32) {
        self.version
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
        let config = kernel.config(arch);
        let files = SOURCES.iter().copied().chain(kernel.own_source());
        let files = files.chain([(CONFIG_HEADER, config.as_str())]);
        let (names, sources): (Vec<_>, Vec<_>) = files.map(|(x, y)| (text(x), text(y))).unzip();
        let main = text(&format!("#include \"{}\"\n", kernel.path));
        let options = Self::options(arch).map(|option| text(&option));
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
