//! The register-blocked matrix product of the chunk form.
//!
//! The right operand and the result are a few vectors wide. The left operand is read one broadcast
//! element at a time, so it may lie in either orientation.

use fearless_simd::prelude::*;

use crate::arithmetic::{Arithmetic, Single};
use crate::transpose::MAX_LANES;

/// With six rows, a tile fills 12 of x86's 16 registers or 24 of NEON's 32. That hides the latency
/// of two FMA units, or of NEON's four.
pub(super) const VECTORS: usize = if cfg!(target_arch = "aarch64") { 4 } else { 2 };
const TILE_ROWS: usize = 6;

/// AVX-512 has the registers for tiles that divide the usual sizes.
const AVX512_TILE_ROWS: usize = 8;

/// Products have a multiple of this many rows.
pub(super) const ROW_BLOCK: usize = 4;

/// A multiple of every SIMD level's panel width.
pub(super) const MAX_COLUMNS: usize = 2 * MAX_LANES;

/// Neighbouring vectors of one row; by default a row of a panel.
pub(super) type Line<S, const N: usize = VECTORS> = [<S as Simd>::f32s; N];

/// The columns of a panel.
pub(super) const fn width<S: Simd>() -> usize {
    VECTORS * S::f32s::LEN
}

#[inline(always)]
pub(super) fn load_line<S: Simd, const N: usize>(simd: S, values: &[f32]) -> Line<S, N> {
    let (lanes, mut line) = (S::f32s::LEN, [S::f32s::splat(simd, 0.0); N]);
    let values = &values[..N * lanes];
    for (n, vector) in line.iter_mut().enumerate() {
        *vector = S::f32s::from_slice(simd, &values[n * lanes..][..lanes]);
    }
    line
}

#[inline(always)]
pub(super) fn store_line<S: Simd, const N: usize>(line: Line<S, N>, values: &mut [f32]) {
    let lanes = S::f32s::LEN;
    let values = &mut values[..N * lanes];
    for (n, vector) in line.iter().enumerate() {
        vector.store_slice(&mut values[n * lanes..][..lanes]);
    }
}

#[inline(always)]
pub(super) fn scaled<S: Simd, const N: usize>(mut line: Line<S, N>, factor: f32) -> Line<S, N> {
    for vector in &mut line {
        *vector *= factor;
    }
    line
}

/// `sum + factor * line`.
#[inline(always)]
pub(super) fn add_multiple<S: Simd, const N: usize>(
    mut sum: Line<S, N>,
    factor: f32,
    line: Line<S, N>,
) -> Line<S, N> {
    for (n, sum) in sum.iter_mut().enumerate() {
        *sum = line[n].mul_add(factor, *sum);
    }
    sum
}

/// One of the products that [`multiply`] adds up. The right operand is `depth` rows high.
pub(super) struct Term<'a> {
    pub left: &'a [f32],
    pub right: &'a [f32],
    pub depth: usize,
}

/// The sizes of a sum of products. Strides should be constants where [`multiply`] is inlined.
#[derive(Clone, Copy)]
pub(super) struct Product {
    /// A multiple of [`ROW_BLOCK`].
    pub rows: usize,
    pub terms: usize,
    /// From one row of the left operand to the next, and from one column to the next.
    pub left_strides: [usize; 2],
    pub right_stride: usize,
}

/// Gives each row of the sum of the terms to `finish`, and calls `after_tile` after each tile of rows.
#[inline(always)]
pub(super) fn multiply<'a, S: Simd, const N: usize>(
    simd: S,
    product: Product,
    term: impl Fn(usize) -> Term<'a>,
    finish: impl FnMut(usize, Line<S, N>),
    after_tile: impl FnMut(),
) {
    multiply_words((simd, Single), product, term, finish, after_tile)
}

/// As [`multiply`], where the operands and their `depth` are in the words of some arithmetic.
#[inline(always)]
pub(super) fn multiply_words<'a, S: Simd, const N: usize>(
    unit: (S, impl Arithmetic),
    product: Product,
    term: impl Fn(usize) -> Term<'a>,
    mut finish: impl FnMut(usize, Line<S, N>),
    mut after_tile: impl FnMut(),
) {
    debug_assert!(product.rows.is_multiple_of(ROW_BLOCK));
    let together = if S::f32s::LEN == MAX_LANES { 2 * AVX512_TILE_ROWS / N } else { 2 * TILE_ROWS };
    let mut first = 0;
    while first < product.rows / together * together {
        first += if const { S::f32s::LEN < MAX_LANES } {
            tile::<S, N, TILE_ROWS>(unit, product, first, &term, &mut finish)
        } else if const { N == 1 } {
            tile::<S, N, { 2 * AVX512_TILE_ROWS }>(unit, product, first, &term, &mut finish)
        } else {
            tile::<S, N, AVX512_TILE_ROWS>(unit, product, first, &term, &mut finish)
        };
        after_tile();
    }
    while first < product.rows {
        first += tile::<S, N, ROW_BLOCK>(unit, product, first, &term, &mut finish);
        after_tile();
    }
}

/// Returns `ROWS`.
#[inline(always)]
fn tile<'a, S: Simd, const N: usize, const ROWS: usize>(
    (simd, arithmetic): (S, impl Arithmetic),
    Product { terms, left_strides: [down, across], right_stride, .. }: Product,
    first: usize,
    term: &impl Fn(usize) -> Term<'a>,
    finish: &mut impl FnMut(usize, Line<S, N>),
) -> usize {
    let width = N * S::f32s::LEN;
    let mut sums = [[S::f32s::splat(simd, 0.0); N]; ROWS];
    for index in 0..terms {
        let Term { left, right, depth } = term(index);
        assert!(depth > 0 && (first + ROWS - 1) * down + (depth - 1) * across < left.len());
        assert!((depth - 1) * right_stride + width <= right.len());
        let (mut left, mut right) = (left.as_ptr().wrapping_add(first * down), right.as_ptr());
        for _ in 0..depth {
            // SAFETY: the assertions cover the last row and column of both operands.
            unsafe {
                let line = load_line::<S, N>(simd, std::slice::from_raw_parts(right, width));
                for (row, sums) in sums.iter_mut().enumerate() {
                    let word = S::f32s::splat(simd, left.add(row * down).read());
                    for (n, sum) in sums.iter_mut().enumerate() {
                        *sum = arithmetic.add_products::<S>(*sum, line[n], word);
                    }
                }
            }
            (left, right) = (left.wrapping_add(across), right.wrapping_add(right_stride));
        }
    }
    for (row, &sum) in sums.iter().enumerate() {
        finish(first + row, sum);
    }
    ROWS
}

/// The sum of the products of two runs of any one length.
#[inline(always)]
pub(super) fn dot<S: Simd>(simd: S, a: &[f32], b: &[f32]) -> f32 {
    let (lanes, mut sums) = (S::f32s::LEN, S::f32s::splat(simd, 0.0));
    let (a, b) = (a.chunks_exact(lanes), b[..a.len()].chunks_exact(lanes));
    let rest: f32 = a.remainder().iter().zip(b.remainder()).map(|(a, b)| a * b).sum();
    for (a, b) in a.zip(b) {
        sums = S::f32s::from_slice(simd, a).mul_add(S::f32s::from_slice(simd, b), sums);
    }
    sums.reduce_sum() + rest
}
