//! What the plans of all chunked kernels share: copies, the division of the work, and splitting.

use chunkwise_core::attention::{AttentionInputs, AttentionProblem};
use chunkwise_core::{DType, Plan, Report, Result, ScratchLayout, Strided};

use super::division::{Block, Division, HandOffs, HandOffsParam, Work};
use super::lengths::Lengths;
use super::params::ProblemParam;
use super::split::{Purpose, Split};
use crate::Cuda;
use crate::copy::Source;

/// The schedule and TMA count in i32, and a chunk reaches past the last token.
const MAX_SIZE: usize = i32::MAX as usize - 64;

/// Whether a chunked kernel can solve this problem at all.
pub(super) fn takes(inputs: &AttentionInputs) -> bool {
    let dtype = inputs.v.dtype();
    dtype != DType::F32
        && [inputs.q.dtype(), inputs.k.dtype()] == [dtype; 2]
        && inputs.sequences.count > 0
        && inputs.v.shape().iter().all(|size| (1..=MAX_SIZE).contains(size))
}

/// One launch of a chunked kernel.
pub(super) struct Pass {
    pub purpose: Purpose,
    pub problem: ProblemParam,
    pub division: Division,
    pub hand_offs: HandOffsParam,
    pub blocks: usize,
    /// Whether the output has the inputs' type, and is made of whole 16-byte vectors that
    /// [`ChunkKernel::addresses`].
    pub out_is_vectorized: bool,
}

/// A persistent kernel that follows `kernels/attention/common/schedule.cuh`.
pub(super) trait ChunkKernel: Send {
    const NAME: &'static str;

    fn block(&self) -> Block;

    /// Whether it can move the rows of a `[B, T, heads, dim]` tensor as they lie.
    fn addresses(tensor: &Strided) -> bool;

    /// # Safety
    /// `pass` is made of `problem`, whose tensors are alive, and whose q, k, v and per-channel decay
    /// the kernel [addresses](ChunkKernel::addresses).
    unsafe fn launch(&self, cuda: &Cuda<'_>, problem: &AttentionProblem, pass: Pass) -> Result<()>;
}

pub(super) struct Chunked<'g, K> {
    cuda: Cuda<'g>,
    kernel: K,
    lengths: Lengths,
    /// q, k and v.
    sources: [Source; 3],
    channel_decay: Option<Source>,
    split: Option<Split>,
    hand_offs: HandOffs,
    scratch: ScratchLayout,
}

impl<'g, K: ChunkKernel> Chunked<'g, K> {
    pub fn new(cuda: Cuda<'g>, kernel: K, problem: &AttentionProblem, lengths: Lengths) -> Self {
        let (inputs, block) = (&problem.inputs, kernel.block());
        let sm_count = cuda.gpu.facts().sm_count as usize;
        let mut scratch = ScratchLayout::default();
        let split = Split::new(inputs, lengths, block, sm_count, &mut scratch);
        let work = work(inputs, inputs.value_dim.div_ceil(block.columns), split.is_some());
        let (division, blocks) = Division::new(work, sm_count);
        let has_checkpoints = inputs.states.slots.is_some_and(|slots| slots.after.is_some());
        let senders = if division.cuts { sm_count } else { 0 };
        let keepers = if has_checkpoints { blocks } else { 0 };
        let hand_offs = HandOffs::new(senders, keepers, block, &mut scratch);
        let mut source = |tensor| Source::new(tensor, K::addresses(&tensor), &mut scratch);
        let sources = [inputs.q, inputs.k, inputs.v].map(&mut source);
        let channel_decay = inputs.decay.filter(|x| x.per_channel).map(|x| source(x.values));
        Self { cuda, kernel, lengths, sources, channel_decay, split, hand_offs, scratch }
    }
}

fn work(inputs: &AttentionInputs, slices: usize, is_split: bool) -> Work {
    Work {
        // Only the device knows how many segments there are, so plan for any number.
        sequences: if is_split { usize::MAX } else { inputs.sequences.count },
        key_heads: inputs.key_heads,
        group: inputs.value_heads / inputs.key_heads,
        slices,
    }
}

impl<K: ChunkKernel> Plan<AttentionProblem> for Chunked<'_, K> {
    fn report(&self) -> Report {
        let mut report = Report::new(K::NAME, true);
        let sources = self.sources.iter().chain(&self.channel_decay);
        let named = ["q", "k", "v", "log_decay"].into_iter().zip(sources);
        report.copied.extend(named.filter(|x| x.1.is_copied()).map(|x| x.0));
        report
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch.bytes()
    }

    unsafe fn run(&self, problem: &AttentionProblem, scratch: *mut u8) -> Result<()> {
        let mut problem = *problem;
        let inputs = &mut problem.inputs;
        let tensors = [&mut inputs.q, &mut inputs.k, &mut inputs.v].into_iter();
        let tensors = tensors.chain(inputs.decay.as_mut().map(|decay| &mut decay.values));
        for (tensor, source) in tensors.zip(self.sources.iter().chain(&self.channel_decay)) {
            // SAFETY: the caller's contract.
            *tensor = unsafe { source.get(&self.cuda, tensor, scratch)? };
        }
        let AttentionProblem { inputs, out, .. } = &problem;
        let out_is_vectorized = out.dtype() == inputs.v.dtype()
            && K::addresses(out)
            && inputs.value_dim.is_multiple_of(8);
        let sm_count = self.cuda.gpu.facts().sm_count as usize;
        let (hand_offs, flags) = self.hand_offs.within(scratch);
        let launch = |param: ProblemParam, purpose| {
            let slices = match purpose {
                Purpose::Summaries => 1,
                Purpose::Outputs => inputs.value_dim.div_ceil(self.kernel.block().columns),
            };
            let work = work(inputs, slices, self.split.is_some());
            let (division, blocks) = Division::new(work, sm_count);
            let pass =
                Pass { purpose, problem: param, division, hand_offs, blocks, out_is_vectorized };
            // SAFETY: the caller's contract. `new` reserved hand-off memory for each block that may
            // need it, and planned copies of what the kernel cannot address.
            unsafe { self.kernel.launch(&self.cuda, &problem, pass) }
        };
        let param = ProblemParam::new(&self.cuda, inputs, Some(out));
        if let Some(split) = &self.split {
            let param = param.only(self.lengths);
            // SAFETY: the caller's contract.
            return unsafe { split.run(&self.cuda, inputs, param, scratch, flags, launch) };
        }
        // SAFETY: the caller's contract.
        unsafe { flags.clear(&self.cuda)? };
        launch(param, Purpose::Outputs)
    }
}
