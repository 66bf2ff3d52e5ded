//! The sizes of the scans in f32's accuracy, forward and backward.

use crate::Facts;

/// The most state elements of a block. More would not fit its state warps' registers.
const MAX_STATE: usize = 8192;
/// The narrowest slice, in which four warps share the channels of each 16 columns.
pub(crate) const NARROW_COLUMNS: usize = 32;

/// The widest slice for keys that are padded to `key_dim`.
pub(crate) fn wide_columns(key_dim: usize) -> usize {
    MAX_STATE / key_dim
}

/// The value columns of a block, for `scans` of heads that have `value_dim` columns. Each slice repeats
/// the prepare warps' work, so narrow ones pay only while they all run at once. `scans` is `None`
/// under batch invariance, since the width changes the order of the sums.
pub(crate) fn columns(
    key_dim: usize,
    value_dim: usize,
    scans: Option<usize>,
    facts: Facts,
) -> usize {
    let slices = value_dim.div_ceil(NARROW_COLUMNS);
    let fit = scans.is_some_and(|scans| scans.saturating_mul(slices) <= facts.sm_count as usize);
    if fit || slices == 1 { NARROW_COLUMNS } else { wide_columns(key_dim) }
}
