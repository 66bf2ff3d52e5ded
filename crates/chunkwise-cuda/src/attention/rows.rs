//! Tensor maps of `[B, T, heads, columns]` tensors, whose boxes are 128 bytes of a chunk's rows.

use chunkwise_core::{Result, Strided};

use crate::{Cuda, Swizzle, TensorMap, TensorMapAxis, TensorMapSpec};

pub(super) const CHUNK_LEN: usize = 64;
const ROW_BYTES: usize = 128;

pub(super) fn is_mappable(tensor: &Strided) -> bool {
    let limit = (1 << 40) / tensor.dtype().size();
    let steps = |axis: usize| (1..limit).contains(&tensor.strides()[axis]);
    !tensor.shape().contains(&0)
        && tensor.has_aligned_runs(3, 16)
        && (0..3).all(|axis| tensor.shape()[axis] == 1 || steps(axis))
}

/// Its coordinates are the column, the token, the head and the batch row.
pub(super) fn map_chunks(cuda: &Cuda<'_>, tensor: &Strided) -> Result<TensorMap> {
    map_rows(cuda, tensor, CHUNK_LEN)
}

/// The same for chunks of that many tokens.
pub(super) fn map_rows(cuda: &Cuda<'_>, tensor: &Strided, tokens: usize) -> Result<TensorMap> {
    let bytes = tensor.dtype().size();
    let axis = |axis: usize, box_size| TensorMapAxis {
        size: tensor.shape()[axis],
        // An axis of size 1 has stride 0, and any valid one will do in its place.
        stride_bytes: if axis == 3 { bytes } else { (bytes * tensor.strides()[axis]).max(16) },
        box_size,
    };
    cuda.gpu.tensor_map(&TensorMapSpec {
        data: tensor.data(),
        dtype: tensor.dtype(),
        axes: &[axis(3, ROW_BYTES / bytes), axis(1, tokens), axis(2, 1), axis(0, 1)],
        swizzle: Swizzle::Bytes128,
    })
}
