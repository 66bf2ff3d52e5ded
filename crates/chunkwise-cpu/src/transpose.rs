//! Transposing a matrix of f32 in registers, a square at a time.

use fearless_simd::prelude::*;

/// The lanes of the widest vector. Rows in scratch memory are padded to a multiple of it.
pub(crate) const MOST_LANES: usize = 16;

/// Transposes a matrix of `rows` by `columns`, both rounded up to whole vectors. Each slice comes
/// with the distance between its rows.
#[inline(never)]
pub(crate) fn transpose<S: Simd>(
    simd: S,
    [rows, columns]: [usize; 2],
    (source, source_stride): (&[f32], usize),
    (target, target_stride): (&mut [f32], usize),
) {
    simd.vectorize(
        #[inline(always)]
        || {
            let lanes = S::f32s::LEN;
            for row in (0..rows).step_by(lanes) {
                for column in (0..columns).step_by(lanes) {
                    let mut block = [S::f32s::splat(simd, 0.0); MOST_LANES];
                    for (i, vector) in block[..lanes].iter_mut().enumerate() {
                        let start = (row + i) * source_stride + column;
                        *vector = S::f32s::from_slice(simd, &source[start..][..lanes]);
                    }
                    // Each perfect shuffle moves one bit from the row's number to the column's.
                    for _ in 0..lanes.ilog2() {
                        let before = block;
                        for i in 0..lanes / 2 {
                            (block[2 * i], block[2 * i + 1]) =
                                before[i].interleave(before[i + lanes / 2]);
                        }
                    }
                    for (i, vector) in block[..lanes].iter().enumerate() {
                        let start = (column + i) * target_stride + row;
                        vector.store_slice(&mut target[start..][..lanes]);
                    }
                }
            }
        },
    )
}
