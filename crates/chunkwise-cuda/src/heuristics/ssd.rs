//! How Mamba-2's kernels on Hopper divide their work.

use crate::Facts;

/// The most slices whose dq and dk one block sums. More need fewer partial sums, and fewer fill the GPU
/// at shorter lengths. It must not depend on the batch, since it changes the bits.
pub(crate) const MAX_RUN_SLICES: usize = 16;

/// Whether a block of the scan should take two slices, of which there are that many in all. Two share
/// their loads of q and k and their product, but one gets through a chunk sooner.
pub(crate) fn pairs_slices(slices: usize, facts: Facts) -> bool {
    slices > facts.sm_count as usize
}

/// The blocks that a scan needs at most. With more sequences, a block takes several in turn, and passes
/// over the short ones of a mixed batch at little cost.
pub(crate) fn enough_blocks(facts: Facts) -> usize {
    8 * facts.sm_count as usize
}
