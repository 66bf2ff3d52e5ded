//! A layer's decoding step: a convolution of q, k and v side by side, linear attention, and a gated
//! norm of each head's or group's output.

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
    /// Whether the channels come in the order v, k, q. Else it is q, k, v.
    pub values_first: bool,
}

impl Step {
    /// The second stage with the inputs that the first one's output `mixed` gives it.
    pub fn attention_on(&self, mixed: &Array) -> Attention {
        let (mut attention, mut start) = (self.attention.clone(), 0);
        let mut parts = [&mut attention.q, &mut attention.k, &mut attention.v];
        if self.values_first {
            parts.reverse();
        }
        for part in parts {
            let channels: usize = part.shape()[2..].iter().product();
            *part = mixed.slice(2, start..start + channels).reshape(part.shape());
            start += channels;
        }
        attention
    }

    /// The output, shaped like the gate, given that of the second stage.
    pub fn output_of(&self, attended: Array) -> Array {
        Norm { x: attended.reshape(self.norm.gate.shape()), ..self.norm.clone() }.forward()
    }
}
