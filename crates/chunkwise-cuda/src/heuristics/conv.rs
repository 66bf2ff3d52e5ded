//! The convolution's strips, and the lengths at which its kernels change.

use crate::Facts;

/// With fewer tokens, most lanes of the kernel along time would idle. It follows from the warp's size.
pub(crate) const MIN_TOKENS_ALONG_TIME: usize = 32;

/// Up to this many tokens, a sequence is not worth splitting among threads. It covers drafts.
pub(crate) const FEW_TOKENS: usize = 8;

/// The shortest and the longest strip for dense channels. Short strips keep the addresses that are in
/// use at one time close together. On an H100, at 8 x 4096 x 8192 with 4 taps, 16 steps take 364 µs,
/// 32 take 382 and 256 take 394.
pub(crate) fn vector_strip_lens(width: usize) -> [usize; 2] {
    [8, 4 * width.next_power_of_two().max(4)]
}

/// The same where the kernel transposes: one square tile.
pub(crate) const TRANSPOSING_STRIP_LENS: [usize; 2] = [32, 32];

/// The same for any other layout. No measurement is recorded.
pub(crate) const GENERAL_STRIP_LENS: [usize; 2] = [64, 128];

/// The longest strip of the backward pass. No measurement is recorded.
pub(crate) const LONGEST_BACKWARD_STRIP: usize = 256;

/// Tokens per plane of a partial sum that keep the scratch memory near 4% of 16-bit x and d_out.
pub(crate) const TOKENS_PER_PLANE: usize = 24;

/// The strips that fill the GPU: two waves of the 16 warps that an SM holds.
pub(crate) fn enough_strips(facts: Facts) -> usize {
    32 * facts.sm_count as usize
}
