//! Values that break the usual shortcuts.

use chunkwise_conformance::{Array, Random, Target, Tolerance, assert_close};
use chunkwise_core::DType::{BF16, F16, F32};
use chunkwise_reference::Deviation;

use crate::case::Case;
use crate::recipe::{DECAYS, Decay, Recipe};

fn decaying() -> [Recipe; 5] {
    let recipe = Recipe { heads: [1, 1], ..Recipe::default() };
    let small = Recipe { dtype: F32, dims: [32, 16], ..recipe.clone() };
    let per_channel = Recipe { decay: Decay::PerChannel, ..small.clone() };
    let kda = Recipe { decay: Decay::PerChannel, tokens: 70, ..Recipe::default() };
    [recipe.clone(), Recipe { dtype: F16, ..recipe }, small, per_channel, kda]
}

pub fn decays_from_zero_to_minus_infinity(target: &Target) {
    const FORGET: f64 = f64::NEG_INFINITY;
    for recipe in decaying() {
        let (mut case, random) = (recipe.draw(), &mut Random::new(2));
        let mut rare = [-1e-3; 50];
        rare[..3].copy_from_slice(&[-316.0, FORGET, -3e38]);
        for choices in [&[0.0][..], &[-1.5], &[-5.1], &[-20.0], &[FORGET], &rare] {
            case.name = format!("{recipe:?} with decays such as {}", choices[0]);
            case.call.log_decay = case.call.log_decay.map(|x| x.map(|_| random.pick(choices)));
            case.check(target);
        }
    }
}

/// A difference of running sums would lose the small terms here.
pub fn slow_decay_after_a_huge_one(target: &Target) {
    for recipe in decaying() {
        let mut case = recipe.draw();
        let decay = |at: &[usize]| if at[1] % 64 == 2 { -1e6 } else { -0.02 };
        case.call.log_decay = case.call.log_decay.map(|x| Array::from_fn(x.shape(), decay));
        case.check(target);
    }
}

/// A decay near 1 has the same rounding error in every step, and those must not add up.
pub fn very_slow_decay_in_f32(target: &Target) {
    // The emulator is slow, so it is held to a bound that fits a shorter sequence.
    let (tokens, bound) = if target.is_emulated() { (1600, 1e-6) } else { (32768, 3e-5) };
    let rates = [-1e-5, -3e-6, -1e-6, -4.4e-7, -1.3e-7, -2e-8, -5.5e-9, -1.8e-9];
    let rates = &rates[if target.is_emulated() { 6 } else { 0 }..];
    let recipe =
        Recipe { tokens, heads: [1, rates.len()], dims: [4, 4], dtype: F32, ..Recipe::default() };
    let mut case = Recipe { decay: Decay::Fixed, delta: false, ..recipe }.draw();
    case.call.log_decay = Some(Array::new(&[rates.len()], rates.to_vec()));
    case.call.state = case.call.state.map(|state| state.map(|x| x * 1e3));
    let (actual, (_, expected)) = (case.check(target).state.unwrap(), case.reference().forward());
    for (head, rate) in rates.iter().enumerate() {
        let error = Deviation::between(actual.at(&[0, head]), expected.at(&[0, head])).relative;
        assert!(error < bound, "{error:.1e} at a log-decay of {rate}");
    }
}

pub fn repeated_keys(target: &Target) {
    for recipe in decaying() {
        for beta in [1.0, 1.98] {
            let mut case = Recipe { tokens: 200, ..recipe.clone() }.draw();
            let (call, k) = (&mut case.call, Random::new(3).normal(&recipe.dims[..1]));
            call.k = Array::from_fn(call.k.shape(), |at| k[[at[3]]]);
            (call.q, call.norm_eps) = (call.k.clone(), Some(1e-6));
            call.beta = call.beta.as_ref().map(|x| x.map(|_| beta));
            call.log_decay = call.log_decay.as_ref().map(|x| x.map(|_| -1e-4));
            case.name += &format!(" with beta {beta}");
            let wider =
                if recipe.dtype == F32 { Tolerance::EXACT } else { Tolerance::REPEATED_KEY };
            case.check_within(target, wider);
        }
    }
}

/// Where the CPU takes bf16 in pairs, an odd K or length leaves half a pair, and norms are undone.
pub fn bf16_on_the_cpu_rounds_only_for_a_bf16_output(target: &Target) {
    if !target.is_cpu() {
        return;
    }
    for (decay, delta) in DECAYS.into_iter().flat_map(|decay| [(decay, false), (decay, true)]) {
        let recipe = Recipe { tokens: 39, dims: [33, 40], decay, delta, ..Recipe::default() };
        let mut case = Recipe { fused: true, ..recipe }.draw();
        let rounding = case.check(target).report.kernel;
        assert_eq!(rounding == "attention_chunked_bf16", target.has_bf16_dots(), "{rounding}");

        case.out.dtype = F32;
        let (actual, (expected, _)) = (case.run(target).out, case.reference().forward());
        assert_close("an f32 output", &actual, &expected, Tolerance::attention(F32));
    }
}

/// q, k and v are the first unit vector, and nothing decays.
fn unit_vectors(recipe: Recipe, beta: f64) -> Case {
    let mut case = Recipe { heads: [1, 1], ..recipe }.draw();
    let call = &mut case.call;
    call.q = Array::from_fn(call.q.shape(), |at| f64::from(at[3] == 0));
    (call.k, call.v) = (call.q.clone(), call.q.clone());
    call.beta = call.beta.as_ref().map(|x| x.map(|_| beta));
    call.log_decay = call.log_decay.as_ref().map(|x| x.map(|_| 0.0));
    (call.scale, call.state) = (Some(1.0), None);
    case
}

fn assert_first_channel(case: &Case, target: &Target, expected: impl Fn(usize) -> f64) {
    let out = case.check(target).out.slice(3, 0..1);
    let expected = Array::from_fn(out.shape(), |at| expected(at[1]));
    assert_close("the first channel", &out, &expected, case.tolerance(&case.out));
}

pub fn a_state_beyond_f16(target: &Target) {
    for tokens in [1, 70] {
        let mut case = unit_vectors(Recipe { tokens, dtype: F16, ..Recipe::default() }, 0.0);
        case.call.state = Some(Array::full(&case.call.state_shape(), 1e5));
        case.out.dtype = F32;
        assert_first_channel(&case, target, |_| 1e5);

        let mut case = Recipe { tokens, dtype: F16, ..Recipe::default() }.draw();
        case.call.state = case.call.state.map(|state| state.map(|x| x * 1e5));
        case.out.dtype = F32;
        case.check(target);
    }
}

pub fn known_answers(target: &Target) {
    for (tokens, dtype) in [(4, F32), (65, BF16), (65, F16)] {
        let mut case = unit_vectors(Recipe { tokens, dtype, ..Recipe::default() }, 0.5);
        assert_first_channel(&case, target, |token| 1.0 - 0.5f64.powi(token as i32 + 1));
        case.call.log_decay = case.call.log_decay.map(|x| x.map(|_| -20.0));
        assert_first_channel(&case, target, |_| 0.5);
        // The epsilon is under the root, where it equals this square.
        (case.call.q, case.call.norm_eps) = (case.call.q.map(|x| x * 1e-3), Some(1e-6));
        assert_first_channel(&case, target, |_| 0.5 * std::f64::consts::FRAC_1_SQRT_2);
    }
}
