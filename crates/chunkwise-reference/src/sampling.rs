//! Min-p renormalisation, and what a draw from logits may give.

use crate::Array;

/// Keeps each `p >= min_p * max(p)` of `probs`, `[rows, vocab]`, and divides by the kept sum or by
/// 1e-20, whichever is more. The product is rounded to f32, as the operation defines it.
pub fn min_p_renorm(probs: &Array, min_p: &[f64]) -> Array {
    let mut result = probs.clone();
    for (row, &min_p) in min_p.iter().enumerate() {
        let values = result.at_mut(&[row]);
        let cut = f64::from((min_p * maximum(values)) as f32);
        values.iter_mut().for_each(|p| *p = if *p >= cut { *p } else { 0.0 });
        let sum = values.iter().sum::<f64>().max(1e-20);
        values.iter_mut().for_each(|p| *p /= sum);
    }
    result
}

/// NaN if any value is.
fn maximum(values: &[f64]) -> f64 {
    values.iter().fold(f64::NEG_INFINITY, |most, &x| if x > most || x.is_nan() { x } else { most })
}

/// Each token's probability after temperature, softmax and min-p, or `None` if no token can be drawn.
pub fn distribution(logits: &[f64], temperature: f64, min_p: f64) -> Option<Vec<f64>> {
    let most = Some(maximum(logits)).filter(|most| most.is_finite())?;
    let first = logits.iter().position(|&logit| logit == most);
    let weigh = |(token, logit): (usize, &f64)| match ((logit - most) / temperature).exp() {
        _ if temperature == 0.0 => f64::from(Some(token) == first),
        ratio if ratio >= min_p => ratio,
        _ => 0.0,
    };
    let weights: Vec<f64> = logits.iter().enumerate().map(weigh).collect();
    let sum: f64 = weights.iter().sum();
    Some(weights.iter().map(|weight| weight / sum).collect())
}

/// The number from 0 to 1 at which a draw inverts the cumulative distribution. `stream` is the row's
/// index where rows share a seed, and else 0.
pub fn uniform(seed: u64, offset: u64, stream: u64) -> f64 {
    const WORD: u64 = 1 << 32;
    let mut words = [offset % WORD, offset / WORD, stream % WORD, stream / WORD];
    for round in 0..10 {
        let keys = [seed % WORD + round * 0x9E37_79B9, seed / WORD + round * 0xBB67_AE85];
        let products = [words[2] * 0xCD9E_8D57, words[0] * 0xD251_1F53];
        for pair in 0..2 {
            words[2 * pair] = ((products[pair] / WORD) ^ words[2 * pair + 1] ^ keys[pair]) % WORD;
            words[2 * pair + 1] = products[pair] % WORD;
        }
    }
    (words[1] as f64 + words[0] as f64 / WORD as f64) / WORD as f64
}
