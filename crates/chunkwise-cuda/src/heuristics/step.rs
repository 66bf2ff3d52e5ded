//! The choice between the two kernels that make a decoding step one launch.

use chunkwise_core::DType;
use chunkwise_core::attention::AttentionInputs;

use crate::Facts;
use crate::attention::decode_mma;

/// The most blocks of the kernel that gives each head several. One launch saves latency, but moves
/// states more slowly: on an H100 with 32 heads of 128 x 128, it is faster than the stages for 4
/// sequences, and a fifth slower for 16.
pub(crate) fn max_sliced_blocks(facts: Facts) -> usize {
    4 * facts.sm_count as usize
}

/// Fewer blocks at once rewrite f32 states faster, but make the last wave longer. On an H100 with 32
/// heads of 128 x 128, three in place of four gain 1% at a batch of 256, and lose 3% at 64. Drafts
/// need the fourth block for their arithmetic.
pub(crate) fn blocks_per_sm(
    variant: decode_mma::Variant,
    inputs: &AttentionInputs,
    facts: Facts,
) -> usize {
    let blocks = inputs.sequences.count.saturating_mul(inputs.value_heads);
    let is_large = blocks > 40 * facts.sm_count as usize;
    let has_drafts = inputs.sequences.batch * inputs.sequences.tokens > inputs.sequences.count;
    let rewrites = variant.journal.is_none() && variant.state == DType::F32;
    variant.blocks_per_sm().min(if is_large && rewrites && !has_drafts { 3 } else { 4 })
}
