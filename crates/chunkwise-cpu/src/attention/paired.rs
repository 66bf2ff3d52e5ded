//! A chunk's two products with the state, as bf16 dot products.
//!
//! Their operands are rounded, as a tensor core's are; the state itself and the work within the
//! chunk stay f32. Queries and keys go in without their norm, so that rounding leaves them as they
//! came unless a per-channel decay has changed them.

use bytemuck::{Pod, Zeroable};
use chunkwise_core::DType;
use chunkwise_core::attention::{AttentionProblem, MAX_KEY_DIM};
use fearless_simd::Level;
use fearless_simd::prelude::*;

use super::chunk::{CHUNK_LEN, Chunk, first_key, positions};
use super::fetch::{FetchQueue, prefetch_between_tiles};
use super::product::{
    Line, MAX_COLUMNS, Product, ROW_BLOCK, Term, load_line, multiply_words, scaled, store_line,
    width,
};
use crate::arithmetic::Pairs;
use crate::transpose::MAX_LANES;

/// As [`super::chunk::STRIDE`], in words.
const STRIDE: usize = MAX_KEY_DIM / 2 + MAX_LANES;

/// The instructions, if the processor has them and q, k, v and the output are all bf16.
pub(super) fn choose(problem: &AttentionProblem, level: Level) -> Option<Pairs> {
    let AttentionProblem { inputs, out, .. } = problem;
    let all_bf16 = [&inputs.q, &inputs.k, &inputs.v, out].iter().all(|x| x.dtype() == DType::BF16);
    Pairs::detect(level).filter(|_| all_bf16)
}

/// The operands, with the axis that is summed over in pairs.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Paired {
    qk_rows: [[f32; STRIDE]; 2 * CHUNK_LEN],
    keys_t: [[f32; CHUNK_LEN / 2]; MAX_KEY_DIM],
    /// A panel of the state, or of `u`.
    panel: [f32; MAX_KEY_DIM / 2 * MAX_COLUMNS],
}

impl Paired {
    /// Packs the first `rows` of `qk_rows`, and `keys_t`, of a prepared chunk of `len` tokens.
    #[inline(never)]
    pub fn prepare<S: Simd>(
        &mut self,
        (simd, pairs): (S, Pairs),
        chunk: &Chunk,
        [rows, len, key_dim]: [usize; 3],
    ) {
        pairs.vectorize(
            #[inline(always)]
            || {
                let (lanes, zero) = (S::f32s::LEN, S::f32s::splat(simd, 0.0));
                let qk_rows = chunk.qk_rows[..rows].iter().zip(&chunk.norms);
                for ((values, norm), words) in qk_rows.zip(&mut self.qk_rows) {
                    let (values, undo) =
                        (&values[..key_dim.next_multiple_of(2 * lanes)], norm.recip());
                    for (values, words) in
                        values.chunks_exact(2 * lanes).zip(words.chunks_exact_mut(lanes))
                    {
                        let [first, second] = scaled::<S, 2>(load_line(simd, values), undo);
                        pairs.along::<S>(first, second).store_slice(words);
                    }
                }
                let [norms] = load_line(simd, &chunk.norms[first_key(len)..]);
                let undo = S::f32s::splat(simd, 1.0) / norms;
                let inside = positions(simd, 0).simd_lt(len as f32);
                let keys_t = chunk.keys_t[..key_dim.next_multiple_of(2)].chunks_exact(2);
                for (values, words) in keys_t.zip(self.keys_t.chunks_exact_mut(2)) {
                    let [first, second] = load_line(simd, values.as_flattened());
                    let (first, second) =
                        (inside.select(first * undo, zero), inside.select(second * undo, zero));
                    pairs.along::<S>(first, second).store_slice(words.as_flattened_mut());
                }
            },
        )
    }

    /// Fills `from_state` with the first `rows` of `qk_rows` times a panel of the state.
    #[inline(never)]
    pub fn read_state<S: Simd>(
        &mut self,
        (simd, pairs): (S, Pairs),
        chunk: &Chunk,
        [rows, key_dim]: [usize; 2],
        state: &[f32],
        from_state: &mut [f32],
        queue: &mut FetchQueue,
    ) {
        pairs.vectorize(
            #[inline(always)]
            || {
                let width = width::<S>();
                let depth = self.pair_rows(simd, pairs, &state[..key_dim * width], |_| 1.0);
                multiply_words(
                    (simd, pairs),
                    Product { rows, terms: 1, left_strides: [STRIDE, 1], right_stride: width },
                    |_| Term { left: self.qk_rows.as_flattened(), right: &self.panel, depth },
                    #[inline(always)]
                    |row, line: Line<S>| {
                        let line = scaled::<S, _>(line, chunk.norms[row]);
                        store_line::<S, _>(line, &mut from_state[row * width..]);
                    },
                    || prefetch_between_tiles::<S>(queue),
                );
            },
        )
    }

    /// Decays a panel of the `state`, and adds `keys_t` times the `len` rows of `updates`.
    #[inline(never)]
    pub fn write<S: Simd>(
        &mut self,
        (simd, pairs): (S, Pairs),
        chunk: &Chunk,
        [len, key_dim]: [usize; 2],
        updates: &[f32],
        state: &mut [f32],
        queue: &mut FetchQueue,
    ) {
        pairs.vectorize(
            #[inline(always)]
            || {
                let (width, norms) = (width::<S>(), &chunk.norms[first_key(len)..]);
                let depth = self.pair_rows(simd, pairs, &updates[..len * width], |j| norms[j]);
                let (rows, left_strides) =
                    (key_dim.next_multiple_of(ROW_BLOCK), [CHUNK_LEN / 2, 1]);
                multiply_words(
                    (simd, pairs),
                    Product { rows, terms: 1, left_strides, right_stride: width },
                    |_| Term { left: self.keys_t.as_flattened(), right: &self.panel, depth },
                    #[inline(always)]
                    |key, added| chunk.add_to_state(simd, state, key, added),
                    || queue.advance(),
                );
            },
        )
    }

    /// Fills the panel from `rows` times their `factor`s, and returns its height. An odd row pairs with 0.
    #[inline(always)]
    fn pair_rows<S: Simd>(
        &mut self,
        simd: S,
        pairs: Pairs,
        rows: &[f32],
        factor: impl Fn(usize) -> f32,
    ) -> usize {
        let (width, count) = (width::<S>(), rows.len() / width::<S>());
        let words = self.panel.chunks_exact_mut(width);
        for (index, (rows, words)) in rows.chunks(2 * width).zip(words).enumerate() {
            let mut line: Line<S> = scaled::<S, _>(load_line(simd, rows), factor(2 * index));
            let second: Line<S> = match rows.len() > width {
                true => scaled::<S, _>(load_line(simd, &rows[width..]), factor(2 * index + 1)),
                false => [S::f32s::splat(simd, 0.0); _],
            };
            for (n, vector) in line.iter_mut().enumerate() {
                *vector = pairs.across::<S>(*vector, second[n]);
            }
            store_line::<S, _>(line, words);
        }
        count.div_ceil(2)
    }
}
