//! The interleaved projection on the GPU.

use chunkwise_core::projection::ProjectionProblem;
use chunkwise_core::{Backend, DType, Error, Plan, Result};

use crate::Cuda;

/// Whether the projection has a tuned kernel for tensors of this type, all with aligned rows.
pub fn projection_is_tuned(dtype: DType, width: usize) -> bool {
    matches!(dtype, DType::BF16 | DType::F16) && width > 0 && width.is_multiple_of(8)
}

impl Backend<ProjectionProblem> for Cuda<'_> {
    fn plan<'s>(self, _: ProjectionProblem) -> Result<Box<dyn Plan + 's>>
    where
        Self: 's,
    {
        Err(Error::Runtime("the projection has no CUDA kernel yet".to_owned()))
    }
}
