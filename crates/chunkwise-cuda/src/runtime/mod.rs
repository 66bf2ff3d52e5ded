//! The real GPU: the driver and NVRTC, both found at run time, and the kernel cache.

mod ahead;
mod cache;
mod context;
mod current;
mod device;
mod driver;
mod launch;
mod locate;
mod memory;
mod nvrtc;

pub use ahead::{fill_cache, load_all};
pub use cache::{cache_folder, compile_log};
pub use context::DeviceHandle;
pub use device::Description;
pub use driver::{device_count, driver_version};
pub use locate::add_package_folders;
pub use memory::DeviceBuffer;
pub use nvrtc::{Compiled, Nvrtc};
