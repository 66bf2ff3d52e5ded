//! A layer's decoding step. Its time goes to the attention's state, so its stages run in turn.

use chunkwise_core::step::{Stages, StepProblem};
use chunkwise_core::{Backend, Plan, Result};

use crate::Cpu;

impl Backend<StepProblem> for Cpu<'_> {
    fn plan<'s>(self, problem: &StepProblem) -> Result<Box<dyn Plan<StepProblem> + 's>>
    where
        Self: 's,
    {
        Ok(Box::new(Stages::new(self, problem)?))
    }
}
