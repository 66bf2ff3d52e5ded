//! Linear attention on the CPU.

use chunkwise_core::attention::AttentionProblem;
use chunkwise_core::{Backend, Error, Plan, Result};

use crate::Cpu;

impl Backend<AttentionProblem> for Cpu<'_> {
    fn plan<'s>(self, _: AttentionProblem) -> Result<Box<dyn Plan + 's>>
    where
        Self: 's,
    {
        Err(Error::Runtime("linear attention has no CPU kernel yet".to_owned()))
    }
}
