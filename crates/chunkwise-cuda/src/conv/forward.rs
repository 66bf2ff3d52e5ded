//! The forward pass: the choice of its kernels.

use chunkwise_core::conv::ConvProblem;
use chunkwise_core::{Backend, Plan, Report, Result};

use super::along_time;
use super::edges::Edges;
use super::params::InputsParam;
use super::strips::{Access, SECTOR_BYTES, StripKernel, Strips};
use super::variant::{Variant, has_vector_channels};
use crate::heuristics::conv as heuristics;
use crate::index_check::IndexCheck;
use crate::params::TensorParam;
use crate::{Cuda, Kernel};

#[repr(C)]
struct Params {
    inputs: InputsParam,
    out: TensorParam<3>,
    strips: Strips,
    check: IndexCheck,
}

pub(super) fn kernel(shape: &StripKernel) -> Kernel {
    shape.kernel::<Params>("conv_forward", "conv/forward.cu")
}

/// The kernel that writes the outputs as if no sequence had a state.
#[derive(Clone, Copy)]
enum Main {
    AlongTime,
    Strips(Access),
}

impl Main {
    fn choose(problem: &ConvProblem) -> Self {
        let (inputs, out) = (&problem.inputs, &problem.out);
        let dtype = inputs.x.dtype();
        if inputs.per_token().all(|x| has_vector_channels(x, dtype)) {
            if has_vector_channels(out, dtype) {
                return Self::Strips(Access::Vectors);
            }
            if out.dtype() == dtype
                && out.is_dense_along(1)
                && inputs.dilation == 1
                && !inputs.is_gated()
            {
                let whole = out.has_aligned_runs(1, SECTOR_BYTES)
                    && (inputs.sequences.tokens * dtype.size()).is_multiple_of(SECTOR_BYTES);
                return Self::Strips(if whole { Access::Transposing } else { Access::Ragged });
            }
        }
        if along_time::fits(problem) { Self::AlongTime } else { Self::Strips(Access::Elements) }
    }
}

struct Forward<'g> {
    cuda: Cuda<'g>,
    main: Main,
    edges: Option<Edges>,
}

impl Backend<ConvProblem> for Cuda<'_> {
    fn plan<'s>(self, problem: &ConvProblem) -> Result<Box<dyn Plan<ConvProblem> + 's>>
    where
        Self: 's,
    {
        let (main, edges) = (Main::choose(problem), Edges::plan(problem));
        Ok(Box::new(Forward { cuda: self, main, edges }))
    }
}

impl Forward<'_> {
    /// The main kernel checks the offsets unless the kernel of the states does.
    fn main_check(&self, problem: &ConvProblem) -> IndexCheck {
        let inputs = &problem.inputs;
        IndexCheck::new(&self.cuda, &inputs.sequences, &inputs.states).only_if(self.edges.is_none())
    }

    /// # Safety
    /// As for [`Plan::run`], and the problem's tensors allow `access`.
    unsafe fn launch_strips(&self, problem: &ConvProblem, access: Access) -> Result<()> {
        let inputs = &problem.inputs;
        let shape = StripKernel::forward(Variant::of(inputs), access);
        let lens = match access {
            Access::Vectors => heuristics::vector_strip_lens(inputs.width),
            Access::Transposing => heuristics::TRANSPOSING_STRIP_LENS,
            Access::Ragged | Access::Elements => heuristics::GENERAL_STRIP_LENS,
        };
        let strips = shape.cut(inputs, lens, heuristics::enough_strips(self.cuda.gpu.facts()));
        let params = Params {
            inputs: InputsParam::new(inputs, shape.dtype()),
            out: TensorParam::new(&problem.out),
            strips,
            check: self.main_check(problem),
        };
        let launch = shape.launch(strips.tiles * strips.per_tile);
        // SAFETY: the caller's contract.
        unsafe { self.cuda.launch(&kernel(&shape), &launch, &params) }
    }
}

impl Plan<ConvProblem> for Forward<'_> {
    fn report(&self) -> Report {
        match (&self.edges, self.main) {
            (Some(edges), _) if edges.alone => edges.report(),
            (_, Main::AlongTime) => Report::new("conv_along_time", true),
            (_, Main::Strips(Access::Vectors)) => Report::new("conv_channel_last", true),
            (_, Main::Strips(Access::Transposing | Access::Ragged)) => {
                Report::new("conv_transposing", true)
            }
            (_, Main::Strips(Access::Elements)) => Report::new("conv_general", false),
        }
    }

    fn scratch_bytes(&self) -> usize {
        0
    }

    unsafe fn run(&self, problem: &ConvProblem, _: *mut u8) -> Result<()> {
        // SAFETY: the caller's contract, and each kernel was chosen for the problem's layouts.
        unsafe {
            if !self.edges.as_ref().is_some_and(|edges| edges.alone) {
                match self.main {
                    Main::AlongTime => {
                        along_time::launch(&self.cuda, problem, self.main_check(problem))?
                    }
                    Main::Strips(access) => self.launch_strips(problem, access)?,
                }
            }
            self.edges.iter().try_for_each(|edges| edges.launch(&self.cuda, problem))
        }
    }
}
