//! Seeded inputs of linear attention.

use chunkwise_conformance::{Array, Random};
use chunkwise_core::DType;
use chunkwise_reference::attention::{Attention, Gate};

use crate::case::Case;

/// The shape of `log_decay`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Decay {
    None,
    Fixed,
    PerHead,
    PerChannel,
}

pub const DECAYS: [Decay; 4] = [Decay::None, Decay::Fixed, Decay::PerHead, Decay::PerChannel];

/// What to draw. The default is a small Gated DeltaNet layer as models have it.
#[derive(Clone, Debug)]
pub struct Recipe {
    pub batch: usize,
    pub tokens: usize,
    pub cu_seqlens: Option<Vec<usize>>,
    /// H and HV.
    pub heads: [usize; 2],
    /// K and V.
    pub dims: [usize; 2],
    pub dtype: DType,
    pub decay: Decay,
    pub delta: bool,
    /// Whether the norm, the gate and the sigmoid are the kernel's work.
    pub fused: bool,
    /// Whether it is Mamba-2, whose gate scales the values and which has a skip.
    pub mamba: bool,
    /// n, if k, v and beta have that axis.
    pub updates: Option<usize>,
    pub seed: u64,
}

impl Default for Recipe {
    fn default() -> Self {
        Self {
            batch: 1,
            tokens: 130,
            cu_seqlens: None,
            heads: [1, 2],
            dims: [128, 128],
            dtype: DType::BF16,
            decay: Decay::PerHead,
            delta: true,
            fused: false,
            mamba: false,
            updates: None,
            seed: 1,
        }
    }
}

impl Recipe {
    /// A small Mamba-2 layer.
    pub fn mamba() -> Self {
        Self { heads: [1, 3], dims: [128, 64], delta: false, mamba: true, ..Self::default() }
    }

    /// Sequences of these `lengths` in one row, and `padding` tokens after them.
    pub fn packed(self, lengths: &[usize], padding: usize) -> Self {
        let offsets: Vec<usize> = (0..=lengths.len()).map(|n| lengths[..n].iter().sum()).collect();
        Self { tokens: offsets[lengths.len()] + padding, cu_seqlens: Some(offsets), ..self }
    }

    pub fn draw(&self) -> Case {
        let Self { batch, tokens, heads: [key_heads, heads], dims: [key_dim, value_dim], .. } =
            *self;
        let random = &mut Random::new(self.seed);
        let per_update =
            |rest: &[usize]| [&[batch, tokens], self.updates.as_slice(), rest].concat();
        let [q, k] = [vec![batch, tokens, key_heads, key_dim], per_update(&[key_heads, key_dim])]
            .map(|shape| {
                let x = random.normal(&shape);
                if self.fused { x } else { unit_rows(x) }
            });
        let mut call = Attention::new(q, k, random.normal(&per_update(&[heads, value_dim])));
        call.cu_seqlens = self.cu_seqlens.clone();
        call.state = Some(random.normal(&call.state_shape()));
        let per_token = [batch, tokens, heads];
        if self.delta && self.fused {
            (call.beta, call.beta_sigmoid_scale) =
                (Some(random.normal(&per_update(&[heads]))), Some(1.0));
        } else if self.delta {
            call.beta = Some(random.uniform(&per_update(&[heads]), 0.0, 1.0));
        }
        call.norm_eps = self.fused.then_some(1e-6);
        let (shape, channels) = match self.decay {
            Decay::None => return Case::new(self, call),
            Decay::Fixed => (vec![heads], 1),
            Decay::PerHead => (per_token.to_vec(), 1),
            Decay::PerChannel => (vec![batch, tokens, heads, key_dim], key_dim),
        };
        // A fast decay hides errors in the carried state, so every case has slow ones too.
        let rates: Vec<f64> = (0..heads * channels)
            .map(|n| [3e-3, 0.3, 0.03, 8.0][n % 4] * (0.5 + random.unit()))
            .collect();
        if self.fused || self.mamba {
            let bias_shape = if channels > 1 { vec![heads, channels] } else { vec![heads] };
            call.log_decay = Some(random.normal(&shape));
            let a_log = Array::new(&[heads], rates[..heads].iter().map(|x| x.ln()).collect());
            let gate = Gate::new(a_log, Some(random.normal(&bias_shape)));
            call.gate = Some(Gate { scales_values: self.mamba, ..gate });
            if self.mamba && self.updates.is_none() {
                call.skip = Some(random.normal(&[heads]).map(|x| x / 8.0));
            }
        } else {
            let mut rates = rates.iter().cycle();
            call.log_decay =
                Some(random.uniform(&shape, -1.0, 0.0).map(|x| x * rates.next().unwrap()));
        }
        Case::new(self, call)
    }
}

fn unit_rows(mut x: Array) -> Array {
    let len = x.shape()[x.shape().len() - 1];
    for row in x.values_mut().chunks_mut(len) {
        let norm = row.iter().map(|x| x * x).sum::<f64>().sqrt();
        row.iter_mut().for_each(|x| *x /= norm);
    }
    x
}
