//! The kernel for a few tokens a sequence. Its time is that of reading and writing the state.

use chunkwise_core::attention::{AttentionInputs, AttentionProblem};
use chunkwise_core::{DType, Plan, Report, Result, Strided};

use super::gates::Gates32;
use super::lengths::{Lengths, MAX_TOKENS, ROW_WALK_BYTES};
use super::padding::padded_key_dim;
use crate::heuristics::decode::prefetches;
use crate::index_check::IndexCheck;
use crate::tensor32::{Divisor, SlotTables, Tensor32, narrow};
use crate::{Cuda, Kernel, Launch};

const NAME: &str = "attention_decode";
/// The value columns of one block's state.
pub(crate) const COLUMNS: usize = 32;
const MAX_BLOCKS: usize = 1 << 29;

/// A tensor of states that is aligned runs of four elements.
#[derive(Clone, Copy, Debug)]
pub(crate) struct StateForm {
    pub dtype: DType,
    /// Whether the runs go along K. Else they go along V.
    pub keys_dense: bool,
}

impl StateForm {
    fn of(states: &Strided) -> Option<Self> {
        let dtype = states.dtype();
        let axis = (2..4).find(|&axis| states.has_aligned_runs(axis, 4 * dtype.size()))?;
        Some(Self { dtype, keys_dense: axis == 2 })
    }
}

/// How a block holds its slice of a state: the options of `decode/slice.cuh`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Slicing {
    /// K, padded.
    pub key_dim: usize,
    pub source: StateForm,
    pub target: StateForm,
    /// Whether the call has Mamba-2's options.
    pub mamba: bool,
    pub updates: usize,
}

impl Slicing {
    pub fn of(inputs: &AttentionInputs) -> Option<Self> {
        let (source, target) = (inputs.states.source.as_ref(), inputs.states.target.as_ref());
        let plain = StateForm { dtype: DType::F32, keys_dense: false };
        (inputs.key_dim | inputs.value_dim).is_multiple_of(4).then_some(Self {
            key_dim: padded_key_dim(inputs),
            source: source.or(target).map_or(Some(plain), StateForm::of)?,
            target: target.or(source).map_or(Some(plain), StateForm::of)?,
            mamba: inputs.has_mamba_options(),
            updates: inputs.updates,
        })
    }

    /// That of a pool.
    pub fn in_place(key_dim: usize, dtype: DType, keys_dense: bool) -> Self {
        let form = StateForm { dtype, keys_dense };
        Self { key_dim, source: form, target: form, mamba: false, updates: 1 }
    }

    pub fn threads(self) -> usize {
        self.key_dim.max(128)
    }

    /// The size of `SliceStorage`.
    pub fn shared_bytes(self) -> usize {
        let token = (3 * self.key_dim + COLUMNS + self.key_dim / 16 + 2).next_multiple_of(4);
        2 * (token + self.threads()) * size_of::<f32>()
    }

    pub fn configure(self, kernel: Kernel) -> Kernel {
        kernel
            .int("kKeyDim", self.key_dim)
            .alias("Source", self.source.dtype)
            .alias("Target", self.target.dtype)
            .flag("kKeysDense", self.source.keys_dense)
            .flag("kTargetKeysDense", self.target.keys_dense)
            .flag("kMamba", self.mamba)
            .int("kUpdates", self.updates)
            .int("kThreads", self.threads())
            .int("kColumns", COLUMNS)
    }

    fn blocks_per_sm(self) -> usize {
        512 / self.threads()
    }

    fn kernel(self, lengths: Lengths) -> Kernel {
        self.configure(Kernel::new::<Params>(NAME, "attention/decode/forward.cu"))
            .flag("kSharesCall", lengths == Lengths::Short)
            .int("kBlocksPerSm", self.blocks_per_sm())
            .int("kSharedBytes", self.shared_bytes() + ROW_WALK_BYTES)
    }
}

/// `Recurrence`.
#[repr(C)]
pub(crate) struct Recurrence {
    source: Tensor32<4>,
    target: Tensor32<4>,
    tables: SlotTables,
    gates: Gates32,
    key_dim: u32,
    value_dim: u32,
    scale: f32,
    norm_eps: f32,
    normalize: bool,
}

impl Recurrence {
    pub fn new(inputs: &AttentionInputs) -> Option<Self> {
        Some(Self {
            source: Tensor32::new(&inputs.states.source)?,
            target: Tensor32::new(&inputs.states.target)?,
            tables: SlotTables::new(&inputs.states)?,
            gates: Gates32::new(inputs)?,
            key_dim: inputs.key_dim as u32,
            value_dim: inputs.value_dim as u32,
            scale: inputs.scale,
            norm_eps: inputs.norm_eps.unwrap_or_default(),
            normalize: inputs.norm_eps.is_some(),
        })
    }
}

#[repr(C)]
struct Params {
    recurrence: Recurrence,
    q: Tensor32<4>,
    out: Tensor32<4>,
    k: Tensor32<5>,
    v: Tensor32<5>,
    offsets: Tensor32<1>,
    slices: Divisor,
    value_heads: Divisor,
    group: Divisor,
    sequences: u32,
    tokens: u32,
    longest: u32,
    grid_rows: u32,
    prefetches: bool,
    check_blocks: u32,
    check: IndexCheck,
}

impl Params {
    /// The parameters and the blocks. `None` if a size or a stride does not fit 32 bits.
    fn new(
        cuda: &Cuda<'_>,
        problem: &AttentionProblem,
        slicing: Slicing,
        lengths: Lengths,
    ) -> Option<(Self, usize)> {
        let (inputs, facts) = (&problem.inputs, cuda.gpu.facts());
        let (sequences, slices) = (&inputs.sequences, inputs.value_dim.div_ceil(COLUMNS));
        let per_row = inputs.value_heads * slices;
        let grid_rows = lengths.grid_rows(inputs, per_row, slicing.blocks_per_sm(), facts);
        let blocks = grid_rows.checked_mul(per_row)?;
        if !(1..=MAX_BLOCKS).contains(&blocks) {
            return None;
        }
        let check = IndexCheck::new(cuda, sequences, &inputs.states)
            .only_if(!lengths.join_a_prefill(inputs));
        let check_blocks = lengths.check_blocks(inputs, &check, slicing.threads());
        let params = Self {
            recurrence: Recurrence::new(inputs)?,
            q: Tensor32::new(&inputs.q)?,
            k: Tensor32::new(&inputs.k)?,
            v: Tensor32::new(&inputs.v)?,
            out: Tensor32::new(&problem.out)?,
            offsets: Tensor32::new(&sequences.offsets)?,
            slices: Divisor::new(slices)?,
            value_heads: Divisor::new(inputs.value_heads)?,
            group: Divisor::new(inputs.value_heads / inputs.key_heads)?,
            sequences: narrow(sequences.count)?,
            tokens: narrow(sequences.tokens.checked_mul(inputs.updates)?)
                .and(narrow(sequences.tokens))?,
            longest: MAX_TOKENS as u32,
            grid_rows: grid_rows as u32,
            prefetches: prefetches(blocks, slicing.blocks_per_sm(), facts),
            check_blocks: check_blocks as u32,
            check,
        };
        Some((params, check_blocks + blocks))
    }
}

pub(super) fn catalogue() -> impl Iterator<Item = Kernel> {
    let (wide, narrow) = (DType::F32, DType::BF16);
    let usual = Slicing::in_place(128, wide, true);
    [(64, narrow, false), (128, wide, false), (128, wide, true), (256, narrow, true)]
        .into_iter()
        .map(|(key_dim, dtype, keys_dense)| Slicing::in_place(key_dim, dtype, keys_dense))
        .chain([Slicing { mamba: true, ..usual }, Slicing { updates: 3, ..usual }])
        .map(|slicing| slicing.kernel(Lengths::All))
        .chain([usual.kernel(Lengths::Short)])
}

pub(super) struct Decode<'g> {
    cuda: Cuda<'g>,
    kernel: Kernel,
    launch: Launch,
    slicing: Slicing,
    lengths: Lengths,
}

impl<'g> Decode<'g> {
    /// `None` unless this kernel can solve the problem.
    pub fn new(cuda: Cuda<'g>, problem: &AttentionProblem, lengths: Lengths) -> Option<Self> {
        let (slicing, facts) = (Slicing::of(&problem.inputs)?, cuda.gpu.facts());
        let (_, blocks) = Params::new(&cuda, problem, slicing, lengths)?;
        let shared_bytes = (slicing.shared_bytes() + ROW_WALK_BYTES) as u32;
        let launch = Launch::new(blocks, slicing.threads() as u32, shared_bytes).early(facts);
        Some(Self { cuda, kernel: slicing.kernel(lengths), launch, slicing, lengths })
    }
}

impl Plan<AttentionProblem> for Decode<'_> {
    fn report(&self) -> Report {
        Report::new(NAME, true)
    }

    fn scratch_bytes(&self) -> usize {
        0
    }

    unsafe fn run(&self, problem: &AttentionProblem, _: *mut u8) -> Result<()> {
        let (params, _) = Params::new(&self.cuda, problem, self.slicing, self.lengths)
            .expect("the plan has checked this layout");
        // SAFETY: validation proved the shapes and that nothing written overlaps, `Slicing::of` the
        // states' layout, and the kernel bounds the offsets and slots.
        unsafe { self.cuda.launch(&self.kernel, &self.launch, &params) }
    }
}
