//! The backward pass. The gradients of weight and bias are partial sums, added in a fixed order.

use chunkwise_core::conv::ConvBackwardProblem;
use chunkwise_core::{Backend, DType, Plan, Report, Result};

use super::params::InputsParam;
use super::strips::{Access, StripKernel, Strips};
use super::variant::{Variant, has_vector_channels};
use crate::heuristics::conv::{LONGEST_BACKWARD_STRIP, TOKENS_PER_PLANE, enough_strips};
use crate::index_check::IndexCheck;
use crate::params::TensorParam;
use crate::partials::Partials;
use crate::{Cuda, Kernel, Launch};

/// With more taps, the windows and sums of two channels outgrow a thread's registers.
pub(super) const MAX_TUNED_TAPS: usize = 8;

#[repr(C)]
struct Params {
    inputs: InputsParam,
    d_out: TensorParam<3>,
    d_x: TensorParam<3>,
    d_residual: TensorParam<3>,
    d_input_gate: TensorParam<3>,
    d_output_gate: TensorParam<3>,
    strips: Strips,
    partials: *mut f32,
    partial_count: usize,
    skip_heads: bool,
    check: IndexCheck,
}

#[repr(C)]
struct EdgeParams {
    inputs: InputsParam,
    state: TensorParam<3>,
    d_out: TensorParam<3>,
    d_final_state: TensorParam<3>,
    d_x: TensorParam<3>,
    d_state: TensorParam<3>,
    d_input_gate: TensorParam<3>,
    d_output_gate: TensorParam<3>,
    state_len: usize,
    partials: *mut f32,
    partial_count: usize,
}

pub(super) fn kernel(shape: &StripKernel) -> Kernel {
    shape.kernel::<Params>("conv_backward", "conv/backward.cu")
}

pub(super) fn edges_kernel(variant: Variant) -> Kernel {
    variant.kernel::<EdgeParams>("conv_edges_backward", "conv/edges_backward.cu").untuned()
}

struct Backward<'g> {
    cuda: Cuda<'g>,
    shape: StripKernel,
    strips: Strips,
    /// Those of the main kernel, and then those of the kernel for states.
    partials: Partials,
    main_partials: usize,
}

impl Backend<ConvBackwardProblem> for Cuda<'_> {
    fn plan<'s>(
        self,
        problem: &ConvBackwardProblem,
    ) -> Result<Box<dyn Plan<ConvBackwardProblem> + 's>>
    where
        Self: 's,
    {
        let (inputs, gradients) = (&problem.inputs.forward, &problem.gradients);
        let variant = Variant { residual: gradients.residual.is_some(), ..Variant::of(inputs) };
        let streams = [Some(inputs.x), Some(problem.inputs.d_out), gradients.x, gradients.residual];
        let gates =
            [inputs.input_gate, inputs.output_gate, gradients.input_gate, gradients.output_gate];
        let vectors =
            streams.iter().chain(&gates).flatten().all(|x| has_vector_channels(x, variant.dtype));
        let access = if vectors && inputs.width <= MAX_TUNED_TAPS {
            Access::Vectors
        } else {
            Access::Elements
        };
        let shape = StripKernel::backward(variant, access);

        let (sequences, planes) = (&inputs.sequences, inputs.width + 1);
        let shortest = TOKENS_PER_PLANE * planes;
        let enough = enough_strips(self.gpu.facts());
        let strips = shape.cut(inputs, [shortest, LONGEST_BACKWARD_STRIP], enough);
        let affordable = (sequences.batch * sequences.tokens).div_ceil(shortest);
        // Warps that take several strips take equally many.
        let main_partials = match affordable {
            0 => 0,
            _ => strips.per_tile.div_ceil(strips.per_tile.div_ceil(affordable)),
        };
        let has_states = inputs.states.source.is_some() || problem.inputs.d_final_state.is_some();
        let edge_partials = if has_states { sequences.count.min(affordable / 8 + 1) } else { 0 };
        let partials = Partials {
            count: main_partials + edge_partials,
            planes,
            columns: inputs.channels,
            leading: gradients.weight,
            last: gradients.bias,
        };
        Ok(Box::new(Backward { cuda: self, shape, strips, partials, main_partials }))
    }
}

impl Backward<'_> {
    /// # Safety
    /// As for [`Plan::run`].
    unsafe fn launch_main(&self, problem: &ConvBackwardProblem, scratch: *mut u8) -> Result<()> {
        let ConvBackwardProblem { inputs, gradients, .. } = problem;
        let params = Params {
            inputs: InputsParam::new(&inputs.forward, self.shape.dtype()),
            d_out: TensorParam::new(&inputs.d_out),
            d_x: TensorParam::new(&gradients.x),
            d_residual: TensorParam::new(&gradients.residual),
            d_input_gate: TensorParam::new(&gradients.input_gate),
            d_output_gate: TensorParam::new(&gradients.output_gate),
            strips: self.strips,
            partials: self.partials.at(scratch, 0),
            partial_count: self.main_partials,
            skip_heads: inputs.forward.states.source.is_some(),
            check: IndexCheck::new(&self.cuda, &inputs.forward.sequences, &inputs.forward.states),
        };
        let launch = self.shape.launch(self.strips.tiles * self.main_partials);
        // SAFETY: the caller's contract, and `plan` chose the kernel for these layouts.
        unsafe { self.cuda.launch(&kernel(&self.shape), &launch, &params) }
    }

    /// # Safety
    /// As for [`Plan::run`].
    unsafe fn launch_edges(&self, problem: &ConvBackwardProblem, scratch: *mut u8) -> Result<()> {
        const THREADS: usize = 128;
        let ConvBackwardProblem { inputs, gradients, .. } = problem;
        let forward = &inputs.forward;
        let params = EdgeParams {
            inputs: InputsParam::new(forward, DType::F32),
            state: TensorParam::new(&forward.states.source),
            d_out: TensorParam::new(&inputs.d_out),
            d_final_state: TensorParam::new(&inputs.d_final_state),
            d_x: TensorParam::new(&gradients.x),
            d_state: TensorParam::new(&gradients.state),
            d_input_gate: TensorParam::new(&gradients.input_gate),
            d_output_gate: TensorParam::new(&gradients.output_gate),
            state_len: forward.state_len,
            partials: self.partials.at(scratch, self.main_partials),
            partial_count: self.partials.count - self.main_partials,
        };
        let blocks = (forward.channels * params.partial_count).div_ceil(THREADS);
        let launch = Launch::new(blocks, THREADS as u32, 0);
        // SAFETY: the caller's contract; the kernel takes any layout.
        unsafe { self.cuda.launch(&edges_kernel(Variant::of(forward)), &launch, &params) }
    }
}

impl Plan<ConvBackwardProblem> for Backward<'_> {
    fn report(&self) -> Report {
        match self.shape.access {
            Access::Elements => Report::new("conv_general_backward", false),
            _ => Report::new("conv_channel_last_backward", true),
        }
    }

    fn scratch_bytes(&self) -> usize {
        self.partials.scratch_bytes()
    }

    unsafe fn run(&self, problem: &ConvBackwardProblem, scratch: *mut u8) -> Result<()> {
        // SAFETY: the caller's contract, and the first two kernels fill every partial sum.
        unsafe {
            self.launch_main(problem, scratch)?;
            self.launch_edges(problem, scratch)?;
            self.partials.sum(&self.cuda, scratch)
        }
    }
}
