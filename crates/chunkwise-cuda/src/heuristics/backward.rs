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

/// The most warpgroups in a block of the scans, each of which has one tile of value columns. A block
/// of one takes less time for a chunk. Any width gives the same bits.
pub(crate) fn widest_scan(inputs: &AttentionInputs, value_tiles: usize, facts: Facts) -> usize {
    let tiles = inputs.sequences.count.saturating_mul(inputs.value_heads * value_tiles);
    match value_tiles {
        _ if tiles <= facts.sm_count as usize / 2 => 1,
        ..=3 => value_tiles,
        _ => 2,
    }
}

/// Whether the sweep is faster than the forward scan and the gradients' kernel.
pub(crate) fn sweep_pays(inputs: &AttentionInputs, facts: Facts) -> bool {
    // The sweep lasts as long as its longest sequence. Only the GPU knows packed sequences'
    // lengths, so those need more blocks to be safe.
    let unevenness = if inputs.sequences.offsets.is_some() { 3 } else { 1 };
    let blocks = inputs.sequences.count * inputs.value_heads;
    !inputs.batch_invariant && 2 * blocks >= unevenness * facts.sm_count as usize
}
