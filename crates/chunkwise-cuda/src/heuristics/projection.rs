//! The choice among the projection's kernels and tiles.

/// Above this, tiles that occupy half of an H100 beat streaming (5120 x 5120 weights).
pub(crate) const STREAM_TOKENS: usize = 16;
/// The most tokens for which f32 dot products beat a tile that is partly empty, on the same weights.
pub(crate) const SCALAR_STREAM_TOKENS: usize = 64;

/// The cost of one step of a `wgmma` tile: the products of its `columns`, and the `rows` that it draws
/// from L2. The weights give the fastest tile on an H100, for 128 to 16384 tokens and 5120 columns.
pub(crate) fn step_cost(columns: usize, rows: usize) -> usize {
    4 * columns + rows
}
