//! Calls that repeat an earlier one, address for address, as the steps of a training loop do.
//!
//! What a plan queues depends only on its problem and on the address of its scratch memory. So a
//! call that keeps coming is captured as a graph, which spares the host the planning, the tensor
//! maps and all launches but one.

use std::cell::Cell;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use chunkwise_core::attention::{AttentionBackwardProblem, AttentionGradients, AttentionProblem};
use chunkwise_core::{Backend, Plan, Report, Result, Strided};

use crate::{Cuda, Graph};

/// Enough for the layers of a model to collide seldom.
const SLOTS: usize = 256;
/// A capture takes the time of many calls, so it waits for this many. If the graph then fails to
/// serve, each further one waits twice as long.
const FIRST_CAPTURE: u64 = 8;

/// A problem that may be worth remembering.
pub trait Repeatable: PartialEq + Copy + Send + Sync {
    /// Tensors whose addresses and sizes tell nearly all calls apart, those just allocated among them.
    fn marks(&self) -> impl Iterator<Item = &Strided>;
}

impl Repeatable for AttentionProblem {
    fn marks(&self) -> impl Iterator<Item = &Strided> {
        let Self { inputs, out, .. } = self;
        [&inputs.q, &inputs.v, out].into_iter().chain(&inputs.states.target)
    }
}

impl Repeatable for AttentionBackwardProblem {
    fn marks(&self) -> impl Iterator<Item = &Strided> {
        let AttentionGradients { q, k, v, log_decay, beta, .. } = &self.gradients;
        let gradients = [q, k, v, log_decay, beta].into_iter().flatten();
        gradients.chain([&self.inputs.forward.q, &self.inputs.d_out])
    }
}

fn fingerprint(problem: &impl Repeatable) -> u64 {
    problem.marks().fold(0, |mixed: u64, tensor| {
        let mark = tensor.data().addr() ^ tensor.len().rotate_left(16);
        (mixed.rotate_left(29) ^ mark as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)
    })
}

/// The recent calls of one operation. It keeps no tensor alive.
pub struct Repeats<P>([Mutex<Slot<P>>; SLOTS]);

struct Slot<P> {
    /// Of the last call, and how many in a row have had it.
    fingerprint: u64,
    run: u64,
    known: Option<Arc<Known<P>>>,
}

struct Known<P> {
    problem: P,
    report: Report,
    scratch_bytes: usize,
    /// With the address of its scratch memory.
    graph: Option<(Box<dyn Graph>, usize)>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<P: Repeatable> Repeats<P> {
    /// None so far.
    #[expect(clippy::new_without_default, reason = "it is for statics")]
    pub const fn new() -> Self {
        Self([const { Mutex::new(Slot { fingerprint: 0, run: 0, known: None }) }; SLOTS])
    }

    /// A plan that does what [`Backend::plan`]'s would. A device must always come with the same GPU.
    pub fn plan<'a>(&'a self, cuda: Cuda<'a>, problem: &P) -> Result<Box<dyn Plan + 'a>>
    where
        for<'g> Cuda<'g>: Backend<P>,
    {
        let fingerprint = fingerprint(problem);
        let slot = &self.0[(fingerprint >> (u64::BITS - SLOTS.ilog2())) as usize];
        let mut last = lock(slot);
        last.run = if last.fingerprint == fingerprint { last.run + 1 } else { 1 };
        last.fingerprint = fingerprint;
        let captures = Cell::new(last.run >= FIRST_CAPTURE && last.run.is_power_of_two());
        if let Some(known) = last.known.as_ref().filter(|known| known.problem == *problem) {
            return Ok(Box::new(Repeat { cuda, slot, known: Arc::clone(known), captures }));
        }
        drop(last);
        let plan = cuda.plan(*problem)?;
        let scratch_bytes = plan.scratch_bytes();
        // A plan without scratch memory has too few launches to gain.
        if !captures.get() || scratch_bytes == 0 {
            return Ok(plan);
        }
        let known = Known { problem: *problem, report: plan.report(), scratch_bytes, graph: None };
        Ok(Box::new(Repeat { cuda, slot, known: Arc::new(known), captures }))
    }
}

struct Repeat<'a, P> {
    cuda: Cuda<'a>,
    slot: &'a Mutex<Slot<P>>,
    known: Arc<Known<P>>,
    /// Whether the next run should capture the call, unless its graph serves.
    captures: Cell<bool>,
}

impl<P: Repeatable> Repeat<'_, P>
where
    for<'g> Cuda<'g>: Backend<P>,
{
    /// # Safety
    /// As for [`Plan::run`].
    #[cold]
    unsafe fn run_afresh(&self, scratch: *mut u8) -> Result<()> {
        let Known { problem, scratch_bytes, .. } = *self.known;
        // SAFETY: the caller's contract.
        let queue = |stream| unsafe { Cuda { stream, ..self.cuda }.plan(problem)?.run(scratch) };
        queue(self.cuda.stream)?;
        let has_graph = self.known.graph.as_ref().is_some_and(|x| x.1 == scratch.addr());
        if self.captures.take()
            && !has_graph
            && let Some(graph) = self.cuda.gpu.capture(&queue)
        {
            let graph = Some((graph, scratch.addr()));
            let known = Known { problem, report: self.report(), scratch_bytes, graph };
            lock(self.slot).known = Some(Arc::new(known));
        }
        Ok(())
    }
}

impl<P: Repeatable> Plan for Repeat<'_, P>
where
    for<'g> Cuda<'g>: Backend<P>,
{
    fn report(&self) -> Report {
        self.known.report.clone()
    }

    fn scratch_bytes(&self) -> usize {
        self.known.scratch_bytes
    }

    unsafe fn run(&self, scratch: *mut u8) -> Result<()> {
        // SAFETY: the caller's contract, and the graph is that of an equal problem with this scratch.
        unsafe {
            match &self.known.graph {
                Some((graph, at)) if *at == scratch.addr() && graph.launch(self.cuda.stream)? => {
                    Ok(())
                }
                _ => self.run_afresh(scratch),
            }
        }
    }
}
