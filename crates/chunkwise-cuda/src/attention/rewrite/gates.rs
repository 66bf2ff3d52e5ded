//! The kernels that apply the gate on its own, and take gradients back through it.

use chunkwise_core::attention::{AttentionBackwardProblem, AttentionInputs};
use chunkwise_core::{Result, ScratchLayout, Strided};

use crate::attention::params::ProblemParam;
use crate::params::TensorParam;
use crate::partials::Partials;
use crate::{Cuda, Kernel, Launch};

pub(super) const THREADS: usize = 128;
/// The tokens of a warp, which share a partial sum.
pub(super) const RANGE_LEN: usize = 64;

#[repr(C)]
struct Params {
    problem: ProblemParam,
    log_decay: TensorParam<5>,
    offsets: *mut u8,
    positions: usize,
    channels: u32,
    updates: u32,
}

#[repr(C)]
struct GradientParams {
    problem: ProblemParam,
    d_log_decay: TensorParam<5>,
    d_dt: TensorParam<4>,
    d_raw: TensorParam<4>,
    partials: [*mut f32; 2],
    positions: usize,
    range_len: usize,
    ranges: u32,
    channels: u32,
    parts: u32,
    bias_per_channel: bool,
}

pub(super) fn kernel() -> Kernel {
    Kernel::new::<Params>("attention_rewrite_gates", "attention/rewrite/gates.cu")
        .untuned()
        .int("kThreads", THREADS)
}

pub(super) fn gradient_kernel() -> Kernel {
    Kernel::new::<GradientParams>("attention_gate_gradients", "attention/rewrite/gate_gradients.cu")
        .int("kThreads", THREADS)
}

/// B T.
pub(super) fn positions(inputs: &AttentionInputs) -> usize {
    inputs.sequences.batch * inputs.sequences.tokens
}

/// The launch of a kernel with a warp for each range of tokens and value head.
pub(super) fn on_ranges(cuda: &Cuda<'_>, inputs: &AttentionInputs) -> Launch {
    let warps = positions(inputs).div_ceil(RANGE_LEN) * inputs.value_heads;
    Launch::new(warps.div_ceil(THREADS / 32), THREADS as u32, 0).early(cuda.gpu.facts())
}

/// Checks the call's indices, and writes those that are given of the log-decay
/// `[B, T, HV, channels, n]`, and of `cu_seqlens` in updates.
///
/// # Safety
/// All tensors are alive, and those that are written are contiguous and overlap nothing.
pub(super) unsafe fn apply(
    cuda: &Cuda<'_>,
    inputs: &AttentionInputs,
    log_decay: Option<Strided>,
    offsets: Option<Strided>,
) -> Result<()> {
    let params = Params {
        problem: ProblemParam::new(cuda, inputs, None),
        log_decay: TensorParam::new(&log_decay),
        offsets: offsets.map_or(std::ptr::null_mut(), |offsets| offsets.data()),
        positions: positions(inputs),
        channels: log_decay.map_or(1, |x| x.shape()[3] as u32),
        updates: inputs.updates as u32,
    };
    // With one update, the offsets stay as they are, and the plain call checks them.
    let params = match inputs.updates {
        1 => Params { problem: params.problem.unchecked(), ..params },
        _ => params,
    };
    let elements =
        log_decay.map_or(0, |x| x.len() / inputs.updates).max(inputs.sequences.count + 1);
    // SAFETY: the caller's contract, and the kernel bounds the offsets and slots.
    unsafe {
        let launch = Launch::new(elements.div_ceil(THREADS), THREADS as u32, 0);
        cuda.launch(&kernel(), &launch.early(cuda.gpu.facts()), &params)
    }
}

/// The gradients of `log_decay`, `a_log` and `dt_bias`. It holds the offsets of two partial sums.
pub(in crate::attention) struct GateGradients([usize; 2]);

impl GateGradients {
    /// `None` if none of them is wanted.
    pub fn new(
        problem: &AttentionBackwardProblem,
        scratch: &mut ScratchLayout,
    ) -> Result<Option<Self>> {
        let gradients = &problem.gradients;
        if gradients.log_decay.or(gradients.a_log).or(gradients.dt_bias).is_none() {
            return Ok(None);
        }
        let [a_log, bias, fixed] = Self::partials(problem)?.map(|x| x.scratch_bytes());
        Ok(Some(Self([a_log, bias.max(fixed)].map(|bytes| scratch.reserve(bytes)))))
    }

    /// Those of `a_log`, of `dt_bias` and of a decay that is the same for all tokens. The last two
    /// have the same partial sums.
    fn partials(problem: &AttentionBackwardProblem) -> Result<[Partials; 3]> {
        let (inputs, gradients) = (&problem.inputs.forward, &problem.gradients);
        let fixed = gradients.log_decay.filter(|x| x.shape().len() == 1);
        let [a_log, bias, fixed] = [gradients.a_log, gradients.dt_bias, fixed]
            .map(|total| Partials::of(positions(inputs).div_ceil(RANGE_LEN), total));
        Ok([a_log?, bias?, fixed?])
    }

    /// Queues the kernels, given the f32 parts of the gradients of the log-decay,
    /// `[B, T, HV, channels, parts]`, and of dt as the values' factor, `[B, T, HV, parts]`.
    ///
    /// # Safety
    /// As for [`chunkwise_core::Plan::run`], and the parts are initialised outside the padding.
    pub unsafe fn run(
        &self,
        cuda: &Cuda<'_>,
        problem: &AttentionBackwardProblem,
        d_log_decay: Strided,
        d_dt: Option<Strided>,
        scratch: *mut u8,
    ) -> Result<()> {
        let (inputs, gradients) = (&problem.inputs.forward, &problem.gradients);
        let [a_log, bias, fixed] = Self::partials(problem)?;
        let [for_a_log, for_bias] = self.0.map(|offset| scratch.wrapping_add(offset));
        let summed = if gradients.dt_bias.is_some() { bias } else { fixed };
        let params = GradientParams {
            problem: ProblemParam::new(cuda, inputs, None),
            d_log_decay: TensorParam::new(&d_log_decay),
            d_dt: TensorParam::new(&d_dt),
            d_raw: TensorParam::new(&gradients.log_decay.filter(|x| x.shape().len() > 1)),
            partials: [a_log.at(for_a_log, 0), summed.at(for_bias, 0)],
            positions: positions(inputs),
            range_len: RANGE_LEN,
            ranges: a_log.count as u32,
            channels: d_log_decay.shape()[3] as u32,
            parts: d_log_decay.shape()[4] as u32,
            bias_per_channel: gradients.dt_bias.is_some_and(|x| x.shape().len() == 2),
        };
        // SAFETY: the caller's contract, and the kernel fills every partial sum.
        unsafe {
            cuda.launch(&gradient_kernel(), &on_ranges(cuda, inputs), &params)?;
            a_log.sum(cuda, for_a_log)?;
            bias.sum(cuda, for_bias)?;
            fixed.sum(cuda, for_bias)
        }
    }
}
