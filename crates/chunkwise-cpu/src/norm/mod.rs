//! The gated norm on the CPU.

use chunkwise_core::norm::{NormBackwardProblem, NormProblem};
use chunkwise_core::{Backend, Error, Plan, Result};

use crate::Cpu;

impl Backend<NormProblem> for Cpu<'_> {
    fn plan<'s>(self, _: NormProblem) -> Result<Box<dyn Plan + 's>>
    where
        Self: 's,
    {
        Err(Error::Runtime("the gated norm has no CPU kernel yet".to_owned()))
    }
}

impl Backend<NormBackwardProblem> for Cpu<'_> {
    fn plan<'s>(self, _: NormBackwardProblem) -> Result<Box<dyn Plan + 's>>
    where
        Self: 's,
    {
        Err(Error::Runtime("the gated norm's backward pass has no CPU kernel yet".to_owned()))
    }
}
