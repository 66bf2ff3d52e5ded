//! A layer's decoding step: one launch where a cluster can hold a key head, and else three stages.

mod fused;
mod fused_mma;

use chunkwise_core::step::{Stages, StepProblem};
use chunkwise_core::{Backend, Plan, Result};

use self::fused::Fused;
use self::fused_mma::FusedMma;
use crate::{Arch, Cuda, Kernel};

/// A thread keeps the taps of three channels in registers.
const MAX_TAPS: usize = 4;

pub(crate) fn catalogue(arch: Arch) -> Vec<Kernel> {
    [fused::catalogue(arch), fused_mma::catalogue(arch)].concat()
}

impl Backend<StepProblem> for Cuda<'_> {
    fn plan<'s>(self, problem: &StepProblem) -> Result<Box<dyn Plan<StepProblem> + 's>>
    where
        Self: 's,
    {
        // The choice of a kernel changes bits, and it depends on the size of the batch.
        let inputs = &problem.inputs;
        if !inputs.attention.batch_invariant
            && inputs.conv.width <= MAX_TAPS
            && inputs.is_per_head()
        {
            if let Some(plan) = Fused::new(self, problem) {
                return Ok(Box::new(plan));
            }
            if let Some(plan) = FusedMma::new(self, problem) {
                return Ok(Box::new(plan));
            }
        }
        Ok(Box::new(Stages::new(self, problem)?))
    }
}
