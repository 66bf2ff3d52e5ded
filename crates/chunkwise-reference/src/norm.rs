//! The gated RMS norm: `y = x / sqrt(mean(x^2) + eps) * weight * activation(gate)`, over the last axis.
//! With the gate first, `x * activation(gate)` is normalised instead.

use crate::Array;
use crate::scalar::{sigmoid, silu, silu_slope};

/// The arguments of a gated RMS norm.
#[derive(Clone, Debug)]
pub struct Norm {
    /// `[..., D]`.
    pub x: Array,
    /// `[..., D]`.
    pub gate: Array,
    /// `[D]` or `[G, D]`, by default ones.
    pub weight: Option<Array>,
    /// Whether the activation is SiLU, or else the sigmoid.
    pub silu: bool,
    /// Added to the mean square.
    pub eps: f64,
    /// Whether the gate is applied before the norm.
    pub gate_first: bool,
}

impl Norm {
    fn width(&self) -> usize {
        *self.x.shape().last().expect("x has an axis")
    }

    /// For each row: the positions of its elements, and the factor that normalises it.
    fn rows(&self) -> impl Iterator<Item = (std::ops::Range<usize>, f64)> {
        let width = self.width();
        (0..self.x.values().len()).step_by(width.max(1)).map(move |first| {
            let squares: f64 = (first..first + width).map(|i| self.input_at(i).powi(2)).sum();
            (first..first + width, (squares / width as f64 + self.eps).powf(-0.5))
        })
    }

    fn weight_at(&self, position: usize) -> f64 {
        self.weight.as_ref().map_or(1.0, |weight| weight.values()[position % weight.values().len()])
    }

    fn activation_at(&self, position: usize) -> f64 {
        let gate = self.gate.values()[position];
        if self.silu { silu(gate) } else { sigmoid(gate) }
    }

    /// The factors on x before the norm, and on its result.
    fn factors_at(&self, position: usize) -> (f64, f64) {
        let activation = self.activation_at(position);
        if self.gate_first { (activation, 1.0) } else { (1.0, activation) }
    }

    /// What is normalised.
    fn input_at(&self, position: usize) -> f64 {
        self.x.values()[position] * self.factors_at(position).0
    }

    /// The output.
    pub fn forward(&self) -> Array {
        let values = self.rows().flat_map(|(row, scale)| {
            row.map(move |i| self.input_at(i) * scale * self.weight_at(i) * self.factors_at(i).1)
        });
        Array::new(self.x.shape(), values.collect())
    }

    /// The gradients of x, the gate and the weight, given that of the output.
    pub fn backward(&self, d_out: &Array) -> [Array; 3] {
        let (x, d_out, width) = (self.x.values(), d_out.values(), self.width());
        let one_row = [width];
        let weight_shape = self.weight.as_ref().map_or(&one_row[..], Array::shape);
        let [mut d_x, mut d_gate, mut d_weight] =
            [self.x.shape(), self.x.shape(), weight_shape].map(Array::zeros);
        let d_normed = |i: usize| d_out[i] * self.weight_at(i) * self.factors_at(i).1;
        for (row, scale) in self.rows() {
            let d_scale: f64 = row.clone().map(|i| d_normed(i) * self.input_at(i)).sum();
            for i in row {
                let (gate, input, (before, after)) =
                    (self.gate.values()[i], self.input_at(i), self.factors_at(i));
                let slope =
                    if self.silu { silu_slope(gate) } else { sigmoid(gate) * sigmoid(-gate) };
                let d_input = d_normed(i) * scale - d_scale * scale.powi(3) * input / width as f64;
                let d_activation = match self.gate_first {
                    true => d_input * x[i],
                    false => d_out[i] * input * scale * self.weight_at(i),
                };
                d_x.values_mut()[i] = d_input * before;
                d_gate.values_mut()[i] = d_activation * slope;
                let weights = d_weight.values_mut();
                weights[i % weights.len()] += d_out[i] * input * scale * after;
            }
        }
        [d_x, d_gate, d_weight]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::differences::{assert_gradient, dot, wavy};

    #[test]
    fn gradients_match_finite_differences() {
        for (silu, gate_first, shape) in
            [(true, false, &[5][..]), (false, false, &[5]), (true, true, &[3, 5])]
        {
            let [x, gate, d_out] = [1, 2, 3].map(|seed| wavy(&[3, 5], seed));
            let norm = Norm { x, gate, weight: Some(wavy(shape, 4)), silu, eps: 0.1, gate_first };
            let loss = |norm: &Norm| dot(&norm.forward(), &d_out);
            let [d_x, d_gate, d_weight] = norm.backward(&d_out);
            assert_gradient(&norm, |n| &mut n.x, loss, &d_x);
            assert_gradient(&norm, |n| &mut n.gate, loss, &d_gate);
            assert_gradient(&norm, |n| n.weight.as_mut().unwrap(), loss, &d_weight);
        }
    }
}
