//! The backward pass of a rewritten call.

use chunkwise_core::attention::AttentionBackwardProblem;
use chunkwise_core::{DType, Plan, Report, Result, ScratchLayout, Strided};

use super::gates::{GateGradients, RANGE_LEN, THREADS, on_ranges, positions};
use super::place::{Place, by_token, with_columns, without_columns};
use super::plain::{Plain, StandIn, decay_shape, last_update};
use super::rows::Rows;
use crate::attention::backward::Pass;
use crate::attention::params::ProblemParam;
use crate::params::TensorParam;
use crate::partials::Partials;
use crate::{Cuda, Kernel};

#[repr(C)]
struct ValueParams {
    problem: ProblemParam,
    v: TensorParam<5>,
    d_scaled: TensorParam<5>,
    d_out: TensorParam<4>,
    d_dt: TensorParam<3>,
    d_skip: *mut f32,
    positions: usize,
    range_len: usize,
    ranges: u32,
    updates: u32,
    skip_per_channel: bool,
}

pub(super) fn value_kernel() -> Kernel {
    Kernel::new::<ValueParams>("attention_value_gradients", "attention/rewrite/value_gradients.cu")
        .untuned()
        .int("kThreads", THREADS)
}

pub(in crate::attention) fn backward<'g>(
    cuda: Cuda<'g>,
    problem: &AttentionBackwardProblem,
) -> Result<Box<dyn Plan<AttentionBackwardProblem> + 'g>> {
    let rewritten = |query_rows| -> Result<_> {
        let mut scratch = ScratchLayout::default();
        let stand_ins = StandIns::new(problem, query_rows, &mut scratch)?;
        Ok((stand_ins.problem(problem, ScratchLayout::PLACEHOLDER)?, stand_ins, scratch.bytes()))
    };
    let updates = problem.inputs.forward.updates;
    let with_one_row = rewritten(1)?;
    let shares_queries = updates > 1 && Pass::takes_updates(&with_one_row.0, cuda.gpu.facts());
    let query_rows = if shares_queries { 1 } else { updates };
    let (plain, stand_ins, own) =
        if query_rows == 1 { with_one_row } else { rewritten(query_rows)? };
    let inner = Pass::new(cuda, &plain, updates / query_rows)?;
    Ok(Box::new(Backward { cuda, stand_ins, inner, own, shares_queries }))
}

/// The gradients of q, k, v and beta, each with an axis of columns.
fn per_token(problem: &AttentionBackwardProblem) -> [Option<Strided>; 4] {
    let gradients = &problem.gradients;
    [gradients.q, gradients.k, gradients.v, gradients.beta.as_ref().map(with_columns)]
}

fn skip_partials(problem: &AttentionBackwardProblem) -> Result<Partials> {
    Partials::of(positions(&problem.inputs.forward).div_ceil(RANGE_LEN), problem.gradients.skip)
}

struct StandIns {
    plain: Plain,
    d_out: StandIn,
    /// In the order of [`per_token`]. That of v is there too if only the gradient of dt needs it.
    gradients: [Option<StandIn>; 4],
    d_log_decay: Option<(Place, GateGradients)>,
    d_dt: Option<Place>,
    d_skip: usize,
}

impl StandIns {
    /// q, its gradient and the output's gradient get `query_rows` rows for each token.
    fn new(
        problem: &AttentionBackwardProblem,
        query_rows: usize,
        scratch: &mut ScratchLayout,
    ) -> Result<Self> {
        let inputs = &problem.inputs.forward;
        let (updates, device) = (inputs.updates, inputs.v.device());
        let plain = Plain::new(inputs, query_rows, scratch)?;
        let d_log_decay = GateGradients::new(problem, scratch)?
            .map(|sums| (Place::new(&decay_shape(inputs), DType::F32, device, scratch), sums));
        let d_dt = (d_log_decay.is_some() && inputs.scales_values())
            .then(|| Place::new(&inputs.output_shape()[..3], DType::F32, device, scratch));
        let [q, k, v, beta] = per_token(problem);
        let v = v.or(d_dt.as_ref().map(|_| inputs.v));
        let changes_v = inputs.scales_values() || inputs.skip.is_some();
        let gradients = [
            (q, query_rows, false),
            (k, updates, false),
            (v, updates, changes_v),
            (beta, updates, false),
        ]
        .map(|(tensor, rows, changed)| tensor.map(|x| StandIn::new(&x, rows, changed, scratch)));
        let d_out = StandIn::new(&problem.inputs.d_out, query_rows, false, scratch);
        let d_skip = scratch.reserve(skip_partials(problem)?.scratch_bytes());
        Ok(Self { plain, d_out, gradients, d_log_decay, d_dt, d_skip })
    }

    /// The plain call's problem.
    fn problem(
        &self,
        given: &AttentionBackwardProblem,
        scratch: *mut u8,
    ) -> Result<AttentionBackwardProblem> {
        let (mut problem, inputs) = (*given, &given.inputs.forward);
        problem.inputs.forward = self.plain.inputs(inputs, scratch)?;
        problem.inputs.d_out = self.d_out.rows(&given.inputs.d_out, scratch)?;
        let wanted = per_token(given);
        let [q, k, v, beta] = std::array::from_fn(|i| {
            let stand_in = self.gradients[i].as_ref();
            stand_in.map(|x| x.rows(wanted[i].as_ref().unwrap_or(&inputs.v), scratch)).transpose()
        });
        let gradients = &mut problem.gradients;
        (gradients.q, gradients.k, gradients.v) = (q?, k?, v?);
        gradients.beta = beta?.as_ref().map(without_columns).transpose()?;
        gradients.log_decay = match &self.d_log_decay {
            Some((place, _)) if inputs.decay.is_some_and(|x| x.per_channel) => {
                Some(place.at(scratch)?)
            }
            Some((place, _)) => Some(without_columns(&place.at(scratch)?)?),
            None => None,
        };
        (gradients.a_log, gradients.dt_bias, gradients.skip) = (None, None, None);
        Ok(problem)
    }
}

struct Backward<'g> {
    cuda: Cuda<'g>,
    stand_ins: StandIns,
    inner: Pass<'g>,
    /// The offset of the plain call's own scratch memory.
    own: usize,
    /// Whether that call takes several updates for each row of q.
    shares_queries: bool,
}

impl Backward<'_> {
    /// Queues the way from the plain call's gradients to the given call's.
    ///
    /// # Safety
    /// As for [`Plan::run`], and the plain call has been queued.
    unsafe fn finish(&self, problem: &AttentionBackwardProblem, scratch: *mut u8) -> Result<()> {
        let (cuda, inputs, stand_ins) = (&self.cuda, &problem.inputs.forward, &self.stand_ins);
        let [q, k, v, beta] = stand_ins.gradients.each_ref().map(|stand_in| {
            stand_in.as_ref().map_or(Ok(None), |x| x.by_token(inputs.updates, scratch))
        });
        let (d_scaled, d_out) = (v?, problem.inputs.d_out);
        let computed = [q?.map(last_update).transpose()?, k?, d_scaled, beta?];
        for (index, pair) in computed.into_iter().zip(per_token(problem)).enumerate() {
            let (Some(source), Some(target)) = pair else { continue };
            let mut rows = Rows::copying(source, target);
            if index == 2 {
                (rows.scales, rows.addend) = (inputs.scales_values(), inputs.skip.map(|_| d_out));
            }
            // SAFETY: the caller's contract, and a stand-in has its gradient's shape.
            unsafe { rows.run(cuda, inputs)? };
        }
        if let Some(d_q) = problem.gradients.q
            && self.shares_queries
            && inputs.sequences.offsets.is_some()
        {
            // SAFETY: the caller's contract.
            unsafe { Rows::zeroing_padding(d_q).run(cuda, inputs)? };
        }
        let d_dt = stand_ins.d_dt.as_ref().map(|place| place.at(scratch)).transpose()?;
        let (d_skip, for_skip) = (skip_partials(problem)?, scratch.wrapping_add(stand_ins.d_skip));
        let params = ValueParams {
            problem: ProblemParam::new(cuda, inputs, None),
            v: TensorParam::new(&inputs.v),
            d_scaled: TensorParam::new(&d_scaled),
            d_out: TensorParam::new(&d_out),
            d_dt: TensorParam::new(&d_dt),
            d_skip: d_skip.at(for_skip, 0),
            positions: positions(inputs),
            range_len: RANGE_LEN,
            ranges: d_skip.count as u32,
            updates: inputs.updates as u32,
            skip_per_channel: inputs.skip_per_channel,
        };
        // SAFETY: the caller's contract, and each kernel fills what the next one reads.
        unsafe {
            if d_dt.or(problem.gradients.skip).is_some() {
                cuda.launch(&value_kernel(), &on_ranges(cuda, inputs), &params)?;
            }
            d_skip.sum(cuda, for_skip)?;
            let Some((place, sums)) = &stand_ins.d_log_decay else { return Ok(()) };
            let of_first_update = by_token(place.at(scratch)?, inputs.updates)?.narrow(4, 0, 1)?;
            sums.run(cuda, problem, of_first_update, d_dt, scratch)
        }
    }
}

impl Plan<AttentionBackwardProblem> for Backward<'_> {
    fn report(&self) -> Report {
        let mut report = self.stand_ins.plain.report(self.inner.report());
        if self.stand_ins.d_out.is_copied() && !report.copied.contains(&"d_out") {
            report.copied.push("d_out");
        }
        // A decay per head is too small for its copy to matter.
        report.tuned = self.shares_queries
            && report.copied.iter().all(|&name| name == "log_decay")
            && !self.stand_ins.gradients.iter().flatten().any(StandIn::is_copied);
        report
    }

    fn scratch_bytes(&self) -> usize {
        self.own.saturating_add(self.inner.scratch_bytes())
    }

    unsafe fn run(&self, problem: &AttentionBackwardProblem, scratch: *mut u8) -> Result<()> {
        let (inputs, plain) = (&problem.inputs.forward, self.stand_ins.problem(problem, scratch)?);
        // SAFETY: the caller's contract. The plain problem is as valid as the given one, and its
        // stand-ins lie apart in the scratch memory.
        unsafe {
            self.stand_ins.plain.fill(&self.cuda, inputs, scratch)?;
            if let Some(target) = self.stand_ins.d_out.by_token(inputs.updates, scratch)? {
                let mut rows = Rows::copying(problem.inputs.d_out, target);
                rows.only_last = true;
                rows.run(&self.cuda, inputs)?;
            }
            self.inner.run(&plain, scratch.wrapping_add(self.own))?;
            self.finish(problem, scratch)
        }
    }
}
