//! The gradients of a chunk's queries, keys and decays, channel by channel. With `a` the decay,
//! `w(j, i) = a[j + 1] .. a[i]`, and `S` and `D` as in [`super::reverse`]:
//!
//! ```text
//! x[i] = w(-1, i) S do[i] + sum over j < i of w(j, i) (do[i] . u[j]) k[j]     through q S
//! p[i] = the same with dv[i] in the place of do[i]                            through k S, negated
//! c[j] = sum over i > j of w(j, i) ((do[i] . u[j]) q[i] - (dv[i] . u[j]) k[i])
//! s[j] = w(j, last) D u[j]                                                    through the next state
//!
//! dq[i] = x[i] + (do[i] . u[i]) k[i]        dk[i] = c[i] - p[i] + s[i] + (do[i] . u[i]) q[i]
//! dlog[t] = sum over i >= t of (q x - k p - k c)[i] + sum over j < t of (k s)[j] + chunk_decay (S . D)
//! ```
//!
//! Every term of `dlog` has a decay in it. The usual `q dq - k dk` also holds a token's pairing with
//! itself, twice, and under strong decay all else is lost in the rounding of those two.

use bytemuck::{Pod, Zeroable};
use chunkwise_core::attention::MAX_KEY_DIM;
use fearless_simd::prelude::*;

use crate::attention::chunk::{CHUNK_LEN, Chunk, STRIDE, first_key};
use crate::attention::product::{Line, load_line, store_line};

/// The vectors of a row that go together, to hide the latency of sums over tokens.
pub(super) const WIDE: usize = 4;

/// A matrix with a row along K for each token.
type Rows = [[f32; STRIDE]; CHUNK_LEN];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct TokenGradients {
    /// `S do`, and then `dq`.
    pub queries: Rows,
    /// `S dv`, and then `dk`.
    pub keys: Rows,
    /// `D u`, and then `dlog`.
    pub decays: Rows,
    /// `do[i] . u[j]`.
    pub by_scores: [[f32; CHUNK_LEN]; CHUNK_LEN],
    /// `dv[i] . u[j]`.
    pub by_kkt: [[f32; CHUNK_LEN]; CHUNK_LEN],
    /// `S . D`, row by row.
    pub by_chunk_decay: [f32; MAX_KEY_DIM],
}

impl TokenGradients {
    /// Turns the products into the gradients. The `chunk` has its decays separate.
    #[inline(never)]
    pub fn complete<S: Simd>(
        &mut self,
        simd: S,
        chunk: &Chunk,
        len: usize,
        key_dim: usize,
        delta: bool,
    ) {
        simd.vectorize(
            #[inline(always)]
            || {
                for first in (0..key_dim).step_by(WIDE * S::f32s::LEN) {
                    if delta {
                        self.complete_channels::<S, true>(simd, chunk, len, first);
                    } else {
                        self.complete_channels::<S, false>(simd, chunk, len, first);
                    }
                }
            },
        )
    }

    /// Each sum over tokens is a Horner scheme in the decays, which are never divided by.
    #[inline(always)]
    fn complete_channels<S: Simd, const DELTA: bool>(
        &mut self,
        simd: S,
        chunk: &Chunk,
        len: usize,
        first: usize,
    ) {
        assert!(len <= CHUNK_LEN && first + WIDE * S::f32s::LEN <= MAX_KEY_DIM);
        let (queries, keys) = (&chunk.qk_rows[..len], &chunk.qk_rows[first_key(len)..][..len]);
        let decays = &chunk.channel_decays[..len];
        let load = {
            #[inline(always)]
            |row: &[f32]| -> Line<S, WIDE> { load_line(simd, &row[first..]) }
        };
        let zeros = [S::f32s::splat(simd, 0.0); WIDE];
        let (mut until_end, mut later) = ([S::f32s::splat(simd, 1.0); WIDE], zeros);
        let mut terms = [[zeros; 2]; CHUNK_LEN];
        for t in (0..len).rev() {
            let mut x = load(&self.queries[t]);
            let mut p = if DELTA { load(&self.keys[t]) } else { zeros };
            for j in 0..t {
                let (k, a) = (load(&keys[j]), load(&decays[j]));
                for n in 0..WIDE {
                    x[n] = x[n].mul_add(a[n], k[n] * self.by_scores[t][j]);
                    if DELTA {
                        p[n] = p[n].mul_add(a[n], k[n] * self.by_kkt[t][j]);
                    }
                }
            }
            let mut c = zeros;
            for i in (t + 1..len).rev() {
                let (q, k, a) = (load(&queries[i]), load(&keys[i]), load(&decays[i]));
                for n in 0..WIDE {
                    let mut pair = q[n] * self.by_scores[i][t];
                    if DELTA {
                        pair = k[n].mul_add(-self.by_kkt[i][t], pair);
                    }
                    c[n] = (c[n] + pair) * a[n];
                }
            }
            let (q, k, a) = (load(&queries[t]), load(&keys[t]), load(&decays[t]));
            let (mut s, own) = (load(&self.decays[t]), self.by_scores[t][t]);
            for n in 0..WIDE {
                (x[n], p[n], s[n]) = (x[n] * a[n], p[n] * a[n], s[n] * until_end[n]);
                later[n] += q[n] * x[n] - k[n] * (p[n] + c[n]);
                (terms[t][0][n], terms[t][1][n]) = (later[n], k[n] * s[n]);
                x[n] = k[n].mul_add(own, x[n]);
                p[n] = q[n].mul_add(own, c[n] - p[n] + s[n]);
                until_end[n] *= a[n];
            }
            store_line::<S, _>(x, &mut self.queries[t][first..]);
            store_line::<S, _>(p, &mut self.keys[t][first..]);
        }
        let mut earlier = load(&self.by_chunk_decay);
        let (high, low) = (load(&chunk.chunk_decay[0]), load(&chunk.chunk_decay[1]));
        for n in 0..WIDE {
            earlier[n] *= high[n] + low[n];
        }
        for (t, &[mut sum, written]) in terms[..len].iter().enumerate() {
            let a = load(&decays[t]);
            for n in 0..WIDE {
                // The terms cancel where the decay is 0, and a gate would magnify what rounding leaves.
                sum[n] = a[n].simd_eq(0.0).select(zeros[n], sum[n] + earlier[n]);
                earlier[n] += written[n];
            }
            store_line::<S, _>(sum, &mut self.decays[t][first..]);
        }
    }
}
