//! The scan over a sequence's chunks, which serves the forward pass and both halves of the backward one.

use chunkwise_core::attention::{AttentionForm, AttentionInputs};
use chunkwise_core::{DType, Result, Strided};

use crate::attention::padding::padded_key_dim;
use crate::attention::params::ProblemParam;
use crate::attention::rows::{is_mappable, map_chunks};
use crate::heuristics::ssd::{FIRST_SHARE, enough_blocks, pairs_slices, shares_slices};
use crate::{Cuda, Facts, Kernel, Launch, TensorMap};

pub(super) const NAME: &str = "attention_ssd";
pub(super) const TILE_LEN: usize = 64;
pub(super) const TILE_BYTES: usize = 2 * TILE_LEN * TILE_LEN;
pub(super) const SHARED_BYTES: usize = 227 << 10;
/// The size of `Factors`, with a share of the barriers.
const FACTOR_BYTES: usize = 1344;
const MAX_STAGES: usize = 4;

/// `Slices`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Slices {
    pub per_head: u32,
    pub per_key_head: u32,
    pub count: u32,
    pub key_tiles: u32,
}

impl Slices {
    pub fn of(inputs: &AttentionInputs) -> Self {
        let per_head = inputs.value_dim.div_ceil(TILE_LEN);
        let count = per_head * inputs.value_heads;
        Self {
            per_head: per_head as u32,
            per_key_head: (count / inputs.key_heads) as u32,
            count: count as u32,
            key_tiles: (padded_key_dim(inputs) / TILE_LEN) as u32,
        }
    }
}

#[repr(C)]
struct Params {
    maps: [TensorMap; 4],
    problem: ProblemParam,
    slices: Slices,
    saved: *mut u8,
    units: u32,
    lanes: u32,
    first_share: u32,
    out_is_mapped: bool,
}

/// What a scan is for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    /// The forward pass.
    Outputs,
    /// It saves the state before each chunk.
    States,
    /// It runs from the last chunk to the first, saves the state's gradients, and writes dv.
    Reverse,
}

/// The kernel's compile-time options.
#[derive(Clone, Copy)]
pub(super) struct Scan {
    purpose: Purpose,
    dtype: DType,
    key_tiles: usize,
    /// Of a block.
    slices: usize,
}

impl Scan {
    pub fn new(purpose: Purpose, inputs: &AttentionInputs, facts: Facts) -> Self {
        let slices = Slices::of(inputs);
        let all = inputs.sequences.count.saturating_mul(slices.count as usize);
        // Two states of 256 channels would not fit the registers.
        let pairs = slices.key_tiles <= 2 && slices.per_key_head > 1 && pairs_slices(all, facts);
        let (dtype, key_tiles) = (inputs.v.dtype(), slices.key_tiles as usize);
        Self { purpose, dtype, key_tiles, slices: 1 + usize::from(pairs) }
    }

    fn kernel(self) -> Kernel {
        let Self { purpose, key_tiles, slices, .. } = self;
        let (outputs, saves) = (purpose != Purpose::States, purpose != Purpose::Outputs);
        let fixed_tiles = slices * (2 * usize::from(outputs) + key_tiles * usize::from(saves));
        let stage_tiles = key_tiles * (1 + usize::from(outputs)) + slices;
        let stage_bytes = stage_tiles * TILE_BYTES + slices * FACTOR_BYTES;
        let stages = (SHARED_BYTES - fixed_tiles * TILE_BYTES) / stage_bytes;
        Kernel::new::<Params>(NAME, "attention/ssd/scan/scan.cu")
            .alias("Input", self.dtype)
            .flag("kWgmma", true)
            .int("kKeyTiles", key_tiles)
            .int("kSlices", slices)
            .int("kStages", stages.min(MAX_STAGES))
            .flag("kReverse", purpose == Purpose::Reverse)
            .flag("kOutputs", outputs)
            .flag("kSaves", saves)
            .int("kSharedBytes", SHARED_BYTES)
    }

    /// # Safety
    /// `problem` is made of `inputs` and `out`, whose tensors are alive, and of which q, k and v are
    /// mappable. Unless the scan is for outputs, `saved` has room for the states of every slot.
    pub unsafe fn launch(
        self,
        cuda: &Cuda<'_>,
        problem: ProblemParam,
        inputs: &AttentionInputs,
        out: Option<&Strided>,
        saved: *mut u8,
    ) -> Result<()> {
        let slices = Slices::of(inputs);
        let units = inputs.key_heads * (slices.per_key_head as usize).div_ceil(self.slices);
        let lanes = inputs.sequences.count.min(enough_blocks(cuda.gpu.facts()).div_ceil(units));
        let all = inputs.sequences.count.saturating_mul(units);
        let is_shared = self.purpose == Purpose::Outputs
            && self.slices == 1
            && shares_slices(all, inputs.sequences.tokens, cuda.gpu.facts());
        let mapped_out = out.filter(|out| {
            out.dtype() == self.dtype && is_mappable(out) && inputs.value_dim.is_multiple_of(8)
        });
        let map = |tensor| map_chunks(cuda, tensor);
        let (k, v) = (map(&inputs.k)?, map(&inputs.v)?);
        let q = if self.purpose == Purpose::States { k } else { map(&inputs.q)? };
        let params = Params {
            maps: [q, k, v, mapped_out.map_or(Ok(v), map)?],
            problem,
            slices,
            saved,
            units: units as u32,
            lanes: lanes as u32,
            first_share: if is_shared { FIRST_SHARE } else { 0 },
            out_is_mapped: mapped_out.is_some(),
        };
        let threads = 128 * (self.slices as u32 + 2);
        let cluster = 1 + usize::from(is_shared);
        let launch = Launch::new(lanes * units * cluster, threads, SHARED_BYTES as u32);
        let launch = Launch { cluster: cluster as u32, ..launch.early(cuda.gpu.facts()) };
        // SAFETY: the caller's contract, and the kernel bounds the offsets and slots.
        unsafe { cuda.launch(&self.kernel(), &launch, &params) }
    }
}

/// Whether the scan can solve a problem, and is needed for its options.
pub(in crate::attention) fn takes(inputs: &AttentionInputs, facts: Facts) -> bool {
    // The kernels count tokens, sequences and slices in i32, and a chunk reaches past the last token.
    let sizes = 1..=i32::MAX as usize - 128;
    let (sequences, dtype) = (&inputs.sequences, inputs.v.dtype());
    inputs.has_mamba_options()
        && facts.uses_wgmma()
        && !inputs.rule.is_delta()
        && inputs.norm_eps.is_none()
        && inputs.decay.is_none_or(|decay| !decay.per_channel)
        && inputs.form != Some(AttentionForm::Recurrent)
        && dtype != DType::F32
        && [inputs.q.dtype(), inputs.k.dtype()] == [dtype; 2]
        && sizes.contains(&sequences.count)
        && sizes.contains(&sequences.tokens)
        && inputs.value_heads <= 1 << 20
}

pub(super) fn catalogue() -> impl Iterator<Item = Kernel> {
    use DType::{BF16, F16};
    use Purpose::{Outputs, Reverse, States};
    [
        (Outputs, BF16, 2, 2),
        (Outputs, F16, 1, 2),
        (Outputs, BF16, 4, 1),
        (States, BF16, 2, 2),
        (Reverse, BF16, 2, 2),
    ]
    .into_iter()
    .map(|(purpose, dtype, key_tiles, slices)| Scan { purpose, dtype, key_tiles, slices }.kernel())
}
