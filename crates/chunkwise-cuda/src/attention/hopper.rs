//! The fused TMA and `wgmma` kernel, for a decay per head.

use chunkwise_core::attention::{AttentionInputs, AttentionProblem};
use chunkwise_core::{DType, Plan, Report, Result, ScratchLayout, Strided};

use super::division::{Division, Work};
use super::params::ProblemParam;
use crate::copy::AlignedCopy;
use crate::{Cuda, Facts, Kernel, Launch, Swizzle, TensorMap, TensorMapAxis, TensorMapSpec};

const NAME: &str = "attention_hopper";
const THREADS: usize = 512;
const SHARED_BYTES: usize = 227 << 10;
const CHUNK_LEN: usize = 64;
const PANEL_COLUMNS: usize = 64;
const MAX_KEY_DIM: usize = 128;
/// The value columns of one block's state.
const SLICE_COLUMNS: usize = 128;
const HAND_OVER_BYTES: usize = MAX_KEY_DIM * SLICE_COLUMNS * size_of::<f32>();
const FLAG_BYTES: usize = SLICE_COLUMNS / 16 * size_of::<u32>();
/// TMA's coordinates are i32, and a chunk reaches past the last token.
const MAX_COORDINATE: usize = i32::MAX as usize - CHUNK_LEN;

#[repr(C)]
struct Params {
    maps: [TensorMap; 4],
    problem: ProblemParam,
    division: Division,
    hand_overs: *mut u8,
    handed: *mut u8,
    out_is_mapped: bool,
}

fn kernel(input: DType, delta_rule: bool) -> Kernel {
    Kernel::new::<Params>(NAME, "attention/hopper/forward.cu")
        .alias("Input", input)
        .flag("kDeltaRule", delta_rule)
        .int("kThreads", THREADS)
        .int("kSharedBytes", SHARED_BYTES)
        .int("kChunkLen", CHUNK_LEN)
        .int("kSliceColumns", SLICE_COLUMNS)
}

pub(super) fn catalogue() -> impl Iterator<Item = Kernel> {
    [DType::BF16, DType::F16].into_iter().flat_map(|x| [kernel(x, true), kernel(x, false)])
}

/// Whether the kernel can solve this problem at all.
pub(super) fn takes(inputs: &AttentionInputs, facts: Facts) -> bool {
    let dtype = inputs.v.dtype();
    facts.uses_wgmma()
        && dtype != DType::F32
        && [inputs.q.dtype(), inputs.k.dtype()] == [dtype; 2]
        && inputs.key_dim <= MAX_KEY_DIM
        && inputs.decay.is_none_or(|decay| !decay.per_channel)
        && inputs.states.slots.is_none_or(|slots| slots.after.is_none())
        && inputs.sequences.count > 0
        && inputs.v.shape().iter().all(|size| (1..=MAX_COORDINATE).contains(size))
}

/// Whether a tensor map can describe a `[B, T, heads, dim]` tensor.
fn is_mappable(tensor: &Strided) -> bool {
    let steps = |axis: usize| (1..1 << 39).contains(&tensor.strides()[axis]);
    tensor.has_aligned_runs(3, 16) && (0..3).all(|axis| tensor.shape()[axis] == 1 || steps(axis))
}

enum Source {
    InPlace(Strided),
    Copied(AlignedCopy),
}

pub(super) struct Hopper<'g> {
    cuda: Cuda<'g>,
    problem: AttentionProblem,
    /// q, k and v.
    sources: [Source; 3],
    division: Division,
    blocks: usize,
    hand_overs: usize,
    flags: usize,
    scratch: ScratchLayout,
}

impl<'g> Hopper<'g> {
    pub fn new(cuda: Cuda<'g>, problem: AttentionProblem) -> Self {
        let inputs = &problem.inputs;
        let work = Work {
            sequences: inputs.sequences.count,
            key_heads: inputs.key_heads,
            group: inputs.value_heads / inputs.key_heads,
            slices: inputs.value_dim.div_ceil(SLICE_COLUMNS),
        };
        let (division, blocks) = Division::new(work, cuda.gpu.facts().multiprocessors as usize);
        let mut scratch = ScratchLayout::default();
        let senders = if division.cuts { blocks } else { 0 };
        let hand_overs = scratch.reserve(senders * HAND_OVER_BYTES);
        let flags = scratch.reserve(senders * FLAG_BYTES);
        let sources = [inputs.q, inputs.k, inputs.v].map(|tensor| match is_mappable(&tensor) {
            true => Source::InPlace(tensor),
            false => Source::Copied(AlignedCopy::new(tensor, &mut scratch)),
        });
        Self { cuda, problem, sources, division, blocks, hand_overs, flags, scratch }
    }

    fn map(&self, tensor: &Strided) -> Result<TensorMap> {
        let axis = |axis: usize, box_size| TensorMapAxis {
            size: tensor.shape()[axis],
            // An axis of size 1 has stride 0, and any valid one will do in its place.
            stride_bytes: if axis == 3 { 2 } else { (2 * tensor.strides()[axis]).max(16) },
            box_size,
        };
        self.cuda.gpu.tensor_map(&TensorMapSpec {
            data: tensor.data(),
            dtype: tensor.dtype(),
            axes: &[axis(3, PANEL_COLUMNS), axis(1, CHUNK_LEN), axis(2, 1), axis(0, 1)],
            swizzle: Swizzle::Bytes128,
        })
    }
}

impl Plan for Hopper<'_> {
    fn report(&self) -> Report {
        let mut report = Report::new(NAME, true);
        let sources = ["q", "k", "v"].into_iter().zip(&self.sources);
        report.copied.extend(sources.filter(|x| matches!(x.1, Source::Copied(_))).map(|x| x.0));
        report
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch.bytes()
    }

    unsafe fn run(&self, scratch: *mut u8) -> Result<()> {
        let AttentionProblem { inputs, out, .. } = &self.problem;
        let [q, k, v] = self.sources.each_ref().map(|source| match source {
            Source::InPlace(tensor) => self.map(tensor),
            // SAFETY: the caller's contract.
            Source::Copied(copy) => self.map(&unsafe { copy.make(&self.cuda, scratch)? }),
        });
        let (q, k, v) = (q?, k?, v?);
        // TMA stores whole pieces of 16 bytes.
        let whole_pieces = inputs.value_dim.is_multiple_of(8);
        let out_is_mapped = out.dtype() == inputs.v.dtype() && is_mappable(out) && whole_pieces;
        let params = Params {
            maps: [q, k, v, if out_is_mapped { self.map(out)? } else { v }],
            problem: (&self.problem).into(),
            division: self.division,
            hand_overs: scratch.wrapping_add(self.hand_overs),
            handed: scratch.wrapping_add(self.flags),
            out_is_mapped,
        };
        let kernel = kernel(inputs.v.dtype(), inputs.beta.is_some());
        let launch = Launch::new(self.blocks, THREADS as u32, SHARED_BYTES as u32);
        // SAFETY: validation proved the shapes and that nothing written overlaps, the kernel bounds
        // the offsets and slots, and `new` reserved a hand-over and flags for each block.
        unsafe {
            if self.division.cuts {
                self.cuda.gpu.zero(self.cuda.stream, params.handed, self.blocks * FLAG_BYTES)?;
            }
            self.cuda.launch(&kernel, &launch, &params)
        }
    }
}
