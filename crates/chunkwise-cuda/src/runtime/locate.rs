//! Where NVRTC may be installed.

use std::env;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

/// The variable that names the NVRTC library to use, or its folder.
pub(super) const OVERRIDE: &str = "CHUNKWISE_NVRTC";

static PACKAGE_FOLDERS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Names folders of Python packages, such as `site-packages`, in which to look for pip's NVRTC.
pub fn add_package_folders(folders: impl IntoIterator<Item = PathBuf>) {
    PACKAGE_FOLDERS.lock().unwrap_or_else(PoisonError::into_inner).extend(folders);
}

/// The entries of `folder` whose names start with `prefix`, in falling order.
pub(super) fn entries(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let wanted = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    let mut paths: Vec<PathBuf> = wanted.map(|entry| entry.path()).collect();
    paths.sort_by(|a, b| b.cmp(a));
    paths
}

/// The library's file names, newest first, without those too new for the driver to load their code.
pub(super) fn library_names() -> Vec<String> {
    let newest = super::driver_version().map_or(13, |(major, _)| major.min(13));
    (12..=newest).rev().map(|major| format!("libnvrtc.so.{major}")).collect()
}

/// The folders to try, in order: pip's, the CUDA toolkit's, conda's.
pub(super) fn library_folders() -> Vec<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let path = env::var_os("PATH").unwrap_or_default();
    let pythons =
        env::split_paths(&path).filter(|bin| bin.is_absolute() && bin.join("python3").exists());
    let prefixes: Vec<PathBuf> = [variable("VIRTUAL_ENV"), variable("CONDA_PREFIX")]
        .into_iter()
        .flatten()
        .chain(pythons.filter_map(|bin| Some(bin.parent()?.to_owned())))
        .collect();
    let mut packages = PACKAGE_FOLDERS.lock().unwrap_or_else(PoisonError::into_inner).clone();
    let libraries = prefixes.iter().flat_map(|prefix| entries(&prefix.join("lib"), "python3"));
    packages.extend(libraries.map(|library| library.join("site-packages")));
    let pip = packages.iter().flat_map(|packages| entries(&packages.join("nvidia"), "cu"));
    let toolkits = [variable("CUDA_HOME"), variable("CUDA_PATH"), Some("/usr/local/cuda".into())];
    pip.map(|package| package.join("lib"))
        .chain(toolkits.into_iter().flatten().map(|toolkit| toolkit.join("lib64")))
        .chain(variable("CONDA_PREFIX").map(|prefix| prefix.join("lib")))
        .collect()
}
