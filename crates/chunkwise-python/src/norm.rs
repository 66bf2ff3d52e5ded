//! The gated RMS norm.

use chunkwise::{
    GatedRmsNorm, GatedRmsNormBackward, NormActivation, NormGradients, NormOptions, View,
};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::arguments::{choice, number};
use crate::call::Call;
use crate::error::Result;
use crate::fields::{Fields, arguments};
use crate::torch::Object;

/// `"silu"` or `"sigmoid"`.
pub fn norm_activation(name: &'static str, value: &Object<'_>) -> Result<NormActivation> {
    choice(name, value, &[("silu", NormActivation::Silu), ("sigmoid", NormActivation::Sigmoid)])
}

arguments! {
    /// Those of both passes.
    Arguments { x, gate, weight, activation, eps, gate_first }
}

impl<'py> Arguments<'py> {
    /// x, the gate and the options.
    fn borrow(&self, call: &Call<'py>) -> Result<(View<'_>, View<'_>, NormOptions<'_>)> {
        let (x, gate) = (call.input("x", &self.x)?, call.input("gate", &self.gate)?);
        let mut options = NormOptions::default();
        options.weight = call.optional("weight", &self.weight)?;
        options.activation = norm_activation("activation", &self.activation)?;
        options.eps = number("eps", &self.eps)?;
        options.gate_first = self.gate_first.is_truthy()?;
        Ok((x, gate, options))
    }
}

/// The forward pass.
#[pyfunction]
pub fn gated_rms_norm<'py>(
    arguments: &Bound<'py, PyTuple>,
    out: &Object<'py>,
) -> Result<Option<(Object<'py>,)>> {
    let arguments = Arguments::unpack(arguments)?;
    let call = Call::new("gated_rms_norm", &arguments.x)?;
    let (x, gate, options) = arguments.borrow(&call)?;
    call.in_place("out", out)?;
    if call.needs_autograd()? {
        return Ok(None);
    }
    let norm = GatedRmsNorm::new(x, gate, options)?;
    let y = call.out_or_new(out, || norm.output_spec())?;
    call.run(norm.plan(call.result(&y)?, &call.context(x.device())?)?)?;
    Ok(Some((y,)))
}

/// The `wanted` ones among the gradients of x, the gate and the weight. It has no state, so
/// `_d_final_state` is `None`.
#[pyfunction]
pub fn gated_rms_norm_backward<'py>(
    arguments: &Bound<'py, PyTuple>,
    d_out: &Object<'py>,
    _d_final_state: &Object<'py>,
    wanted: [Object<'py>; 3],
) -> Result<Option<[Option<Object<'py>>; 3]>> {
    let arguments = Arguments::unpack(arguments)?;
    let call = Call::new("gated_rms_norm_backward", &arguments.x)?;
    let ((x, gate, options), d_out) = (arguments.borrow(&call)?, call.input("d_out", d_out)?);
    if call.needs_autograd()? {
        return Ok(None);
    }
    let backward = GatedRmsNormBackward::new(x, gate, options, d_out)?;
    let gradients = call.allocate_wanted(backward.gradient_specs().into_array(), wanted)?;
    let views = NormGradients::from_array(call.results(&gradients)?);
    call.run(backward.plan(views, &call.context(x.device())?)?)?;
    Ok(Some(gradients))
}
