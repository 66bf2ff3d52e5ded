//! Min-p renormalisation.

use std::ops::Range;

use chunkwise_core::sampling::{MinPProblem, fraction_bits};
use chunkwise_core::{Backend, Plan, Report, Result};
use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

use super::blocks::{BLOCK_LEN, Block, Blocks, power_of_two, sum_whole_parts};
use super::cuts::{self, Search, Weights};
use crate::Cpu;
use crate::processor::{LINE_BYTES, finish_streaming, stream_zeros};
use crate::rows::Row;
use crate::tasks::Tasks;

const MIN_DIVISOR: f32 = 1e-20;

/// A result of this size would not stay in cache for its reader, so its zeros go past the caches.
const MIN_STREAMED_BYTES: usize = 16 << 20;

struct MinPPlan<'e> {
    tuned: bool,
    level: Level,
    tasks: Tasks<'e>,
}

impl Backend<MinPProblem> for Cpu<'_> {
    fn plan<'s>(self, problem: &MinPProblem) -> Result<Box<dyn Plan<MinPProblem> + 's>>
    where
        Self: 's,
    {
        let inputs = &problem.inputs;
        let rows = if inputs.vocab == 0 { 0 } else { inputs.rows };
        let floats =
            inputs.vocab.div_ceil(BLOCK_LEN) + cuts::scratch_floats(&inputs.cuts, inputs.vocab);
        let tasks = Tasks::new(self.executor, rows, inputs.probs.len(), floats);
        let tuned = inputs.probs.is_dense_along(1) && problem.out.is_dense_along(1);
        Ok(Box::new(MinPPlan { tuned, level: self.level, tasks }))
    }
}

impl Plan<MinPProblem> for MinPPlan<'_> {
    fn report(&self) -> Report {
        Report::new("min_p_blocks", self.tuned)
    }

    fn scratch_bytes(&self) -> usize {
        self.tasks.scratch_bytes()
    }

    unsafe fn run(&self, problem: &MinPProblem, scratch: *mut u8) -> Result<()> {
        // SAFETY: the caller's contract, and each task writes a row of its own.
        unsafe {
            self.tasks.run(scratch, &|row, scratch| {
                dispatch!(self.level, simd => renormalize(simd, problem, row, scratch));
            });
        }
        Ok(())
    }
}

/// Sets `results` to `change` of each value that reaches `cut`, and to 0 elsewhere.
#[inline(always)]
fn map_kept<S: Simd>(
    simd: S,
    values: &Block,
    cut: f32,
    results: &mut Block,
    change: impl Fn(S::f32s) -> S::f32s,
) {
    let lanes = S::f32s::LEN;
    for (values, results) in values.chunks_exact(lanes).zip(results.chunks_exact_mut(lanes)) {
        let values = S::f32s::from_slice(simd, values);
        values.simd_ge(cut).select(change(values), S::f32s::splat(simd, 0.0)).store_slice(results);
    }
}

/// Sums are taken in integers, in a unit that the maximum sets.
struct Units {
    scale: f32,
}

impl Units {
    fn new(maximum: f32, vocab: usize) -> Self {
        let exponent = (maximum.to_bits() >> 23) as i32 - 127;
        Self { scale: power_of_two((fraction_bits(vocab) as i32 - exponent).min(127)) }
    }
}

impl Weights for Units {
    #[inline(always)]
    fn weigh<S: Simd>(&self, simd: S, values: &Block, least: f32, weights: &mut Block) {
        map_kept(
            simd,
            values,
            least,
            weights,
            #[inline(always)]
            |p| p * self.scale,
        );
    }

    fn bound(&self, weight: f32) -> f32 {
        0.99 * weight / self.scale
    }
}

/// The whole lines of `values` from the first that is not all zeros to the last. Usually that is one.
#[inline(always)]
fn without_outer_zeros(values: &[f32]) -> Range<usize> {
    const LINE_LEN: usize = LINE_BYTES / size_of::<f32>();
    let (lines, rest) = values.as_chunks::<LINE_LEN>();
    let used = |line: &[f32; LINE_LEN]| line.iter().fold(0, |bits, x| bits | x.to_bits()) != 0;
    let first = lines.iter().position(used).unwrap_or(lines.len());
    let last = lines.iter().rposition(used).map_or(first, |last| last + 1);
    first * LINE_LEN..if rest.is_empty() { last * LINE_LEN } else { values.len() }
}

/// # Safety
/// The problem's tensors are alive in host memory, and this row of `out` is the caller's to write.
#[inline(always)]
unsafe fn renormalize<S: Simd>(simd: S, problem: &MinPProblem, row: usize, scratch: &mut [f32]) {
    let MinPProblem { inputs, out, .. } = problem;
    let (maxima, list) = scratch.split_at_mut(inputs.vocab.div_ceil(BLOCK_LEN));
    // SAFETY: the caller's contract.
    let (mut probs, min_p) = unsafe { (Blocks::new(&inputs.probs, row), inputs.min_p.at(row)) };
    // SAFETY: the caller's contract.
    let (top_k, top_p) = unsafe { (inputs.cuts.top_k.at(row), inputs.cuts.top_p.at(row)) };
    let len = |block: usize| BLOCK_LEN.min(inputs.vocab - block * BLOCK_LEN);
    let store = |block: usize, values: &Block, part: Range<usize>| {
        let (start, values) = (part.start, &values[..len(block)][part]);
        // SAFETY: the caller's contract, and the slice ends where the row does.
        unsafe { Row::new(out, &[row, block * BLOCK_LEN + start], 1).store(simd, values) }
    };
    // Most of the result is zeros, and writing them during the first pass overlaps the reading.
    let (dense, size) = (out.is_dense_along(1), out.dtype().size());
    let out_row = out.address(&[row]);
    let streamed = dense && out.len() * size >= MIN_STREAMED_BYTES;
    let zero = {
        #[inline(always)]
        |block| {
            if streamed {
                // SAFETY: as for `store`, and the streaming is finished before any of that.
                unsafe {
                    stream_zeros(simd, out_row.add(block * BLOCK_LEN * size), len(block) * size)
                }
            } else if dense {
                // SAFETY: as for `store`.
                unsafe { out_row.add(block * BLOCK_LEN * size).write_bytes(0, len(block) * size) }
            } else {
                store(block, &[0.0; BLOCK_LEN], 0..len(block));
            }
        }
    };
    let maximum = probs.find_maxima(simd, maxima, zero).unwrap_or(f32::NAN);
    if streamed {
        finish_streaming();
    }
    let mut cut = min_p * maximum;
    let mut results = [0.0; BLOCK_LEN];

    let mut sum = maximum;
    if maximum.is_finite() && maximum > 0.0 {
        let weights = &Units::new(maximum, inputs.vocab);
        let mut search = Search { row: &mut probs, maxima, weights, list };
        cut = cut.max(search.cut(simd, 0f32.next_up(), top_k, top_p));
        let mut units = 0;
        for block in (0..maxima.len()).filter(|&block| maxima[block] >= cut) {
            weights.weigh(simd, probs.read(simd, block), cut, &mut results);
            units += sum_whole_parts(simd, &results);
        }
        sum = units as f32 / weights.scale;
    }
    let divisor = sum.max(MIN_DIVISOR);

    for block in (0..maxima.len()).filter(|&block| maxima[block] >= cut) {
        map_kept(
            simd,
            probs.read(simd, block),
            cut,
            &mut results,
            #[inline(always)]
            |p| p / divisor,
        );
        store(block, &results, without_outer_zeros(&results[..len(block)]));
    }
}
