//! The fused TMA and `wgmma` kernel, for a decay per head.

use chunkwise_core::attention::AttentionProblem;
use chunkwise_core::{DType, Result, Strided};

use super::chunked::{ChunkKernel, Pass, out_is_vectorized};
use super::params::ProblemParam;
use super::rewrite::by_update;
use super::rows::{CHUNK_LEN, is_mappable, map_chunks};
use super::schedule::{Block, Purpose, ScheduleParam};
use crate::heuristics::prefill::{Costs, hopper_pays};
use crate::{Cuda, Facts, Kernel, Launch, TensorMap};

const SHARED_BYTES: usize = 227 << 10;
const THREADS: usize = 512;
const KEY_DIM: usize = 128;
const COLUMNS: usize = 128;

#[repr(C)]
struct Params {
    maps: [TensorMap; 4],
    problem: ProblemParam,
    schedule: ScheduleParam,
    out_is_mapped: bool,
}

/// The kernel's compile-time options.
#[derive(Clone, Copy)]
struct Variant {
    input: DType,
    delta_rule: bool,
    normalize: bool,
    updates: usize,
    purpose: Purpose,
}

impl Variant {
    fn kernel(self) -> Kernel {
        Kernel::new::<Params>(Hopper::NAME, "attention/sm90/forward.cu")
            .alias("Input", self.input)
            .flag("kWgmma", true)
            .flag("kDeltaRule", self.delta_rule)
            .flag("kNormalize", self.normalize)
            .flag("kOutputs", self.purpose == Purpose::Outputs)
            .int("kUpdates", self.updates)
            .int("kThreads", THREADS)
            .int("kSharedBytes", SHARED_BYTES)
            .int("kChunkLen", CHUNK_LEN)
            .int("kSliceColumns", COLUMNS)
    }
}

/// The usual variants, and each value of each option.
pub(super) fn catalogue() -> [Kernel; 8] {
    let (input, purpose) = (DType::BF16, Purpose::Outputs);
    let outputs = Variant { input, delta_rule: true, normalize: true, updates: 1, purpose };
    let summaries = Variant { purpose: Purpose::Summaries, ..outputs };
    [
        outputs,
        Variant { normalize: false, ..outputs },
        Variant { input: DType::F16, ..outputs },
        Variant { delta_rule: false, normalize: false, ..outputs },
        Variant { updates: 3, ..outputs },
        summaries,
        Variant { normalize: false, updates: 3, ..summaries },
        Variant { input: DType::F16, delta_rule: false, ..summaries },
    ]
    .map(Variant::kernel)
}

/// Whether the kernel should solve a problem that chunked kernels take.
pub(super) fn takes(problem: &AttentionProblem, facts: Facts) -> bool {
    let inputs = &problem.inputs;
    // No copy is made of a tensor with an axis of updates, and only whole vectors of the output are then stored.
    let has_updates = || {
        [&inputs.k, &inputs.v].into_iter().all(Hopper::addresses)
            && out_is_vectorized::<Hopper>(problem)
    };
    facts.uses_wgmma()
        && inputs.k.dtype() == inputs.v.dtype()
        // Only the norms bound the scores, which need that to fit f16.
        && (inputs.v.dtype() == DType::BF16 || inputs.norm_eps.is_some())
        && inputs.key_dim <= KEY_DIM
        && hopper_pays(inputs, facts)
        && inputs.decay.is_none_or(|decay| !decay.per_channel)
        && !inputs.has_mamba_options()
        && (inputs.updates == 1 || has_updates())
}

pub(super) struct Hopper {
    pub value_dim: usize,
}

impl ChunkKernel for Hopper {
    const NAME: &'static str = "attention_hopper";

    fn block(&self, facts: Facts) -> Block {
        let costs = Costs::hopper(facts);
        let costs = if 2 * self.value_dim <= COLUMNS { costs.without_halves() } else { costs };
        Block { key_dim: KEY_DIM, columns: COLUMNS, costs }
    }

    fn addresses(tensor: &Strided) -> bool {
        by_update(tensor).is_some_and(|rows| is_mappable(&rows))
    }

    unsafe fn launch(&self, cuda: &Cuda<'_>, problem: &AttentionProblem, pass: Pass) -> Result<()> {
        let AttentionProblem { inputs, out, .. } = problem;
        let map = |tensor| map_chunks(cuda, &by_update(tensor).expect("the kernel addresses it"));
        let (q, k, v) = (map(&inputs.q)?, map(&inputs.k)?, map(&inputs.v)?);
        let params = Params {
            maps: [q, k, v, if pass.out_is_vectorized { map(out)? } else { v }],
            problem: pass.problem,
            schedule: pass.schedule,
            out_is_mapped: pass.out_is_vectorized,
        };
        let variant = Variant {
            input: inputs.v.dtype(),
            delta_rule: inputs.rule.is_delta(),
            normalize: inputs.norm_eps.is_some(),
            updates: inputs.updates,
            purpose: pass.purpose,
        };
        let launch = Launch::new(pass.blocks, THREADS as u32, SHARED_BYTES as u32);
        // SAFETY: the caller's contract, and the kernel bounds the offsets and slots.
        unsafe { cuda.launch(&variant.kernel(), &launch.early(cuda.gpu.facts()), &params) }
    }
}
