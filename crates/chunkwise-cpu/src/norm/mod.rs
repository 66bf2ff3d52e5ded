//! The gated RMS norm on the CPU, a row at a time.
//!
//! ```text
//! n = x r      r = 1 / sqrt(mean(x^2) + eps)      y = n * weight * a(gate)
//! ```
//!
//! With the gate first, `x * a(gate)` takes the place of x, and `y = n * weight`.

mod backward;
mod forward;

use chunkwise_core::Strided;
use chunkwise_core::norm::NormInputs;
use fearless_simd::prelude::*;

use crate::math::{sigmoid, silu_and_slope, silu_divisors};
use crate::rows::Row;
use crate::transpose::MAX_LANES;

/// A row's place in scratch memory, with zeros behind it up to a whole number of vectors.
struct Line<'s> {
    values: &'s mut [f32],
    width: usize,
}

impl<'s> Line<'s> {
    fn floats(width: usize) -> usize {
        width.next_multiple_of(MAX_LANES)
    }

    /// Takes N of them from the front of `scratch`.
    fn several<const N: usize>(mut scratch: &'s mut [f32], width: usize) -> [Self; N] {
        std::array::from_fn(|_| {
            let values = scratch.split_off_mut(..Self::floats(width)).expect("it was planned");
            values[width..].fill(0.0);
            Self { values, width }
        })
    }

    /// The row of `tensor` at `index`, whose first axis is the row's own: in place, or else here.
    ///
    /// # Safety
    /// The tensor is alive in host memory and has that row.
    #[inline(always)]
    unsafe fn read<S: Simd>(&mut self, simd: S, tensor: &Strided, index: &[usize]) -> &[f32] {
        let row = Row::new(tensor, index, 0);
        // SAFETY: the caller's contract.
        unsafe {
            if self.width == self.values.len() {
                return row.read(simd, self.values);
            }
            row.load(simd, &mut self.values[..self.width]);
        }
        self.values
    }

    /// Fills it with the weight of that row of x, or with ones.
    ///
    /// # Safety
    /// The weight is alive in host memory.
    #[inline(always)]
    unsafe fn load_weight<S: Simd>(&mut self, simd: S, inputs: &NormInputs, row: usize) {
        let values = &mut self.values[..self.width];
        match &inputs.weight {
            // SAFETY: the caller's contract.
            Some(weight) => unsafe { group_row(weight, row % inputs.groups).load(simd, values) },
            None => values.fill(1.0),
        }
    }

    /// Stores its values as a row of `tensor`, if that is wanted.
    ///
    /// # Safety
    /// As for [`Line::read`], and the row is the caller's alone to write.
    #[inline(always)]
    unsafe fn store<S: Simd>(&self, simd: S, tensor: Option<&Strided>, index: &[usize]) {
        if let Some(tensor) = tensor {
            // SAFETY: the caller's contract.
            unsafe { Row::new(tensor, index, 0).store(simd, &self.values[..self.width]) };
        }
    }
}

/// One group's row of a weight or of its gradient.
fn group_row(weight: &Strided, group: usize) -> Row {
    Row::new(weight, &[group], weight.shape().len() - 1)
}

#[inline(always)]
fn vector<S: Simd>(simd: S, values: &[f32], at: usize) -> S::f32s {
    S::f32s::from_slice(simd, &values[at..at + S::f32s::LEN])
}

/// The sum of products, in blocks, which keeps the error of a long row small.
#[inline(always)]
fn dot<S: Simd>(simd: S, a: &[f32], b: &[f32]) -> f32 {
    const BLOCK: usize = 512;
    let (lanes, mut total) = (S::f32s::LEN, S::f32s::splat(simd, 0.0));
    for (a, b) in a.chunks(BLOCK).zip(b.chunks(BLOCK)) {
        let mut sum = S::f32s::splat(simd, 0.0);
        for (a, b) in a.chunks_exact(lanes).zip(b.chunks_exact(lanes)) {
            sum = vector(simd, a, 0).mul_add(vector(simd, b, 0), sum);
        }
        total += sum;
    }
    total.reduce_sum()
}

/// The activation of a gate, and its derivative.
#[inline(always)]
fn activate<S: Simd>(simd: S, gate: S::f32s, silu: bool) -> (S::f32s, S::f32s) {
    if silu {
        return silu_and_slope(simd, gate, silu_divisors(simd, [gate])[0]);
    }
    let share = sigmoid(simd, gate);
    (share, share * (-share + 1.0))
}
