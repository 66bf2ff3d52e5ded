//! The sums of taps, which every result of both passes goes through.

use std::ops::Range;

use chunkwise_core::conv::ConvInputs;
use fearless_simd::prelude::*;

use super::tile::{Lines, Tile};
use crate::rows::Row;

/// The channels that kernels take at once: two of the widest vectors, or eight of the narrowest.
pub(super) const STRIDE: usize = 32;

/// # Safety
/// A whole vector can be read there.
#[inline(always)]
pub(super) unsafe fn load<S: Simd>(simd: S, line: *const f32, at: usize) -> S::f32s {
    // SAFETY: the caller's contract.
    S::f32s::from_slice(simd, unsafe { std::slice::from_raw_parts(line.add(at), S::f32s::LEN) })
}

/// # Safety
/// A whole vector can be written there, and nothing else uses it.
#[inline(always)]
pub(super) unsafe fn store<S: Simd>(line: *mut f32, at: usize, values: S::f32s) {
    // SAFETY: the caller's contract.
    values.store_slice(unsafe { std::slice::from_raw_parts_mut(line.add(at), S::f32s::LEN) });
}

/// The weights and biases of a block of channels.
pub(super) struct Filter {
    /// A line per tap.
    weights: Lines,
    pub bias: *const f32,
    pub width: usize,
    /// The channels, rounded up to a multiple of [`STRIDE`].
    pub len: usize,
}

impl Filter {
    /// Fills W + 1 lines of `tile`, which must outlive the result.
    ///
    /// # Safety
    /// The problem's tensors are alive, and have those channels.
    #[inline(always)]
    pub unsafe fn load<S: Simd>(
        simd: S,
        inputs: &ConvInputs,
        channels: Range<usize>,
        tile: &mut Tile<'_>,
    ) -> Self {
        let (width, len) = (inputs.width, channels.len().next_multiple_of(STRIDE));
        for tap in 0..=width {
            let line = &mut tile.line(tap)[..len];
            line.fill(0.0);
            let tensor = if tap < width { Some(&inputs.weight) } else { inputs.bias.as_ref() };
            if let Some(tensor) = tensor {
                // SAFETY: the caller's contract. The bias has no second axis, so `tap` is ignored.
                unsafe {
                    Row::new(tensor, &[channels.start, tap], 0)
                        .load(simd, &mut line[..channels.len()])
                };
            }
        }
        let weights = tile.lines();
        Self { weights, bias: weights.at(width), width, len }
    }

    /// Calls `finish(at, sum)` for each vector of channels. Where bit k of `mask` is set, the sum
    /// has weight k times line k of `inputs`, in that order.
    ///
    /// # Safety
    /// Those lines can be read, and are as long as the filter's.
    #[inline(always)]
    pub unsafe fn for_each_sum<S: Simd>(
        &self,
        simd: S,
        inputs: Lines,
        mask: u32,
        mut finish: impl FnMut(usize, S::f32s),
    ) {
        let lanes = S::f32s::LEN;
        for at in (0..self.len / STRIDE).map(|i| i * STRIDE) {
            let mut sums = [S::f32s::splat(simd, 0.0); STRIDE / 4];
            for tap in 0..self.width {
                if mask >> tap & 1 == 0 {
                    continue;
                }
                let (input, weight) = (inputs.at(tap), self.weights.at(tap));
                for (i, sum) in sums[..STRIDE / lanes].iter_mut().enumerate() {
                    let at = at + i * lanes;
                    // SAFETY: the caller's contract.
                    *sum = unsafe { load(simd, input, at).mul_add(load(simd, weight, at), *sum) };
                }
            }
            for (i, &sum) in sums[..STRIDE / lanes].iter().enumerate() {
                finish(at + i * lanes, sum);
            }
        }
    }
}
