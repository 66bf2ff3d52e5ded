//! The cuts of a long call into stretches of slots. `kernels/attention/backward/problem.cuh` explains them.

use std::ops::Range;

use chunkwise_core::attention::AttentionInputs;
use chunkwise_core::{DType, Result, ScratchLayout, Strided, TensorSpec};

use super::params::CHUNK_LEN;
use crate::Facts;
use crate::heuristics::backward::{stretch_bytes, stretch_rows};

/// The places for a call's chunks, of which packed sequences may leave some empty.
pub(super) fn slots_of(inputs: &AttentionInputs) -> usize {
    let sequences = &inputs.sequences;
    match sequences.offsets {
        Some(_) if sequences.count == 0 => 0,
        Some(_) => sequences.tokens / CHUNK_LEN + sequences.count,
        None => sequences.batch * sequences.tokens.div_ceil(CHUNK_LEN),
    }
}

/// The bytes of one token's inputs.
fn token_bytes(inputs: &AttentionInputs) -> usize {
    let decay = inputs.decay.as_ref().filter(|x| x.per_channel).map(|decay| &decay.values);
    let bytes = |x: &Strided| x.shape()[2] * x.shape()[3] * x.dtype().size();
    [&inputs.q, &inputs.k, &inputs.v].into_iter().chain(decay).map(bytes).sum()
}

pub(super) struct Stretches {
    /// Of the whole call.
    slots: usize,
    /// Of each stretch but the last.
    pub slots_each: usize,
    /// The forward scan's state at each cut, and then two for the reverse scan's, which take turns.
    /// Each has two more rows, for `units.cu`. `None` where no sequence can cross a cut.
    states: Option<(TensorSpec, usize)>,
}

impl Stretches {
    /// For a call in which each slot takes `slot_bytes` of scratch memory.
    pub fn new(
        inputs: &AttentionInputs,
        slot_bytes: usize,
        facts: Facts,
        scratch: &mut ScratchLayout,
    ) -> Self {
        let (slots, row) = (slots_of(inputs), inputs.sequences.tokens.div_ceil(CHUNK_LEN));
        let most = (stretch_bytes(token_bytes(inputs), facts) / slot_bytes).max(1);
        // Cuts between rows need no states.
        let in_rows = inputs.sequences.offsets.is_none() && (1..=most).contains(&row);
        let unit = if in_rows { row } else { 1 };
        let rows = in_rows.then(|| stretch_rows(row * slot_bytes, inputs.value_heads, facts));
        let count = (slots / unit).div_ceil(rows.map_or(most, |rows| rows.min(most / row))).max(1);
        let states = (count > 1 && !in_rows).then(|| {
            let shape = [count + 1, inputs.value_heads, inputs.key_dim + 2, inputs.value_dim];
            let spec = TensorSpec::contiguous(&shape, DType::F32, inputs.v.device());
            let offset = scratch.reserve(spec.bytes());
            (spec, offset)
        });
        Self { slots, slots_each: (slots / unit).div_ceil(count) * unit, states }
    }

    pub fn count(&self) -> usize {
        self.slots.div_ceil(self.slots_each.max(1)).max(1)
    }

    /// The stretches whose last state a first forward scan has to find.
    pub fn marked(&self) -> Range<usize> {
        0..self.states.as_ref().map_or(0, |_| self.count() - 1)
    }

    pub fn slots(&self, stretch: usize) -> Range<usize> {
        stretch * self.slots_each..self.slots.min((stretch + 1) * self.slots_each)
    }

    /// The state of the forward scan and that of the reverse one at the start of a stretch, as
    /// `[1, HV, K + 2, V]`, if a sequence may cross there.
    pub fn states_before(&self, stretch: usize, scratch: *mut u8) -> Result<[Option<Strided>; 2]> {
        let states = self.states.as_ref().filter(|_| (1..self.count()).contains(&stretch));
        let Some((spec, offset)) = states else { return Ok([None; 2]) };
        let all = spec.at(scratch.wrapping_add(*offset))?;
        let [forward, reverse] = [stretch - 1, self.count() - 1 + stretch % 2];
        Ok([Some(all.narrow(0, forward, 1)?), Some(all.narrow(0, reverse, 1)?)])
    }
}
