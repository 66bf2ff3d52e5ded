//! The gated RMS norm on the GPU. Plans are generic over N, the number of tensors with rows.

mod params;

use chunkwise_core::norm::{NormBackwardProblem, NormInputs, NormProblem, RowAxes};
use chunkwise_core::{Backend, DType, Error, Plan, Report, Result, Strided};

use self::params::Params;
use crate::heuristics::norm::{MAX_WARP_WIDTH, ROWS_PER_PARTIAL, enough_blocks};
use crate::partials::Partials;
use crate::{Cuda, Kernel, Launch};

/// x, the gate and the output.
const FORWARD: usize = 3;
/// x, the gate, d_out, d_x and d_gate.
const BACKWARD: usize = 5;

const THREADS: usize = 256;

/// Each group has its own blocks, so this bounds the groups too.
const MAX_BLOCKS: usize = 1 << 30;

/// The 16-byte vectors of one tensor that a thread can hold.
const MAX_VECS: usize = 4;

/// What a kernel's variant computes.
#[derive(Clone, Copy)]
struct Form {
    silu: bool,
    gate_first: bool,
    /// Whether the weight has a row for each of several groups.
    grouped: bool,
}

/// A kernel and the shape of its blocks.
struct Shape {
    kernel: Kernel,
    threads: usize,
    /// The rows that a block takes at once.
    rows: usize,
    shared_bytes: usize,
}

impl Shape {
    /// For rows of that many whole vectors, if a block can hold one.
    fn tuned<const N: usize>(dtype: DType, vecs: usize, form: Form) -> Option<Self> {
        let lanes = vecs.next_power_of_two().min(THREADS);
        let each = Some(vecs.div_ceil(lanes)).filter(|each| (1..=MAX_VECS).contains(each))?;
        let (name, path, blocks_per_sm) = match N {
            FORWARD => ("norm_forward", "norm/forward.cu", 4usize.div_ceil(each)),
            _ => ("norm_backward", "norm/backward.cu", 2usize.div_ceil(each)),
        };
        let rows = 2usize.div_ceil(each);
        let d_weight = if N == FORWARD { 0 } else { THREADS * 16 / dtype.size() };
        let shared_bytes = (d_weight + 2 * rows * THREADS / 32) * size_of::<f32>();
        let kernel = Kernel::new::<Params<N>>(name, path)
            .alias("T", dtype)
            .int("kVecs", each)
            .int("kRows", rows)
            .int("kBlocksPerSm", blocks_per_sm);
        Some(
            Self { kernel, threads: THREADS, rows: rows * THREADS / lanes, shared_bytes }
                .finish(lanes, form),
        )
    }

    fn general<const N: usize>(width: usize, form: Form) -> Self {
        let threads = if width <= MAX_WARP_WIDTH { 32 } else { THREADS };
        let kernel = Kernel::new::<Params<N>>("norm_general", "norm/general.cu")
            .untuned()
            .int("kTensors", N);
        let shared_bytes = 2 * threads / 32 * size_of::<f32>();
        Self { kernel, threads, rows: 1, shared_bytes }.finish(threads, form)
    }

    fn finish(mut self, lanes: usize, form: Form) -> Self {
        self.kernel = (self.kernel.flag("kSilu", form.silu))
            .flag("kGateFirst", form.gate_first)
            .flag("kGrouped", form.grouped)
            .int("kLanes", lanes)
            .int("kThreads", self.threads)
            .int("kSharedBytes", self.shared_bytes);
        self
    }
}

/// What the two passes have in common.
trait Pass<const N: usize> {
    fn inputs(&self) -> &NormInputs;

    /// The tensors with rows.
    fn tensors(&self) -> [Option<&Strided>; N];

    fn d_weight(&self) -> Option<Strided>;
}

impl Pass<FORWARD> for NormProblem {
    fn inputs(&self) -> &NormInputs {
        &self.inputs
    }

    fn tensors(&self) -> [Option<&Strided>; FORWARD] {
        [&self.inputs.x, &self.inputs.gate, &self.out].map(Some)
    }

    fn d_weight(&self) -> Option<Strided> {
        None
    }
}

impl Pass<BACKWARD> for NormBackwardProblem {
    fn inputs(&self) -> &NormInputs {
        &self.inputs.forward
    }

    fn tensors(&self) -> [Option<&Strided>; BACKWARD] {
        let (inputs, gradients) = (self.inputs(), &self.gradients);
        let [x, gate, d_out] = [&inputs.x, &inputs.gate, &self.inputs.d_out].map(Some);
        [x, gate, d_out, gradients.x.as_ref(), gradients.gate.as_ref()]
    }

    fn d_weight(&self) -> Option<Strided> {
        self.gradients.weight
    }
}

struct Norm<'g, const N: usize> {
    cuda: Cuda<'g>,
    shape: Shape,
    /// For each group.
    blocks: usize,
    scratch_bytes: usize,
}

impl<'g, const N: usize> Norm<'g, N> {
    fn new(cuda: Cuda<'g>, problem: &impl Pass<N>) -> Result<Self> {
        let inputs = problem.inputs();
        let (dtype, groups) = (inputs.x.dtype(), inputs.groups.max(1));
        if groups > MAX_BLOCKS {
            let expected = format!("[G, D] with G up to {MAX_BLOCKS} on a GPU");
            return Err(Error::shape("weight", expected, &[groups, inputs.width]));
        }
        let form = Form { silu: inputs.silu, gate_first: inputs.gate_first, grouped: groups > 1 };
        let (row_bytes, columns) = (inputs.width * dtype.size(), inputs.x.shape().len() - 1);
        let is_vectorized = |x: &Strided| x.dtype() == dtype && x.has_aligned_runs(columns, 16);
        let shape = (row_bytes.is_multiple_of(16)
            && problem.tensors().into_iter().flatten().all(is_vectorized))
        .then(|| Shape::tuned::<N>(dtype, row_bytes / 16, form))
        .flatten()
        .unwrap_or_else(|| Shape::general::<N>(inputs.width, form));
        let rows = if inputs.width == 0 { 0 } else { inputs.rows / groups };
        let mut blocks = rows.div_ceil(shape.rows).min(MAX_BLOCKS / groups);
        if problem.d_weight().is_some() {
            let enough = enough_blocks(shape.threads, cuda.gpu.facts()).div_ceil(groups);
            blocks = blocks.min(enough).min(rows.div_ceil(ROWS_PER_PARTIAL));
        }
        let scratch_bytes = Partials::of(blocks, problem.d_weight())?.scratch_bytes();
        Ok(Self { cuda, shape, blocks, scratch_bytes })
    }
}

impl<const N: usize, P: Pass<N>> Plan<P> for Norm<'_, N> {
    fn report(&self) -> Report {
        Report::new(self.shape.kernel.name, self.shape.kernel.tuned)
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch_bytes
    }

    unsafe fn run(&self, problem: &P, scratch: *mut u8) -> Result<()> {
        let Shape { kernel, threads, shared_bytes, .. } = &self.shape;
        let (inputs, partials) = (problem.inputs(), Partials::of(self.blocks, problem.d_weight())?);
        let axes = RowAxes::new(inputs, problem.tensors())?;
        let params = Params::new(inputs, &axes, partials.at(scratch, 0));
        let launch =
            Launch::new(self.blocks * inputs.groups, *threads as u32, *shared_bytes as u32);
        // SAFETY: the caller's contract. `new` chose the kernel for these layouts, and every block
        // has rows, so it fills its partial sum.
        unsafe {
            self.cuda.launch(kernel, &launch, &params)?;
            partials.sum(&self.cuda, scratch)
        }
    }
}

impl Backend<NormProblem> for Cuda<'_> {
    fn plan<'s>(self, problem: &NormProblem) -> Result<Box<dyn Plan<NormProblem> + 's>>
    where
        Self: 's,
    {
        Ok(Box::new(Norm::<FORWARD>::new(self, problem)?))
    }
}

impl Backend<NormBackwardProblem> for Cuda<'_> {
    fn plan<'s>(
        self,
        problem: &NormBackwardProblem,
    ) -> Result<Box<dyn Plan<NormBackwardProblem> + 's>>
    where
        Self: 's,
    {
        Ok(Box::new(Norm::<BACKWARD>::new(self, problem)?))
    }
}

pub(crate) fn catalogue() -> Vec<Kernel> {
    let plain = Form { silu: true, gate_first: false, grouped: false };
    let (sigmoid, mamba) =
        (Form { silu: false, ..plain }, Form { gate_first: true, grouped: true, ..plain });
    let mut shapes =
        vec![Shape::general::<FORWARD>(1, mamba), Shape::general::<BACKWARD>(4099, sigmoid)];
    for (dtype, vecs, form) in [
        (DType::BF16, 16, plain),
        (DType::F32, 48, sigmoid),
        (DType::F16, THREADS * MAX_VECS, plain),
        (DType::BF16, 64, mamba),
        (DType::BF16, THREADS * MAX_VECS, mamba),
    ] {
        shapes.extend(Shape::tuned::<FORWARD>(dtype, vecs, form));
        shapes.extend(Shape::tuned::<BACKWARD>(dtype, vecs, form));
    }
    shapes.into_iter().map(|shape| shape.kernel).collect()
}
