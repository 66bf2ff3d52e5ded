//! A layer's decoding step: a convolution of q, k and v side by side, linear attention, and a gated
//! norm of each head's output.

use crate::Array;
use crate::attention::Attention;
use crate::conv::Conv;
use crate::norm::Norm;

/// The arguments of a decoding step. The attention's q, k and v and the norm's x only give shapes.
#[derive(Clone, Debug)]
pub struct Step {
    /// The first stage.
    pub conv: Conv,
    /// The second.
    pub attention: Attention,
    /// The third.
    pub norm: Norm,
}

impl Step {
    /// The second stage with the inputs that the first one's output `mixed` gives it.
    pub fn attention_on(&self, mixed: &Array) -> Attention {
        let (mut attention, mut start) = (self.attention.clone(), 0);
        for part in [&mut attention.q, &mut attention.k, &mut attention.v] {
            let shape @ [_, _, heads, dim] = part.sizes();
            *part = mixed.slice(2, start..start + heads * dim).reshape(&shape);
            start += heads * dim;
        }
        attention
    }

    /// The output `[B, T, HV, V]`, given that of the second stage.
    pub fn output_of(&self, attended: Array) -> Array {
        Norm { x: attended, ..self.norm.clone() }.forward()
    }
}
