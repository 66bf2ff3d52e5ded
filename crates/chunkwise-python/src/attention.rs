//! Linear attention.

use chunkwise::{AttentionOptions, Gate, LinearAttention};
use pyo3::intern;
use pyo3::prelude::*;

use crate::arguments::{number, optional};
use crate::call::Call;
use crate::error::{Result, wrong_class};
use crate::state::StateArgument;
use crate::torch::Object;

/// The fields of a Python `Gate`.
pub struct GateArgument<'py> {
    a_log: Object<'py>,
    dt_bias: Object<'py>,
    lower_bound: Option<f32>,
}

impl<'py> GateArgument<'py> {
    pub fn new(call: &Call<'py>, gate: &Object<'py>) -> Result<Self> {
        let py = gate.py();
        if !gate.is_instance(call.torch.gate_class.bind(py))? {
            return Err(wrong_class("gate", "a chunkwise.Gate", gate));
        }
        let lower_bound = gate.getattr(intern!(py, "lower_bound"))?;
        Ok(Self {
            a_log: gate.getattr(intern!(py, "a_log"))?,
            dt_bias: gate.getattr(intern!(py, "dt_bias"))?,
            lower_bound: optional("lower_bound", &lower_bound, number)?,
        })
    }

    pub fn borrow(&self, call: &Call<'py>) -> Result<Gate<'_>> {
        let mut gate = Gate::new(call.input("a_log", &self.a_log)?);
        gate.dt_bias = call.optional("dt_bias", &self.dt_bias)?;
        gate.lower_bound = self.lower_bound;
        Ok(gate)
    }
}

/// The forward pass: `(o, state)`.
#[pyfunction]
#[expect(clippy::too_many_arguments, reason = "they are the Python function's")]
pub fn linear_attention<'py>(
    q: &Object<'py>,
    k: &Object<'py>,
    v: &Object<'py>,
    log_decay: &Object<'py>,
    beta: &Object<'py>,
    scale: &Object<'py>,
    normalize_qk: &Object<'py>,
    qk_eps: &Object<'py>,
    gate: &Object<'py>,
    beta_sigmoid_scale: &Object<'py>,
    cu_seqlens: &Object<'py>,
    state: &Object<'py>,
    return_state: &Object<'py>,
    out: &Object<'py>,
) -> Result<Option<(Object<'py>, Option<Object<'py>>)>> {
    let call = Call::new(q.py(), "linear_attention")?;
    let gate = optional("gate", gate, |_, gate| GateArgument::new(&call, gate))?;
    let state = StateArgument::new(&call, state)?;
    let (queries, keys, values) = (call.input("q", q)?, call.input("k", k)?, call.input("v", v)?);
    let mut options = AttentionOptions::default();
    options.log_decay = call.optional("log_decay", log_decay)?;
    options.beta = call.optional("beta", beta)?;
    options.scale = optional("scale", scale, number)?;
    options.normalize_qk = normalize_qk.is_truthy()?;
    options.qk_eps = number("qk_eps", qk_eps)?;
    options.gate = gate.as_ref().map(|gate| gate.borrow(&call)).transpose()?;
    options.beta_sigmoid_scale = optional("beta_sigmoid_scale", beta_sigmoid_scale, number)?;
    options.cu_seqlens = call.optional("cu_seqlens", cu_seqlens)?;
    options.state = state.borrow(&call)?;
    options.return_state = return_state.is_truthy()?;
    call.in_place("out", out)?;
    if call.needs_autograd()? {
        return Ok(None);
    }
    let attention = LinearAttention::new(queries, keys, values, options)?;
    let o = call.out_or_new(out, || attention.output_spec(), v)?;
    let last = call.allocate_optional(attention.state_spec(), v)?;
    let context = call.context(values.device())?;
    call.run(attention.plan(call.result(&o)?, call.optional_result(&last)?, &context)?, v)?;
    Ok(Some((o, last)))
}
