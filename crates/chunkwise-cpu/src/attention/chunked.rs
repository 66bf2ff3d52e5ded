//! A long sequence, chunk by chunk. With the names of [`Chunk`], and `S` the state before it:
//!
//! ```text
//! u[i] = beta[i] (v[i] - since_start[i] k[i] S - sum over j < i of kkt[i, j] u[j])
//! o[i] = scale (since_start[i] q[i] S + sum over j <= i of scores[i, j] u[j])
//! S   <- diag(chunk_decay) S + sum over j of until_end[j] k[j] u[j]^T
//! ```
//!
//! Without the delta rule, `u = v`. The sums stop at `i`, so no output's bits depend on a later token.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use chunkwise_core::attention::AttentionInputs;
use fearless_simd::prelude::*;

use super::chunk::{CHUNK_LEN, Chunk, STRIDE, VALUE_STRIDE, first_key};
use super::fetch::{FetchQueue, prefetch_between_tiles};
use super::head::Head;
use super::paired::Paired;
use super::panel::{Panels, Staging};
use super::product::{
    MAX_COLUMNS, Product, ROW_BLOCK, Term, VECTORS, add_multiple, load_line, multiply, scaled,
    store_line, width,
};
use super::scratch::{carve, floats_of};
use crate::arithmetic::Pairs;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Workspace {
    chunk: Chunk,
    paired: Paired,
    /// Each token's value, until its output replaces it.
    values: [[f32; VALUE_STRIDE]; CHUNK_LEN],
    /// The chunk's queries and keys times one panel of the state.
    from_state: [f32; 2 * CHUNK_LEN * MAX_COLUMNS],
    /// A panel of `u`.
    updates: [f32; CHUNK_LEN * MAX_COLUMNS],
}

/// Whether a store can fall inside a chunk, and so needs a second state.
fn has_checkpoints(inputs: &AttentionInputs) -> bool {
    inputs.states.slots.is_some_and(|slots| slots.after.is_some())
}

/// How many heads run interleaved, chunk by chunk. Neighbouring heads share pages, which saves TLB
/// misses, and grouped heads share keys. But their states should fit the L2 cache.
pub(super) fn max_heads(inputs: &AttentionInputs) -> usize {
    (CACHED_FLOATS / Panels::floats(inputs.key_dim, inputs.value_dim)).clamp(1, MAX_HEADS)
}

const MAX_HEADS: usize = 4;
const CACHED_FLOATS: usize = (256 << 10) / size_of::<f32>();

pub(super) fn scratch_floats(inputs: &AttentionInputs, heads: usize, columns: usize) -> usize {
    let states = heads.min(max_heads(inputs)) + usize::from(has_checkpoints(inputs));
    floats_of::<Workspace>()
        + floats_of::<Staging>()
        + states * Panels::floats(inputs.key_dim, columns)
}

/// Runs some `columns` of up to [`max_heads`] `heads` of one sequence.
pub(super) fn run<'p, S: Simd>(
    (simd, pairs): (S, Option<Pairs>),
    mut heads: impl Iterator<Item = Head<'p>>,
    columns: Range<usize>,
    mut scratch: &mut [f32],
) {
    let (work, staging) = (carve::<Workspace>(&mut scratch), carve::<Staging>(&mut scratch));
    let heads: [_; MAX_HEADS] = std::array::from_fn(|_| heads.next());
    let Some(first) = &heads[0] else { return };
    let (len, key_dim) = (first.len(), first.inputs.key_dim);
    let mut states = heads.each_ref().map(|head| {
        let head = head.as_ref()?;
        let mut state = Panels::new(&mut scratch, key_dim, columns.clone());
        state.load(simd, head.start(), staging);
        Some((head, state))
    });
    for start in (0..len).step_by(CHUNK_LEN) {
        let (tokens, mut prepared) = (start..len.min(start + CHUNK_LEN), None);
        for (turn, (head, state)) in states.iter_mut().flatten().enumerate() {
            let mut queue = FetchQueue::default();
            for (target, after) in head.stores().filter(|store| tokens.contains(&store.1)) {
                if after == start {
                    state.store(simd, target, staging);
                    continue;
                }
                // The checkpoint comes from a shorter chunk on a copy of the state, so that the outputs'
                // bits do not depend on it.
                let mut copy = Panels::new(&mut &mut *scratch, key_dim, columns.clone());
                copy.copy_from(state);
                work.chunk.prepare(simd, head, start..after, false);
                work.advance((simd, pairs), head, start..after, &mut copy, &mut queue);
                copy.store(simd, target, staging);
                prepared = None;
            }
            let key_head = Some(head.key_head());
            work.chunk.prepare(simd, head, tokens.clone(), prepared == key_head);
            prepared = key_head;
            match heads.get(turn + 1) {
                Some(Some(next)) => {
                    let same_keys = next.key_head() == head.key_head();
                    next.prefetch(tokens.clone(), columns.clone(), same_keys, &mut queue);
                }
                _ => first.prefetch(
                    tokens.end..tokens.end + CHUNK_LEN,
                    columns.clone(),
                    false,
                    &mut queue,
                ),
            }
            work.advance((simd, pairs), head, tokens.clone(), state, &mut queue);
            for (token, out) in tokens.clone().zip(&work.values) {
                head.store_output(simd, token, columns.clone(), out);
            }
        }
    }
    for (head, state) in states.iter_mut().flatten() {
        for (target, _) in head.stores().filter(|store| store.1 == len) {
            state.store(simd, target, staging);
        }
    }
}

impl Workspace {
    /// Takes `state` through the prepared chunk of `tokens`, and leaves their outputs in `values`.
    #[inline(never)]
    fn advance<S: Simd>(
        &mut self,
        (simd, pairs): (S, Option<Pairs>),
        head: &Head<'_>,
        tokens: Range<usize>,
        state: &mut Panels<'_>,
        queue: &mut FetchQueue,
    ) {
        let (inputs, len) = (head.inputs, tokens.len());
        for (token, v) in tokens.zip(&mut self.values) {
            head.load_value(simd, token, state.columns(), v);
        }
        let (key_dim, delta) = (inputs.key_dim, inputs.rule.is_delta());
        let qk_rows = first_key(len) * if delta { 2 } else { 1 };
        let unit = pairs.map(|pairs| (simd, pairs));
        if const { Pairs::fits::<S>() }
            && let Some(unit) = unit
        {
            self.paired.prepare(unit, &self.chunk, [qk_rows, len, key_dim]);
        }
        // With beta above 1, the updates of a repeated key nearly cancel. Their bf16 rounding errors
        // would not, so such a chunk updates the state in f32.
        let beta_at_most_one = !delta || self.chunk.betas[..len].iter().all(|&beta| beta <= 1.0);
        simd.vectorize(
            #[inline(always)]
            || {
                for (offset, panel) in state.iter_mut::<S>() {
                    if const { Pairs::fits::<S>() }
                        && let Some(unit) = unit
                    {
                        let (chunk, from_state) = (&self.chunk, &mut self.from_state);
                        self.paired.read_state(
                            unit,
                            chunk,
                            [qk_rows, key_dim],
                            panel,
                            from_state,
                            queue,
                        );
                    } else {
                        self.read_state(simd, [qk_rows, key_dim], panel, queue);
                    }
                    if delta {
                        self.solve::<S, true>(simd, len, offset, inputs.scale);
                    } else {
                        self.solve::<S, false>(simd, len, offset, inputs.scale);
                    }
                    if const { Pairs::fits::<S>() }
                        && let Some(unit) = unit
                        && beta_at_most_one
                    {
                        let (chunk, updates) = (&self.chunk, &self.updates);
                        self.paired.write(unit, chunk, [len, key_dim], updates, panel, queue);
                    } else {
                        self.write(simd, [len, key_dim], panel, queue);
                    }
                }
            },
        )
    }

    /// Fills `from_state` with the first `rows` of `qk_rows` times a panel of the state.
    #[inline(always)]
    fn read_state<S: Simd>(
        &mut self,
        simd: S,
        [rows, key_dim]: [usize; 2],
        panel: &[f32],
        queue: &mut FetchQueue,
    ) {
        let width = width::<S>();
        multiply(
            simd,
            Product { rows, terms: 1, left_strides: [STRIDE, 1], right_stride: width },
            |_| Term { left: self.chunk.qk_rows.as_flattened(), right: panel, depth: key_dim },
            #[inline(always)]
            |row, line| store_line::<S, VECTORS>(line, &mut self.from_state[row * width..]),
            || prefetch_between_tiles::<S>(queue),
        );
    }

    /// Takes a panel of the state to the chunk's end.
    #[inline(always)]
    fn write<S: Simd>(
        &self,
        simd: S,
        [len, key_dim]: [usize; 2],
        panel: &mut [f32],
        queue: &mut FetchQueue,
    ) {
        let (rows, left) = (key_dim.next_multiple_of(ROW_BLOCK), self.chunk.keys_t.as_flattened());
        multiply(
            simd,
            Product { rows, terms: 1, left_strides: [CHUNK_LEN, 1], right_stride: width::<S>() },
            |_| Term { left, right: &self.updates, depth: len },
            #[inline(always)]
            |key, added| self.chunk.add_to_state(simd, panel, key, added),
            || queue.advance(),
        );
    }

    /// Makes the outputs of the panel that starts at column `offset`, and its `until_end * u`.
    #[inline(always)]
    fn solve<S: Simd, const DELTA: bool>(
        &mut self,
        simd: S,
        len: usize,
        offset: usize,
        scale: f32,
    ) {
        let (chunk, width) = (&self.chunk, width::<S>());
        for (i, value) in self.values[..len].iter_mut().enumerate() {
            let (value, since_start) = (&mut value[offset..], chunk.since_start[i]);
            let mut out =
                scaled::<S, VECTORS>(load_line(simd, &self.from_state[i * width..]), since_start);
            let mut update = load_line(simd, value);
            let mut predicted = load_line(simd, &self.from_state[(first_key(len) + i) * width..]);
            predicted = scaled::<S, VECTORS>(predicted, since_start);
            for (j, earlier) in (0..i).zip(self.updates.chunks_exact(width)) {
                let earlier = load_line(simd, earlier);
                out = add_multiple::<S, VECTORS>(out, chunk.scores[i][j], earlier);
                predicted = add_multiple::<S, VECTORS>(predicted, chunk.kkt[i][j], earlier);
            }
            if DELTA {
                update = scaled::<S, VECTORS>(
                    add_multiple::<S, VECTORS>(update, -1.0, predicted),
                    chunk.betas[i],
                );
            }
            store_line::<S, VECTORS>(update, &mut self.updates[i * width..]);
            out = add_multiple::<S, VECTORS>(out, chunk.scores[i][i], update);
            store_line::<S, VECTORS>(scaled::<S, VECTORS>(out, scale), value);
        }
        for (update, &decay) in self.updates.chunks_exact_mut(width).zip(&chunk.until_end[..len]) {
            store_line::<S, VECTORS>(scaled::<S, VECTORS>(load_line(simd, update), decay), update);
        }
    }
}
