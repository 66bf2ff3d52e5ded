//! One chunk of the backward pass: all that involves a state. With the names of [`Chunk`], `S` the
//! state before the chunk and `D` the gradient of that after it:
//!
//! ```text
//! z[j]  = until_end[j] k[j] D + sum over i >= j of scores[i, j] do[i]
//!                             - sum over i > j of kkt[i, j] dv[i]
//! dv[j] = beta[j] z[j]          dbeta[j] = z[j] . u[j] / beta[j]
//! D    <- diag(chunk_decay) D + sum over i of since_start[i] (q[i] do[i]^T - k[i] dv[i]^T)
//! ```
//!
//! Without the delta rule, `dv = z` and the terms with `dv` on the right are absent.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use chunkwise_core::attention::{MAX_KEY_DIM, MAX_VALUE_DIM};
use fearless_simd::prelude::*;

use super::replay::Record;
use super::tokens::{TokenGradients, WIDE};
use super::wanted::Wanted;
use crate::attention::chunk::{CHUNK_LEN, Chunk, STRIDE, VALUE_STRIDE, first_key};
use crate::attention::fetch::{FetchQueue, FetchRun};
use crate::attention::head::Head;
use crate::attention::panel::Panels;
use crate::attention::product::{
    Line, MAX_COLUMNS, Product, ROW_BLOCK, Term, VECTORS, add_multiple, dot, load_line, multiply,
    scaled, store_line, width,
};
use crate::transpose::{MAX_LANES, transpose};

/// How much of the recorded state is fetched at a time, ahead of its use.
const FETCHED_BYTES: usize = 1024;

/// A matrix with a column for each token.
type Columns<const ROWS: usize> = [[f32; CHUNK_LEN]; ROWS];
/// A matrix with a row along V for each token.
pub(super) type ValueRows = [[f32; VALUE_STRIDE]; CHUNK_LEN];

/// The working memory of a step, and its results.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Reverse {
    pub tokens: TokenGradients,
    pub d_values: ValueRows,
    pub d_betas: [f32; CHUNK_LEN],
    /// The output's gradient, times the scale.
    d_outs: ValueRows,
    /// `z`, and later `u`.
    spare: ValueRows,
    operand: Columns<MAX_VALUE_DIM>,
    product: Columns<MAX_KEY_DIM>,
    /// A panel of `since_start * do`, and one of `-since_start * dv`.
    panels: [[f32; CHUNK_LEN * MAX_COLUMNS]; 2],
}

impl Reverse {
    /// Takes `d_state` back through the prepared `chunk`, which it overwrites.
    #[inline(never)]
    #[expect(clippy::too_many_arguments, reason = "they are borrowed from as many owners")]
    pub fn step<S: Simd>(
        &mut self,
        simd: S,
        head: &Head<'_>,
        tokens: Range<usize>,
        chunk: &mut Chunk,
        record: Option<Record<'_>>,
        wanted: Wanted,
        d_state: &mut Panels<'_>,
        queue: &mut FetchQueue,
    ) {
        let (inputs, len) = (head.inputs, tokens.len());
        let (value_dim, delta) = (inputs.value_dim, inputs.rule.is_delta());
        for (token, d_out) in tokens.clone().zip(&mut self.d_outs) {
            head.load_output(simd, token, d_out);
        }
        let upcoming = record.as_ref().filter(|_| wanted.channels).map(|x| x.state.address());
        self.read_state(simd, chunk, len, d_state, FetchRun(upcoming));
        simd.vectorize(
            #[inline(always)]
            || {
                for column in (0..value_dim).step_by(WIDE * S::f32s::LEN) {
                    self.solve(
                        simd,
                        chunk,
                        len,
                        column,
                        delta.then_some(&chunk.betas),
                        inputs.scale,
                    );
                }
                let Some(record) = &record else { return };
                for (i, row) in self.spare[..len].iter_mut().enumerate() {
                    let (row, beta) =
                        (&mut row[..value_dim], if delta { chunk.betas[i] } else { 1.0 });
                    self.d_betas[i] = dot(simd, row, record.error(i));
                    row.iter_mut().zip(record.error(i)).for_each(|(u, error)| *u = beta * error);
                }
            },
        );
        let record = record.filter(|_| wanted.channels);
        if let Some(record) = &record {
            self.contract_values(simd, len, delta, &record.state, d_state, queue);
            if wanted.decay {
                record.state.dot_rows(simd, d_state, &mut self.tokens.by_chunk_decay);
            }
        }
        self.update(simd, chunk, len, delta, d_state, queue);
        if record.is_some() {
            chunk.separate_decays(simd, head, tokens);
            self.tokens.complete(simd, chunk, len, inputs.key_dim, delta);
        }
    }

    /// Starts `z` with its term `until_end[j] k[j] D`.
    #[inline(never)]
    fn read_state<S: Simd>(
        &mut self,
        simd: S,
        chunk: &Chunk,
        len: usize,
        d_state: &Panels<'_>,
        mut fetcher: FetchRun,
    ) {
        simd.vectorize(
            #[inline(always)]
            || {
                let (rows, width, depth) = (first_key(len), width::<S>(), d_state.key_dim());
                let product =
                    Product { rows, terms: 1, left_strides: [1, CHUNK_LEN], right_stride: width };
                for (offset, panel) in d_state.iter::<S>() {
                    multiply(
                        simd,
                        product,
                        |_| Term { left: chunk.keys_t.as_flattened(), right: panel, depth },
                        #[inline(always)]
                        |j, line: Line<S>| {
                            let line = scaled::<S, _>(line, chunk.until_end[j]);
                            store_line::<S, _>(line, &mut self.spare[j][offset..]);
                        },
                        || fetcher.advance(FETCHED_BYTES),
                    );
                }
            },
        )
    }

    /// Completes `z` and `dv`, and scales the output's gradient, from `column` on.
    #[inline(always)]
    fn solve<S: Simd>(
        &mut self,
        simd: S,
        chunk: &Chunk,
        len: usize,
        column: usize,
        betas: Option<&[f32; CHUNK_LEN]>,
        scale: f32,
    ) {
        for j in (0..len).rev() {
            let d_out = scaled::<S, WIDE>(load_line(simd, &self.d_outs[j][column..]), scale);
            store_line::<S, _>(d_out, &mut self.d_outs[j][column..]);
            let mut z = load_line(simd, &self.spare[j][column..]);
            let mut from_later = [S::f32s::splat(simd, 0.0); WIDE];
            for i in (j + 1..len).rev() {
                let d_out = load_line(simd, &self.d_outs[i][column..]);
                z = add_multiple::<S, _>(z, chunk.scores[i][j], d_out);
                if betas.is_some() {
                    let d_value = load_line(simd, &self.d_values[i][column..]);
                    from_later = add_multiple::<S, _>(from_later, chunk.kkt[i][j], d_value);
                }
            }
            z = add_multiple::<S, _>(
                add_multiple::<S, _>(z, chunk.scores[j][j], d_out),
                -1.0,
                from_later,
            );
            store_line::<S, _>(z, &mut self.spare[j][column..]);
            let d_value = scaled::<S, _>(z, betas.map_or(1.0, |betas| betas[j]));
            store_line::<S, _>(d_value, &mut self.d_values[j][column..]);
        }
    }

    /// Makes the products over V that [`TokenGradients`] starts from.
    fn contract_values<S: Simd>(
        &mut self,
        simd: S,
        len: usize,
        delta: bool,
        state: &Panels<'_>,
        d_state: &Panels<'_>,
        queue: &mut FetchQueue,
    ) {
        let (key_dim, value_dim, tokens) =
            (state.key_dim(), state.columns().len(), &mut self.tokens);
        for (rows, state, result) in [
            (&self.d_outs, Some(state), &mut tokens.queries),
            (&self.d_values, delta.then_some(state), &mut tokens.keys),
            (&self.spare, Some(d_state), &mut tokens.decays),
        ] {
            let Some(state) = state else { continue };
            let operand = (self.operand.as_flattened_mut(), CHUNK_LEN);
            transpose(simd, [len, value_dim], (rows.as_flattened(), VALUE_STRIDE), operand);
            times_tokens(simd, state, &self.operand, &mut self.product, queue);
            let (product, result) = (self.product.as_flattened(), result.as_flattened_mut());
            transpose(simd, [key_dim, len], (product, CHUNK_LEN), (result, STRIDE));
        }
        let pairs = [(&self.d_outs, &mut tokens.by_scores), (&self.d_values, &mut tokens.by_kkt)];
        for (rows, result) in pairs.into_iter().take(1 + usize::from(delta)) {
            let (left, right) = (rows.as_flattened(), self.operand.as_flattened());
            simd.vectorize(
                #[inline(always)]
                || {
                    let (left_strides, right_stride) = ([VALUE_STRIDE, 1], CHUNK_LEN);
                    let product =
                        Product { rows: first_key(len), terms: 1, left_strides, right_stride };
                    across_tokens(
                        simd,
                        product,
                        |_, column| Term { left, right: &right[column..], depth: value_dim },
                        result,
                        queue,
                    )
                },
            );
        }
    }

    #[inline(never)]
    fn update<S: Simd>(
        &mut self,
        simd: S,
        chunk: &Chunk,
        len: usize,
        delta: bool,
        d_state: &mut Panels<'_>,
        queue: &mut FetchQueue,
    ) {
        simd.vectorize(
            #[inline(always)]
            || {
                let (rows, width) = (d_state.key_dim().next_multiple_of(ROW_BLOCK), width::<S>());
                let terms = 1 + usize::from(delta);
                let right = &mut self.panels;
                for (offset, panel) in d_state.iter_mut::<S>() {
                    let sources = [(&self.d_outs, 1.0), (&self.d_values, -1.0)];
                    for ((rows, sign), right) in sources.into_iter().zip(&mut right[..terms]) {
                        for (i, row) in rows[..len].iter().enumerate() {
                            let line: Line<S> = load_line(simd, &row[offset..]);
                            let line = scaled::<S, _>(line, sign * chunk.since_start[i]);
                            store_line::<S, _>(line, &mut right[i * width..]);
                        }
                    }
                    multiply(
                        simd,
                        Product { rows, terms, left_strides: [1, STRIDE], right_stride: width },
                        |term| {
                            let left = chunk.qk_rows[term * first_key(len)..].as_flattened();
                            Term { left, right: &right[term], depth: len }
                        },
                        #[inline(always)]
                        |key, added| chunk.add_to_state(simd, panel, key, added),
                        || queue.advance(),
                    );
                }
            },
        )
    }
}

/// `result <- state operand`.
#[inline(never)]
fn times_tokens<S: Simd>(
    simd: S,
    state: &Panels<'_>,
    operand: &Columns<MAX_VALUE_DIM>,
    result: &mut Columns<MAX_KEY_DIM>,
    queue: &mut FetchQueue,
) {
    let (rows, value_dim) = (state.key_dim().next_multiple_of(ROW_BLOCK), state.columns().len());
    simd.vectorize(
        #[inline(always)]
        || {
            let (width, terms) = (width::<S>(), value_dim.div_ceil(width::<S>()));
            let product =
                Product { rows, terms, left_strides: [width, 1], right_stride: CHUNK_LEN };
            let term = |panel: usize, column: usize| Term {
                left: state.panel::<S>(panel),
                right: &operand[panel * width..].as_flattened()[column..],
                depth: width.min(value_dim - panel * width),
            };
            across_tokens(simd, product, term, result, queue);
        },
    )
}

/// A product with a column for each token. `term` is also given the first column to be made.
#[inline(always)]
fn across_tokens<'a, S: Simd>(
    simd: S,
    product: Product,
    term: impl Fn(usize, usize) -> Term<'a>,
    result: &mut [[f32; CHUNK_LEN]],
    queue: &mut FetchQueue,
) {
    if S::f32s::LEN == MAX_LANES {
        return multiply(
            simd,
            product,
            |index| term(index, 0),
            #[inline(always)]
            |row, line| store_line::<S, 1>(line, &mut result[row]),
            || queue.advance(),
        );
    }
    for column in (0..CHUNK_LEN).step_by(width::<S>()) {
        multiply(
            simd,
            product,
            |index| term(index, column),
            #[inline(always)]
            |row, line| store_line::<S, VECTORS>(line, &mut result[row][column..]),
            || queue.advance(),
        );
    }
}
