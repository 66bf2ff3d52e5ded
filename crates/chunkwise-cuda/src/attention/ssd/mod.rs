//! Mamba-2 on Hopper. `kernels/attention/ssd/problem.cuh` has the mathematics.

mod backward;
mod forward;
mod scan;

use chunkwise_core::DType;
use chunkwise_core::attention::{AttentionForm, AttentionInputs};

pub(super) use self::backward::Backward;
pub(super) use self::forward::Forward;
use crate::{Facts, Kernel};

/// Whether the scan can solve a problem, and is needed for its options.
pub(super) fn takes(inputs: &AttentionInputs, facts: Facts) -> bool {
    // The kernels count tokens, sequences and slices in i32, and a chunk reaches past the last token.
    let sizes = 1..=i32::MAX as usize - 128;
    let (sequences, dtype) = (&inputs.sequences, inputs.v.dtype());
    inputs.has_mamba_options()
        && facts.uses_wgmma()
        && !inputs.rule.is_delta()
        && inputs.norm_eps.is_none()
        && inputs.decay.is_none_or(|decay| !decay.per_channel)
        && inputs.form != Some(AttentionForm::Recurrent)
        && dtype != DType::F32
        && [inputs.q.dtype(), inputs.k.dtype()] == [dtype; 2]
        && sizes.contains(&sequences.count)
        && sizes.contains(&sequences.tokens)
        && inputs.value_heads <= 1 << 20
}

pub(super) fn catalogue() -> impl Iterator<Item = Kernel> {
    scan::catalogue().chain(backward::catalogue())
}
