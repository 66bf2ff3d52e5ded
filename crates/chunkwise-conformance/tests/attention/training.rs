//! The types and the values that training meets, forward and backward.

use chunkwise_conformance::{Array, Random, Target};
use chunkwise_core::DType::{self, BF16, F16, F32};

use crate::case::Case;
use crate::gradients::Backward;
use crate::recipe::{Decay, Recipe};

chunkwise_conformance::on_every_target!(
    f16_gradients_of_any_scale,
    f16_beside_a_state_of_any_size,
    f16_with_zeros_and_strong_decay,
    f32_keys_are_read_in_place,
    one_long_sequence_among_short_ones,
    inputs_that_came_through_silu,
    runs_of_nearly_equal_tokens,
    activations_of_the_trained_example,
);

fn one_head(dtype: DType) -> Recipe {
    Recipe { heads: [1, 1], dtype, tokens: 140, ..Recipe::default() }
}

fn check_both_passes(backward: &Backward, target: &Target) {
    backward.case.check(target);
    backward.check(target);
}

fn with_upstream(case: Case, of_output: f64, of_state: f64) -> Backward {
    let mut backward = Backward::of(case);
    backward.d_out = backward.d_out.map(|x| x * of_output);
    backward.d_final_state = backward.d_final_state.map(|x| x * of_state);
    backward
}

/// A loss scale takes the output's gradient to the top of f16's range, and without one it lies near
/// the bottom. The final state's gradient may be of quite another size.
fn f16_gradients_of_any_scale(target: &Target) {
    for (of_output, of_state) in [(1e4, 1e2), (5e-4, 5e-4), (1e-3, 3e2), (1e3, 0.0)] {
        with_upstream(one_head(F16).draw(), of_output, of_state).check(target);
    }
}

/// The upstream gradients are such that the results fit f16.
fn f16_beside_a_state_of_any_size(target: &Target) {
    for (state, values, delta, upstream) in
        [(1e6, 1.0, true, 3e-4), (1e-9, 1e-3, true, 1e3), (0.0, 1e4, false, 1e-2)]
    {
        let mut case = Recipe { delta, ..one_head(F16) }.draw();
        case.call.state = case.call.state.map(|x| x.map(|x| x * state));
        case.call.v = case.call.v.map(|x| x * values);
        let mut backward = with_upstream(case, upstream, upstream);
        backward.check(target);
        backward.case.out.dtype = F32;
        // On Hopper the norms decide between two kernels.
        for norm_eps in [None, Some(1e-6)] {
            backward.case.call.norm_eps = norm_eps;
            backward.case.check(target);
        }
    }
}

/// None of these may decide the scale of an operand.
fn f16_with_zeros_and_strong_decay(target: &Target) {
    let random = &mut Random::new(4);
    for (betas, decays) in [
        (&[0.0, 1e-4, 0.7][..], &[-0.01][..]),
        (&[1e-4], &[-0.01]),
        (&[0.5, 1.9], &[-12.0]),
        (&[0.5], &[-0.01, -0.02, -0.03, f64::NEG_INFINITY]),
    ] {
        let mut case = one_head(F16).draw();
        let call = &mut case.call;
        call.norm_eps = Some(1e-6);
        call.beta = call.beta.as_ref().map(|x| x.map(|_| random.pick(betas)));
        call.log_decay = call.log_decay.as_ref().map(|x| x.map(|_| random.pick(decays)));
        for token in [0, 70, 71] {
            call.q.at_mut(&[0, token + 1]).fill(0.0);
            call.k.at_mut(&[0, token]).fill(0.0);
        }
        case.name += &format!(" with betas {betas:?} and decays {decays:?}");
        check_both_passes(&Backward::of(case), target);
    }
}

/// As `F.normalize` gives them under autocast.
fn f32_keys_are_read_in_place(target: &Target) {
    for (dtype, decay) in [(BF16, Decay::PerHead), (F16, Decay::PerHead), (BF16, Decay::PerChannel)]
    {
        let mut case = Recipe { dtype, decay, ..Recipe::default() }.packed(&[70, 9], 2).draw();
        (case.q.dtype, case.k.dtype) = (F32, F32);
        for report in [case.check(target).report, Backward::of(case).check(target)] {
            assert!(report.tuned && report.copied.is_empty(), "{report:?}");
            assert!(!report.kernel.contains("tf32"), "{report:?}");
        }
    }
}

/// A GPU cuts the long one into pieces, whose scans start where the decay has wiped out the state.
fn one_long_sequence_among_short_ones(target: &Target) {
    let is_gpu = !target.is_emulated() && !target.is_cpu();
    let [split, swept] = if is_gpu { [(9000, 72); 2] } else { [(2200, 16), (600, 72)] }
        .map(|(x, dim)| (x, [dim; 2]));
    for (dtype, (long, dims), rate) in
        [(BF16, split, -0.5), (F16, split, -0.1), (BF16, swept, -1e-3)]
    {
        let recipe = Recipe { dims, ..one_head(dtype) };
        let mut case = recipe.packed(&[3, long, 0, 70], 0).draw();
        case.call.log_decay = case.call.log_decay.map(|x| x.map(|_| rate));
        Backward::of(case).check(&target.with_sm_count(8));
    }
}

fn models() -> [Recipe; 3] {
    let model = Recipe { fused: true, ..one_head(BF16) };
    [
        model.clone(),
        Recipe { dtype: F16, ..model.clone() },
        Recipe { decay: Decay::PerChannel, ..model },
    ]
}

/// Gives q, k and v the signs that a model's convolution leaves, and adds `logit` to beta's.
fn activate(case: &mut Case, logit: f64) {
    let call = &mut case.call;
    for x in [&mut call.q, &mut call.k, &mut call.v] {
        *x = x.map(|x| x / (1.0 + (-x).exp()));
    }
    call.beta = call.beta.as_ref().map(|x| x.map(|x| x + logit));
}

fn seeds(target: &Target) -> std::ops::Range<u64> {
    0..if target.is_emulated() { 1 } else { 4 }
}

/// Mostly positive keys all point much the same way.
fn inputs_that_came_through_silu(target: &Target) {
    for (recipe, seed) in models().iter().flat_map(|x| seeds(target).map(move |seed| (x, seed))) {
        for logit in [0.0, 4.0] {
            let mut case = Recipe { seed, ..recipe.clone() }.draw();
            activate(&mut case, logit);
            check_both_passes(&Backward::of(case), target);
        }
    }
}

/// As indentation and padding give. With beta near 1 the state then predicts each value almost exactly.
fn runs_of_nearly_equal_tokens(target: &Target) {
    for (recipe, seed) in models().iter().flat_map(|x| seeds(target).map(move |seed| (x, seed))) {
        for (run, noise, logit) in [(20, 0.1, 0.0), (50, 0.02, 4.0)] {
            let mut case = Recipe { seed, ..recipe.clone() }.draw();
            let call = &mut case.call;
            for x in [&mut call.q, &mut call.k, &mut call.v] {
                let first = |at: &[usize]| x[[at[0], at[1] / run * run, at[2], at[3]]];
                *x = Array::from_fn(x.shape(), |at| first(at) + noise * x.at(at)[0]);
            }
            activate(&mut case, logit);
            check_both_passes(&Backward { has_runs: true, ..Backward::of(case) }, target);
        }
    }
}

/// `scripts/record_activations.py` wrote the file. That small model forgets quickly, so the same
/// tokens are also run with the decay of a large one.
fn activations_of_the_trained_example(target: &Target) {
    for (dtype, slower) in [(BF16, 0.0), (BF16, 6.0), (F16, 6.0)] {
        let (pairs, _) = include_bytes!("trained.bin").as_chunks();
        let widen = |pair: &[u8; 2]| f32::from_bits(u32::from(u16::from_le_bytes(*pair)) << 16);
        let mut recorded = pairs.iter().map(widen).map(f64::from);
        let recipe = Recipe { tokens: 136, fused: true, ..one_head(dtype) };
        let mut backward = Backward::of(recipe.draw());
        let call = &mut backward.case.call;
        let gate = call.gate.as_mut().unwrap();
        let tensors = [&mut call.q, &mut call.k, &mut call.v, &mut backward.d_out].into_iter();
        let gates = tensors.chain(&mut call.log_decay).chain(&mut call.beta);
        for x in gates.chain([&mut gate.a_log]).chain(&mut gate.dt_bias) {
            x.values_mut().fill_with(|| recorded.next().unwrap());
        }
        assert!(recorded.next().is_none());
        gate.a_log = gate.a_log.map(|x| x - slower);
        (call.state, backward.case.final_state) = (None, None);
        // A loss scale.
        backward.d_out = backward.d_out.map(|x| x * 1024.0);
        check_both_passes(&backward, target);
    }
}
