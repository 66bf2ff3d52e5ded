//! Which input each column of a state holds. `kernels/conv/columns.cuh` has the same rule for GPUs.

use super::ConvInputs;
use crate::Strided;

/// The columns of one sequence's states. A position counts from the sequence's first token, so
/// those of its starting state are negative.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Columns {
    /// The columns of the starting state up to its newest input that counts.
    read: isize,
    /// The columns of a store up to the token that it is made after.
    stored: isize,
    /// Whether a store is made after the first token, whatever the sequence's length.
    after_first: bool,
}

impl Columns {
    /// The column of the starting state that holds a negative `position`, or `None` for 0.
    pub fn column_of(&self, position: isize) -> Option<usize> {
        usize::try_from(self.read + position).ok()
    }

    /// The position that a store after that many tokens puts in `column`. From the sequence's end
    /// on, it stands for 0.
    pub fn position_of(&self, column: usize, after: usize) -> isize {
        after as isize - self.stored + column as isize
    }

    /// After how many tokens a store is made, given the number that the pool's tables ask for.
    pub fn after(&self, asked: usize) -> usize {
        if self.after_first { asked.min(1) } else { asked }
    }
}

impl ConvInputs {
    /// The columns of a sequence's states.
    ///
    /// # Safety
    /// The tables, if any, are alive in host memory, and `sequence` is one of the call's.
    pub unsafe fn columns(&self, sequence: usize) -> Columns {
        // The entry of a sequence that reads no slot is unchecked, and only its sign matters.
        let max = (self.state_len - self.reach()) as i64 + i64::from(self.accepted.is_some());
        // SAFETY: the caller's contract, and both tables are `[N]`.
        let entry =
            |table: &Strided| unsafe { table.read_index(&[sequence]) }.clamp(0, max) as isize;
        if let Some(accepted) = self.accepted.as_ref().map(entry) {
            let reach = self.reach() as isize;
            let has_after = self.states.slots.as_ref().is_some_and(|slots| slots.after.is_some());
            let (read, after_first) = (reach + (accepted - 1).max(0), accepted > 0 && !has_after);
            return Columns { read, stored: reach, after_first };
        }
        let (len, rewind) = (self.state_len as isize, self.rewind().map_or(0, entry));
        Columns { read: len - rewind, stored: len, after_first: false }
    }
}
