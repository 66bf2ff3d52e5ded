//! Mamba-2 on Hopper. `kernels/attention/ssd/problem.cuh` has the mathematics.

mod backward;
mod forward;
mod scan;

pub(super) use self::backward::Backward;
pub(super) use self::forward::Forward;
pub(super) use self::scan::takes;
use crate::Kernel;

pub(super) fn catalogue() -> impl Iterator<Item = Kernel> {
    scan::catalogue().chain(backward::catalogue())
}
