//! Finding the CUDA driver, and turning its status codes into errors.

use std::ffi::CStr;
use std::sync::OnceLock;

use chunkwise_core::{Error, Result};
use cudarc::driver::sys;

const OLDEST_DRIVER: i32 = 12000;

/// Calls a function of the driver, and names it in the error.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::runtime::driver::check(
            stringify!($function),
            cudarc::driver::sys::$function($($argument),*),
        )
    };
}
pub(super) use call;

#[inline]
pub(super) fn check(function: &str, status: sys::CUresult) -> Result<()> {
    if status == sys::CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut text = c"unknown error".as_ptr();
    // SAFETY: a call has returned `status`, so the driver is loaded. It gives a static string or null.
    let text = unsafe {
        let _ = sys::cuGetErrorString(status, &mut text);
        if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
    };
    Err(Error::Runtime(format!(
        "{function} failed: {} ({})",
        text.to_string_lossy(),
        status as u32
    )))
}

fn start() -> Result<i32> {
    // cudarc panics where the library or a function is missing, so look before calling.
    let name = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
    // SAFETY: NVIDIA's driver library is safe to load.
    let library = unsafe { libloading::Library::new(name) };
    let _keep_loaded = std::mem::ManuallyDrop::new(library.map_err(|_| {
        Error::Unavailable(format!("no NVIDIA driver was found ({name} cannot be loaded)"))
    })?);
    let mut version = 0;
    // SAFETY: the driver is present, and every version of it has these two functions.
    unsafe { call!(cuDriverGetVersion(&mut version)).and_then(|()| call!(cuInit(0))) }
        .map_err(|error| Error::Unavailable(format!("the NVIDIA driver cannot start: {error}")))?;
    if version < OLDEST_DRIVER {
        let (major, minor) = split(version);
        let reason = format!("the driver supports CUDA {major}.{minor}, and 12.0 is needed");
        return Err(Error::Unavailable(reason));
    }
    Ok(version)
}

fn split(version: i32) -> (i32, i32) {
    (version / 1000, version % 1000 / 10)
}

/// The newest CUDA that the driver supports, as major and minor, or why there is no driver to use.
pub fn driver_version() -> Result<(i32, i32)> {
    static VERSION: OnceLock<Result<i32>> = OnceLock::new();
    VERSION.get_or_init(start).clone().map(split)
}

/// The number of GPUs.
pub fn device_count() -> Result<usize> {
    driver_version()?;
    let mut count = 0;
    // SAFETY: the driver has started.
    unsafe { call!(cuDeviceGetCount(&mut count))? };
    Ok(count as usize)
}
