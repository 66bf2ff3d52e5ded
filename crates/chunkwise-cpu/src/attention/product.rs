//! The register-blocked matrix product, and the transposition, of the chunk form.
//!
//! The right operand and the result are panels: matrices that are [`VECTORS`] vectors wide and
//! dense. The left operand is read one broadcast element at a time.

use fearless_simd::prelude::*;

use super::MOST_LANES;
use super::fetch::FetchQueue;

/// With six rows, a tile fills 12 of x86's 16 registers or 24 of NEON's 32. That hides the latency
/// of two FMA units, AVX-512's among them, or of NEON's four.
pub(super) const VECTORS: usize = if cfg!(target_arch = "aarch64") { 4 } else { 2 };
const TALL: usize = 6;

/// Products have a multiple of this many rows.
pub(super) const SHORT: usize = 4;

/// A multiple of every SIMD level's panel width.
pub(super) const MOST_COLUMNS: usize = 2 * MOST_LANES;

/// One row of a panel.
pub(super) type Line<S> = [<S as Simd>::f32s; VECTORS];

/// The columns of a panel.
pub(super) const fn width<S: Simd>() -> usize {
    VECTORS * S::f32s::LEN
}

#[inline(always)]
pub(super) fn load_line<S: Simd>(simd: S, values: &[f32]) -> Line<S> {
    let mut line = [S::f32s::splat(simd, 0.0); VECTORS];
    for (vector, values) in line.iter_mut().zip(values[..width::<S>()].chunks_exact(S::f32s::LEN)) {
        *vector = S::f32s::from_slice(simd, values);
    }
    line
}

#[inline(always)]
pub(super) fn store_line<S: Simd>(line: Line<S>, values: &mut [f32]) {
    for (vector, values) in line.iter().zip(values[..width::<S>()].chunks_exact_mut(S::f32s::LEN)) {
        vector.store_slice(values);
    }
}

#[inline(always)]
pub(super) fn scaled<S: Simd>(mut line: Line<S>, factor: f32) -> Line<S> {
    for vector in &mut line {
        *vector *= factor;
    }
    line
}

/// `sum + factor * line`.
#[inline(always)]
pub(super) fn add_multiple<S: Simd>(mut sum: Line<S>, factor: f32, line: Line<S>) -> Line<S> {
    for (sum, vector) in sum.iter_mut().zip(&line) {
        *sum = vector.mul_add(factor, *sum);
    }
    sum
}

/// `result <- left right`, plus `diag(keep) result` if `keep` is given. The right panel's height
/// says how much of each left row counts. The `queue` advances between tiles.
#[inline(always)]
pub(super) fn multiply<S: Simd, const STRIDE: usize>(
    simd: S,
    left: &[[f32; STRIDE]],
    right: &[f32],
    keep: Option<&[f32]>,
    result: &mut [f32],
    queue: &mut FetchQueue,
) {
    debug_assert!(left.len().is_multiple_of(SHORT));
    let tall_rows = left.len() / (2 * TALL) * (2 * TALL);
    for first in (0..tall_rows).step_by(TALL) {
        tile::<S, STRIDE, TALL>(simd, first, left, right, keep, result);
        queue.advance();
    }
    for first in (tall_rows..left.len()).step_by(SHORT) {
        tile::<S, STRIDE, SHORT>(simd, first, left, right, keep, result);
    }
}

#[inline(always)]
fn tile<S: Simd, const STRIDE: usize, const ROWS: usize>(
    simd: S,
    first: usize,
    left: &[[f32; STRIDE]],
    right: &[f32],
    keep: Option<&[f32]>,
    result: &mut [f32],
) {
    let width = width::<S>();
    let (left, result) = (&left[first..][..ROWS], &mut result[first * width..][..ROWS * width]);
    let mut sums = [[S::f32s::splat(simd, 0.0); VECTORS]; ROWS];
    for (inner, line) in (0..STRIDE).zip(right.chunks_exact(width)) {
        let line = load_line(simd, line);
        for row in 0..ROWS {
            sums[row] = add_multiple::<S>(sums[row], left[row][inner], line);
        }
    }
    if let Some(keep) = keep {
        let keep = &keep[first..][..ROWS];
        for row in 0..ROWS {
            let old = load_line(simd, &result[row * width..]);
            sums[row] = add_multiple::<S>(sums[row], keep[row], old);
        }
    }
    for row in 0..ROWS {
        store_line::<S>(sums[row], &mut result[row * width..]);
    }
}
