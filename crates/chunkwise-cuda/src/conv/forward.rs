//! The forward pass: the choice of its kernels.

use chunkwise_core::conv::ConvProblem;
use chunkwise_core::{Backend, Plan, Report, Result};

use super::edges::Edges;
use super::params::InputsParam;
use super::strips::{Access, StripKernel, Strips};
use super::{Variant, along_time, has_vector_channels};
use crate::params::TensorParam;
use crate::{Cuda, Kernel};

#[repr(C)]
struct Params {
    inputs: InputsParam,
    out: TensorParam<3>,
    strips: Strips,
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
        if [&inputs.x].into_iter().chain(&inputs.residual).all(|x| has_vector_channels(x, dtype)) {
            if has_vector_channels(out, dtype) {
                return Self::Strips(Access::Vectors);
            }
            if out.dtype() == dtype && out.is_dense_along(1) && inputs.dilation == 1 {
                return Self::Strips(Access::Transposing);
            }
        }
        if along_time::fits(problem) { Self::AlongTime } else { Self::Strips(Access::Elements) }
    }
}

struct Forward<'g> {
    cuda: Cuda<'g>,
    problem: ConvProblem,
    main: Main,
    edges: Option<Edges>,
}

impl Backend<ConvProblem> for Cuda<'_> {
    fn plan<'s>(self, problem: ConvProblem) -> Result<Box<dyn Plan + 's>>
    where
        Self: 's,
    {
        let (main, edges) = (Main::choose(&problem), Edges::plan(&problem));
        Ok(Box::new(Forward { cuda: self, problem, main, edges }))
    }
}

impl Forward<'_> {
    /// # Safety
    /// As for [`Plan::run`], and the problem's tensors allow `access`.
    unsafe fn launch_strips(&self, access: Access) -> Result<()> {
        let inputs = &self.problem.inputs;
        let shape = StripKernel::forward(Variant::of(inputs), access);
        let lens = match access {
            Access::Vectors => [8, 32],
            Access::Transposing | Access::Elements => [32, 128],
        };
        let strips = shape.cut(inputs, lens, 32 * self.cuda.gpu.facts().multiprocessors as usize);
        let params = Params {
            inputs: InputsParam::new(inputs, shape.dtype()),
            out: TensorParam::new(&self.problem.out),
            strips,
        };
        let launch = shape.launch(strips.tiles * strips.per_tile);
        // SAFETY: the caller's contract.
        unsafe { self.cuda.launch(&kernel(&shape), &launch, &params) }
    }
}

impl Plan for Forward<'_> {
    fn report(&self) -> Report {
        match (&self.edges, self.main) {
            (Some(edges), _) if edges.alone => edges.report(),
            (_, Main::AlongTime) => Report::new("conv_along_time", true),
            (_, Main::Strips(Access::Vectors)) => Report::new("conv_channel_last", true),
            (_, Main::Strips(Access::Transposing)) => Report::new("conv_transposing", true),
            (_, Main::Strips(Access::Elements)) => Report::new("conv_general", false),
        }
    }

    fn scratch_bytes(&self) -> usize {
        0
    }

    unsafe fn run(&self, _: *mut u8) -> Result<()> {
        // SAFETY: the caller's contract, and each kernel was chosen for the problem's layouts.
        unsafe {
            if !self.edges.as_ref().is_some_and(|edges| edges.alone) {
                match self.main {
                    Main::AlongTime => along_time::launch(&self.cuda, &self.problem)?,
                    Main::Strips(access) => self.launch_strips(access)?,
                }
            }
            self.edges.iter().try_for_each(|edges| edges.launch(&self.cuda, &self.problem))
        }
    }
}
