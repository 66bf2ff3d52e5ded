//! How a test holds one argument.

use chunkwise_core::DType;

use crate::{Array, Layout, Target, Tensor};

/// A tensor's type and layout.
#[derive(Clone, Debug)]
pub struct Form {
    /// The type of its elements.
    pub dtype: DType,
    /// Their places in memory.
    pub layout: Layout,
}

impl Form {
    /// With the default layout.
    pub fn dense(dtype: DType) -> Self {
        Self { dtype, layout: Layout::dense() }
    }

    /// [`Target::input`] in this form.
    pub fn put<'t>(&self, target: &'t Target, values: &Array) -> Tensor<'t> {
        target.input(values, self.dtype, &self.layout)
    }

    /// [`Target::output`] in this form.
    pub fn output<'t>(&self, target: &'t Target, shape: &[usize]) -> Tensor<'t> {
        target.output(shape, self.dtype, &self.layout)
    }
}
