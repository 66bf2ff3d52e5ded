//! The backward pass.

use std::ops::Range;

use chunkwise_conformance::{
    Array, FLOATS, Form, Layout, Random, Target, Tolerance, assert_close, assert_same_bits, rounded,
};
use chunkwise_core::DType::{BF16, F16, F32, I64};

use crate::gradients::{Backward, GRADIENTS};
use crate::isolation::per_token;
use crate::recipe::{DECAYS, Decay, Recipe};

chunkwise_conformance::on_every_target!(
    one_chunk,
    lengths_around_a_chunk,
    every_member_of_the_family,
    any_head_size,
    wide_values,
    scans_of_every_width,
    grouped_heads,
    enough_sequences_to_fill_a_gpu,
    a_sweep_s_hand_off_changes_no_bit,
    a_sweep_s_checkpoints_keep_all_history_that_counts,
    even_sequences_that_fill_a_gpu,
    fused_norm_gate_and_sigmoid,
    packed_sequences_with_empty_ones_and_padding,
    a_long_sequence,
    stretches_that_take_turns_at_the_scratch_memory,
    empty_calls,
    the_decay_gradient_survives_strong_decay,
    a_lone_token_s_decay_gradient_is_bounded_by_its_terms,
    a_fixed_decay_s_gradient_sees_unrounded_states,
    decays_per_channel_at_the_edge_of_mild,
    mild_and_steep_channels_side_by_side,
    keys_too_long_for_f16,
    absent_states_and_upstream_of_stride_zero,
    drawn_mixtures_of_options,
    offsets_out_of_range_are_clamped,
    a_nan_stays_in_its_sequence,
    same_bits_alone_and_under_any_schedule,
    batch_invariant_gradients_ignore_the_neighbours,
);

fn one_head(tokens: usize) -> Recipe {
    Recipe { tokens, heads: [1, 1], ..Recipe::default() }
}

/// The first case to try on a new kernel.
fn one_chunk(target: &Target) {
    let report = Backward::of(one_head(64).draw()).check(target);
    assert!(report.tuned && report.copied.is_empty(), "{report:?}");
}

fn lengths_around_a_chunk(target: &Target) {
    for (tokens, dtype) in [(1, BF16), (63, F16), (65, BF16), (130, F16)] {
        Backward::of(Recipe { dtype, ..one_head(tokens) }.draw()).check(target);
    }
    Backward::of(Recipe { batch: 2, ..one_head(17) }.draw()).check(target);
}

fn every_member_of_the_family(target: &Target) {
    for (decay, delta) in DECAYS.into_iter().flat_map(|decay| [(decay, false), (decay, true)]) {
        for (dtype, dims) in [(BF16, [128, 128]), (F32, [32, 48])] {
            Backward::of(Recipe { decay, delta, dtype, dims, ..one_head(70) }.draw()).check(target);
        }
    }
}

fn any_head_size(target: &Target) {
    let sizes = [[60, 17], [96, 192], [1, 1], [255, 3], [7, 249], [256, 256]];
    for (n, dims) in sizes.into_iter().enumerate() {
        let (decay, dtype) = ([Decay::PerHead, Decay::PerChannel][n % 2], [BF16, BF16, F32][n % 3]);
        Backward::of(Recipe { dims, dtype, decay, ..one_head(67) }.draw()).check(target);
    }
}

fn wide_values(target: &Target) {
    for (dims, decay, dtype) in [
        ([40, 512], Decay::PerHead, BF16),
        ([24, 1024], Decay::PerChannel, BF16),
        ([7, 301], Decay::PerHead, F32),
    ] {
        let recipe = Recipe { dims, dtype, decay, ..one_head(0) };
        Backward::of(recipe.packed(&[67], 2).draw()).check(target);
    }
}

/// A block takes one, two or three tiles of 64 value columns, here through more chunks than it has
/// stages. Few heads would all take the narrowest.
fn scans_of_every_width(target: &Target) {
    let sm_count = target.facts().map_or(0, |facts| facts.sm_count as usize);
    let mut lengths = vec![270, 64];
    lengths.resize((sm_count / 4 + 1).max(2), 0);
    for (columns, decay) in [
        (40, Decay::PerHead),
        (40, Decay::PerChannel),
        (128, Decay::PerHead),
        (150, Decay::PerHead),
    ] {
        let recipe = Recipe { dims: [24, columns], decay, ..one_head(0) };
        Backward::of(recipe.packed(&lengths, 0).draw()).check(target);
    }
}

fn grouped_heads(target: &Target) {
    for (heads, fused) in [([2, 4], true), ([1, 3], false)] {
        let case = Recipe { heads, fused, ..one_head(70) }.draw();
        Backward::of(case).check(&target.with_sm_count(9));
    }
}

/// Hopper then finds the gradients during its forward scan, with a cluster for each key head.
fn enough_sequences_to_fill_a_gpu(target: &Target) {
    let facts = target.facts().filter(|facts| facts.uses_wgmma());
    let Some(blocks) = facts.map(|facts| 2 * facts.sm_count as usize) else { return };
    let model = Recipe { fused: true, ..Recipe::default() };
    for (recipe, max_beta) in [
        (model.clone(), 2.0),
        (Recipe { heads: [2, 2], dims: [72, 100], ..model.clone() }, 1.0),
        (Recipe { heads: [1, 2], dims: [128, 40], ..model.clone() }, 2.0),
        (Recipe { heads: [1, 3], fused: false, decay: Decay::None, ..model.clone() }, 1.0),
        (Recipe { heads: [2, 4], delta: false, ..model }, 1.0),
    ] {
        let mut lengths = vec![200, 0, 64];
        lengths.resize(blocks.div_ceil(recipe.heads[1]).max(3), 3);
        let mut case = recipe.packed(&lengths, 5).draw();
        case.call.beta_sigmoid_scale = case.call.beta_sigmoid_scale.and(Some(max_beta));
        assert_eq!(Backward::of(case).check(target).kernel, "attention_backward_sweep");
    }
    // So does a fixed decay, unless its own gradient is wanted.
    let mut lengths = vec![200, 0, 64];
    lengths.resize(blocks.div_ceil(3).max(3), 3);
    let fixed = Recipe { heads: [1, 3], decay: Decay::Fixed, ..Recipe::default() };
    let wanted = GRADIENTS.map(|name| name != "d_log_decay");
    let report = Backward::of(fixed.packed(&lengths, 5).draw()).check_some(target, wanted);
    assert_eq!(report.kernel, "attention_backward_sweep");
}

/// Hopper's reverse scan then prepares its own chunks, unless offsets turn out to be uneven.
fn even_sequences_that_fill_a_gpu(target: &Target) {
    let target = &target.with_sm_count(3);
    let Some(facts) = target.facts().filter(|facts| facts.uses_wgmma()) else { return };
    let heads = (facts.sm_count as usize).div_ceil(6) * 2;
    let model = Recipe { heads: [heads / 2, heads], dims: [72, 76], fused: true, ..one_head(0) };
    let plain = Recipe { fused: false, delta: false, ..model.clone() };
    for (recipe, max_beta) in [
        (Recipe { batch: 3, tokens: 256, dims: [128, 128], ..model.clone() }, 1.0),
        (model.clone().packed(&[330, 0, 200, 193], 5), 2.0),
        (Recipe { dtype: F16, ..model.clone() }.packed(&[330, 0, 270, 1], 0), 2.0),
        (Recipe { batch: 3, tokens: 200, dtype: F16, ..plain }, 1.0),
        (Recipe { dtype: F16, ..model.clone() }.packed(&[600, 9, 70], 0), 1.0),
    ] {
        let mut case = recipe.draw();
        case.call.beta_sigmoid_scale = case.call.beta_sigmoid_scale.and(Some(max_beta));
        assert_eq!(Backward::of(case).check(target).kernel, "attention_backward_sweep");
    }
    for recipe in [
        Recipe { batch: 3, tokens: 200, ..model.clone() },
        Recipe { dtype: F16, ..model }.packed(&[330, 0, 270, 40], 0),
    ] {
        let mut case = recipe.draw();
        (case.q.dtype, case.k.dtype) = (F32, F32);
        assert_eq!(Backward::of(case).check(target).kernel, "attention_backward_sweep");
    }
}

/// Two long sequences have more heads than there are SMs, so their sweeps are cut into heads and tails.
/// One of them alone is also cut into pieces.
fn a_sweep_s_hand_off_changes_no_bit(target: &Target) {
    if !target.facts().is_some_and(|facts| facts.uses_wgmma()) {
        return;
    }
    let (target, heads) = (&target.with_sm_count(3), if target.is_emulated() { 2 } else { 70 });
    for (key_heads, dtype) in [(heads / 2, BF16), (heads, F16)] {
        let recipe =
            Recipe { heads: [key_heads, heads], dims: [72, 16], dtype, ..Recipe::default() };
        let mut packed = Backward::of(recipe.packed(&[770, 800], 0).draw());
        packed.case.batch_invariant = true;
        assert_same_gradients_alone(&packed, 1, 770..1570, target);
    }
}

/// The sweep of one sequence is cut into pieces. The first head forgets quickly everywhere, the second
/// only before the last cuts, and the third only before the first ones.
fn a_sweep_s_checkpoints_keep_all_history_that_counts(target: &Target) {
    if !target.facts().is_some_and(|facts| facts.uses_wgmma()) {
        return;
    }
    for dtype in [BF16, F16] {
        let mut case = Recipe { heads: [3, 3], dims: [72, 16], dtype, ..one_head(1000) }.draw();
        let call = &mut case.call;
        let is_fast = |at: &[usize]| [true, at[1] >= 520, at[1] < 520][at[2]];
        let rate = |at: &[usize]| if is_fast(at) { -0.15 } else { -1e-3 };
        call.log_decay = call.log_decay.as_ref().map(|x| Array::from_fn(x.shape(), rate));
        call.beta = call.beta.as_ref().map(|x| x.map(|x| x / 8.0));
        call.norm_eps = Some(1e-6);
        let report = Backward::of(case).check(&target.with_sm_count(12));
        assert_eq!(report.kernel, "attention_backward_sweep");
    }
}

fn fused_norm_gate_and_sigmoid(target: &Target) {
    for (decay, dtype, dims) in [
        (Decay::PerHead, BF16, [128, 128]),
        (Decay::PerChannel, BF16, [128, 128]),
        (Decay::PerChannel, F32, [20, 12]),
        (Decay::Fixed, F32, [20, 12]),
    ] {
        let recipe = Recipe { heads: [2, 2], decay, dtype, dims, fused: true, ..one_head(70) };
        let mut case = recipe.draw();
        Backward::of(case.clone()).check(target);
        let gate = case.call.gate.as_mut().unwrap();
        let bias = (dtype == F32).then(|| Array::new(&[2], vec![0.5, -1.0]));
        (gate.dt_bias, gate.lower_bound) = (bias, Some(-0.5));
        case.call.beta_sigmoid_scale = Some(2.0);
        (case.call.scale, case.call.norm_eps) = (Some(-0.75), Some(32.0));
        Backward::of(case).check(target);
    }
}

fn packed_sequences_with_empty_ones_and_padding(target: &Target) {
    let recipe = Recipe { fused: true, ..Recipe::default() };
    let mut case = recipe.packed(&[0, 65, 1, 0, 30, 0], 9).draw();
    case.index_type = I64;
    Backward::of(case).check(target);
    let recipe = Recipe { decay: Decay::Fixed, dtype: F32, dims: [24, 8], ..one_head(0) };
    Backward::of(recipe.packed(&[64, 3, 20], 70).draw()).check(target);
}

/// Long enough that a back end cannot keep every chunk's state at hand.
fn a_long_sequence(target: &Target) {
    let tokens = if target.is_emulated() { 400 } else { 4200 };
    for (decay, dtype) in [(Decay::PerHead, BF16), (Decay::PerChannel, F32)] {
        Backward::of(Recipe { decay, dtype, dims: [16, 16], ..one_head(tokens) }.draw())
            .check(target);
    }
}

/// Small heads need the most scratch memory for their size. So here a GPU cuts the long sequences
/// several times, and an emulation with one SM also cuts between the rows of a batch.
fn stretches_that_take_turns_at_the_scratch_memory(target: &Target) {
    let long = if target.is_emulated() || target.is_cpu() { 330 } else { 33_000 };
    let recipe = Recipe { dims: [16, 16], fused: true, ..one_head(0) };
    let packed = recipe.clone().packed(&[0, 5, long, 0, 0, 0, long / 2], 70);
    for recipe in [
        Recipe { heads: [1, 2], ..packed.clone() },
        Recipe { decay: Decay::Fixed, ..packed.clone() },
        Recipe { dtype: F16, ..packed.clone() },
        Recipe { decay: Decay::PerChannel, ..packed.clone() },
        Recipe { decay: Decay::PerChannel, dtype: F32, ..packed },
        Recipe { batch: 2, tokens: long, ..recipe.clone() },
        Recipe { batch: 5, tokens: long / 4, ..recipe },
    ] {
        let mut backward = Backward::of(recipe.draw());
        backward.case.batch_invariant = true;
        backward.check(&target.with_sm_count(1));
        if target.is_emulated() {
            let [cut, whole] =
                [1, 64].map(|sms| backward.run(&target.with_sm_count(sms), [true; 9]).0);
            for ((name, cut), whole) in GRADIENTS.into_iter().zip(cut).zip(whole).take(8) {
                assert_same_bits(name, &cut.unwrap(), &whole.unwrap());
            }
        }
    }
}

fn empty_calls(target: &Target) {
    let recipe = Recipe { fused: true, dims: [16, 16], ..Recipe::default() };
    Backward::of(Recipe { batch: 0, ..recipe.clone() }.draw()).check(target);
    Backward::of(Recipe { tokens: 0, ..recipe.clone() }.draw()).check(target);
    for (lengths, padding) in [(&[][..], 0), (&[], 70), (&[0, 0], 0), (&[0], 70)] {
        Backward::of(recipe.clone().packed(lengths, padding).draw()).check(target);
    }
}

/// In this draw, that gradient cancels to a thirtieth of its terms.
fn a_lone_token_s_decay_gradient_is_bounded_by_its_terms(target: &Target) {
    let recipe = Recipe { dims: [72, 76], dtype: F16, fused: true, ..Recipe::default() };
    let backward = Backward::of(recipe.packed(&[330, 0, 270, 1], 0).draw());
    Backward { has_lone_token: true, ..backward }.check(target);
}

fn the_decay_gradient_survives_strong_decay(target: &Target) {
    const FORGET: f64 = f64::NEG_INFINITY;
    let mut rare = [-1e-3; 30];
    rare[..3].copy_from_slice(&[-316.0, FORGET, -3e38]);
    for decay in [Decay::PerHead, Decay::PerChannel] {
        for (dtype, dims) in [(BF16, [128, 128]), (F32, [32, 16])] {
            let recipe = Recipe { decay, dtype, dims, ..one_head(70) };
            let (mut case, random) = (recipe.draw(), &mut Random::new(2));
            for choices in [&[-8.0][..], &[-20.0], &[FORGET], &rare] {
                case.name = format!("{recipe:?} with decays such as {}", choices[0]);
                case.call.log_decay = case.call.log_decay.map(|x| x.map(|_| random.pick(choices)));
                Backward::of(case.clone()).check(target);
            }
        }
    }
}

/// Where nothing is written or read, the states' product is all of that gradient.
fn a_fixed_decay_s_gradient_sees_unrounded_states(target: &Target) {
    for dims in [[60, 17], [136, 130]] {
        let recipe = Recipe { decay: Decay::Fixed, delta: false, dims, ..Recipe::default() };
        let mut case = recipe.packed(&[70, 0, 64], 0).draw();
        case.call.v = case.call.v.map(|_| 0.0);
        let mut backward = Backward::of(case);
        backward.d_out = backward.d_out.map(|_| 0.0);
        let d_final_state = rounded(&backward.d_final_state, F32);
        let expected = backward.case.reference().backward(&backward.d_out, Some(&d_final_state));
        let [_, _, _, actual, ..] = backward.run(target, [true; 9]).0;
        let tolerance = Tolerance::attention_gradient(Tolerance::attention(F32), true);
        assert_close("d_log_decay", &actual.unwrap(), &expected.log_decay.unwrap(), tolerance);
    }
}

/// A GPU divides by a decay where 8 tokens stay above 2^-60. Small gradients and a beta of 0 must
/// survive that.
fn decays_per_channel_at_the_edge_of_mild(target: &Target) {
    let edges = [(&[-5.1][..], 1e-6), (&[-5.1, -4.0, -0.1], 1e6), (&[-5.6, -4.8], 1.0)];
    // A beta of 0 takes its chunk off the path for mild decays.
    for ((choices, size), factor) in edges.into_iter().flat_map(|x| [(x, 0.0), (x, 1.0)]) {
        let mut case = Recipe { decay: Decay::PerChannel, ..one_head(100) }.draw();
        let random = &mut Random::new(3);
        case.call.log_decay = case.call.log_decay.map(|x| x.map(|_| random.pick(choices)));
        case.call.beta = case.call.beta.map(|x| x.map(|beta| random.pick(&[beta, factor * beta])));
        let mut backward = Backward::of(case);
        backward.d_out = backward.d_out.map(|x| x * size);
        backward.d_final_state = backward.d_final_state.map(|x| x * size);
        backward.check(target);
    }
}

/// A GPU chooses its path for each 16 channels. A sequence of one token has no mild one to hide its errors.
fn mild_and_steep_channels_side_by_side(target: &Target) {
    let recipe = Recipe { decay: Decay::PerChannel, ..one_head(0) };
    let mut case = recipe.clone().packed(&[100, 5], 0).draw();
    let steep = |at: &[usize]| at[3] % 48 == 7 && at[1] % 40 < 20;
    case.call.log_decay = case
        .call
        .log_decay
        .map(|x| Array::from_fn(x.shape(), |at| if steep(at) { -9.0 } else { x.at(at)[0] }));
    Backward::of(case).check(target);
    let mut case = recipe.packed(&[1, 1, 2], 0).draw();
    case.call.log_decay = case.call.log_decay.map(|x| x.map(|_| -20.0));
    Backward::of(case).check(target);
}

fn keys_too_long_for_f16(target: &Target) {
    let mut case = one_head(130).draw();
    for token in [20, 129] {
        case.call.k.at_mut(&[0, token]).iter_mut().for_each(|x| *x *= 1e7);
        case.call.beta.as_mut().unwrap().at_mut(&[0, token])[0] *= 1e-11;
    }
    case.call.k.at_mut(&[0, 20]).iter_mut().for_each(|x| *x *= 0.03);
    Backward::of(case).check(target);
}

/// As `o.sum().backward()` has it.
fn absent_states_and_upstream_of_stride_zero(target: &Target) {
    let mut case = one_head(70).draw();
    (case.call.state, case.final_state) = (None, None);
    let mut backward = Backward::of(case);
    backward.d_out = Array::full(&[1; 4], 1.0);
    backward.check(target);
}

/// Where it draws no grouping, it has `ungrouped` heads.
fn drawn_mixture(seed: u64, ungrouped: usize) -> Backward {
    let random = &mut Random::new(seed);
    let recipe = Recipe {
        heads: random.pick(&[[ungrouped; 2], [1, 3], [2, 4]]),
        dims: [8 + random.below(70), 1 + random.below(70)],
        dtype: random.pick(&FLOATS),
        decay: random.pick(&DECAYS),
        delta: random.pick(&[true, false]),
        fused: random.pick(&[true, false]),
        seed,
        ..Recipe::default()
    };
    let lengths = [3, 12, 80].map(|most| random.below(most));
    let mut backward = Backward::of(recipe.packed(&lengths, random.below(3)).draw());
    let (case, [d_q, d_k, d_v, _, _, d_state, ..]) = (&mut backward.case, &mut backward.forms);
    let [start, end] = [&mut case.state, case.final_state.as_mut().unwrap()];
    for form in [&mut case.q, &mut case.v, &mut case.out, start, end, d_q, d_k, d_v, d_state] {
        let layout = Layout::dense().transposed(random.below(4), random.below(4));
        form.layout = layout.padded(random.below(4), random.below(3)).offset(random.below(2));
    }
    d_k.dtype = F32;
    backward.forms[4] = Form { dtype: F32, layout: Layout::dense().transposed(1, 2) };
    backward
}

fn drawn_mixtures_of_options(target: &Target) {
    for (seed, ungrouped) in (0..30).flat_map(|seed| [(seed, 1), (seed, 3)]) {
        drawn_mixture(seed, ungrouped).check(target);
    }
}

fn variants() -> [Recipe; 2] {
    let model = Recipe { fused: true, ..Recipe::default() };
    [model.clone(), Recipe { decay: Decay::PerChannel, dtype: F32, dims: [40, 24], ..model }]
}

/// The CPU refuses such offsets.
fn offsets_out_of_range_are_clamped(target: &Target) {
    const FAR: i64 = 1 << 40;
    if target.is_cpu() {
        return;
    }
    for recipe in variants() {
        let mut backward = Backward::of(recipe.packed(&[70, 30, 0], 0).draw());
        backward.case.index_type = I64;
        backward.case.raw_offsets = Some(vec![-FAR, 70, 101, FAR]);
        target.assert_reports("at position 0", || backward.check(target));
        backward.case.call.cu_seqlens = Some(vec![5, 70, 80, 80]);
        backward.case.raw_offsets = None;
        target.assert_reports("got 5 at position 0", || backward.check(target));
        // Offsets that fall have no right answer, but must stay inside the tensors and end.
        backward.case.raw_offsets = Some(vec![0, FAR, -FAR, 90]);
        target.assert_reports("at position 1", || backward.run(target, [true; 9]));
    }
}

fn a_nan_stays_in_its_sequence(target: &Target) {
    for recipe in variants() {
        let mut backward = Backward::of(recipe.packed(&[70, 10, 20], 6).draw());
        let clean = backward.run(target, [true; 9]).0;
        let poison = |backward: &mut Backward, tokens: std::ops::Range<usize>| {
            for values in per_token(&mut backward.case.call).chain([&mut backward.d_out]) {
                tokens.clone().for_each(|token| values.at_mut(&[0, token]).fill(f64::NAN));
            }
            backward.run(target, [true; 9]).0
        };
        let (padded, dirty) = (poison(&mut backward, 100..106), poison(&mut backward, 70..80));
        for (i, name) in GRADIENTS.into_iter().enumerate().filter(|x| clean[x.0].is_some()) {
            let [clean, padded, dirty] = [&clean, &padded, &dirty].map(|x| x[i].as_ref().unwrap());
            assert_same_bits(name, padded, clean);
            let others = match name {
                "d_a_log" | "d_dt_bias" => continue,
                "d_state" => [(0, 0..1), (0, 2..3)],
                _ => [(1, 0..70), (1, 80..106)],
            };
            for (axis, range) in others {
                assert_same_bits(
                    name,
                    &dirty.slice(axis, range.clone()),
                    &clean.slice(axis, range),
                );
            }
        }
    }
}

fn same_bits_alone_and_under_any_schedule(target: &Target) {
    let skipped = usize::from(target.is_emulated());
    for recipe in variants().into_iter().skip(skipped) {
        let backward = Backward::of(recipe.packed(&[66, 1, 9], 0).draw());
        let together = backward.run(target, [true; 9]).0;
        for (i, target) in (0..8).zip(target.rescheduled().iter().cycle()) {
            let alone = backward.run(target, std::array::from_fn(|j| i == j)).0;
            assert_same_bits(
                GRADIENTS[i],
                alone[i].as_ref().unwrap(),
                together[i].as_ref().unwrap(),
            );
        }
    }
}

fn batch_invariant_gradients_ignore_the_neighbours(target: &Target) {
    let target = &target.with_sm_count(6);
    // The batch gets wider scans than the sequence alone.
    let mut lengths = vec![9, 70, 1, 0, 0, 3];
    lengths.resize(target.facts().map_or(0, |facts| facts.sm_count as usize / 4).max(6), 0);
    for dims in [[128, 128], [24, 150]] {
        let recipe = Recipe { fused: true, dims, ..one_head(0) };
        let mut packed = Backward::of(recipe.packed(&lengths, 0).draw());
        packed.case.batch_invariant = true;
        assert_same_gradients_alone(&packed, 1, 9..79, target);
    }
}

/// One `sequence` of a packed call, which has those `tokens`, gets the same bits in a call of its own.
fn assert_same_gradients_alone(
    packed: &Backward,
    sequence: usize,
    tokens: Range<usize>,
    target: &Target,
) {
    let (mut alone, row) = (Backward::of(packed.case.clone()), sequence..sequence + 1);
    alone.d_out = packed.d_out.clone();
    for values in per_token(&mut alone.case.call).chain([&mut alone.d_out]) {
        *values = values.slice(1, tokens.clone());
    }
    alone.case.call.state = alone.case.call.state.map(|x| x.slice(0, row.clone()));
    alone.d_final_state = packed.d_final_state.slice(0, row.clone());
    alone.case.call.cu_seqlens = None;
    let [alone, together] = [&alone, packed].map(|x| x.run(target, [true; 9]).0);
    for (i, name) in GRADIENTS.into_iter().enumerate().take(6) {
        let (axis, range) = if name == "d_state" { (0, row.clone()) } else { (1, tokens.clone()) };
        let together = together[i].as_ref().unwrap().slice(axis, range);
        assert_same_bits(name, alone[i].as_ref().unwrap(), &together);
    }
}
