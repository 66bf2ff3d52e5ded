//! The gated RMS norm: `y = x / sqrt(mean(x^2) + eps) * weight * activation(gate)`, over the last axis.

use crate::Array;
use crate::scalar::{sigmoid, silu, silu_slope};

/// The arguments of a gated RMS norm.
#[derive(Clone, Debug)]
pub struct Norm {
    /// `[..., D]`.
    pub x: Array,
    /// `[..., D]`.
    pub gate: Array,
    /// `[D]`, by default ones.
    pub weight: Option<Array>,
    /// Whether the activation is SiLU, or else the sigmoid.
    pub silu: bool,
    /// Added to the mean square.
    pub eps: f64,
}

impl Norm {
    fn width(&self) -> usize {
        *self.x.shape().last().expect("x has an axis")
    }

    /// For each row: the positions of its elements, and the factor that normalises it.
    fn rows(&self) -> impl Iterator<Item = (std::ops::Range<usize>, f64)> {
        let width = self.width();
        self.x.values().chunks(width.max(1)).enumerate().map(move |(row, x)| {
            let mean_square = x.iter().map(|x| x * x).sum::<f64>() / width as f64;
            (row * width..(row + 1) * width, (mean_square + self.eps).powf(-0.5))
        })
    }

    fn weight_at(&self, position: usize) -> f64 {
        self.weight.as_ref().map_or(1.0, |weight| weight[[position % self.width()]])
    }

    fn activation_at(&self, position: usize) -> f64 {
        let gate = self.gate.values()[position];
        if self.silu { silu(gate) } else { sigmoid(gate) }
    }

    /// The output.
    pub fn forward(&self) -> Array {
        let x = self.x.values();
        let values = self.rows().flat_map(|(row, scale)| {
            row.map(move |i| x[i] * scale * self.weight_at(i) * self.activation_at(i))
        });
        Array::new(self.x.shape(), values.collect())
    }

    /// The gradients of x, the gate and the weight, given that of the output.
    pub fn backward(&self, d_out: &Array) -> [Array; 3] {
        let (x, d_out, width) = (self.x.values(), d_out.values(), self.width());
        let [mut d_x, mut d_gate, mut d_weight] =
            [self.x.shape(), self.x.shape(), &[width]].map(Array::zeros);
        let d_normed = |i: usize| d_out[i] * self.weight_at(i) * self.activation_at(i);
        for (row, scale) in self.rows() {
            let d_scale: f64 = row.clone().map(|i| d_normed(i) * x[i]).sum();
            for i in row {
                let gate = self.gate.values()[i];
                let slope =
                    if self.silu { silu_slope(gate) } else { sigmoid(gate) * sigmoid(-gate) };
                d_x.values_mut()[i] =
                    d_normed(i) * scale - d_scale * scale.powi(3) * x[i] / width as f64;
                d_gate.values_mut()[i] = d_out[i] * x[i] * scale * self.weight_at(i) * slope;
                d_weight[[i % width]] += d_out[i] * x[i] * scale * self.activation_at(i);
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
        for silu in [true, false] {
            let [x, gate, d_out] = [1, 2, 3].map(|seed| wavy(&[3, 5], seed));
            let norm = Norm { x, gate, weight: Some(wavy(&[5], 4)), silu, eps: 0.1 };
            let loss = |norm: &Norm| dot(&norm.forward(), &d_out);
            let [d_x, d_gate, d_weight] = norm.backward(&d_out);
            assert_gradient(&norm, |n| &mut n.x, loss, &d_x);
            assert_gradient(&norm, |n| &mut n.gate, loss, &d_gate);
            assert_gradient(&norm, |n| n.weight.as_mut().unwrap(), loss, &d_weight);
        }
    }
}
