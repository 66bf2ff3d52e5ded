//! The interleaved projection on the CPU.
//!
//! Rows of x and of the weight both run along the summed axis, so the kernel is a small block of dot
//! products and nothing is transposed. A task is a tile of the output. For each span of the summed
//! axis it widens its rows of x into L2, and then a few rows of the weight at a time into L1. An
//! output's bits depend on its own two rows alone.

use std::array::from_fn;
use std::ops::Range;

use chunkwise_core::projection::{ProjectionProblem, TokenAxes};
use chunkwise_core::{Backend, Plan, Report, Result};
use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

use crate::Cpu;
use crate::processor::{LINE_BYTES, prefetch};
use crate::rows::Row;
use crate::tasks::Tasks;

/// Twelve sums and their operands fill AVX2's sixteen registers.
const BLOCK_TOKENS: usize = 3;
const BLOCK_COLUMNS: usize = 4;
const TILE_TOKENS: usize = 24 * BLOCK_TOKENS;
const TILE_COLUMNS: usize = 32 * BLOCK_COLUMNS;
const SPAN: usize = 1024;
/// A multiple of every level's lanes. Widened rows also lie this far apart, to spread over the cache.
const PADDING: usize = 16;

struct ProjectionPlan<'e> {
    problem: ProjectionProblem,
    x_tokens: TokenAxes,
    out_tokens: TokenAxes,
    /// From one widened row to the next.
    pitch: usize,
    level: Level,
    tasks: Tasks<'e>,
}

impl Backend<ProjectionProblem> for Cpu<'_> {
    fn plan<'s>(self, problem: ProjectionProblem) -> Result<Box<dyn Plan + 's>>
    where
        Self: 's,
    {
        let inputs = &problem.inputs;
        let tiles = inputs.tokens.div_ceil(TILE_TOKENS) * inputs.columns().div_ceil(TILE_COLUMNS);
        let pitch = inputs.inner.min(SPAN).next_multiple_of(PADDING) + PADDING;
        let floats =
            inputs.tokens.min(TILE_TOKENS) * (TILE_COLUMNS + pitch) + BLOCK_COLUMNS * pitch;
        let work = problem.out.len().saturating_mul(inputs.inner.div_ceil(4));
        Ok(Box::new(ProjectionPlan {
            problem,
            x_tokens: TokenAxes::of(&inputs.x),
            out_tokens: TokenAxes::of(&problem.out),
            pitch,
            level: self.level,
            tasks: Tasks::new(self.executor, tiles, work, floats),
        }))
    }
}

impl Plan for ProjectionPlan<'_> {
    fn report(&self) -> Report {
        Report::new("projection_dots", self.problem.inputs.weight.is_dense_along(2))
    }

    fn scratch_bytes(&self) -> usize {
        self.tasks.scratch_bytes()
    }

    unsafe fn run(&self, scratch: *mut u8) -> Result<()> {
        let inputs = &self.problem.inputs;
        let across = inputs.columns().div_ceil(TILE_COLUMNS);
        let part = |index: usize, len: usize, end: usize| index * len..end.min((index + 1) * len);
        // SAFETY: the caller's contract, and the tiles cover the output once.
        unsafe {
            self.tasks.run(scratch, &|tile, scratch| {
                let tokens = part(tile / across, TILE_TOKENS, inputs.tokens);
                let columns = part(tile % across, TILE_COLUMNS, inputs.columns());
                dispatch!(self.level, simd => self.tile(simd, tokens, columns, scratch));
            });
        }
        Ok(())
    }
}

/// `len` elements of `row`, then zeros up to a multiple of [`PADDING`], at the start of `buffer`.
///
/// # Safety
/// As for [`Row::load`].
#[inline(always)]
unsafe fn widen<S: Simd>(simd: S, row: Row, len: usize, buffer: &mut [f32]) -> &[f32] {
    let padded = &mut buffer[..len.next_multiple_of(PADDING)];
    // SAFETY: the caller's contract.
    unsafe { row.load(simd, &mut padded[..len]) };
    padded[len..].fill(0.0);
    padded
}

/// Adds the products of `TOKENS` rows of `x`, `pitch` apart, with `weights` to rows of `sums`.
#[inline(always)]
fn add_dots<S: Simd, const TOKENS: usize>(
    simd: S,
    (x, pitch): (&[f32], usize),
    weights: [&[f32]; BLOCK_COLUMNS],
    sums: &mut [f32],
) {
    let (len, lanes) = (weights[0].len(), S::f32s::LEN);
    let x: [&[f32]; TOKENS] = from_fn(|token| &x[token * pitch..][..len]);
    let weights = weights.map(|row| &row[..len]);
    let zero = S::f32s::splat(simd, 0.0);
    let mut dots = [[zero; BLOCK_COLUMNS]; TOKENS];
    for at in (0..len / lanes).map(|step| step * lanes) {
        let mut inputs = [zero; TOKENS];
        for (input, row) in inputs.iter_mut().zip(x) {
            // SAFETY: every row was cut to `len`, and `at + lanes <= len`.
            *input = S::f32s::from_slice(simd, unsafe { row.get_unchecked(at..at + lanes) });
        }
        for (column, row) in weights.iter().enumerate() {
            // SAFETY: as above.
            let weight = S::f32s::from_slice(simd, unsafe { row.get_unchecked(at..at + lanes) });
            for (dots, input) in dots.iter_mut().zip(inputs) {
                dots[column] = input.mul_add(weight, dots[column]);
            }
        }
    }
    for (token, dots) in dots.into_iter().enumerate() {
        for (sum, dot) in sums[token * TILE_COLUMNS..][..BLOCK_COLUMNS].iter_mut().zip(dots) {
            *sum += dot.reduce_sum();
        }
    }
}

impl ProjectionPlan<'_> {
    /// Spans are too short and too far apart for the processor to foresee.
    #[inline(always)]
    fn prefetch_weights(&self, [head, within]: [usize; 2], start: usize, len: usize) {
        let weight = &self.problem.inputs.weight;
        let first = weight.address(&[head, within, start]);
        for offset in (0..len * weight.dtype().size()).step_by(LINE_BYTES) {
            prefetch(first.wrapping_add(offset));
        }
    }

    /// # Safety
    /// The tensors are alive in host memory, and this tile of `out` is the caller's to write.
    #[inline(always)]
    unsafe fn tile<S: Simd>(
        &self,
        simd: S,
        tokens: Range<usize>,
        columns: Range<usize>,
        scratch: &mut [f32],
    ) {
        let (ProjectionProblem { inputs, out, .. }, pitch) = (&self.problem, self.pitch);
        let (sums, scratch) = scratch.split_at_mut(tokens.len() * TILE_COLUMNS);
        let (x, weight_buffers) = scratch.split_at_mut(tokens.len() * pitch);
        let place = |column: usize| [column / inputs.width, column % inputs.width];
        sums.fill(0.0);
        for start in (0..inputs.inner).step_by(SPAN) {
            let len = SPAN.min(inputs.inner - start);
            for (token, buffer) in tokens.clone().zip(x.chunks_exact_mut(pitch)) {
                let row = Row::last_axis(&inputs.x, self.x_tokens.offset(token), start);
                // SAFETY: the caller's contract, and the span is inside the row.
                unsafe { widen(simd, row, len, buffer) };
            }
            for first in columns.clone().step_by(BLOCK_COLUMNS) {
                let mut weights: [&[f32]; BLOCK_COLUMNS] = [&[]; _];
                let buffers = weight_buffers.chunks_exact_mut(pitch);
                for ((column, weight), buffer) in (first..).zip(&mut weights).zip(buffers) {
                    // Past the tile's end the last row is repeated, into sums that nobody reads.
                    let [head, within] = place(column.min(columns.end - 1));
                    let row = Row::new(&inputs.weight, &[head, within, start], 2);
                    self.prefetch_weights(
                        place((column + BLOCK_COLUMNS).min(columns.end - 1)),
                        start,
                        len,
                    );
                    // SAFETY: the caller's contract, and the span is inside the row.
                    *weight = unsafe {
                        if len.is_multiple_of(PADDING) {
                            row.read(simd, &mut buffer[..len])
                        } else {
                            widen(simd, row, len, buffer)
                        }
                    };
                }
                for token in (0..tokens.len()).step_by(BLOCK_TOKENS) {
                    let x = (&x[token * pitch..], pitch);
                    let sums = &mut sums[token * TILE_COLUMNS + first - columns.start..];
                    match tokens.len() - token {
                        1 => add_dots::<S, 1>(simd, x, weights, sums),
                        2 => add_dots::<S, 2>(simd, x, weights, sums),
                        _ => add_dots::<S, BLOCK_TOKENS>(simd, x, weights, sums),
                    }
                }
            }
        }
        let mut biases = [0.0; TILE_COLUMNS];
        if let Some(bias) = &inputs.bias {
            for (value, column) in biases.iter_mut().zip(columns.clone()) {
                // SAFETY: the caller's contract, and the column is the output's.
                *value = unsafe { bias.read_float(&place(column)) };
            }
        }
        for (token, sums) in tokens.zip(sums.chunks_exact_mut(TILE_COLUMNS)) {
            sums.iter_mut().zip(&biases).for_each(|(sum, bias)| *sum += bias);
            let row = Row::last_axis(out, self.out_tokens.offset(token), columns.start);
            // SAFETY: the caller's contract.
            unsafe { row.store(simd, &sums[..columns.len()]) };
        }
    }
}
