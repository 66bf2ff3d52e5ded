//! The parameters of every kernel. The device side is in `kernels/norm/rows.cuh`.

use chunkwise_core::norm::{NormInputs, RowAxes};
use chunkwise_core::{MAX_RANK, Strided};

use crate::params::TensorParam;

#[repr(C)]
pub(super) struct Params<const N: usize> {
    tensors: [TensorParam<MAX_RANK>; N],
    sizes: [usize; MAX_RANK - 1],
    weight: TensorParam<2>,
    partials: *mut f32,
    rows: usize,
    width: usize,
    axes: u32,
    groups: u32,
    eps: f32,
    inverse_width: f32,
    dense_weight: bool,
}

impl<const N: usize> Params<N> {
    pub fn new(inputs: &NormInputs, axes: &RowAxes<N>, partials: *mut f32) -> Self {
        let by_group =
            |x: Strided| if x.shape().len() == 1 { x.repeat_along_new_axis(0, 1) } else { x };
        let weight = inputs.weight.map(by_group);
        Self {
            tensors: axes.tensors.each_ref().map(TensorParam::new),
            sizes: axes.sizes,
            weight: TensorParam::new(&weight),
            partials,
            rows: inputs.rows / inputs.groups.max(1),
            width: inputs.width,
            axes: axes.count as u32,
            groups: inputs.groups as u32,
            eps: inputs.eps,
            inverse_width: (inputs.width as f32).recip(),
            dense_weight: weight
                .is_some_and(|x| x.dtype() == inputs.x.dtype() && x.has_aligned_runs(1, 16)),
        }
    }
}
