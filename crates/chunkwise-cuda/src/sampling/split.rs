//! How rows are shared among blocks. The kernels' results do not depend on it.

use chunkwise_core::sampling::fraction_bits;
use chunkwise_core::{Error, Result, Strided};

use crate::params::TensorParam;
use crate::{Arch, Cuda, Facts, Kernel, Launch};

/// The size of `Shared` in `kernels/sampling/rows.cuh`.
pub(super) const HEADER_BYTES: usize = 640;
const PIECE_BYTES: usize = 16;
/// A part shorter than this gains less from another block than the exchange costs.
const LEAST_PART_PIECES: usize = 512;
/// Three blocks of this size fit a Hopper multiprocessor, so some load while others reduce.
const PREFERRED_PART_PIECES: usize = (75 * 1024 - HEADER_BYTES) / PIECE_BYTES;
const MAX_THREADS: usize = 512;
const ROWS_PER_LAUNCH: usize = 1 << 24;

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
    part_pieces: u32,
    held_pieces: u32,
    fraction_bits: u32,
}

/// The blocks of one row.
#[derive(Clone, Copy, Debug)]
pub(super) struct Split {
    values: Strided,
    clusters: bool,
    /// A power of two.
    parts: usize,
    part_pieces: usize,
    held_pieces: usize,
    /// A power of two, and two warps or more.
    threads: usize,
}

impl Split {
    /// Plans for `values`, which is `[rows, vocab]` and called `name`.
    pub fn new(name: &'static str, values: Strided, facts: Facts) -> Result<Self> {
        let (rows, vocab) = (values.shape()[0], values.shape()[1]);
        let piece_len = PIECE_BYTES / values.dtype().size();
        let lead = if values.has_aligned_runs(1, PIECE_BYTES) { 0 } else { piece_len - 1 };
        let pieces = (vocab + lead).div_ceil(piece_len);

        let (clusters, multiprocessors) =
            (facts.arch >= Arch::HOPPER, facts.multiprocessors as usize);
        let to_fill = 1 << (multiprocessors / rows.max(1)).max(1).ilog2();
        let worthwhile = 1 << (pieces / LEAST_PART_PIECES).max(1).ilog2();
        let parts = if clusters {
            let to_hold = pieces.div_ceil(PREFERRED_PART_PIECES).next_power_of_two();
            usize::min(2 * to_fill, worthwhile).max(to_hold).min(facts.largest_cluster())
        } else {
            // Sharing a row takes three launches here, so it must gain more than that.
            Some(usize::min(to_fill, worthwhile).min(32)).filter(|&parts| parts >= 4).unwrap_or(1)
        };
        // Parts start on cache lines where rows do.
        let part_pieces = pieces.div_ceil(parts).next_multiple_of(8);
        if part_pieces > i32::MAX as usize {
            return Err(Error::shape(name, "[rows, vocab] with rows under 32 GiB", values.shape()));
        }
        // Two blocks of a large cluster must fit a multiprocessor, since some groups have under 16.
        let room = facts.shared_bytes as usize / if parts == 16 && clusters { 2 } else { 1 } - 1024;
        let held_pieces = part_pieces.min((room - HEADER_BYTES) / PIECE_BYTES);
        // A block that has its multiprocessor nearly to itself needs more warps to hide latency.
        let pieces_each = if rows * parts <= 2 * multiprocessors { 4 } else { 8 };
        let threads = 1 << (part_pieces / pieces_each).clamp(64, MAX_THREADS).ilog2();
        Ok(Self { values, clusters, parts, part_pieces, held_pieces, threads })
    }

    fn passes(&self) -> u32 {
        if self.parts > 1 && !self.clusters { 3 } else { 1 }
    }

    /// Room for each block's maximum and sum, where they pass between launches.
    pub fn scratch_bytes(&self) -> usize {
        if self.passes() > 1 {
            self.values.shape()[0] * self.parts * 2 * size_of::<u64>()
        } else {
            0
        }
    }

    /// Queues the launches of `kernel`, whose parameters `params` makes.
    ///
    /// # Safety
    /// As for [`Cuda::launch`], and `scratch` is [`Split::scratch_bytes`] of the GPU's memory.
    pub unsafe fn launch<P>(
        &self,
        cuda: Cuda<'_>,
        kernel: &Kernel,
        pdl: bool,
        scratch: *mut u8,
        params: impl Fn(SplitParam) -> P,
    ) -> Result<()> {
        let (rows, vocab) = (self.values.shape()[0], self.values.shape()[1]);
        let shared_bytes = (HEADER_BYTES + self.held_pieces * PIECE_BYTES) as u32;
        for first_row in (0..rows).step_by(ROWS_PER_LAUNCH) {
            let blocks = (rows - first_row).min(ROWS_PER_LAUNCH) * self.parts;
            let launch = Launch {
                cluster: if self.clusters { self.parts as u32 } else { 1 },
                programmatic: pdl && self.clusters,
                ..Launch::new(blocks, self.threads as u32, shared_bytes)
            };
            for pass in 0..self.passes() {
                let split = SplitParam {
                    values: TensorParam::new(&self.values),
                    vocab: vocab as i64,
                    first_row: first_row as i64,
                    partials: scratch,
                    pass,
                    log2_parts: self.parts.ilog2(),
                    part_pieces: self.part_pieces as u32,
                    held_pieces: self.held_pieces as u32,
                    fraction_bits: fraction_bits(vocab),
                };
                // SAFETY: the caller's contract, and the launch is shaped as the split says.
                unsafe { cuda.launch(kernel, &launch, &params(split))? };
            }
        }
        Ok(())
    }
}
