//! From the library's errors to Python's exceptions.

use chunkwise::Error;
use pyo3::exceptions::{PyRuntimeError, PyTypeError, PyValueError};
use pyo3::prelude::*;

/// An exception on its way to Python. It exists so that `?` accepts the errors of both sides.
pub struct Exception(PyErr);

pub type Result<T> = std::result::Result<T, Exception>;

impl From<PyErr> for Exception {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<Exception> for PyErr {
    fn from(exception: Exception) -> Self {
        exception.0
    }
}

impl From<Error> for Exception {
    #[cold]
    fn from(error: Error) -> Self {
        let message = error.to_string();
        Self(match error {
            Error::Type { .. } => PyTypeError::new_err(message),
            Error::Unavailable(_) | Error::Runtime(_) => PyRuntimeError::new_err(message),
            _ => PyValueError::new_err(message),
        })
    }
}

/// A `TypeError` in the words of the library's own.
#[cold]
pub fn wrong_type(name: &str, expected: &str, actual: impl std::fmt::Display) -> Exception {
    Exception(PyTypeError::new_err(format!("`{name}` must be {expected}, got {actual}")))
}

/// A `TypeError` that names the class of `value`.
#[cold]
pub fn wrong_class(name: &str, expected: &str, value: &Bound<'_, PyAny>) -> Exception {
    match value.get_type().fully_qualified_name() {
        Ok(class) => wrong_type(name, expected, class),
        Err(error) => error.into(),
    }
}
