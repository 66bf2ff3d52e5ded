//! A Gated DeltaNet layer through prefill and decode, in chunkwise's operations ([`fused`]) and in
//! candle's own ([`plain`]). It times both in turns, and fails unless they agree.
//!
//!     cargo run --release --example gated_delta_net

mod fused;
mod plain;
mod weights;

use std::time::{Duration, Instant};

use candle_core::{Device, Result, Tensor, bail};

use crate::weights::{Cache, Sizes, Weights};

const SIZES: Sizes = Sizes { hidden: 1024, heads: 16, head_dim: 128 };
const BATCH: usize = 4;
const PROMPT_LEN: usize = 512;
const STEPS: usize = 64;
const ROUNDS: usize = 3;
const TOLERANCE: f32 = 1e-4;

struct Layer {
    empty_cache: fn(&Weights, usize) -> Result<Cache>,
    forward: fn(&Weights, &Tensor, &mut Cache) -> Result<Tensor>,
}

const LAYERS: [Layer; 2] = [
    Layer { empty_cache: fused::empty_cache, forward: fused::forward },
    Layer { empty_cache: plain::empty_cache, forward: plain::forward },
];

struct Run {
    /// The outputs of prefill and of decode, and the final state.
    results: [Tensor; 3],
    /// Of prefill and of decode.
    times: [Duration; 2],
}

impl Layer {
    /// Takes `prompt_len` tokens of `hidden` at once, and the others one by one.
    fn run(&self, weights: &Weights, hidden: &Tensor, prompt_len: usize) -> Result<Run> {
        let (batch, tokens, _) = hidden.dims3()?;
        let mut cache = (self.empty_cache)(weights, batch)?;
        let mut timed = |first: usize, calls: usize, len: usize| {
            let inputs = (0..calls).map(|call| hidden.narrow(1, first + call, len)?.contiguous());
            let inputs = inputs.collect::<Result<Vec<_>>>()?;
            hidden.device().synchronize()?;
            let start = Instant::now();
            let outputs = inputs.iter().map(|input| (self.forward)(weights, input, &mut cache));
            let outputs = outputs.collect::<Result<Vec<_>>>()?;
            hidden.device().synchronize()?;
            let time = start.elapsed();
            Tensor::cat(&outputs, 1).map(|outputs| (outputs, time))
        };
        let prefill = timed(0, 1, prompt_len)?;
        let decode = timed(prompt_len, tokens - prompt_len, 1)?;
        Ok(Run { results: [prefill.0, decode.0, cache.state], times: [prefill.1, decode.1] })
    }
}

/// Runs both layers, and returns their times and the largest relative difference of their results.
fn compare(
    weights: &Weights,
    hidden: &Tensor,
    prompt_len: usize,
) -> Result<([[Duration; 2]; 2], f32)> {
    let [ours, theirs] = LAYERS.map(|layer| layer.run(weights, hidden, prompt_len));
    let (ours, theirs, mut largest) = (ours?, theirs?, 0f32);
    let norm = |x: &Tensor| x.sqr()?.sum_all()?.sqrt()?.to_scalar::<f32>();
    let names = ["prefill's output", "decode's output", "the final state"];
    for (name, (ours, theirs)) in names.iter().zip(ours.results.iter().zip(&theirs.results)) {
        let difference = norm(&(ours - theirs)?)? / norm(theirs)?;
        if difference.is_nan() || difference > TOLERANCE {
            bail!("{name} differs by {difference:.1e} between the two layers")
        }
        largest = largest.max(difference);
    }
    Ok(([ours.times, theirs.times], largest))
}

fn main() -> Result<()> {
    let device = Device::cuda_if_available(0)?;
    let weights = Weights::random(SIZES, &device)?;
    let hidden = Tensor::randn(0f32, 1.0, (BATCH, PROMPT_LEN + STEPS, SIZES.hidden), &device)?;
    println!("{SIZES:?} in f32 on {:?}", device.location());
    println!("{BATCH} sequences of {PROMPT_LEN} tokens and {STEPS} steps; best of {ROUNDS}\n");

    let (mut best, mut largest) = ([[f64::INFINITY; 3]; 2], 0f32);
    for _ in 0..ROUNDS {
        let (times, difference) = compare(&weights, &hidden, PROMPT_LEN)?;
        largest = largest.max(difference);
        for (best, [prefill, decode]) in best.iter_mut().zip(times) {
            for (best, time) in best.iter_mut().zip([prefill, decode, prefill + decode]) {
                *best = best.min(time.as_secs_f64() * 1e3);
            }
        }
    }
    println!("{:8}{:>14}{:>14}{:>10}", "", "chunkwise", "candle", "speed-up");
    for (phase, name) in ["prefill", "decode", "both"].into_iter().enumerate() {
        let [ours, theirs] = best.map(|times| times[phase]);
        println!("{name:8}{ours:11.1} ms{theirs:11.1} ms{:9.1}x", theirs / ours);
    }
    println!("\nOutputs and final states agree within {largest:.1e}.");
    Ok(())
}

#[test]
fn both_layers_agree_over_whole_and_partial_chunks_and_steps() -> Result<()> {
    let device = Device::cuda_if_available(0)?;
    let weights = Weights::random(Sizes { hidden: 24, heads: 2, head_dim: 32 }, &device)?;
    compare(&weights, &Tensor::randn(0f32, 1.0, (2, 78, 24), &device)?, 75).map(drop)
}
