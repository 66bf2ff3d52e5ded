//! The warps of the general prefill kernel.

/// One beside each state warp, which is all that the registers of the widest slices allow.
pub(crate) const PREPARE_WARPS: usize = 4;

/// For the delta rule on slices of 64 columns, whose state warps would wait for 4. On an H200, 8 x 4096
/// tokens with 3 updates each and 24 heads of 128 x 64 take 1008 µs with 4, 867 with 8 and 884 with 12.
pub(crate) const MANY_PREPARE_WARPS: usize = 8;
