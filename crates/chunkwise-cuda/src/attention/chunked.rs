//! What the plans of all chunked kernels share: copies, and the schedule.

use chunkwise_core::attention::{AttentionInputs, AttentionProblem};
use chunkwise_core::{DType, Plan, Report, Result, ScratchLayout, Strided};

use super::lengths::Lengths;
use super::params::ProblemParam;
use super::schedule::{self, Block, Purpose, Schedule, ScheduleParam};
use crate::copy::Source;
use crate::{Cuda, Facts};

/// The schedule and TMA count in i32, and a chunk reaches past the last token.
const MAX_SIZE: usize = i32::MAX as usize - 64;

/// Whether a chunked kernel can solve this problem at all.
pub(super) fn takes(inputs: &AttentionInputs) -> bool {
    let dtype = inputs.v.dtype();
    dtype != DType::F32
        && [[dtype; 2], [DType::F32; 2]].contains(&[inputs.q.dtype(), inputs.k.dtype()])
        && inputs.sequences.count > 0
        && schedule::can_number(inputs)
        && inputs.sequences.tokens <= MAX_SIZE / inputs.updates
        && inputs.v.shape().iter().all(|size| (1..=MAX_SIZE).contains(size))
}

/// One launch of a chunked kernel.
pub(super) struct Pass {
    pub purpose: Purpose,
    pub problem: ProblemParam,
    pub schedule: ScheduleParam,
    pub blocks: usize,
    pub out_is_vectorized: bool,
}

/// A persistent kernel that follows `kernels/attention/common/schedule.cuh`.
pub(super) trait ChunkKernel: Send {
    const NAME: &'static str;

    fn block(&self, facts: Facts) -> Block;

    /// Whether it can move the rows of a `[B, T, heads, dim]` tensor as they lie.
    fn addresses(tensor: &Strided) -> bool;

    /// # Safety
    /// `pass` is made of `problem`, whose tensors are alive, and whose q, k, v and per-channel decay
    /// the kernel [addresses](ChunkKernel::addresses).
    unsafe fn launch(&self, cuda: &Cuda<'_>, problem: &AttentionProblem, pass: Pass) -> Result<()>;
}

/// Whether the output has the inputs' type, and is made of whole 16-byte vectors that `K` addresses.
pub(super) fn out_is_vectorized<K: ChunkKernel>(problem: &AttentionProblem) -> bool {
    let AttentionProblem { inputs, out, .. } = problem;
    out.dtype() == inputs.v.dtype() && K::addresses(out) && inputs.value_dim.is_multiple_of(8)
}

pub(super) struct Chunked<'g, K> {
    cuda: Cuda<'g>,
    kernel: K,
    lengths: Lengths,
    /// q, k and v.
    sources: [Source; 3],
    channel_decay: Option<Source>,
    schedule: Schedule,
    scratch: ScratchLayout,
}

impl<'g, K: ChunkKernel> Chunked<'g, K> {
    pub fn new(cuda: Cuda<'g>, kernel: K, problem: &AttentionProblem, lengths: Lengths) -> Self {
        let (inputs, facts) = (&problem.inputs, cuda.gpu.facts());
        let mut scratch = ScratchLayout::default();
        let schedule = Schedule::new(inputs, kernel.block(facts), facts, &mut scratch);
        let mut source = |tensor| Source::new(tensor, K::addresses(&tensor), &mut scratch);
        let sources = [inputs.q, inputs.k, inputs.v].map(&mut source);
        let channel_decay = inputs.decay.filter(|x| x.per_channel).map(|x| source(x.values));
        Self { cuda, kernel, lengths, sources, channel_decay, schedule, scratch }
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
        let out_is_vectorized = out_is_vectorized::<K>(&problem);
        let launch = |purpose, param, schedule, blocks| {
            let pass = Pass { purpose, problem: param, schedule, blocks, out_is_vectorized };
            // SAFETY: the caller's contract, and `new` planned copies of what the kernel cannot
            // address.
            unsafe { self.kernel.launch(&self.cuda, &problem, pass) }
        };
        let param = ProblemParam::new(&self.cuda, inputs, Some(out)).only(self.lengths);
        let param = param.by_update(inputs.updates);
        // SAFETY: the caller's contract.
        unsafe { self.schedule.run(&self.cuda, inputs, param, scratch, launch) }
    }
}
