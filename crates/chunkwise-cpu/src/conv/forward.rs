//! The forward pass. A task is one block of channels of one chunk of tokens.

use chunkwise_core::conv::ConvProblem;
use chunkwise_core::{Backend, Plan, Report, Result};
use fearless_simd::{Level, Simd, dispatch};

use super::grid::Grid;
use super::segment::Segment;
use super::taps::{Filter, load, store};
use super::tile::{Lines, Tile};
use crate::Cpu;
use crate::math::silu;
use crate::tasks::Tasks;

struct Forward<'e> {
    problem: ConvProblem,
    level: Level,
    grid: Grid,
    outputs: Tasks<'e>,
    /// One per block and sequence, if a row has several chunks: a slot must not be written while
    /// another task may read it.
    stores: Tasks<'e>,
}

/// The lines in the tiles of the filter, x, the residual and the output.
fn tile_lines(problem: &ConvProblem, grid: &Grid) -> [usize; 4] {
    let inputs = &problem.inputs;
    let residual = if inputs.residual.is_some() { grid.steps } else { 0 };
    [inputs.width + 1, grid.steps + inputs.width - 1, residual, grid.steps]
}

impl Backend<ConvProblem> for Cpu<'_> {
    fn plan<'s>(self, problem: ConvProblem) -> Result<Box<dyn Plan + 's>>
    where
        Self: 's,
    {
        let inputs = &problem.inputs;
        let tensors = [&inputs.x, &problem.out].into_iter().chain(&inputs.residual);
        let grid = Grid::new(inputs, tensors, [1024, 16]);
        let floats = tile_lines(&problem, &grid).map(|lines| Tile::floats(grid.pitch, lines));
        let state_work = inputs.states.target.map_or(0, |_| {
            (inputs.sequences.count.saturating_mul(inputs.channels))
                .saturating_mul(inputs.state_len)
        });
        let work = inputs.x.len().saturating_add(state_work);
        let count = if work == 0 { 0 } else { grid.chunks * grid.blocks };
        let outputs = Tasks::new(self.executor, count, work, floats.iter().sum());
        let stores_apart = grid.chunks_per_row > 1 && state_work > 0;
        let count = if stores_apart { inputs.sequences.count * grid.blocks } else { 0 };
        let stores = Tasks::new(self.executor, count, state_work, grid.pitch);
        Ok(Box::new(Forward { problem, level: self.level, grid, outputs, stores }))
    }
}

impl Plan for Forward<'_> {
    fn report(&self) -> Report {
        Report::new("conv_forward", true)
    }

    fn scratch_bytes(&self) -> usize {
        self.outputs.scratch_bytes().max(self.stores.scratch_bytes())
    }

    unsafe fn run(&self, scratch: *mut u8) -> Result<()> {
        let (inputs, blocks) = (&self.problem.inputs, self.grid.blocks);
        // SAFETY: the caller keeps the tensors alive, and each task runs once. Validation proved that
        // no two sequences write one slot or read another's.
        unsafe {
            self.outputs.run(scratch, &|task, floats| {
                dispatch!(self.level, simd => self.write_chunk(simd, task / blocks, task % blocks, floats))
            });
            self.stores.run(scratch, &|task, floats| {
                let segment =
                    Segment::new(inputs, task / blocks, self.grid.channels(inputs, task % blocks));
                dispatch!(self.level, simd => segment.store_states(simd, floats))
            });
        }
        Ok(())
    }
}

impl Forward<'_> {
    /// # Safety
    /// The problem's tensors are alive, and no other thread has this chunk of this block.
    #[inline(always)]
    unsafe fn write_chunk<S: Simd>(
        &self,
        simd: S,
        chunk: usize,
        block: usize,
        mut scratch: &mut [f32],
    ) {
        let (ConvProblem { inputs, out, .. }, grid) = (&self.problem, &self.grid);
        let [mut filter_tile, mut x_tile, mut residual_tile, mut out_tile] =
            tile_lines(&self.problem, grid).map(|lines| Tile::new(&mut scratch, grid.pitch, lines));
        let lag = inputs.width - 1;
        // SAFETY: the caller's contract. Every run is inside its sequence, and fits the tiles.
        unsafe {
            let filter = Filter::load(simd, inputs, grid.channels(inputs, block), &mut filter_tile);
            for (segment, positions) in grid.segments(inputs, chunk, block) {
                for run @ (first, steps) in grid.runs(positions, inputs.dilation) {
                    let oldest = segment.advance(first, -(lag as isize));
                    let x = segment.history(simd, (oldest, steps + lag), &mut x_tile);
                    let residual =
                        inputs.residual.map(|x| segment.read(simd, &x, run, &mut residual_tile));
                    out_tile.write(
                        simd,
                        out,
                        &segment.patch(first, steps),
                        #[inline(always)]
                        |y| {
                            for step in 0..steps {
                                let mask = segment.mask(segment.advance(first, step as isize));
                                let added = residual.map(|lines| lines.at(step).cast_const());
                                self.write_token(
                                    simd,
                                    &filter,
                                    (x.from(step), mask),
                                    added,
                                    y.at(step),
                                );
                            }
                        },
                    );
                }
                if grid.chunks_per_row == 1 {
                    segment.store_states(simd, out_tile.line(0));
                }
            }
        }
    }

    /// # Safety
    /// The lines are as long as the filter's, x has one per tap, and nothing else uses `y`.
    #[inline(always)]
    unsafe fn write_token<S: Simd>(
        &self,
        simd: S,
        filter: &Filter,
        (x, mask): (Lines, u32),
        residual: Option<*const f32>,
        y: *mut f32,
    ) {
        let activates = self.problem.inputs.silu;
        // SAFETY: the caller's contract.
        unsafe {
            if mask == 0 {
                return y.write_bytes(0, filter.len);
            }
            filter.for_each_sum(
                simd,
                x,
                mask,
                #[inline(always)]
                |at, sum| {
                    let sum = sum + load(simd, filter.bias, at);
                    let mut result = if activates { silu(simd, sum) } else { sum };
                    if let Some(residual) = residual {
                        result += load(simd, residual, at);
                    }
                    store::<S>(y, at, result);
                },
            );
        }
    }
}
