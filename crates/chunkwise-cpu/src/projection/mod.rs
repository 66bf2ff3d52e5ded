//! The interleaved projection on the CPU.
//!
//! Rows of x and of the weight both run along the summed axis, so the kernel is a small block of dot
//! products and nothing is transposed. A task is a tile of the output. For each span of the summed
//! axis it copies its rows of x into L2, and then a few rows of the weight at a time into L1. An
//! output's bits depend on its own two rows alone.

use std::array::from_fn;
use std::ops::Range;
use std::slice::from_raw_parts;

use chunkwise_core::projection::{ProjectionProblem, TokenAxes};
use chunkwise_core::{Backend, DType, Plan, Report, Result};
use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

use crate::Cpu;
use crate::arithmetic::{Arithmetic, Pairs, Single};
use crate::processor::{LINE_BYTES, prefetch};
use crate::rows::Row;
use crate::tasks::Tasks;
use crate::transpose::MAX_LANES;

const MAX_BLOCK_COLUMNS: usize = 6;
/// Both are multiples of every block's sizes.
const TILE_TOKENS: usize = 72;
const TILE_COLUMNS: usize = 132;
/// The length of a span of the summed axis, in 32-bit words.
const SPAN: usize = 1024;
/// A multiple of every level's lanes. Copied rows also lie this far apart, to spread over the cache.
const PADDING: usize = 16;

struct ProjectionPlan<'e> {
    x_tokens: TokenAxes,
    out_tokens: TokenAxes,
    tile_tokens: usize,
    /// The stride of the copied rows, in words.
    pitch: usize,
    tuned: bool,
    level: Level,
    pairs: Option<Pairs>,
    tasks: Tasks<'e>,
}

impl Backend<ProjectionProblem> for Cpu<'_> {
    fn plan<'s>(self, problem: &ProjectionProblem) -> Result<Box<dyn Plan<ProjectionProblem> + 's>>
    where
        Self: 's,
    {
        let inputs = &problem.inputs;
        let tiles =
            |tokens| inputs.tokens.div_ceil(tokens) * inputs.columns().div_ceil(TILE_COLUMNS);
        // A taller tile reads the weight less often. Processors with AVX-512 have the L2 for it.
        let wide = dispatch!(self.level, simd => has_max_lanes(simd));
        let tall = wide && tiles(2 * TILE_TOKENS) / 8 >= self.executor.threads();
        let tile_tokens = if tall { 2 * TILE_TOKENS } else { TILE_TOKENS };
        let pitch = inputs.inner.min(SPAN).next_multiple_of(PADDING) + PADDING;
        let both_bf16 = [&inputs.x, &inputs.weight].iter().all(|x| x.dtype() == DType::BF16);
        let floats =
            inputs.tokens.min(tile_tokens) * (TILE_COLUMNS + pitch) + MAX_BLOCK_COLUMNS * pitch;
        let work = problem.out.len().saturating_mul(inputs.inner.div_ceil(4));
        Ok(Box::new(ProjectionPlan {
            tuned: inputs.weight.is_dense_along(2),
            x_tokens: TokenAxes::of(&inputs.x),
            out_tokens: TokenAxes::of(&problem.out),
            tile_tokens,
            pitch,
            level: self.level,
            pairs: Pairs::detect(self.level).filter(|_| both_bf16),
            tasks: Tasks::new(self.executor, tiles(tile_tokens), work, floats),
        }))
    }
}

fn has_max_lanes<S: Simd>(_: S) -> bool {
    S::f32s::LEN == MAX_LANES
}

impl Plan<ProjectionProblem> for ProjectionPlan<'_> {
    fn report(&self) -> Report {
        let kernel = if self.pairs.is_some() { "projection_dots_bf16" } else { "projection_dots" };
        Report::new(kernel, self.tuned)
    }

    fn scratch_bytes(&self) -> usize {
        self.tasks.scratch_bytes()
    }

    unsafe fn run(&self, problem: &ProjectionProblem, scratch: *mut u8) -> Result<()> {
        let inputs = &problem.inputs;
        let across = inputs.columns().div_ceil(TILE_COLUMNS);
        let part = |index: usize, len: usize, end: usize| index * len..end.min((index + 1) * len);
        // SAFETY: the caller's contract, and the tiles cover the output once.
        unsafe {
            self.tasks.run(scratch, &|tile, scratch| {
                let tokens = part(tile / across, self.tile_tokens, inputs.tokens);
                let columns = part(tile % across, TILE_COLUMNS, inputs.columns());
                dispatch!(self.level, simd => self.task(simd, problem, [tokens, columns], scratch));
            });
        }
        Ok(())
    }
}

/// The words of `len` elements of `row`, then zeros up to a multiple of [`PADDING`], at the start of
/// `buffer`.
///
/// # Safety
/// As for [`Row::load`]. If a word holds two elements, they are bf16.
#[inline(always)]
unsafe fn load<S: Simd, A: Arithmetic>(
    simd: S,
    row: Row,
    len: usize,
    buffer: &mut [f32],
) -> &[f32] {
    let padded = &mut buffer[..len.div_ceil(A::PER_WORD).next_multiple_of(PADDING)];
    padded[len / A::PER_WORD..].fill(0.0);
    // SAFETY: the caller's contract.
    unsafe {
        match A::PER_WORD {
            1 => row.load(simd, &mut padded[..len]),
            _ => row.load_halves(&mut bytemuck::cast_slice_mut(padded)[..len]),
        }
    }
    padded
}

/// Adds the products of `TOKENS` rows of `x`, `pitch` apart, with `weights` to rows of `sums`.
/// Meanwhile it fetches what lies `ahead` bytes after the weights.
#[inline(always)]
fn add_dots<S: Simd, const TOKENS: usize, const COLUMNS: usize>(
    (simd, arithmetic): (S, impl Arithmetic),
    (x, pitch): (&[f32], usize),
    (weights, ahead): ([&[f32]; COLUMNS], Option<usize>),
    sums: &mut [f32],
) {
    let (len, lanes) = (weights[0].len(), S::f32s::LEN);
    let x: [&[f32]; TOKENS] = from_fn(|token| &x[token * pitch..][..len]);
    let weights = weights.map(|row| &row[..len]);
    let zero = S::f32s::splat(simd, 0.0);
    let mut dots = [[zero; COLUMNS]; TOKENS];
    for at in (0..len / lanes).map(|step| step * lanes) {
        let mut inputs = [zero; TOKENS];
        for (input, row) in inputs.iter_mut().zip(x) {
            // SAFETY: every row was cut to `len`, and `at + lanes <= len`.
            *input = S::f32s::from_slice(simd, unsafe { row.get_unchecked(at..at + lanes) });
        }
        for (column, row) in weights.iter().enumerate() {
            if let Some(ahead) = ahead {
                prefetch(row.as_ptr().wrapping_add(at).cast::<u8>().wrapping_add(ahead));
            }
            // SAFETY: as above.
            let weight = S::f32s::from_slice(simd, unsafe { row.get_unchecked(at..at + lanes) });
            for (dots, input) in dots.iter_mut().zip(inputs) {
                dots[column] = arithmetic.add_products::<S>(dots[column], input, weight);
            }
        }
    }
    for (token, dots) in dots.into_iter().enumerate() {
        let sums = &mut sums[token * TILE_COLUMNS..][..COLUMNS];
        if const { COLUMNS == MAX_BLOCK_COLUMNS } {
            // Sixteen lanes are summed faster together. Every column takes the same order.
            let add = add_neighbours::<S>;
            let (four, two) =
                (add(add(dots[0], dots[1]), add(dots[2], dots[3])), add(dots[4], dots[5]));
            let halves = add(four, add(two, two));
            sums.iter_mut().zip(add(halves, halves).as_slice()).for_each(|(sum, dot)| *sum += dot);
        } else {
            for (sum, dot) in sums.iter_mut().zip(dots) {
                *sum += dot.reduce_sum();
            }
        }
    }
}

/// The sums of neighbouring lanes: those of `a`, and then those of `b`.
#[inline(always)]
fn add_neighbours<S: Simd>(a: S::f32s, b: S::f32s) -> S::f32s {
    a.unzip_low(b) + a.unzip_high(b)
}

impl ProjectionPlan<'_> {
    /// A block has as many sums as leave room for their operands, in 32 registers or in 16.
    ///
    /// # Safety
    /// The tensors are alive in host memory, and this tile of `out` is the caller's to write.
    #[inline(always)]
    unsafe fn task<S: Simd>(
        &self,
        simd: S,
        problem: &ProjectionProblem,
        tile: [Range<usize>; 2],
        scratch: &mut [f32],
    ) {
        // SAFETY: the caller's contract, and the plan has pairs only for bf16.
        unsafe {
            if const { !Pairs::fits::<S>() } {
                self.tile::<S, _, 3, 4>((simd, Single), problem, tile, scratch)
            } else if let Some(pairs) = self.pairs {
                pairs.vectorize(
                    #[inline(always)]
                    || {
                        self.tile::<S, _, 4, MAX_BLOCK_COLUMNS>(
                            (simd, pairs),
                            problem,
                            tile,
                            scratch,
                        )
                    },
                )
            } else {
                self.tile::<S, _, 4, MAX_BLOCK_COLUMNS>((simd, Single), problem, tile, scratch)
            }
        }
    }

    /// # Safety
    /// As for [`ProjectionPlan::task`]. If a word holds two elements, x and the weight are bf16.
    #[inline(always)]
    unsafe fn tile<S: Simd, A: Arithmetic, const TOKENS: usize, const COLUMNS: usize>(
        &self,
        unit @ (simd, _): (S, A),
        problem: &ProjectionProblem,
        [tokens, columns]: [Range<usize>; 2],
        scratch: &mut [f32],
    ) {
        let (ProjectionProblem { inputs, out, .. }, pitch) = (problem, self.pitch);
        let (x, scratch) = scratch.split_at_mut(tokens.len() * pitch);
        let (weight_buffers, sums) = scratch.split_at_mut(COLUMNS * pitch);
        let sums = &mut sums[..tokens.len() * TILE_COLUMNS];
        let place = |column: usize| [column / inputs.width, column % inputs.width];
        let (blocks, size) = (tokens.len().div_ceil(TOKENS), inputs.weight.dtype().size());
        sums.fill(0.0);
        for start in (0..inputs.inner).step_by(SPAN * A::PER_WORD) {
            let len = (SPAN * A::PER_WORD).min(inputs.inner - start);
            for (token, buffer) in tokens.clone().zip(x.chunks_exact_mut(pitch)) {
                let row = Row::last_axis(&inputs.x, self.x_tokens.offset(token), start);
                // SAFETY: the caller's contract, and the span is inside the row.
                unsafe { load::<S, A>(simd, row, len, buffer) };
            }
            // Past the tile's end the last row is repeated, into sums that nobody reads.
            let index = |column: usize| {
                let [head, within] = place(column.min(columns.end - 1));
                [head, within, start]
            };
            // A copy is aligned and spread over the cache, which pays if several blocks read it.
            let in_place = blocks <= 2
                && size * A::PER_WORD == size_of::<f32>()
                && len.is_multiple_of(PADDING * A::PER_WORD);
            let lines = (len * size).div_ceil(LINE_BYTES).div_ceil(blocks);
            for first in columns.clone().step_by(COLUMNS) {
                let mut weights: [&[f32]; COLUMNS] = [&[]; _];
                let buffers = weight_buffers.chunks_exact_mut(pitch);
                for ((column, weight), buffer) in (first..).zip(&mut weights).zip(buffers) {
                    let row = Row::new(&inputs.weight, &index(column), 2);
                    // SAFETY: the caller's contract, and the span is inside the row.
                    *weight = unsafe {
                        match row.as_words().filter(|_| in_place) {
                            Some(words) => from_raw_parts(words, len / A::PER_WORD),
                            None => load::<S, A>(simd, row, len, buffer),
                        }
                    };
                }
                // Spans are too short and too far apart for the hardware prefetcher.
                let address = |column| inputs.weight.address(&index(column));
                let upcoming: [_; COLUMNS] = from_fn(|column| address(first + COLUMNS + column));
                let ahead = (weights[0].as_ptr().addr() == address(first).addr())
                    .then(|| upcoming[0].addr().wrapping_sub(address(first).addr()));
                for (block, token) in (0..tokens.len()).step_by(TOKENS).enumerate() {
                    for row in upcoming.iter().filter(|_| ahead.is_none()) {
                        for line in block * lines..(block + 1) * lines {
                            prefetch(row.wrapping_add(line * LINE_BYTES));
                        }
                    }
                    let weights = (weights, ahead.filter(|_| block == 0));
                    let x = (&x[token * pitch..], pitch);
                    let sums = &mut sums[token * TILE_COLUMNS + first - columns.start..];
                    match tokens.len() - token {
                        1 => add_dots::<S, 1, _>(unit, x, weights, sums),
                        2 => add_dots::<S, 2, _>(unit, x, weights, sums),
                        3 if TOKENS > 3 => add_dots::<S, 3, _>(unit, x, weights, sums),
                        _ => add_dots::<S, TOKENS, _>(unit, x, weights, sums),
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
