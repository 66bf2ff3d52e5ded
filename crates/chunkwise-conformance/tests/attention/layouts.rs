//! Views and types.

use chunkwise_conformance::{Form, Layout, Target};
use chunkwise_core::DType::{BF16, F16, F32};

use crate::recipe::{Decay, Recipe};

pub fn slices_of_a_fused_projection(target: &Target) {
    let recipe = Recipe { batch: 2, tokens: 70, heads: [2, 4], fused: true, ..Recipe::default() };
    let mut case = recipe.draw();
    let slice = |start, len, of: usize| Layout::dense().padded(1, of - len).offset(start);
    case.q.layout = slice(0, 256, 1024);
    case.k.layout = slice(256, 256, 1024);
    case.v.layout = slice(512, 512, 1024);
    case.beta.layout = slice(0, 4, 8);
    case.log_decay.layout = slice(4, 4, 8);
    assert_eq!(case.check(target).report.copied, [""; 0]);
}

pub fn odd_views(target: &Target) {
    let layouts = [
        Layout::dense().transposed(1, 2),
        Layout::dense().transposed(0, 1).padded(2, 8),
        Layout::dense().transposed(1, 3),
        Layout::dense().offset(1),
        Layout::dense().padded(1, 3),
        Layout::dense().padded(3, 1),
    ];
    for (n, layout) in layouts.into_iter().enumerate() {
        let mut case = Recipe { batch: 2, tokens: 66, ..Recipe::default() }.draw();
        for form in [&mut case.q, &mut case.k, &mut case.v, &mut case.out, &mut case.state] {
            form.layout = layout.clone();
        }
        case.final_state = Some(case.state.clone());
        case.beta.layout = Layout::dense().transposed(1, 2).offset(n);
        case.log_decay.layout = Layout::dense().padded(2, n);
        case.gate.layout = Layout::dense().padded(0, 1);
        let tuned = case.check(target).report.tuned;
        assert!(!target.is_cpu() || tuned == layout.is_dense_along(3), "{layout:?}");
    }
    let recipe = Recipe { tokens: 66, decay: Decay::PerChannel, fused: true, ..Recipe::default() };
    let mut case = recipe.draw();
    case.k.layout = Layout::dense().offset(3);
    case.log_decay.layout = Layout::dense().transposed(1, 3);
    case.gate.layout = Layout::dense().padded(0, 1);
    assert!(!case.check(target).report.tuned || !target.is_cpu());
}

/// TMA would write the rest of the 16 bytes in which a row ends.
pub fn gaps_after_the_output_rows_are_kept(target: &Target) {
    let mut case = Recipe { tokens: 66, dims: [104, 100], ..Recipe::default() }.draw();
    case.out.layout = Layout::dense().padded(2, 4);
    case.check(target);
}

pub fn a_type_for_each_tensor(target: &Target) {
    for (tokens, [a, b, c]) in
        [(66, [BF16, F16, F32]), (1, [F16, F32, BF16]), (66, [F32, BF16, F16])]
    {
        let mut case = Recipe { tokens, dtype: a, fused: true, ..Recipe::default() }.draw();
        (case.log_decay.dtype, case.gate.dtype, case.beta.dtype) = (b, c, c);
        (case.state.dtype, case.out.dtype, case.final_state) = (b, c, Some(Form::dense(b)));
        case.check(target);
        (case.k.dtype, case.v.dtype) = (b, c);
        case.check(target);
    }
}

pub fn states_in_both_orientations_or_absent(target: &Target) {
    let forms = [Layout::dense(), Layout::dense().transposed(2, 3)]
        .map(|layout| Some(Form { dtype: F32, layout }));
    let forms = [&forms[..], &[None]].concat();
    for tokens in [1, 66] {
        for (start, end) in forms.iter().flat_map(|x| forms.iter().map(move |y| (x, y))) {
            let mut case = Recipe { batch: 2, tokens, heads: [1, 1], ..Recipe::default() }.draw();
            match start {
                Some(form) => case.state = form.clone(),
                None => case.call.state = None,
            }
            case.final_state = end.clone();
            assert!(case.check(target).report.tuned || !target.is_cpu());
        }
    }
}
