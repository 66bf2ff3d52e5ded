//! The gradients, by undoing the recurrence's steps from the last token to the first.

use super::{Attention, add_multiple};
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
}

impl Attention {
    /// The gradients, given those of the output and of the final state.
    pub fn backward(&self, d_out: &Array, d_final_state: Option<&Array>) -> AttentionGradients {
        let shape @ [sequences, heads, key_dim, value_dim] = self.state_shape();
        let like = |x: &Array| Array::zeros(x.shape());
        let mut gradients = AttentionGradients {
            q: like(&self.q),
            k: like(&self.k),
            v: like(&self.v),
            log_decay: self.log_decay.as_ref().map(like),
            beta: self.beta.as_ref().map(like),
            state: d_final_state.cloned().unwrap_or_else(|| Array::zeros(&shape)),
            a_log: self.gate.as_ref().map(|gate| like(&gate.a_log)),
            dt_bias: self.gate.as_ref().and_then(|gate| gate.dt_bias.as_ref()).map(like),
        };
        for (sequence, head) in (0..sequences).flat_map(|n| (0..heads).map(move |h| (n, h))) {
            let ((row, tokens), pair) = (self.span(sequence), [sequence, head]);
            let start = self.state.as_ref().map(|state| state.at(&pair).to_vec());
            let mut state = start.unwrap_or_else(|| vec![0.0; key_dim * value_dim]);
            let mut before_each = Vec::new();
            for token in tokens {
                before_each.push(([row, token, head], state.clone()));
                self.step([row, token, head], &mut state, &mut vec![0.0; value_dim]);
            }
            let mut d_state = gradients.state.at(&pair).to_vec();
            for (at, before) in before_each.into_iter().rev() {
                self.step_back(at, before, d_out.at(&at), &mut d_state, &mut gradients);
            }
            gradients.state.at_mut(&pair).copy_from_slice(&d_state);
        }
        gradients
    }

    /// Turns the gradient of the state after a token into that of the `state` before it.
    fn step_back(
        &self,
        at @ [row, token, head]: [usize; 3],
        mut state: Vec<f64>,
        d_out: &[f64],
        d_state: &mut [f64],
        gradients: &mut AttentionGradients,
    ) {
        let (key_at, width) = ([row, token, self.key_head(head)], d_out.len());
        let [q, k] = [&self.q, &self.k].map(|x| self.normalized(x.at(&key_at)));
        let decays: Vec<f64> = (0..k.len()).map(|c| self.log_decay_at(at, c).exp()).collect();
        let (beta, mut error) = (self.beta_at(at), self.v.at(&at).to_vec());
        let mut d_update = vec![0.0; width];
        for (c, (state, d_state)) in
            state.chunks_mut(width).zip(d_state.chunks_mut(width)).enumerate()
        {
            state.iter_mut().for_each(|s| *s *= decays[c]);
            if beta.is_some() {
                add_multiple(&mut error, -k[c], state);
            }
            add_multiple(d_state, self.scale() * q[c], d_out);
            add_multiple(&mut d_update, k[c], d_state);
        }
        let times_beta = |x: &[f64]| x.iter().map(|x| x * beta.unwrap_or(1.0)).collect::<Vec<_>>();
        let (update, d_v) = (times_beta(&error), times_beta(&d_update));
        gradients.v.at_mut(&at).copy_from_slice(&d_v);
        if let Some((d_beta, given)) = gradients.beta.as_mut().zip(self.beta.as_ref()) {
            let slope = self.beta_sigmoid_scale.map_or(1.0, |most| most * sigmoid_slope(given[at]));
            d_beta[at] = dot(&d_update, &error) * slope;
        }
        let (mut d_q, mut d_k, written) = (Vec::new(), Vec::new(), dot(&update, d_out));
        for (c, (state, d_state)) in state.chunks(width).zip(d_state.chunks_mut(width)).enumerate()
        {
            d_q.push(self.scale() * (dot(state, d_out) + k[c] * written));
            d_k.push(dot(d_state, &update));
            if beta.is_some() {
                d_k[c] -= dot(state, &d_v);
                add_multiple(d_state, -k[c], &d_v);
            }
            self.add_decay_gradient(at, c, dot(d_state, state), gradients);
            d_state.iter_mut().for_each(|d| *d *= decays[c]);
        }
        self.add_through_norm(gradients.q.at_mut(&key_at), self.q.at(&key_at), &d_q);
        self.add_through_norm(gradients.k.at_mut(&key_at), self.k.at(&key_at), &d_k);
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
        at @ [row, token, head]: [usize; 3],
        channel: usize,
        mut gradient: f64,
        gradients: &mut AttentionGradients,
    ) {
        let Some(d_given) = &mut gradients.log_decay else { return };
        if let Some((gate, d_a_log)) = self.gate.as_ref().zip(gradients.a_log.as_mut()) {
            let (x, rate) = (self.gate_input(at, channel), gate.a_log[[head]].exp());
            let (slope, by_a_log) = match gate.lower_bound {
                None => (-rate * sigmoid(x), -rate * softplus(x)),
                Some(bound) => {
                    let slope = bound * rate * sigmoid_slope(rate * x);
                    (slope, slope * x)
                }
            };
            // A decay of exactly 0 has no gradient, though its slope may be infinite.
            if gradient != 0.0 {
                d_a_log[[head]] += gradient * by_a_log;
                gradient *= slope;
            }
        }
        if let Some(d_bias) = &mut gradients.dt_bias {
            let axes = d_bias.shape().len();
            d_bias.at_mut(&[head, channel][..axes])[0] += gradient;
        }
        match d_given.shape().len() {
            1 => d_given[[head]] += gradient,
            3 => d_given[at] += gradient,
            _ => d_given[[row, token, head, channel]] += gradient,
        }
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
        let (d_out, d_final_state) = (wavy(call.v.shape(), 7), wavy(&call.state_shape(), 8));
        let loss = |call: &Attention| {
            let (out, state) = call.forward();
            dot(&out, &d_out) + dot(&state, &d_final_state)
        };
        let d = call.backward(&d_out, Some(&d_final_state));
        type Input = fn(&mut Attention) -> Option<&mut Array>;
        let pairs: [(Input, _); 8] = [
            (|c| Some(&mut c.q), Some(d.q)),
            (|c| Some(&mut c.k), Some(d.k)),
            (|c| Some(&mut c.v), Some(d.v)),
            (|c| c.log_decay.as_mut(), d.log_decay),
            (|c| c.beta.as_mut(), d.beta),
            (|c| c.state.as_mut(), Some(d.state)),
            (|c| c.gate.as_mut().map(|gate| &mut gate.a_log), d.a_log),
            (|c| c.gate.as_mut()?.dt_bias.as_mut(), d.dt_bias),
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
                        gate: Some(Gate { a_log, dt_bias, lower_bound }),
                        beta_sigmoid_scale: plain.beta.as_ref().map(|_| 2.0),
                        norm_eps: Some(0.1),
                        ..plain.clone()
                    });
                }
            }
        }
    }
}
