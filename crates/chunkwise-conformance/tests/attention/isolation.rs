//! What must not influence what.

use chunkwise_conformance::{Array, Target, assert_same_bits};
use chunkwise_core::DType::{F16, F32, I32, I64};
use chunkwise_core::attention::AttentionForm::{Chunked, Recurrent};
use chunkwise_reference::attention::Attention;

use crate::recipe::{Decay, Recipe};

fn variants() -> [Recipe; 5] {
    let small = Recipe { dtype: F32, dims: [40, 24], ..Recipe::default() };
    [
        Recipe::default(),
        Recipe { dtype: F16, fused: true, ..Recipe::default() },
        Recipe { decay: Decay::PerChannel, ..small.clone() },
        Recipe { delta: false, ..small },
        Recipe { decay: Decay::PerChannel, fused: true, ..Recipe::default() },
    ]
}

pub fn per_token(call: &mut Attention) -> impl Iterator<Item = &mut Array> {
    [&mut call.q, &mut call.k, &mut call.v]
        .into_iter()
        .chain(&mut call.log_decay)
        .chain(&mut call.beta)
}

pub fn a_nan_stays_in_its_sequence(target: &Target) {
    for recipe in variants() {
        let mut case = recipe.packed(&[70, 30, 66], 20).draw();
        let clean = case.check(target);
        for values in per_token(&mut case.call) {
            (70..100).chain(166..186).for_each(|token| values.at_mut(&[0, token]).fill(f64::NAN));
        }
        case.call.state.as_mut().unwrap().at_mut(&[1]).fill(f64::NAN);
        let dirty = case.run(target);
        assert!(dirty.out.slice(1, 70..100).values().iter().all(|x| x.is_nan()));
        for (sequence, tokens) in [(0, 0..70), (2, 100..186)] {
            let [a, b] = [&dirty, &clean].map(|x| x.out.slice(1, tokens.clone()));
            assert_same_bits("output", &a, &b);
            let states = [&dirty, &clean].map(|x| x.state.as_ref().unwrap());
            let [a, b] = states.map(|x| x.slice(0, sequence..sequence + 1));
            assert_same_bits("state", &a, &b);
        }
    }
}

pub fn later_tokens_leave_earlier_bits_alone(target: &Target) {
    for recipe in variants() {
        let mut case = recipe.draw();
        case.out.dtype = if recipe.fused { F32 } else { recipe.dtype };
        let (before, mut other) = (case.run(target).out, Recipe { seed: 2, ..recipe }.draw().call);
        other.v = other.v.map(|x| x * 100.0);
        other.log_decay = other.log_decay.map(|x| x.map(|x| x * 300.0));
        for cut in [101, 7] {
            for (values, other) in per_token(&mut case.call).zip(per_token(&mut other)) {
                (cut..130).for_each(|t| values.at_mut(&[0, t]).copy_from_slice(other.at(&[0, t])));
            }
            let after = case.run(target).out;
            assert_same_bits("output", &after.slice(1, 0..cut), &before.slice(1, 0..cut));
            assert_ne!(after.at(&[0, cut]), before.at(&[0, cut]));
        }
    }
}

/// Without the norm, Hopper solves a chunk in f16 up to its first key that is longer than 1.
pub fn long_keys_leave_earlier_bits_alone(target: &Target) {
    let mut case = Recipe { heads: [1, 1], ..Recipe::default() }.draw();
    let before = case.check(target).out;
    for (token, length) in [(127, 1.3), (101, 1e7), (80, 30.0), (64, 1e3), (9, 1e7)] {
        let call = &mut case.call;
        call.k.at_mut(&[0, token]).iter_mut().for_each(|x| *x *= length);
        call.beta.as_mut().unwrap().at_mut(&[0, token])[0] /= length * length;
        let after = case.check(target).out;
        assert_same_bits("output", &after.slice(1, 0..token), &before.slice(1, 0..token));
    }
}

pub fn same_bits_under_any_schedule(target: &Target) {
    let [model, _, per_channel, ..] = variants();
    let long = Recipe { heads: [1, 1], tokens: 200, ..model.clone() };
    for recipe in [model.packed(&[130, 1, 70], 0), long, per_channel.packed(&[130, 2], 0)] {
        let case = recipe.draw();
        let first = case.run(target);
        for other in target.rescheduled() {
            let again = case.run(&other);
            assert_same_bits("output", &again.out, &first.out);
            assert_same_bits("state", &again.state.unwrap(), first.state.as_ref().unwrap());
        }
    }
}

pub fn batch_invariant_bits_ignore_the_neighbours(target: &Target) {
    for recipe in variants() {
        let mut packed = Recipe { heads: [1, 1], ..recipe }.packed(&[37, 1, 100, 8, 9], 0).draw();
        packed.batch_invariant = true;
        let together = packed.run(target);
        for (sequence, tokens) in [(1, 37..38), (2, 38..138), (3, 138..146), (4, 146..155)] {
            let mut case = packed.clone();
            per_token(&mut case.call).for_each(|values| *values = values.slice(1, tokens.clone()));
            case.call.state = case.call.state.map(|x| x.slice(0, sequence..sequence + 1));
            case.call.cu_seqlens = None;
            let alone = case.run(target);
            assert_same_bits("output", &alone.out, &together.out.slice(1, tokens));
            let state = together.state.as_ref().unwrap().slice(0, sequence..sequence + 1);
            assert_same_bits("state", &alone.state.unwrap(), &state);
        }
    }
}

pub fn a_named_form_survives_its_cuts(target: &Target) {
    for recipe in variants() {
        // Short pieces need no form to be computed as decoding is.
        for (form, piece_form, cuts) in
            [(Chunked, Some(Chunked), [0, 64, 128, 131]), (Recurrent, None, [0, 1, 7, 12])]
        {
            let mut whole = Recipe { heads: [1, 1], tokens: cuts[3], ..recipe.clone() }.draw();
            (whole.batch_invariant, whole.form) = (true, Some(form));
            let (want, mut state) = (whole.check(target), whole.call.state.clone());
            for tokens in cuts.windows(2).map(|cut| cut[0]..cut[1]) {
                let mut case = whole.clone();
                per_token(&mut case.call).for_each(|x| *x = x.slice(1, tokens.clone()));
                (case.form, case.call.state) = (piece_form, state);
                let piece = case.run(target);
                assert_same_bits("output", &piece.out, &want.out.slice(1, tokens));
                state = piece.state;
            }
            assert_same_bits("state", &state.unwrap(), &want.state.unwrap());
        }
    }
}

/// The CPU refuses such offsets, which the public crate's tests cover.
pub fn offsets_out_of_range_are_clamped(target: &Target) {
    if target.is_cpu() {
        return;
    }
    for (recipe, (index_type, far)) in
        variants().into_iter().zip([(I32, 1 << 30), (I64, 1 << 40)].into_iter().cycle())
    {
        let mut case = recipe.packed(&[70, 30, 0], 0).draw();
        (case.index_type, case.raw_offsets) = (index_type, Some(vec![-far, 70, 101, far]));
        target.assert_reports("at position 0", || case.check(target));
        case.call.cu_seqlens = Some(vec![5, 70, 80, 80]);
        case.raw_offsets = None;
        target.assert_reports("got 5 at position 0", || case.check(target));
        // Offsets that fall have no right answer, but must stay inside the tensors and end.
        case.raw_offsets = Some(vec![0, far, -far, 90]);
        target.assert_reports("at position 1", || case.run(target));
    }
}
