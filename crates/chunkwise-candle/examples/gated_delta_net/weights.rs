//! The layer's sizes and weights.

use candle_core::{Device, Result, Tensor};

pub const TAPS: usize = 4;
pub const EPS: f64 = 1e-6;

/// Keys and values have the same number of heads, of one size.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    pub hidden: usize,
    pub heads: usize,
    pub head_dim: usize,
}

impl Sizes {
    /// The channels of each of q, k, v and the output gate.
    pub fn inner(self) -> usize {
        self.heads * self.head_dim
    }

    /// The first row and the number of rows in the input projection, for q, k and v together, the
    /// output gate, beta and the decay.
    pub fn parts(self) -> [(usize, usize); 4] {
        let (inner, heads) = (self.inner(), self.heads);
        [(0, 3 * inner), (3 * inner, inner), (4 * inner, heads), (4 * inner + heads, heads)]
    }
}

pub struct Weights {
    pub sizes: Sizes,
    /// `[4 inner + 2 heads, hidden]`.
    pub input: Tensor,
    /// `[3 inner, TAPS]`.
    pub conv: Tensor,
    /// `[heads]`.
    pub a_log: Tensor,
    /// `[heads]`.
    pub dt_bias: Tensor,
    /// `[head_dim]`.
    pub norm: Tensor,
    /// `[hidden, inner]`.
    pub output: Tensor,
}

impl Weights {
    pub fn random(sizes: Sizes, device: &Device) -> Result<Self> {
        let (Sizes { hidden, heads, head_dim }, inner) = (sizes, sizes.inner());
        let matrix = |rows, columns| {
            Tensor::randn(0.0, (columns as f32).powf(-0.5), (rows, columns), device)
        };
        Ok(Self {
            sizes,
            input: matrix(4 * inner + 2 * heads, hidden)?,
            conv: matrix(3 * inner, TAPS)?,
            a_log: Tensor::rand(-3f32, 0.0, heads, device)?,
            dt_bias: Tensor::rand(-4f32, -1.0, heads, device)?,
            norm: Tensor::rand(0.5f32, 1.5, head_dim, device)?,
            output: matrix(hidden, inner)?,
        })
    }
}

/// What a layer remembers of each sequence.
pub struct Cache {
    /// The convolution's last inputs.
    pub conv: Tensor,
    /// `[batch, heads, head_dim, head_dim]`.
    pub state: Tensor,
}
