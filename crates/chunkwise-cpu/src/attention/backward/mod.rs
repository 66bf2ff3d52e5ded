//! The backward pass of linear attention, in chunks.
//!
//! A task takes one value head of one sequence. It [`replay`]s the states, then takes the state's
//! gradient back through the chunks ([`reverse`]), each of which gives its tokens' gradients
//! ([`tokens`]). What several tasks contribute to is added afterwards, in a fixed order
//! ([`gather`]), so no bit depends on the threads.

mod gather;
mod replay;
mod results;
mod reverse;
mod tokens;
mod wanted;

use chunkwise_core::attention::AttentionBackwardProblem;
use chunkwise_core::{Backend, Plan, Report, Result, ScratchLayout};
use fearless_simd::{Level, Simd, dispatch};

use self::gather::Gather;
use self::replay::{History, Segments};
use self::results::{PartialSums, Results};
use self::reverse::Reverse;
use self::wanted::Wanted;
use super::chunk::{CHUNK_LEN, Chunk};
use super::fetch::FetchQueue;
use super::head::{Head, reads_whole_vectors};
use super::panel::{Panels, Staging};
use super::scratch::{carve, floats_of};
use crate::Cpu;
use crate::processor::flushing_subnormals;
use crate::tasks::Tasks;

struct BackwardPlan<'e> {
    tuned: bool,
    level: Level,
    wanted: Wanted,
    segments: Segments,
    tasks: Tasks<'e>,
    gather: Gather<'e>,
    scratch_bytes: usize,
}

impl Backend<AttentionBackwardProblem> for Cpu<'_> {
    fn plan<'s>(
        self,
        problem: &AttentionBackwardProblem,
    ) -> Result<Box<dyn Plan<AttentionBackwardProblem> + 's>>
    where
        Self: 's,
    {
        let inputs = &problem.inputs.forward;
        let (sequences, heads) = (&inputs.sequences, inputs.value_heads);
        let (wanted, segments) = (Wanted::new(&problem.gradients), Segments::new(inputs));
        let floats = floats_of::<Chunk>()
            + floats_of::<Reverse>()
            + floats_of::<Staging>()
            + Panels::floats(inputs.key_dim, inputs.value_dim)
            + if wanted.history { segments.floats() } else { 0 };
        let tokens = sequences.batch * sequences.tokens;
        let has_work = tokens > 0
            || problem.gradients.state.or(problem.gradients.skip).is_some()
            || wanted.decay;
        let count = if has_work { sequences.count.saturating_mul(heads) } else { 0 };
        let state_len = inputs.key_dim * inputs.value_dim;
        let work = tokens.max(sequences.count).saturating_mul(heads).saturating_mul(4 * state_len);
        let tasks = Tasks::new(self.executor, count, work, floats);
        let mut layout = ScratchLayout::default();
        layout.reserve(tasks.scratch_bytes());
        let gather = Gather::new(self, problem, &mut layout);
        let (level, scratch_bytes) = (self.level, layout.bytes());
        Ok(Box::new(BackwardPlan {
            tuned: reads_whole_vectors(inputs, &problem.inputs.d_out),
            level,
            wanted,
            segments,
            tasks,
            gather,
            scratch_bytes,
        }))
    }
}

impl Plan<AttentionBackwardProblem> for BackwardPlan<'_> {
    fn report(&self) -> Report {
        Report::new("attention_backward_chunked", self.tuned)
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch_bytes
    }

    unsafe fn run(&self, problem: &AttentionBackwardProblem, scratch: *mut u8) -> Result<()> {
        let partials = self.gather.partials(scratch)?;
        let task = |task, scratch: &mut [f32]| {
            flushing_subnormals(&mut || {
                // SAFETY: the caller keeps the tensors alive, and each task runs once.
                dispatch!(self.level, simd => unsafe { self.task(simd, problem, task, &partials, scratch) })
            })
        };
        // SAFETY: the caller's contract. The tasks' memory comes first, and they fill the
        // partial sums.
        unsafe {
            self.tasks.run(scratch, &task);
            self.gather.run(problem, &partials);
        }
        Ok(())
    }
}

impl BackwardPlan<'_> {
    /// # Safety
    /// The problem's tensors and the partial sums are alive, and no other thread runs the same task.
    #[inline(always)]
    unsafe fn task<S: Simd>(
        &self,
        simd: S,
        problem: &AttentionBackwardProblem,
        task: usize,
        partials: &PartialSums,
        mut scratch: &mut [f32],
    ) {
        let (upstream, gradients) = (&problem.inputs, &problem.gradients);
        let inputs = &upstream.forward;
        let (sequence, index) = (task / inputs.value_heads, task % inputs.value_heads);
        let (head, mut results);
        // SAFETY: the caller's contract. Each task writes only its own head's rows of one sequence.
        unsafe {
            head = Head::new(
                inputs,
                &upstream.d_out,
                sequence,
                inputs.sequences.span(sequence),
                index,
            );
            results = Results::new(&head, gradients, partials);
        }
        let (chunk, reverse) = (carve::<Chunk>(&mut scratch), carve::<Reverse>(&mut scratch));
        let staging = carve::<Staging>(&mut scratch);
        let mut d_state = Panels::new(&mut scratch, inputs.key_dim, 0..inputs.value_dim);
        d_state.load(simd, upstream.d_final_state.as_ref().map(|x| head.state_in(x)), staging);
        let mut history = self.wanted.history.then(|| History::new(self.segments, scratch));
        if let Some(history) = &mut history {
            history.save_checkpoints(simd, &head, chunk, staging);
        }
        for start in (0..head.len()).step_by(CHUNK_LEN).rev() {
            let tokens = start..head.len().min(start + CHUNK_LEN);
            let record = history.as_mut().map(|history| history.at(simd, &head, start, chunk));
            let mut queue = FetchQueue::default();
            results.prefetch(tokens.clone(), &mut queue);
            head.prefetch_inputs(start.saturating_sub(CHUNK_LEN)..start, 0..0, false, &mut queue);
            head.prefetch_rows(&upstream.d_out, start.saturating_sub(CHUNK_LEN)..start, &mut queue);
            chunk.prepare(simd, &head, tokens.clone(), false);
            reverse.step(
                simd,
                &head,
                tokens.clone(),
                chunk,
                record,
                self.wanted,
                &mut d_state,
                &mut queue,
            );
            results.store(simd, tokens, reverse, self.wanted);
        }
        results.finish(simd);
        if let Some(gradient) = &gradients.state {
            d_state.store(simd, head.state_in(gradient), staging);
        }
    }
}
