//! The backward pass of linear attention. `kernels/attention/backward/problem.cuh` explains it.

mod kernels;
mod params;
mod pass;
mod sums;

use std::ops::Range;

use chunkwise_core::attention::{AttentionBackwardProblem, AttentionGradients};
use chunkwise_core::{Backend, Plan, Report, Result, Strided};

pub(super) use self::kernels::catalogue;
use self::pass::Pass;
use crate::Cuda;

/// Above this much scratch memory for each SM, groups of heads run one after another and reuse it,
/// as long as each group fills the GPU.
const PASS_BYTES: usize = 8 << 20;

impl Backend<AttentionBackwardProblem> for Cuda<'_> {
    fn plan<'s>(
        self,
        problem: &AttentionBackwardProblem,
    ) -> Result<Box<dyn Plan<AttentionBackwardProblem> + 's>>
    where
        Self: 's,
    {
        if super::rewrite::has_options(&problem.inputs.forward) {
            return match super::ssd::Backward::new(self, problem)? {
                Some(plan) => Ok(Box::new(plan)),
                None => super::rewrite::backward(self, problem),
            };
        }
        let facts = self.gpu.facts();
        let whole = Pass::new(problem, facts)?;
        let key_heads = problem.inputs.forward.key_heads;
        let sm_count = facts.sm_count as usize;
        // With fewer blocks, scans leave SMs idle for much of their time.
        let most = whole.scan_blocks() / (3 * sm_count).div_ceil(2);
        let wanted = whole.scratch_bytes().div_ceil(PASS_BYTES * sm_count);
        let count = wanted.min(most).min(key_heads);
        let passes = if count <= 1 {
            vec![(0..key_heads, whole)]
        } else {
            let pass = |n: usize| {
                let heads = n * key_heads / count..(n + 1) * key_heads / count;
                Ok((heads.clone(), Pass::new(&narrowed(problem, heads)?, facts)?))
            };
            (0..count).map(pass).collect::<Result<_>>()?
        };
        Ok(Box::new(Passes { cuda: self, passes }))
    }
}

/// The same problem for some key `heads` and their value heads.
fn narrowed(
    problem: &AttentionBackwardProblem,
    heads: Range<usize>,
) -> Result<AttentionBackwardProblem> {
    let (mut problem, first, count) = (*problem, heads.start, heads.len());
    let (inputs, gradients) = (&mut problem.inputs, &mut problem.gradients);
    let forward = &mut inputs.forward;
    let group = forward.value_heads / forward.key_heads;
    (forward.key_heads, forward.value_heads) = (count, count * group);
    let narrow = |tensor: Option<&mut Strided>, axis: usize, heads: usize| -> Result<()> {
        if let Some(tensor) = tensor {
            *tensor = tensor.narrow(axis, first * heads, count * heads)?;
        }
        Ok(())
    };
    let AttentionGradients { q, k, v, log_decay, beta, state, a_log, dt_bias, .. } = gradients;
    for tensor in [Some(&mut forward.q), Some(&mut forward.k), q.as_mut(), k.as_mut()] {
        narrow(tensor, 2, 1)?;
    }
    for tensor in [&mut forward.v, &mut inputs.d_out].into_iter().chain(v) {
        narrow(Some(tensor), 2, group)?;
    }
    for tensor in [forward.rule.beta_mut(), beta.as_mut()] {
        narrow(tensor, 2, group)?;
    }
    for tensor in [&mut forward.states.source, &mut inputs.d_final_state, state] {
        narrow(tensor.as_mut(), 1, group)?;
    }
    if let Some(decay) = &mut forward.decay {
        narrow(Some(&mut decay.values), 2, group)?;
        narrow(log_decay.as_mut(), if decay.per_token { 2 } else { 0 }, group)?;
        if let Some(gate) = &mut decay.gate {
            let parameters = [&mut gate.dt_bias, a_log, dt_bias].map(Option::as_mut);
            for tensor in parameters.into_iter().chain([Some(&mut gate.a_log)]) {
                narrow(tensor, 0, group)?;
            }
        }
    }
    Ok(problem)
}

/// Runs of heads that use the same scratch memory in turn.
struct Passes<'g> {
    cuda: Cuda<'g>,
    /// Each with its key heads.
    passes: Vec<(Range<usize>, Pass)>,
}

impl Plan<AttentionBackwardProblem> for Passes<'_> {
    fn report(&self) -> Report {
        self.passes[0].1.report()
    }

    fn scratch_bytes(&self) -> usize {
        self.passes.iter().map(|(_, pass)| pass.scratch_bytes()).max().unwrap_or_default()
    }

    unsafe fn run(&self, problem: &AttentionBackwardProblem, scratch: *mut u8) -> Result<()> {
        self.passes.iter().try_for_each(|(heads, pass)| {
            // SAFETY: the caller's contract. The stream ends one pass before it starts the next.
            unsafe { pass.run(&self.cuda, &narrowed(problem, heads.clone())?, scratch) }
        })
    }
}
