//! Linear attention on the GPU.

mod backward;
mod division;
mod general;
mod hopper;
mod params;
mod recurrent;

use chunkwise_core::attention::AttentionProblem;
use chunkwise_core::{Backend, Error, Plan, Result};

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
        let sequences = &inputs.sequences;
        let is_decode = sequences.batch * sequences.tokens <= sequences.count;
        if !is_decode && hopper::takes(inputs, self.gpu.facts()) {
            return Ok(Box::new(Hopper::new(self, problem)));
        }
        if !is_decode && general::takes(inputs) {
            return Ok(Box::new(General::new(self, problem)));
        }
        Ok(Box::new(Recurrent { cuda: self, problem }))
    }
}

pub(crate) fn catalogue(arch: Arch) -> Vec<Kernel> {
    let mut kernels: Vec<Kernel> = recurrent::catalogue().collect();
    kernels.extend(general::catalogue(arch).chain([copy::kernel()]));
    if arch == Arch::HOPPER {
        kernels.extend(hopper::catalogue());
    }
    kernels
}
