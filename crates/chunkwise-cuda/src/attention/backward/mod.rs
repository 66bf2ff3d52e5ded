//! The backward pass of linear attention. `kernels/attention/backward/problem.cuh` explains it.

mod buffers;
mod kernels;
mod lists;
mod params;
mod pass;
mod stretches;
mod sums;
mod tiled;

pub(super) use self::pass::Pass;
use crate::{Arch, Kernel};

pub(super) fn catalogue(arch: Arch) -> impl Iterator<Item = Kernel> {
    kernels::samples(arch).into_iter().chain(tiled::samples(arch)).map(|step| step.kernel)
}
