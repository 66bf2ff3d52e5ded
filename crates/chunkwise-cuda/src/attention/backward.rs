//! The backward pass of linear attention.

use chunkwise_core::attention::AttentionBackwardProblem;
use chunkwise_core::{Backend, Error, Plan, Result};

use crate::Cuda;

impl Backend<AttentionBackwardProblem> for Cuda<'_> {
    fn plan<'s>(self, _: AttentionBackwardProblem) -> Result<Box<dyn Plan + 's>>
    where
        Self: 's,
    {
        Err(Error::Runtime("linear attention has no backward pass on a GPU yet".into()))
    }
}
