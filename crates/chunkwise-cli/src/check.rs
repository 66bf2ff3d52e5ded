//! Requiring finite results, and comparing a sample of them with the f64 reference.
//!
//! The sample is the first value head of the first sequence and the last of the last, with the conv
//! channels that feed them. The attention's reference starts from the conv's actual output, so each
//! error belongs to one operation.

use std::ops::Range;

use anyhow::{Result, bail};
use chunkwise::DType;
use chunkwise_reference::attention::{Attention, Gate};
use chunkwise_reference::conv::Conv;
use chunkwise_reference::{Array, Deviation};

use crate::host::HostTensor;
use crate::layer::{Layer, Sizes};

/// The epsilon of the q/k norm.
pub const QK_EPS: f32 = 1e-6;

/// A longer sequence is checked this far, and its final state is not.
const MAX_TOKENS: usize = 8192;

/// What the layer computed.
pub struct Results {
    /// The conv's output, `[B, T, D]`.
    pub mixed: HostTensor,
    pub out: HostTensor,
    pub state: HostTensor,
}

/// Relative L2 errors.
pub struct Accuracy {
    pub error: f64,
    pub allowed: f64,
}

/// Names the first element of the results that is infinite or NaN.
pub fn all_finite(Results { mixed, out, state }: &Results) -> Result<()> {
    let results =
        [("conv", "output", mixed), ("attention", "output", out), ("attention", "state", state)];
    for (operation, name, tensor) in results {
        if let Some(at) = tensor.first_not_finite() {
            bail!("the {operation} has values that are not finite, first at {at:?} of its {name}");
        }
    }
    Ok(())
}

/// The conv's accuracy and the attention's.
pub fn sample(layer: &Layer, results: &Results) -> [Accuracy; 2] {
    let filled = || layer.sequences().enumerate().filter(|(_, tokens)| !tokens.is_empty());
    let ends = [(filled().next(), 0), (filled().next_back(), layer.sizes.value_heads - 1)];
    let mut errors = [0.0f64; 2];
    for (sequence, head) in ends {
        let (sequence, all) = sequence.expect("a layer has a token");
        let tokens = all.start..all.end.min(all.start + MAX_TOKENS);
        let final_state = (tokens == all).then_some(sequence);
        let part = Part { layer, results, tokens, head };
        errors = [errors[0].max(part.conv()), errors[1].max(part.attention(final_state))];
    }
    // The conv is allowed the most that one rounding can cost.
    let allowed = match layer.qkv.dtype() {
        DType::BF16 => [4e-3, 8e-3],
        DType::F16 => [5e-4, 5e-3],
        _ => [3e-6, 3e-5],
    };
    [0, 1].map(|i| Accuracy { error: errors[i], allowed: allowed[i] })
}

/// One value head, over the first `tokens` of a sequence.
struct Part<'a> {
    layer: &'a Layer,
    results: &'a Results,
    tokens: Range<usize>,
    head: usize,
}

fn error(actual: &Array, expected: &Array) -> f64 {
    Deviation::between(actual.values(), expected.values()).relative
}

impl Part<'_> {
    /// The channels of its q, k and v.
    fn channels(&self) -> [Vec<usize>; 3] {
        let Sizes { key_heads, value_heads, key_dim, value_dim, .. } = self.layer.sizes;
        let query = self.head / (value_heads / key_heads) * key_dim;
        let value = 2 * key_heads * key_dim + self.head * value_dim;
        [(query, key_dim), (query + key_heads * key_dim, key_dim), (value, value_dim)]
            .map(|(start, len)| (start..start + len).collect())
    }

    /// Some `columns` of a `[B, T, width]` tensor, as `[1, tokens, columns]`.
    fn take(&self, tensor: &HostTensor, width: usize, columns: &[usize]) -> Array {
        let block = tensor.block(width, self.tokens.clone(), columns);
        block.reshape(&[1, self.tokens.len(), columns.len()])
    }

    fn conv(&self) -> f64 {
        let (layer, channels) = (self.layer, self.channels().concat());
        let (width, taps) = (layer.sizes.channels(), layer.sizes.taps);
        let weight = |at: &[usize]| layer.conv_weight.get(channels[at[0]] * taps + at[1]);
        let weight = Array::from_fn(&[channels.len(), taps], weight);
        let mut conv = Conv::new(self.take(&layer.qkv, width, &channels), weight);
        let bias = layer.conv_bias.as_ref();
        conv.bias = bias.map(|x| Array::from_fn(&[channels.len()], |at| x.get(channels[at[0]])));
        conv.silu = true;
        error(&self.take(&self.results.mixed, width, &channels), &conv.forward().0)
    }

    /// Also compares the final state, if it is told which sequence's.
    fn attention(&self, final_state: Option<usize>) -> f64 {
        let Self { layer, results, head, .. } = *self;
        let Sizes { value_heads, key_dim, value_dim, .. } = layer.sizes;
        let [q, k, v] = self.channels().map(|channels| {
            let values = self.take(&results.mixed, layer.sizes.channels(), &channels);
            values.reshape(&[1, self.tokens.len(), 1, channels.len()])
        });
        let [a_log, dt_bias] =
            [&layer.a_log, &layer.dt_bias].map(|x| Array::full(&[1], x.get(head)));
        let (out, state) = Attention {
            log_decay: Some(self.take(&layer.a, value_heads, &[head])),
            gate: Some(Gate::new(a_log, Some(dt_bias))),
            beta: Some(self.take(&layer.b, value_heads, &[head])),
            beta_sigmoid_scale: Some(layer.beta_scale.into()),
            norm_eps: Some(QK_EPS.into()),
            ..Attention::new(q, k, v)
        }
        .forward();
        let columns: Vec<usize> = (head * value_dim..(head + 1) * value_dim).collect();
        let out_error = error(&self.take(&results.out, value_heads * value_dim, &columns), &out);
        final_state.map_or(out_error, |sequence| {
            let first = (sequence * value_heads + head) * key_dim;
            let columns: Vec<usize> = (0..value_dim).collect();
            let actual = results.state.block(value_dim, first..first + key_dim, &columns);
            out_error.max(error(&actual, &state))
        })
    }
}
