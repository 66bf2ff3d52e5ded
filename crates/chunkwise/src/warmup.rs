//! Compiling a model's kernels ahead of its first request.

use chunkwise_cuda::runtime::{DeviceHandle, load_all};
use chunkwise_cuda::{Gpu, kernels_of};

use crate::{Device, Result, WarmupOptions};

/// Compiles and loads every kernel that a model's calls choose among on `device`, whatever their
/// lengths and batch sizes, and returns how many those are. It runs nothing, and allocates no tensor.
///
/// Kernels come from the cache on disk where they can, and the rest are compiled in parallel. A cache
/// that cannot be written is no error. The CPU has nothing to compile.
///
/// # Errors
/// A size or type that no call would accept is refused by name. A GPU needs its driver and NVRTC.
///
/// # Example
/// ```
/// use chunkwise::{AttentionVariant, Device, WarmupOptions, warmup};
///
/// let mut model = WarmupOptions::default();
/// (model.variant, model.key_heads) = (AttentionVariant::Kda, 32);
/// assert_eq!(warmup(&model, Device::Cpu)?, 0);
/// # Ok::<(), chunkwise::Error>(())
/// ```
pub fn warmup(model: &WarmupOptions, device: Device) -> Result<usize> {
    chunkwise_core::warmup::validate(model)?;
    let gpu = match device {
        Device::Cpu => return Ok(0),
        Device::Cuda(ordinal) => DeviceHandle::get(ordinal)?,
    };
    let kernels = kernels_of(model, gpu.facts())?;
    load_all(gpu, &kernels)?;
    Ok(kernels.len())
}
