//! Where the rows of a norm's tensors lie.

use super::NormInputs;
use crate::{MAX_RANK, Result, Strided};

/// Tensors of one shape `[..., D]`, described as `[D, ...]` with the axes of their rows fastest first,
/// and with as few of those as their strides allow. All have [`MAX_RANK`] axes, the spare ones of size 1.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RowAxes<const N: usize> {
    /// The tensors.
    pub tensors: [Option<Strided>; N],
    /// The size of each axis of rows.
    pub sizes: [usize; MAX_RANK - 1],
    /// How many of those are in use: 1 or more.
    pub count: usize,
}

impl<const N: usize> RowAxes<N> {
    /// Merges the axes of `tensors`, which all have the shape of `inputs.x`.
    pub fn new(inputs: &NormInputs, tensors: [Option<&Strided>; N]) -> Result<Self> {
        let columns = inputs.x.shape().len() - 1;
        let stride = |axis: usize| tensors.map(|x| x.map_or(0, |x| x.strides()[axis]));
        let (mut shape, mut strides, mut last) = ([1; MAX_RANK], [[0; N]; MAX_RANK], 0);
        (shape[0], strides[0]) = (inputs.width, stride(columns));
        for (axis, &size) in inputs.x.shape()[..columns].iter().enumerate().rev() {
            if size == 1 {
                continue;
            }
            if last == 0 || stride(axis) != strides[last].map(|inner| inner * shape[last]) {
                last += 1;
                strides[last] = stride(axis);
            }
            shape[last] *= size;
        }
        let mut merged = [None; N];
        for (i, tensor) in tensors.into_iter().enumerate() {
            let Some(x) = tensor else { continue };
            let strides = strides.map(|axis| axis[i]);
            merged[i] = Some(Strided::new(x.data(), x.dtype(), x.device(), &shape, &strides)?);
        }
        let [_, sizes @ ..] = shape;
        Ok(Self { tensors: merged, sizes, count: last.max(1) })
    }

    /// The index of a row's first element.
    pub fn index(&self, mut row: usize) -> [usize; MAX_RANK] {
        let mut index = [0; MAX_RANK];
        for (axis, size) in self.sizes[..self.count - 1].iter().enumerate() {
            (index[1 + axis], row) = (row % size, row / size);
        }
        index[self.count] = row;
        index
    }
}
