//! The recurrence, token by token.

use std::ops::Range;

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
    /// The least and the greatest `dt`.
    pub dt_limit: Option<[f64; 2]>,
    /// Whether the update takes `dt * v`.
    pub scales_values: bool,
}

impl Gate {
    /// An unbounded gate that leaves the values alone.
    pub fn new(a_log: Array, dt_bias: Option<Array>) -> Self {
        Self { a_log, dt_bias, lower_bound: None, dt_limit: None, scales_values: false }
    }

    pub(super) fn dt(&self, x: f64) -> f64 {
        self.dt_limit.map_or(softplus(x), |[least, most]| softplus(x).clamp(least, most))
    }
}

/// The arguments of linear attention.
#[derive(Clone, Debug)]
pub struct Attention {
    /// `[B, T, H, K]`.
    pub q: Array,
    /// `[B, T, H, K]` or `[B, T, n, H, K]`.
    pub k: Array,
    /// `[B, T, HV, V]` or `[B, T, n, HV, V]`.
    pub v: Array,
    /// `[HV]`, `[B, T, HV]` or `[B, T, HV, K]`.
    pub log_decay: Option<Array>,
    /// `[B, T, HV]` or `[B, T, n, HV]`.
    pub beta: Option<Array>,
    /// By default `K^-0.5`.
    pub scale: Option<f64>,
    /// The epsilon of the q/k norm, if that is on.
    pub norm_eps: Option<f64>,
    /// The gate that `log_decay` goes through.
    pub gate: Option<Gate>,
    /// The factor on the sigmoid of `beta`, if that holds logits.
    pub beta_sigmoid_scale: Option<f64>,
    /// `[HV]` or `[HV, V]`.
    pub skip: Option<Array>,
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
            skip: None,
            cu_seqlens: None,
            state: None,
        }
    }

    /// The shape of the output: `[B, T, HV, V]`.
    pub fn output_shape(&self) -> [usize; 4] {
        let (sizes, axes) = (self.v.shape(), self.v.shape().len());
        [sizes[0], sizes[1], sizes[axes - 2], sizes[axes - 1]]
    }

    /// The shape of the state: `[N, HV, K, V]`.
    pub fn state_shape(&self) -> [usize; 4] {
        let [batch, _, heads, value_dim] = self.output_shape();
        let sequences = self.cu_seqlens.as_ref().map_or(batch, |offsets| offsets.len() - 1);
        [sequences, heads, self.q.shape()[3], value_dim]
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
        let mut out = Array::zeros(&self.output_shape());
        for sequence in 0..sequences {
            let (row, tokens) = self.span(sequence);
            for head in 0..heads {
                for token in tokens.clone().take(limit(sequence)) {
                    let at = [row, token, head];
                    let state = states.at_mut(&[sequence, head]);
                    (0..self.updates()).for_each(|update| self.update(at, update, state));
                    self.read(at, state, out.at_mut(&at));
                }
            }
        }
        (out, states)
    }

    /// The batch row and the tokens of a sequence.
    pub(super) fn span(&self, sequence: usize) -> (usize, Range<usize>) {
        match &self.cu_seqlens {
            Some(offsets) => (0, offsets[sequence]..offsets[sequence + 1]),
            None => (sequence, 0..self.v.shape()[1]),
        }
    }

    pub(super) fn key_head(&self, head: usize) -> usize {
        head / (self.output_shape()[2] / self.q.shape()[2])
    }

    pub(super) fn scale(&self) -> f64 {
        self.scale.unwrap_or((self.q.shape()[3] as f64).powf(-0.5))
    }

    pub(super) fn updates(&self) -> usize {
        if self.k.shape().len() == 5 { self.k.shape()[2] } else { 1 }
    }

    /// The index of one update of a token in k, v or beta.
    pub(super) fn of_update(&self, [row, token, head]: [usize; 3], update: usize) -> Vec<usize> {
        if self.k.shape().len() == 5 {
            vec![row, token, update, head]
        } else {
            vec![row, token, head]
        }
    }

    pub(super) fn beta_at(&self, index: &[usize]) -> Option<f64> {
        let given = self.beta.as_ref()?.at(index)[0];
        Some(self.beta_sigmoid_scale.map_or(given, |most| most * sigmoid(given)))
    }

    /// The factor on a token's values.
    pub(super) fn value_scale(&self, at: [usize; 3]) -> f64 {
        let gate = self.gate.as_ref().filter(|gate| gate.scales_values);
        gate.map_or(1.0, |gate| gate.dt(self.gate_input(at, 0)))
    }

    /// The decay of a channel before one update. Only a token's first has any.
    pub(super) fn decay_at(&self, at: [usize; 3], update: usize, channel: usize) -> f64 {
        if update == 0 { self.log_decay_at(at, channel).exp() } else { 1.0 }
    }

    pub(super) fn update(
        &self,
        at @ [row, token, head]: [usize; 3],
        update: usize,
        state: &mut [f64],
    ) {
        let index = self.of_update(at, update);
        let k =
            self.normalized(self.k.at(&self.of_update([row, token, self.key_head(head)], update)));
        let scale = self.value_scale(at);
        let mut written: Vec<f64> = self.v.at(&index).iter().map(|v| v * scale).collect();
        let width = written.len();
        for (channel, state_row) in state.chunks_mut(width).enumerate() {
            let decay = self.decay_at(at, update, channel);
            state_row.iter_mut().for_each(|s| *s *= decay);
        }
        if let Some(beta) = self.beta_at(&index) {
            for (state_row, k) in state.chunks(width).zip(&k) {
                add_multiple(&mut written, -k, state_row);
            }
            written.iter_mut().for_each(|u| *u *= beta);
        }
        for (state_row, &k) in state.chunks_mut(width).zip(&k) {
            add_multiple(state_row, k, &written);
        }
    }

    /// Adds a token's output to `out`, given the `state` after its updates.
    fn read(&self, at @ [row, token, head]: [usize; 3], state: &[f64], out: &mut [f64]) {
        let (q, scale) =
            (self.normalized(self.q.at(&[row, token, self.key_head(head)])), self.scale());
        for (state_row, q) in state.chunks(out.len()).zip(q) {
            add_multiple(out, scale * q, state_row);
        }
        if let Some(skip) = &self.skip {
            for ((out, v), skip) in
                out.iter_mut().zip(self.v.at(&at)).zip(skip.at(&[head]).iter().cycle())
            {
                *out += skip * v;
            }
        }
    }

    pub(super) fn normalized(&self, x: &[f64]) -> Vec<f64> {
        let squares: f64 = x.iter().map(|x| x * x).sum();
        let norm = self.norm_eps.map_or(1.0, |eps| (squares + eps).sqrt());
        x.iter().map(|x| x / norm).collect()
    }

    /// The given log-decay plus the gate's bias.
    pub(super) fn gate_input(&self, [row, token, head]: [usize; 3], channel: usize) -> f64 {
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
            None => -rate * gate.dt(x),
            Some(bound) => bound * sigmoid(rate * x),
        }
    }
}

pub(super) fn add_multiple(sum: &mut [f64], factor: f64, x: &[f64]) {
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
    fn mamba_scales_the_update_by_dt_but_not_the_skip() {
        let gate = Gate::new(Array::full(&[1], 4f64.ln().ln()), None);
        let call = Attention {
            log_decay: Some(Array::zeros(&[1])),
            gate: Some(Gate { dt_limit: Some([0.0, 0.5]), scales_values: true, ..gate }),
            skip: Some(Array::full(&[1], 10.0)),
            ..ones(2)
        };
        let out = call.forward().0;
        assert!(out.values().iter().zip([10.5, 10.75]).all(|(a, b)| (a - b).abs() < 1e-12));
    }

    #[test]
    fn a_token_with_two_updates_gives_the_output_of_the_second() {
        let twice = Array::full(&[1, 2, 2, 1, 1], 1.0);
        let beta = Some(Array::full(&[1, 2, 2, 1], 0.5));
        let call = Attention { k: twice.clone(), v: twice, beta, ..ones(2) };
        assert_eq!(call.forward().0.values(), [0.75, 0.9375]);
    }

    #[test]
    fn a_gate_of_zeros_halves_the_state_within_each_sequence() {
        let gate = Gate::new(Array::zeros(&[1]), None);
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
