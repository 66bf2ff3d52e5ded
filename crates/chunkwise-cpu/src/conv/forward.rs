//! The forward pass. A task is one block of channels of one chunk of tokens.

use chunkwise_core::conv::ConvProblem;
use chunkwise_core::{Backend, Plan, Report, Result};
use fearless_simd::{Level, Simd, dispatch};

use super::along_time;
use super::grid::Grid;
use super::segment::Segment;
use super::taps::{Filter, activate, batches, in_pairs, store};
use super::tile::{Ahead, Lines, Tile};
use crate::Cpu;
use crate::tasks::Tasks;

struct Forward<'e> {
    level: Level,
    grid: Grid,
    outputs: Tasks<'e>,
    /// One per block and sequence, if a row has several chunks: a slot must not be written while
    /// another task may read it.
    stores: Tasks<'e>,
}

/// The lines in the tiles of the filter, the output gate, the residual and the output, and then in
/// those of [`Segment::history`].
fn tile_lines(problem: &ConvProblem, grid: &Grid) -> [usize; 7] {
    let (inputs, reached) = (&problem.inputs, grid.steps + problem.inputs.width - 1);
    let [gate, residual] =
        [&inputs.output_gate, &inputs.residual].map(|x| x.map_or(0, |_| grid.steps));
    let factor = inputs.input_gate.map_or(0, |_| reached);
    [inputs.width + 1, gate, residual, grid.steps, reached, factor, factor]
}

impl Backend<ConvProblem> for Cpu<'_> {
    fn plan<'s>(self, problem: &ConvProblem) -> Result<Box<dyn Plan<ConvProblem> + 's>>
    where
        Self: 's,
    {
        let inputs = &problem.inputs;
        let grid = Grid::new(inputs, inputs.per_token().chain([&problem.out]), [1024, 16]);
        let floats = tile_lines(problem, &grid).map(|lines| Tile::floats(grid.pitch, lines));
        let state_work = inputs.states.target.map_or(0, |_| {
            (inputs.sequences.count.saturating_mul(inputs.channels))
                .saturating_mul(inputs.state_len)
        });
        let work = inputs.x.len().saturating_add(state_work);
        let count = if work == 0 { 0 } else { grid.chunks * grid.blocks };
        let outputs = Tasks::new(
            self.executor,
            count,
            work,
            floats.iter().sum::<usize>() + along_time::SCRATCH_FLOATS,
        );
        let stores_apart = grid.chunks_per_row > 1 && state_work > 0;
        let count = if stores_apart { inputs.sequences.count * grid.blocks } else { 0 };
        let stores = Tasks::new(self.executor, count, state_work, grid.pitch);
        Ok(Box::new(Forward { level: self.level, grid, outputs, stores }))
    }
}

impl Plan<ConvProblem> for Forward<'_> {
    fn report(&self) -> Report {
        Report::new("conv_forward", true)
    }

    fn scratch_bytes(&self) -> usize {
        self.outputs.scratch_bytes().max(self.stores.scratch_bytes())
    }

    unsafe fn run(&self, problem: &ConvProblem, scratch: *mut u8) -> Result<()> {
        let (inputs, blocks) = (&problem.inputs, self.grid.blocks);
        // SAFETY: the caller keeps the tensors alive, and each task runs once. Validation proved that
        // no two sequences write one slot or read another's.
        unsafe {
            self.outputs.run(scratch, &|task, floats| {
                dispatch!(self.level, simd => self.write_chunk(simd, problem, task / blocks, task % blocks, floats))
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
        problem: &ConvProblem,
        chunk: usize,
        block: usize,
        mut scratch: &mut [f32],
    ) {
        let (ConvProblem { inputs, out, .. }, grid) = (problem, &self.grid);
        let [mut filter_tile, mut gate_tile, mut residual_tile, mut out_tile, mut x_tiles @ ..] =
            tile_lines(problem, grid).map(|lines| Tile::new(&mut scratch, grid.pitch, lines));
        let lag = inputs.width - 1;
        // SAFETY: the caller's contract. Every run is inside its sequence, and fits the tiles.
        unsafe {
            let filter = Filter::load(simd, inputs, grid.channels(inputs, block), &mut filter_tile);
            for (segment, mut positions) in grid.segments(inputs, chunk, block) {
                if along_time::takes(problem) {
                    positions = along_time::write(simd, problem, &segment, positions, scratch);
                }
                for run @ (first, steps) in grid.runs(positions, inputs.dilation) {
                    let oldest = segment.advance(first, -(lag as isize));
                    let x = segment.history(simd, (oldest, steps + lag), &mut x_tiles).inputs;
                    let gate = inputs
                        .output_gate
                        .as_ref()
                        .map(|x| segment.read(simd, x, run, &mut gate_tile));
                    let residual =
                        inputs.residual.map(|x| segment.read(simd, &x, run, &mut residual_tile));
                    let patch = segment.patch(first, steps);
                    let ahead = [&inputs.x, out].map(|tensor| Ahead::new(tensor, &patch));
                    out_tile.write(simd, out, &patch, |y| {
                        let run = Run { filter, silu: inputs.silu, x, gate, residual, y, ahead };
                        let mask = |step| segment.mask(segment.advance(first, step as isize));
                        for (step, mask, paired) in in_pairs(steps, mask) {
                            match paired {
                                true => run.write::<S, 2>(simd, step, mask),
                                false => run.write::<S, 1>(simd, step, mask),
                            }
                        }
                    });
                }
                if grid.chunks_per_row == 1 {
                    segment.store_states(simd, out_tile.line(0));
                }
            }
        }
    }
}

/// The lines of some steps.
#[derive(Clone, Copy)]
struct Run {
    filter: Filter,
    silu: bool,
    /// From the first step's oldest tap on.
    x: Lines,
    gate: Option<Lines>,
    residual: Option<Lines>,
    y: Lines,
    ahead: [Ahead; 2],
}

impl Run {
    /// Writes `N` steps from `first` on.
    ///
    /// # Safety
    /// Their lines are as long as the filter's, and nothing else uses those of `y`.
    #[inline(never)]
    unsafe fn write<S: Simd, const N: usize>(&self, simd: S, first: usize, mask: u32) {
        simd.vectorize(
            #[inline(always)]
            // SAFETY: the caller's contract.
            || unsafe {
                let (Self { filter, silu, x, gate, residual, y, ahead }, first, mask) =
                    (*self, first, mask);
                if mask == 0 {
                    return (first..first + N)
                        .for_each(|step| y.at(step).write_bytes(0, filter.len));
                }
                let x: [_; N] = std::array::from_fn(|n| x.from(first + n));
                for at in batches::<S>(filter.len) {
                    let sums = filter.sums(simd, x, mask, at);
                    for (n, &sum) in sums.iter().enumerate() {
                        let (step, sum) = (first + n, filter.add_bias(simd, sum, at));
                        ahead.iter().for_each(|ahead| ahead.fetch::<S>(step, at));
                        let others = [gate.map(|x| x.at(step)), residual.map(|x| x.at(step))];
                        store::<S>(y.at(step), at, activate(simd, sum, silu, others, at));
                    }
                }
            },
        )
    }
}
