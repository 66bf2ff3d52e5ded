//! How rows are shared among blocks. The kernels' results do not depend on it.

use chunkwise_core::sampling::fraction_bits;
use chunkwise_core::{Error, Result, Strided};

use crate::heuristics::sampling::{
    self as heuristics, MAX_CUT_BLOCKS, MIN_PART_VECS, PREFERRED_BLOCK_BYTES,
};
use crate::params::TensorParam;
use crate::{Arch, Cuda, Facts, Kernel, Launch};

const VEC_BYTES: usize = 16;
const MAX_THREADS: usize = 512;
/// `kBatch` in `kernels/sampling/rows.cuh`.
const BATCH: usize = 4;
const ROWS_PER_LAUNCH: usize = 1 << 24;

/// The size of `CutShared` in `kernels/sampling/histogram.cuh` for a kernel with top-k and top-p, and
/// else that of `TeamShared` in `team.cuh`.
pub(super) fn header_bytes(cuts: bool) -> usize {
    if cuts { 7168 } else { 640 }
}

/// The largest power of two up to `limit`, or 1.
fn power_within(limit: usize) -> usize {
    1 << limit.max(1).ilog2()
}

fn worthwhile_parts(vecs: usize) -> usize {
    power_within(vecs / MIN_PART_VECS)
}

/// Parts start on cache lines where rows do.
fn part_vecs(vecs: usize, parts: usize) -> usize {
    vecs.div_ceil(parts).next_multiple_of(8)
}

/// The shared memory of each of that many `blocks` on an SM.
fn room_of_block(facts: Facts, blocks: usize) -> usize {
    facts.shared_bytes as usize / blocks - 1024
}

/// `Split` in `kernels/sampling/rows.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct SplitParam {
    values: TensorParam<2>,
    vocab: i64,
    first_row: i64,
    partials: *mut u8,
    pass: u32,
    log2_parts: u32,
    part_vecs: u32,
    held_vecs: u32,
    log2_group: u32,
    fraction_bits: u32,
}

/// How often a kernel with top-k and top-p is expected to read most of a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Passes {
    One,
    Many,
}

/// The blocks of one row.
#[derive(Clone, Copy, Debug)]
pub(super) struct Split {
    rows: usize,
    clusters: bool,
    /// A power of two.
    parts: usize,
    part_vecs: usize,
    held_vecs: usize,
    /// Of the number of a thread's vectors that share a maximum, with top-k and top-p.
    log2_group: u32,
    shared_bytes: usize,
    /// A power of two, and two warps or more.
    threads: usize,
}

impl Split {
    /// Plans for `values`, which is `[rows, vocab]` and called `name`. `cuts` is `None` for a kernel
    /// without top-k and top-p.
    pub fn new(
        name: &'static str,
        values: Strided,
        cuts: Option<Passes>,
        facts: Facts,
    ) -> Result<Self> {
        let vocab = values.shape()[1];
        if cuts.is_some() && i32::try_from(vocab).is_err() {
            let expected = "[rows, vocab] with vocab under 2^31 for `top_k` and `top_p`";
            return Err(Error::shape(name, expected, values.shape()));
        }
        let vec_len = VEC_BYTES / values.dtype().size();
        let lead = if values.has_aligned_runs(1, VEC_BYTES) { 0 } else { vec_len - 1 };
        let vecs = (vocab + lead).div_ceil(vec_len);
        let split = if let Some(passes) = cuts {
            Self::with_cuts(values, vecs, passes, facts)
        } else {
            Self::without_cuts(values, vecs, facts)
        };
        if split.part_vecs > i32::MAX as usize {
            return Err(Error::shape(name, "[rows, vocab] with rows under 32 GiB", values.shape()));
        }
        Ok(split)
    }

    /// Both passes are short, so rows are held in shared memory, even if that takes several waves.
    fn without_cuts(values: Strided, vecs: usize, facts: Facts) -> Self {
        let (rows, sms) = (values.shape()[0], facts.sm_count as usize);
        let (clusters, header_bytes) = (facts.arch >= Arch::HOPPER, header_bytes(false));
        let (to_fill, worthwhile) = (power_within(sms / rows.max(1)), worthwhile_parts(vecs));
        let parts = if clusters {
            let to_hold = vecs.div_ceil((PREFERRED_BLOCK_BYTES - header_bytes) / VEC_BYTES);
            usize::min(2 * to_fill, worthwhile)
                .max(to_hold.next_power_of_two())
                .min(facts.largest_cluster())
        } else {
            heuristics::parts_without_clusters(usize::min(to_fill, worthwhile))
        };
        let part_vecs = part_vecs(vecs, parts);
        // Two blocks of a large cluster must fit an SM, since some GPCs have under 16.
        let room = room_of_block(facts, if parts == 16 && clusters { 2 } else { 1 });
        let held_vecs = part_vecs.min((room - header_bytes) / VEC_BYTES);
        let vecs_each = heuristics::vecs_per_thread(rows * parts, facts);
        let threads = power_within((part_vecs / vecs_each).clamp(64, MAX_THREADS));
        let shared_bytes = header_bytes + held_vecs * VEC_BYTES;
        Self {
            rows: values.shape()[0],
            clusters,
            parts,
            part_vecs,
            held_vecs,
            log2_group: 0,
            threads,
            shared_bytes,
        }
    }

    /// The exchanges take longer than the loads, so as many rows as possible run at once, and they
    /// are held in shared memory only if that leaves room. On an H200, a top-k of 50 on 128 rows of
    /// 151936 f32 takes 35 µs that way, and 47 µs in two waves of 8 parts.
    fn with_cuts(values: Strided, vecs: usize, passes: Passes, facts: Facts) -> Self {
        let rows = values.shape()[0].max(1);
        let (clusters, header_bytes) = (facts.arch >= Arch::HOPPER, header_bytes(true));
        let blocks_per_sm = |parts: usize| {
            rows.saturating_mul(parts).div_ceil(heuristics::reached_sms(parts, facts))
        };
        let short =
            if passes == Passes::Many { power_within(heuristics::short_parts(vecs)) } else { 1 };
        let mut parts = worthwhile_parts(vecs).min(facts.largest_cluster().max(1));
        while parts > short && blocks_per_sm(parts) > MAX_CUT_BLOCKS {
            parts /= 2;
        }
        let part_vecs = part_vecs(vecs, parts);
        let large_blocks = blocks_per_sm(parts) <= if parts == 16 { 1 } else { MAX_CUT_BLOCKS / 2 };
        let max_threads = if large_blocks { MAX_THREADS } else { MAX_THREADS / 2 };
        let threads = power_within((part_vecs / 2).clamp(64, max_threads));
        // Two blocks of a large cluster must fit an SM, since some GPCs have under 16.
        let min_blocks = if parts == 16 { 2 } else { 1 };
        let room = room_of_block(facts, blocks_per_sm(parts).clamp(min_blocks, MAX_CUT_BLOCKS));
        let (room, group_bytes) = (room.saturating_sub(header_bytes), threads * size_of::<f32>());
        let vecs_each = part_vecs.div_ceil(threads).next_multiple_of(BATCH);
        let group = vecs_each.div_ceil((room / group_bytes).clamp(1, 32)).next_power_of_two();
        let maxima_bytes = vecs_each.div_ceil(group) * group_bytes;
        let fits = maxima_bytes + part_vecs * VEC_BYTES <= room;
        let held_vecs = if fits { part_vecs } else { 0 };
        let shared_bytes = header_bytes + held_vecs * VEC_BYTES + maxima_bytes;
        let log2_group = group.ilog2();
        Self {
            rows: values.shape()[0],
            clusters,
            parts,
            part_vecs,
            held_vecs,
            log2_group,
            threads,
            shared_bytes,
        }
    }

    fn passes(&self) -> u32 {
        if self.parts > 1 && !self.clusters { 3 } else { 1 }
    }

    /// Room for each block's maximum and sum, where they pass between launches.
    pub fn scratch_bytes(&self) -> usize {
        if self.passes() > 1 { self.rows * self.parts * 2 * size_of::<u64>() } else { 0 }
    }

    /// Queues the launches of `kernel` on `values`, whose parameters `params` makes.
    ///
    /// # Safety
    /// As for [`Cuda::launch`], and `scratch` is [`Split::scratch_bytes`] of the GPU's memory.
    pub unsafe fn launch<P>(
        &self,
        cuda: Cuda<'_>,
        kernel: &Kernel,
        values: &Strided,
        pdl: bool,
        scratch: *mut u8,
        params: impl Fn(SplitParam) -> P,
    ) -> Result<()> {
        let (rows, vocab) = (self.rows, values.shape()[1]);
        for first_row in (0..rows).step_by(ROWS_PER_LAUNCH) {
            let blocks = (rows - first_row).min(ROWS_PER_LAUNCH) * self.parts;
            let launch = Launch {
                cluster: if self.clusters { self.parts as u32 } else { 1 },
                programmatic: pdl && self.clusters,
                ..Launch::new(blocks, self.threads as u32, self.shared_bytes as u32)
            };
            for pass in 0..self.passes() {
                let split = SplitParam {
                    values: TensorParam::new(values),
                    vocab: vocab as i64,
                    first_row: first_row as i64,
                    partials: scratch,
                    pass,
                    log2_parts: self.parts.ilog2(),
                    part_vecs: self.part_vecs as u32,
                    held_vecs: self.held_vecs as u32,
                    log2_group: self.log2_group,
                    fraction_bits: fraction_bits(vocab),
                };
                // SAFETY: the caller's contract, and the launch is shaped as the split says.
                unsafe { cuda.launch(kernel, &launch, &params(split))? };
            }
        }
        Ok(())
    }
}
