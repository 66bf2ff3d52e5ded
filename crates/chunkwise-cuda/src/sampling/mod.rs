//! Min-p and sampling on the GPU.

use chunkwise_core::sampling::{MinPProblem, SampleProblem};
use chunkwise_core::{Backend, Error, Plan, Result};

use crate::Cuda;

impl Backend<MinPProblem> for Cuda<'_> {
    fn plan<'s>(self, _: MinPProblem) -> Result<Box<dyn Plan + 's>>
    where
        Self: 's,
    {
        Err(Error::Runtime("min-p has no CUDA kernel yet".to_owned()))
    }
}

impl Backend<SampleProblem> for Cuda<'_> {
    fn plan<'s>(self, _: SampleProblem) -> Result<Box<dyn Plan + 's>>
    where
        Self: 's,
    {
        Err(Error::Runtime("sampling has no CUDA kernel yet".to_owned()))
    }
}
