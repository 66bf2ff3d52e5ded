//! The sums of taps, which every result of both passes goes through.

use std::hint::assert_unchecked;
use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use chunkwise_core::conv::ConvInputs;
use fearless_simd::prelude::*;

use super::tile::{Batch, Lines, STRIDE, Tile, VECTORS};
use crate::math::silu_divisors;
use crate::rows::Row;

/// # Safety
/// A whole batch can be read there.
#[inline(always)]
pub(super) unsafe fn load<S: Simd>(simd: S, line: *const f32, at: usize) -> Batch<S> {
    let (lanes, mut batch) = (S::f32s::LEN, [S::f32s::splat(simd, 0.0); VECTORS]);
    // SAFETY: the caller's contract, so the address is not null. Without this hint, each load tests for null.
    let values = unsafe {
        assert_unchecked(!line.add(at).is_null());
        from_raw_parts(line.add(at), VECTORS * lanes)
    };
    for (vector, values) in batch.iter_mut().zip(values.chunks_exact(lanes)) {
        *vector = S::f32s::from_slice(simd, values);
    }
    batch
}

/// # Safety
/// A whole batch can be written there, and nothing else uses it.
#[inline(always)]
pub(super) unsafe fn store<S: Simd>(line: *mut f32, at: usize, batch: Batch<S>) {
    // SAFETY: as in `load`.
    let values = unsafe {
        assert_unchecked(!line.add(at).is_null());
        from_raw_parts_mut(line.add(at), VECTORS * S::f32s::LEN)
    };
    for (vector, values) in batch.iter().zip(values.chunks_exact_mut(S::f32s::LEN)) {
        vector.store_slice(values);
    }
}

#[inline(always)]
pub(super) fn add<S: Simd>(mut a: Batch<S>, b: Batch<S>) -> Batch<S> {
    for (a, b) in a.iter_mut().zip(b) {
        *a += b;
    }
    a
}

#[inline(always)]
pub(super) fn multiply<S: Simd>(mut a: Batch<S>, b: Batch<S>) -> Batch<S> {
    for (a, b) in a.iter_mut().zip(b) {
        *a *= b;
    }
    a
}

/// `sums + a * b`.
#[inline(always)]
pub(super) fn add_products<S: Simd>(mut sums: Batch<S>, a: Batch<S>, b: Batch<S>) -> Batch<S> {
    for i in 0..VECTORS {
        sums[i] = a[i].mul_add(b[i], sums[i]);
    }
    sums
}

/// The weights and biases of a block of channels.
#[derive(Clone, Copy)]
pub(super) struct Filter {
    /// A line per tap.
    weights: Lines,
    bias: *const f32,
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

    /// For each of the `inputs`, the sum of weight k times its line k, over the set bits k of `mask`
    /// in rising order.
    ///
    /// # Safety
    /// Those lines can be read, and are as long as the filter's. `at` is one of its [`batches`].
    #[inline(always)]
    pub unsafe fn sums<S: Simd, const N: usize>(
        &self,
        simd: S,
        inputs: [Lines; N],
        mask: u32,
        at: usize,
    ) -> [Batch<S>; N] {
        let mut sums = [[S::f32s::splat(simd, 0.0); VECTORS]; N];
        for tap in 0..self.width {
            if mask >> tap & 1 == 0 {
                continue;
            }
            // SAFETY: the caller's contract.
            unsafe {
                let weight = load(simd, self.weights.at(tap), at);
                for (sum, inputs) in sums.iter_mut().zip(&inputs) {
                    *sum = add_products::<S>(*sum, load(simd, inputs.at(tap), at), weight);
                }
            }
        }
        sums
    }

    /// # Safety
    /// `at` is one of the filter's [`batches`].
    #[inline(always)]
    pub unsafe fn add_bias<S: Simd>(&self, simd: S, sum: Batch<S>, at: usize) -> Batch<S> {
        // SAFETY: the caller's contract.
        add::<S>(sum, unsafe { load(simd, self.bias, at) })
    }
}

/// Where each batch starts, in a line whose `len` is a multiple of [`STRIDE`].
#[inline(always)]
pub(super) fn batches<S: Simd>(len: usize) -> impl Iterator<Item = usize> {
    (0..len / (VECTORS * S::f32s::LEN)).map(|i| i * VECTORS * S::f32s::LEN)
}

/// The outputs, given their biased `sums`.
///
/// # Safety
/// The output gate and the residual have a whole batch there.
#[inline(always)]
pub(super) unsafe fn activate<S: Simd>(
    simd: S,
    mut sums: Batch<S>,
    silu: bool,
    [gate, residual]: [Option<*mut f32>; 2],
    at: usize,
) -> Batch<S> {
    if silu {
        let divisors = silu_divisors(simd, sums);
        for (sum, &divisor) in sums.iter_mut().zip(&divisors) {
            *sum /= divisor;
        }
    }
    if let Some(gate) = gate {
        // SAFETY: the caller's contract.
        sums = multiply::<S>(sums, unsafe { load(simd, gate, at) });
    }
    match residual {
        // SAFETY: the caller's contract.
        Some(residual) => add::<S>(sums, unsafe { load(simd, residual, at) }),
        None => sums,
    }
}

/// Visits the `steps` singly or in pairs. It gives the first step, its mask, and whether it starts a pair.
/// Two steps with one mask share their loads of weights, and most of their inputs' cache lines.
pub(super) fn in_pairs(
    steps: usize,
    mask: impl Fn(usize) -> u32,
) -> impl Iterator<Item = (usize, u32, bool)> {
    let mut next = 0;
    std::iter::from_fn(move || {
        let step = Some(next).filter(|&step| step < steps)?;
        let own = mask(step);
        let paired = step + 1 < steps && mask(step + 1) == own;
        next += 1 + usize::from(paired);
        Some((step, own, paired))
    })
}
