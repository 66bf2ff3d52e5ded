//! The causal depthwise convolution:
//!
//! ```text
//! y[t] = activation(sum over k of weight[k] * x[t - (W - 1 - k) * dilation] + bias) + residual[t]
//! ```

use std::ops::Range;

use crate::Array;
use crate::scalar::{silu, silu_slope};

/// The arguments of a causal convolution.
#[derive(Clone, Debug)]
pub struct Conv {
    /// `[B, T, D]`.
    pub x: Array,
    /// `[D, W]`.
    pub weight: Array,
    /// `[D]`.
    pub bias: Option<Array>,
    /// `[B, T, D]`.
    pub residual: Option<Array>,
    /// Whether the activation is SiLU, or else nothing.
    pub silu: bool,
    /// The distance between taps.
    pub dilation: usize,
    /// `[N + 1]`. Tokens in no sequence give 0.
    pub cu_seqlens: Option<Vec<usize>>,
    /// `[B][T]`. A tap counts only where its id is the current token's.
    pub seq_idx: Option<Vec<Vec<i64>>>,
    /// Whether tokens with a negative id give 0.
    pub negative_ids_pad: bool,
    /// `[N, D, L]`, by default zeros of the least L.
    pub state: Option<Array>,
}

/// The gradient of every input, whether it was given or not.
#[derive(Clone, Debug)]
pub struct ConvGradients {
    /// `[B, T, D]`.
    pub x: Array,
    /// `[D, W]`.
    pub weight: Array,
    /// `[D]`.
    pub bias: Array,
    /// `[B, T, D]`.
    pub residual: Array,
    /// `[N, D, L]`.
    pub state: Array,
}

/// Where an input of a sequence is kept.
#[derive(Clone, Copy)]
enum Place {
    State([usize; 3]),
    Token([usize; 3]),
}

impl Conv {
    /// The plain sum of taps.
    pub fn new(x: Array, weight: Array) -> Self {
        Self {
            x,
            weight,
            bias: None,
            residual: None,
            silu: false,
            dilation: 1,
            cu_seqlens: None,
            seq_idx: None,
            negative_ids_pad: false,
            state: None,
        }
    }

    /// The batch row and the tokens of a sequence.
    pub fn span(&self, sequence: usize) -> (usize, Range<usize>) {
        match &self.cu_seqlens {
            Some(offsets) => (0, offsets[sequence]..offsets[sequence + 1]),
            None => (sequence, 0..self.x.shape()[1]),
        }
    }

    /// Those of every sequence.
    pub fn spans(&self) -> Vec<(usize, Range<usize>)> {
        (0..self.state_shape()[0]).map(|sequence| self.span(sequence)).collect()
    }

    /// The shape of the state: `[N, D, L]`.
    pub fn state_shape(&self) -> [usize; 3] {
        let [channels, width] = self.weight.sizes();
        let sequences = self.cu_seqlens.as_ref().map_or(self.x.shape()[0], |x| x.len() - 1);
        self.state.as_ref().map_or([sequences, channels, (width - 1) * self.dilation], Array::sizes)
    }

    /// The starting state of one channel of a sequence, and then its tokens.
    fn history(&self, sequence: usize, channel: usize) -> Vec<Place> {
        let (row, tokens) = self.span(sequence);
        let state = (0..self.state_shape()[2]).map(|i| Place::State([sequence, channel, i]));
        state.chain(tokens.map(|token| Place::Token([row, token, channel]))).collect()
    }

    fn value(&self, place: Place) -> f64 {
        match place {
            Place::State(index) => self.state.as_ref().map_or(0.0, |state| state[index]),
            Place::Token(index) => self.x[index],
        }
    }

    /// Visits each output that is not padding, with the taps that count and their sum with the bias.
    fn for_each_output(&self, mut visit: impl FnMut([usize; 3], &[(usize, Place)], f64)) {
        let ([_, channels, kept], width) = (self.state_shape(), self.weight.shape()[1]);
        for (sequence, (row, tokens)) in self.spans().into_iter().enumerate() {
            let id = |token: usize| self.seq_idx.as_ref().map_or(0, |ids| ids[row][token]);
            for channel in 0..channels {
                let history = self.history(sequence, channel);
                for token in tokens.clone().filter(|&t| !self.negative_ids_pad || id(t) >= 0) {
                    let taps: Vec<_> = (0..width)
                        .map(|tap| (tap, (width - 1 - tap) * self.dilation))
                        .filter(|&(_, back)| id(token.saturating_sub(back)) == id(token))
                        .map(|(tap, back)| (tap, history[kept + token - tokens.start - back]))
                        .collect();
                    let product = |&(tap, place)| self.weight[[channel, tap]] * self.value(place);
                    let bias = self.bias.as_ref().map_or(0.0, |bias| bias[[channel]]);
                    visit(
                        [row, token, channel],
                        &taps,
                        taps.iter().map(product).sum::<f64>() + bias,
                    );
                }
            }
        }
    }

    /// The state `[D, L]` of a sequence after that many of its tokens.
    pub fn state_after(&self, sequence: usize, tokens: usize) -> Vec<f64> {
        let [_, channels, kept] = self.state_shape();
        let places = (0..channels)
            .flat_map(|c| self.history(sequence, c).into_iter().skip(tokens).take(kept));
        places.map(|place| self.value(place)).collect()
    }

    /// The output and the final state.
    pub fn forward(&self) -> (Array, Array) {
        let mut y = Array::zeros(self.x.shape());
        self.for_each_output(|index, _, sum| {
            let residual = self.residual.as_ref().map_or(0.0, |residual| residual[index]);
            y[index] = if self.silu { silu(sum) } else { sum } + residual;
        });
        let spans = self.spans().into_iter().enumerate();
        let states =
            spans.flat_map(|(sequence, (_, tokens))| self.state_after(sequence, tokens.len()));
        (y, Array::new(&self.state_shape(), states.collect()))
    }

    /// The gradients, given those of the output and of the final state.
    pub fn backward(&self, d_out: &Array, d_final_state: Option<&Array>) -> ConvGradients {
        let shape @ [sequences, channels, kept] = self.state_shape();
        let mut gradients = ConvGradients {
            x: Array::zeros(self.x.shape()),
            weight: Array::zeros(self.weight.shape()),
            bias: Array::zeros(&[channels]),
            residual: Array::zeros(self.x.shape()),
            state: Array::zeros(&shape),
        };
        let ConvGradients { x, weight, bias, residual, state } = &mut gradients;
        let mut add = |place, value| match place {
            Place::State(index) => state[index] += value,
            Place::Token(index) => x[index] += value,
        };
        self.for_each_output(|index @ [_, _, channel], taps, sum| {
            let d_sum = d_out[index] * if self.silu { silu_slope(sum) } else { 1.0 };
            residual[index] = d_out[index];
            bias[[channel]] += d_sum;
            for &(tap, place) in taps {
                weight[[channel, tap]] += d_sum * self.value(place);
                add(place, d_sum * self.weight[[channel, tap]]);
            }
        });
        if let Some(d_final_state) = d_final_state {
            for (sequence, channel) in
                (0..sequences).flat_map(|n| (0..channels).map(move |c| (n, c)))
            {
                let history = self.history(sequence, channel);
                let last = history[history.len() - kept..].iter();
                last.zip(d_final_state.at(&[sequence, channel]))
                    .for_each(|(&place, &value)| add(place, value));
            }
        }
        gradients
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::differences::{assert_gradient, dot, wavy};

    #[test]
    fn gradients_match_finite_differences() {
        let mut plain = Conv::new(wavy(&[1, 12, 2], 1), wavy(&[2, 3], 2));
        (plain.bias, plain.residual) = (Some(wavy(&[2], 3)), Some(wavy(&[1, 12, 2], 4)));
        let mut packed = Conv { silu: true, dilation: 2, ..plain.clone() };
        (packed.cu_seqlens, packed.state) = (Some(vec![0, 2, 2, 10]), Some(wavy(&[3, 2, 5], 5)));
        let mut with_ids =
            Conv { negative_ids_pad: true, state: Some(wavy(&[1, 2, 2], 6)), ..plain };
        with_ids.seq_idx = Some(vec![vec![3, 3, 0, 3, -1, -1, 0, 0, 0, 7, 0, 7]]);
        for conv in [packed, with_ids] {
            let (d_out, d_final_state) = (wavy(conv.x.shape(), 7), wavy(&conv.state_shape(), 8));
            let loss = |conv: &Conv| {
                let (y, state) = conv.forward();
                dot(&y, &d_out) + dot(&state, &d_final_state)
            };
            let gradients = conv.backward(&d_out, Some(&d_final_state));
            assert_gradient(&conv, |c| &mut c.x, loss, &gradients.x);
            assert_gradient(&conv, |c| &mut c.weight, loss, &gradients.weight);
            assert_gradient(&conv, |c| c.bias.as_mut().unwrap(), loss, &gradients.bias);
            assert_gradient(&conv, |c| c.residual.as_mut().unwrap(), loss, &gradients.residual);
            assert_gradient(&conv, |c| c.state.as_mut().unwrap(), loss, &gradients.state);
        }
    }
}
