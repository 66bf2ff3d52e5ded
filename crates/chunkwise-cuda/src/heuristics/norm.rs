//! The blocks of the gated norm.

use crate::Facts;

/// Rows per partial sum that keep the scratch memory near 4% of three 16-bit inputs.
pub(crate) const ROWS_PER_PARTIAL: usize = 16;

/// Up to this width, one warp takes a row in the general kernel. No measurement is recorded.
pub(crate) const MAX_WARP_WIDTH: usize = 512;

/// The blocks of a backward pass that sums the weight's gradient: several waves of them, so that the
/// last ones to finish leave little idle.
pub(crate) fn enough_blocks(threads: usize, facts: Facts) -> usize {
    facts.sm_count as usize * 4096 / threads
}
