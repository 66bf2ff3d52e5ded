//! The gradients that are sums over all tokens: those of a_log, dt_bias and a fixed decay.

use chunkwise_core::attention::AttentionBackwardProblem;
use chunkwise_core::{Result, ScratchLayout, Strided};

use crate::Cuda;
use crate::partials::Partials;

/// Each chunk's part of them, in scratch memory.
pub(super) struct Totals {
    /// Of a bias per head and a_log. A fixed decay's gradient equals its bias's.
    heads: [Partials; 2],
    heads_offset: usize,
    channels: Partials,
    channels_offset: usize,
}

/// Where the [`Totals`] lie in scratch memory.
pub(super) struct Sums {
    slots: usize,
    heads_offset: usize,
    channels_offset: usize,
}

impl Sums {
    pub fn new(
        problem: &AttentionBackwardProblem,
        slots: usize,
        scratch: &mut ScratchLayout,
    ) -> Result<Self> {
        let Totals { heads, channels, .. } =
            Self { slots, heads_offset: 0, channels_offset: 0 }.totals(problem)?;
        let heads_offset = scratch.reserve(heads[0].scratch_bytes().max(heads[1].scratch_bytes()));
        Ok(Self { slots, heads_offset, channels_offset: scratch.reserve(channels.scratch_bytes()) })
    }

    pub fn totals(&self, problem: &AttentionBackwardProblem) -> Result<Totals> {
        let Self { slots, heads_offset, channels_offset } = *self;
        let (inputs, gradients) = (&problem.inputs.forward, &problem.gradients);
        let of_rank = |tensor: Option<Strided>, rank| tensor.filter(|x| x.shape().len() == rank);
        let per_head = |bias: Option<Strided>, last| Partials {
            count: slots,
            planes: 2,
            columns: inputs.value_heads,
            leading: of_rank(bias, 1).map(|x| x.repeat_along_new_axis(1, 1)),
            last,
        };
        let heads =
            [per_head(gradients.dt_bias, gradients.a_log), per_head(gradients.log_decay, None)];
        let channels = Partials {
            count: slots,
            planes: inputs.value_heads + 1,
            columns: inputs.key_dim,
            leading: of_rank(gradients.dt_bias, 2).map(|x| x.transpose(0, 1)).transpose()?,
            last: None,
        };
        Ok(Totals { heads, heads_offset, channels, channels_offset })
    }
}

impl Totals {
    /// Where the parts per head go from `slot` on, or null.
    pub fn of_heads(&self, scratch: *mut u8, slot: usize) -> *mut f32 {
        let [gate, fixed] = self.heads.map(|x| x.at(scratch.wrapping_add(self.heads_offset), slot));
        if gate.is_null() { fixed } else { gate }
    }

    /// The same for the parts per channel.
    pub fn of_channels(&self, scratch: *mut u8, slot: usize) -> *mut f32 {
        self.channels.at(scratch.wrapping_add(self.channels_offset), slot)
    }

    /// Queues the adding.
    ///
    /// # Safety
    /// The stream's earlier work fills the parts, and the gradients are writable.
    pub unsafe fn add_up(&self, cuda: &Cuda<'_>, scratch: *mut u8) -> Result<()> {
        let heads = self.heads.iter().map(|partials| (partials, self.heads_offset));
        for (partials, offset) in heads.chain([(&self.channels, self.channels_offset)]) {
            // SAFETY: the caller's contract.
            unsafe { partials.sum(cuda, scratch.wrapping_add(offset))? };
        }
        Ok(())
    }
}
