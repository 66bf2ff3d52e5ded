//! Min-p and sampling.

use chunkwise::{MinPOptions, MinPRenorm, PerRow, Sample, SampleOptions};
use pyo3::prelude::*;
use pyo3::types::{PyFloat, PyInt, PyTuple};

use crate::arguments::{count, number, wrapping_integer};
use crate::call::Call;
use crate::error::Result;
use crate::fields::{Fields, arguments};
use crate::torch::Object;

/// A tensor, or else a number that `read` accepts.
fn per_row<'a, 'py, T>(
    call: &Call<'py>,
    name: &'static str,
    value: &'a Object<'py>,
    read: fn(&'static str, &Object<'_>) -> Result<T>,
) -> Result<PerRow<'a, T>> {
    let plain = value.is_instance_of::<PyFloat>() || value.is_instance_of::<PyInt>();
    if !plain && value.is_instance(call.torch.tensor_class.bind(value.py()))? {
        return Ok(PerRow::Tensor(call.input(name, value)?));
    }
    Ok(PerRow::Number(read(name, value)?))
}

arguments! {
    /// Those of `min_p_renorm`.
    MinPArguments { probs, min_p, top_k, top_p, pdl }
}

arguments! {
    /// Those of `sample`.
    SampleArguments { logits, temperature, top_k, top_p, min_p, seed, offset, pdl }
}

fn read_cuts<'a, 'py>(
    call: &Call<'py>,
    top_k: &'a Object<'py>,
    top_p: &'a Object<'py>,
) -> Result<(PerRow<'a, u64>, PerRow<'a, f32>)> {
    let top_k = per_row(call, "top_k", top_k, |name, value| Ok(count(name, value)? as u64))?;
    Ok((top_k, per_row(call, "top_p", top_p, number)?))
}

/// The renormalised probabilities.
#[pyfunction]
pub fn min_p_renorm<'py>(
    arguments: &Bound<'py, PyTuple>,
    out: &Object<'py>,
) -> Result<Option<(Object<'py>,)>> {
    let MinPArguments { probs, min_p, top_k, top_p, pdl } = &MinPArguments::unpack(arguments)?;
    let call = Call::new("min_p_renorm", probs)?;
    let (rows, min_p) = (call.input("probs", probs)?, per_row(&call, "min_p", min_p, number)?);
    let mut options = MinPOptions::default();
    (options.top_k, options.top_p) = read_cuts(&call, top_k, top_p)?;
    options.pdl = pdl.is_truthy()?;
    call.in_place("out", out)?;
    if call.needs_autograd()? {
        return Ok(None);
    }
    let renorm = MinPRenorm::new(rows, min_p, options)?;
    let kept = call.out_or_new(out, || renorm.output_spec())?;
    call.run(renorm.plan(call.result(&kept)?, &call.context(rows.device())?)?)?;
    Ok(Some((kept,)))
}

/// The drawn ids. They have no gradient, so it always runs.
#[pyfunction]
pub fn sample<'py>(arguments: &Bound<'py, PyTuple>, out: &Object<'py>) -> Result<(Object<'py>,)> {
    let SampleArguments { logits, temperature, top_k, top_p, min_p, seed, offset, pdl } =
        &SampleArguments::unpack(arguments)?;
    let call = Call::new("sample", logits)?;
    let rows = call.input("logits", logits)?;
    let seed = per_row(&call, "seed", seed, wrapping_integer)?;
    let mut options = SampleOptions::default();
    options.temperature = per_row(&call, "temperature", temperature, number)?;
    (options.top_k, options.top_p) = read_cuts(&call, top_k, top_p)?;
    options.min_p = per_row(&call, "min_p", min_p, number)?;
    options.offset = per_row(&call, "offset", offset, wrapping_integer)?;
    options.pdl = pdl.is_truthy()?;
    call.in_place("out", out)?;
    let draw = Sample::new(rows, seed, options)?;
    let ids = call.out_or_new(out, || draw.output_spec())?;
    call.run(draw.plan(call.result(&ids)?, &call.context(rows.device())?)?)?;
    Ok((ids,))
}
