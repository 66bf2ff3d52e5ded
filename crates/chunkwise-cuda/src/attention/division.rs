//! How a persistent kernel's blocks divide the work. `kernels/attention/schedule.cuh` explains it.

/// Larger teams would leave more multiprocessors over, for little more sharing.
const LARGEST_TEAM: usize = 4;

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
    /// Whether states are handed from block to block.
    pub cuts: bool,
}

impl Division {
    /// The division, and the blocks to launch for it.
    pub fn new(work: Work, multiprocessors: usize) -> (Self, usize) {
        let sharing = work.group * work.slices;
        let mut sizes = (1..=LARGEST_TEAM.min(multiprocessors)).rev();
        let team_size = sizes.find(|size| sharing.is_multiple_of(*size)).unwrap_or(1);
        let units = work.key_heads * sharing / team_size;
        let (all_units, teams) =
            (units.saturating_mul(work.sequences), multiprocessors / team_size);
        let division = Self {
            slices: work.slices as i32,
            team_size: team_size as i32,
            units: units as i32,
            cuts: all_units > teams,
        };
        (division, all_units.min(teams) * team_size)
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
