//! The plan of a backward pass: its launches in order.

use chunkwise_core::attention::{AttentionBackwardProblem, AttentionInputs};
use chunkwise_core::{Error, Plan, Report, Result, ScratchLayout, Strided};

use super::buffers::{Arrays, StandIns};
use super::kernels::{FINISHED_CHUNKS, Step, TF32_CHANNELS, TF32_NAME};
use super::params::{CHUNK_LEN, FinishParams, KeysParams, Params};
use super::stretches::{Stretches, slots_of};
use super::sums::Sums;
use super::tiled::{GRADIENTS_NAME, SLICE_CHANNELS, SWEEP_NAME, Tiled};
use crate::attention::padding::padded_key_dim;
use crate::attention::tf32::{self, has_whole_quads};
use crate::params::TensorParam;
use crate::{Cuda, Launch};

/// Kernels number their blocks in 30 bits. A head has up to 64 for each chunk or sequence.
const MAX_CHUNKS: usize = 1 << 24;
const MAX_TOKENS: usize = i32::MAX as usize - 2 * CHUNK_LEN;

/// The kernels that find everything up to the `PartialSums`s.
enum Method {
    Tiled(Tiled),
    Tf32(tf32::Variant),
}

impl Method {
    fn tiled(&self) -> Option<&Tiled> {
        match self {
            Self::Tiled(tiled) => Some(tiled),
            Self::Tf32(_) => None,
        }
    }
}

pub(super) struct Pass<'g> {
    cuda: Cuda<'g>,
    method: Method,
    stand_ins: StandIns,
    stretches: Stretches,
    arrays: Arrays,
    sums: Sums,
    scratch: ScratchLayout,
}

impl<'g> Pass<'g> {
    pub fn new(cuda: Cuda<'g>, problem: &AttentionBackwardProblem) -> Result<Self> {
        let (inputs, facts) = (&problem.inputs.forward, cuda.gpu.facts());
        let (sequences, slots) = (&inputs.sequences, slots_of(inputs));
        let chunks = slots.max(sequences.count).saturating_mul(inputs.value_heads);
        if chunks > MAX_CHUNKS || sequences.tokens > MAX_TOKENS {
            let expected = format!(
                "[B, T, HV, V] with T up to {MAX_TOKENS}, and with up to {MAX_CHUNKS} chunks of \
                 {CHUNK_LEN} tokens in all heads, for a backward pass on a GPU"
            );
            return Err(Error::shape("v", expected, inputs.v.shape()));
        }
        let method = Tiled::choose(problem, facts).map(Method::Tiled).unwrap_or_else(|| {
            let mut variant = tf32::Variant::new(inputs, 2, facts);
            variant.aligned &= has_whole_quads([&problem.inputs.d_out]);
            Method::Tf32(variant)
        });
        let [mut one_slot, mut scratch] = [ScratchLayout::default(); 2];
        Arrays::new(problem, method.tiled(), 1, &mut one_slot);
        let stretches = Stretches::new(inputs, one_slot.bytes(), facts, &mut scratch);
        Ok(Self {
            stand_ins: method
                .tiled()
                .map(|_| StandIns::new(problem, &mut scratch))
                .unwrap_or_default(),
            arrays: Arrays::new(problem, method.tiled(), stretches.slots_each, &mut scratch),
            sums: Sums::new(problem, slots, &mut scratch)?,
            cuda,
            method,
            stretches,
            scratch,
        })
    }

    /// The blocks of one scan of one sequence.
    fn blocks_per_scan(&self, inputs: &AttentionInputs) -> usize {
        let columns = match &self.method {
            Method::Tiled(tiled) => tiled.scan_columns(),
            Method::Tf32(variant) => variant.columns,
        };
        inputs.value_heads * inputs.value_dim.div_ceil(columns)
    }

    fn scan_blocks(&self, inputs: &AttentionInputs) -> usize {
        let directions = if self.method.tiled().is_some_and(|x| x.sweeps) { 1 } else { 2 };
        directions * inputs.sequences.count * self.blocks_per_scan(inputs)
    }

    /// Queues everything up to the `PartialSums`s of a stretch, or only the scan that marks its end.
    ///
    /// # Safety
    /// `params` are this pass's.
    unsafe fn differentiate(&self, inputs: &AttentionInputs, params: &Params) -> Result<()> {
        let cuda = &self.cuda;
        let (facts, slots) = (cuda.gpu.facts(), params.slots as usize);
        let (chunks, heads) = (slots * inputs.value_heads, params.heads_per_task as usize);
        // SAFETY: validation proved the shapes and that nothing written overlaps, the kernels bound
        // the offsets, and `new` reserved an entry of each array for every slot and head.
        let launch = |step: &Step, launch| unsafe { cuda.launch(&step.kernel, &launch, params) };
        let queue = |step: Step, blocks: usize| launch(&step, step.on_blocks(blocks));
        let scans =
            if params.marks { self.blocks_per_scan(inputs) } else { self.scan_blocks(inputs) };
        match &self.method {
            Method::Tiled(tiled) => {
                queue(tiled.prepare(), tiled.prepare_blocks(inputs, slots))?;
                queue(tiled.scan(), scans)?;
            }
            Method::Tf32(variant) => queue(Step::tf32_scan(variant), scans)?,
        }
        match &self.method {
            _ if params.marks => Ok(()),
            Method::Tiled(tiled) if tiled.sweeps => {
                let sweep = tiled.sweep(heads);
                let blocks = sweep.on_blocks(inputs.sequences.count * inputs.value_heads);
                launch(&sweep, Launch { cluster: heads as u32, ..blocks })
            }
            Method::Tiled(tiled) => {
                let tasks = chunks / heads * inputs.key_dim.div_ceil(SLICE_CHANNELS);
                queue(tiled.gradients(), tasks.min(facts.sm_count as usize))?;
                if tiled.refines { queue(tiled.refine(), chunks) } else { Ok(()) }
            }
            Method::Tf32(variant) => {
                let blocks = chunks * inputs.key_dim.div_ceil(TF32_CHANNELS);
                queue(Step::tf32_gradients(variant, facts.arch), blocks)
            }
        }
    }

    /// Queues the kernels that finish a stretch's gradients, in the caller's tensors.
    ///
    /// # Safety
    /// `backward` is this pass's, and is made of `problem`.
    unsafe fn finish(
        &self,
        problem: &AttentionBackwardProblem,
        backward: Params,
        head_sums: *mut f32,
    ) -> Result<()> {
        let (inputs, gradients) = (&problem.inputs.forward, &problem.gradients);
        let cuda = &self.cuda;
        let (slots, is_last) = (backward.slots as usize, backward.earlier_slots == 0);
        if backward.splits_keys {
            let results = [&gradients.q, &gradients.k];
            let aligned =
                has_whole_quads(results.into_iter().flatten().chain([&inputs.q, &inputs.k]));
            let share = Arrays::share_type(problem, self.method.tiled());
            let keys = Step::keys(padded_key_dim(inputs), share, aligned);
            let params = KeysParams { backward, results: results.map(TensorParam::new) };
            // SAFETY: the caller's contract.
            unsafe {
                cuda.launch(&keys.kernel, &keys.on_blocks(2 * slots * inputs.key_heads), &params)?
            };
        }
        let per_token = |tensor: Option<Strided>| match tensor.map(|x| x.shape().len()) {
            Some(4) => TensorParam::new(&tensor),
            Some(3) => TensorParam::new(&tensor.map(|x| x.repeat_along_new_axis(3, 1))),
            _ => TensorParam::new(None),
        };
        let results = [gradients.q, gradients.k, gradients.v, gradients.log_decay, gradients.beta];
        let params = FinishParams { backward, results: results.map(per_token), head_sums, is_last };
        // Offsets without a sequence have no slots, but still leave padding to be zeroed.
        let chunks = if slots > 0 { slots } else { inputs.sequences.tokens.div_ceil(CHUNK_LEN) };
        let (finish, warps) =
            (Step::finish(), (chunks * inputs.value_heads).div_ceil(FINISHED_CHUNKS));
        // SAFETY: the caller's contract.
        unsafe { cuda.launch(&finish.kernel, &finish.on_warps(warps), &params) }
    }
}

impl Plan<AttentionBackwardProblem> for Pass<'_> {
    fn report(&self) -> Report {
        let mut report = match &self.method {
            Method::Tiled(x) => {
                Report::new(if x.sweeps { SWEEP_NAME } else { GRADIENTS_NAME }, true)
            }
            Method::Tf32(variant) => Report::new(TF32_NAME, variant.aligned),
        };
        report.copied.extend(self.stand_ins.copied());
        report
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch.bytes()
    }

    unsafe fn run(&self, problem: &AttentionBackwardProblem, scratch: *mut u8) -> Result<()> {
        let cuda = &self.cuda;
        let (inputs, totals) = (&problem.inputs.forward, self.sums.totals(problem)?);
        // SAFETY: the caller's contract.
        let entered = unsafe { self.stand_ins.enter(cuda, problem, scratch)? };
        let common = self.arrays.params(cuda, &entered, scratch)?;
        let params_of = |stretch: usize, marks: bool| -> Result<Params> {
            let (mut params, slots) = (Params { marks, ..common }, self.stretches.slots(stretch));
            (params.earlier_slots, params.slots) = (slots.start as u32, slots.len() as u32);
            params.bias_sums = totals.of_channels(scratch, slots.start);
            let before = self.stretches.states_before(stretch, scratch)?;
            let after = self.stretches.states_before(stretch + 1, scratch)?;
            let ends = [[before[0], after[0].filter(|_| marks)], [after[1], before[1]]];
            for (scan, ends) in params.scans.iter_mut().zip(&ends) {
                [scan.entering, scan.leaving] = ends.each_ref().map(TensorParam::new);
            }
            Ok(params)
        };
        // SAFETY: the caller's contract. The last `finish` overwrites with zeros what the stand-ins
        // have left in the padding.
        unsafe {
            for stretch in self.stretches.marked() {
                self.differentiate(inputs, &params_of(stretch, true)?)?;
            }
            for stretch in (0..self.stretches.count()).rev() {
                let params = params_of(stretch, false)?;
                self.differentiate(inputs, &params)?;
                if stretch == 0 {
                    self.stand_ins.leave(cuda, problem, scratch)?;
                }
                let head_sums = totals.of_heads(scratch, params.earlier_slots as usize);
                self.finish(problem, params, head_sums)?;
            }
            totals.add_up(cuda, scratch)
        }
    }
}
