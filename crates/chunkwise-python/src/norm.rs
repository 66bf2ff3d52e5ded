//! The gated RMS norm.

use chunkwise::{GatedRmsNorm, GatedRmsNormBackward, NormActivation, NormGradients, NormOptions};
use pyo3::prelude::*;

use crate::arguments::{choice, number};
use crate::call::Call;
use crate::error::Result;
use crate::torch::Object;

/// `"silu"` or `"sigmoid"`.
pub fn norm_activation(name: &'static str, value: &Object<'_>) -> Result<NormActivation> {
    choice(name, value, &[("silu", NormActivation::Silu), ("sigmoid", NormActivation::Sigmoid)])
}

fn options<'a, 'py>(
    call: &Call<'py>,
    weight: &'a Object<'py>,
    activation: &Object<'py>,
    eps: &Object<'py>,
) -> Result<NormOptions<'a>> {
    let mut options = NormOptions::default();
    options.weight = call.optional("weight", weight)?;
    options.activation = norm_activation("activation", activation)?;
    options.eps = number("eps", eps)?;
    Ok(options)
}

/// The forward pass.
#[pyfunction]
pub fn gated_rms_norm<'py>(
    x: &Object<'py>,
    gate: &Object<'py>,
    weight: &Object<'py>,
    activation: &Object<'py>,
    eps: &Object<'py>,
    out: &Object<'py>,
) -> Result<Option<Object<'py>>> {
    let call = Call::new("gated_rms_norm", x)?;
    let (values, gate) = (call.input("x", x)?, call.input("gate", gate)?);
    let options = options(&call, weight, activation, eps)?;
    call.in_place("out", out)?;
    if call.needs_autograd()? {
        return Ok(None);
    }
    let norm = GatedRmsNorm::new(values, gate, options)?;
    let y = call.out_or_new(out, || norm.output_spec())?;
    call.run(norm.plan(call.result(&y)?, &call.context(values.device())?)?)?;
    Ok(Some(y))
}

/// The `wanted` ones among the gradients of x, the gate and the weight.
#[pyfunction]
pub fn gated_rms_norm_backward<'py>(
    x: &Object<'py>,
    gate: &Object<'py>,
    weight: &Object<'py>,
    activation: &Object<'py>,
    eps: &Object<'py>,
    d_out: &Object<'py>,
    wanted: [Object<'py>; 3],
) -> Result<Option<[Option<Object<'py>>; 3]>> {
    let call = Call::new("gated_rms_norm_backward", x)?;
    let (values, gate) = (call.input("x", x)?, call.input("gate", gate)?);
    let (options, d_out) = (options(&call, weight, activation, eps)?, call.input("d_out", d_out)?);
    if call.needs_autograd()? {
        return Ok(None);
    }
    let backward = GatedRmsNormBackward::new(values, gate, options, d_out)?;
    let gradients = call.allocate_wanted(backward.gradient_specs().into_array(), wanted)?;
    let views = NormGradients::from_array(call.results(&gradients)?);
    call.run(backward.plan(views, &call.context(values.device())?)?)?;
    Ok(Some(gradients))
}
