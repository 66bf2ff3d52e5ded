//! How the rows of min-p and of sampling are shared among blocks.

use crate::Facts;

/// A part of fewer 16-byte vectors gains less from another block than the exchange costs. No
/// measurement is recorded.
pub(crate) const MIN_PART_VECS: usize = 512;

/// Three blocks of this size fit a Hopper SM, so some load while others reduce.
pub(crate) const PREFERRED_BLOCK_BYTES: usize = 75 * 1024;

/// An SM runs this many blocks of 256 threads with top-k and top-p, which take 64 registers.
pub(crate) const MAX_CUT_BLOCKS: usize = 4;

/// The vectors of a thread, in a launch of that many `blocks`. A block that has its SM nearly to
/// itself needs more warps to hide latency.
pub(crate) fn vecs_per_thread(blocks: usize, facts: Facts) -> usize {
    if blocks <= 2 * facts.sm_count as usize { 4 } else { 8 }
}

/// The parts of a row before Hopper, given those that would fill the GPU. Sharing a row takes three
/// launches there, so it must gain more than that. It has not been measured.
pub(crate) fn parts_without_clusters(wanted: usize) -> usize {
    if wanted >= 4 { wanted.min(32) } else { 1 }
}

/// The SMs that clusters of that size can occupy. A cluster stays within one GPC, so on an H100
/// those of 4 or more cannot reach all.
pub(crate) fn reached_sms(cluster: usize, facts: Facts) -> usize {
    let all = facts.sm_count as usize;
    if cluster < 4 { all } else { (all * 27).div_ceil(32) }
}

/// The parts that a row keeps when a cut passes over it many times, even if that takes several waves:
/// the slowest rows then set the time. On an H200, a top-p of 0.9 on 128 rows of 151936 f32 takes
/// 68 µs in 8 parts, and 78 µs in 2.
pub(crate) fn short_parts(vecs: usize) -> usize {
    (vecs / 3072).min(8)
}
