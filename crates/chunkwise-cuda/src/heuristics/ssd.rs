//! How Mamba-2's kernels on Hopper divide their work.

use crate::Facts;

/// The most slices whose dq and dk one block sums. More need fewer partial sums, and fewer fill the GPU
/// at shorter lengths. It must not depend on the batch, since it changes the bits. No other
/// value was measured.
pub(crate) const MAX_RUN_SLICES: usize = 16;

/// Whether a block of the scan should take two slices, of which there are that many in all. Two share
/// their loads of q and k and their product, but one gets through a chunk sooner: on an H200 with
/// heads of 128 x 64, in 1.2 µs against 2.1.
pub(crate) fn pairs_slices(slices: usize, facts: Facts) -> bool {
    slices > facts.sm_count as usize
}

/// Whether two blocks should share each of that many slices, in rows of that many tokens. On an
/// H200, 32768 tokens of 64 heads of 128 x 64 take 449 µs that way. The least length was not measured.
pub(crate) fn shares_slices(slices: usize, tokens: usize, facts: Facts) -> bool {
    slices <= facts.sm_count as usize / 2 && tokens >= 256 && facts.largest_cluster() >= 2
}

/// The share of a sequence's chunks, in 16ths, whose outputs the first of those two blocks computes. It is
/// right if a chunk without outputs takes 0.4 of the time. No other share was measured.
pub(crate) const FIRST_SHARE: u32 = 10;

/// The blocks that a scan needs at most. With more sequences, a block takes several in turn, and passes
/// over the short ones of a mixed batch at little cost.
pub(crate) fn enough_blocks(facts: Facts) -> usize {
    8 * facts.sm_count as usize
}
