//! The chunked kernel in f32's accuracy, which reads tensors of any type and layout in place.

use chunkwise_core::attention::{AttentionInputs, AttentionProblem};
use chunkwise_core::{DType, Plan, Report, Result, Strided};

use super::lengths::Lengths;
use super::padding::{PADDED_KEY_DIMS, padded_key_dim};
use super::params::ProblemParam;
use crate::heuristics::tf32::{NARROW_COLUMNS, columns, wide_columns};
use crate::{Arch, Cuda, Facts, Kernel, Launch};

const NAME: &str = "attention_tf32";
pub(super) const THREADS: usize = 512;
const STEP_LEN: usize = 16;
/// The kernel counts a row's tokens and a pool's slots in i32, and has one block for each task.
const MAX_COUNT: usize = i32::MAX as usize - STEP_LEN;
const MAX_BLOCKS: usize = 1 << 30;

/// `kAligned` of `kernels/common/quad.cuh`, for `[B, T, heads, columns]` tensors.
pub(super) fn has_whole_quads<'t>(tensors: impl IntoIterator<Item = &'t Strided>) -> bool {
    let fits =
        |x: &Strided| x.has_aligned_runs(3, 4 * x.dtype().size()) && x.shape()[3].is_multiple_of(4);
    tensors.into_iter().all(fits)
}

/// The options of `kernels/attention/tf32/layout.cuh`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Variant {
    /// K, padded.
    key_dim: usize,
    /// The value columns of a block.
    pub columns: usize,
    /// Whether operands are taken in two TF32 parts. One has as many bits as f16.
    pub split: bool,
    pub aligned: bool,
    per_channel: bool,
    /// Whether it applies Mamba-2's options.
    mamba: bool,
    updates: usize,
    /// The most shared memory that a block may use.
    room: usize,
}

impl Variant {
    /// For scans of every head in that many `directions`.
    pub fn new(inputs: &AttentionInputs, directions: usize, facts: Facts) -> Self {
        let key_dim = padded_key_dim(inputs);
        let scans = inputs.sequences.count.saturating_mul(inputs.value_heads * directions);
        let scans = (!inputs.batch_invariant).then_some(scans);
        let decay = inputs.decay.as_ref().filter(|x| x.per_channel).map(|decay| &decay.values);
        Self {
            key_dim,
            columns: columns(key_dim, inputs.value_dim, scans, facts),
            split: inputs.v.dtype() == DType::F32,
            aligned: has_whole_quads([&inputs.q, &inputs.k, &inputs.v].into_iter().chain(decay)),
            per_channel: decay.is_some(),
            mamba: inputs.has_mamba_options(),
            updates: inputs.updates,
            room: facts.shared_bytes as usize,
        }
    }

    /// Each size of K, with every other option among them.
    pub fn samples(arch: Arch) -> [Self; 3] {
        let [small, usual, large] = PADDED_KEY_DIMS;
        [
            (small, wide_columns(small), false, true),
            (usual, wide_columns(usual), true, false),
            (large, NARROW_COLUMNS, true, true),
        ]
        .map(|(key_dim, columns, split, per_channel)| Self {
            per_channel,
            key_dim,
            columns,
            split,
            aligned: true,
            mamba: false,
            updates: 1,
            room: arch.shared_bytes(),
        })
    }

    /// The size of `Shared` with that many stages.
    fn bytes(&self, stages: usize) -> usize {
        let (keys, values) = (STEP_LEN * (self.key_dim + 8), STEP_LEN * (self.columns + 8));
        let stage = 3 * keys + values + STEP_LEN * (2 * STEP_LEN + 8) + 2 * self.key_dim + 8;
        let partials = 128 * (STEP_LEN + 4) + 128 / self.columns * STEP_LEN * (self.columns + 4);
        let exchange = 8 * if self.per_channel { self.key_dim } else { STEP_LEN * STEP_LEN + 2 };
        (stages * stage + exchange + self.key_dim + partials + values + 28) * size_of::<f32>()
    }

    fn stages(&self) -> usize {
        if self.bytes(2) <= self.room { 2 } else { 1 }
    }

    pub fn shared_bytes(&self) -> usize {
        self.bytes(self.stages())
    }

    /// Adds the options of the products and of the loads.
    pub fn with_types(&self, kernel: Kernel) -> Kernel {
        let kernel = if self.aligned { kernel } else { kernel.untuned() };
        kernel.flag("kSplit", self.split).flag("kAligned", self.aligned)
    }

    /// Adds all options but the count of threads.
    pub fn configure(&self, kernel: Kernel) -> Kernel {
        (self.with_types(kernel))
            .flag("kPerChannel", self.per_channel)
            .flag("kMamba", self.mamba)
            .int("kUpdates", self.updates)
            .int("kKeyDim", self.key_dim)
            .int("kColumns", self.columns)
            .int("kStages", self.stages())
            .int("kSharedBytes", self.shared_bytes())
    }

    /// Checkpoint passes cost a few spilled registers.
    fn kernel(&self, checkpoints: bool) -> Kernel {
        let kernel = Kernel::new::<ProblemParam>(NAME, "attention/tf32/forward.cu");
        self.configure(if checkpoints { kernel.untuned() } else { kernel })
            .flag("kCheckpoints", checkpoints)
            .int("kThreads", THREADS)
    }
}

pub(super) fn catalogue(arch: Arch) -> impl Iterator<Item = Kernel> {
    Variant::samples(arch).into_iter().map(|variant| variant.kernel(false))
}

pub(super) struct Tf32<'g> {
    cuda: Cuda<'g>,
    lengths: Lengths,
    kernel: Kernel,
    launch: Launch,
}

impl<'g> Tf32<'g> {
    /// `None` for a call without sequences, or with a size that the kernel cannot count.
    pub fn new(cuda: Cuda<'g>, problem: &AttentionProblem, lengths: Lengths) -> Option<Self> {
        let inputs = &problem.inputs;
        let mut variant = Variant::new(inputs, 1, cuda.gpu.facts());
        variant.aligned &= has_whole_quads([&problem.out]);
        let checkpoints = inputs.states.slots.is_some_and(|slots| slots.after.is_some());
        let slices = inputs.value_heads * inputs.value_dim.div_ceil(variant.columns);
        let slots = inputs.states.slots.map_or(0, |slots| slots.count);
        let blocks = inputs.sequences.count.saturating_mul(slices);
        let launch = Launch::new(blocks, THREADS as u32, variant.shared_bytes() as u32);
        let positions = inputs.sequences.tokens.saturating_mul(inputs.updates);
        ((1..=MAX_BLOCKS).contains(&blocks) && positions.max(slots) <= MAX_COUNT).then(|| Self {
            cuda,
            lengths,
            kernel: variant.kernel(checkpoints),
            launch,
        })
    }
}

impl Plan<AttentionProblem> for Tf32<'_> {
    fn report(&self) -> Report {
        Report::new(NAME, self.kernel.tuned)
    }

    fn scratch_bytes(&self) -> usize {
        0
    }

    unsafe fn run(&self, problem: &AttentionProblem, _: *mut u8) -> Result<()> {
        let params = ProblemParam::new(&self.cuda, &problem.inputs, Some(&problem.out));
        let params = params.only(self.lengths).by_update(problem.inputs.updates);
        // SAFETY: validation proved the shapes and that nothing written overlaps, `Variant::new` the
        // alignment, and the kernel bounds the offsets and slots.
        unsafe { self.cuda.launch(&self.kernel, &self.launch, &params) }
    }
}
