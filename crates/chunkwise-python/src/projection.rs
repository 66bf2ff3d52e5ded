//! The interleaved projection.

use std::ops::Range;

use chunkwise::{Error, InterleavedLinear, Interleaving, ProjectionOptions};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyRange, PyTuple};

use crate::arguments::{count, integer, optional};
use crate::call::Call;
use crate::error::{Result, wrong_class};
use crate::fields::{Fields, arguments};
use crate::torch::{Object, Torch};

fn range(name: &'static str, value: &Object<'_>) -> Result<Range<usize>> {
    if !value.is_instance_of::<PyRange>() {
        return Err(wrong_class(name, "a range", value));
    }
    let py = value.py();
    if integer(name, &value.getattr(intern!(py, "step"))?)? != 1 {
        return Err(Error::value(name, "a range with step 1", value).into());
    }
    let start = count(name, &value.getattr(intern!(py, "start"))?)?;
    Ok(start..count(name, &value.getattr(intern!(py, "stop"))?)?)
}

arguments! {
    /// Those of the projection.
    Arguments { x, weight, bias, offset, width, period, heads }
}

/// The projection.
#[pyfunction]
pub fn interleaved_linear<'py>(
    arguments: &Bound<'py, PyTuple>,
    out: &Object<'py>,
) -> Result<Option<(Object<'py>,)>> {
    let Arguments { x, weight, bias, offset, width, period, heads } =
        &Arguments::unpack(arguments)?;
    let call = Call::new("interleaved_linear", x)?;
    let (tokens, weight) = (call.input("x", x)?, call.input("weight", weight)?);
    let interleaving = Interleaving {
        offset: count("offset", offset)?,
        width: count("width", width)?,
        period: count("period", period)?,
    };
    let mut options = ProjectionOptions::default();
    options.bias = call.optional("bias", bias)?;
    options.heads = optional("heads", heads, range)?;
    call.in_place("out", out)?;
    if call.needs_autograd()? {
        return Ok(None);
    }
    let projection = InterleavedLinear::new(tokens, weight, interleaving, options)?;
    let y = call.out_or_new(out, || projection.output_spec())?;
    call.run(projection.plan(call.result(&y)?, &call.context(tokens.device())?)?)?;
    Ok(Some((y,)))
}

/// Whether a GPU runs a tuned kernel for this `torch.dtype` and width.
#[pyfunction]
pub fn projection_is_tuned(dtype: &Object<'_>, width: usize) -> Result<bool> {
    let dtype = Torch::get(dtype.py())?.element_type(dtype);
    Ok(dtype.is_some_and(|dtype| chunkwise_cuda::projection_is_tuned(dtype, width)))
}
