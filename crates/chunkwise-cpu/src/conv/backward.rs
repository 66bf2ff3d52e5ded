//! The backward pass. With g the gradient of a token's sum of taps, and b = W - 1 - k steps the lag
//! of tap k:
//!
//! ```text
//! d_x[t] = sum over k of weight[k] g[t + b]     d_weight[k] = sum over t of g[t] x[t - b]
//! ```
//!
//! With an input gate, x here is the gated input, and its gradient is then split between the factors.
//! The starting state's gradient is d_x at negative positions. A task is one block of channels of
//! the chunks that share a partial sum of the weights' gradients.

use std::sync::atomic::{AtomicPtr, Ordering};

use chunkwise_core::conv::{ConvBackwardProblem, ConvInputs, MAX_WIDTH};
use chunkwise_core::{Backend, Plan, Report, Result, ScratchLayout, Strided};
use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

use super::gates::{write_live_products, write_output_gate_gradient};
use super::grid::{Grid, MAX_STEPS};
use super::segment::{History, Segment};
use super::taps::{Filter, add, add_products, batches, in_pairs, load, store};
use super::tile::{Ahead, Lines, Tile};
use crate::Cpu;
use crate::math::{silu_and_slope, silu_divisors};
use crate::partials::Partials;
use crate::rows::Row;
use crate::tasks::Tasks;

/// With four taps, this keeps the partial sums near 2% of 16-bit x and d_out.
const TOKENS_PER_PARTIAL: usize = 256;

struct Backward<'e> {
    level: Level,
    grid: Grid,
    tasks: Tasks<'e>,
    /// `[blocks, W + 1, pitch]` each: the taps, then the bias.
    partials: Partials,
    scratch_bytes: usize,
}

/// The lines in the tiles of the filter, d_out, the output gate and g, of the three that
/// [`Backward::write_gradients`] takes, and of those of [`Segment::history`].
fn tile_lines(inputs: &ConvInputs, grid: &Grid) -> [usize; 10] {
    let ahead = grid.steps + inputs.width - 1;
    let (reached, gate) = (ahead + inputs.width - 1, inputs.output_gate.map_or(0, |_| ahead));
    let [d_product, factor] = inputs.input_gate.map_or([0, 0], |_| [grid.steps, reached]);
    [inputs.width + 1, ahead, gate, ahead, grid.steps, d_product, 1, reached, factor, factor]
}

impl Backend<ConvBackwardProblem> for Cpu<'_> {
    fn plan<'s>(
        self,
        problem: &ConvBackwardProblem,
    ) -> Result<Box<dyn Plan<ConvBackwardProblem> + 's>>
    where
        Self: 's,
    {
        let (inputs, gradients) = (&problem.inputs.forward, &problem.gradients);
        let tensors = [&inputs.x, &problem.inputs.d_out].into_iter().chain(&gradients.x);
        let grid = Grid::new(inputs, tensors, [512, 32]);
        let floats = tile_lines(inputs, &grid).map(|lines| Tile::floats(grid.pitch, lines));
        let most = (inputs.sequences.batch * inputs.sequences.tokens).div_ceil(TOKENS_PER_PARTIAL);
        let len = grid.blocks * (inputs.width + 1) * grid.pitch;
        let count = Partials::count(grid.chunks, most) * grid.blocks;
        let tasks =
            Tasks::new(self.executor, count, inputs.x.len().saturating_mul(2), floats.iter().sum());
        let mut layout = ScratchLayout::default();
        layout.reserve(tasks.scratch_bytes());
        let partials = Partials::new(&mut layout, grid.chunks, most, len);
        let (level, scratch_bytes) = (self.level, layout.bytes());
        Ok(Box::new(Backward { level, grid, tasks, partials, scratch_bytes }))
    }
}

impl Plan<ConvBackwardProblem> for Backward<'_> {
    fn report(&self) -> Report {
        Report::new("conv_backward", true)
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch_bytes
    }

    unsafe fn run(&self, problem: &ConvBackwardProblem, scratch: *mut u8) -> Result<()> {
        let (inputs, grid) = (&problem.inputs.forward, &self.grid);
        let (shared, len) = (AtomicPtr::new(scratch), (inputs.width + 1) * grid.pitch);
        // SAFETY: the caller keeps the tensors alive. Each task runs once, and has its own chunks,
        // channels and part of a partial sum.
        unsafe {
            self.tasks.run(scratch, &|task, floats| {
                let (partial, block) = (task / grid.blocks, task % grid.blocks);
                let part = block * len..(block + 1) * len;
                let sums = self.partials.part(shared.load(Ordering::Relaxed), partial, part);
                dispatch!(self.level, simd => self.task(simd, problem, (partial, block), sums, floats))
            });
            let gradients = &problem.gradients;
            for (line, total) in self.partials.total(scratch).chunks(grid.pitch).enumerate() {
                let (block, tap) = (line / (inputs.width + 1), line % (inputs.width + 1));
                let channels = grid.channels(inputs, block);
                let target = if tap < inputs.width { &gradients.weight } else { &gradients.bias };
                if let Some(row) = target.map(|x| Row::new(&x, &[channels.start, tap], 0)) {
                    dispatch!(self.level, simd => row.store(simd, &total[..channels.len()]));
                }
            }
        }
        Ok(())
    }
}

/// A run of steps, and the W - 1 after it.
#[derive(Clone, Copy)]
struct Run<'r> {
    segment: &'r Segment<'r>,
    filter: &'r Filter,
    first: isize,
    steps: usize,
    masks: &'r [u32],
    /// From W - 1 steps earlier on.
    x: Lines,
    /// Those of [`History`], from the same step on.
    factors: Option<[Lines; 2]>,
    d_out: Lines,
    /// d_out times the output gate.
    d_activation: Lines,
    g: Lines,
}

impl Backward<'_> {
    /// # Safety
    /// The problem's tensors are alive, and no other thread runs the same task.
    #[inline(always)]
    unsafe fn task<S: Simd>(
        &self,
        simd: S,
        problem: &ConvBackwardProblem,
        (partial, block): (usize, usize),
        sums: &mut [f32],
        mut scratch: &mut [f32],
    ) {
        let (ConvBackwardProblem { inputs, gradients, .. }, grid) = (problem, &self.grid);
        let (forward, lag) = (&inputs.forward, inputs.forward.width - 1);
        let [mut filter_tile, mut d_out_tile, mut gate_tile, mut g_tile, others @ ..] =
            tile_lines(forward, grid).map(|lines| Tile::new(&mut scratch, grid.pitch, lines));
        let [result, d_product, spare, mut x_tiles @ ..] = others;
        let mut result_tiles = [result, d_product, spare];
        let mut masks = [0; MAX_STEPS + MAX_WIDTH];
        sums.fill(0.0);
        // SAFETY: the caller's contract. Runs fit the tiles, and masks hide what is outside a sequence.
        unsafe {
            let filter =
                &Filter::load(simd, forward, grid.channels(forward, block), &mut filter_tile);
            let chunks = self.partials.items(partial);
            for (segment, positions) in
                chunks.flat_map(|chunk| grid.segments(forward, chunk, block))
            {
                let has_state =
                    positions.start == 0 && segment.sequence.is_some() && gradients.state.is_some();
                let state = if has_state { -(forward.state_len as isize)..0 } else { 0..0 };
                for (first, steps) in
                    [state, positions].into_iter().flat_map(|x| grid.runs(x, forward.dilation))
                {
                    let masks = &mut masks[..steps + lag];
                    for (step, mask) in masks.iter_mut().enumerate() {
                        *mask = segment.mask(segment.advance(first, step as isize));
                    }
                    let oldest = segment.advance(first, -(lag as isize));
                    let History { inputs: x, factors } =
                        segment.history(simd, (oldest, steps + 2 * lag), &mut x_tiles);
                    let d_out =
                        segment.read(simd, &inputs.d_out, (first, steps + lag), &mut d_out_tile);
                    let g = if forward.silu || forward.output_gate.is_some() {
                        g_tile.lines()
                    } else {
                        d_out
                    };
                    let d_activation = forward.output_gate.as_ref().map_or(d_out, |gate| {
                        let gate = segment.read(simd, gate, (first, steps + lag), &mut gate_tile);
                        write_live_products(simd, [d_out, gate, g], masks, filter.len);
                        g
                    });
                    let segment = &segment;
                    let run = Run {
                        segment,
                        filter,
                        first,
                        steps,
                        masks,
                        x,
                        factors,
                        d_out,
                        d_activation,
                        g,
                    };
                    if forward.silu {
                        run.through_silu(
                            simd,
                            [&forward.x, &inputs.d_out, gradients.x.as_ref().unwrap_or(&forward.x)],
                        );
                    }
                    if gradients.weight.is_some() || gradients.bias.is_some() {
                        run.add_to_filter_gradient(simd, sums, grid.pitch);
                    }
                    self.write_gradients(simd, problem, &run, &mut result_tiles);
                }
            }
        }
    }

    /// # Safety
    /// As for [`Backward::task`], and `run` is one of the task's, with its g complete.
    #[inline(always)]
    unsafe fn write_gradients<S: Simd>(
        &self,
        simd: S,
        problem: &ConvBackwardProblem,
        run: &Run<'_>,
        [tile, d_product, spare]: &mut [Tile<'_>; 3],
    ) {
        let spare = spare.line(0);
        let (gradients, Run { segment, first, steps, filter, .. }) = (&problem.gradients, *run);
        // SAFETY: the caller's contract.
        unsafe {
            if let (Some(d_state), Some(sequence), ..0) =
                (&gradients.state, segment.sequence, first)
            {
                self.input_gradient(simd, problem, run, tile.lines(), spare);
                let oldest = first + problem.inputs.forward.state_len as isize;
                for step in 0..steps {
                    let row = segment.state_row(
                        d_state,
                        sequence,
                        segment.advance(oldest, step as isize),
                    );
                    row.store(simd, &tile.line(step)[..segment.channels.len()]);
                }
                return;
            }
            let (patch, masks) = (segment.patch(first, steps), &run.masks[..steps]);
            if let Some([x, gate]) = run.factors {
                let d_product = d_product.lines();
                self.input_gradient(simd, problem, run, d_product, spare);
                for (gradient, other) in [(&gradients.x, gate), (&gradients.input_gate, x)] {
                    let (Some(gradient), other) = (gradient, other.from(filter.width - 1)) else {
                        continue;
                    };
                    tile.write(simd, gradient, &patch, |lines| {
                        write_live_products(simd, [d_product, other, lines], masks, filter.len)
                    });
                }
            } else if let Some(d_x) = &gradients.x {
                tile.write(simd, d_x, &patch, |lines| {
                    self.input_gradient(simd, problem, run, lines, spare)
                });
            }
            if let Some(d_gate) = &gradients.output_gate {
                let filter = (*filter, problem.inputs.forward.silu);
                tile.write(simd, d_gate, &patch, |lines| {
                    write_output_gate_gradient(simd, filter, [run.x, run.d_out, lines], masks)
                });
            }
            if let Some(d_residual) = &gradients.residual {
                tile.write(simd, d_residual, &patch, |lines| {
                    for (step, &mask) in masks.iter().enumerate() {
                        match mask {
                            0 => lines.at(step).write_bytes(0, filter.len),
                            _ => lines
                                .at(step)
                                .copy_from_nonoverlapping(run.d_out.at(step), filter.len),
                        }
                    }
                });
            }
        }
    }

    /// # Safety
    /// As for [`Backward::write_gradients`], and `target` has a line of its own for each step.
    #[inline(never)]
    unsafe fn input_gradient<S: Simd>(
        &self,
        simd: S,
        problem: &ConvBackwardProblem,
        run: &Run<'_>,
        target: Lines,
        spare: &mut [f32],
    ) {
        let (inputs, segment, lag) = (&problem.inputs, run.segment, run.filter.width - 1);
        let first_kept = segment.len() - inputs.forward.state_len as isize;
        simd.vectorize(
            #[inline(always)]
            // SAFETY: the caller's contract.
            || unsafe {
                let filter = *run.filter;
                let mask = |step: usize| {
                    (0..=lag).fold(0, |mask, tap| mask | run.masks[step + lag - tap] & 1 << tap)
                };
                for (step, mask, paired) in in_pairs(run.steps, mask) {
                    let g = [run.g.back_from(step + lag), run.g.back_from(step + 1 + lag)];
                    for at in batches::<S>(filter.len) {
                        if paired {
                            let [first, second] = filter.sums(simd, g, mask, at);
                            store::<S>(target.at(step), at, first);
                            store::<S>(target.at(step + 1), at, second);
                        } else {
                            store::<S>(target.at(step), at, filter.sums(simd, [g[0]], mask, at)[0]);
                        }
                    }
                }
                for step in 0..run.steps {
                    let line = target.at(step);
                    let position = segment.advance(run.first, step as isize);
                    let kept = position - first_kept;
                    if let (Some(upstream), Some(sequence), 0..) =
                        (&inputs.d_final_state, segment.sequence, kept)
                        && segment.keeps(position, segment.span.tokens.len())
                    {
                        let added = &mut spare[..segment.channels.len()];
                        segment.state_row(upstream, sequence, kept).load(simd, added);
                        added.iter().enumerate().for_each(|(at, added)| *line.add(at) += added);
                    }
                }
            },
        )
    }
}

impl Run<'_> {
    /// Computes g, the gradient of each step's sum of taps.
    ///
    /// # Safety
    /// The lines of every step that has a mask can be used, and those of g are a tile's.
    unsafe fn through_silu<S: Simd>(&self, simd: S, fetched: [&Strided; 3]) {
        let patch = self.segment.patch(self.first.max(0), self.steps);
        let ahead = fetched.map(|tensor| Ahead::new(tensor, &patch));
        for (step, mask, paired) in in_pairs(self.masks.len(), |step| self.masks[step]) {
            // SAFETY: the caller's contract.
            unsafe {
                match (mask, paired) {
                    (0, _) => {}
                    (_, true) => self.steps_through_silu::<S, 2>(simd, step, ahead),
                    (_, false) => self.steps_through_silu::<S, 1>(simd, step, ahead),
                }
            }
        }
    }

    /// # Safety
    /// As for [`Run::through_silu`], and the `N` steps from `first` on have one mask, which is not 0.
    #[inline(never)]
    unsafe fn steps_through_silu<S: Simd, const N: usize>(
        &self,
        simd: S,
        first: usize,
        ahead: [Ahead; 3],
    ) {
        simd.vectorize(
            #[inline(always)]
            // SAFETY: the caller's contract.
            || unsafe {
                let (Self { filter: &filter, x, d_activation, g, .. }, first, ahead) =
                    (*self, first, ahead);
                let (x, mask): ([_; N], _) =
                    (std::array::from_fn(|n| x.from(first + n)), self.masks[first]);
                for at in batches::<S>(filter.len) {
                    let sums = filter.sums(simd, x, mask, at);
                    for (n, &sum) in sums.iter().enumerate() {
                        let (step, sum) = (first + n, filter.add_bias(simd, sum, at));
                        ahead.iter().for_each(|ahead| ahead.fetch::<S>(step, at));
                        let mut gradients = load(simd, d_activation.at(step), at);
                        for (i, &divisor) in silu_divisors(simd, sum).iter().enumerate() {
                            gradients[i] *= silu_and_slope(simd, sum[i], divisor).1;
                        }
                        store::<S>(g.at(step), at, gradients);
                    }
                }
            },
        )
    }

    /// # Safety
    /// The lines of every step that has a mask can be read, and `sums` has W + 1 lines of `pitch`.
    #[inline(always)]
    unsafe fn add_to_filter_gradient<S: Simd>(&self, simd: S, sums: &mut [f32], pitch: usize) {
        // A tensor's lines may all fall in one set of the cache, which has only a few ways.
        const STEPS_AT_ONCE: usize = 4;
        let Self { filter: &Filter { width, len, .. }, x, g, .. } = *self;
        for (block, masks) in self.masks[..self.steps].chunks(STEPS_AT_ONCE).enumerate() {
            let (x, g) = (x.from(block * STEPS_AT_ONCE), g.from(block * STEPS_AT_ONCE));
            for at in batches::<S>(len) {
                // SAFETY: the caller's contract.
                unsafe {
                    for tap in 0..width {
                        let line = sums.as_mut_ptr().add(tap * pitch);
                        let mut sum = load(simd, line, at);
                        for (step, mask) in masks.iter().enumerate() {
                            if mask >> tap & 1 != 0 {
                                let input = load(simd, x.at(step + tap), at);
                                sum = add_products::<S>(sum, load(simd, g.at(step), at), input);
                            }
                        }
                        store::<S>(line, at, sum);
                    }
                    let line = sums.as_mut_ptr().add(width * pitch);
                    let mut sum = load(simd, line, at);
                    for (step, &mask) in masks.iter().enumerate() {
                        if mask != 0 {
                            sum = add::<S>(sum, load(simd, g.at(step), at));
                        }
                    }
                    store::<S>(line, at, sum);
                }
            }
        }
    }
}
