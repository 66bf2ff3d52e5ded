//! The gated norm on the GPU.

use chunkwise_core::norm::{NormBackwardProblem, NormProblem};
use chunkwise_core::{Backend, Error, Plan, Result};

use crate::Cuda;

impl Backend<NormProblem> for Cuda<'_> {
    fn plan<'s>(self, _: NormProblem) -> Result<Box<dyn Plan + 's>>
    where
        Self: 's,
    {
        Err(Error::Runtime("the gated norm has no CUDA kernel yet".to_owned()))
    }
}

impl Backend<NormBackwardProblem> for Cuda<'_> {
    fn plan<'s>(self, _: NormBackwardProblem) -> Result<Box<dyn Plan + 's>>
    where
        Self: 's,
    {
        Err(Error::Runtime("the gated norm's backward pass has no CUDA kernel yet".to_owned()))
    }
}
