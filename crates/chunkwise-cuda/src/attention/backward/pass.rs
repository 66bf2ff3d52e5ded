//! The plan of a backward pass: its launches in order.

use chunkwise_core::attention::{AttentionBackwardProblem, AttentionInputs};
use chunkwise_core::{Error, Plan, Report, Result, ScratchLayout, Strided};

use super::buffers::{Arrays, StandIns};
use super::kernels::{FINISHED_HEADS, Step, TF32_CHANNELS, TF32_NAME};
use super::lists::Lists;
use super::params::{CHUNK_LEN, FinishParams, Fusing, KeysParams, Params};
use super::stretches::{Stretches, slots_of};
use super::sums::Sums;
use super::tiled::{GRADIENTS_NAME, SLICE_CHANNELS, SWEEP_NAME, Tiled};
use crate::attention::padding::padded_key_dim;
use crate::attention::tf32::{self, has_whole_quads};
use crate::params::TensorParam;
use crate::{Cuda, Facts};

/// Kernels number their blocks in 30 bits. A head has up to 4 for each chunk and 64 for each sequence.
const MAX_CHUNKS: usize = 1 << 28;
const MAX_SCANS: usize = 1 << 24;
const MAX_TOKENS: usize = i32::MAX as usize - 2 * CHUNK_LEN;

/// The kernels that find everything up to the `PartialSums`.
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

pub(in crate::attention) struct Pass<'g> {
    cuda: Cuda<'g>,
    method: Method,
    stand_ins: StandIns,
    stretches: Stretches,
    arrays: Arrays,
    /// Of the tiled kernels.
    lists: Option<Lists>,
    sums: Sums,
    scratch: ScratchLayout,
}

impl<'g> Pass<'g> {
    /// Whether `new` takes the problem with `updates` above 1.
    pub fn takes_updates(problem: &AttentionBackwardProblem, facts: Facts) -> bool {
        Tiled::choose(problem, facts).is_some_and(|tiled| tiled.takes_updates())
    }

    /// q, its gradient and the output's gradient have one row for each run of `updates` tokens, which
    /// belongs to the last of them. If those are several, the padding of q's gradient is not written.
    pub fn new(cuda: Cuda<'g>, problem: &AttentionBackwardProblem, updates: usize) -> Result<Self> {
        let (inputs, facts) = (&problem.inputs.forward, cuda.gpu.facts());
        let (sequences, slots) = (&inputs.sequences, slots_of(inputs));
        let [chunks, scans] =
            [slots, sequences.count].map(|x| x.saturating_mul(inputs.value_heads));
        if chunks > MAX_CHUNKS || scans > MAX_SCANS || sequences.tokens > MAX_TOKENS {
            let expected = format!(
                "[B, T, HV, V] with T up to {MAX_TOKENS}, and with up to {MAX_SCANS} sequences and \
                 {MAX_CHUNKS} chunks of {CHUNK_LEN} tokens in all heads, for a backward pass on a GPU"
            );
            return Err(Error::shape("v", expected, inputs.v.shape()));
        }
        let tiled = Tiled::choose(problem, facts).map(|tiled| tiled.with_updates(updates));
        let method = tiled.map(Method::Tiled).unwrap_or_else(|| {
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
                .map(|tiled| StandIns::new(problem, tiled, &mut scratch))
                .unwrap_or_default(),
            arrays: Arrays::new(problem, method.tiled(), stretches.slots_each, &mut scratch),
            lists: method
                .tiled()
                .map(|x| Lists::new(inputs, x, stretches.slots_each, facts, &mut scratch)),
            sums: Sums::new(problem, slots, &mut scratch)?,
            cuda,
            method,
            stretches,
            scratch,
        })
    }

    /// Queues the tiled kernels of a stretch, or only those that mark its end.
    ///
    /// # Safety
    /// `params` are this pass's.
    unsafe fn run_tiled(
        &self,
        tiled: &Tiled,
        inputs: &AttentionInputs,
        params: &Params,
    ) -> Result<()> {
        let (slots, lists) = (params.slots as usize, &params.lists);
        let (chunks, group) = (slots * inputs.value_heads, params.heads_per_task as usize);
        // SAFETY: validation proved the shapes and that nothing written overlaps, the kernels bound
        // the offsets, and `new` reserved an entry of each array for every slot and head.
        let queue_with = |params: &Params, cluster, step: Step, blocks| unsafe {
            step.launch(&self.cuda, blocks, cluster, params)
        };
        let queue = |step, blocks| queue_with(params, 1, step, blocks);
        if lists.fusing == Fusing::Chosen {
            queue_with(&Params { chooses: true, ..*params }, 1, tiled.prepare(), 1)?;
        }
        if lists.fusing != Fusing::Always || tiled.rounds_keys {
            queue(tiled.prepare(), 1 + tiled.prepare_blocks(inputs, slots))?;
        }
        match lists.fusing {
            Fusing::Never => {}
            Fusing::Always => {
                let rows = slots / inputs.sequences.tokens.div_ceil(CHUNK_LEN);
                queue(tiled.fused_scan(), rows * inputs.value_heads + 1)?;
            }
            Fusing::Chosen => {
                queue(tiled.fused_scan(), inputs.sequences.count.min(slots) * inputs.value_heads)?;
            }
        }
        if tiled.is_scaled() {
            let sequences = if params.marks { 1 } else { inputs.sequences.count };
            queue(tiled.units(), 2 * sequences * inputs.value_heads)?;
        }
        if lists.fusing != Fusing::Always {
            queue(tiled.scan(), lists.scan_count as usize * tiled.blocks_per_scan(inputs))?;
        }
        if params.marks {
            return Ok(());
        }
        if tiled.sweeps {
            return queue_with(
                params,
                group,
                tiled.sweep(group),
                lists.sweep_count as usize * inputs.value_heads,
            );
        }
        let tasks = chunks / group * inputs.key_dim.div_ceil(SLICE_CHANNELS);
        queue(tiled.gradients(), tasks.min(self.cuda.gpu.facts().sm_count as usize))?;
        if tiled.refines { queue(tiled.refine(), chunks) } else { Ok(()) }
    }

    /// Queues everything up to the `PartialSums` of a stretch, or only what marks its end.
    ///
    /// # Safety
    /// `params` are this pass's.
    unsafe fn differentiate(&self, inputs: &AttentionInputs, params: &Params) -> Result<()> {
        let variant = match &self.method {
            // SAFETY: the caller's contract.
            Method::Tiled(tiled) => return unsafe { self.run_tiled(tiled, inputs, params) },
            Method::Tf32(variant) => variant,
        };
        let (scans, slots) =
            if params.marks { (1, 0) } else { (2 * inputs.sequences.count, params.slots as usize) };
        // SAFETY: as in `run_tiled`.
        let queue = |step: Step, count: usize| unsafe {
            step.launch(&self.cuda, count * inputs.value_heads, 1, params)
        };
        queue(Step::tf32_scan(variant), scans * inputs.value_dim.div_ceil(variant.columns))?;
        let gradients = Step::tf32_gradients(variant, self.cuda.gpu.facts().arch);
        queue(gradients, slots * inputs.key_dim.div_ceil(TF32_CHANNELS))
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
            let params = KeysParams {
                backward,
                inputs: [&inputs.q, &inputs.k].map(TensorParam::new),
                results: results.map(TensorParam::new),
            };
            // SAFETY: the caller's contract.
            unsafe { keys.launch(cuda, 2 * slots * inputs.key_heads, 1, &params)? };
        }
        let per_token = |tensor: Option<Strided>| match tensor.map(|x| x.shape().len()) {
            Some(4) => TensorParam::new(&tensor),
            Some(3) => TensorParam::new(&tensor.map(|x| x.repeat_along_new_axis(3, 1))),
            _ => TensorParam::new(None),
        };
        let d_q = gradients.q.filter(|_| self.method.tiled().is_none_or(|x| x.updates == 1));
        let results = [d_q, gradients.k, gradients.v, gradients.log_decay, gradients.beta];
        let params = FinishParams { backward, results: results.map(per_token), head_sums, is_last };
        // Offsets without a sequence have no slots, but still leave padding to be zeroed.
        let chunks = if slots > 0 { slots } else { inputs.sequences.tokens.div_ceil(CHUNK_LEN) };
        let blocks = chunks * inputs.value_heads.div_ceil(FINISHED_HEADS);
        // SAFETY: the caller's contract.
        unsafe { Step::finish().launch(cuda, blocks, 1, &params) }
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
            params.lists = self.lists.as_ref().map(|x| x.param(marks, scratch)).unwrap_or_default();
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
