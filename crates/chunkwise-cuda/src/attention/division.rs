//! How a persistent kernel's blocks divide the work. `kernels/attention/common/schedule.cuh` explains it.

use chunkwise_core::{Result, ScratchLayout};

use crate::Cuda;

/// Larger teams would leave more SMs unused, and share little more of q and k.
const LARGEST_TEAM: usize = 4;

/// What one block of a kernel holds and costs.
#[derive(Clone, Copy, Debug)]
pub(super) struct Block {
    /// K, padded.
    pub key_dim: usize,
    /// Of the state.
    pub columns: usize,
    /// The time of a chunk without outputs, as a fraction of its time with them.
    pub summary_cost: f32,
}

/// The sizes that decide a division.
#[derive(Clone, Copy, Debug)]
pub(super) struct Work {
    pub sequences: usize,
    pub key_heads: usize,
    /// Value heads per key head.
    pub group: usize,
    /// Streams per value head.
    pub slices: usize,
}

/// `Division`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub(super) struct Division {
    slices: i32,
    team_size: i32,
    units: i32,
    /// Whether units are cut as in stream-K, so that blocks hand off states.
    pub cuts: bool,
}

impl Division {
    /// The division, and the blocks to launch for it.
    pub fn new(work: Work, sm_count: usize) -> (Self, usize) {
        let sharing = work.group * work.slices;
        let mut sizes = (1..=LARGEST_TEAM.min(sm_count)).rev();
        let team_size = sizes.find(|size| sharing.is_multiple_of(*size)).unwrap_or(1);
        let units = work.key_heads * sharing / team_size;
        let (all_units, teams) = (units.saturating_mul(work.sequences), sm_count / team_size);
        let division = Self {
            slices: work.slices as i32,
            team_size: team_size as i32,
            units: units as i32,
            cuts: all_units > teams,
        };
        (division, all_units.min(teams) * team_size)
    }
}

/// `HandOffs`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct HandOffsParam {
    values: *mut u8,
    kept: *mut u8,
    ready: *mut u8,
}

/// The flags of the hand-offs. A launch needs them clear, and leaves them so.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Flags {
    first: *mut u8,
    count: usize,
}

impl Flags {
    /// # Safety
    /// The scratch memory that they are in is alive.
    pub unsafe fn clear(self, cuda: &Cuda<'_>) -> Result<()> {
        if self.count == 0 {
            return Ok(());
        }
        // SAFETY: the caller's contract.
        unsafe { cuda.gpu.zero(cuda.stream, self.first, self.count * size_of::<u32>()) }
    }
}

/// The offsets in scratch memory of the states that blocks hand off, or save during a checkpoint
/// pass.
pub(super) struct HandOffs {
    values: usize,
    kept: usize,
    flags: usize,
    flag_count: usize,
}

impl HandOffs {
    /// Reserves a state and a flag per 16 columns for each of `senders` blocks, and a state for each
    /// of `keepers`.
    pub fn new(senders: usize, keepers: usize, block: Block, scratch: &mut ScratchLayout) -> Self {
        let state_bytes = block.key_dim * block.columns * size_of::<f32>();
        let [values, kept] = [senders, keepers].map(|count| scratch.reserve(count * state_bytes));
        let flag_count = senders * block.columns / 16;
        Self { values, kept, flags: scratch.reserve(flag_count * size_of::<u32>()), flag_count }
    }

    pub fn within(&self, scratch: *mut u8) -> (HandOffsParam, Flags) {
        let [values, kept, ready] =
            [self.values, self.kept, self.flags].map(|at| scratch.wrapping_add(at));
        (HandOffsParam { values, kept, ready }, Flags { first: ready, count: self.flag_count })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn divide(sequences: usize, key_heads: usize, group: usize) -> (i32, bool, usize) {
        let (division, blocks) =
            Division::new(Work { sequences, key_heads, group, slices: 1 }, 132);
        (division.team_size, division.cuts, blocks)
    }

    #[test]
    fn heads_that_share_keys_form_a_team_and_fill_the_gpu() {
        assert_eq!(divide(8, 16, 2), (2, true, 132));
        assert_eq!(divide(8, 16, 3), (3, true, 132));
        assert_eq!(divide(8, 4, 8), (4, true, 132));
        assert_eq!(divide(8, 16, 7), (1, true, 132));
    }

    #[test]
    fn work_that_fits_is_not_cut() {
        assert_eq!(divide(1, 16, 2), (2, false, 32));
        assert_eq!(divide(33, 2, 2), (2, false, 132));
    }
}
