//! The forward pass of a rewritten call.

use chunkwise_core::attention::AttentionProblem;
use chunkwise_core::{Backend, Plan, Report, Result, ScratchLayout};

use super::plain::{Plain, StandIn, last_update};
use super::rows::Rows;
use crate::Cuda;

pub(in crate::attention) fn forward<'g>(
    cuda: Cuda<'g>,
    problem: &AttentionProblem,
) -> Result<Box<dyn Plan<AttentionProblem> + 'g>> {
    let mut scratch = ScratchLayout::default();
    let plain = Plain::new(&problem.inputs, &mut scratch)?;
    let out = StandIn::new(&problem.out, problem.inputs.updates, false, &mut scratch);
    let inner = cuda.plan(&plain_problem(&plain, &out, problem, ScratchLayout::PLACEHOLDER)?)?;
    Ok(Box::new(Forward { cuda, plain, out, inner, own: scratch.bytes() }))
}

fn plain_problem(
    plain: &Plain,
    out: &StandIn,
    given: &AttentionProblem,
    scratch: *mut u8,
) -> Result<AttentionProblem> {
    let mut problem = *given;
    (problem.inputs, problem.out) =
        (plain.inputs(&given.inputs, scratch)?, out.rows(&given.out, scratch)?);
    Ok(problem)
}

struct Forward<'g> {
    cuda: Cuda<'g>,
    plain: Plain,
    out: StandIn,
    inner: Box<dyn Plan<AttentionProblem> + 'g>,
    /// The offset of the plain call's own scratch memory.
    own: usize,
}

impl Plan<AttentionProblem> for Forward<'_> {
    fn report(&self) -> Report {
        self.plain.report(self.inner.report())
    }

    fn scratch_bytes(&self) -> usize {
        self.own.saturating_add(self.inner.scratch_bytes())
    }

    unsafe fn run(&self, problem: &AttentionProblem, scratch: *mut u8) -> Result<()> {
        let (inputs, out) = (&problem.inputs, problem.out);
        let plain = plain_problem(&self.plain, &self.out, problem, scratch)?;
        let computed = self.out.by_token(inputs.updates, scratch)?.map(last_update).transpose()?;
        let mut rows = Rows::copying(computed.unwrap_or(out), out);
        rows.addend = inputs.skip.map(|_| inputs.v);
        // SAFETY: the caller's contract. The plain problem is as valid as the given one, and its
        // stand-ins lie apart in the scratch memory.
        unsafe {
            self.plain.fill(&self.cuda, inputs, scratch)?;
            self.inner.run(&plain, scratch.wrapping_add(self.own))?;
            if computed.or(rows.addend).is_some() { rows.run(&self.cuda, inputs) } else { Ok(()) }
        }
    }
}
