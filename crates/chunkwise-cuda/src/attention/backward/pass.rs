//! The backward pass of some heads: its scratch memory, and its launches in order.

use chunkwise_core::attention::{AttentionBackwardProblem, AttentionInputs};
use chunkwise_core::{DType, Error, Report, Result, ScratchLayout, Strided};

use super::kernels::{
    FINISHED_CHUNKS, PLAIN_COLUMNS, PLAIN_NAME, SLICE_CHANNELS, SWEEP_NAME, Step, TUNED_NAME, Tuned,
};
use super::params::{
    CHUNK_LEN, FinishParams, KeysParams, PARTIAL_BYTES, Params, RECORD_BYTES, ScanParam,
    TILE_BYTES, TILE_COLUMNS,
};
use super::sums::Sums;
use crate::attention::params::ProblemParam;
use crate::attention::rows::{is_mappable, map_chunks};
use crate::copy::{AlignedCopy, AlignedTensor, Source, copy};
use crate::params::TensorParam;
use crate::{Cuda, Facts, Launch, TensorMap};

/// Kernels number their tasks in 32 bits, with up to four to a chunk or a sequence of a head.
const MAX_CHUNKS: usize = 1 << 28;
const MAX_TOKENS: usize = i32::MAX as usize - 2 * CHUNK_LEN;

/// Whether the tuned kernels can read a `[B, T, heads, dim]` tensor as `dtype`.
fn is_readable(tensor: &Strided, dtype: DType) -> bool {
    tensor.dtype() == dtype && tensor.has_aligned_runs(3, 16)
}

/// Whether the tuned kernels can write it too. They write whole 16-byte vectors.
fn is_writable(tensor: &Strided, dtype: DType) -> bool {
    is_readable(tensor, dtype) && (tensor.shape()[3] * dtype.size()).is_multiple_of(16)
}

/// Offsets of the arrays that have an entry for each slot and head.
struct Arrays {
    states: [usize; 2],
    low_parts: [usize; 2],
    records: usize,
    decayed: usize,
    partials: usize,
}

pub(super) struct Pass {
    /// The value heads of all sequences, and V.
    pairs: usize,
    value_dim: usize,
    tuned: Option<Tuned>,
    /// Whether `sweep.cu` stands in for the forward scan and `gradients.cu`.
    sweeps: bool,
    sm_count: usize,
    per_channel: bool,
    /// The places for chunks, of which packed sequences may leave some empty.
    slots: usize,
    partials_per_head: usize,
    /// q, k, v and the output's gradient.
    sources: [Source; 4],
    channel_decay: Option<Source>,
    /// W, where a scan keeps it.
    written: Option<AlignedTensor>,
    /// These stand in for gradients that the kernels cannot write in place.
    d_v: Option<AlignedTensor>,
    d_channels: Option<AlignedTensor>,
    /// Each value head's dq and dk, where `keys.cu` has to finish them.
    d_keys: Option<[AlignedTensor; 2]>,
    arrays: Arrays,
    sums: Sums,
    scratch: ScratchLayout,
}

impl Pass {
    pub fn new(problem: &AttentionBackwardProblem, facts: Facts) -> Result<Self> {
        let (inputs, gradients) = (&problem.inputs.forward, &problem.gradients);
        let (sequences, key_dim, value_dim) = (&inputs.sequences, inputs.key_dim, inputs.value_dim);
        let slots = match sequences.offsets {
            Some(_) if sequences.count == 0 => 0,
            Some(_) => sequences.tokens / CHUNK_LEN + sequences.count,
            None => sequences.batch * sequences.tokens.div_ceil(CHUNK_LEN),
        };
        let chunks = slots.max(sequences.count).saturating_mul(inputs.value_heads);
        if chunks > MAX_CHUNKS || sequences.tokens > MAX_TOKENS {
            let expected = format!(
                "[B, T, HV, V] with T up to {MAX_TOKENS}, and with up to {MAX_CHUNKS} chunks of \
                 {CHUNK_LEN} tokens in all heads, for a backward pass on a GPU"
            );
            return Err(Error::shape("v", expected, inputs.v.shape()));
        }
        let of_fixed_decay = gradients.log_decay.is_some_and(|x| x.shape().len() == 1);
        let tuned = Tuned::choose(inputs, of_fixed_decay, facts);
        let is_tuned = tuned.is_some();
        let channel_decay = inputs.decay.filter(|x| x.per_channel).map(|decay| decay.values);
        let per_channel = channel_decay.is_some();
        // An f16 decay would lose bits as bf16.
        let narrow_decay = channel_decay.is_some_and(|x| x.dtype() == DType::BF16);
        let decay_type = if narrow_decay { DType::BF16 } else { DType::F32 };
        let kept_type = if is_tuned { DType::BF16 } else { DType::F32 };

        let mut scratch = ScratchLayout::default();
        let mut source = |tensor: Strided, dtype| match is_tuned && !is_readable(&tensor, dtype) {
            true => Source::Copied(AlignedCopy::converted(tensor, dtype, &mut scratch)),
            false => Source::InPlace,
        };
        let sources = [inputs.q, inputs.k, inputs.v, problem.inputs.d_out];
        let sources = sources.map(|tensor| source(tensor, DType::BF16));
        let channel_decay = channel_decay.map(|tensor| source(tensor, decay_type));

        let mut rows = |columns: usize, dtype| {
            let shape = [sequences.batch, sequences.tokens, inputs.value_heads, columns];
            AlignedTensor::new(&shape, dtype, inputs.v.device(), &mut scratch)
        };
        let unfit =
            |tensor: Option<Strided>, dtype| tensor.is_some_and(|x| !is_writable(&x, dtype));
        let d_v = gradients.v.is_none() || unfit(gradients.v, kept_type);
        let d_v = d_v.then(|| rows(value_dim, kept_type));
        let d_channels = is_tuned && per_channel && unfit(gradients.log_decay, decay_type);
        let d_channels = d_channels.then(|| rows(key_dim, decay_type));
        let finishes_keys = is_tuned
            && key_dim <= SLICE_CHANNELS
            && (!per_channel || inputs.value_heads == inputs.key_heads)
            && !unfit(gradients.q, kept_type)
            && !unfit(gradients.k, kept_type);
        let d_keys = (!finishes_keys).then(|| [(); 2].map(|()| rows(key_dim, kept_type)));
        let refines = tuned.is_some_and(|tuned| tuned.refines);
        let sweeps =
            finishes_keys && !refines && tuned.is_some_and(|x| x.prefers_sweep(inputs, facts));
        let written = inputs.rule.beta().filter(|_| !sweeps).map(|_| rows(value_dim, kept_type));

        let [key_tiles, value_tiles] = [key_dim, value_dim].map(|x| x.div_ceil(TILE_COLUMNS));
        let (partials_per_head, state_bytes) = if is_tuned {
            let per_slice = SLICE_CHANNELS / if per_channel { 16 } else { TILE_COLUMNS };
            (per_slice * key_dim.div_ceil(SLICE_CHANNELS), key_tiles * value_tiles * TILE_BYTES)
        } else {
            (key_dim.div_ceil(32), key_dim * value_dim * size_of::<f32>())
        };
        let mut array = |bytes: usize| scratch.reserve(slots * inputs.value_heads * bytes);
        let arrays = Arrays {
            states: [array(if sweeps { 0 } else { state_bytes }), array(state_bytes)],
            low_parts: [(); 2].map(|()| array(if refines { state_bytes } else { 0 })),
            records: array(if is_tuned { RECORD_BYTES } else { 0 }),
            decayed: array(if is_tuned && per_channel { 3 * key_tiles * TILE_BYTES } else { 0 }),
            partials: array(partials_per_head * PARTIAL_BYTES),
        };
        Ok(Self {
            pairs: sequences.count * inputs.value_heads,
            value_dim,
            tuned,
            sweeps,
            sm_count: facts.sm_count as usize,
            per_channel,
            slots,
            partials_per_head,
            sources,
            channel_decay,
            written,
            d_v,
            d_channels,
            d_keys,
            arrays,
            sums: Sums::new(problem, slots, &mut scratch)?,
            scratch,
        })
    }

    pub fn report(&self) -> Report {
        let tuned = self.tuned.is_some();
        let tuned_name = if self.sweeps { SWEEP_NAME } else { TUNED_NAME };
        let mut report = Report::new(if tuned { tuned_name } else { PLAIN_NAME }, tuned);
        let sources = self.sources.iter().chain(&self.channel_decay);
        let named = ["q", "k", "v", "d_out", "log_decay"].into_iter().zip(sources);
        report.copied.extend(named.filter(|x| x.1.is_copied()).map(|x| x.0));
        report
    }

    pub fn scratch_bytes(&self) -> usize {
        self.scratch.bytes()
    }

    fn scan_tasks(&self, columns: usize) -> usize {
        let directions = if self.sweeps { 1 } else { 2 };
        directions * self.pairs * self.value_dim.div_ceil(columns)
    }

    pub fn scan_blocks(&self) -> usize {
        self.scan_tasks(self.tuned.map_or(SLICE_CHANNELS, |tuned| tuned.scan_columns()))
    }

    fn heads_per_task(&self, inputs: &AttentionInputs) -> usize {
        if self.d_keys.is_some() { 1 } else { inputs.value_heads / inputs.key_heads }
    }

    /// Queues the copies of the inputs, and describes all memory to the kernels.
    ///
    /// # Safety
    /// As for [`Pass::run`].
    unsafe fn params(
        &self,
        cuda: &Cuda<'_>,
        problem: &AttentionBackwardProblem,
        scratch: *mut u8,
    ) -> Result<Params> {
        let (mut inputs, gradients) = (problem.inputs, &problem.gradients);
        let forward = &mut inputs.forward;
        let tensors = [&mut forward.q, &mut forward.k, &mut forward.v, &mut inputs.d_out];
        let tensors = tensors.into_iter().chain(forward.decay.as_mut().map(|x| &mut x.values));
        for (tensor, source) in tensors.zip(self.sources.iter().chain(&self.channel_decay)) {
            // SAFETY: the caller's contract.
            *tensor = unsafe { source.get(cuda, tensor, scratch)? };
        }
        let place = |stand_in: Option<&AlignedTensor>, tensor: Option<Strided>| -> Result<_> {
            Ok(stand_in.map(|x| x.at(scratch)).transpose()?.or(tensor))
        };
        let d_keys = |index: usize| self.d_keys.as_ref().map(|both| &both[index]);
        let d_keys = [place(d_keys(0), gradients.q)?, place(d_keys(1), gradients.k)?];
        let written = place(self.written.as_ref(), Some(forward.v))?;
        let d_v = place(self.d_v.as_ref(), gradients.v)?;
        let gate = forward.decay.filter(|_| self.per_channel).map(|decay| decay.values);
        let read = [
            Some(forward.q),
            Some(forward.k),
            gate,
            Some(forward.v),
            Some(inputs.d_out),
            written,
            d_v,
        ];
        let mapped =
            self.tuned.is_some_and(|x| x.uses_tma()) && read.iter().flatten().all(is_mappable);
        let mut maps = [TensorMap([0; 16]); 7];
        for (map, tensor) in maps.iter_mut().zip(&read) {
            if let Some(tensor) = tensor.as_ref().filter(|_| mapped) {
                *map = map_chunks(cuda, tensor)?;
            }
        }
        let totals = self.sums.totals(problem)?;
        let forward_scan = ScanParam {
            first_state: TensorParam::new(&forward.states.source),
            last_state: TensorParam::new(None),
            values: TensorParam::new(&forward.v),
            results: TensorParam::new(&written),
            states: scratch.wrapping_add(self.arrays.states[0]),
            low_parts: scratch.wrapping_add(self.arrays.low_parts[0]),
        };
        let reverse_scan = ScanParam {
            first_state: TensorParam::new(&inputs.d_final_state),
            last_state: TensorParam::new(&gradients.state),
            values: TensorParam::new(&inputs.d_out),
            results: TensorParam::new(&d_v),
            states: scratch.wrapping_add(self.arrays.states[1]),
            low_parts: scratch.wrapping_add(self.arrays.low_parts[1]),
        };
        let d_channels = gradients.log_decay.filter(|_| self.per_channel);
        Ok(Params {
            maps,
            problem: ProblemParam::new(cuda, forward, None),
            scans: [forward_scan, reverse_scan],
            d_keys: d_keys.each_ref().map(TensorParam::new),
            d_channels: TensorParam::new(&place(self.d_channels.as_ref(), d_channels)?),
            records: scratch.wrapping_add(self.arrays.records),
            decayed: scratch.wrapping_add(self.arrays.decayed),
            partials: scratch.wrapping_add(self.arrays.partials),
            bias_sums: totals.of_channels(scratch),
            slots: self.slots as u32,
            partials_per_head: self.partials_per_head as i32,
            heads_per_task: self.heads_per_task(forward) as i32,
            per_channel: self.per_channel,
            projects: self.d_keys.is_none() && forward.norm_eps.is_some(),
            mapped,
        })
    }

    /// Queues everything up to the `PartialSums`s.
    ///
    /// # Safety
    /// `params` are this pass's.
    unsafe fn differentiate(
        &self,
        cuda: &Cuda<'_>,
        inputs: &AttentionInputs,
        params: &Params,
    ) -> Result<()> {
        let chunks = self.slots * inputs.value_heads;
        // SAFETY: validation proved the shapes and that nothing written overlaps, the kernels bound
        // the offsets, and `new` reserved an entry of each array for every slot and head.
        let queue = |step: &Step, launch| unsafe { cuda.launch(&step.kernel, &launch, params) };
        let Some(tuned) = self.tuned else {
            let (scan, gradients) = (Step::plain_scan(), Step::plain_gradients());
            queue(&scan, scan.on_warps(self.scan_tasks(PLAIN_COLUMNS)))?;
            return queue(&gradients, gradients.on_warps(chunks * self.partials_per_head));
        };
        let (prepare, scan) = (tuned.prepare(), tuned.scan());
        queue(&prepare, prepare.on_blocks(tuned.prepare_blocks(inputs, self.slots)))?;
        queue(&scan, scan.on_blocks(self.scan_blocks()))?;
        if self.sweeps {
            let (sweep, cluster) =
                (tuned.sweep(self.heads_per_task(inputs)), self.heads_per_task(inputs) as u32);
            let launch = sweep.on_blocks(inputs.sequences.count * inputs.value_heads);
            return queue(&sweep, Launch { cluster, ..launch });
        }
        let gradients = tuned.gradients();
        let tasks = chunks / self.heads_per_task(inputs) * inputs.key_dim.div_ceil(SLICE_CHANNELS);
        queue(&gradients, gradients.on_blocks(tasks.min(self.sm_count)))?;
        if tuned.refines {
            let refine = tuned.refine();
            queue(&refine, refine.on_blocks(chunks))?;
        }
        Ok(())
    }

    /// Queues the pass.
    ///
    /// # Safety
    /// As for [`chunkwise_core::Plan::run`].
    pub unsafe fn run(
        &self,
        cuda: &Cuda<'_>,
        problem: &AttentionBackwardProblem,
        scratch: *mut u8,
    ) -> Result<()> {
        let (inputs, gradients) = (&problem.inputs.forward, &problem.gradients);
        let tokens = inputs.sequences.batch * inputs.sequences.tokens;
        // SAFETY: the caller's contract. Each stand-in has its gradient's shape. What they hold for
        // padding is never initialised, and the last kernel overwrites its copies with zeros.
        unsafe {
            let mut backward = self.params(cuda, problem, scratch)?;
            self.differentiate(cuda, inputs, &backward)?;
            for pair in [(&self.d_v, &gradients.v), (&self.d_channels, &gradients.log_decay)] {
                if let (Some(stand_in), Some(gradient)) = pair {
                    copy(cuda, &stand_in.at(scratch)?, gradient)?;
                }
            }
            if self.d_keys.is_some() {
                let results = [&gradients.q, &gradients.k].map(TensorParam::new);
                let params = KeysParams { backward, results, rows: inputs.sequences.batch as i64 };
                let keys = Step::keys();
                cuda.launch(&keys.kernel, &keys.on_warps(2 * tokens * inputs.key_heads), &params)?;
                backward = params.backward;
            }
            let per_token = |tensor: Option<Strided>| match tensor.map(|x| x.shape().len()) {
                Some(4) => TensorParam::new(&tensor),
                Some(3) => TensorParam::new(&tensor.map(|x| x.repeat_along_new_axis(3, 1))),
                _ => TensorParam::new(None),
            };
            let results =
                [gradients.q, gradients.k, gradients.v, gradients.log_decay, gradients.beta];
            let totals = self.sums.totals(problem)?;
            let head_sums = totals.of_heads(scratch);
            let params = FinishParams { backward, results: results.map(per_token), head_sums };
            let (finish, chunks) = (Step::finish(), self.slots.max(tokens.div_ceil(CHUNK_LEN)));
            let warps = (chunks * inputs.value_heads).div_ceil(FINISHED_CHUNKS);
            cuda.launch(&finish.kernel, &finish.on_warps(warps), &params)?;
            totals.add_up(cuda, scratch)
        }
    }
}
