//! Linear attention on the GPU.

mod backward;
mod chunked;
pub(crate) mod decode;
mod division;
mod general;
mod hopper;
mod params;
mod recurrent;
mod rows;
mod split;

use chunkwise_core::attention::AttentionProblem;
use chunkwise_core::{Backend, Error, Plan, Result};

use self::chunked::Chunked;
use self::decode::Decode;
use self::general::General;
use self::hopper::Hopper;
use self::recurrent::Recurrent;
use crate::{Arch, Cuda, Kernel, copy};

/// Kernels number the slices of all heads in 32 bits.
const MAX_HEADS: usize = 1 << 24;

impl Backend<AttentionProblem> for Cuda<'_> {
    fn plan<'s>(self, problem: AttentionProblem) -> Result<Box<dyn Plan + 's>>
    where
        Self: 's,
    {
        let inputs = &problem.inputs;
        if inputs.value_heads > MAX_HEADS {
            let expected = format!("[B, T, HV, V] with HV up to {MAX_HEADS} on a GPU");
            return Err(Error::shape("v", expected, inputs.v.shape()));
        }
        // The choice of a kernel changes bits, so a batch-invariant call ignores the lengths.
        if !inputs.batch_invariant
            && let Some(decode) = Decode::new(self, &problem)
        {
            return Ok(Box::new(decode));
        }
        let sequences = &inputs.sequences;
        let is_decode = sequences.batch * sequences.tokens <= sequences.count;
        if (inputs.batch_invariant || !is_decode) && chunked::takes(inputs) {
            let facts = self.gpu.facts();
            return Ok(if hopper::takes(inputs, facts) {
                Box::new(Chunked::new(self, Hopper, problem))
            } else {
                Box::new(Chunked::new(self, General::new(inputs, facts), problem))
            });
        }
        Ok(Box::new(Recurrent { cuda: self, problem }))
    }
}

pub(crate) fn catalogue(arch: Arch) -> Vec<Kernel> {
    let mut kernels: Vec<Kernel> = recurrent::catalogue().chain(decode::catalogue()).collect();
    kernels.extend(general::catalogue(arch).chain([copy::kernel()]));
    kernels.extend(split::catalogue());
    kernels.extend(backward::catalogue(arch));
    if arch == Arch::HOPPER {
        kernels.extend(hopper::catalogue());
    }
    kernels
}
