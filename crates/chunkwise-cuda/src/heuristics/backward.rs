//! The thresholds of attention's backward pass.

use chunkwise_core::attention::AttentionInputs;

use crate::Facts;

/// How many batch rows of `row_bytes` of scratch memory make a stretch. Cuts between rows cost nothing
/// as long as each stretch fills the GPU, which takes two heads or 8 MiB for each SM, whichever is more.
pub(crate) fn stretch_rows(row_bytes: usize, heads: usize, facts: Facts) -> usize {
    let sm_count = facts.sm_count as usize;
    ((8 << 20) * sm_count / row_bytes).max((2 * sm_count).div_ceil(heads))
}

/// The most scratch memory of one stretch of time, given the bytes of a token's inputs. It is that of
/// 192k tokens, so from 256k tokens on all scratch memory is smaller than the inputs. A GPU with fewer
/// SMs has less memory, and needs fewer tokens to keep it busy.
pub(crate) fn stretch_bytes(token_bytes: usize, facts: Facts) -> usize {
    token_bytes.saturating_mul(1536 * (facts.sm_count as usize).min(128))
}

/// The mean length from which the time of launching twice the blocks is lost in that of the scans.
const MIN_MEAN_TOKENS: usize = 1024;

/// The most warpgroups in a block of the scans, each of which has one tile of value columns. A block
/// of one takes less time for a chunk. Any width gives the same bits.
///
/// Where the scan `can_fuse`, a packed call of long sequences runs these scans only if one sequence has
/// more than its share. That one then decides their time.
pub(crate) fn widest_scan(
    inputs: &AttentionInputs,
    value_tiles: usize,
    can_fuse: bool,
    facts: Facts,
) -> usize {
    let sequences = &inputs.sequences;
    let tiles = sequences.count.saturating_mul(inputs.value_heads * value_tiles);
    let are_long =
        sequences.offsets.is_some() && sequences.tokens / MIN_MEAN_TOKENS >= sequences.count;
    match value_tiles {
        _ if can_fuse && are_long && !inputs.batch_invariant => 1,
        _ if tiles <= facts.sm_count as usize / 2 => 1,
        ..=3 => value_tiles,
        _ => 2,
    }
}

/// The share of the SMs that clusters of that many `blocks` fill. A cluster lies within one GPC, and
/// those have 16 or 18 SMs.
pub(crate) fn cluster_occupancy(blocks: usize) -> f32 {
    if blocks > 2 { 0.9 } else { 1.0 }
}

/// The share of all chunks above which a sequence is cut for the sweep, where `at_once` sequences fill
/// the GPU.
pub(crate) fn max_sweep_share(at_once: f32) -> f32 {
    1.1 / at_once
}

/// The fewest chunks of the mean sequence for which the reverse scan prepares them itself. A block then
/// waits longer for its first chunk.
pub(crate) const MIN_FUSED_CHUNKS: usize = 4;
