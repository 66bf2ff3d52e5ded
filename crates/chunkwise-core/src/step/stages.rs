//! A decoding step as its three operations in turn, on any back end.

use super::{StepInputs, StepProblem, parts};
use crate::attention::AttentionProblem;
use crate::conv::ConvProblem;
use crate::norm::NormProblem;
use crate::{
    Backend, Error, Plan, Report, Result, SCRATCH_ALIGNMENT, ScratchLayout, Strided, TensorSpec,
};

/// The plan that passes the convolution's and the attention's outputs through scratch memory.
pub struct Stages<B> {
    backend: B,
    problem: StepProblem,
    /// The two outputs, and their offsets in the scratch memory.
    handed: [(TensorSpec, usize); 2],
    /// The offset of the part that each stage uses for itself.
    own: usize,
    scratch_bytes: usize,
    tuned: bool,
}

impl<B> Stages<B>
where
    B: Backend<ConvProblem> + Backend<AttentionProblem> + Backend<NormProblem> + Copy,
{
    /// Plans each stage.
    pub fn new(backend: B, problem: StepProblem) -> Result<Self> {
        let mut scratch = ScratchLayout::default();
        let handed = [&problem.inputs.conv.x, &problem.inputs.attention.v].map(|like| {
            let spec = TensorSpec::like(like);
            let offset = scratch.reserve(spec.bytes());
            (spec, offset)
        });
        let own = scratch.bytes();
        let mut stages = Self { backend, problem, handed, own, scratch_bytes: 0, tuned: true };
        // Planning touches no element, so any address that is aligned like the real one will do.
        for plan in stages.plans(std::ptr::without_provenance_mut(SCRATCH_ALIGNMENT))? {
            stages.scratch_bytes =
                stages.scratch_bytes.max(own.saturating_add(plan.scratch_bytes()));
            stages.tuned &= plan.report().tuned;
        }
        Ok(stages)
    }

    fn plans<'s>(&self, scratch: *mut u8) -> Result<[Box<dyn Plan + 's>; 3]>
    where
        B: 's,
    {
        let [mixed, attended] =
            self.handed.each_ref().map(|(spec, offset)| spec.at(scratch.wrapping_add(*offset)));
        let (mixed, attended): (Strided, Strided) = (mixed?, attended?);
        let StepInputs { conv, mut attention, mut norm } = self.problem.inputs;
        let keys = [attention.key_heads, attention.key_dim];
        let [q, k, v] = parts(keys, [attention.value_heads, attention.value_dim])
            .map(|(start, sizes)| mixed.narrow(2, start, sizes[0] * sizes[1])?.unflatten(2, sizes));
        (attention.q, attention.k, attention.v, norm.x) = (q?, k?, v?, attended);
        Ok([
            self.backend.plan(ConvProblem { inputs: conv, out: mixed })?,
            self.backend.plan(AttentionProblem { inputs: attention, out: attended })?,
            self.backend.plan(NormProblem { inputs: norm, out: self.problem.out })?,
        ])
    }
}

impl<B> Plan for Stages<B>
where
    B: Backend<ConvProblem> + Backend<AttentionProblem> + Backend<NormProblem> + Copy + Send,
{
    fn report(&self) -> Report {
        Report::new("step_in_stages", self.tuned)
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch_bytes
    }

    unsafe fn run(&self, scratch: *mut u8) -> Result<()> {
        let plans = self.plans(scratch)?;
        if plans.iter().any(|plan| plan.scratch_bytes() > self.scratch_bytes - self.own) {
            return Err(Error::Runtime("the number of threads has grown since the plan".into()));
        }
        // SAFETY: the caller's contract. Each stage is as validated, but for tensors of the same
        // shape that lie apart in the scratch memory, in front of the part that the stages use.
        plans.iter().try_for_each(|plan| unsafe { plan.run(scratch.wrapping_add(self.own)) })
    }
}
