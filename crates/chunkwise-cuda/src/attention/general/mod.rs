//! The fused `mma.sync` kernel, for every member of the family on any GPU.

mod variant;

use chunkwise_core::attention::{AttentionInputs, AttentionProblem};
use chunkwise_core::{DType, Result, Strided};

use self::variant::{NAME, Params, Slice, Variant};
use super::chunked::{ChunkKernel, Pass};
use super::schedule::{self, Block};
use crate::heuristics::prefill::Costs;
use crate::{Arch, Cuda, Facts, Kernel, Launch};

pub(super) fn catalogue(arch: Arch) -> impl Iterator<Item = Kernel> {
    Variant::samples(arch.shared_bytes()).map(|variant| variant.kernel())
}

/// Whether the kernel has the options of a problem that chunked kernels take.
pub(super) fn takes(inputs: &AttentionInputs) -> bool {
    let per_head = inputs.decay.is_none_or(|decay| !decay.per_channel);
    if !per_head && inputs.v.dtype() == DType::F16 {
        // A decay per channel needs the range of bf16 in its operands.
        false
    } else if inputs.has_mamba_options() {
        per_head && !inputs.rule.is_delta()
    } else {
        // No copy is made of a tensor with an axis of updates.
        inputs.updates == 1
            || per_head && [&inputs.k, &inputs.v].into_iter().all(General::addresses)
    }
}

pub(super) struct General(Variant);

impl General {
    pub fn new(inputs: &AttentionInputs, facts: Facts) -> Self {
        let sm_count = facts.sm_count as usize;
        let channel_decay = inputs.decay.filter(|x| x.per_channel).map(|x| x.values.dtype());
        let for_states = |states| {
            Self(Variant {
                input: inputs.v.dtype(),
                keys: inputs.k.dtype(),
                channel_decay,
                delta_rule: inputs.rule.is_delta(),
                mamba: inputs.has_mamba_options(),
                updates: inputs.updates,
                slice: Slice::new(inputs.key_dim, inputs.value_dim, states, sm_count),
                room: facts.shared_bytes as usize,
            })
        };
        // A split call has enough segments to fill the GPU, so it takes the widest slices.
        let widest = for_states(usize::MAX);
        if schedule::may_split(inputs, widest.block(facts), facts) {
            return widest;
        }
        for_states(inputs.sequences.count.saturating_mul(inputs.value_heads))
    }
}

impl ChunkKernel for General {
    const NAME: &'static str = NAME;

    fn block(&self, facts: Facts) -> Block {
        let Slice { key_dim, columns } = self.0.slice;
        Block { key_dim, columns, costs: Costs::general(facts) }
    }

    fn addresses(tensor: &Strided) -> bool {
        tensor.has_aligned_runs(3, 16)
    }

    unsafe fn launch(&self, cuda: &Cuda<'_>, _: &AttentionProblem, pass: Pass) -> Result<()> {
        let Pass { problem, schedule, out_is_vectorized, .. } = pass;
        let params = Params { problem, schedule, out_is_vectorized };
        let (threads, shared_bytes) = (self.0.threads(), self.0.shared_bytes());
        let launch = Launch::new(pass.blocks, threads as u32, shared_bytes as u32);
        // SAFETY: the caller's contract, and the kernel bounds the offsets and slots.
        unsafe { cuda.launch(&self.0.kernel(), &launch.early(cuda.gpu.facts()), &params) }
    }
}
