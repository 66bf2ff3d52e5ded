//! Linear attention on the GPU.

use chunkwise_core::attention::AttentionProblem;
use chunkwise_core::{Backend, Error, Plan, Result};

use crate::{Arch, Cuda, Kernel};

impl Backend<AttentionProblem> for Cuda<'_> {
    fn plan<'s>(self, _: AttentionProblem) -> Result<Box<dyn Plan + 's>>
    where
        Self: 's,
    {
        Err(Error::Runtime("linear attention has no CUDA kernel yet".to_owned()))
    }
}

pub(crate) fn catalogue(_: Arch) -> Vec<Kernel> {
    Vec::new()
}
