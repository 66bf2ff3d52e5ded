//! Gated DeltaProduct: several delta updates for each token.

use chunkwise_conformance::{Layout, Target};
use chunkwise_core::DType::{BF16, F32};

use crate::gradients::Backward;
use crate::mamba::needs_few_shapes;
use crate::pools::Tables;
use crate::recipe::{Decay, Recipe};

fn recipes() -> [Recipe; 5] {
    let usual = Recipe {
        updates: Some(3),
        heads: [1, 1],
        dims: [128, 64],
        fused: true,
        ..Recipe::default()
    };
    let small = Recipe { heads: [1, 2], dims: [32, 24], ..usual.clone() };
    [
        usual.packed(&[45, 0, 1, 23], 3),
        Recipe {
            updates: Some(2),
            batch: 2,
            tokens: 35,
            dtype: F32,
            decay: Decay::PerChannel,
            ..small.clone()
        },
        Recipe {
            updates: Some(4),
            tokens: 20,
            dtype: BF16,
            decay: Decay::Fixed,
            fused: false,
            ..small.clone()
        },
        Recipe { updates: Some(1), tokens: 20, ..small.clone() },
        Recipe { mamba: true, ..small.packed(&[1, 1, 12], 1) },
    ]
}

fn outputs_and_states(target: &Target) {
    for recipe in recipes().into_iter().take(if needs_few_shapes(target) { 1 } else { 5 }) {
        let mut case = recipe.draw();
        case.check(target);
        // As in a fused projection, a token's last update is not followed by the next token's first.
        [case.k.layout, case.v.layout] = [(); 2].map(|()| Layout::dense().padded(1, 8));
        let report = case.check(target).report;
        assert!(report.copied.is_empty(), "{report:?}");
    }
    Recipe { updates: Some(3), batch: 3, tokens: 1, ..Recipe::default() }.draw().check(target);
}

fn a_long_sequence_is_split_within_a_token(target: &Target) {
    let target = &target.with_sm_count(12);
    let mut case = recipes()[0].clone().packed(&[500], 0).draw();
    case.check_split(target);
    // The gate is then nearly closed, and so slow a decay leaves out none of the history.
    case.call.log_decay = case.call.log_decay.map(|x| x.map(|x| x - 8.0));
    case.check_split(target);
}

fn a_pool_counts_tokens(target: &Target) {
    let tables = Tables {
        read: Some(vec![0, -1, -1]),
        write: Some(vec![1, 0, 3, 5, -1, -1]),
        after: Some(vec![2, 30, 1, 900, 0, 0]),
        null_slot: None,
    };
    for lengths in [[90, 3, 20], [4, 2, 1]] {
        tables.check(&recipes()[0].clone().packed(&lengths, 2).draw(), target);
    }
}

fn every_gradient(target: &Target) {
    for recipe in recipes().into_iter().take(if needs_few_shapes(target) { 1 } else { 5 }) {
        Backward::of(recipe.draw()).check(target);
    }
}

/// Chunks then start within a token, and two value heads sum their parts of dq.
fn gradients_need_no_copy_of_q(target: &Target) {
    for (updates, heads, dims) in [(3, [1, 1], [128, 64]), (2, [1, 2], [96, 128])] {
        let recipe = Recipe { updates: Some(updates), heads, dims, ..recipes()[0].clone() };
        let report = Backward::of(recipe.packed(&[7, 0, 100], 3).draw()).check(target);
        let sweeps = target.facts().is_some_and(|facts| facts.uses_wgmma());
        assert!(!sweeps || (report.tuned && report.copied == ["log_decay"]), "{report:?}");
    }
}

/// A token's last update in dk is not followed by the next token's first, so dk passes through scratch memory.
fn a_copied_gradient_is_not_reported_as_tuned(target: &Target) {
    let mut backward = Backward::of(recipes()[0].clone().packed(&[7, 20], 3).draw());
    backward.forms[1].layout = Layout::dense().padded(1, 8);
    let report = backward.check(target);
    assert!(!report.tuned || target.is_cpu(), "{report:?}");
}

chunkwise_conformance::on_every_target!(
    outputs_and_states,
    a_long_sequence_is_split_within_a_token,
    a_pool_counts_tokens,
    every_gradient,
    gradients_need_no_copy_of_q,
    a_copied_gradient_is_not_reported_as_tuned
);
