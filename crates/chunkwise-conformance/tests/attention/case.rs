//! One call of linear attention, on a target and in the reference.

use chunkwise_conformance::{Array, Form, Target, Tensor, Tolerance, assert_close, rounded};
use chunkwise_core::attention::{AttentionForm, AttentionInputs, AttentionOptions, Gate};
use chunkwise_core::{DType, Report, State, View, ViewMut};
use chunkwise_reference::attention::Attention;

use crate::recipe::Recipe;

/// The values of a call, and the form of each tensor.
#[derive(Clone)]
pub struct Case {
    pub name: String,
    pub call: Attention,
    pub q: Form,
    pub k: Form,
    pub v: Form,
    pub log_decay: Form,
    /// Of the gate's parameters and of the skip.
    pub gate: Form,
    pub beta: Form,
    pub state: Form,
    pub out: Form,
    /// `None` returns no state.
    pub final_state: Option<Form>,
    pub index_type: DType,
    pub batch_invariant: bool,
    pub form: Option<AttentionForm>,
    /// Offsets that the target gets in place of the reference's.
    pub raw_offsets: Option<Vec<i64>>,
}

pub struct Outcome {
    pub out: Array,
    pub state: Option<Array>,
    pub report: Report,
}

impl Case {
    pub fn new(recipe: &Recipe, call: Attention) -> Self {
        let [narrow, wide] = [recipe.dtype, DType::F32].map(Form::dense);
        Self {
            name: format!("{recipe:?}"),
            call,
            q: narrow.clone(),
            k: narrow.clone(),
            v: narrow.clone(),
            log_decay: if recipe.fused { narrow.clone() } else { wide.clone() },
            gate: wide.clone(),
            beta: narrow.clone(),
            state: wide.clone(),
            out: narrow,
            final_state: Some(wide),
            index_type: DType::I32,
            batch_invariant: false,
            form: None,
            raw_offsets: None,
        }
    }

    /// The call with the values that the target sees.
    pub fn reference(&self) -> Attention {
        let mut call = self.call.clone();
        let (a_log, dt_bias) =
            call.gate.as_mut().map_or((None, None), |x| (Some(&mut x.a_log), x.dt_bias.as_mut()));
        for (values, form) in [
            (Some(&mut call.q), &self.q),
            (Some(&mut call.k), &self.k),
            (Some(&mut call.v), &self.v),
            (call.log_decay.as_mut(), &self.log_decay),
            (a_log, &self.gate),
            (dt_bias, &self.gate),
            (call.skip.as_mut(), &self.gate),
            (call.beta.as_mut(), &self.beta),
            (call.state.as_mut(), &self.state),
        ] {
            values.into_iter().for_each(|values| *values = rounded(values, form.dtype));
        }
        call
    }

    /// What a result held in `form` may be off by.
    pub fn tolerance(&self, form: &Form) -> Tolerance {
        let forms = [&self.q, &self.k, &self.v, form];
        forms.iter().fold(Tolerance::EXACT, |most, x| most.or(Tolerance::attention(x.dtype)))
    }

    pub fn run(&self, target: &Target) -> Outcome {
        let start = self.call.state.as_ref().map(|state| self.state.put(target, state));
        let shape = self.call.state_shape();
        let mut end = self.final_state.as_ref().map(|x| x.output(target, &shape));
        let start = start.as_ref().map(|start| State::Start(start.view()));
        let (out, report) = self.run_with(target, start, end.as_mut().map(Tensor::view_mut));
        Outcome { out, state: end.as_ref().map(Tensor::read), report }
    }

    /// Runs with states that the caller has put on the target.
    pub fn run_with(
        &self,
        target: &Target,
        state: Option<State<'_>>,
        final_state: Option<ViewMut<'_>>,
    ) -> (Array, Report) {
        self.with_arguments(target, state, |[q, k, v], mut options| {
            options.return_state = final_state.is_some();
            let mut out = self.out.output(target, &self.call.output_shape());
            let inputs = AttentionInputs::new(q, k, v, options).unwrap();
            let problem = inputs.with_outputs(out.view_mut(), final_state).unwrap();
            // SAFETY: it was just validated, from tensors of this target that outlive the call.
            let report = unsafe { target.run(problem) };
            (out.read(), report)
        })
    }

    /// Puts the inputs on the target, and gives q, k, v and the options to `run`.
    pub fn with_arguments<R>(
        &self,
        target: &Target,
        state: Option<State<'_>>,
        run: impl FnOnce([View<'_>; 3], AttentionOptions<'_>) -> R,
    ) -> R {
        println!("{}", self.name);
        let call = &self.call;
        let [q, k, v] = [(&self.q, &call.q), (&self.k, &call.k), (&self.v, &call.v)]
            .map(|(form, values)| form.put(target, values));
        let [log_decay, a_log, dt_bias, beta, skip] = [
            (&self.log_decay, call.log_decay.as_ref()),
            (&self.gate, call.gate.as_ref().map(|gate| &gate.a_log)),
            (&self.gate, call.gate.as_ref().and_then(|gate| gate.dt_bias.as_ref())),
            (&self.beta, call.beta.as_ref()),
            (&self.gate, call.skip.as_ref()),
        ]
        .map(|(form, values)| values.map(|values| form.put(target, values)));
        let offsets = call.cu_seqlens.as_ref().map(|x| x.iter().map(|&x| x as i64).collect());
        let offsets = self.raw_offsets.clone().or(offsets);
        let offsets = offsets.map(|x| target.indices(&x, &[x.len()], self.index_type));

        let mut options = AttentionOptions::default();
        options.log_decay = log_decay.as_ref().map(Tensor::view);
        options.beta = beta.as_ref().map(Tensor::view);
        (options.batch_invariant, options.form) = (self.batch_invariant, self.form);
        options.scale = call.scale.map(|scale| scale as f32);
        options.normalize_qk = call.norm_eps.is_some();
        options.qk_eps = call.norm_eps.map_or(options.qk_eps, |eps| eps as f32);
        options.gate = call.gate.as_ref().zip(a_log.as_ref()).map(|(given, a_log)| {
            let mut gate = Gate::new(a_log.view());
            gate.dt_bias = dt_bias.as_ref().map(Tensor::view);
            gate.lower_bound = given.lower_bound.map(|bound| bound as f32);
            gate.dt_limit = given.dt_limit.map(|limit| limit.map(|x| x as f32));
            gate.scales_values = given.scales_values;
            gate
        });
        options.beta_sigmoid_scale = call.beta_sigmoid_scale.map(|scale| scale as f32);
        options.cu_seqlens = offsets.as_ref().map(Tensor::view);
        options.skip = skip.as_ref().map(Tensor::view);
        options.state = state;
        run([q.view(), k.view(), v.view()], options)
    }

    /// Whether a tensor's last axis is not dense. The CPU is tuned for every other case.
    pub fn is_strided(&self) -> bool {
        let forms = [&self.q, &self.k, &self.v, &self.out, &self.log_decay, &self.state];
        forms.into_iter().chain(&self.final_state).any(|form| !form.layout.is_dense_along(3))
    }

    /// Requires the reference's output and state.
    pub fn check(&self, target: &Target) -> Outcome {
        self.check_within(target, Tolerance::EXACT)
    }

    /// As [`Case::check`], and requires a GPU to split the call over time, which changes some bits.
    pub fn check_split(&mut self, target: &Target) -> Outcome {
        let outcome = self.check(target);
        if !target.is_cpu() {
            self.batch_invariant = true;
            assert!(
                self.run(target).out.values() != outcome.out.values(),
                "the call was not split"
            );
            self.batch_invariant = false;
        }
        outcome
    }

    /// As [`Case::check`], allowing `wider` if that is more than usual.
    pub fn check_within(&self, target: &Target, wider: Tolerance) -> Outcome {
        let (outcome, (out, state)) = (self.run(target), self.reference().forward());
        assert!(
            outcome.report.tuned || !target.is_cpu() || self.is_strided(),
            "{:?}",
            outcome.report
        );
        let name = |what| format!("{what} of {}", outcome.report.kernel);
        assert_close(&name("output"), &outcome.out, &out, self.tolerance(&self.out).or(wider));
        if let Some((actual, form)) = outcome.state.as_ref().zip(self.final_state.as_ref()) {
            assert_close(&name("state"), actual, &state, self.tolerance(form).or(wider));
        }
        outcome
    }
}
