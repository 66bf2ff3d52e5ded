//! Min-p and sampling on the GPU.

mod split;

use chunkwise_core::sampling::{MinPProblem, RowValues, SampleProblem};
use chunkwise_core::{Backend, DType, Plan, Report, Result};

use self::split::{HEADER_BYTES, Split, SplitParam};
use crate::params::TensorParam;
use crate::{Cuda, Kernel};

/// `RowValues<T>` in `kernels/sampling/rows.cuh`.
#[repr(C)]
struct RowValuesParam<T> {
    tensor: TensorParam<1>,
    number: T,
}

impl<T: Copy> From<&RowValues<T>> for RowValuesParam<T> {
    fn from(values: &RowValues<T>) -> Self {
        Self { tensor: TensorParam::new(&values.tensor), number: values.number }
    }
}

#[repr(C)]
struct MinPParams {
    split: SplitParam,
    min_p: RowValuesParam<f32>,
    out: TensorParam<2>,
    out_like_input: bool,
}

#[repr(C)]
struct SampleParams {
    split: SplitParam,
    temperature: RowValuesParam<f32>,
    min_p: RowValuesParam<f32>,
    seed: RowValuesParam<u64>,
    offset: RowValuesParam<u64>,
    out: TensorParam<1>,
    shared_seed: bool,
}

pub(crate) fn min_p_kernel(dtype: DType) -> Kernel {
    let kernel = Kernel::new::<MinPParams>("min_p_rows", "sampling/min_p.cu");
    kernel.alias("Element", dtype).int("kHeaderBytes", HEADER_BYTES)
}

pub(crate) fn sample_kernel(dtype: DType) -> Kernel {
    let kernel = Kernel::new::<SampleParams>("sample_rows", "sampling/sample.cu");
    kernel.alias("Element", dtype).int("kHeaderBytes", HEADER_BYTES)
}

pub(crate) fn catalogue() -> impl Iterator<Item = Kernel> {
    let both = |dtype| [min_p_kernel(dtype), sample_kernel(dtype)];
    [DType::F32, DType::BF16, DType::F16].into_iter().flat_map(both)
}

struct RowsPlan<'g, P> {
    cuda: Cuda<'g>,
    problem: P,
    split: Split,
    kernel: Kernel,
}

impl Backend<MinPProblem> for Cuda<'_> {
    fn plan<'s>(self, problem: MinPProblem) -> Result<Box<dyn Plan + 's>>
    where
        Self: 's,
    {
        let probs = problem.inputs.probs;
        let split = Split::new("probs", probs, self.gpu.facts())?;
        Ok(Box::new(RowsPlan { cuda: self, problem, split, kernel: min_p_kernel(probs.dtype()) }))
    }
}

impl Plan for RowsPlan<'_, MinPProblem> {
    fn report(&self) -> Report {
        let dense = self.problem.inputs.probs.is_dense_along(1);
        Report::new(self.kernel.name, dense && self.problem.out.is_dense_along(1))
    }

    fn scratch_bytes(&self) -> usize {
        self.split.scratch_bytes()
    }

    unsafe fn run(&self, scratch: *mut u8) -> Result<()> {
        let MinPProblem { inputs, out, .. } = &self.problem;
        if out.is_empty() {
            return Ok(());
        }
        let params = |split| MinPParams {
            split,
            min_p: (&inputs.min_p).into(),
            out: TensorParam::new(out),
            out_like_input: out.dtype() == inputs.probs.dtype() && out.is_dense_along(1),
        };
        // SAFETY: validation proved the shapes, and that `out` overlaps nothing.
        unsafe { self.split.launch(self.cuda, &self.kernel, inputs.pdl, scratch, params) }
    }
}

impl Backend<SampleProblem> for Cuda<'_> {
    fn plan<'s>(self, problem: SampleProblem) -> Result<Box<dyn Plan + 's>>
    where
        Self: 's,
    {
        let logits = problem.inputs.logits;
        let split = Split::new("logits", logits, self.gpu.facts())?;
        Ok(Box::new(RowsPlan { cuda: self, problem, split, kernel: sample_kernel(logits.dtype()) }))
    }
}

impl Plan for RowsPlan<'_, SampleProblem> {
    fn report(&self) -> Report {
        Report::new(self.kernel.name, self.problem.inputs.logits.is_dense_along(1))
    }

    fn scratch_bytes(&self) -> usize {
        self.split.scratch_bytes()
    }

    unsafe fn run(&self, scratch: *mut u8) -> Result<()> {
        let SampleProblem { inputs, out, .. } = &self.problem;
        let params = |split| SampleParams {
            split,
            temperature: (&inputs.temperature).into(),
            min_p: (&inputs.min_p).into(),
            seed: (&inputs.seed).into(),
            offset: (&inputs.offset).into(),
            out: TensorParam::new(out),
            shared_seed: inputs.seed.shared,
        };
        // SAFETY: validation proved the shapes, and that `out` overlaps nothing.
        unsafe { self.split.launch(self.cuda, &self.kernel, inputs.pdl, scratch, params) }
    }
}
