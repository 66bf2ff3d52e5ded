//! Linear attention.

use std::sync::atomic::{AtomicBool, Ordering};

use chunkwise::{
    AttentionForm, AttentionGradients, AttentionOptions, Gate, LinearAttention,
    LinearAttentionBackward, State, TensorSpec, View,
};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::arguments::{choice, number, optional, pair};
use crate::call::Call;
use crate::error::Result;
use crate::fields::{Fields, arguments};
use crate::state::StateArgument;
use crate::torch::Object;

static BATCH_INVARIANT: AtomicBool = AtomicBool::new(false);

/// Sets the option `batch_invariant` of every later call, and returns what it was.
#[pyfunction]
pub fn set_batch_invariant(enabled: bool) -> bool {
    BATCH_INVARIANT.swap(enabled, Ordering::Relaxed)
}

arguments! {
    /// The arguments that a decoding step takes too. There is no gate where `a_log` is `None`.
    Recurrence {
        log_decay, beta, state, a_log, dt_bias, lower_bound, dt_limit, scales_values, skip,
        cu_seqlens, scale, normalize_qk, qk_eps, beta_sigmoid_scale,
    }
}

arguments! {
    /// Those of both passes.
    Arguments { q, k, v, return_state, form, ..recurrence: Recurrence }
}

impl<'py> Recurrence<'py> {
    /// All but the state.
    pub fn borrow(&self, call: &Call<'py>) -> Result<AttentionOptions<'_>> {
        let mut options = AttentionOptions::default();
        options.log_decay = call.optional("log_decay", &self.log_decay)?;
        options.beta = call.optional("beta", &self.beta)?;
        options.scale = optional("scale", &self.scale, number)?;
        options.normalize_qk = self.normalize_qk.is_truthy()?;
        options.qk_eps = number("qk_eps", &self.qk_eps)?;
        options.gate = optional("a_log", &self.a_log, |name, a_log| {
            let mut gate = Gate::new(call.input(name, a_log)?);
            gate.dt_bias = call.optional("dt_bias", &self.dt_bias)?;
            gate.lower_bound = optional("lower_bound", &self.lower_bound, number)?;
            gate.dt_limit = optional("dt_limit", &self.dt_limit, pair)?;
            gate.scales_values = self.scales_values.is_truthy()?;
            Ok(gate)
        })?;
        options.beta_sigmoid_scale =
            optional("beta_sigmoid_scale", &self.beta_sigmoid_scale, number)?;
        options.skip = call.optional("skip", &self.skip)?;
        options.cu_seqlens = call.optional("cu_seqlens", &self.cu_seqlens)?;
        options.batch_invariant = BATCH_INVARIANT.load(Ordering::Relaxed);
        Ok(options)
    }
}

impl<'py> Arguments<'py> {
    /// q, k, v and the options.
    fn borrow<'a>(
        &'a self,
        call: &Call<'py>,
        state: &'a StateArgument<'py>,
    ) -> Result<([View<'a>; 3], AttentionOptions<'a>)> {
        let views =
            [call.input("q", &self.q)?, call.input("k", &self.k)?, call.input("v", &self.v)?];
        let mut options = self.recurrence.borrow(call)?;
        let forms = [("chunked", AttentionForm::Chunked), ("recurrent", AttentionForm::Recurrent)];
        options.form = optional("form", &self.form, |name, form| choice(name, form, &forms))?;
        options.state = state.borrow(call)?;
        options.return_state = self.return_state.is_truthy()?;
        Ok((views, options))
    }
}

/// Whether the starting state is a transposed view of `[N, HV, V, K]`.
fn is_transposed(state: Option<&State<'_>>) -> bool {
    let Some(State::Start(start)) = state else { return false };
    matches!(start.strides(), &[_, _, 1, across] if across > 1)
}

fn transposed(mut state: TensorSpec) -> TensorSpec {
    (state.strides[2], state.strides[3]) = (1, state.shape[2]);
    state
}

/// The forward pass: `(o, state)`. The returned state has the given one's orientation.
#[pyfunction]
pub fn linear_attention<'py>(
    arguments: &Bound<'py, PyTuple>,
    out: &Object<'py>,
) -> Result<Option<(Object<'py>, Option<Object<'py>>)>> {
    let arguments = Arguments::unpack(arguments)?;
    let (like, state) = (&arguments.v, &arguments.recurrence.state);
    let call = Call::new("linear_attention", like)?;
    if state.is_none() && out.is_none() && call.is_surely_recorded(like)? {
        return Ok(None);
    }
    let state = StateArgument::new(&call, state)?;
    let ([q, k, v], options) = arguments.borrow(&call, &state)?;
    call.in_place("out", out)?;
    if call.needs_autograd()? {
        return Ok(None);
    }
    let orient = if is_transposed(options.state.as_ref()) { transposed } else { |state| state };
    let attention = LinearAttention::new(q, k, v, options)?;
    let o = call.out_or_new(out, || attention.output_spec())?;
    let last = call.allocate_optional(attention.state_spec().map(orient))?;
    let context = call.context(v.device())?;
    call.run(attention.plan(call.result(&o)?, call.optional_result(&last)?, &context)?)?;
    Ok(Some((o, last)))
}

/// Validates a forward pass that returns no state, and runs nothing.
#[pyfunction]
pub fn check_linear_attention<'py>(
    arguments: &Bound<'py, PyTuple>,
    out: &Object<'py>,
) -> Result<()> {
    let arguments = Arguments::unpack(arguments)?;
    let call = Call::new("linear_attention", &arguments.v)?;
    let state = StateArgument::new(&call, &arguments.recurrence.state)?;
    let ([q, k, v], options) = arguments.borrow(&call, &state)?;
    let (attention, out) = (LinearAttention::new(q, k, v, options)?, call.in_place("out", out)?);
    call.needs_autograd()?;
    let context = call.context(v.device())?;
    Ok(out.map_or(Ok(()), |out| attention.plan(out, None, &context).map(drop))?)
}

/// The `wanted` ones among the gradients, in the order of the arguments.
#[pyfunction]
pub fn linear_attention_backward<'py>(
    arguments: &Bound<'py, PyTuple>,
    d_out: &Object<'py>,
    d_final_state: &Object<'py>,
    wanted: [Object<'py>; 9],
) -> Result<Option<[Option<Object<'py>>; 9]>> {
    let arguments = Arguments::unpack(arguments)?;
    let (like, state) = (&arguments.v, &arguments.recurrence.state);
    let call = Call::new("linear_attention_backward", like)?;
    let state = StateArgument::new(&call, state)?;
    let ([q, k, v], options) = arguments.borrow(&call, &state)?;
    let d_out = call.input("d_out", d_out)?;
    let d_final_state = call.optional("d_final_state", d_final_state)?;
    if call.needs_autograd()? {
        return Ok(None);
    }
    let backward = LinearAttentionBackward::new(q, k, v, options, d_out, d_final_state)?;
    let gradients = call.allocate_wanted(backward.gradient_specs().into_array(), wanted)?;
    let views = AttentionGradients::from_array(call.results(&gradients)?);
    call.run(backward.plan(views, &call.context(v.device())?)?)?;
    Ok(Some(gradients))
}
