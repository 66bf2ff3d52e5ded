//! Arguments that are not tensors.

use chunkwise::{DType, Error};
use pyo3::exceptions::PyOverflowError;
use pyo3::prelude::*;
use pyo3::types::{PyFloat, PyInt, PyString};

use crate::error::{Result, wrong_class, wrong_type};
use crate::torch::{Object, Torch};

/// Reads an argument that may be `None`.
pub fn optional<'a, 'py, T>(
    name: &'static str,
    value: &'a Object<'py>,
    read: impl FnOnce(&'static str, &'a Object<'py>) -> Result<T>,
) -> Result<Option<T>> {
    (!value.is_none()).then(|| read(name, value)).transpose()
}

/// A real number.
pub fn number(name: &'static str, value: &Object<'_>) -> Result<f32> {
    const EXPECTED: &str = "a number";
    if !value.is_instance_of::<PyFloat>() {
        refuse_tensor(name, EXPECTED, value)?;
    }
    let number = value.extract::<f64>().map_err(|error| {
        if error.is_instance_of::<PyOverflowError>(value.py()) {
            return Error::value(name, "finite", "a number too large for a float").into();
        }
        wrong_class(name, EXPECTED, value)
    })?;
    Ok(number as f32)
}

/// Two real numbers in a tuple or a list.
pub fn pair(name: &'static str, value: &Object<'_>) -> Result<[f32; 2]> {
    const EXPECTED: &str = "a pair of numbers";
    refuse_tensor(name, EXPECTED, value)?;
    let [first, second] =
        value.extract::<[Object<'_>; 2]>().map_err(|_| wrong_type(name, EXPECTED, value))?;
    Ok([number(name, &first)?, number(name, &second)?])
}

/// An integer that fits 64 bits.
pub fn integer(name: &'static str, value: &Object<'_>) -> Result<i64> {
    const EXPECTED: &str = "an integer";
    if !value.is_instance_of::<PyInt>() {
        refuse_tensor(name, EXPECTED, value)?;
    }
    value.extract::<i64>().map_err(|error| {
        if error.is_instance_of::<PyOverflowError>(value.py()) {
            return Error::value(name, "an integer of 64 bits", value).into();
        }
        wrong_class(name, EXPECTED, value)
    })
}

/// Any integer, modulo 2^64.
pub fn wrapping_integer(name: &'static str, value: &Object<'_>) -> Result<u64> {
    // SAFETY: the thread is attached and the object is alive. A failure is fetched just below.
    let wrapped = unsafe { pyo3::ffi::PyLong_AsUnsignedLongLongMask(value.as_ptr()) };
    if wrapped == u64::MAX && PyErr::take(value.py()).is_some() {
        return Err(wrong_class(name, "an integer", value));
    }
    Ok(wrapped)
}

/// An integer that is 0 or more.
pub fn count(name: &'static str, value: &Object<'_>) -> Result<usize> {
    let count = integer(name, value)?;
    Ok(usize::try_from(count).map_err(|_| Error::value(name, "0 or more", count))?)
}

/// A `torch.dtype`.
pub fn element_type(name: &'static str, value: &Object<'_>) -> Result<DType> {
    let known = Torch::get(value.py())?.element_type(value);
    known.ok_or_else(|| wrong_type(name, "torch.float32, torch.bfloat16 or torch.float16", value))
}

/// One of a few words.
pub fn choice<T: Copy>(name: &'static str, value: &Object<'_>, known: &[(&str, T)]) -> Result<T> {
    let expected = || known.iter().map(|(word, _)| format!("{word:?}")).collect::<Vec<_>>();
    let Ok(given) = value.cast::<PyString>() else {
        return Err(wrong_class(name, &expected().join(" or "), value));
    };
    let given = given.to_str()?;
    match known.iter().find(|(word, _)| *word == given) {
        Some(&(_, meaning)) => Ok(meaning),
        None => Err(Error::value(name, expected().join(" or "), format!("{given:?}")).into()),
    }
}

/// A tensor would convert itself to a number, but that waits for the GPU and drops its gradient.
fn refuse_tensor(name: &str, expected: &str, value: &Object<'_>) -> Result<()> {
    if value.is_instance(Torch::get(value.py())?.tensor_class.bind(value.py()))? {
        return Err(wrong_class(name, expected, value));
    }
    Ok(())
}
