//! The backward pass of linear attention. `kernels/attention/backward/problem.cuh` explains it.

mod buffers;
mod kernels;
mod lists;
mod params;
mod pass;
mod stretches;
mod sums;
mod tiled;

use chunkwise_core::attention::AttentionBackwardProblem;
use chunkwise_core::{Backend, Plan, Result};

use self::pass::Pass;
use crate::{Arch, Cuda, Kernel};

pub(super) fn catalogue(arch: Arch) -> impl Iterator<Item = Kernel> {
    kernels::samples(arch).into_iter().chain(tiled::samples(arch)).map(|step| step.kernel)
}

impl Backend<AttentionBackwardProblem> for Cuda<'_> {
    fn plan<'s>(
        self,
        problem: &AttentionBackwardProblem,
    ) -> Result<Box<dyn Plan<AttentionBackwardProblem> + 's>>
    where
        Self: 's,
    {
        if super::rewrite::has_options(&problem.inputs.forward) {
            return match super::ssd::Backward::new(self, problem)? {
                Some(plan) => Ok(Box::new(plan)),
                None => super::rewrite::backward(self, problem),
            };
        }
        Ok(Box::new(Pass::new(self, problem)?))
    }
}
