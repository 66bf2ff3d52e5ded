//! The forward kernels that serve states.

use chunkwise_core::conv::{ConvProblem, MAX_WIDTH};
use chunkwise_core::{DType, Report, Result, Strided};

use super::params::InputsParam;
use super::variant::{Variant, has_vector_channels};
use crate::heuristics::conv::FEW_TOKENS;
use crate::index_check::IndexCheck;
use crate::params::{StatesParam, TensorParam};
use crate::{Cuda, Kernel, Launch};

const WARPS: usize = 4;

/// `EdgeParams`.
#[repr(C)]
struct Params {
    inputs: InputsParam,
    out: TensorParam<3>,
    states: StatesParam<3>,
    rewind: TensorParam<1>,
    accepted: TensorParam<1>,
    state_len: usize,
    alone: bool,
    check_blocks: u32,
    check: IndexCheck,
}

pub(super) fn general_kernel(variant: Variant) -> Kernel {
    variant.kernel::<Params>("conv_edges", "conv/edges.cu").untuned()
}

/// The states that a variant of the tuned kernel takes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct StepStates {
    pub dtype: DType,
    pub len: usize,
    /// Whether each is a dense `[D, L]`. Else its channels are dense.
    pub channel_rows: bool,
}

impl StepStates {
    /// Those of an `[N, D, L]` tensor, if they are whole, aligned 16-byte vectors.
    fn of(states: &Strided) -> Option<Self> {
        let (dtype, channels, len) = (states.dtype(), states.shape()[1], states.shape()[2]);
        let channel_rows = states.is_dense_along(2)
            && states.strides()[1] == len
            && (states.data().addr() | (states.strides()[0] * dtype.size())).is_multiple_of(16);
        let fits = (channel_rows || states.has_aligned_runs(1, 16))
            && (channels * dtype.size()).is_multiple_of(16)
            && (1..=MAX_WIDTH).contains(&len);
        fits.then_some(Self { dtype, len, channel_rows })
    }

    /// Those of a problem that the tuned kernel can serve.
    fn of_problem(problem: &ConvProblem) -> Option<Self> {
        let inputs = &problem.inputs;
        let mut each = inputs.states.source.iter().chain(&inputs.states.target).map(Self::of);
        let first = each.next().flatten()?;
        let mut tokens = inputs.per_token().chain([&problem.out]);
        let fits = inputs.dilation == 1
            && inputs.ids.is_none()
            && each.all(|other| other == Some(first))
            && tokens.all(|tensor| has_vector_channels(tensor, inputs.x.dtype()));
        fits.then_some(first)
    }

    /// The channels that a lane takes at once. It holds two values per channel and position.
    fn vector(&self) -> usize {
        (32 / self.len.next_power_of_two()).min(4)
    }

    /// The channels of a warp.
    fn tile(&self) -> usize {
        32 * self.vector() * 4 / self.dtype.size()
    }

    fn shared_bytes(&self, variant: Variant) -> usize {
        let states = 2 * WARPS * self.len * self.dtype.size();
        let staged = (self.len + 2 - variant.width).min(FEW_TOKENS);
        let tokens = WARPS * staged * (1 + variant.gates());
        self.tile() * (states + (tokens + variant.width) * variant.dtype.size())
    }

    pub fn kernel(&self, variant: Variant) -> Kernel {
        (variant.gated_kernel::<Params>("conv_step", "conv/step.cu"))
            .alias("T", variant.dtype)
            .alias("S", self.dtype)
            .int("kStateLen", self.len)
            .flag("kChannelRows", self.channel_rows)
            .int("kVector", self.vector())
            .int("kTile", self.tile())
            .int("kWarps", WARPS)
            .int("kMaxStagedTokens", FEW_TOKENS)
            .int("kBlocksPerSm", if self.len <= 8 { 4 } else { 3 })
            .int("kSharedBytes", self.shared_bytes(variant))
    }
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
        let sequences = &inputs.sequences;
        if inputs.states.source.is_none() && inputs.states.target.is_none() || sequences.count == 0
        {
            return None;
        }
        let one_each = sequences.offsets.is_some() && sequences.tokens <= sequences.count;
        let threads = 32 * WARPS;
        let (kernel, blocks, shared_bytes) = match StepStates::of_problem(problem) {
            Some(states) => {
                let tiles = inputs.channels.div_ceil(states.tile());
                let blocks = tiles * sequences.count.div_ceil(WARPS);
                (states.kernel(variant), blocks, states.shared_bytes(variant))
            }
            None => {
                let tasks = inputs.channels.saturating_mul(sequences.count);
                (general_kernel(variant), tasks.div_ceil(threads), 0)
            }
        };
        let launch = Launch::new(blocks, threads as u32, shared_bytes as u32);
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
        let check = IndexCheck::new(cuda, &inputs.sequences, &inputs.states);
        let check_blocks = check.blocks(32 * WARPS) as u32;
        let launch = Launch { blocks: check_blocks + self.launch.blocks, ..self.launch };
        let launch = if self.kernel.tuned { launch.early(cuda.gpu.facts()) } else { launch };
        let params = Params {
            inputs: InputsParam::new(inputs, dtype),
            out: TensorParam::new(&problem.out),
            states: (&inputs.states).into(),
            rewind: TensorParam::new(inputs.rewind()),
            accepted: TensorParam::new(&inputs.accepted),
            state_len: inputs.state_len,
            alone: self.alone,
            check_blocks,
            check,
        };
        // SAFETY: the caller's contract, and `plan` chose a kernel that takes these layouts.
        unsafe { cuda.launch(&self.kernel, &launch, &params) }
    }
}
