//! The forward kernels that serve states.

use chunkwise_core::conv::{ConvProblem, MAX_WIDTH};
use chunkwise_core::{DType, Report, Result, Strided};

use super::params::InputsParam;
use super::{Variant, has_vector_channels};
use crate::params::{StatesParam, TensorParam};
use crate::{Cuda, Kernel, Launch};

const WARPS: usize = 4;

/// Up to this many tokens, a sequence is not worth splitting among threads.
const FEW_TOKENS: usize = 8;

/// `EdgeParams`.
#[repr(C)]
struct Params {
    inputs: InputsParam,
    out: TensorParam<3>,
    states: StatesParam<3>,
    state_len: usize,
    alone: bool,
}

pub(super) fn general_kernel(variant: Variant) -> Kernel {
    variant.kernel::<Params>("conv_edges", "conv/edges.cu").untuned()
}

/// The channels per lane of the tuned kernel, which holds three values per channel and token.
fn step_vector(state_len: usize) -> usize {
    if state_len <= 8 { 4 } else { 2 }
}

fn step_shared_bytes(state: DType, state_len: usize) -> usize {
    WARPS * 32 * state_len * step_vector(state_len) * state.size()
}

pub(super) fn step_kernel(variant: Variant, state: DType, len: usize, rows: bool) -> Kernel {
    (variant.kernel::<Params>("conv_step", "conv/step.cu"))
        .alias("T", variant.dtype)
        .alias("S", state)
        .int("kStateLen", len)
        .flag("kChannelRows", rows)
        .int("kVector", step_vector(len))
        .int("kWarps", WARPS)
        .int("kBlocksPerSm", if len <= 8 { 4 } else { 3 })
        .int("kSharedBytes", step_shared_bytes(state, len))
}

/// Whether each state of an `[N, D, L]` tensor is a dense, aligned `[D, L]`.
fn has_channel_rows(states: &Strided) -> bool {
    states.is_dense_along(2)
        && states.strides()[1] == states.shape()[2]
        && (states.data().addr() | (states.strides()[0] * states.dtype().size())).is_multiple_of(16)
}

/// The states' type and whether they have channel rows, if the tuned kernel can serve the problem.
fn step_layout(problem: &ConvProblem) -> Option<(DType, bool)> {
    let (inputs, states) = (&problem.inputs, &problem.inputs.states);
    let layout = |states: &Strided| {
        let rows = has_channel_rows(states);
        (rows || states.has_aligned_runs(1, 16)).then_some((states.dtype(), rows))
    };
    let mut layouts = states.source.iter().chain(&states.target).map(layout);
    let first = layouts.next().flatten()?;
    let mut tokens = [&inputs.x, &problem.out].into_iter().chain(&inputs.residual);
    let fits = inputs.dilation == 1
        && inputs.ids.is_none()
        && (1..=MAX_WIDTH).contains(&inputs.state_len)
        && layouts.all(|other| other == Some(first))
        && tokens.all(|tensor| has_vector_channels(tensor, inputs.x.dtype()));
    fits.then_some(first)
}

/// A launch of one of these kernels.
pub(super) struct Edges {
    kernel: Kernel,
    launch: Launch,
    /// Whether it writes every output, and so is the only kernel.
    pub alone: bool,
}

impl Edges {
    /// `None` if the problem has no states.
    pub fn plan(problem: &ConvProblem) -> Option<Self> {
        let (inputs, variant) = (&problem.inputs, Variant::of(&problem.inputs));
        let (sequences, len) = (&inputs.sequences, inputs.state_len);
        if inputs.states.source.is_none() && inputs.states.target.is_none() || sequences.count == 0
        {
            return None;
        }
        let one_each = sequences.offsets.is_some() && sequences.tokens <= sequences.count;
        let threads = 32 * WARPS;
        let (kernel, warps, shared_bytes) = match step_layout(problem) {
            Some((state, rows)) => {
                let tiles = inputs.channels.div_ceil(32 * step_vector(len));
                let kernel = step_kernel(variant, state, len, rows);
                (kernel, tiles * sequences.count, step_shared_bytes(state, len))
            }
            None => {
                let tasks = inputs.channels.saturating_mul(sequences.count);
                (general_kernel(variant), tasks.div_ceil(32), 0)
            }
        };
        let launch = Launch::new(warps.div_ceil(WARPS), threads as u32, shared_bytes as u32);
        Some(Self { kernel, launch, alone: one_each || sequences.tokens <= FEW_TOKENS })
    }

    pub fn report(&self) -> Report {
        Report::new(self.kernel.name, self.kernel.tuned)
    }

    /// # Safety
    /// As for [`chunkwise_core::Plan::run`], and `problem` is the one that was planned.
    pub unsafe fn launch(&self, cuda: &Cuda<'_>, problem: &ConvProblem) -> Result<()> {
        let inputs = &problem.inputs;
        let dtype = if self.kernel.tuned { inputs.x.dtype() } else { DType::F32 };
        let params = Params {
            inputs: InputsParam::new(inputs, dtype),
            out: TensorParam::new(&problem.out),
            states: (&inputs.states).into(),
            state_len: inputs.state_len,
            alone: self.alone,
        };
        // SAFETY: the caller's contract, and `plan` chose a kernel that takes these layouts.
        unsafe { cuda.launch(&self.kernel, &self.launch, &params) }
    }
}
