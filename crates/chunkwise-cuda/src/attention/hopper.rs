//! The fused TMA and `wgmma` kernel, for a decay per head.

use chunkwise_core::attention::{AttentionInputs, AttentionProblem};
use chunkwise_core::{DType, Result, Strided};

use super::chunked::{ChunkKernel, Pass};
use super::division::{Block, Division, HandOffsParam};
use super::params::ProblemParam;
use super::rows::{CHUNK_LEN, is_mappable, map_chunks};
use super::split::Purpose;
use crate::{Cuda, Facts, Kernel, Launch, TensorMap};

const SHARED_BYTES: usize = 227 << 10;
const BLOCK: Block = Block { key_dim: 128, columns: 128, summary_cost: 0.6 };

#[repr(C)]
struct Params {
    maps: [TensorMap; 4],
    problem: ProblemParam,
    division: Division,
    hand_offs: HandOffsParam,
    out_is_mapped: bool,
}

fn threads(purpose: Purpose) -> usize {
    match purpose {
        Purpose::Outputs => 512,
        Purpose::Summaries => 640,
    }
}

fn kernel(input: DType, delta_rule: bool, purpose: Purpose) -> Kernel {
    Kernel::new::<Params>(Hopper::NAME, "attention/sm90/forward.cu")
        .alias("Input", input)
        .flag("kWgmma", true)
        .flag("kDeltaRule", delta_rule)
        .flag("kOutputs", purpose == Purpose::Outputs)
        .int("kThreads", threads(purpose))
        .int("kSharedBytes", SHARED_BYTES)
        .int("kChunkLen", CHUNK_LEN)
        .int("kSliceColumns", BLOCK.columns)
}

/// Every pair of options.
pub(super) fn catalogue() -> [Kernel; 4] {
    [
        kernel(DType::BF16, true, Purpose::Outputs),
        kernel(DType::F16, false, Purpose::Outputs),
        kernel(DType::F16, true, Purpose::Summaries),
        kernel(DType::BF16, false, Purpose::Summaries),
    ]
}

/// Whether the kernel should solve a problem that chunked kernels take. Where it would pad a head by a
/// quarter or more, the general kernel is the faster on an H100.
pub(super) fn takes(inputs: &AttentionInputs, facts: Facts) -> bool {
    facts.uses_wgmma()
        && inputs.key_dim <= BLOCK.key_dim
        && 4 * inputs.key_dim > 3 * BLOCK.key_dim
        && 4 * inputs.value_dim > 3 * inputs.value_dim.next_multiple_of(BLOCK.columns)
        && inputs.decay.is_none_or(|decay| !decay.per_channel)
}

pub(super) struct Hopper;

impl ChunkKernel for Hopper {
    const NAME: &'static str = "attention_hopper";

    fn block(&self) -> Block {
        BLOCK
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
            division: pass.division,
            hand_offs: pass.hand_offs,
            out_is_mapped: pass.out_is_vectorized,
        };
        let kernel = kernel(inputs.v.dtype(), inputs.rule.is_delta(), pass.purpose);
        let launch = Launch::new(pass.blocks, threads(pass.purpose) as u32, SHARED_BYTES as u32);
        // SAFETY: the caller's contract, and the kernel bounds the offsets and slots.
        unsafe { cuda.launch(&kernel, &launch, &params) }
    }
}
