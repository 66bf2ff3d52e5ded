//! Compiled kernels on disk, shared between processes.
//!
//! An entry is a checksum and then the machine code, under a name that hashes all that went into
//! it. It appears by rename, so nobody sees half of one. A cache that is missing, read-only, full
//! or damaged only costs a compile.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::{env, fs};

use chunkwise_core::{Error, Result};
use etcetera::BaseStrategy;

use super::Nvrtc;
use crate::sources::files_of;
use crate::{Arch, Kernel};

/// The cache's folder: `CHUNKWISE_CACHE_DIR`, or `chunkwise` in the user's cache folder.
pub fn cache_folder() -> Option<PathBuf> {
    match env::var_os("CHUNKWISE_CACHE_DIR").filter(|folder| !folder.is_empty()) {
        Some(folder) => Some(folder.into()),
        None => Some(etcetera::choose_base_strategy().ok()?.cache_dir().join("chunkwise")),
    }
}

/// A kernel's machine code, from the cache or else compiled and put there.
pub(super) fn cubin(nvrtc: &Nvrtc, kernel: &Kernel, arch: Arch) -> Result<Vec<u8>> {
    let compile = || Ok(nvrtc.compile(kernel, arch)?.cubin);
    match cache_folder() {
        Some(folder) => get_or_make(&folder, &entry_name(nvrtc.version(), kernel, arch), compile),
        None => compile(),
    }
}

/// Leaves a kernel in the cache at `folder`, or fails. Says whether it had to be compiled.
pub(super) fn keep(folder: &Path, nvrtc: &Nvrtc, kernel: &Kernel, arch: Arch) -> Result<bool> {
    let name = entry_name(nvrtc.version(), kernel, arch);
    if read(folder, &name).is_some() {
        return Ok(false);
    }
    let unwritable = |error| {
        Error::Runtime(format!("the kernel cache {} cannot be written: {error}", folder.display()))
    };
    fs::create_dir_all(folder).map_err(unwritable)?;
    publish(folder, &name, &nvrtc.compile(kernel, arch)?.cubin).map_err(unwritable)?;
    Ok(true)
}

/// What NVRTC says when it compiles a kernel. The kernel is compiled only if `logs/` in the cache
/// has no log from the same sources, options and compiler.
pub fn compile_log(nvrtc: &Nvrtc, kernel: &Kernel, arch: Arch) -> Result<String> {
    let compile = || Ok(nvrtc.compile(kernel, arch)?.log.into_bytes());
    let name = format!("{}-{}", nvrtc.file_bytes(), entry_name(nvrtc.version(), kernel, arch));
    let log = match cache_folder() {
        Some(folder) => get_or_make(&folder.join("logs"), &name, compile),
        None => compile(),
    };
    Ok(String::from_utf8_lossy(&log?).into_owned())
}

fn entry_name(compiler: (i32, i32), kernel: &Kernel, arch: Arch) -> String {
    let mut hasher = blake3::Hasher::new();
    hasher.update(format!("{:?}", (compiler, Nvrtc::options(arch), kernel.path)).as_bytes());
    for (path, text) in files_of(kernel, arch) {
        hasher.update(path.as_bytes()).update(&[0]).update(text.as_bytes()).update(&[0]);
    }
    format!("{}-{:.32}.bin", kernel.name, hasher.finalize().to_hex())
}

fn get_or_make(
    folder: &Path,
    name: &str,
    make: impl FnOnce() -> Result<Vec<u8>>,
) -> Result<Vec<u8>> {
    if let Some(code) = read(folder, name) {
        return Ok(code);
    }
    let code = make()?;
    let _ = publish(folder, name, &code);
    Ok(code)
}

fn read(folder: &Path, name: &str) -> Option<Vec<u8>> {
    let entry = fs::read(folder.join(name)).ok()?;
    let (checksum, code) = entry.split_first_chunk::<{ blake3::OUT_LEN }>()?;
    (blake3::hash(code) == *checksum).then(|| code.to_vec())
}

fn publish(folder: &Path, name: &str, code: &[u8]) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let mut builder = tempfile::Builder::new();
    // Leave it to the umask who may read an entry, so that several users can share a folder.
    #[cfg(unix)]
    builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
    let mut file = builder.tempfile_in(folder)?;
    file.write_all(blake3::hash(code).as_bytes())?;
    file.write_all(code)?;
    file.persist(folder.join(name))?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fetch(folder: &Path, fresh: &[u8]) -> Vec<u8> {
        get_or_make(folder, "entry", || Ok(fresh.to_vec())).unwrap()
    }

    #[test]
    fn a_stored_entry_is_not_made_again() {
        let folder = tempfile::tempdir().unwrap();
        assert_eq!(fetch(folder.path(), b"first"), b"first");
        assert_eq!(fetch(folder.path(), b"second"), b"first");
    }

    #[test]
    fn a_damaged_entry_is_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("entry");
        fetch(folder.path(), b"first");
        let whole = fs::read(&path).unwrap();
        let flipped = [&whole[..34], b"?", &whole[35..]].concat();
        for damaged in [&whole[..0], &whole[..10], &whole[..whole.len() - 1], &flipped] {
            fs::write(&path, damaged).unwrap();
            assert_eq!(fetch(folder.path(), b"second"), b"second");
            assert_eq!(fetch(folder.path(), b"third"), b"second");
        }
    }

    #[test]
    fn a_folder_that_cannot_be_written_only_costs_a_compile() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let folder = file.path().join("below a file");
        assert_eq!(fetch(&folder, b"first"), b"first");
        assert_eq!(fetch(&folder, b"second"), b"second");
    }

    #[test]
    fn racing_writers_leave_one_whole_entry() {
        let folder = tempfile::tempdir().unwrap();
        let code = vec![7; 1 << 20];
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| assert!(fetch(folder.path(), &code) == code));
            }
        });
        assert!(fetch(folder.path(), b"other") == code);
        assert_eq!(folder.path().read_dir().unwrap().count(), 1);
    }

    #[test]
    fn the_name_depends_on_source_options_architecture_and_compiler() {
        let file = Kernel::new::<u64>("name", "file.cu").with_source("#include \"config.cuh\"");
        let kernel = |width| file.clone().int("kWidth", width);
        let edited = kernel(4).with_source("#include \"config.cuh\"\nint x;");
        let names = [
            entry_name((13, 0), &edited, Arch::HOPPER),
            entry_name((13, 0), &kernel(4), Arch::HOPPER),
            entry_name((13, 0), &kernel(5), Arch::HOPPER),
            entry_name((13, 0), &kernel(4), Arch::AMPERE),
            entry_name((13, 1), &kernel(4), Arch::HOPPER),
        ];
        assert_eq!(names.iter().collect::<std::collections::HashSet<_>>().len(), names.len());
    }
}
