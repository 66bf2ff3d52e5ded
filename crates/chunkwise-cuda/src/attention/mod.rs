//! Linear attention on the GPU.

mod backward;
mod chunked;
pub(crate) mod decode;
pub(crate) mod decode_mma;
mod gates;
mod general;
mod hopper;
mod hopper_channels;
mod journaled;
pub(crate) mod lengths;
mod padding;
mod params;
mod prefill;
mod recurrent;
mod rewrite;
mod rows;
mod schedule;
mod ssd;
mod tf32;

use chunkwise_core::attention::{AttentionBackwardProblem, AttentionProblem};
use chunkwise_core::{Backend, Error, Plan, Result};

use self::decode::Decode;
use self::decode_mma::DecodeMma;
use self::lengths::{ByLength, Lengths, decoded_lengths};
use self::prefill::prefill;
use crate::heuristics::decode::tensor_cores_pay;
use crate::{Arch, Cuda, Kernel};

/// Kernels number the slices of all heads in 32 bits.
const MAX_HEADS: usize = 1 << 24;

impl Backend<AttentionProblem> for Cuda<'_> {
    fn plan<'s>(self, problem: &AttentionProblem) -> Result<Box<dyn Plan<AttentionProblem> + 's>>
    where
        Self: 's,
    {
        let inputs = &problem.inputs;
        if inputs.value_heads > MAX_HEADS {
            let expected = format!("[B, T, HV, V] with HV up to {MAX_HEADS} on a GPU");
            return Err(Error::shape("v", expected, inputs.v.shape()));
        }
        if inputs.journal.is_some() {
            return journaled::plan(self, problem);
        }
        let decoded = decoded_lengths(inputs);
        Ok(match decoded.and_then(|lengths| decoding(self, problem, lengths)) {
            Some(short) if decoded == Some(Lengths::Short) => {
                Box::new(ByLength { long: prefill(self, problem, Lengths::Long), short })
            }
            Some(decode) => decode,
            None => prefill(self, problem, Lengths::All),
        })
    }
}

impl Backend<AttentionBackwardProblem> for Cuda<'_> {
    fn plan<'s>(
        self,
        problem: &AttentionBackwardProblem,
    ) -> Result<Box<dyn Plan<AttentionBackwardProblem> + 's>>
    where
        Self: 's,
    {
        if rewrite::has_options(&problem.inputs.forward) {
            return match ssd::Backward::new(self, problem)? {
                Some(plan) => Ok(Box::new(plan)),
                None => rewrite::backward(self, problem),
            };
        }
        Ok(Box::new(backward::Pass::new(self, problem, 1)?))
    }
}

/// The plan of a decoding kernel for those sequences, if one can take them.
fn decoding<'g>(
    cuda: Cuda<'g>,
    problem: &AttentionProblem,
    lengths: Lengths,
) -> Option<Box<dyn Plan<AttentionProblem> + 'g>> {
    let on_tensor_cores = tensor_cores_pay(&problem.inputs, cuda.gpu.facts());
    let mma = on_tensor_cores.then(|| DecodeMma::new(cuda, problem, lengths)).flatten();
    Some(match mma.filter(|plan| plan.report().tuned) {
        Some(plan) => Box::new(plan),
        None => Box::new(Decode::new(cuda, problem, lengths)?),
    })
}

pub(crate) fn catalogue(arch: Arch) -> Vec<Kernel> {
    let mut kernels: Vec<Kernel> = recurrent::catalogue().chain(decode::catalogue()).collect();
    kernels.extend(decode_mma::catalogue());
    kernels.extend(general::catalogue(arch));
    kernels.extend(schedule::catalogue(arch));
    kernels.extend(tf32::catalogue(arch));
    kernels.extend(backward::catalogue(arch));
    kernels.extend(rewrite::catalogue());
    if arch == Arch::HOPPER {
        kernels.extend(ssd::catalogue());
        kernels.extend(hopper::catalogue());
        kernels.extend(hopper_channels::catalogue());
    }
    kernels
}
