//! The fused TMA and `wgmma` kernel, for a decay per head.

use chunkwise_core::attention::{AttentionInputs, AttentionProblem};
use chunkwise_core::{DType, Result, Strided};

use super::chunked::{ChunkKernel, Pass};
use super::params::ProblemParam;
use super::rows::{CHUNK_LEN, is_mappable, map_chunks};
use super::schedule::{Block, Purpose, ScheduleParam};
use crate::heuristics::prefill::Costs;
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

fn kernel(input: DType, delta_rule: bool, purpose: Purpose) -> Kernel {
    Kernel::new::<Params>(Hopper::NAME, "attention/sm90/forward.cu")
        .alias("Input", input)
        .flag("kWgmma", true)
        .flag("kDeltaRule", delta_rule)
        .flag("kOutputs", purpose == Purpose::Outputs)
        .int("kThreads", THREADS)
        .int("kSharedBytes", SHARED_BYTES)
        .int("kChunkLen", CHUNK_LEN)
        .int("kSliceColumns", COLUMNS)
}

/// Every pair of options.
pub(super) fn catalogue() -> [Kernel; 5] {
    [
        kernel(DType::BF16, true, Purpose::Outputs),
        kernel(DType::F16, true, Purpose::Outputs),
        kernel(DType::BF16, false, Purpose::Outputs),
        kernel(DType::BF16, true, Purpose::Summaries),
        kernel(DType::F16, false, Purpose::Summaries),
    ]
}

/// Whether the kernel should solve a problem that chunked kernels take. Where it would pad a head by a
/// quarter or more, the general kernel is the faster on an H100.
pub(super) fn takes(inputs: &AttentionInputs, facts: Facts) -> bool {
    facts.uses_wgmma()
        && inputs.k.dtype() == inputs.v.dtype()
        // Only the norms bound the scores, which need that to fit f16.
        && (inputs.v.dtype() == DType::BF16 || inputs.norm_eps.is_some())
        && inputs.key_dim <= KEY_DIM
        && 4 * inputs.key_dim > 3 * KEY_DIM
        && 4 * inputs.value_dim > 3 * inputs.value_dim.next_multiple_of(COLUMNS)
        && inputs.decay.is_none_or(|decay| !decay.per_channel)
}

pub(super) struct Hopper;

impl ChunkKernel for Hopper {
    const NAME: &'static str = "attention_hopper";

    fn block(&self, facts: Facts) -> Block {
        Block { key_dim: KEY_DIM, columns: COLUMNS, costs: Costs::hopper(facts) }
    }

    fn addresses(tensor: &Strided) -> bool {
        is_mappable(tensor)
    }

    unsafe fn launch(&self, cuda: &Cuda<'_>, problem: &AttentionProblem, pass: Pass) -> Result<()> {
        let AttentionProblem { inputs, out, .. } = problem;
        let map = |tensor| map_chunks(cuda, tensor);
        let (q, k, v) = (map(&inputs.q)?, map(&inputs.k)?, map(&inputs.v)?);
        let params = Params {
            maps: [q, k, v, if pass.out_is_vectorized { map(out)? } else { v }],
            problem: pass.problem,
            schedule: pass.schedule,
            out_is_mapped: pass.out_is_vectorized,
        };
        let kernel = kernel(inputs.v.dtype(), inputs.rule.is_delta(), pass.purpose);
        let launch = Launch::new(pass.blocks, THREADS as u32, SHARED_BYTES as u32);
        // SAFETY: the caller's contract, and the kernel bounds the offsets and slots.
        unsafe { cuda.launch(&kernel, &launch.early(cuda.gpu.facts()), &params) }
    }
}
