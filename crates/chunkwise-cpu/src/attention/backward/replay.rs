//! The states that the forward pass went through, computed again.
//!
//! A long sequence is cut into segments. A first pass saves a checkpoint of the state at the start of
//! each, and each is replayed once more when the gradient reaches it. Both passes give the same bits.

use std::ops::Range;

use chunkwise_core::attention::AttentionInputs;
use fearless_simd::prelude::*;

use crate::attention::chunk::{CHUNK_LEN, Chunk, STRIDE, first_key};
use crate::attention::fetch::FetchQueue;
use crate::attention::head::Head;
use crate::attention::panel::{Panels, Staging};
use crate::attention::product::{
    Line, MAX_COLUMNS, Product, ROW_BLOCK, Term, VECTORS, add_multiple, load_line, multiply,
    scaled, store_line, width,
};

/// What a thread's records may take, unless a sequence is so long that its checkpoints would take more.
const RECORDS_FLOATS: usize = (10 << 20) / size_of::<f32>();
const USUAL_CHUNKS: usize = 128;

/// The sizes of a [`History`].
#[derive(Clone, Copy)]
pub(super) struct Segments {
    key_dim: usize,
    value_dim: usize,
    /// The most segments of a sequence.
    count: usize,
    chunks_each: usize,
}

impl Segments {
    pub fn new(inputs: &AttentionInputs) -> Self {
        let AttentionInputs { key_dim, value_dim, .. } = *inputs;
        let sizes = Self { key_dim, value_dim, count: 0, chunks_each: 0 };
        let chunks =
            (inputs.sequences.tokens.saturating_mul(inputs.updates)).div_ceil(CHUNK_LEN).max(1);
        let usual = (RECORDS_FLOATS / sizes.record_floats()).min(USUAL_CHUNKS);
        let chunks_each = usual.max(chunks.isqrt()).min(chunks);
        Self { count: chunks.div_ceil(chunks_each), chunks_each, ..sizes }
    }

    pub fn floats(self) -> usize {
        self.count * self.state_floats() + self.chunks_each * self.record_floats()
    }

    fn state_floats(self) -> usize {
        Panels::floats(self.key_dim, self.value_dim)
    }

    fn error_stride(self) -> usize {
        self.value_dim.next_multiple_of(MAX_COLUMNS)
    }

    fn record_floats(self) -> usize {
        self.state_floats() + CHUNK_LEN * self.error_stride()
    }

    fn tokens_each(self) -> usize {
        self.chunks_each * CHUNK_LEN
    }

    fn state(self, mut memory: &mut [f32]) -> Panels<'_> {
        Panels::new(&mut memory, self.key_dim, 0..self.value_dim)
    }

    fn record(self, memory: &mut [f32]) -> Record<'_> {
        let (state, errors) = memory.split_at_mut(self.state_floats());
        Record { state: self.state(state), errors, error_stride: self.error_stride() }
    }
}

/// What the backward pass needs of one chunk's forward pass.
pub(super) struct Record<'s> {
    /// The state before the chunk.
    pub state: Panels<'s>,
    /// For each token, `u` before its multiplication by beta.
    errors: &'s mut [f32],
    error_stride: usize,
}

/// The records of one segment, and the state at the start of each.
pub(super) struct History<'s> {
    segments: Segments,
    checkpoints: &'s mut [f32],
    records: &'s mut [f32],
    recorded: Option<usize>,
}

impl<'s> History<'s> {
    pub fn new(segments: Segments, scratch: &'s mut [f32]) -> Self {
        let (checkpoints, records) = scratch.split_at_mut(segments.count * segments.state_floats());
        Self { segments, checkpoints, records, recorded: None }
    }

    pub fn save_checkpoints<S: Simd>(
        &mut self,
        simd: S,
        head: &Head<'_>,
        chunk: &mut Chunk,
        staging: &mut Staging,
    ) {
        self.segments.state(self.checkpoints).load(simd, head.start(), staging);
        for next in 1..head.len().div_ceil(self.segments.tokens_each()) {
            self.replay(simd, head, next - 1, chunk, true);
        }
    }

    /// The record of the chunk that begins with token `start`. It may overwrite `chunk`.
    pub fn at<S: Simd>(
        &mut self,
        simd: S,
        head: &Head<'_>,
        start: usize,
        chunk: &mut Chunk,
    ) -> Record<'_> {
        let sizes = self.segments;
        let segment = start / sizes.tokens_each();
        if self.recorded != Some(segment) {
            self.replay(simd, head, segment, chunk, false);
        }
        let index = start % sizes.tokens_each() / CHUNK_LEN;
        sizes.record(&mut self.records[index * sizes.record_floats()..])
    }

    /// Fills the records from a segment's checkpoint, and with `save_next` sets the following checkpoint.
    #[inline(never)]
    fn replay<S: Simd>(
        &mut self,
        simd: S,
        head: &Head<'_>,
        segment: usize,
        chunk: &mut Chunk,
        save_next: bool,
    ) {
        let sizes = self.segments;
        let (checkpoint, next_checkpoint) =
            self.checkpoints[segment * sizes.state_floats()..].split_at_mut(sizes.state_floats());
        sizes.state(self.records).copy_from(&sizes.state(checkpoint));
        let first = segment * sizes.tokens_each();
        let end = head.len().min(first + sizes.tokens_each());
        for (index, start) in (first..end).step_by(CHUNK_LEN).enumerate() {
            let tokens = start..end.min(start + CHUNK_LEN);
            let (record, later) =
                self.records[index * sizes.record_floats()..].split_at_mut(sizes.record_floats());
            let after = if tokens.end < end {
                Some(later)
            } else {
                save_next.then_some(&mut *next_checkpoint)
            };
            let mut queue = FetchQueue::default();
            head.prefetch_inputs(
                tokens.end..tokens.end + CHUNK_LEN,
                0..sizes.value_dim,
                false,
                &mut queue,
            );
            chunk.prepare(simd, head, tokens.clone(), false);
            let after = after.map(|after| sizes.state(after));
            sizes.record(record).advance(simd, head, tokens, chunk, after, &mut queue);
        }
        self.recorded = Some(segment);
    }
}

impl Record<'_> {
    pub fn error(&self, token: usize) -> &[f32] {
        &self.errors[token * self.error_stride..][..self.error_stride]
    }

    /// Finds the errors of the prepared `chunk`, and the state `after` it.
    #[inline(never)]
    fn advance<S: Simd>(
        &mut self,
        simd: S,
        head: &Head<'_>,
        tokens: Range<usize>,
        chunk: &Chunk,
        mut after: Option<Panels<'_>>,
        queue: &mut FetchQueue,
    ) {
        let (len, stride, key_dim) = (tokens.len(), self.error_stride, head.inputs.key_dim);
        for (token, v) in tokens.zip(self.errors.chunks_exact_mut(stride)) {
            head.load_value(simd, token, self.state.columns(), v);
        }
        simd.vectorize(
            #[inline(always)]
            || {
                let (width, delta) = (width::<S>(), head.inputs.rule.is_delta());
                let mut lines = [[S::f32s::splat(simd, 0.0); VECTORS]; CHUNK_LEN];
                let mut updates = [0.0; CHUNK_LEN * MAX_COLUMNS];
                let mut targets = after.as_mut().map(Panels::iter_mut::<S>);
                for (offset, panel) in self.state.iter::<S>() {
                    if delta {
                        let keys = chunk.qk_rows[first_key(len)..].as_flattened();
                        let left_strides = [STRIDE, 1];
                        multiply(
                            simd,
                            Product {
                                rows: first_key(len),
                                terms: 1,
                                left_strides,
                                right_stride: width,
                            },
                            |_| Term { left: keys, right: panel, depth: key_dim },
                            #[inline(always)]
                            |i, from_state: Line<S>| lines[i] = from_state,
                            || queue.advance(),
                        );
                    }
                    for i in 0..len {
                        let error = &mut self.errors[i * stride + offset..];
                        let mut update: Line<S> = load_line(simd, error);
                        if delta {
                            let mut predicted = scaled::<S, _>(lines[i], chunk.since_start[i]);
                            for (j, &earlier) in lines[..i].iter().enumerate() {
                                predicted =
                                    add_multiple::<S, _>(predicted, chunk.kkt[i][j], earlier);
                            }
                            update = add_multiple::<S, _>(update, -1.0, predicted);
                            store_line::<S, _>(update, error);
                            update = scaled::<S, _>(update, chunk.betas[i]);
                        }
                        lines[i] = update;
                        let written = scaled::<S, _>(update, chunk.until_end[i]);
                        store_line::<S, _>(written, &mut updates[i * width..]);
                    }
                    let Some((_, target)) = targets.as_mut().and_then(Iterator::next) else {
                        continue;
                    };
                    let (rows, left_strides) =
                        (key_dim.next_multiple_of(ROW_BLOCK), [CHUNK_LEN, 1]);
                    multiply(
                        simd,
                        Product { rows, terms: 1, left_strides, right_stride: width },
                        |_| Term { left: chunk.keys_t.as_flattened(), right: &updates, depth: len },
                        #[inline(always)]
                        |key, added: Line<S>| {
                            let old = load_line(simd, &panel[key * width..]);
                            let new = chunk.decayed::<S>(key, old, added);
                            store_line::<S, _>(new, &mut target[key * width..]);
                        },
                        || queue.advance(),
                    );
                }
            },
        )
    }
}
