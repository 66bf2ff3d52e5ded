//! A long sequence, chunk by chunk. With the names of [`Chunk`], and `S` the state before it:
//!
//! ```text
//! u[i] = beta[i] (v[i] - since_start[i] k[i] S - sum over j < i of overlaps[i, j] u[j])
//! o[i] = scale (since_start[i] q[i] S + sum over j <= i of scores[i, j] u[j])
//! S   <- diag(kept) S + sum over j of until_end[j] k[j] u[j]^T
//! ```
//!
//! Without the delta rule, `u = v`. The sums stop at `i`, so no output's bits see a later token.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use chunkwise_core::attention::AttentionInputs;
use fearless_simd::prelude::*;

use super::chunk::{CHUNK_LEN, Chunk, STRIDE, first_key};
use super::head::Head;
use super::panel::{Panels, Staging};
use super::product::{
    MOST_COLUMNS, SHORT, add_multiple, load_line, multiply, scaled, store_line, width,
};
use super::{carve, floats_of};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Workspace {
    chunk: Chunk,
    /// Each token's value, until its output takes the place.
    values: [[f32; STRIDE]; CHUNK_LEN],
    /// A panel of the chunk's readers times the state.
    recalled: [f32; 2 * CHUNK_LEN * MOST_COLUMNS],
    /// A panel of `u`.
    updates: [f32; CHUNK_LEN * MOST_COLUMNS],
}

/// Whether a store can fall inside a chunk, and so needs a second state.
fn has_checkpoints(inputs: &AttentionInputs) -> bool {
    inputs.states.slots.is_some_and(|slots| slots.after.is_some())
}

pub(super) fn scratch_floats(inputs: &AttentionInputs, columns: usize) -> usize {
    let states = 1 + usize::from(has_checkpoints(inputs));
    floats_of::<Workspace>()
        + floats_of::<Staging>()
        + states * Panels::floats(inputs.key_dim, columns)
}

/// Runs some `columns` of `head`.
pub(super) fn run<S: Simd>(
    simd: S,
    head: &Head<'_>,
    columns: Range<usize>,
    mut scratch: &mut [f32],
) {
    let (work, staging) = (carve::<Workspace>(&mut scratch), carve::<Staging>(&mut scratch));
    let mut state = Panels::new(&mut scratch, head.inputs.key_dim, columns.clone());
    state.load(simd, head.start(), staging);
    for start in (0..head.len()).step_by(CHUNK_LEN) {
        let tokens = start..head.len().min(start + CHUNK_LEN);
        for (target, after) in head.stores().filter(|store| tokens.contains(&store.1)) {
            if after == start {
                state.store(simd, target, staging);
                continue;
            }
            // A shorter chunk on a copy of the state leaves the outputs' bits alone.
            let mut copy = Panels::new(&mut &mut *scratch, head.inputs.key_dim, columns.clone());
            copy.copy_from(&state);
            work.advance(simd, head, start..after, &mut copy);
            copy.store(simd, target, staging);
        }
        work.advance(simd, head, tokens.clone(), &mut state);
        for (token, out) in tokens.zip(&work.values) {
            head.store_output(simd, token, columns.clone(), out);
        }
    }
    for (target, _) in head.stores().filter(|store| store.1 == head.len()) {
        state.store(simd, target, staging);
    }
}

impl Workspace {
    /// Takes `state` through a chunk of `tokens`, and leaves their outputs in `values`.
    #[inline(never)]
    fn advance<S: Simd>(
        &mut self,
        simd: S,
        head: &Head<'_>,
        tokens: Range<usize>,
        state: &mut Panels<'_>,
    ) {
        let (inputs, len, columns) = (head.inputs, tokens.len(), state.columns());
        self.chunk.prepare(simd, head, tokens.clone());
        for (token, v) in tokens.clone().zip(&mut self.values) {
            head.load_value(simd, token, columns.clone(), v);
        }
        // A head's rows lie far apart, where the processor would not foresee them.
        let mut fetched = 0;
        let mut fetch = || {
            if fetched < CHUNK_LEN * Head::PREFETCH_PARTS {
                head.prefetch(tokens.end + fetched % CHUNK_LEN, fetched / CHUNK_LEN, &columns);
                fetched += 1;
            }
        };
        simd.vectorize(
            #[inline(always)]
            || {
                let (width, key_dim, delta) = (width::<S>(), inputs.key_dim, inputs.beta.is_some());
                let readers = first_key(len) * if delta { 2 } else { 1 };
                for (offset, panel) in state.iter_mut::<S>() {
                    let (readers, old) =
                        (&self.chunk.readers[..readers], &panel[..key_dim * width]);
                    multiply(simd, readers, old, None, &mut self.recalled, &mut fetch);
                    if delta {
                        self.solve::<S, true>(simd, len, offset, inputs.scale);
                    } else {
                        self.solve::<S, false>(simd, len, offset, inputs.scale);
                    }
                    let writers = &self.chunk.writers[..key_dim.next_multiple_of(SHORT)];
                    let (updates, kept) = (&self.updates[..len * width], &self.chunk.kept[..]);
                    multiply(simd, writers, updates, Some(kept), panel, &mut fetch);
                }
            },
        )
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
            let mut out = scaled::<S>(load_line(simd, &self.recalled[i * width..]), since_start);
            let mut update = load_line(simd, value);
            let mut known = load_line(simd, &self.recalled[(first_key(len) + i) * width..]);
            known = scaled::<S>(known, since_start);
            for (j, earlier) in (0..i).zip(self.updates.chunks_exact(width)) {
                let earlier = load_line(simd, earlier);
                out = add_multiple::<S>(out, chunk.scores[i][j], earlier);
                known = add_multiple::<S>(known, chunk.overlaps[i][j], earlier);
            }
            if DELTA {
                update = scaled::<S>(add_multiple::<S>(update, -1.0, known), chunk.betas[i]);
            }
            store_line::<S>(update, &mut self.updates[i * width..]);
            out = add_multiple::<S>(out, chunk.scores[i][i], update);
            store_line::<S>(scaled::<S>(out, scale), value);
        }
        for (update, &decay) in self.updates.chunks_exact_mut(width).zip(&chunk.until_end[..len]) {
            store_line::<S>(scaled::<S>(load_line(simd, update), decay), update);
        }
    }
}
