//! Linear attention on the CPU.
//!
//! A sequence of a few tokens takes them one by one ([`recurrent`]), and a longer one in chunks
//! ([`chunked`]). Only its own length or the call's form chooses, and the columns of a state never
//! mix, so its bits depend neither on its neighbours nor on how the work is cut into tasks. A pool
//! with a journal has a short form of its own ([`journal`]).

mod backward;
mod chunk;
mod chunked;
mod fetch;
mod head;
mod journal;
mod paired;
mod panel;
mod product;
mod recurrent;
mod scratch;
mod step;

use std::ops::Range;

use chunkwise_core::attention::{
    AttentionForm, AttentionInputs, AttentionProblem, JournalRing, MAX_REWIND, MAX_VALUE_DIM,
};
use chunkwise_core::{Backend, Plan, Report, Result, Span, Strided};
use fearless_simd::{Level, Simd, dispatch};

use self::head::{Head, reads_whole_vectors};
use self::journal::Journaled;
use crate::Cpu;
use crate::arithmetic::Pairs;
use crate::processor::flushing_subnormals;
use crate::rows::Row;
use crate::tasks::Tasks;

/// The longest sequence that goes token by token. The two forms tie here on Zen 3 at K = V = 128.
const MAX_RECURRENT_TOKENS: usize = 6;

/// Whether a sequence of `len` tokens goes token by token.
fn is_recurrent(inputs: &AttentionInputs, len: usize) -> bool {
    match inputs.form {
        None => len <= MAX_RECURRENT_TOKENS,
        Some(AttentionForm::Chunked) => len == 0,
        Some(AttentionForm::Recurrent) => true,
    }
}

const MAX_HEADS_PER_TASK: usize = 16;

/// A task is some of the columns of some of the heads of one sequence.
struct AttentionPlan<'e> {
    report: Report,
    level: Level,
    pairs: Option<Pairs>,
    tasks: Tasks<'e>,
    heads_per_task: usize,
    columns_per_task: usize,
}

impl Backend<AttentionProblem> for Cpu<'_> {
    fn plan<'s>(self, problem: &AttentionProblem) -> Result<Box<dyn Plan<AttentionProblem> + 's>>
    where
        Self: 's,
    {
        let inputs = &problem.inputs;
        let (sequences, heads) = (&inputs.sequences, inputs.value_heads);
        let (tokens, threads) =
            (sequences.batch * sequences.tokens, self.executor.threads().max(1));
        let states = sequences.count.saturating_mul(heads).max(1);

        // Neighbouring heads run faster together, as long as every thread stays busy to the end.
        let decoding = is_recurrent(inputs, tokens.div_ceil(sequences.count.max(1)));
        let max_heads = if decoding { heads } else { chunked::max_heads(inputs) };
        let balances_load = |&each: &usize| {
            let tasks = states / each;
            let evenly = (decoding || sequences.count == 1 || sequences.offsets.is_none())
                && tasks.is_multiple_of(threads);
            heads.is_multiple_of(each) && (evenly || tasks / 8 >= threads)
        };
        let heads_per_task =
            (1..=max_heads.min(MAX_HEADS_PER_TASK)).rfind(balances_load).unwrap_or(1);
        // Each slice of a head repeats its q and k work, so slices only serve idle threads.
        // A head's cursor in a journal belongs to one task.
        let slices =
            if decoding || inputs.journal.is_some() { 1 } else { (threads / states).max(1) };
        let columns_per_task =
            inputs.value_dim.div_ceil(slices).next_multiple_of(product::MAX_COLUMNS);

        // The padding after packed sequences is one more of them.
        let spans = sequences.count + usize::from(sequences.offsets.is_some());
        let per_span = heads.div_ceil(heads_per_task) * inputs.value_dim.div_ceil(columns_per_task);
        let has_work = tokens > 0 || inputs.states.target.is_some();
        let count = if has_work { spans.saturating_mul(per_span) } else { 0 };
        let state_len = inputs.key_dim * inputs.value_dim;
        let work = tokens
            .max(sequences.count)
            .saturating_mul(heads)
            .saturating_mul(state_len * inputs.updates);
        let mut scratch = recurrent::scratch_floats(inputs);
        if !is_recurrent(inputs, sequences.tokens) {
            scratch =
                scratch.max(chunked::scratch_floats(inputs, heads_per_task, columns_per_task));
        }
        scratch += journal::scratch_floats(inputs);
        let tasks = Tasks::new(self.executor, count, work, scratch);
        let (level, pairs) = (self.level, paired::choose(problem, self.level));
        Ok(Box::new(AttentionPlan {
            report: report(problem, pairs),
            level,
            pairs,
            tasks,
            heads_per_task,
            columns_per_task,
        }))
    }
}

fn report(problem: &AttentionProblem, pairs: Option<Pairs>) -> Report {
    let (sequences, journal) = (&problem.inputs.sequences, &problem.inputs.journal);
    let kernel = match (sequences.offsets, pairs) {
        _ if journal.is_some() && sequences.tokens <= MAX_REWIND => "attention_journal",
        (Some(_), _) if journal.is_some() => "attention_chunked_or_journal",
        _ if is_recurrent(&problem.inputs, sequences.tokens) => "attention_recurrent",
        (None, None) => "attention_chunked",
        (None, Some(_)) => "attention_chunked_bf16",
        (Some(_), None) => "attention_chunked_or_recurrent",
        (Some(_), Some(_)) => "attention_chunked_bf16_or_recurrent",
    };
    Report::new(kernel, reads_whole_vectors(&problem.inputs, &problem.out))
}

impl Plan<AttentionProblem> for AttentionPlan<'_> {
    fn report(&self) -> Report {
        self.report.clone()
    }

    fn scratch_bytes(&self) -> usize {
        self.tasks.scratch_bytes()
    }

    unsafe fn run(&self, problem: &AttentionProblem, scratch: *mut u8) -> Result<()> {
        let task = |task, scratch: &mut [f32]| {
            flushing_subnormals(&mut || {
                // SAFETY: the caller keeps the tensors alive, and each task runs once.
                dispatch!(self.level, simd => unsafe { self.task(simd, problem, task, scratch) })
            })
        };
        // SAFETY: the caller's contract.
        unsafe { self.tasks.run(scratch, &task) };
        Ok(())
    }
}

impl AttentionPlan<'_> {
    /// # Safety
    /// The problem's tensors are alive, and no other thread runs the same task.
    #[inline(always)]
    unsafe fn task<S: Simd>(
        &self,
        simd: S,
        problem: &AttentionProblem,
        task: usize,
        scratch: &mut [f32],
    ) {
        let inputs = &problem.inputs;
        let (task, columns) = take_part(task, inputs.value_dim, self.columns_per_task);
        let (sequence, heads) = take_part(task, inputs.value_heads, self.heads_per_task);
        // SAFETY: the caller's contract. Validation proved that no two sequences write one slot or
        // read another's, so the outputs and states of these heads and columns are this task's own.
        // A short sequence's columns all go to the task that has the first of them.
        unsafe {
            if sequence == inputs.sequences.count {
                let span = Span { row: 0, tokens: inputs.sequences.padding() };
                return Self::write_zeros(simd, &problem.out, span, heads, columns);
            }
            let span = inputs.sequences.span(sequence);
            if inputs.states.is_padding(sequence) {
                return Self::write_zeros(simd, &problem.out, span, heads, columns);
            }
            let head = |index| Head::new(inputs, &problem.out, sequence, span.clone(), index);
            if let Some(ring) = &inputs.journal {
                heads.for_each(|index| self.run_journaled(simd, ring, || head(index), scratch));
            } else if !is_recurrent(inputs, span.tokens.len()) {
                let group = chunked::max_heads(inputs);
                for first in heads.clone().step_by(group) {
                    let together = (first..heads.end.min(first + group)).map(head);
                    chunked::run((simd, self.pairs), together, columns.clone(), scratch);
                }
            } else if columns.start == 0 {
                for index in heads.clone() {
                    recurrent::run(simd, &head(index), index + 1 < heads.end, scratch);
                }
            }
        }
    }

    /// Runs all columns of the head that `new_head` gives. A long sequence starts from a copy of its
    /// state with the entries folded in.
    fn run_journaled<'p, S: Simd>(
        &self,
        simd: S,
        ring: &JournalRing,
        new_head: impl Fn() -> Head<'p>,
        scratch: &mut [f32],
    ) {
        let (head, mut scratch) = (new_head(), &mut *scratch);
        let mut journaled = Journaled::new(simd, &head, ring, &mut scratch);
        if head.len() <= MAX_REWIND {
            return journaled.run();
        }
        let (folded, mut long) = (journaled.has_entries().then(|| journaled.fold()), new_head());
        long.folded = folded.as_ref();
        let columns = 0..head.inputs.value_dim;
        chunked::run((simd, self.pairs), std::iter::once(long), columns, scratch);
        journaled.clear_targets();
    }

    /// # Safety
    /// That part of the output is alive, and the caller's own.
    unsafe fn write_zeros<S: Simd>(
        simd: S,
        out: &Strided,
        span: Span,
        heads: Range<usize>,
        columns: Range<usize>,
    ) {
        for (token, head) in span.tokens.flat_map(|token| heads.clone().map(move |h| (token, h))) {
            let row = Row::new(out, &[span.row, token, head, columns.start], 3);
            // SAFETY: the caller's contract.
            unsafe { row.store(simd, &[0.0; MAX_VALUE_DIM][..columns.len()]) };
        }
    }
}

/// Splits the fastest coordinate off a task's number: which `part` positions out of `len` it has.
fn take_part(task: usize, len: usize, part: usize) -> (usize, Range<usize>) {
    let parts = len.div_ceil(part);
    let start = task % parts * part;
    (task / parts, start..len.min(start + part))
}
