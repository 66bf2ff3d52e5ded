//! A few tokens a sequence.

use chunkwise_conformance::{Form, Layout, Target, assert_same_bits};
use chunkwise_core::DType::{BF16, F16, F32, I32, I64};

use crate::case::Case;
use crate::recipe::{DECAYS, Decay, Recipe};

fn keys_dense() -> Layout {
    Layout::dense().transposed(2, 3)
}

#[track_caller]
fn check_tuned(case: &Case, target: &Target) {
    let report = case.check(target).report;
    assert!(report.tuned && report.copied.is_empty(), "{report:?}");
}

pub fn decode_steps(target: &Target) {
    for (decay, tokens) in DECAYS.into_iter().zip([2, 8, 1, 1]) {
        for (dtype, delta) in [(BF16, true), (F32, false)] {
            let recipe = Recipe { batch: 2, tokens, decay, dtype, delta, ..Recipe::default() };
            let mut case = Recipe { fused: true, ..recipe }.draw();
            check_tuned(&case, target);
            case.state.layout = keys_dense();
            case.final_state = Some(case.state.clone());
            check_tuned(&case, target);
        }
    }
}

pub fn decoding_changes_a_state_s_type_and_orientation(target: &Target) {
    for (dims, start, end) in [
        ([96, 44], Form { dtype: BF16, layout: keys_dense() }, Form::dense(F32)),
        ([252, 36], Form::dense(F32), Form { dtype: F16, layout: keys_dense().padded(3, 4) }),
    ] {
        let recipe = Recipe { tokens: 3, dims, decay: Decay::PerChannel, ..Recipe::default() };
        let mut case = Recipe { fused: true, heads: [2, 6], ..recipe }.draw();
        case.call.gate.as_mut().unwrap().lower_bound = Some(-5.0);
        (case.state, case.final_state) = (start, Some(end));
        case.k.layout = Layout::dense().transposed(1, 3).offset(1);
        // The CPU reads such a k one element at a time.
        let report = case.check(target).report;
        assert!(report.tuned != target.is_cpu() && report.copied.is_empty(), "{report:?}");
    }
}

fn packed_drafts() -> Case {
    Recipe { dims: [20, 36], ..Recipe::default() }.packed(&[1, 0, 11], 5).draw()
}

pub fn packed_decoding_keeps_sequences_apart(target: &Target) {
    let mut case = packed_drafts();
    let clean = case.check(target).out;
    for token in [0, 12] {
        case.call.k.at_mut(&[0, token]).fill(f64::NAN);
    }
    assert_same_bits("output", &case.run(target).out.slice(1, 1..17), &clean.slice(1, 1..17));
}

pub fn decoding_clamps_offsets_out_of_range(target: &Target) {
    if target.is_cpu() {
        return;
    }
    for (index_type, far) in [(I32, 1 << 30), (I64, 1 << 32), (I64, 1 << 31)] {
        let mut case = Case { index_type, ..packed_drafts() };
        case.call.cu_seqlens = Some(vec![4, 5, 9, 13]);
        target.assert_reports("got 4 at position 0", || case.check(target));
        case.call.cu_seqlens = Some(vec![0, 1, 17, 17]);
        case.raw_offsets = Some(vec![-far, 1, 18, far]);
        target.assert_reports(&format!("got -{far} at position 0"), || case.check(target));
        // Offsets that fall have no right answer, but must stay inside the tensors and end.
        case.raw_offsets = Some(vec![0, far, -far, 9]);
        target.assert_reports(&format!("got {far} at position 1"), || case.run(target));
    }
}

/// A GPU gives each kind to its own kernel. There are more sequences than a warp has lanes.
pub fn many_short_sequences_beside_long_ones(target: &Target) {
    let mut lengths = [1; 70];
    for (sequence, len) in [(0, 0), (2, 9), (3, 8), (40, 200), (41, 30), (69, 12)] {
        lengths[sequence] = len;
    }
    let recipe = Recipe { heads: [1, 1], dims: [40, 24], ..Recipe::default() };
    let gla = Recipe { decay: Decay::PerChannel, delta: false, ..recipe.clone() };
    for recipe in [gla.clone(), Recipe { dtype: F32, ..recipe }] {
        recipe.packed(&lengths, 3).draw().check(target);
    }
    // None is long, and then one is long enough to be split.
    gla.clone().packed(&[4; 30], 0).draw().check(target);
    let lengths = [&[1; 200][..], &[1700], &[2; 100]].concat();
    gla.packed(&lengths, 0).draw().check(&target.with_sm_count(12));
}
