//! Mamba-2's options: the limits of `dt`, its scaling of the values, and the skip.

use chunkwise_conformance::{Form, Layout, Random, Target, assert_same_bits};
use chunkwise_core::DType::{BF16, F16, F32};

use crate::case::Case;
use crate::gradients::Backward;
use crate::pools::Tables;
use crate::recipe::{Decay, Recipe};

/// The same call with limits that clamp about half of its `dt`, and a skip for each channel.
fn limited(mut case: Case) -> Case {
    case.call.gate.as_mut().unwrap().dt_limit = Some([0.25, 1.5]);
    case.call.skip = Some(Random::new(4).normal(&case.call.output_shape()[2..]).map(|x| x / 8.0));
    case
}

fn is_hopper(target: &Target) -> bool {
    target.facts().is_some_and(|facts| facts.uses_wgmma())
}

/// Whether the target is emulated and runs the general kernel, whose shapes the plain calls cover.
pub fn needs_few_shapes(target: &Target) -> bool {
    target.is_emulated() && !is_hopper(target)
}

fn published_shapes(target: &Target) {
    for (n, dims) in [[128, 64], [128, 80], [128, 32], [256, 64], [256, 128], [64, 64]]
        .into_iter()
        .enumerate()
        .take(if needs_few_shapes(target) { 1 } else { 6 })
    {
        let recipe = Recipe { dims, dtype: if n == 2 { F16 } else { BF16 }, ..Recipe::mamba() };
        let case = recipe.packed(&[70, 0, 1, 130], 5).draw();
        let report = (if n % 2 == 1 { limited(case) } else { case }).check(target).report;
        assert!(report.tuned && report.copied.is_empty(), "{report:?}");
    }
}

fn each_option_alone_and_beside_the_delta_rule(target: &Target) {
    for (tokens, dtype) in [(1, BF16), (5, F32), (70, BF16)] {
        if needs_few_shapes(target) && tokens < 70 {
            continue;
        }
        let recipe = Recipe { tokens, dtype, dims: [32, 24], batch: 2, ..Recipe::mamba() };
        limited(Recipe { delta: true, fused: true, ..recipe.clone() }.draw()).check(target);
        let mut case = recipe.draw();
        let skip = case.call.skip.take();
        case.check(target);
        (case.call.skip, case.call.gate, case.call.log_decay) = (skip, None, None);
        case.check(target);
        let channels = Recipe { decay: Decay::PerChannel, mamba: false, fused: true, ..recipe };
        limited(channels.draw()).check(target);
    }
}

fn pools_with_checkpoints_drafts_and_padding_rows(target: &Target) {
    let tables = Tables {
        read: Some(vec![0, -1, 6, -1]),
        write: Some(vec![1, 0, 2, 3, -1, 5, 8, 7, 6, -1, -1, -1]),
        after: Some(vec![0, 64, 77, 1, 2, 9, 11, 8, 900, 0, 0, 0]),
        null_slot: None,
    };
    for lengths in [[130, 3, 70, 20], [8, 3, 4, 2]] {
        let mut case = limited(Recipe::mamba().packed(&lengths, 2).draw());
        case.state.layout = Layout::dense().transposed(2, 3);
        tables.check(&case, target);
    }
}

fn one_long_head_in_a_pool(target: &Target) {
    let recipe = Recipe { heads: [1, 1], ..Recipe::mamba() };
    for (len, write) in [(300, [0, 1]), (40, [0, 1]), (300, [-1, -1])] {
        let tables = Tables {
            read: Some(vec![write[0]]),
            write: Some(write.to_vec()),
            after: Some(vec![900, 70]),
            null_slot: None,
        };
        tables.check(&recipe.clone().packed(&[len], 310 - len).draw(), target);
    }
}

fn other_layouts_and_a_state_beyond_f16(target: &Target) {
    let mut case = Recipe { tokens: 70, batch: 2, ..Recipe::mamba() }.draw();
    (case.out, case.state) = (Form::dense(F32), Form::dense(BF16));
    case.k.layout = Layout::dense().transposed(1, 3);
    case.check(target);
    if !needs_few_shapes(target) {
        let mut case =
            Recipe { tokens: 70, dims: [128, 32], heads: [1, 4], dtype: F16, ..Recipe::mamba() }
                .draw();
        (case.call.state, case.out) =
            (case.call.state.map(|x| x.map(|x| x * 1e6)), Form::dense(F32));
        case.check(target);
    }
}

fn a_nan_stays_in_its_sequence(target: &Target) {
    let mut backward = Backward::of(Recipe::mamba().packed(&[70, 10], 3).draw());
    let first_sequence = |backward: &Backward| {
        let [q, k, v, log_decay, ..] =
            backward.run(target, [true; 9]).0.map(|x| x.filter(|x| x.shape().len() > 2));
        [Some(backward.case.run(target).out), q, k, v, log_decay]
            .map(|x| x.unwrap().slice(1, 0..70))
    };
    let clean = first_sequence(&backward);
    let call = &mut backward.case.call;
    for values in [
        &mut call.q,
        &mut call.k,
        &mut call.v,
        call.log_decay.as_mut().unwrap(),
        &mut backward.d_out,
    ] {
        (70..83).for_each(|token| values.at_mut(&[0, token]).fill(f64::NAN));
    }
    for (dirty, clean) in first_sequence(&backward).iter().zip(&clean) {
        assert_same_bits("the first sequence", dirty, clean);
    }
}

fn every_gradient(target: &Target) {
    let recipe = Recipe::mamba().packed(&[70, 0, 1, 75], 4);
    let report = Backward::of(recipe.draw()).check(target);
    assert!(report.tuned || !is_hopper(target), "{report:?}");
    if needs_few_shapes(target) {
        return;
    }
    // Two ranges of K and two slices of a head, and then more slices than one block sums.
    Backward::of(limited(
        Recipe { dims: [256, 80], heads: [1, 1], tokens: 70, ..Recipe::mamba() }.draw(),
    ))
    .check(target);
    Backward::of(Recipe { dims: [32, 24], heads: [1, 17], tokens: 66, ..Recipe::mamba() }.draw())
        .check(target);
    let small = Recipe { dims: [32, 24], heads: [2, 4], ..recipe };
    Backward::of(limited(small.draw())).check(target);
    let delta = Recipe { dtype: F32, delta: true, fused: true, ..small.clone() };
    Backward::of(limited(delta.draw())).check(target);
    let channels = Recipe { decay: Decay::PerChannel, mamba: false, fused: true, ..small.clone() };
    Backward::of(limited(channels.draw())).check(target);
    Backward::of(Recipe { decay: Decay::Fixed, ..small.clone() }.draw()).check(target);
    for wanted in [2, 6, 8] {
        Backward::of(small.draw()).check_some(target, std::array::from_fn(|i| i == wanted));
    }
}

chunkwise_conformance::on_every_target!(
    published_shapes,
    each_option_alone_and_beside_the_delta_rule,
    pools_with_checkpoints_drafts_and_padding_rows,
    one_long_head_in_a_pool,
    other_layouts_and_a_state_beyond_f16,
    a_nan_stays_in_its_sequence,
    every_gradient,
);
