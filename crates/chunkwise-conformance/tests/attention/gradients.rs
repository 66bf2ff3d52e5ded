//! One call of the backward pass, on a target and in the reference.

use chunkwise_conformance::{
    Array, Form, Random, Target, Tensor, Tolerance, assert_sums_close, rounded,
};
use chunkwise_core::attention::{AttentionBackwardInputs, AttentionGradients};
use chunkwise_core::{Report, State};

use crate::case::Case;

pub const GRADIENTS: [&str; 9] =
    ["d_q", "d_k", "d_v", "d_log_decay", "d_beta", "d_state", "d_a_log", "d_dt_bias", "d_skip"];

/// The upstream gradients are held as the case's output and final state would be.
pub struct Backward {
    pub case: Case,
    /// Its axes of size 1 are repeated, with stride 0.
    pub d_out: Array,
    pub d_final_state: Array,
    /// How each of the [`GRADIENTS`] is held.
    pub forms: [Form; 9],
    /// Whether there are runs of nearly equal tokens, over which most gradients cancel.
    pub has_runs: bool,
    /// Whether a sequence has one token. Its decay's gradient is then the sum of the products of the
    /// starting state and the final state's gradient, which may cancel by chance.
    pub has_lone_token: bool,
}

impl Backward {
    pub fn of(case: Case) -> Self {
        let random = &mut Random::new(9);
        let Case { q, k, v, log_decay, beta, state, gate, .. } = &case;
        Self {
            d_out: random.normal(&case.call.output_shape()),
            d_final_state: random.normal(&case.call.state_shape()),
            forms: [q, k, v, log_decay, beta, state, gate, gate, gate]
                .map(|x| Form::dense(x.dtype)),
            has_runs: false,
            has_lone_token: false,
            case,
        }
    }

    /// Those of the `wanted` gradients that the call has.
    pub fn run(&self, target: &Target, wanted: [bool; 9]) -> ([Option<Array>; 9], Report) {
        let case = &self.case;
        let start = case.call.state.as_ref().map(|state| case.state.put(target, state));
        let d_out = case.out.put(target, &self.d_out);
        let d_final_state = case.final_state.as_ref().map(|x| x.put(target, &self.d_final_state));
        let (d_out, d_final_state) =
            (d_out.expanded(&case.call.output_shape()), d_final_state.as_ref().map(Tensor::view));
        let start = start.as_ref().map(|start| State::Start(start.view()));
        case.with_arguments(target, start, |[q, k, v], options| {
            let inputs =
                AttentionBackwardInputs::new(q, k, v, options, d_out, d_final_state).unwrap();
            let specs = inputs.gradient_specs().into_array();
            let mut tensors: [_; 9] = std::array::from_fn(|i| {
                let (spec, form) = (specs[i].as_ref().filter(|_| wanted[i])?, &self.forms[i]);
                Some(form.output(target, &spec.shape))
            });
            let views = tensors.each_mut().map(|tensor| tensor.as_mut().map(Tensor::view_mut));
            let problem = inputs.with_outputs(AttentionGradients::from_array(views)).unwrap();
            // SAFETY: it was just validated, from tensors of this target that outlive the call.
            let report = unsafe { target.run(problem) };
            (tensors.each_ref().map(|tensor| tensor.as_ref().map(Tensor::read)), report)
        })
    }

    /// Requires the reference's gradients.
    pub fn check(&self, target: &Target) -> Report {
        self.check_some(target, [true; 9])
    }

    /// The same, for the `wanted` ones.
    pub fn check_some(&self, target: &Target, wanted: [bool; 9]) -> Report {
        let (case, (actual, report)) = (&self.case, self.run(target, wanted));
        let is_strided = case.is_strided() || self.d_out.shape()[3] < case.call.v.shape()[3];
        assert!(report.tuned || !target.is_cpu() || is_strided, "{report:?}");
        let given = rounded(&self.d_out, case.out.dtype);
        let d_out = Array::from_fn(&case.call.output_shape(), |at| {
            given[std::array::from_fn::<_, 4, _>(|axis| at[axis] % given.shape()[axis])]
        });
        let d_final_state =
            case.final_state.as_ref().map(|x| rounded(&self.d_final_state, x.dtype));
        let d = case.reference().backward(&d_out, d_final_state.as_ref());
        let d_state = case.call.state.as_ref().and(Some(d.state));
        let expected = [
            Some(d.q),
            Some(d.k),
            Some(d.v),
            d.log_decay,
            d.beta,
            d_state,
            d.a_log,
            d.dt_bias,
            d.skip,
        ];
        for (i, name) in GRADIENTS.into_iter().enumerate() {
            assert_eq!(
                actual[i].is_some(),
                wanted[i] && expected[i].is_some(),
                "whether there is {name}"
            );
            let (Some(actual), Some(expected)) = (&actual[i], &expected[i]) else { continue };
            let (forward, summed) = (case.tolerance(&self.forms[i]), expected.shape().len() < 3);
            let mut tolerance = Tolerance::attention_gradient(forward, summed);
            if self.has_runs && ["d_k", "d_v", "d_beta", "d_log_decay"].contains(&name) {
                tolerance = tolerance.over_runs(name == "d_log_decay");
            }
            let terms = match name {
                "d_log_decay" if summed || self.has_lone_token => &d.terms.log_decay,
                "d_beta" if self.has_runs => &d.terms.beta,
                "d_a_log" => &d.terms.a_log,
                "d_dt_bias" => &d.terms.dt_bias,
                _ => &None,
            };
            // The tokens of a chunk share some roundings, so their errors add up faster than by chance.
            let terms = terms.as_ref().map(|x| x.map(|x| if summed { 3.0 * x } else { x }));
            let name = format!("{name} of {}", report.kernel);
            assert_sums_close(&name, actual, expected, terms.as_ref(), tolerance);
        }
        report
    }
}
