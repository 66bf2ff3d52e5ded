//! Sizes and variants.

use chunkwise_conformance::{FLOATS, Layout, Random, Target};
use chunkwise_core::DType::{BF16, F16, F32, I64};

use crate::recipe::{DECAYS, Decay, Recipe};

/// The first case to try on a new kernel.
pub fn one_chunk(target: &Target) {
    let outcome = Recipe { tokens: 64, heads: [1, 1], ..Recipe::default() }.draw().check(target);
    if target.is_cpu() {
        assert!(outcome.report.tuned && outcome.report.copied.is_empty(), "{:?}", outcome.report);
    }
}

pub fn lengths_around_a_chunk(target: &Target) {
    for (tokens, dtype) in [0, 1, 17, 63, 64, 65, 130, 200].into_iter().zip([BF16, F16].repeat(4)) {
        Recipe { tokens, dtype, ..Recipe::default() }.draw().check(target);
    }
    Recipe { batch: 3, tokens: 70, ..Recipe::default() }.draw().check(target);
}

pub fn packed_sequences_with_empty_ones_and_padding(target: &Target) {
    Recipe::default().packed(&[0, 65, 1, 0, 130, 63, 0], 9).draw().check(target);
    let recipe = Recipe { dtype: F16, fused: true, heads: [1, 1], ..Recipe::default() };
    let mut case = recipe.packed(&[64, 3, 128], 70).draw();
    case.index_type = I64;
    case.check(target);
}

pub fn grouped_heads(target: &Target) {
    for heads in [[2, 2], [2, 4], [2, 6], [1, 4]] {
        Recipe { tokens: 70, heads, fused: true, ..Recipe::default() }.draw().check(target);
    }
}

pub fn more_pairs_than_sms(target: &Target) {
    let sm_count = target.facts().map_or(3, |facts| facts.sm_count as usize);
    let lengths = [200, 5, 130, 0, 64, 257, 90].into_iter().cycle();
    let lengths: Vec<usize> = lengths.take(sm_count / 2 + 2).collect();
    Recipe::default().packed(&lengths, 0).draw().check(target);
    let batch = sm_count + 1;
    Recipe { batch, tokens: 200, heads: [1, 1], ..Recipe::default() }.draw().check(target);
}

/// The usual emulated GPUs have no room for two teams of blocks that share a key head.
pub fn more_groups_of_heads_than_fit(target: &Target) {
    let target = &target.with_sm_count(7);
    for (heads, dims) in [([1, 3], [104, 104]), ([1, 1], [104, 200])] {
        let recipe = Recipe { heads, dims, ..Recipe::default() };
        recipe.packed(&[130, 0, 70, 129], 0).draw().check(target);
    }
}

pub fn long_sequences_with_few_heads(target: &Target) {
    let target = &target.with_sm_count(12);
    let one_head = Recipe { heads: [1, 1], ..Recipe::default() };
    let gla = Recipe { decay: Decay::PerChannel, delta: false, dims: [40, 24], ..one_head.clone() };
    let wide = Recipe { dims: [200, 40], tokens: 4000, batch: 1, ..one_head.clone() };
    for recipe in [one_head.packed(&[3, 2900, 0], 5), gla.packed(&[800, 2900], 0), wide] {
        let mut case = recipe.draw();
        // The state must outlive several segments. A few betas are above 1.
        let call = &mut case.call;
        call.log_decay = call.log_decay.as_ref().map(|x| x.map(|x| x / 8.0));
        call.beta = call.beta.as_ref().map(|x| x.map(|x| if x > 0.995 { 1.9 } else { x / 8.0 }));
        case.check_split(target);
    }
}

pub fn fused_norm_gate_and_sigmoid(target: &Target) {
    for (decay, dtype) in [(Decay::PerHead, BF16), (Decay::PerHead, F16), (Decay::PerChannel, F32)]
    {
        let mut case = Recipe { tokens: 80, decay, dtype, fused: true, ..Recipe::default() }.draw();
        case.check(target);
        let gate = case.call.gate.as_mut().unwrap();
        (gate.dt_bias, gate.lower_bound) = (None, Some(-0.5));
        case.call.beta_sigmoid_scale = Some(2.0);
        (case.call.scale, case.call.norm_eps) = (Some(-0.75), Some(32.0));
        case.check(target);
    }
}

pub fn every_member_of_the_family(target: &Target) {
    for (decay, delta) in DECAYS.into_iter().flat_map(|decay| [(decay, false), (decay, true)]) {
        for (dtype, dims) in [(BF16, [128, 128]), (F32, [32, 48])] {
            Recipe { tokens: 70, decay, delta, dtype, dims, ..Recipe::default() }
                .draw()
                .check(target);
        }
    }
}

pub fn any_head_size(target: &Target) {
    let sizes = [[1, 1], [48, 100], [60, 60], [100, 48], [64, 128], [256, 256], [255, 3], [7, 249]];
    for (n, dims) in sizes.into_iter().enumerate() {
        let decay = [Decay::PerHead, Decay::PerChannel][n % 2];
        for tokens in [1, 67] {
            let (dtype, heads) = (FLOATS[n % 3], [1, 1]);
            Recipe { tokens, heads, dims, dtype, decay, ..Recipe::default() }.draw().check(target);
        }
    }
}

pub fn wide_values(target: &Target) {
    for (dims, decay, dtype) in [
        ([104, 512], Decay::PerHead, BF16),
        ([24, 1024], Decay::PerChannel, F16),
        ([7, 1001], Decay::PerHead, F32),
    ] {
        for tokens in [1, 5, 67] {
            let recipe = Recipe { tokens, heads: [1, 1], dims, dtype, decay, ..Recipe::default() };
            let mut case = recipe.draw();
            case.state.layout = Layout::dense().transposed(2, 2 + tokens % 3 % 2);
            case.final_state = Some(case.state.clone());
            case.check(target);
        }
    }
}

pub fn empty_calls(target: &Target) {
    Recipe { batch: 0, ..Recipe::default() }.draw().check(target);
    for (lengths, padding) in [(&[][..], 0), (&[], 70), (&[0, 0], 0), (&[0], 70)] {
        let case = Recipe::default().packed(lengths, padding).draw();
        assert_eq!(case.check(target).state, case.reference().state);
    }
}

pub fn more_rows_than_a_grid_axis(target: &Target) {
    let batch = if target.is_emulated() { 70 } else { 65_537 };
    let recipe = Recipe { batch, tokens: 1, heads: [1, 1], dims: [2, 1], ..Recipe::default() };
    Recipe { dtype: F32, ..recipe }.draw().check(target);
}

pub fn drawn_mixtures_of_options(target: &Target) {
    for seed in 0..if target.is_emulated() { 8 } else { 40 } {
        let random = &mut Random::new(seed);
        let recipe = Recipe {
            heads: random.pick(&[[1, 1], [1, 3], [2, 4]]),
            dims: [8 + random.below(70), 1 + random.below(70)],
            dtype: random.pick(&[F32, F32, BF16, F16]),
            decay: random.pick(&DECAYS),
            delta: random.pick(&[true, false]),
            fused: random.pick(&[true, false]),
            seed,
            ..Recipe::default()
        };
        let lengths = [3, 12, 80].map(|most| random.below(most));
        let mut case = recipe.packed(&lengths, random.below(3)).draw();
        let [start, end] = [&mut case.state, case.final_state.as_mut().unwrap()];
        for form in [&mut case.q, &mut case.k, &mut case.v, &mut case.out, start, end] {
            let layout = Layout::dense().transposed(random.below(4), random.below(4));
            form.layout = layout.padded(random.below(4), random.below(3)).offset(random.below(2));
        }
        case.check(target);
    }
}
