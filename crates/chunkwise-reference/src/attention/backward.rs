//! The gradients, by undoing the recurrence's steps from the last token to the first.

use super::forward::{Attention, add_multiple};
use crate::Array;
use crate::scalar::{sigmoid, softplus};

/// The gradient of each input, shaped like it. That of the state is there even without a state.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "each is named after its input")]
pub struct AttentionGradients {
    pub q: Array,
    pub k: Array,
    pub v: Array,
    pub log_decay: Option<Array>,
    pub beta: Option<Array>,
    pub state: Array,
    pub a_log: Option<Array>,
    pub dt_bias: Option<Array>,
    pub skip: Option<Array>,
    pub terms: TermSizes,
}

/// For the gradients that are sums of terms which may cancel: the L2 norm of each element's terms. A
/// rounding error is a share of that, however small the sum is.
#[derive(Clone, Debug)]
pub struct TermSizes {
    /// The terms are the shares of each token and channel.
    pub log_decay: Option<Array>,
    /// The two terms come from the value, and from what the state already holds for the key.
    pub beta: Option<Array>,
    /// As for the decay.
    pub a_log: Option<Array>,
    /// As for the decay.
    pub dt_bias: Option<Array>,
}

/// Adds `term` to an element of a gradient, and to the norm of that element's terms.
fn add_term(sum: &mut Option<Array>, size: &mut Option<Array>, at: &[usize], term: f64) {
    let Some((sum, size)) = sum.as_mut().zip(size.as_mut()) else { return };
    let at = &at[..sum.shape().len()];
    sum.at_mut(at)[0] += term;
    size.at_mut(at)[0] = size.at(at)[0].hypot(term);
}

impl Attention {
    /// The gradients, given those of the output and of the final state.
    pub fn backward(&self, d_out: &Array, d_final_state: Option<&Array>) -> AttentionGradients {
        let shape @ [sequences, heads, key_dim, value_dim] = self.state_shape();
        let like = |x: &Array| Array::zeros(x.shape());
        let terms = TermSizes {
            log_decay: self.log_decay.as_ref().map(like),
            beta: self.beta.as_ref().map(like),
            a_log: self.gate.as_ref().map(|gate| like(&gate.a_log)),
            dt_bias: self.gate.as_ref().and_then(|gate| gate.dt_bias.as_ref()).map(like),
        };
        let mut gradients = AttentionGradients {
            q: like(&self.q),
            k: like(&self.k),
            v: like(&self.v),
            log_decay: terms.log_decay.clone(),
            beta: terms.beta.clone(),
            state: d_final_state.cloned().unwrap_or_else(|| Array::zeros(&shape)),
            a_log: terms.a_log.clone(),
            dt_bias: terms.dt_bias.clone(),
            skip: self.skip.as_ref().map(like),
            terms,
        };
        for (sequence, head) in (0..sequences).flat_map(|n| (0..heads).map(move |h| (n, h))) {
            let ((row, tokens), pair) = (self.span(sequence), [sequence, head]);
            let start = self.state.as_ref().map(|state| state.at(&pair).to_vec());
            let mut state = start.unwrap_or_else(|| vec![0.0; key_dim * value_dim]);
            let mut before_each = Vec::new();
            for (token, update) in tokens.flat_map(|t| (0..self.updates()).map(move |j| (t, j))) {
                before_each.push(([row, token, head], update, state.clone()));
                self.update([row, token, head], update, &mut state);
            }
            let mut d_state = gradients.state.at(&pair).to_vec();
            for (at, update, before) in before_each.into_iter().rev() {
                if update + 1 == self.updates() {
                    self.read_back(at, &state, d_out.at(&at), &mut d_state, &mut gradients);
                }
                self.update_back(at, update, before.clone(), &mut d_state, &mut gradients);
                state = before;
            }
            gradients.state.at_mut(&pair).copy_from_slice(&d_state);
        }
        gradients
    }

    /// Adds what follows from the gradient of a token's output, given the `state` that it read.
    fn read_back(
        &self,
        at @ [row, token, head]: [usize; 3],
        state: &[f64],
        d_out: &[f64],
        d_state: &mut [f64],
        gradients: &mut AttentionGradients,
    ) {
        let (key_at, width) = ([row, token, self.key_head(head)], d_out.len());
        for (d_state, q) in d_state.chunks_mut(width).zip(self.normalized(self.q.at(&key_at))) {
            add_multiple(d_state, self.scale() * q, d_out);
        }
        let d_q: Vec<f64> = state.chunks(width).map(|row| self.scale() * dot(row, d_out)).collect();
        self.add_through_norm(gradients.q.at_mut(&key_at), self.q.at(&key_at), &d_q);
        let Some((skip, d_skip)) = self.skip.as_ref().zip(gradients.skip.as_mut()) else { return };
        let (skip, d_skip) = (skip.at(&[head]), d_skip.at_mut(&[head]));
        for (column, d_out) in d_out.iter().enumerate() {
            gradients.v.at_mut(&at)[column] += skip[column % skip.len()] * d_out;
            d_skip[column % skip.len()] += self.v.at(&at)[column] * d_out;
        }
    }

    /// Turns the gradient of the state after an update into that of the `state` before it.
    fn update_back(
        &self,
        at @ [row, token, head]: [usize; 3],
        update: usize,
        mut state: Vec<f64>,
        d_state: &mut [f64],
        gradients: &mut AttentionGradients,
    ) {
        let index = self.of_update(at, update);
        let key_at = self.of_update([row, token, self.key_head(head)], update);
        let (k, v) = (self.normalized(self.k.at(&key_at)), self.v.at(&index));
        let (beta, value_scale, width) = (self.beta_at(&index), self.value_scale(at), v.len());
        let decays: Vec<f64> = (0..k.len()).map(|c| self.decay_at(at, update, c)).collect();
        let mut error: Vec<f64> = v.iter().map(|v| v * value_scale).collect();
        let mut d_written = vec![0.0; width];
        for (c, (state, d_state)) in state.chunks_mut(width).zip(d_state.chunks(width)).enumerate()
        {
            state.iter_mut().for_each(|s| *s *= decays[c]);
            if beta.is_some() {
                add_multiple(&mut error, -k[c], state);
            }
            add_multiple(&mut d_written, k[c], d_state);
        }
        let times_beta = |x: &[f64]| x.iter().map(|x| x * beta.unwrap_or(1.0)).collect::<Vec<_>>();
        let (written, d_error) = (times_beta(&error), times_beta(&d_written));
        add_multiple(gradients.v.at_mut(&index), value_scale, &d_error);
        if self.gate.as_ref().is_some_and(|gate| gate.scales_values) {
            self.add_input_gradient(at, 0, dot(&d_error, v) * self.dt_slope(at, 0), gradients);
        }
        if let Some(given) = &self.beta {
            let logit = given.at(&index)[0];
            let slope = self.beta_sigmoid_scale.map_or(1.0, |most| most * sigmoid_slope(logit));
            let of_value = dot(&d_written, v) * value_scale;
            for term in [of_value, dot(&d_written, &error) - of_value] {
                add_term(&mut gradients.beta, &mut gradients.terms.beta, &index, term * slope);
            }
        }
        let mut d_k = Vec::new();
        for (c, (state, d_state)) in state.chunks(width).zip(d_state.chunks_mut(width)).enumerate()
        {
            d_k.push(dot(d_state, &written));
            if beta.is_some() {
                d_k[c] -= dot(state, &d_error);
                add_multiple(d_state, -k[c], &d_error);
            }
            if update == 0 {
                self.add_decay_gradient(at, c, dot(d_state, state), gradients);
            }
            d_state.iter_mut().for_each(|d| *d *= decays[c]);
        }
        self.add_through_norm(gradients.k.at_mut(&key_at), self.k.at(&key_at), &d_k);
    }

    /// The derivative of `dt` by the gate's input. It is 0 where `dt` is clamped.
    fn dt_slope(&self, at: [usize; 3], channel: usize) -> f64 {
        let x = self.gate_input(at, channel);
        let is_free = self.gate.as_ref().is_some_and(|gate| gate.dt(x) == softplus(x));
        if is_free { sigmoid(x) } else { 0.0 }
    }

    /// Adds to `d_x`, given the gradient of the normalized `x`.
    fn add_through_norm(&self, d_x: &mut [f64], x: &[f64], d_unit: &[f64]) {
        let Some(eps) = self.norm_eps else { return add_multiple(d_x, 1.0, d_unit) };
        let factor = (dot(x, x) + eps).powf(-0.5);
        add_multiple(d_x, factor, d_unit);
        add_multiple(d_x, -dot(x, d_unit) * factor.powi(3), x);
    }

    /// Adds what follows from the gradient of the log-decay that one channel used.
    fn add_decay_gradient(
        &self,
        at @ [_, _, head]: [usize; 3],
        channel: usize,
        mut gradient: f64,
        gradients: &mut AttentionGradients,
    ) {
        if let Some(gate) = &self.gate {
            let (x, rate) = (self.gate_input(at, channel), gate.a_log[[head]].exp());
            let (slope, by_a_log) = match gate.lower_bound {
                None => (-rate * self.dt_slope(at, channel), -rate * gate.dt(x)),
                Some(bound) => {
                    let slope = bound * rate * sigmoid_slope(rate * x);
                    (slope, slope * x)
                }
            };
            // A decay of exactly 0 has no gradient, though its slope may be infinite.
            if gradient != 0.0 {
                let term = gradient * by_a_log;
                add_term(&mut gradients.a_log, &mut gradients.terms.a_log, &[head], term);
                gradient *= slope;
            }
        }
        self.add_input_gradient(at, channel, gradient, gradients);
    }

    /// Adds what follows from the gradient of the given log-decay plus the gate's bias.
    fn add_input_gradient(
        &self,
        [row, token, head]: [usize; 3],
        channel: usize,
        gradient: f64,
        gradients: &mut AttentionGradients,
    ) {
        let Some(given) = &self.log_decay else { return };
        let AttentionGradients { log_decay, dt_bias, terms, .. } = gradients;
        add_term(dt_bias, &mut terms.dt_bias, &[head, channel], gradient);
        let at = [row, token, head, channel];
        let at = if given.shape().len() == 1 { &[head] } else { &at[..] };
        add_term(log_decay, &mut terms.log_decay, at, gradient);
    }
}

fn sigmoid_slope(x: f64) -> f64 {
    sigmoid(x) * sigmoid(-x)
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::attention::Gate;
    use crate::differences::{assert_gradient, dot, wavy};

    fn check(call: &Attention) {
        let (d_out, d_final_state) = (wavy(&call.output_shape(), 7), wavy(&call.state_shape(), 8));
        let loss = |call: &Attention| {
            let (out, state) = call.forward();
            dot(&out, &d_out) + dot(&state, &d_final_state)
        };
        let d = call.backward(&d_out, Some(&d_final_state));
        type Input = fn(&mut Attention) -> Option<&mut Array>;
        let pairs: [(Input, _); 9] = [
            (|c| Some(&mut c.q), Some(d.q)),
            (|c| Some(&mut c.k), Some(d.k)),
            (|c| Some(&mut c.v), Some(d.v)),
            (|c| c.log_decay.as_mut(), d.log_decay),
            (|c| c.beta.as_mut(), d.beta),
            (|c| c.state.as_mut(), Some(d.state)),
            (|c| c.gate.as_mut().map(|gate| &mut gate.a_log), d.a_log),
            (|c| c.gate.as_mut()?.dt_bias.as_mut(), d.dt_bias),
            (|c| c.skip.as_mut(), d.skip),
        ];
        for (input, gradient) in pairs {
            assert_eq!(input(&mut call.clone()).is_some(), gradient.is_some());
            let Some(gradient) = gradient else { continue };
            assert_gradient(call, |c| input(c).unwrap(), loss, &gradient);
        }
    }

    #[test]
    fn gradients_match_finite_differences() {
        let [q, k] = [1, 2].map(|seed| wavy(&[1, 7, 2, 3], seed).map(|x| 0.3 * x));
        let mut plain = Attention::new(q, k, wavy(&[1, 7, 4, 2], 3));
        (plain.cu_seqlens, plain.state) = (Some(vec![0, 2, 2, 6]), Some(wavy(&[3, 4, 3, 2], 4)));
        for beta in [None, Some(wavy(&[1, 7, 4], 5).map(|x| 1.0 + 0.4 * x))] {
            plain.beta = beta;
            check(&plain);
            for (shape, bias) in
                [(&[4][..], &[4][..]), (&[1, 7, 4], &[4]), (&[1, 7, 4, 3], &[4, 3])]
            {
                let log_decay = Some(wavy(shape, 6).map(|x| -0.2 * x.abs()));
                check(&Attention { log_decay, ..plain.clone() });
                for (lower_bound, bias) in [(None, bias), (Some(-1.5), bias), (None, &[4])] {
                    let (a_log, dt_bias) = (wavy(&[4], 9).map(|x| x - 1.0), Some(wavy(bias, 10)));
                    check(&Attention {
                        log_decay: Some(wavy(shape, 11)),
                        gate: Some(Gate { lower_bound, ..Gate::new(a_log, dt_bias) }),
                        beta_sigmoid_scale: plain.beta.as_ref().map(|_| 2.0),
                        norm_eps: Some(0.1),
                        ..plain.clone()
                    });
                }
            }
        }
    }

    #[test]
    fn so_do_those_of_mamba_and_of_several_updates() {
        let [q, k] = [1, 2].map(|seed| wavy(&[1, 5, 2, 3], seed).map(|x| 0.3 * x));
        let gate = Gate::new(wavy(&[4], 9).map(|x| x - 1.0), Some(wavy(&[4], 10)));
        let mamba = Attention {
            log_decay: Some(wavy(&[1, 5, 4], 11)),
            gate: Some(Gate { dt_limit: Some([0.4, 1.1]), scales_values: true, ..gate }),
            state: Some(wavy(&[1, 4, 3, 2], 4)),
            ..Attention::new(q, k, wavy(&[1, 5, 4, 2], 3))
        };
        for shape in [&[4][..], &[4, 2]] {
            check(&Attention { skip: Some(wavy(shape, 12)), ..mamba.clone() });
        }
        check(&Attention {
            k: wavy(&[1, 5, 3, 2, 3], 2),
            v: wavy(&[1, 5, 3, 4, 2], 3),
            beta: Some(wavy(&[1, 5, 3, 4], 5).map(|x| 1.0 + 0.4 * x)),
            norm_eps: Some(0.1),
            ..mamba
        });
    }
}
