//! How the channels of a packed projection divide into q, k and v.

use crate::attention::{AttentionInputs, MAX_UPDATES, pool_sizes};
use crate::{Error, Result};

/// The order of q, k and v among the channels of a decoding step's input.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ChannelOrder {
    /// As in Gated DeltaNet and KDA.
    #[default]
    Qkv,
    /// As in Mamba-2, whose x, B and C are v, k and q, and in Gated DeltaProduct.
    Vkq,
}

/// The channels of one of q, k and v: `[heads, dim]`, or `[updates, heads, dim]`.
#[derive(Clone, Copy)]
pub(super) struct Part {
    pub start: usize,
    pub updates: Option<usize>,
    pub heads: usize,
    pub dim: usize,
}

impl Part {
    /// The heads of all updates, and their size.
    pub fn flat_heads(self) -> [usize; 2] {
        [self.updates.unwrap_or(1) * self.heads, self.dim]
    }

    pub fn len(self) -> usize {
        self.flat_heads().iter().product()
    }
}

/// The sizes that divide the channels.
#[derive(Clone, Copy)]
pub(super) struct Channels {
    order: ChannelOrder,
    updates: Option<usize>,
    /// H and K.
    keys: [usize; 2],
    /// HV and V.
    values: [usize; 2],
}

impl Channels {
    /// Finds H from the shapes of x, which is `[B, T, D]`, and of the pool of states.
    pub fn new(
        order: ChannelOrder,
        x: &[usize],
        states: &[usize],
        updates: Option<usize>,
    ) -> Result<Self> {
        let [_, heads, key_dim, value_dim] = pool_sizes("state", states)?;
        let count = updates.unwrap_or(1);
        if !(1..=MAX_UPDATES).contains(&count) {
            let expected = format!("[B, T, n, HV] with n from 1 to {MAX_UPDATES}");
            return Err(Error::value("beta", expected, format!("n = {count}")));
        }
        let key_channels = x[2].saturating_sub((heads * value_dim).saturating_mul(count));
        let per_key_head = (1 + count) * key_dim;
        let key_heads = key_channels / per_key_head;
        if !key_channels.is_multiple_of(per_key_head) || !heads.is_multiple_of(key_heads) {
            let channels = match count {
                1 => "2 H K + HV V".to_owned(),
                _ => format!("{} H K + {count} HV V", 1 + count),
            };
            let expected = format!(
                "[B, T, {channels}] with H a divisor of HV, where `state` has \
                 HV = {heads}, K = {key_dim} and V = {value_dim}"
            );
            return Err(Error::shape("x", expected, x));
        }
        Ok(Self { order, updates, keys: [key_heads, key_dim], values: [heads, value_dim] })
    }

    /// Those of a validated step.
    pub fn of(order: ChannelOrder, inputs: &AttentionInputs) -> Self {
        Self {
            order,
            updates: Some(inputs.updates).filter(|&updates| updates > 1),
            keys: [inputs.key_heads, inputs.key_dim],
            values: [inputs.value_heads, inputs.value_dim],
        }
    }

    /// q, k and v.
    pub fn parts(self) -> [Part; 3] {
        let part = |updates, [heads, dim]: [usize; 2]| Part { start: 0, updates, heads, dim };
        let mut parts =
            [part(None, self.keys), part(self.updates, self.keys), part(self.updates, self.values)];
        let order = match self.order {
            ChannelOrder::Qkv => [0, 1, 2],
            ChannelOrder::Vkq => [2, 1, 0],
        };
        let mut start = 0;
        for index in order {
            parts[index].start = start;
            start += parts[index].len();
        }
        parts
    }
}
