//! The list of kernel variants, for compiling them without a GPU.

use crate::{Arch, Kernel, attention, conv, copy, norm, partials, projection, sampling, step};

/// The kernels that plans for `arch` choose among. Where an option takes many values, such as a
/// width, it lists the common and the extreme ones.
pub fn catalogue(arch: Arch) -> Vec<Kernel> {
    let mut kernels = Vec::new();
    kernels.extend(attention::catalogue(arch));
    kernels.extend(sampling::catalogue());
    kernels.extend(projection::catalogue(arch));
    kernels.extend(conv::catalogue());
    kernels.extend(norm::catalogue());
    kernels.extend(step::catalogue(arch));
    kernels.extend([copy::kernel(), partials::kernel()]);
    kernels
}
