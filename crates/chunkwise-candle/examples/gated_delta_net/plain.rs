//! The same layer in candle's own operations, written for speed: the convolution is shifted
//! products, since `conv1d` takes its groups one by one, and a prompt goes in chunks.

use candle_core::{D, DType, Result, Tensor};

use crate::weights::{Cache, EPS, Sizes, TAPS, Weights};

const CHUNK_LEN: usize = 64;

pub fn empty_cache(weights: &Weights, batch: usize) -> Result<Cache> {
    let (Sizes { heads, head_dim, .. }, device) = (weights.sizes, weights.input.device());
    let conv = Tensor::zeros((batch, TAPS - 1, 3 * weights.sizes.inner()), DType::F32, device)?;
    let state = Tensor::zeros((batch, heads, head_dim, head_dim), DType::F32, device)?;
    Ok(Cache { conv, state })
}

/// Takes `hidden`, `[batch, tokens, hidden]`, through the layer.
pub fn forward(weights: &Weights, hidden: &Tensor, cache: &mut Cache) -> Result<Tensor> {
    let Sizes { heads, head_dim, .. } = weights.sizes;
    let (batch, tokens, _) = hidden.dims3()?;
    let projected = project(hidden, &weights.input)?;
    let [x, gate, beta, decay] =
        weights.sizes.parts().map(|(first, len)| projected.narrow(2, first, len));
    let x = convolve(&x?, &weights.conv, &mut cache.conv)?;

    // From here on the axes are batch, heads, tokens and channels.
    let x = x.reshape((batch, tokens, 3 * heads, head_dim))?.transpose(1, 2)?;
    let [q, k, v] = [0, 1, 2].map(|part| x.narrow(1, part * heads, heads)?.contiguous());
    let (q, k, v) = ((normalize(&q?)? / (head_dim as f64).sqrt())?, normalize(&k?)?, v?);
    let column = |x: Tensor| x.transpose(1, 2)?.unsqueeze(3)?.contiguous();
    let beta = column((beta?.neg()?.exp()? + 1.0)?.recip()?)?;
    let softplus = (decay?.broadcast_add(&weights.dt_bias)?.exp()? + 1.0)?.log()?;
    let log_decay = column(softplus.broadcast_mul(&weights.a_log.exp()?.neg()?)?)?;

    let mut outputs = Vec::new();
    for first in (0..tokens).step_by(CHUNK_LEN) {
        let len = CHUNK_LEN.min(tokens - first);
        let [q, k, v, beta, log_decay] =
            [&q, &k, &v, &beta, &log_decay].map(|x| x.narrow(2, first, len)?.contiguous());
        let advance = if len == 1 { one_token } else { chunk };
        outputs.push(advance([&q?, &k?, &v?, &beta?, &log_decay?], &mut cache.state)?);
    }
    let o = Tensor::cat(&outputs, 2)?;

    let root = (o.sqr()?.mean_keepdim(D::Minus1)? + EPS)?.sqrt()?;
    let y = o.broadcast_div(&root)?.broadcast_mul(&weights.norm)?;
    let y = (y.transpose(1, 2)?.flatten_from(2)? * gate?.silu()?)?;
    project(&y, &weights.output)
}

fn project(x: &Tensor, weight: &Tensor) -> Result<Tensor> {
    let (batch, tokens, _) = x.dims3()?;
    x.flatten_to(1)?.matmul(&weight.t()?)?.reshape((batch, tokens, ()))
}

fn convolve(x: &Tensor, weight: &Tensor, history: &mut Tensor) -> Result<Tensor> {
    let (tokens, taps) = (x.dim(1)?, weight.t()?.contiguous()?);
    let x = Tensor::cat(&[history.clone(), x.contiguous()?], 1)?;
    *history = x.narrow(1, tokens, TAPS - 1)?.contiguous()?;
    let term = |tap| x.narrow(1, tap, tokens)?.broadcast_mul(&taps.get(tap)?);
    (1..TAPS).try_fold(term(0)?, |sum, tap| sum + term(tap)?)?.silu()
}

fn normalize(x: &Tensor) -> Result<Tensor> {
    x.broadcast_div(&(x.sqr()?.sum_keepdim(D::Minus1)? + EPS)?.sqrt()?)
}

fn one_token([q, k, v, beta, log_decay]: [&Tensor; 5], state: &mut Tensor) -> Result<Tensor> {
    let decayed = state.broadcast_mul(&log_decay.exp()?)?;
    let update = (v - k.matmul(&decayed)?)?.broadcast_mul(beta)?;
    *state = (decayed + k.t()?.matmul(&update)?)?;
    q.matmul(state)
}

fn chunk([q, k, v, beta, log_decay]: [&Tensor; 5], state: &mut Tensor) -> Result<Tensor> {
    let (len, device) = (q.dim(2)?, q.device());
    let (lower, identity) =
        (Tensor::tril2(len, DType::F32, device)?, Tensor::eye(len, DType::F32, device)?);
    let sums = lower.broadcast_matmul(log_decay)?;
    let between = sums.broadcast_sub(&sums.t()?)?.minimum(0f32)?.exp()?.broadcast_mul(&lower)?;

    // (I - N)^-1 = (I + N) (I + N^2) (I + N^4) .., where N is strictly lower.
    let overlaps = (k.matmul(&k.t()?)? * &between)?.broadcast_mul(beta)?;
    let mut power = overlaps.broadcast_mul(&(&identity - &lower)?)?;
    let mut inverse = power.broadcast_add(&identity)?;
    for _ in 1..len.next_power_of_two().ilog2() {
        power = power.matmul(&power)?;
        inverse = (inverse.matmul(&power)? + &inverse)?;
    }

    let (since_start, total) = (sums.exp()?, sums.narrow(2, len - 1, 1)?);
    let recalled = k.matmul(state)?.broadcast_mul(&since_start)?;
    let updates = inverse.matmul(&(v - recalled)?.broadcast_mul(beta)?)?;
    let within = (q.matmul(&k.t()?)? * between)?.matmul(&updates)?;
    let o = (q.matmul(state)?.broadcast_mul(&since_start)? + within)?;
    let writers = k.broadcast_mul(&total.broadcast_sub(&sums)?.exp()?)?;
    *state = (state.broadcast_mul(&total.exp()?)? + writers.t()?.matmul(&updates)?)?;
    Ok(o)
}
