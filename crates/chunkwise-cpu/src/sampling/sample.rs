//! Sampling by the inverse of the cumulative distribution.
//!
//! A token's weight is an integer, made by IEEE operations alone, which `kernels/sampling/sample.cu`
//! repeats one for one. So every device draws the same token. `docs/sampling.md` has the definition,
//! which must never change.

use chunkwise_core::sampling::{SampleInputs, SampleProblem, fraction_bits};
use chunkwise_core::{Backend, DType, Plan, Report, Result};
use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

use super::blocks::{BLOCK_LEN, Block, Blocks, power_of_two, sum_whole_parts};
use super::philox::random_bits;
use crate::Cpu;
use crate::tasks::Tasks;

struct SamplePlan<'e> {
    problem: SampleProblem,
    level: Level,
    tasks: Tasks<'e>,
}

impl Backend<SampleProblem> for Cpu<'_> {
    fn plan<'s>(self, problem: SampleProblem) -> Result<Box<dyn Plan + 's>>
    where
        Self: 's,
    {
        let inputs = &problem.inputs;
        // Each block has a u64 sum and an f32 maximum.
        let floats = 3 * inputs.vocab.div_ceil(BLOCK_LEN);
        let tasks = Tasks::new(self.executor, inputs.rows, inputs.logits.len(), floats);
        Ok(Box::new(SamplePlan { problem, level: self.level, tasks }))
    }
}

impl Plan for SamplePlan<'_> {
    fn report(&self) -> Report {
        Report::new("sample_blocks", self.problem.inputs.logits.is_dense_along(1))
    }

    fn scratch_bytes(&self) -> usize {
        self.tasks.scratch_bytes()
    }

    unsafe fn run(&self, scratch: *mut u8) -> Result<()> {
        let SampleProblem { inputs, out, .. } = &self.problem;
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
    /// No logit below this has any weight.
    least_logit: f32,
    /// The weight of the likeliest token.
    unit: f32,
}

impl Weigher {
    fn new(maximum: f32, temperature: f32, min_p: f32, vocab: usize) -> Self {
        let scale =
            (std::f32::consts::LOG2_E / temperature.abs()).clamp(f32::MIN_POSITIVE, f32::MAX);
        // The margin is far wider than any rounding, so this bound decides nothing that the
        // weights would not, and need not be the same on every device.
        let reach = if temperature == 0.0 { 0.0 } else { min_p.log2().max(-40.0) - 0.01 };
        let unit = power_of_two(fraction_bits(vocab) as i32);
        Self { maximum, scale, min_p, least_logit: maximum + reach / scale, unit }
    }

    /// The weights are the integer parts of what this leaves.
    #[inline(always)]
    fn weigh<S: Simd>(&self, simd: S, logits: &Block, weights: &mut Block) {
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
            let kept = logits.simd_ge(self.least_logit) & ratio.simd_ge(self.min_p);
            kept.select(ratio * self.unit, S::f32s::splat(simd, 0.0)).store_slice(weights);
        }
    }
}

/// The first position where the running sum of `weights` exceeds `target`, which loses all before.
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
    let (sums, maxima) = scratch[..3 * blocks].split_at_mut(2 * blocks);
    // SAFETY: the caller's contract.
    let (mut logits, temperature, min_p, seed, offset) = unsafe {
        let SampleInputs { logits, temperature, min_p, seed, offset, .. } = inputs;
        (Blocks::new(logits, row), temperature.at(row), min_p.at(row), seed.at(row), offset.at(row))
    };
    let maximum = logits.find_maxima(simd, maxima, |_| ()).filter(|maximum| maximum.is_finite())?;
    let weigher = Weigher::new(maximum, temperature, min_p, inputs.vocab);
    let sums: &mut [u64] = bytemuck::cast_slice_mut(sums);
    let mut weights = [0.0; BLOCK_LEN];
    for (block, sum) in sums.iter_mut().enumerate() {
        *sum = 0;
        if maxima[block] >= weigher.least_logit {
            weigher.weigh(simd, logits.read(simd, block), &mut weights);
            *sum = sum_whole_parts(simd, &weights);
        }
    }
    let stream = if inputs.seed.shared { row as u64 } else { 0 };
    let random = if temperature == 0.0 { 0 } else { random_bits(seed, offset, stream) };
    let total: u64 = sums.iter().sum();
    let mut target = ((u128::from(random) * u128::from(total)) >> 64) as u64;
    let block = locate(sums.iter().copied(), &mut target)?;
    weigher.weigh(simd, logits.read(simd, block), &mut weights);
    Some(block * BLOCK_LEN + locate(weights.iter().map(|&weight| weight as u64), &mut target)?)
}
