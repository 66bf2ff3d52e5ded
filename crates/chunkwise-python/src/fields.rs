//! The arguments of an operation, which Python passes as one tuple.
//!
//! Each side declares them once: [`arguments!`] here, and a `NamedTuple` there. The package compares
//! the two lists of names when it is imported.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use pyo3::types::iter::BoundTupleIterator;

/// A run of a tuple's items.
pub trait Fields<'py>: Sized {
    /// Appends the name of each item.
    fn names(all: &mut Vec<&'static str>);

    /// `None` if the items run out.
    fn take(items: &mut BoundTupleIterator<'py>) -> Option<Self>;

    /// The whole of a tuple.
    fn unpack(tuple: &Bound<'py, PyTuple>) -> PyResult<Self> {
        let mut items = tuple.iter();
        let fields = Self::take(&mut items).filter(|_| items.len() == 0);
        fields.ok_or_else(|| PyTypeError::new_err("the tuple does not have the operation's fields"))
    }
}

/// Declares a struct with a Python object for each name. A list may end in `..name: Other`, for the
/// fields of another such struct.
macro_rules! arguments {
    ($(#[$doc:meta])* $owner:ident { $($field:ident),+ $(, ..$rest:ident: $other:ident)? $(,)? }) => {
        $(#[$doc])*
        pub struct $owner<'py> {
            $(pub $field: $crate::torch::Object<'py>,)+
            $(pub $rest: $other<'py>,)?
        }

        impl<'py> $crate::fields::Fields<'py> for $owner<'py> {
            fn names(all: &mut Vec<&'static str>) {
                all.extend([$(stringify!($field)),+]);
                $($other::names(all);)?
            }

            #[inline]
            fn take(items: &mut pyo3::types::iter::BoundTupleIterator<'py>) -> Option<Self> {
                Some(Self { $($field: items.next()?,)+ $($rest: $other::take(items)?,)? })
            }
        }
    };
}
pub(crate) use arguments;
