//! The choice among the decoding kernels, and what they prefetch.

use chunkwise_core::DType;
use chunkwise_core::attention::AttentionInputs;

use crate::Facts;

/// The most tokens of a short sequence, which the decoding kernels are built for.
pub(crate) const MAX_TOKENS: usize = 8;

/// The most tokens for which a packed call is left to a decoding kernel, however few its sequences.
/// Were they all in one sequence, that would take as long as a prefill kernel's launches on an H100.
pub(crate) const FEW_TOKENS: usize = 24;

/// The most tokens that a decoding kernel risks finding in one sequence, in a call that looks like
/// drafts. That spares a prefill kernel's launches, about 14 µs. Such a sequence would take about
/// 90 µs on an H100.
pub(crate) const SPARE_TOKENS: usize = 64;

/// The rows of a pool's tables that get blocks of their own, where a prefill kernel shares the call
/// and so many rows may be spare. A block takes up to 32. An H100 needs about 1.3 µs for a wave of
/// blocks that find nothing to do.
pub(crate) fn grid_rows(
    rows: usize,
    blocks_per_row: usize,
    blocks_per_sm: usize,
    facts: Facts,
) -> usize {
    let waves = (3 * blocks_per_sm * facts.sm_count as usize).div_ceil(blocks_per_row);
    rows.div_ceil(rows.div_ceil(waves).clamp(1, 32))
}

/// For each SM. On an H100 with heads of 128 x 128, the two kernels are level at about 4.
const MIN_HEAD_TOKENS: usize = 3;

/// Whether the kernel on tensor cores is faster than the one that goes token by token, for a call without a journal.
/// That one starts sooner and moves f32 states at full speed, but it needs more instructions for each
/// token than drafts or 16-bit states leave time for. This one moves such states well only along K.
pub(crate) fn tensor_cores_pay(inputs: &AttentionInputs, facts: Facts) -> bool {
    let tokens = inputs.sequences.batch * inputs.sequences.tokens;
    let has_narrow_states = inputs
        .states
        .source
        .is_some_and(|states| states.dtype() != DType::F32 && states.is_dense_along(2));
    // Where the further tokens must include a prompt, only an `after` table suggests drafts beside it.
    let (count, slots) = (inputs.sequences.count, inputs.states.slots.as_ref());
    let has_drafts = tokens > count
        && (tokens <= count.saturating_mul(MAX_TOKENS) || slots.is_some_and(|x| x.after.is_some()));
    !inputs.batch_invariant
        && (has_drafts || has_narrow_states)
        && tokens.saturating_mul(inputs.value_heads) > MIN_HEAD_TOKENS * facts.sm_count as usize
}

/// Whether a programmatic launch should ask L2 for its states while the kernel before it still runs.
/// That pays if the whole grid is resident: on an H100, with 32 heads of 128 x 128, one sequence takes
/// 3.0 µs in place of 3.8, but 16 take 26.0 in place of 25.6.
pub(crate) fn prefetches(blocks: usize, blocks_per_sm: usize, facts: Facts) -> bool {
    blocks <= blocks_per_sm * facts.sm_count as usize
}
