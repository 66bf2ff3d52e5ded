//! One token's step of the recurrence, on a state in either orientation. With `a` the decay:
//!
//! ```text
//! u = beta (v - S^T (a * k))     or, without the delta rule, u = v
//! S <- diag(a) S + k u^T
//! o = S^T q
//! ```
//!
//! The state comes from memory once, and is written once.

use bytemuck::{Pod, Zeroable};
use chunkwise_core::attention::{MAX_KEY_DIM, MAX_VALUE_DIM};
use fearless_simd::prelude::*;

use super::fetch::FetchRun;

/// The rows of the state that are in flight together.
const ROWS: usize = 4;

/// One token's vectors. Those along K are finite up to a whole vector, where `q` and `k` are 0.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Token {
    pub q: [f32; MAX_KEY_DIM],
    pub k: [f32; MAX_KEY_DIM],
    pub decay: [f32; MAX_KEY_DIM],
    pub v: [f32; MAX_VALUE_DIM],
    pub out: [f32; MAX_VALUE_DIM],
    decayed_k: [f32; MAX_KEY_DIM],
}

/// Dense rows of f32 that are `stride` elements apart.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Matrix {
    pub data: *mut f32,
    pub stride: usize,
}

impl Matrix {
    /// # Safety
    /// A whole vector lies there.
    #[inline(always)]
    unsafe fn load<S: Simd>(self, simd: S, row: usize, column: usize) -> S::f32s {
        // SAFETY: the caller's contract.
        S::f32s::load_array(simd, unsafe { self.vector::<S>(row, column).read() })
    }

    /// # Safety
    /// A whole vector lies there, and is the caller's to write.
    #[inline(always)]
    unsafe fn store<S: Simd>(self, row: usize, column: usize, vector: S::f32s) {
        // SAFETY: the caller's contract.
        unsafe { self.vector::<S>(row, column).write(vector.to_array()) }
    }

    // A slice made of the pointer would cost a test for null with each access.
    #[inline(always)]
    fn vector<S: Simd>(self, row: usize, column: usize) -> *mut <S::f32s as SimdBase<S>>::Array {
        self.data.wrapping_add(row * self.stride + column).cast()
    }
}

/// Reads the state from `source`, and writes it to `target`, which may be the same matrix.
pub(super) struct Step {
    pub source: Matrix,
    pub target: Matrix,
    pub rows: usize,
    /// A multiple of the vector's lanes.
    pub columns: usize,
    pub beta: Option<f32>,
    /// Memory that is fetched meanwhile, as much as a dense state has.
    pub upcoming: Option<*const u8>,
}

impl Step {
    /// The step on a state whose rows run along V. The delta rule takes a pass of its own, after
    /// which the state is in cache.
    ///
    /// # Safety
    /// Both matrices have the step's size, and `target` is the caller's to write.
    #[inline(never)]
    pub unsafe fn by_keys<S: Simd>(&self, simd: S, token: &mut Token) {
        simd.vectorize(
            #[inline(always)]
            // SAFETY: the caller's contract, and every block of rows is inside the state.
            || unsafe {
                let (whole, fetcher) = (self.rows / ROWS * ROWS, &mut FetchRun(self.upcoming));
                if let Some(beta) = self.beta {
                    token.out[..self.columns].fill(0.0);
                    for first in (0..whole).step_by(ROWS) {
                        self.read_state::<S, ROWS>(simd, token, first, fetcher);
                    }
                    for first in whole..self.rows {
                        self.read_state::<S, 1>(simd, token, first, fetcher);
                    }
                    for (v, from_state) in token.v[..self.columns].iter_mut().zip(&token.out) {
                        *v = beta * (*v - from_state);
                    }
                }
                token.out[..self.columns].fill(0.0);
                for first in (0..whole).step_by(ROWS) {
                    self.write::<S, ROWS>(simd, token, first, fetcher);
                }
                for first in whole..self.rows {
                    self.write::<S, 1>(simd, token, first, fetcher);
                }
            },
        )
    }

    /// Adds `N` rows' partial sum of `S^T (a * k)` to the token's output.
    #[inline(always)]
    unsafe fn read_state<S: Simd, const N: usize>(
        &self,
        simd: S,
        token: &mut Token,
        first: usize,
        fetcher: &mut FetchRun,
    ) {
        let (lanes, source) = (S::f32s::LEN, self.source);
        let k: [f32; N] = std::array::from_fn(|r| token.k[first + r] * token.decay[first + r]);
        for (vector, out) in token.out[..self.columns].chunks_exact_mut(lanes).enumerate() {
            let mut sum = S::f32s::from_slice(simd, out);
            for (r, &k) in k.iter().enumerate() {
                // SAFETY: `by_keys`'s contract.
                sum = unsafe { source.load(simd, first + r, vector * lanes) }.mul_add(k, sum);
            }
            sum.store_slice(out);
            fetcher.advance(N * lanes * size_of::<f32>() / 2);
        }
    }

    /// Updates `N` rows, and adds their partial sum to the output.
    #[inline(always)]
    unsafe fn write<S: Simd, const N: usize>(
        &self,
        simd: S,
        token: &mut Token,
        first: usize,
        fetcher: &mut FetchRun,
    ) {
        let (lanes, source, target) = (S::f32s::LEN, self.source, self.target);
        let factors: [[f32; 3]; N] = std::array::from_fn(|r| {
            [token.q[first + r], token.k[first + r], token.decay[first + r]]
        });
        let outs = token.out[..self.columns].chunks_exact_mut(lanes);
        for (vector, (out, u)) in outs.zip(token.v.chunks_exact(lanes)).enumerate() {
            let (mut sum, u) = (S::f32s::from_slice(simd, out), S::f32s::from_slice(simd, u));
            for (r, &[q, k, decay]) in factors.iter().enumerate() {
                // SAFETY: `by_keys`'s contract.
                unsafe {
                    let state = u.mul_add(k, source.load(simd, first + r, vector * lanes) * decay);
                    target.store::<S>(first + r, vector * lanes, state);
                    sum = state.mul_add(q, sum);
                }
            }
            sum.store_slice(out);
            fetcher.advance(N * lanes * size_of::<f32>() / 2);
        }
    }

    /// The step on a state whose rows run along K, and so are independent of each other.
    ///
    /// # Safety
    /// As for [`Step::by_keys`].
    #[inline(never)]
    pub unsafe fn by_values<S: Simd>(&self, simd: S, token: &mut Token) {
        simd.vectorize(
            #[inline(always)]
            // SAFETY: the caller's contract, and every block of rows is inside the state.
            || unsafe {
                for channel in 0..self.columns.min(MAX_KEY_DIM) {
                    token.decayed_k[channel] = token.k[channel] * token.decay[channel];
                }
                let (whole, fetcher) = (self.rows / ROWS * ROWS, &mut FetchRun(self.upcoming));
                for first in (0..whole).step_by(ROWS) {
                    self.read_and_update::<S, ROWS>(simd, token, first, fetcher);
                }
                for first in whole..self.rows {
                    self.read_and_update::<S, 1>(simd, token, first, fetcher);
                }
            },
        )
    }

    #[inline(always)]
    unsafe fn read_and_update<S: Simd, const N: usize>(
        &self,
        simd: S,
        token: &mut Token,
        first: usize,
        fetcher: &mut FetchRun,
    ) {
        let (lanes, source, target) = (S::f32s::LEN, self.source, self.target);
        let zeros = [S::f32s::splat(simd, 0.0); N];
        let mut u: [f32; N] = std::array::from_fn(|r| token.v[first + r]);
        if let Some(beta) = self.beta {
            let mut sums = zeros;
            for (vector, k) in token.decayed_k[..self.columns].chunks_exact(lanes).enumerate() {
                let k = S::f32s::from_slice(simd, k);
                for (r, sum) in sums.iter_mut().enumerate() {
                    // SAFETY: `by_values`'s contract.
                    *sum = unsafe { source.load(simd, first + r, vector * lanes) }.mul_add(k, *sum);
                }
            }
            for (u, sum) in u.iter_mut().zip(&sums) {
                *u = beta * (*u - sum.reduce_sum());
            }
        }
        let mut sums = zeros;
        for column in (0..self.columns.min(MAX_KEY_DIM) / lanes).map(|vector| vector * lanes) {
            let q = S::f32s::from_slice(simd, &token.q[column..column + lanes]);
            let k = S::f32s::from_slice(simd, &token.k[column..column + lanes]);
            let decay = S::f32s::from_slice(simd, &token.decay[column..column + lanes]);
            for (r, sum) in sums.iter_mut().enumerate() {
                // SAFETY: `by_values`'s contract.
                unsafe {
                    let state = k.mul_add(u[r], source.load(simd, first + r, column) * decay);
                    target.store::<S>(first + r, column, state);
                    *sum = state.mul_add(q, *sum);
                }
            }
            fetcher.advance(N * lanes * size_of::<f32>());
        }
        for (out, sum) in token.out[first..].iter_mut().zip(&sums) {
            *out = sum.reduce_sum();
        }
    }
}
