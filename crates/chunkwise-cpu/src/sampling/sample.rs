//! Sampling by the inverse of the cumulative distribution.
//!
//! A token's weight is an integer, made by IEEE operations alone, which `kernels/sampling/weigher.cuh`
//! repeats one for one. So every device draws the same token. `docs/reference/sampling.md` has the
//! definition, which must never change.

use chunkwise_core::sampling::{SampleInputs, SampleProblem, fraction_bits};
use chunkwise_core::{Backend, DType, Plan, Report, Result};
use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

use super::blocks::{BLOCK_LEN, Block, Blocks, power_of_two, sum_whole_parts};
use super::cuts::{self, Search, Weights, share_of};
use super::philox::random_bits;
use crate::Cpu;
use crate::tasks::Tasks;

struct SamplePlan<'e> {
    tuned: bool,
    level: Level,
    tasks: Tasks<'e>,
}

impl Backend<SampleProblem> for Cpu<'_> {
    fn plan<'s>(self, problem: &SampleProblem) -> Result<Box<dyn Plan<SampleProblem> + 's>>
    where
        Self: 's,
    {
        let inputs = &problem.inputs;
        // Each block has a u64 sum and an f32 maximum.
        let floats =
            3 * inputs.vocab.div_ceil(BLOCK_LEN) + cuts::scratch_floats(&inputs.cuts, inputs.vocab);
        let tasks = Tasks::new(self.executor, inputs.rows, inputs.logits.len(), floats);
        Ok(Box::new(SamplePlan {
            tuned: inputs.logits.is_dense_along(1),
            level: self.level,
            tasks,
        }))
    }
}

impl Plan<SampleProblem> for SamplePlan<'_> {
    fn report(&self) -> Report {
        Report::new("sample_blocks", self.tuned)
    }

    fn scratch_bytes(&self) -> usize {
        self.tasks.scratch_bytes()
    }

    unsafe fn run(&self, problem: &SampleProblem, scratch: *mut u8) -> Result<()> {
        let SampleProblem { inputs, out, .. } = problem;
        // SAFETY: the caller's contract, and each task writes an element of its own, whose type
        // validation checked to hold every id.
        unsafe {
            self.tasks.run(scratch, &|row, scratch| {
                let token = dispatch!(self.level, simd => draw(simd, inputs, row, scratch));
                let id = token.map_or(-1, |token| token as i64);
                match out.dtype() {
                    DType::I32 => out.address(&[row]).cast::<i32>().write(id as i32),
                    _ => out.address(&[row]).cast::<i64>().write(id),
                }
            });
        }
        Ok(())
    }
}

/// Turns a row's logits into weights.
struct Weigher {
    maximum: f32,
    /// From a difference of logits to the binary logarithm of a ratio of probabilities.
    scale: f32,
    min_p: f32,
    /// The weight of the likeliest token.
    unit: f32,
}

impl Weigher {
    fn new(maximum: f32, temperature: f32, min_p: f32, vocab: usize) -> Self {
        let scale =
            (std::f32::consts::LOG2_E / temperature.abs()).clamp(f32::MIN_POSITIVE, f32::MAX);
        Self { maximum, scale, min_p, unit: power_of_two(fraction_bits(vocab) as i32) }
    }
}

impl Weights for Weigher {
    /// The margin is far wider than any rounding, so this bound decides nothing that the weights
    /// would not, and need not be the same on every device.
    fn bound(&self, weight: f32) -> f32 {
        (self.maximum + ((weight / self.unit).log2() - 0.01) / self.scale).max(f32::MIN)
    }

    #[inline(always)]
    fn weigh<S: Simd>(&self, simd: S, logits: &Block, least: f32, weights: &mut Block) {
        // Adding it rounds to an integer, and leaves that in the low bits.
        const ROUNDER: f32 = (3 << 22) as f32;
        // A minimax fit of 2^f from -1/2 to 1/2, within 1.1e-7. The highest power comes first.
        #[expect(clippy::approx_constant, reason = "fitted, and not quite ln 2")]
        const POLYNOMIAL: [f32; 6] =
            [0.0013264727, 0.009671513, 0.055507336, 0.24022242, 0.693147, 1.0];
        let lanes = S::f32s::LEN;
        for (logits, weights) in logits.chunks_exact(lanes).zip(weights.chunks_exact_mut(lanes)) {
            let logits = S::f32s::from_slice(simd, logits);
            let exponent = ((logits - self.maximum) * self.scale).max(-64.0);
            let rounded = exponent + ROUNDER;
            let fraction = exponent - (rounded - ROUNDER);
            let mut power = S::f32s::splat(simd, POLYNOMIAL[0]);
            for &coefficient in &POLYNOMIAL[1..] {
                power = power.mul_add_precise(fraction, coefficient);
            }
            let ratio = S::f32s::from_bits(power.to_bits() + (rounded.to_bits() << 23));
            let kept = logits.simd_ge(least) & ratio.simd_ge(self.min_p);
            kept.select(ratio * self.unit, S::f32s::splat(simd, 0.0)).store_slice(weights);
        }
    }
}

/// The first position where the running sum of `weights` exceeds `target`. The weights before that
/// position are subtracted from `target`.
fn locate(mut weights: impl Iterator<Item = u64>, target: &mut u64) -> Option<usize> {
    weights.position(|weight| target.checked_sub(weight).map(|rest| *target = rest).is_none())
}

/// # Safety
/// The tensors are alive in host memory, and have that row.
#[inline(always)]
unsafe fn draw<S: Simd>(
    simd: S,
    inputs: &SampleInputs,
    row: usize,
    scratch: &mut [f32],
) -> Option<usize> {
    let blocks = inputs.vocab.div_ceil(BLOCK_LEN);
    let (sums, rest) = scratch.split_at_mut(2 * blocks);
    let (maxima, list) = rest.split_at_mut(blocks);
    // SAFETY: the caller's contract.
    let (mut logits, temperature, min_p, seed, offset) = unsafe {
        let SampleInputs { logits, temperature, min_p, seed, offset, .. } = inputs;
        (Blocks::new(logits, row), temperature.at(row), min_p.at(row), seed.at(row), offset.at(row))
    };
    let maximum = logits.find_maxima(simd, maxima, |_| ()).filter(|maximum| maximum.is_finite())?;
    let weigher = Weigher::new(maximum, temperature, min_p, inputs.vocab);
    // SAFETY: the caller's contract.
    let (top_k, top_p) = unsafe { (inputs.cuts.top_k.at(row), inputs.cuts.top_p.at(row)) };
    let full = &Weigher { min_p: 0.0, ..weigher };
    let mut search = Search { row: &mut logits, maxima, weights: full, list };
    // No cut removes the largest logits, which are all that temperature 0 needs.
    let (cut, top_p) = match temperature {
        0.0 => (maximum, 1.0),
        _ => (search.cut(simd, full.bound(1.0), top_k, 1.0), top_p),
    };
    let mut least = cut.max(weigher.bound((min_p * weigher.unit).max(1.0)));
    let mut full_total = (top_p < 1.0 && min_p > 0.0).then(
        #[inline(always)]
        || search.total_weight(simd, cut),
    );
    let sums: &mut [u64] = bytemuck::cast_slice_mut(sums);
    let mut weights = [0.0; BLOCK_LEN];
    let mut stream = if inputs.seed.shared { row as u64 } else { 0 };
    // Top-p keeps a token if the larger ones weigh less than its share. Otherwise the next attempt
    // draws from those.
    let mut drawn = None;
    loop {
        for (block, sum) in sums.iter_mut().enumerate() {
            *sum = 0;
            if maxima[block] >= least {
                weigher.weigh(simd, search.row.read(simd, block), least, &mut weights);
                *sum = sum_whole_parts(simd, &weights);
            }
        }
        let total: u64 = sums.iter().sum();
        let need = share_of(*full_total.get_or_insert(total), top_p);
        if drawn.is_some() && total < need {
            return drawn;
        }
        let random = if temperature == 0.0 { 0 } else { random_bits(seed, offset, stream) };
        let mut target = ((u128::from(random) * u128::from(total)) >> 64) as u64;
        let block = locate(sums.iter().copied(), &mut target)?;
        let values = search.row.read(simd, block);
        weigher.weigh(simd, values, least, &mut weights);
        let position = locate(weights.iter().map(|&weight| weight as u64), &mut target)?;
        drawn = Some(block * BLOCK_LEN + position);
        if top_p == 1.0 {
            return drawn;
        }
        (least, stream) = (values[position].next_up(), stream.wrapping_add(1 << 48));
    }
}
