//! Linear attention. For each token of each value head, with `S` of shape `[K, V]`:
//!
//! ```text
//! S <- diag(exp(log_decay)) S
//! S <- S + k v^T                    without beta
//! S <- S + beta k (v - S^T k)^T     with beta
//! o  = scale S^T q
//! ```

mod backward;

use std::ops::Range;

pub use backward::AttentionGradients;

use crate::Array;
use crate::scalar::{sigmoid, softplus};

/// The parameters that turn raw values into a log-decay.
#[derive(Clone, Debug)]
pub struct Gate {
    /// `[HV]`.
    pub a_log: Array,
    /// `[HV]` or `[HV, K]`.
    pub dt_bias: Option<Array>,
    /// Chooses the bounded form.
    pub lower_bound: Option<f64>,
}

/// The arguments of linear attention.
#[derive(Clone, Debug)]
pub struct Attention {
    /// `[B, T, H, K]`.
    pub q: Array,
    /// `[B, T, H, K]`.
    pub k: Array,
    /// `[B, T, HV, V]`.
    pub v: Array,
    /// `[HV]`, `[B, T, HV]` or `[B, T, HV, K]`.
    pub log_decay: Option<Array>,
    /// `[B, T, HV]`.
    pub beta: Option<Array>,
    /// By default `K^-0.5`.
    pub scale: Option<f64>,
    /// The epsilon of the q/k norm, if that is on.
    pub norm_eps: Option<f64>,
    /// The gate that `log_decay` goes through.
    pub gate: Option<Gate>,
    /// The factor on the sigmoid of `beta`, if that holds logits.
    pub beta_sigmoid_scale: Option<f64>,
    /// `[N + 1]`. Tokens in no sequence give 0.
    pub cu_seqlens: Option<Vec<usize>>,
    /// `[N, HV, K, V]`, by default zeros.
    pub state: Option<Array>,
}

impl Attention {
    /// Plain linear attention from zeros.
    pub fn new(q: Array, k: Array, v: Array) -> Self {
        Self {
            q,
            k,
            v,
            log_decay: None,
            beta: None,
            scale: None,
            norm_eps: None,
            gate: None,
            beta_sigmoid_scale: None,
            cu_seqlens: None,
            state: None,
        }
    }

    /// The shape of the state: `[N, HV, K, V]`.
    pub fn state_shape(&self) -> [usize; 4] {
        let [batch, _, heads, value_dim] = self.v.sizes();
        let sequences = self.cu_seqlens.as_ref().map_or(batch, |offsets| offsets.len() - 1);
        [sequences, heads, self.k.shape()[3], value_dim]
    }

    /// The output `[B, T, HV, V]` and the final state.
    pub fn forward(&self) -> (Array, Array) {
        self.forward_for(|_| usize::MAX)
    }

    /// As [`Attention::forward`], but sequence `n` stops after at most `limit(n)` tokens.
    pub fn forward_for(&self, limit: impl Fn(usize) -> usize) -> (Array, Array) {
        let shape @ [sequences, heads, ..] = self.state_shape();
        let mut states = self.state.clone().unwrap_or_else(|| Array::zeros(&shape));
        assert_eq!(states.shape(), shape);
        let mut out = Array::zeros(self.v.shape());
        for sequence in 0..sequences {
            let (row, tokens) = self.span(sequence);
            for head in 0..heads {
                for token in tokens.clone().take(limit(sequence)) {
                    let at = [row, token, head];
                    self.step(at, states.at_mut(&[sequence, head]), out.at_mut(&at));
                }
            }
        }
        (out, states)
    }

    /// The batch row and the tokens of a sequence.
    fn span(&self, sequence: usize) -> (usize, Range<usize>) {
        match &self.cu_seqlens {
            Some(offsets) => (0, offsets[sequence]..offsets[sequence + 1]),
            None => (sequence, 0..self.v.shape()[1]),
        }
    }

    fn key_head(&self, head: usize) -> usize {
        head / (self.v.shape()[2] / self.k.shape()[2])
    }

    fn scale(&self) -> f64 {
        self.scale.unwrap_or((self.k.shape()[3] as f64).powf(-0.5))
    }

    fn beta_at(&self, at: [usize; 3]) -> Option<f64> {
        let given = self.beta.as_ref()?[at];
        Some(self.beta_sigmoid_scale.map_or(given, |most| most * sigmoid(given)))
    }

    fn step(&self, at @ [row, token, head]: [usize; 3], state: &mut [f64], out: &mut [f64]) {
        let key_head = self.key_head(head);
        let [q, k] = [&self.q, &self.k].map(|x| self.normalized(x.at(&[row, token, key_head])));
        let mut update = self.v.at(&at).to_vec();
        for (channel, state_row) in state.chunks_mut(out.len()).enumerate() {
            let decay = self.log_decay_at(at, channel).exp();
            state_row.iter_mut().for_each(|s| *s *= decay);
        }
        if let Some(beta) = self.beta_at(at) {
            for (state_row, k) in state.chunks(out.len()).zip(&k) {
                add_multiple(&mut update, -k, state_row);
            }
            update.iter_mut().for_each(|u| *u *= beta);
        }
        let scale = self.scale();
        for (channel, state_row) in state.chunks_mut(out.len()).enumerate() {
            add_multiple(state_row, k[channel], &update);
            add_multiple(out, scale * q[channel], state_row);
        }
    }

    fn normalized(&self, x: &[f64]) -> Vec<f64> {
        let squares: f64 = x.iter().map(|x| x * x).sum();
        let norm = self.norm_eps.map_or(1.0, |eps| (squares + eps).sqrt());
        x.iter().map(|x| x / norm).collect()
    }

    /// The given log-decay plus the gate's bias.
    fn gate_input(&self, [row, token, head]: [usize; 3], channel: usize) -> f64 {
        let Some(given) = &self.log_decay else { return 0.0 };
        let x = match given.shape().len() {
            1 => given[[head]],
            3 => given[[row, token, head]],
            _ => given[[row, token, head, channel]],
        };
        let Some(gate) = &self.gate else { return x };
        let bias = gate.dt_bias.as_ref().map_or(0.0, |bias| match bias.shape().len() {
            1 => bias[[head]],
            _ => bias[[head, channel]],
        });
        x + bias
    }

    fn log_decay_at(&self, at @ [_, _, head]: [usize; 3], channel: usize) -> f64 {
        let x = self.gate_input(at, channel);
        let Some(gate) = &self.gate else { return x };
        let rate = gate.a_log[[head]].exp();
        match gate.lower_bound {
            None => -rate * softplus(x),
            Some(bound) => bound * sigmoid(rate * x),
        }
    }
}

fn add_multiple(sum: &mut [f64], factor: f64, x: &[f64]) {
    sum.iter_mut().zip(x).for_each(|(sum, x)| *sum += factor * x);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ones(tokens: usize) -> Attention {
        let ones = Array::full(&[1, tokens, 1, 1], 1.0);
        Attention::new(ones.clone(), ones.clone(), ones)
    }

    #[test]
    fn the_delta_rule_closes_a_share_of_the_gap() {
        let call = Attention { beta: Some(Array::full(&[1, 4, 1], 0.5)), ..ones(4) };
        assert_eq!(call.forward().0.values(), [0.5, 0.75, 0.875, 0.9375]);
    }

    #[test]
    fn a_gate_of_zeros_halves_the_state_within_each_sequence() {
        let gate = Gate { a_log: Array::zeros(&[1]), dt_bias: None, lower_bound: None };
        let call = Attention {
            log_decay: Some(Array::zeros(&[1])),
            gate: Some(gate),
            cu_seqlens: Some(vec![0, 2, 2, 3]),
            state: Some(Array::new(&[3, 1, 1, 1], vec![0.0, 7.0, 4.0])),
            ..ones(4)
        };
        let (out, state) = call.forward();
        assert_eq!(out.values(), [1.0, 1.5, 3.0, 0.0]);
        assert_eq!(state.values(), [1.5, 7.0, 3.0]);
    }
}
