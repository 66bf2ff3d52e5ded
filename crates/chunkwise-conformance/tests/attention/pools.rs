//! States in a server's pool.

use chunkwise_conformance::{
    Array, Form, Layout, Random, Target, Tensor, assert_close, assert_same_bits, rounded,
};
use chunkwise_core::DType::{BF16, F32, I64};
use chunkwise_core::{Pool, State};

use crate::case::Case;
use crate::recipe::{Decay, Recipe};

const SLOTS: usize = 9;

/// A pool's tables. `write` and `after` have the same number of entries for each sequence.
#[derive(Clone, Default)]
pub struct Tables {
    pub read: Option<Vec<i64>>,
    pub write: Option<Vec<i64>>,
    pub after: Option<Vec<i64>>,
    pub null_slot: Option<i64>,
}

impl Tables {
    fn slot(&self, index: i64) -> Option<usize> {
        usize::try_from(index).ok().filter(|&slot| slot < SLOTS && Some(index) != self.null_slot)
    }

    /// The output, and the pool as it is left.
    pub fn run(&self, case: &Case, target: &Target, slots: &Array) -> (Array, Array) {
        let sequences = case.call.state_shape()[0];
        let [read, write, after] = [&self.read, &self.write, &self.after].map(|table| {
            table.as_ref().map(|table| {
                let shape = [sequences, table.len() / sequences];
                target.indices(table, &shape[..shape[1].min(2)], case.index_type)
            })
        });
        let mut states = case.state.put(target, slots);
        let mut pool = Pool::new(states.view_mut());
        [pool.read, pool.write, pool.after] =
            [&read, &write, &after].map(|table| table.as_ref().map(Tensor::view));
        pool.null_slot = self.null_slot.unwrap_or(-1);
        (case.run_with(target, Some(State::Pool(pool)), None).0, states.read())
    }

    /// Requires the reference's output and stores, and that other slots keep their bits. Slots that
    /// are not read hold NaN.
    pub fn check(&self, case: &Case, target: &Target) -> Array {
        let shape @ [sequences, heads, key_dim, value_dim] = case.call.state_shape();
        let read = self.read.clone().unwrap_or_else(|| (0..sequences as i64).collect());
        let write = self.write.as_ref().unwrap_or(&read);
        let stores = write.len() / sequences;

        let mut start = rounded(&Random::new(4).normal(&shape), case.state.dtype);
        let mut before = Array::full(&[SLOTS, heads, key_dim, value_dim], f64::NAN);
        for (sequence, &index) in read.iter().enumerate() {
            match self.slot(index) {
                Some(slot) => before.at_mut(&[slot]).copy_from_slice(start.at(&[sequence])),
                None => start.at_mut(&[sequence]).fill(0.0),
            }
        }
        for (sequence, slot) in
            read.iter().enumerate().filter_map(|(n, &x)| Some((n, self.slot(x)?)))
        {
            start.at_mut(&[sequence]).copy_from_slice(before.at(&[slot]));
        }
        let (out, mut left) = self.run(case, target, &before);

        let mut reference = case.reference();
        reference.state = Some(start);
        let is_padding = |n: usize| {
            let mut indices = write[n * stores..][..stores].iter().chain([&read[n]]);
            indices.all(|&index| self.slot(index).is_none())
        };
        let (expected, _) = reference.forward_for(|n| if is_padding(n) { 0 } else { usize::MAX });
        assert_close("output", &out, &expected, case.tolerance(&case.out));
        for (entry, &index) in write.iter().enumerate() {
            let Some(slot) = self.slot(index) else { continue };
            let sequence = entry / stores;
            let after = self.after.as_ref().map_or(usize::MAX, |x| x[entry].max(0) as usize);
            let (_, states) = reference.forward_for(|n| if n == sequence { after } else { 0 });
            let (actual, expected) =
                (left.slice(0, slot..slot + 1), states.slice(0, sequence..sequence + 1));
            assert_close(&format!("slot {slot}"), &actual, &expected, case.tolerance(&case.state));
            left.at_mut(&[slot]).copy_from_slice(before.at(&[slot]));
        }
        assert_same_bits("the slots that are not written", &left, &before);
        out
    }
}

/// Three sequences: prefill beside decode, decode alone, a few draft tokens, and small variants.
fn three_sequences() -> [Case; 5] {
    let recipe = Recipe { heads: [1, 1], ..Recipe::default() };
    let small =
        Recipe { dtype: F32, dims: [20, 36], decay: Decay::PerChannel, ..Recipe::default() };
    [
        recipe.clone().packed(&[130, 1, 70], 2).draw(),
        Recipe { batch: 3, tokens: 1, ..Recipe::default() }.draw(),
        Recipe { batch: 3, tokens: 4, fused: true, ..recipe }.draw(),
        small.clone().packed(&[70, 0, 3], 0).draw(),
        small.packed(&[2, 0, 5], 1).draw(),
    ]
}

pub fn a_pool_in_place(target: &Target) {
    for mut case in three_sequences() {
        Tables::default().check(&case, target);
        let tables = Tables { read: Some(vec![7, 0, 3]), ..Tables::default() };
        case.state.layout = Layout::dense().transposed(2, 3).padded(0, 64);
        tables.check(&case, target);
        (case.state, case.index_type) = (Form::dense(BF16), I64);
        tables.check(&case, target);
    }
}

/// Enough heads that a GPU takes the drafts on tensor cores. One row is longer than their chunks.
pub fn drafts_store_after_any_token(target: &Target) {
    let heads = if target.is_emulated() || target.is_cpu() { [1, 2] } else { [8, 32] };
    let recipe = Recipe { heads, fused: true, ..Recipe::default() };
    let other = Recipe { dtype: F32, dims: [20, 36], decay: Decay::PerChannel, ..recipe.clone() };
    for (recipe, layout) in [(recipe, Layout::dense().transposed(2, 3)), (other, Layout::dense())] {
        let mut case = recipe.packed(&[8, 3, 11], 1).draw();
        case.state.layout = layout;
        case.final_state = Some(case.state.clone());
        let kernel = case.check(target).report.kernel;
        assert_eq!(kernel == "attention_decode_mma", !target.is_cpu(), "{kernel}");
        let write = Some(vec![1, 0, 2, 3, -1, 5, 8, 7, 6]);
        let after = Some(vec![0, 5, 8, 1, 2, 9, 11, 8, 9]);
        Tables { read: Some(vec![0, -1, 6]), write, after, null_slot: None }.check(&case, target);
    }
}

/// A GPU splits it, and then the last segment writes the slot that the first starts from.
pub fn a_long_sequence_in_place(target: &Target) {
    let recipe = Recipe { tokens: 2900, heads: [1, 1], dims: [100, 100], ..Recipe::default() };
    Tables::default().check(&recipe.draw(), &target.with_sm_count(12));
}

pub fn a_pool_with_null_slots(target: &Target) {
    for case in three_sequences() {
        // Padding, a fresh sequence, and one that only reads.
        let (read, write) = (Some(vec![0, -1, 4]), Some(vec![-3, 2, 0]));
        Tables { read, write, null_slot: Some(0), after: None }.check(&case, target);
        // Two sequences continue one prefix.
        let (read, write) = (Some(vec![5, 1, 5]), Some(vec![8, 1, 0]));
        Tables { read, write, ..Tables::default() }.check(&case, target);
    }
}

pub fn checkpoints_at_any_position(target: &Target) {
    for case in three_sequences() {
        let read = Some(vec![0, 3, 6]);
        let write = Some(vec![1, 0, 2, 4, 5, -1, 8, 7, 6]);
        let after = Some(vec![64, 37, 1000, 0, 1, 1, 69, 2, 2]);
        Tables { read: read.clone(), write, after, null_slot: None }.check(&case, target);
        Tables { read, after: Some(vec![3, 0, 1]), ..Tables::default() }.check(&case, target);
    }
}

pub fn stores_leave_the_output_bits_alone(target: &Target) {
    for mut case in three_sequences() {
        case.out.dtype = F32;
        let stores = |write: [i64; 3], after: [i64; 3]| {
            let [read, write, after] = [[0, 1, 2], write, after].map(|x| Some(x.to_vec()));
            Tables { read, write, after, null_slot: None }.check(&case, target)
        };
        let verified = stores([-1; 3], [0; 3]);
        assert_same_bits("output", &stores([0, 1, 2], [37, 0, 2]), &verified);
        assert_same_bits("output", &stores([0, 5, 2], [1000; 3]), &verified);
    }
}

/// The CPU refuses such slots, which the public crate's tests cover.
pub fn slots_out_of_range_are_null(target: &Target) {
    if target.is_cpu() {
        return;
    }
    for mut case in three_sequences() {
        case.index_type = I64;
        let (read, write) = (Some(vec![9, 1 << 32, 2]), Some(vec![1, i64::MAX, (1 << 32) + 3]));
        let tables = Tables { read, write, after: Some(vec![-4, 1, 1]), null_slot: None };
        target.assert_reports("for sequence", || tables.check(&case, target));
    }
}
