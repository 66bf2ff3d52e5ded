//! The forward pass where time is the fastest axis, with lanes across tokens. Its sums are those of
//! [`super::taps`] in the same order, so it gives the same bits.

use std::ops::Range;

use chunkwise_core::conv::{ConvProblem, MAX_WIDTH, is_time_fastest};
use fearless_simd::prelude::*;

use super::segment::Segment;
use super::taps::{activate, add, add_products, batches, load, store};
use super::tile::STRIDE;
use crate::rows::Row;

/// The tokens that go through the buffers at once.
const PIECE_LEN: usize = 1024;

/// The furthest that a tap may reach back.
const MAX_REACH: usize = 256;

/// Shorter runs would not fill a batch.
const MIN_LEN: isize = 32;

pub(super) const SCRATCH_FLOATS: usize = 3 * PIECE_LEN + MAX_REACH;

/// Whether the problem can use this kernel at all.
pub(super) fn takes(ConvProblem { inputs, out, .. }: &ConvProblem) -> bool {
    let mut tensors = inputs.per_token().chain([out]);
    inputs.ids.is_none()
        && !inputs.is_gated()
        && inputs.reach() <= MAX_REACH
        && tensors.all(is_time_fastest)
}

/// Writes the outputs of those `positions` whose taps are all tokens, and returns the others.
///
/// # Safety
/// This kernel [`takes`] the problem, and those outputs are the caller's alone to write.
#[inline(never)]
pub(super) unsafe fn write<S: Simd>(
    simd: S,
    ConvProblem { inputs, out, .. }: &ConvProblem,
    segment: &Segment<'_>,
    positions: Range<isize>,
    scratch: &mut [f32],
) -> Range<isize> {
    let reach = inputs.reach();
    let first = positions.start.max(reach as isize);
    if positions.end - first < MIN_LEN || segment.mask(first) == 0 {
        return positions;
    }
    let (row, start) = (segment.span.row, segment.span.tokens.start);
    let tokens = start + first as usize..start + positions.end as usize;
    let (y, scratch) = scratch[..SCRATCH_FLOATS].split_at_mut(PIECE_LEN);
    let (added, x) = scratch.split_at_mut(PIECE_LEN);
    simd.vectorize(
        #[inline(always)]
        // SAFETY: the caller's contract. The tokens and their taps are inside the sequence, and a
        // tensor is used in place only for whole batches.
        || unsafe {
            for channel in segment.channels.clone() {
                let mut weights = [0.0; MAX_WIDTH];
                let weights = &mut weights[..inputs.width];
                Row::new(&inputs.weight, &[channel], 1).load(simd, weights);
                let bias = inputs.bias.as_ref().map_or(0.0, |bias| bias.read_float(&[channel]));
                let mut token = tokens.start;
                while token < tokens.end {
                    let left = (tokens.end - token).min(PIECE_LEN);
                    let whole = left >= STRIDE;
                    let len = if whole { left / STRIDE * STRIDE } else { left };
                    let from = |tensor, token| Row::new(tensor, &[row, token, channel], 1);
                    let read = |row: Row, buffer: &mut [f32], len: usize| {
                        row.as_f32().filter(|_| whole).unwrap_or_else(|| {
                            row.load(simd, &mut buffer[..len]);
                            buffer.as_mut_ptr()
                        })
                    };
                    let x = read(from(&inputs.x, token - reach), x, reach + len);
                    let residual =
                        inputs.residual.as_ref().map(|x| read(from(x, token), added, len));
                    let in_place = from(out, token).as_f32().filter(|_| whole);
                    let target = in_place.unwrap_or(y.as_mut_ptr());
                    for at in batches::<S>(len.next_multiple_of(STRIDE)) {
                        let mut sums = [S::f32s::splat(simd, 0.0); _];
                        for (tap, &weight) in weights.iter().enumerate() {
                            let input = load(simd, x, at + tap * inputs.dilation);
                            sums =
                                add_products::<S>(sums, input, [S::f32s::splat(simd, weight); _]);
                        }
                        sums = add::<S>(sums, [S::f32s::splat(simd, bias); _]);
                        store::<S>(
                            target,
                            at,
                            activate(simd, sums, inputs.silu, [None, residual], at),
                        );
                    }
                    if in_place.is_none() {
                        from(out, token).store(simd, &y[..len]);
                    }
                    token += len;
                }
            }
        },
    );
    positions.start..first
}
