//! Sharing a packed call between the decoding kernel and a prefill kernel, by each sequence's length.

use chunkwise_core::attention::{AttentionForm, AttentionInputs, AttentionProblem};
use chunkwise_core::{Plan, Report, Result};

use crate::Facts;
pub(crate) use crate::heuristics::decode::MAX_TOKENS;
use crate::heuristics::decode::{FEW_TOKENS, SPARE_TOKENS, grid_rows};
use crate::index_check::IndexCheck;

/// What `RowWalk` adds to a decoding kernel's shared memory.
pub(super) const ROW_WALK_BYTES: usize = 16;

/// The sequences that a kernel takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lengths {
    All,
    /// Those of up to [`MAX_TOKENS`].
    Short,
    /// The others.
    Long,
    /// The long ones, except those whose entry in `read` says that the decoding kernel ran them.
    Listed,
}

impl Lengths {
    /// Whether a decoding kernel for these sequences runs beside a prefill kernel. That one then checks
    /// the call's indices.
    pub fn join_a_prefill(self, inputs: &AttentionInputs) -> bool {
        self != Self::All && inputs.journal.is_none()
    }

    /// The first blocks of a decoding kernel, which check the indices. Beside a prefill kernel there is
    /// one, which only waits for that kernel to end.
    pub fn check_blocks(
        self,
        inputs: &AttentionInputs,
        check: &IndexCheck,
        threads: usize,
    ) -> usize {
        if self.join_a_prefill(inputs) { 1 } else { check.blocks(threads) }
    }

    /// The rows that get blocks of their own in a decoding kernel.
    pub fn grid_rows(
        self,
        inputs: &AttentionInputs,
        blocks_per_row: usize,
        blocks_per_sm: usize,
        facts: Facts,
    ) -> usize {
        let rows = inputs.sequences.count;
        let may_be_spare =
            self == Self::Short && inputs.states.slots.is_some() && blocks_per_row > 0;
        if may_be_spare { grid_rows(rows, blocks_per_row, blocks_per_sm, facts) } else { rows }
    }
}

/// Which sequences should go to the decoding kernel. In a batch-invariant call those are exactly the
/// short ones, unless it names a form.
pub(super) fn decoded_lengths(inputs: &AttentionInputs) -> Option<Lengths> {
    let (count, tokens) = (inputs.sequences.count, inputs.sequences.tokens);
    let short_on_average = tokens <= count.saturating_mul(MAX_TOKENS);
    // A server decodes beside its prefills. A batch without a pool seldom has short sequences.
    let may_mix = short_on_average || count > 1 && inputs.states.slots.is_some();
    if let Some(form) = inputs.form {
        (form == AttentionForm::Recurrent).then_some(Lengths::All)
    } else if tokens <= MAX_TOKENS {
        Some(Lengths::All)
    } else if inputs.sequences.offsets.is_none() {
        None
    } else if inputs.batch_invariant {
        Some(Lengths::Short)
    } else if tokens == count || tokens <= if short_on_average { SPARE_TOKENS } else { FEW_TOKENS }
    {
        // Where there are more rows than tokens, some are spare, and the others may hold a prompt.
        Some(Lengths::All)
    } else {
        may_mix.then_some(Lengths::Short)
    }
}

/// Both kernels. From Hopper on, the decoding kernel takes the SMs that the prefill kernel leaves free.
/// No sequence of one reads a slot that the other writes, since no sequence of a call does.
pub(super) struct ByLength<'g> {
    pub long: Box<dyn Plan<AttentionProblem> + 'g>,
    pub short: Box<dyn Plan<AttentionProblem> + 'g>,
}

impl Plan<AttentionProblem> for ByLength<'_> {
    fn report(&self) -> Report {
        self.long.report()
    }

    fn scratch_bytes(&self) -> usize {
        self.long.scratch_bytes()
    }

    unsafe fn run(&self, problem: &AttentionProblem, scratch: *mut u8) -> Result<()> {
        // SAFETY: the caller's contract, and the decoding kernel needs no scratch memory.
        unsafe { self.long.run(problem, scratch).and_then(|()| self.short.run(problem, scratch)) }
    }
}
