//! Calls that a GPU splits over time, or whose states it hands from block to block.

use chunkwise_conformance::{Array, Target, assert_same_bits};
use chunkwise_core::DType;

use crate::case::Case;
use crate::isolation::per_token;
use crate::pools::Tables;
use crate::recipe::{Decay, Recipe};

const TOKENS: usize = 1800;

/// A sequence whose second head forgets quickly, except in one stretch of its tokens. Its first head
/// hardly forgets, so a split call has pieces with a shortcut and runs of pieces without one.
fn fast_and_slow(recipe: Recipe) -> Case {
    let mut case = Recipe { tokens: recipe.tokens.max(TOKENS), ..recipe }.draw();
    let call = &mut case.call;
    let rate = |at: &[usize]| if at[2] == 0 || (500..1100).contains(&at[1]) { -1e-3 } else { -0.3 };
    call.log_decay = call.log_decay.as_ref().map(|x| Array::from_fn(x.shape(), rate));
    call.beta = call.beta.as_ref().map(|x| x.map(|x| x / 8.0));
    call.norm_eps = Some(1e-6);
    case
}

pub fn shortcuts_keep_all_history_that_counts(target: &Target) {
    let target = &target.with_sm_count(16);
    let small = Recipe { dims: [40, 24], ..Recipe::default() };
    let per_channel = Recipe { decay: Decay::PerChannel, ..small.clone() };
    // The kernel for full heads is faster, so only a longer sequence is worth a split.
    let full = Recipe { tokens: 3300, ..Recipe::default() };
    let wide = Recipe { dims: [136, 24], ..small.clone() };
    for recipe in [full, per_channel, wide, Recipe { delta: false, ..small }] {
        let mut case = fast_and_slow(recipe);
        // One channel of the fast head is slow for a while too.
        if let Some(decay) = case.call.log_decay.as_mut().filter(|x| x.shape().len() == 4) {
            (1100..1500).for_each(|token| decay.at_mut(&[0, token, 1])[7] = -1e-3);
        }
        case.check_split(target);
    }
}

/// There are more summaries than SMs, so those without a shortcut are cut.
pub fn summaries_are_handed_off(target: &Target) {
    let target = &target.with_sm_count(12);
    fast_and_slow(Recipe { heads: [1, 3], tokens: 4200, ..Recipe::default() }).check_split(target);
}

/// The tokens after the change make the slow head fast and the fast head slow.
pub fn a_shortcut_depends_on_no_later_token(target: &Target) {
    let (target, cut) = (&target.with_sm_count(16), 1000);
    let mut case = fast_and_slow(Recipe { dims: [40, 24], ..Recipe::default() });
    let before = case.run(target).out;
    let decay = case.call.log_decay.as_mut().unwrap();
    (cut..TOKENS).for_each(|token| decay.at_mut(&[0, token]).copy_from_slice(&[-0.3, -1e-3]));
    let after = case.check(target).out;
    assert_same_bits("output", &after.slice(1, 0..cut), &before.slice(1, 0..cut));
}

pub fn a_split_sequence_makes_its_checkpoints(target: &Target) {
    let target = &target.with_sm_count(16);
    let mut case = fast_and_slow(Recipe { dims: [40, 24], ..Recipe::default() });
    let stores = |case: &Case, write: &[i64], after: &[i64]| {
        let [read, write, after] = [&[2], write, after].map(|x| Some(x.to_vec()));
        Tables { read, write, after, null_slot: None }.check(case, target)
    };
    let out = stores(&case, &[0, 1, 2, 3, 4, 5], &[0, 256, 449, 896, 1799, 1800]);
    assert_same_bits("output", &stores(&case, &[-1], &[0]), &out);
    if !target.is_cpu() {
        case.batch_invariant = true;
        assert_ne!(stores(&case, &[-1], &[0]).values(), out.values(), "the call was not split");
    }
}

/// There are more heads than SMs, so most are cut, each at another token.
pub fn a_hand_off_changes_no_bit(target: &Target) {
    let heads = if target.is_emulated() || target.is_cpu() { 2 } else { 70 };
    let mut case = Recipe { heads: [1, heads], ..Recipe::default() }.packed(&[330, 300], 0).draw();
    case.batch_invariant = true;
    let [read, write, after] =
        [&[0, 1][..], &[0, 2, 3, 4, 5, 1], &[330, 128, 70, 64, 192, 300]].map(|x| Some(x.to_vec()));
    Tables { read, write, after, null_slot: None }.check(&case, target);
    let together = case.run(target).out;
    per_token(&mut case.call).for_each(|values| *values = values.slice(1, 0..330));
    case.call.state = case.call.state.map(|state| state.slice(0, 0..1));
    case.call.cu_seqlens = None;
    assert_same_bits("output", &case.run(target).out, &together.slice(1, 0..330));
}

/// With SMs to spare, two blocks share a head's columns.
pub fn half_a_slice_has_the_bits_of_a_whole_one(target: &Target) {
    let [roomy, full] = [8, 3].map(|sm_count| target.with_sm_count(sm_count));
    let fused = Recipe { fused: true, ..Recipe::default() };
    let f16 = Recipe { dtype: DType::F16, ..fused.clone() };
    for recipe in [fused, f16, Recipe::default(), Recipe { delta: false, ..Recipe::default() }] {
        let mut case = recipe.packed(&[470, 70], 3).draw();
        case.batch_invariant = true;
        let [read, write, after] =
            [&[0, 1][..], &[0, 2, 3, 1], &[470, 100, 64, 70]].map(|x| Some(x.to_vec()));
        let halves = Tables { read, write, after, null_slot: None }.check(&case, &roomy);
        let [read, write] = [&[0, 1], &[0, 1]].map(|x| Some(x.to_vec()));
        let whole = Tables { read, write, ..Tables::default() }.check(&case, &full);
        assert_same_bits("output", &halves, &whole);
    }
}

/// A graph's tables, in which a prompt, a few decoding rows and a fork lie among many spare rows.
pub fn rows_among_spare_ones_all_run(target: &Target) {
    let rows = if target.is_emulated() || target.is_cpu() { 90 } else { 700 };
    for (drafts, prompt) in [(1, 9 * rows), (4, rows)] {
        let (mut lengths, mut read) = (vec![0; rows], vec![-1; rows]);
        for (slot, (row, len)) in
            [(0, drafts), (1, prompt), (45, drafts), (rows - 1, 1)].into_iter().enumerate()
        {
            (lengths[row], read[row]) = (len, slot as i64);
        }
        let mut write = read.clone();
        (read[60], write[60]) = (7, 8);
        let recipe = Recipe { dims: [32, 32], ..Recipe::default() };
        let tables = Tables { read: Some(read), write: Some(write), ..Tables::default() };
        tables.check(&recipe.packed(&lengths, 3).draw(), target);
    }
}
