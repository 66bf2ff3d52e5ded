//! The convolution on the GPU.

use chunkwise_core::conv::{ConvBackwardProblem, ConvProblem};
use chunkwise_core::{Backend, Error, Plan, Result};

use crate::Cuda;

impl Backend<ConvProblem> for Cuda<'_> {
    fn plan<'s>(self, _: ConvProblem) -> Result<Box<dyn Plan + 's>>
    where
        Self: 's,
    {
        Err(Error::Runtime("the convolution has no CUDA kernel yet".to_owned()))
    }
}

impl Backend<ConvBackwardProblem> for Cuda<'_> {
    fn plan<'s>(self, _: ConvBackwardProblem) -> Result<Box<dyn Plan + 's>>
    where
        Self: 's,
    {
        Err(Error::Runtime("the convolution's backward pass has no CUDA kernel yet".to_owned()))
    }
}
