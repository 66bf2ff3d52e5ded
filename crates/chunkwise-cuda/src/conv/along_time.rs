//! The forward kernel for tensors whose tokens are dense.

use chunkwise_core::conv::{ConvProblem, is_time_fastest};
use chunkwise_core::{Result, Strided};

use super::params::InputsParam;
use super::variant::Variant;
use crate::heuristics::conv::MIN_TOKENS_ALONG_TIME;
use crate::index_check::IndexCheck;
use crate::params::TensorParam;
use crate::{Cuda, Kernel, Launch};

const WARPS: usize = 4;
const CHANNELS_PER_WARP: usize = 8;

#[repr(C)]
struct Params {
    inputs: InputsParam,
    out: TensorParam<3>,
    tiles: usize,
    groups: usize,
    channel_step: u32,
    check: IndexCheck,
}

/// Whether every channel of x, of the residual and of the output starts at the same place within
/// 16 bytes.
pub(super) fn fits(problem: &ConvProblem) -> bool {
    let inputs = &problem.inputs;
    let place = |tensor: &Strided| {
        let [row, channel] = [0, 2].map(|axis| tensor.strides()[axis] * tensor.dtype().size());
        (tensor.dtype(), [tensor.data().addr(), row, channel].map(|bytes| bytes % 16))
    };
    let agrees = |tensor: &Strided| tensor.is_dense_along(1) && place(tensor) == place(&inputs.x);
    inputs.dilation == 1
        && !inputs.is_gated()
        && inputs.sequences.tokens >= MIN_TOKENS_ALONG_TIME
        && is_time_fastest(&inputs.x)
        && [&inputs.x, &problem.out].into_iter().chain(&inputs.residual).all(agrees)
}

fn shared_bytes(variant: Variant) -> usize {
    let run = 16 / variant.dtype.size();
    let tile = CHANNELS_PER_WARP * ((variant.width - 1).div_ceil(run) + 32) * 16;
    (1 + usize::from(variant.residual)) * WARPS * tile + 32 * run * size_of::<u32>()
}

pub(super) fn kernel(variant: Variant) -> Kernel {
    (variant.kernel::<Params>("conv_along_time", "conv/along_time.cu"))
        .alias("T", variant.dtype)
        .flag("kResidual", variant.residual)
        .int("kWarps", WARPS)
        .int("kBlocksPerSm", if variant.width <= 8 { 7 } else { 4 })
        .int("kChannels", CHANNELS_PER_WARP)
        .int("kSharedBytes", shared_bytes(variant))
}

/// # Safety
/// As for [`chunkwise_core::Plan::run`], and the problem [`fits`].
pub(super) unsafe fn launch(
    cuda: &Cuda<'_>,
    problem: &ConvProblem,
    check: IndexCheck,
) -> Result<()> {
    let (inputs, variant) = (&problem.inputs, Variant::of(&problem.inputs));
    let run = 16 / variant.dtype.size();
    let channel_step = if inputs.x.strides()[2].is_multiple_of(run) { 1 } else { run };
    let max_shift = if inputs.x.has_aligned_runs(1, 16) { 0 } else { run - 1 };
    let params = Params {
        inputs: InputsParam::new(inputs, variant.dtype),
        out: TensorParam::new(&problem.out),
        tiles: (inputs.sequences.tokens + max_shift).div_ceil(32 * run),
        groups: inputs.channels.div_ceil(WARPS * CHANNELS_PER_WARP * channel_step) * channel_step,
        channel_step: channel_step as u32,
        check,
    };
    let tasks = inputs.sequences.batch * params.groups * params.tiles;
    let launch = Launch::new(tasks, 32 * WARPS as u32, shared_bytes(variant) as u32);
    // SAFETY: the caller's contract.
    unsafe { cuda.launch(&kernel(variant), &launch, &params) }
}
