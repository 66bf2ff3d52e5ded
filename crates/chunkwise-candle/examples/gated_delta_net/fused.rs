//! The layer in chunkwise's operations. Both parts of its cache are updated in place.

use candle_core::{DType, Result, Tensor};
use chunkwise_candle::{
    AttentionOptions, ConvActivation, ConvOptions, Gate, Interleaving, NormOptions, Pool,
    ProjectionOptions, State, StepOptions, causal_conv, decode_step, gated_rms_norm,
    interleaved_linear, linear_attention,
};

use crate::weights::{Cache, Sizes, TAPS, Weights};

pub fn empty_cache(weights: &Weights, batch: usize) -> Result<Cache> {
    let (Sizes { heads, head_dim, .. }, device) = (weights.sizes, weights.input.device());
    let conv = Tensor::zeros((batch, TAPS - 1, 3 * weights.sizes.inner()), DType::F32, device)?;
    let state = Tensor::zeros((batch, heads, head_dim, head_dim), DType::F32, device)?;
    // Any strides work, and these keep the channels together, as they are in the input.
    Ok(Cache { conv: conv.transpose(1, 2)?, state })
}

/// Takes `hidden`, `[batch, tokens, hidden]`, through the layer.
pub fn forward(weights: &Weights, hidden: &Tensor, cache: &mut Cache) -> Result<Tensor> {
    let Sizes { heads, head_dim, .. } = weights.sizes;
    let (batch, tokens, _) = hidden.dims3()?;
    let [x, gate, beta, decay] =
        weights.sizes.parts().map(|rows| project(hidden, &weights.input, rows));
    let (x, beta, decay) = (x?, beta?, decay?);
    let gate = gate?.reshape((batch, tokens, heads, head_dim))?;

    let mut decay_gate = Gate::new(&weights.a_log);
    decay_gate.dt_bias = Some(&weights.dt_bias);
    let mut attention = AttentionOptions::default();
    (attention.log_decay, attention.gate) = (Some(&decay), Some(decay_gate));
    (attention.beta, attention.beta_sigmoid_scale) = (Some(&beta), Some(1.0));
    attention.normalize_qk = true;
    let mut norm = NormOptions::default();
    norm.weight = Some(&weights.norm);
    let (conv_state, state) = (Pool::new(&cache.conv), Pool::new(&cache.state));

    let y = if tokens == 1 {
        let mut step = StepOptions::default();
        (step.attention, step.norm) = (attention, norm);
        decode_step(&x, &weights.conv, &gate, conv_state, state, step)?
    } else {
        let mut conv = ConvOptions::default();
        (conv.activation, conv.state) = (ConvActivation::Silu, Some(State::Pool(conv_state)));
        let (x, _) = causal_conv(&x, &weights.conv, conv)?;
        // In this order both are views. candle copies what it reshapes after narrowing it.
        let x = x.reshape((batch, tokens, 3 * heads, head_dim))?;
        let [q, k, v] = [0, 1, 2].map(|part| x.narrow(2, part * heads, heads));
        attention.state = Some(State::Pool(state));
        let (o, _) = linear_attention(&q?, &k?, &v?, attention)?;
        gated_rms_norm(&o, &gate, norm)?
    };
    project(&y.flatten_from(2)?, &weights.output, (0, weights.sizes.hidden))
}

/// The product with `width` rows of `weight`, from `offset` on.
fn project(x: &Tensor, weight: &Tensor, (offset, width): (usize, usize)) -> Result<Tensor> {
    let rows = Interleaving { offset, width, period: weight.dim(0)? };
    interleaved_linear(x, weight, rows, ProjectionOptions::default())
}
