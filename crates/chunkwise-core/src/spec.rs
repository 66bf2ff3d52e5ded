//! The description of a tensor that is yet to be allocated.

use crate::{DType, Device, Result, Strided};

/// The dense tensor that a call would like its result in.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TensorSpec {
    /// The size of each axis.
    pub shape: Vec<usize>,
    /// The step along each axis, in elements. The elements leave no gaps.
    pub strides: Vec<usize>,
    /// The elements' type.
    pub dtype: DType,
    /// Where it belongs.
    pub device: Device,
}

impl TensorSpec {
    /// A tensor whose last axis is the fastest.
    pub fn contiguous(shape: &[usize], dtype: DType, device: Device) -> Self {
        let mut strides = vec![1usize; shape.len()];
        for axis in (1..shape.len()).rev() {
            strides[axis - 1] = strides[axis].saturating_mul(shape[axis].max(1));
        }
        Self { shape: shape.to_vec(), strides, dtype, device }
    }

    /// A contiguous tensor with the shape, type and device of `tensor`.
    pub(crate) fn like(tensor: &Strided) -> Self {
        Self::contiguous(tensor.shape(), tensor.dtype(), tensor.device())
    }

    /// The memory that it needs, or `usize::MAX` if no memory could hold it.
    pub fn bytes(&self) -> usize {
        self.shape.iter().fold(self.dtype.size(), |bytes, &size| bytes.saturating_mul(size))
    }

    /// The tensor as it would lie at `data`.
    #[doc(hidden)]
    pub fn at(&self, data: *mut u8) -> Result<Strided> {
        Strided::new(data, self.dtype, self.device, &self.shape, &self.strides)
    }
}
