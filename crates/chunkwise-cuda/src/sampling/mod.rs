//! Min-p renormalisation and sampling on the GPU.

mod split;

use chunkwise_core::sampling::{Cuts, MinPProblem, RowValues, SampleProblem};
use chunkwise_core::{Backend, DType, Plan, Report, Result};

use self::split::{Passes, Split, SplitParam, header_bytes};
use crate::params::TensorParam;
use crate::{Cuda, Kernel};

/// The most candidates in `kernels/sampling/shortlist.cuh`.
const SHORTLIST_LEN: u64 = 256;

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

/// `CutParams` in `kernels/sampling/cuts.cuh`.
#[repr(C)]
struct CutParams {
    top_k: RowValuesParam<u64>,
    top_p: RowValuesParam<f32>,
}

impl From<&Cuts> for CutParams {
    fn from(cuts: &Cuts) -> Self {
        Self { top_k: (&cuts.top_k).into(), top_p: (&cuts.top_p).into() }
    }
}

#[repr(C)]
struct MinPParams {
    split: SplitParam,
    min_p: RowValuesParam<f32>,
    out: TensorParam<2>,
    out_like_input: bool,
    cuts: CutParams,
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
    cuts: CutParams,
}

fn configured(kernel: Kernel, dtype: DType, cuts: bool) -> Kernel {
    kernel.alias("Element", dtype).flag("kCuts", cuts).int("kHeaderBytes", header_bytes(cuts))
}

fn min_p_kernel(dtype: DType, cuts: bool) -> Kernel {
    configured(Kernel::new::<MinPParams>("min_p_rows", "sampling/min_p.cu"), dtype, cuts)
}

fn sample_kernel(dtype: DType, cuts: bool) -> Kernel {
    configured(Kernel::new::<SampleParams>("sample_rows", "sampling/sample.cu"), dtype, cuts)
}

/// Without top-k and top-p, and with them.
pub(crate) fn min_p_kernels(dtype: DType) -> [Kernel; 2] {
    [false, true].map(|cuts| min_p_kernel(dtype, cuts))
}

/// Without top-k and top-p, and with them.
pub(crate) fn sample_kernels(dtype: DType) -> [Kernel; 2] {
    [false, true].map(|cuts| sample_kernel(dtype, cuts))
}

pub(crate) fn catalogue() -> impl Iterator<Item = Kernel> {
    let both = |dtype| [min_p_kernels(dtype), sample_kernels(dtype)].into_iter().flatten();
    [DType::F32, DType::BF16, DType::F16].into_iter().flat_map(both)
}

struct RowsPlan<'g> {
    cuda: Cuda<'g>,
    tuned: bool,
    split: Split,
    kernel: Kernel,
}

impl Backend<MinPProblem> for Cuda<'_> {
    fn plan<'s>(self, problem: &MinPProblem) -> Result<Box<dyn Plan<MinPProblem> + 's>>
    where
        Self: 's,
    {
        let (probs, cuts) = (problem.inputs.probs, !problem.inputs.cuts.are_off());
        let split = Split::new("probs", probs, cuts.then_some(Passes::Many), self.gpu.facts())?;
        Ok(Box::new(RowsPlan {
            cuda: self,
            tuned: probs.is_dense_along(1) && problem.out.is_dense_along(1),
            split,
            kernel: min_p_kernel(probs.dtype(), cuts),
        }))
    }
}

impl Plan<MinPProblem> for RowsPlan<'_> {
    fn report(&self) -> Report {
        Report::new(self.kernel.name, self.tuned)
    }

    fn scratch_bytes(&self) -> usize {
        self.split.scratch_bytes()
    }

    unsafe fn run(&self, problem: &MinPProblem, scratch: *mut u8) -> Result<()> {
        let MinPProblem { inputs, out, .. } = problem;
        if out.is_empty() {
            return Ok(());
        }
        let params = |split| MinPParams {
            split,
            min_p: (&inputs.min_p).into(),
            out: TensorParam::new(out),
            out_like_input: out.dtype() == inputs.probs.dtype() && out.is_dense_along(1),
            cuts: (&inputs.cuts).into(),
        };
        // SAFETY: validation proved the shapes, and that `out` overlaps nothing.
        unsafe {
            self.split.launch(self.cuda, &self.kernel, &inputs.probs, inputs.pdl, scratch, params)
        }
    }
}

impl Backend<SampleProblem> for Cuda<'_> {
    fn plan<'s>(self, problem: &SampleProblem) -> Result<Box<dyn Plan<SampleProblem> + 's>>
    where
        Self: 's,
    {
        let (logits, cuts) = (problem.inputs.logits, !problem.inputs.cuts.are_off());
        // A small top-k ends in a shortlist. So, most likely, do those in a tensor.
        let top_k = &problem.inputs.cuts.top_k;
        let is_small = top_k.tensor.is_some() || (1..=SHORTLIST_LEN).contains(&top_k.number);
        let passes = if is_small { Passes::One } else { Passes::Many };
        let split = Split::new("logits", logits, cuts.then_some(passes), self.gpu.facts())?;
        Ok(Box::new(RowsPlan {
            cuda: self,
            tuned: logits.is_dense_along(1),
            split,
            kernel: sample_kernel(logits.dtype(), cuts),
        }))
    }
}

impl Plan<SampleProblem> for RowsPlan<'_> {
    fn report(&self) -> Report {
        Report::new(self.kernel.name, self.tuned)
    }

    fn scratch_bytes(&self) -> usize {
        self.split.scratch_bytes()
    }

    unsafe fn run(&self, problem: &SampleProblem, scratch: *mut u8) -> Result<()> {
        let SampleProblem { inputs, out, .. } = problem;
        let params = |split| SampleParams {
            split,
            temperature: (&inputs.temperature).into(),
            min_p: (&inputs.min_p).into(),
            seed: (&inputs.seed).into(),
            offset: (&inputs.offset).into(),
            out: TensorParam::new(out),
            shared_seed: inputs.seed.shared,
            cuts: (&inputs.cuts).into(),
        };
        // SAFETY: validation proved the shapes, and that `out` overlaps nothing.
        unsafe {
            self.split.launch(self.cuda, &self.kernel, &inputs.logits, inputs.pdl, scratch, params)
        }
    }
}
