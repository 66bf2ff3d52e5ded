//! One value head of one sequence: its inputs as the recurrence uses them, and where its results go.

use std::ops::Range;

use chunkwise_core::attention::{AttentionInputs, AttentionProblem, MAX_HEAD_DIM};
use chunkwise_core::{Span, Strided};
use fearless_simd::prelude::*;

use super::MOST_LANES;
use super::fetch::FetchQueue;
use crate::math::{exp, sigmoid, softplus};
use crate::rows::Row;

/// The axes of a state tensor that K and V run along.
pub(super) const KEY_AXIS: usize = 2;
pub(super) const VALUE_AXIS: usize = 3;

/// Tokens are counted from the sequence's start, and every method checks that they lie inside it.
/// Buffers have room for their values rounded up to a whole vector.
pub(super) struct Head<'p> {
    pub inputs: &'p AttentionInputs,
    out: &'p Strided,
    sequence: usize,
    span: Span,
    index: usize,
    key_head: usize,
    /// The gate's `exp(a_log)`.
    rate: f32,
}

/// The log-decay's shape, as far as kernels care.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum DecayKind {
    /// No decay counts as a log-decay of 0.
    PerHead,
    PerChannel,
}

impl<'p> Head<'p> {
    /// # Safety
    /// The problem's tensors are alive for `'p`, `span` is that of `sequence`, and `index` is below
    /// HV. No other thread touches the columns of the output and state that this one is asked to write.
    pub unsafe fn new(
        problem: &'p AttentionProblem,
        sequence: usize,
        span: Span,
        index: usize,
    ) -> Self {
        let AttentionProblem { inputs, out, .. } = problem;
        let gate = inputs.decay.as_ref().and_then(|decay| decay.gate.as_ref());
        // SAFETY: the caller's contract; `a_log` is `[HV]`.
        let rate = gate.map_or(0.0, |gate| unsafe { gate.a_log.read_float(&[index]) }.exp());
        let key_head = index / (inputs.value_heads / inputs.key_heads);
        Self { inputs, out, sequence, span, index, key_head, rate }
    }

    /// The sequence's tokens.
    pub fn len(&self) -> usize {
        self.span.tokens.len()
    }

    /// Heads that give the same number have the same queries and keys.
    pub fn key_head(&self) -> usize {
        self.key_head
    }

    pub fn decay_kind(&self) -> DecayKind {
        match &self.inputs.decay {
            Some(decay) if decay.per_channel => DecayKind::PerChannel,
            _ => DecayKind::PerHead,
        }
    }

    #[inline(always)]
    fn at(&self, token: usize, head: usize, column: usize) -> [usize; 4] {
        assert!(token < self.len());
        [self.span.row, self.span.tokens.start + token, head, column]
    }

    /// A token's query and key, normalised if the call asks for that, with zeros to a whole vector.
    #[inline(always)]
    pub fn load_query_and_key<S: Simd>(&self, simd: S, token: usize, q: &mut [f32], k: &mut [f32]) {
        let (lanes, len) = (S::f32s::LEN, self.inputs.key_dim);
        for (tensor, buffer) in [(&self.inputs.q, q), (&self.inputs.k, k)] {
            let buffer = &mut buffer[..len.next_multiple_of(lanes)];
            let row = Row::new(tensor, &self.at(token, self.key_head, 0), 3);
            // SAFETY: `new`'s contract, and the row is K long.
            unsafe { row.load(simd, &mut buffer[..len]) };
            if len < buffer.len() {
                buffer[len..].fill(0.0);
            }
            let Some(eps) = self.inputs.norm_eps else { continue };
            let mut squares = S::f32s::splat(simd, 0.0);
            for x in buffer.chunks_exact(lanes) {
                let x = S::f32s::from_slice(simd, x);
                squares = x.mul_add(x, squares);
            }
            let factor = (squares.reduce_sum() + eps).sqrt().recip();
            for x in buffer.chunks_exact_mut(lanes) {
                (S::f32s::from_slice(simd, x) * factor).store_slice(x);
            }
        }
    }

    /// Some `columns` of a token's value.
    #[inline(always)]
    pub fn load_value<S: Simd>(&self, simd: S, token: usize, columns: Range<usize>, v: &mut [f32]) {
        assert!(columns.end <= self.inputs.value_dim);
        let row = Row::new(&self.inputs.v, &self.at(token, self.index, columns.start), 3);
        // SAFETY: `new`'s contract, and the columns were just checked.
        unsafe { row.load(simd, &mut v[..columns.len()]) };
    }

    /// Writes some `columns` of a token's output.
    #[inline(always)]
    pub fn store_output<S: Simd>(&self, simd: S, token: usize, columns: Range<usize>, o: &[f32]) {
        assert!(columns.end <= self.inputs.value_dim);
        let row = Row::new(self.out, &self.at(token, self.index, columns.start), 3);
        // SAFETY: `new`'s contract, and the columns were just checked.
        unsafe { row.store(simd, &o[..columns.len()]) };
    }

    /// The beta of each of the `tokens`, if the delta rule is on.
    #[inline(always)]
    pub fn load_betas<S: Simd>(&self, simd: S, tokens: Range<usize>, betas: &mut [f32]) {
        let Some(beta) = &self.inputs.beta else { return };
        let betas = self.load_per_token(simd, beta, tokens, betas);
        if let Some(most) = self.inputs.beta_sigmoid_scale {
            for x in betas.chunks_exact_mut(S::f32s::LEN) {
                (sigmoid(simd, S::f32s::from_slice(simd, x)) * most).store_slice(x);
            }
        }
    }

    /// The per-head log-decay of each of the `tokens`.
    #[inline(always)]
    pub fn load_head_decays<S: Simd>(&self, simd: S, tokens: Range<usize>, logs: &mut [f32]) {
        let Some(decay) = &self.inputs.decay else { return logs.fill(0.0) };
        let logs = self.load_per_token(simd, &decay.values, tokens, logs);
        self.apply_gate(simd, logs, 1);
    }

    /// The log-decay of each channel of a token.
    #[inline(always)]
    pub fn load_channel_decays<S: Simd>(&self, simd: S, token: usize, logs: &mut [f32]) {
        let Some(decay) = &self.inputs.decay else { return logs.fill(0.0) };
        let len = self.inputs.key_dim;
        let logs = &mut logs[..len.next_multiple_of(S::f32s::LEN)];
        let row = Row::new(&decay.values, &self.at(token, self.index, 0), 3);
        // SAFETY: `new`'s contract, and the row is K long.
        unsafe { row.load(simd, &mut logs[..len]) };
        logs[len..].fill(0.0);
        self.apply_gate(simd, logs, len);
    }

    /// Returns the whole vectors that were filled.
    #[inline(always)]
    fn load_per_token<'b, S: Simd>(
        &self,
        simd: S,
        tensor: &Strided,
        tokens: Range<usize>,
        buffer: &'b mut [f32],
    ) -> &'b mut [f32] {
        assert!(tokens.end <= self.len());
        let row = Row::new(tensor, &self.at(tokens.start, self.index, 0), 1);
        // SAFETY: `new`'s contract, and the tokens were just checked.
        unsafe { row.load(simd, &mut buffer[..tokens.len()]) };
        &mut buffer[..tokens.len().next_multiple_of(S::f32s::LEN)]
    }

    /// Turns raw `values` into log-decays. They are of that many `channels`, or all of the first.
    #[inline(never)]
    fn apply_gate<S: Simd>(&self, simd: S, values: &mut [f32], channels: usize) {
        let Some(gate) = self.inputs.decay.as_ref().and_then(|x| x.gate.as_ref()) else { return };
        let mut biases = [0.0; MAX_HEAD_DIM];
        if let Some(bias) = &gate.dt_bias {
            // SAFETY: `new`'s contract; the bias is `[HV, K]`, and `channels` is 1 or K.
            unsafe { Row::new(bias, &[self.index], 1).load(simd, &mut biases[..channels]) };
        }
        if channels == 1 {
            let bias = biases[0];
            biases[..values.len()].fill(bias);
        }
        simd.vectorize(
            #[inline(always)]
            || {
                let lanes = S::f32s::LEN;
                for (value, bias) in values.chunks_exact_mut(lanes).zip(biases.chunks_exact(lanes))
                {
                    let x = S::f32s::from_slice(simd, value) + S::f32s::from_slice(simd, bias);
                    match gate.lower_bound {
                        None => softplus(simd, x) * -self.rate,
                        Some(bound) => sigmoid(simd, x * self.rate) * bound,
                    }
                    .store_slice(value);
                }
            },
        )
    }

    /// Queues the fetching of what those of the `tokens` that exist will read and write, without
    /// the queries and keys if they are `known`.
    pub fn foresee(
        &self,
        tokens: Range<usize>,
        columns: Range<usize>,
        known: bool,
        queue: &mut FetchQueue,
    ) {
        let (inputs, count) =
            (self.inputs, tokens.end.min(self.len()).saturating_sub(tokens.start));
        let channels = if self.decay_kind() == DecayKind::PerChannel { inputs.key_dim } else { 1 };
        for (tensor, head, run) in [
            ((!known).then_some(&inputs.q), self.key_head, 0..inputs.key_dim),
            ((!known).then_some(&inputs.k), self.key_head, 0..inputs.key_dim),
            (Some(&inputs.v), self.index, columns.clone()),
            (inputs.beta.as_ref(), self.index, 0..1),
            (inputs.decay.as_ref().map(|decay| &decay.values), self.index, 0..channels),
            (Some(self.out), self.index, columns),
        ] {
            let Some(tensor) = tensor.filter(|_| count > 0) else { continue };
            let (first, size) = (self.at(tokens.start, head, run.start), tensor.dtype().size());
            queue.push(tensor.address(&first), run.len() * size, tensor.strides()[1] * size, count);
        }
    }

    /// The state that the sequence starts from, or `None` for zeros.
    pub fn start(&self) -> Option<StoredState<'p>> {
        // SAFETY: `new`'s contract.
        let slot = unsafe { self.inputs.states.start(self.sequence) }?;
        Some(StoredState { tensor: self.inputs.states.source.as_ref()?, slot, head: self.index })
    }

    /// Each place that takes a state, and after how many tokens.
    pub fn stores(&self) -> impl Iterator<Item = (StoredState<'p>, usize)> + Clone {
        let (states, head) = (&self.inputs.states, self.index);
        // SAFETY: `new`'s contract.
        unsafe { states.stores(self.sequence, self.len()) }.filter_map(move |(slot, after)| {
            Some((StoredState { tensor: states.target.as_ref()?, slot, head }, after))
        })
    }
}

/// One head's `[K, V]` state in a caller's tensor.
#[derive(Clone, Copy)]
pub(super) struct StoredState<'p> {
    pub tensor: &'p Strided,
    slot: usize,
    head: usize,
}

impl StoredState<'_> {
    /// The run along `axis` that is at position `across` of the other axis, from `start` on.
    #[inline(always)]
    pub fn row(&self, axis: usize, across: usize, start: usize) -> Row {
        let [key, value] = if axis == VALUE_AXIS { [across, start] } else { [start, across] };
        Row::new(self.tensor, &[self.slot, self.head, key, value], axis)
    }

    /// Where the next head's state starts, if there is one.
    pub fn next_head(&self) -> *const u8 {
        self.tensor.address(&[self.slot, self.head + 1])
    }
}

/// The axis of a state tensor along which its elements are closest.
pub(super) fn fastest_axis(states: &Strided) -> usize {
    let [keys, values] = [KEY_AXIS, VALUE_AXIS].map(|axis| states.strides()[axis]);
    if keys != 0 && (keys < values || values == 0) { KEY_AXIS } else { VALUE_AXIS }
}

/// Replaces logarithms by their powers.
#[inline(always)]
pub(super) fn exponentiate<S: Simd>(simd: S, values: &mut [f32]) {
    debug_assert!(values.len().is_multiple_of(S::f32s::LEN) && S::f32s::LEN <= MOST_LANES);
    for x in values.chunks_exact_mut(S::f32s::LEN) {
        exp(simd, S::f32s::from_slice(simd, x)).store_slice(x);
    }
}
