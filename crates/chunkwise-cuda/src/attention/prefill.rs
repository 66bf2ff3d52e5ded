//! The choice of a prefill kernel.

use chunkwise_core::Plan;
use chunkwise_core::attention::{AttentionForm, AttentionProblem};

use super::chunked::{self, Chunked};
use super::general::{self, General};
use super::hopper::{self, Hopper};
use super::hopper_channels::HopperChannels;
use super::lengths::Lengths;
use super::recurrent::Recurrent;
use super::ssd;
use super::tf32::Tf32;
use crate::Cuda;

/// The plan for the sequences that the decoding kernel does not take.
pub(super) fn prefill<'g>(
    cuda: Cuda<'g>,
    problem: &AttentionProblem,
    lengths: Lengths,
) -> Box<dyn Plan<AttentionProblem> + 'g> {
    let (inputs, facts) = (&problem.inputs, cuda.gpu.facts());
    if ssd::takes(inputs, facts) {
        return Box::new(ssd::Forward::new(cuda, problem, lengths));
    }
    let sequences = &inputs.sequences;
    // The choice of a kernel changes bits, so a batch-invariant call ignores its size.
    let one_token_each = lengths == Lengths::All
        && !inputs.batch_invariant
        && sequences.batch * sequences.tokens <= sequences.count;
    if one_token_each || inputs.form == Some(AttentionForm::Recurrent) {
        Box::new(Recurrent { cuda, lengths })
    } else if !chunked::takes(inputs) || !general::takes(inputs) {
        match Tf32::new(cuda, problem, lengths) {
            Some(plan) => Box::new(plan),
            None => Box::new(Recurrent { cuda, lengths }),
        }
    } else if hopper::takes(problem, facts) {
        Box::new(Chunked::new(cuda, Hopper { value_dim: inputs.value_dim }, problem, lengths))
    } else if let Some(kernel) = HopperChannels::new(inputs, facts) {
        Box::new(Chunked::new(cuda, kernel, problem, lengths))
    } else {
        Box::new(Chunked::new(cuda, General::new(inputs, facts), problem, lengths))
    }
}
