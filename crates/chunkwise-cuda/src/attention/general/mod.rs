//! The fused `mma.sync` kernel, for every member of the family on any GPU.

mod variant;

use chunkwise_core::attention::{AttentionInputs, AttentionProblem};
use chunkwise_core::{DType, Plan, Report, Result, ScratchLayout, Strided};

use self::variant::{CHUNK_LEN, NAME, Slice, Variant};
use super::division::{Division, HandOvers, HandOversParam, Work};
use super::params::ProblemParam;
use crate::copy::Source;
use crate::{Arch, Cuda, Kernel, Launch};

/// The schedule counts in i32, and a chunk reaches past the last token.
const MAX_SIZE: usize = i32::MAX as usize - CHUNK_LEN;

#[repr(C)]
struct Params {
    problem: ProblemParam,
    division: Division,
    hand_overs: HandOversParam,
    out_in_pieces: bool,
}

pub(super) fn catalogue(arch: Arch) -> impl Iterator<Item = Kernel> {
    let room = match arch.0 {
        80 | 87 => 163 << 10,
        90..120 => 227 << 10,
        _ => 99 << 10,
    };
    Variant::samples(room).into_iter().map(|variant| variant.kernel())
}

/// Whether the kernel can solve this problem at all.
pub(super) fn takes(inputs: &AttentionInputs) -> bool {
    let dtype = inputs.v.dtype();
    dtype != DType::F32
        && [inputs.q.dtype(), inputs.k.dtype()] == [dtype; 2]
        && inputs.states.slots.is_none_or(|slots| slots.after.is_none())
        && inputs.sequences.count > 0
        && inputs.v.shape().iter().all(|size| (1..=MAX_SIZE).contains(size))
}

fn in_pieces(tensor: &Strided) -> bool {
    tensor.has_aligned_runs(3, 16)
}

pub(super) struct General<'g> {
    cuda: Cuda<'g>,
    problem: AttentionProblem,
    variant: Variant,
    /// q, k and v.
    sources: [Source; 3],
    channel_decay: Option<Source>,
    division: Division,
    blocks: usize,
    hand_overs: HandOvers,
    scratch: ScratchLayout,
}

impl<'g> General<'g> {
    pub fn new(cuda: Cuda<'g>, problem: AttentionProblem) -> Self {
        let (inputs, facts) = (&problem.inputs, cuda.gpu.facts());
        let multiprocessors = facts.multiprocessors as usize;
        let states = inputs.sequences.count.saturating_mul(inputs.value_heads);
        let slice = Slice::new(inputs.key_dim, inputs.value_dim, states, multiprocessors);
        let channel_decay = inputs.decay.filter(|x| x.per_channel).map(|decay| decay.values);
        let variant = Variant {
            input: inputs.v.dtype(),
            channel_decay: channel_decay.map(|values| values.dtype()),
            delta_rule: inputs.beta.is_some(),
            slice,
            room: facts.shared_bytes as usize,
        };
        let work = Work {
            sequences: inputs.sequences.count,
            key_heads: inputs.key_heads,
            group: inputs.value_heads / inputs.key_heads,
            slices: inputs.value_dim.div_ceil(slice.columns),
        };
        let (division, blocks) = Division::new(work, multiprocessors);
        let mut scratch = ScratchLayout::default();
        let senders = if division.cuts { blocks } else { 0 };
        let hand_overs = HandOvers::new(senders, slice.key_dim, slice.columns, &mut scratch);
        let mut source = |tensor| Source::new(tensor, in_pieces(&tensor), &mut scratch);
        let sources = [inputs.q, inputs.k, inputs.v].map(&mut source);
        let channel_decay = channel_decay.map(source);
        Self {
            cuda,
            problem,
            variant,
            sources,
            channel_decay,
            division,
            blocks,
            hand_overs,
            scratch,
        }
    }
}

impl Plan for General<'_> {
    fn report(&self) -> Report {
        let mut report = Report::new(NAME, true);
        let sources = self.sources.iter().chain(&self.channel_decay);
        let named = ["q", "k", "v", "log_decay"].into_iter().zip(sources);
        report.copied.extend(named.filter(|x| x.1.is_copied()).map(|x| x.0));
        report
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch.bytes()
    }

    unsafe fn run(&self, scratch: *mut u8) -> Result<()> {
        let mut problem = self.problem;
        let (inputs, out) = (&mut problem.inputs, &problem.out);
        let tensors = [&mut inputs.q, &mut inputs.k, &mut inputs.v].into_iter();
        let tensors = tensors.chain(inputs.decay.as_mut().map(|decay| &mut decay.values));
        for (tensor, source) in tensors.zip(self.sources.iter().chain(&self.channel_decay)) {
            // SAFETY: the caller's contract.
            *tensor = unsafe { source.get(&self.cuda, scratch)? };
        }
        let whole_pieces = in_pieces(out) && inputs.value_dim.is_multiple_of(8);
        let params = Params {
            out_in_pieces: out.dtype() == self.variant.input && whole_pieces,
            problem: (&problem).into(),
            division: self.division,
            // SAFETY: the caller's contract.
            hand_overs: unsafe { self.hand_overs.reset(&self.cuda, scratch)? },
        };
        let (threads, shared_bytes) = (self.variant.threads(), self.variant.shared_bytes());
        let launch = Launch::new(self.blocks, threads as u32, shared_bytes as u32);
        // SAFETY: validation proved the shapes and that nothing written overlaps, the kernel bounds
        // the offsets and slots, and `new` reserved a hand-over for each block that needs one.
        unsafe { self.cuda.launch(&self.variant.kernel(), &launch, &params) }
    }
}
