//! The scratch memory of a backward pass, and its description to the kernels.

use chunkwise_core::attention::AttentionBackwardProblem;
use chunkwise_core::{DType, Result, ScratchLayout, Strided};

use super::kernels::TF32_CHANNELS;
use super::params::{
    CHUNK_LEN, ListsParam, PARTIAL_BYTES, Params, RECORD_BYTES, ScanParam, TILE_BYTES, TILE_COLUMNS,
};
use super::tiled::{SLICE_CHANNELS, Tiled, is_readable, is_unfit};
use crate::attention::params::ProblemParam;
use crate::attention::rows::{is_mappable, map_chunks, map_rows};
use crate::copy::{AlignedCopy, AlignedTensor, Source, copy};
use crate::params::TensorParam;
use crate::{Cuda, TensorMap};

/// Whole tensors that stand in for those which the tiled kernels cannot read or write in place.
#[derive(Default)]
pub(super) struct StandIns {
    /// Of q, k, v, the output's gradient, and a decay per channel.
    sources: Vec<Source>,
    d_v: Option<AlignedTensor>,
    d_channels: Option<AlignedTensor>,
}

impl StandIns {
    pub fn new(
        problem: &AttentionBackwardProblem,
        tiled: &Tiled,
        scratch: &mut ScratchLayout,
    ) -> Self {
        let (inputs, gradients) = (&problem.inputs.forward, &problem.gradients);
        let dtype = inputs.v.dtype();
        let decay = inputs.decay.filter(|x| x.per_channel).map(|decay| decay.values);
        // An f16 decay would lose bits as bf16.
        let decay =
            decay.map(|x| (x, if x.dtype() == DType::BF16 { DType::BF16 } else { DType::F32 }));
        let key_type = if tiled.rounds_keys { DType::F32 } else { dtype };
        let sources = [
            (inputs.q, key_type),
            (inputs.k, key_type),
            (inputs.v, dtype),
            (problem.inputs.d_out, dtype),
        ];
        let source = |(tensor, dtype)| match is_readable(&tensor, dtype) {
            true => Source::InPlace,
            false => Source::Copied(AlignedCopy::converted(tensor, dtype, scratch)),
        };
        let sources = sources.into_iter().chain(decay).map(source).collect();
        let mut like = |(x, dtype): (Strided, DType)| {
            AlignedTensor::new(x.shape(), dtype, x.device(), scratch)
        };
        let lacks_d_v =
            (gradients.v.is_none() && !tiled.is_scaled()) || is_unfit(gradients.v, dtype);
        Self {
            sources,
            d_v: lacks_d_v.then_some((inputs.v, dtype)).map(&mut like),
            d_channels: decay.filter(|x| is_unfit(gradients.log_decay, x.1)).map(like),
        }
    }

    pub fn copied(&self) -> impl Iterator<Item = &'static str> {
        let named = ["q", "k", "v", "d_out", "log_decay"].into_iter().zip(&self.sources);
        named.filter(|x| x.1.is_copied()).map(|x| x.0)
    }

    /// Queues the copies of the inputs, and returns the problem with every stand-in in its place.
    ///
    /// # Safety
    /// The problem's tensors are alive, and `scratch` is the memory of the layout that `new` was given.
    pub unsafe fn enter(
        &self,
        cuda: &Cuda<'_>,
        problem: &AttentionBackwardProblem,
        scratch: *mut u8,
    ) -> Result<AttentionBackwardProblem> {
        let mut problem = *problem;
        let (inputs, gradients) = (&mut problem.inputs, &mut problem.gradients);
        let forward = &mut inputs.forward;
        let tensors = [&mut forward.q, &mut forward.k, &mut forward.v, &mut inputs.d_out];
        let tensors = tensors.into_iter().chain(forward.decay.as_mut().map(|x| &mut x.values));
        for (tensor, source) in tensors.zip(&self.sources) {
            // SAFETY: the caller's contract.
            *tensor = unsafe { source.get(cuda, tensor, scratch)? };
        }
        gradients.v = located(&self.d_v, scratch)?.or(gradients.v);
        gradients.log_decay = located(&self.d_channels, scratch)?.or(gradients.log_decay);
        Ok(problem)
    }

    /// Queues the copies of the gradients to the caller's tensors. What a stand-in holds for padding
    /// is never initialised.
    ///
    /// # Safety
    /// As for [`StandIns::enter`].
    pub unsafe fn leave(
        &self,
        cuda: &Cuda<'_>,
        problem: &AttentionBackwardProblem,
        scratch: *mut u8,
    ) -> Result<()> {
        let gradients = &problem.gradients;
        for pair in [(&self.d_v, &gradients.v), (&self.d_channels, &gradients.log_decay)] {
            if let (Some(stand_in), Some(gradient)) = pair {
                // SAFETY: the caller's contract, and each stand-in has its gradient's shape.
                unsafe { copy(cuda, &stand_in.at(scratch)?, gradient)? };
            }
        }
        Ok(())
    }
}

fn located(tensor: &Option<AlignedTensor>, scratch: *mut u8) -> Result<Option<Strided>> {
    tensor.as_ref().map(|x| x.at(scratch)).transpose()
}

/// The states that the scans store.
enum States {
    /// `[arrays, slots * HV, V, K]`, padded. The arrays are those of the reverse and the forward scan, and
    /// then the low parts of both, as far as they are needed.
    Tiled(AlignedTensor),
    /// The offsets for each direction.
    Tf32([usize; 2]),
}

/// What the kernels keep for each slot of a stretch.
pub(super) struct Arrays {
    states: States,
    records: usize,
    decayed: usize,
    partials: usize,
    partials_per_head: usize,
    /// W, where a tiled scan keeps it.
    written: Option<AlignedTensor>,
    /// dv in its units, for f16 inputs.
    scaled_d_v: Option<AlignedTensor>,
    /// q and k, where they are rounded from f32.
    keys: [Option<AlignedTensor>; 2],
    /// Each value head's dq and dk, where `keys.cu` has to finish them.
    d_keys: [Option<AlignedTensor>; 2],
    uses_tma: bool,
}

impl Arrays {
    /// For the `tiled` kernels, or else for those in f32's accuracy.
    pub fn new(
        problem: &AttentionBackwardProblem,
        tiled: Option<&Tiled>,
        slots: usize,
        scratch: &mut ScratchLayout,
    ) -> Self {
        let inputs = &problem.inputs.forward;
        let (heads, key_dim, value_dim) = (inputs.value_heads, inputs.key_dim, inputs.value_dim);
        let key_tiles = key_dim.div_ceil(TILE_COLUMNS);
        let per_channel = inputs.decay.is_some_and(|decay| decay.per_channel);
        let mut rows = |heads: usize, columns: usize, wanted: bool| {
            let (shape, dtype) =
                ([slots, CHUNK_LEN, heads, columns], Self::share_type(problem, tiled));
            wanted.then(|| AlignedTensor::new(&shape, dtype, inputs.v.device(), scratch))
        };
        let written =
            rows(heads, value_dim, inputs.rule.is_delta() && tiled.is_some_and(|x| !x.sweeps));
        let scaled_d_v = rows(heads, value_dim, tiled.is_some_and(Tiled::is_scaled));
        let keys =
            [(); 2].map(|()| rows(inputs.key_heads, key_dim, tiled.is_some_and(|x| x.rounds_keys)));
        let d_keys = [(); 2].map(|()| rows(heads, key_dim, tiled.is_none_or(|x| x.splits_keys)));
        let (states, partials_per_head) = match tiled {
            Some(tiled) => {
                let arrays = if tiled.sweeps { 1 } else { 2 << u32::from(tiled.refines) };
                let [rows, columns] = tiled.state_shape(inputs);
                let (shape, v) = ([arrays, slots * heads, rows, columns], &inputs.v);
                let per_slice = if per_channel { 1 } else { SLICE_CHANNELS / TILE_COLUMNS };
                (
                    States::Tiled(AlignedTensor::new(&shape, v.dtype(), v.device(), scratch)),
                    per_slice * key_dim.div_ceil(SLICE_CHANNELS),
                )
            }
            None => {
                // `KeptLayout` of `tf32/scratch.cuh`.
                let channels = key_dim.next_multiple_of(TF32_CHANNELS);
                let bytes = |rows: usize| rows * value_dim.next_multiple_of(16) * size_of::<f32>();
                let array = |chunks| {
                    scratch.reserve(
                        (slots * heads).saturating_mul(bytes(channels + chunks * CHUNK_LEN)),
                    )
                };
                (States::Tf32([1, 2].map(array)), channels / 32)
            }
        };
        let mut array = |bytes: usize, wanted: bool| {
            scratch.reserve((slots * heads).saturating_mul(if wanted { bytes } else { 0 }))
        };
        Self {
            states,
            records: array(RECORD_BYTES, tiled.is_some()),
            decayed: array(3 * key_tiles * TILE_BYTES, tiled.is_some() && per_channel),
            partials: array(partials_per_head * PARTIAL_BYTES, true),
            partials_per_head,
            written,
            scaled_d_v,
            keys,
            d_keys,
            uses_tma: tiled.is_some_and(Tiled::uses_tma),
        }
    }

    /// The type of the rows that the kernels keep, such as the value heads' shares of dq and dk.
    pub fn share_type(problem: &AttentionBackwardProblem, tiled: Option<&Tiled>) -> DType {
        tiled.map_or(DType::F32, |_| problem.inputs.forward.v.dtype())
    }

    /// The parameters of an empty stretch, for a problem whose stand-ins are in their places.
    pub fn params(
        &self,
        cuda: &Cuda<'_>,
        problem: &AttentionBackwardProblem,
        scratch: *mut u8,
    ) -> Result<Params> {
        let (inputs, gradients) = (&problem.inputs, &problem.gradients);
        let mut forward = inputs.forward;
        let wide_keys = [&forward.q, &forward.k].map(TensorParam::new);
        forward.q = located(&self.keys[0], scratch)?.unwrap_or(forward.q);
        forward.k = located(&self.keys[1], scratch)?.unwrap_or(forward.k);
        let d_v = located(&self.scaled_d_v, scratch)?.or(gradients.v);
        let splits_keys = self.d_keys[0].is_some();
        let d_q = located(&self.d_keys[0], scratch)?.or(gradients.q);
        let d_k = located(&self.d_keys[1], scratch)?.or(gradients.k);
        let written = located(&self.written, scratch)?.unwrap_or(forward.v);
        let gate = forward.decay.filter(|x| x.per_channel).map(|decay| decay.values);
        let [q, k, v, d_out] = [forward.q, forward.k, forward.v, inputs.d_out].map(Some);
        let read = [q, k, gate, v, d_out, Some(written), d_v];
        let by_slot =
            [&self.keys[0], &self.keys[1], &None, &None, &None, &self.written, &self.scaled_d_v];
        let mapped = self.uses_tma && read.iter().flatten().all(is_mappable);
        let mut maps = [TensorMap([0; 16]); 7];
        for (map, tensor) in maps.iter_mut().zip(&read) {
            if let Some(tensor) = tensor.as_ref().filter(|_| mapped) {
                *map = map_chunks(cuda, tensor)?;
            }
        }
        let mut state_maps = [TensorMap([0; 16]); 2];
        let [states, low_parts] = match &self.states {
            States::Tiled(states) => {
                let all = states.at(scratch)?;
                if self.uses_tma && is_mappable(&all) {
                    let by_rows = all.transpose(1, 2)?;
                    state_maps = [map_chunks(cuda, &by_rows)?, map_rows(cuda, &by_rows, 16)?];
                }
                let array = |index: usize| {
                    all.data().wrapping_add(index * all.strides()[0] * all.dtype().size())
                };
                [[1, 0].map(array), [3, 2].map(array)]
            }
            States::Tf32(offsets) => {
                [offsets.map(|x| scratch.wrapping_add(x)), [std::ptr::null_mut(); 2]]
            }
        };
        let scan =
            |direction: usize, [first, last, values, results]: [Option<Strided>; 4]| ScanParam {
                first_state: TensorParam::new(&first),
                last_state: TensorParam::new(&last),
                entering: TensorParam::new(None),
                leaving: TensorParam::new(None),
                values: TensorParam::new(&values),
                results: TensorParam::new(&results),
                states: states[direction],
                low_parts: low_parts[direction],
            };
        Ok(Params {
            maps,
            state_maps,
            problem: ProblemParam::new(cuda, &forward, None),
            scans: [
                scan(0, [forward.states.source, None, v, Some(written)]),
                scan(1, [inputs.d_final_state, gradients.state, d_out, d_v]),
            ],
            d_keys: [&d_q, &d_k].map(TensorParam::new),
            d_channels: TensorParam::new(&gate.and(gradients.log_decay)),
            wide_keys,
            d_values: TensorParam::new(&gradients.v),
            lists: ListsParam::default(),
            records: scratch.wrapping_add(self.records),
            decayed: scratch.wrapping_add(self.decayed),
            partials: scratch.wrapping_add(self.partials),
            bias_sums: std::ptr::null_mut(),
            earlier_slots: 0,
            slots: 0,
            partials_per_head: self.partials_per_head as i32,
            heads_per_task: if splits_keys { 1 } else { forward.value_heads / forward.key_heads }
                as i32,
            by_slot: by_slot.iter().rfold(0, |bits, tensor| 2 * bits + u32::from(tensor.is_some())),
            per_channel: gate.is_some(),
            projects: !splits_keys && forward.norm_eps.is_some(),
            mapped,
            marks: false,
            chooses: false,
            splits_keys,
        })
    }
}
