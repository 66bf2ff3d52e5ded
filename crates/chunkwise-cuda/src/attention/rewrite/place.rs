//! Tensors in scratch memory, and the two views of a tensor with several updates a token.

use chunkwise_core::{DType, Device, Result, ScratchLayout, Strided, TensorSpec};

/// A contiguous tensor in scratch memory.
pub(in crate::attention) struct Place {
    spec: TensorSpec,
    offset: usize,
}

impl Place {
    pub fn new(shape: &[usize], dtype: DType, device: Device, scratch: &mut ScratchLayout) -> Self {
        let spec = TensorSpec::contiguous(shape, dtype, device);
        Self { offset: scratch.reserve(spec.bytes()), spec }
    }

    /// One `[B, T n, heads, columns]` for a tensor `[B, T, heads, columns, ...]` and n `updates`.
    pub(super) fn for_updates(like: &Strided, updates: usize, scratch: &mut ScratchLayout) -> Self {
        let sizes = like.shape();
        let shape = [sizes[0], sizes[1].saturating_mul(updates), sizes[2], sizes[3]];
        Self::new(&shape, like.dtype(), like.device(), scratch)
    }

    /// Where it lies, given the memory of the layout that `new` was given.
    pub fn at(&self, scratch: *mut u8) -> Result<Strided> {
        self.spec.at(scratch.wrapping_add(self.offset))
    }
}

/// `[B, T n, heads, columns]` as `[B, T, heads, columns, n]`.
pub(super) fn by_token(rows: Strided, updates: usize) -> Result<Strided> {
    rows.unflatten(1, [rows.shape()[1] / updates, updates])?.transpose(2, 3)?.transpose(3, 4)
}

/// The reverse, if the strides allow it. A tensor without an axis of updates stays as it is.
pub(in crate::attention) fn by_update(tensor: &Strided) -> Option<Strided> {
    let (&[batch, tokens, heads, columns, updates], strides) = (tensor.shape(), tensor.strides())
    else {
        return Some(*tensor);
    };
    let shape = [batch, tokens * updates, heads, columns];
    let merged = [strides[0], strides[4], strides[2], strides[3]];
    let rows = Strided::new(tensor.data(), tensor.dtype(), tensor.device(), &shape, &merged).ok();
    rows.filter(|_| tokens <= 1 || strides[1] == updates * strides[4])
}

/// A tensor `[B, T, HV, ...]` such as beta, with an axis of one column after its heads.
pub(super) fn with_columns(tensor: &Strided) -> Strided {
    tensor.repeat_along_new_axis(3, 1)
}

/// The reverse, for a tensor of four axes.
pub(super) fn without_columns(tensor: &Strided) -> Result<Strided> {
    let (shape, strides) = (&tensor.shape()[..3], &tensor.strides()[..3]);
    Strided::new(tensor.data(), tensor.dtype(), tensor.device(), shape, strides)
}
