//! One value head of one sequence: its inputs as the recurrence uses them, and where its results go.

use std::ops::Range;

use chunkwise_core::attention::{AttentionInputs, DecayGate, MAX_KEY_DIM};
use chunkwise_core::{Span, Strided};
use fearless_simd::prelude::*;

use super::fetch::FetchQueue;
use crate::math::{exp, sigmoid, softplus};
use crate::rows::Row;
use crate::transpose::MAX_LANES;

/// The axes of a state tensor that K and V run along.
pub(super) const KEY_AXIS: usize = 2;
pub(super) const VALUE_AXIS: usize = 3;

/// The columns of an output to which the skip is added at once.
const SKIP_COLUMNS: usize = 64;

/// Tokens are counted from the sequence's start, and every method checks that they lie inside it.
/// Where a token makes n updates, it counts as n tokens here: the first has its decay, and the last its
/// output. Values are multiplied by `dt` as they are loaded, and the skip joins an output as it is stored.
/// Buffers have room for their values rounded up to a whole vector.
pub(super) struct Head<'p> {
    pub inputs: &'p AttentionInputs,
    /// The output, or in the backward pass its gradient.
    out: &'p Strided,
    sequence: usize,
    span: Span,
    index: usize,
    key_head: usize,
    /// The gate's `exp(a_log)`.
    rate: f32,
    /// A state `[1, 1, K, V]` that takes the place of the one that the sequence would start from.
    pub folded: Option<&'p Strided>,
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
    /// The tensors are those of one problem and alive for `'p`, `span` is that of `sequence`, and `index` is below
    /// HV. No other thread touches the columns of the output and state that this one is asked to write.
    pub unsafe fn new(
        inputs: &'p AttentionInputs,
        out: &'p Strided,
        sequence: usize,
        span: Span,
        index: usize,
    ) -> Self {
        let gate = inputs.gate();
        // SAFETY: the caller's contract; `a_log` is `[HV]`.
        let rate = gate.map_or(0.0, |gate| unsafe { gate.a_log.read_float(&[index]) }.exp());
        let key_head = index / (inputs.value_heads / inputs.key_heads);
        Self { inputs, out, sequence, span, index, key_head, rate, folded: None }
    }

    /// The sequence's tokens.
    pub fn len(&self) -> usize {
        self.span.tokens.len() * self.inputs.updates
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

    /// The caller's token that `token` belongs to, and which of its updates it is.
    #[inline(always)]
    fn locate(&self, token: usize) -> [usize; 2] {
        assert!(token < self.len());
        match self.inputs.updates {
            1 => [self.span.tokens.start + token, 0],
            n => [self.span.tokens.start + token / n, token % n],
        }
    }

    /// An index into a tensor `[B, T, heads, columns]`, which may have an axis of updates too.
    #[inline(always)]
    fn at(&self, token: usize, head: usize, column: usize) -> [usize; 5] {
        let [token, update] = self.locate(token);
        [self.span.row, token, head, column, update]
    }

    /// Whether the state decays before this token's update.
    #[inline(always)]
    pub fn has_decay(&self, token: usize) -> bool {
        self.locate(token)[1] == 0
    }

    /// Whether an output follows this token's update.
    #[inline(always)]
    pub fn has_output(&self, token: usize) -> bool {
        self.locate(token)[1] + 1 == self.inputs.updates
    }

    /// The sequence and the value head.
    pub fn position(&self) -> [usize; 2] {
        [self.sequence, self.index]
    }

    /// The run along `axis` from a token of this value head, in a tensor `[B, T, HV, ...]`.
    #[inline(always)]
    pub fn row(&self, tensor: &Strided, token: usize, axis: usize) -> Row {
        Row::new(tensor, &self.at(token, self.index, 0), axis)
    }

    /// A token's element of a tensor that is shaped like beta.
    #[inline(always)]
    pub fn element(&self, tensor: &Strided, token: usize) -> Row {
        let [token, update] = self.locate(token);
        Row::new(tensor, &[self.span.row, token, self.index, update], 1)
    }

    /// A token's key as it was given.
    pub fn key_row(&self, token: usize) -> Row {
        Row::new(&self.inputs.k, &self.at(token, self.key_head, 0), 3)
    }

    /// A token's query and key, normalised if the call asks for that, with zeros to a whole vector.
    /// Returns the factors that they were multiplied by.
    #[inline(always)]
    pub fn load_query_and_key<S: Simd>(
        &self,
        simd: S,
        token: usize,
        q: &mut [f32],
        k: &mut [f32],
    ) -> [f32; 2] {
        let (lanes, len, mut factors) = (S::f32s::LEN, self.inputs.key_dim, [1.0; 2]);
        for ((tensor, buffer), factor) in
            [(&self.inputs.q, q), (&self.inputs.k, k)].into_iter().zip(&mut factors)
        {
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
            *factor = (squares.reduce_sum() + eps).sqrt().recip();
            for x in buffer.chunks_exact_mut(lanes) {
                (S::f32s::from_slice(simd, x) * *factor).store_slice(x);
            }
        }
        factors
    }

    /// Some `columns` of a token's value, as the update takes it.
    #[inline(always)]
    pub fn load_value<S: Simd>(&self, simd: S, token: usize, columns: Range<usize>, v: &mut [f32]) {
        self.load_given_value(simd, token, columns.clone(), v);
        if self.inputs.scales_values() {
            let dt = self.dt(simd, token);
            v[..columns.len()].iter_mut().for_each(|v| *v *= dt);
        }
    }

    /// The same without the factor `dt`.
    #[inline(always)]
    pub fn load_given_value<S: Simd>(
        &self,
        simd: S,
        token: usize,
        columns: Range<usize>,
        v: &mut [f32],
    ) {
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
        if self.inputs.skip.is_some() {
            self.store_with_skip(simd, token, columns, o);
        } else if self.has_output(token) {
            // SAFETY: `new`'s contract, and the columns were just checked.
            unsafe { row.store(simd, &o[..columns.len()]) };
        }
    }

    #[inline(never)]
    fn store_with_skip<S: Simd>(&self, simd: S, token: usize, columns: Range<usize>, o: &[f32]) {
        simd.vectorize(
            #[inline(always)]
            || {
                let [mut sums, mut skips] = [[0.0; SKIP_COLUMNS]; 2];
                for (first, o) in columns.clone().step_by(SKIP_COLUMNS).zip(o.chunks(SKIP_COLUMNS))
                {
                    let part = first..columns.end.min(first + SKIP_COLUMNS);
                    self.load_given_value(simd, token, part.clone(), &mut sums);
                    self.load_skip(simd, part.clone(), &mut skips);
                    for ((sum, skip), o) in sums.iter_mut().zip(&skips).zip(o) {
                        *sum = *sum * skip + o;
                    }
                    let row = Row::new(self.out, &self.at(token, self.index, first), 3);
                    // SAFETY: `new`'s contract, and `load_given_value` checked the columns.
                    unsafe { row.store(simd, &sums[..part.len()]) };
                }
            },
        )
    }

    /// Some `columns` of the skip, if there is one.
    #[inline(always)]
    pub fn load_skip<S: Simd>(&self, simd: S, columns: Range<usize>, skips: &mut [f32]) {
        let Some(skip) = &self.inputs.skip else { return };
        assert!(columns.end <= self.inputs.value_dim);
        let skips = &mut skips[..columns.len()];
        // SAFETY: `new`'s contract, and the skip is `[HV, V]`.
        unsafe {
            match self.inputs.skip_per_channel {
                true => Row::new(skip, &[self.index, columns.start], 1).load(simd, skips),
                false => skips.fill(skip.read_float(&[self.index])),
            }
        }
    }

    /// All of a token's row in the tensor that stands in the output's place, or zeros if it has no output.
    #[inline(always)]
    pub fn load_output<S: Simd>(&self, simd: S, token: usize, o: &mut [f32]) {
        if !self.has_output(token) {
            return o[..self.inputs.value_dim].fill(0.0);
        }
        // SAFETY: `new`'s contract, and the row is V long.
        unsafe { self.row(self.out, token, 3).load(simd, &mut o[..self.inputs.value_dim]) };
    }

    /// The beta of each of the `tokens`, if the delta rule is on.
    #[inline(always)]
    pub fn load_betas<S: Simd>(&self, simd: S, tokens: Range<usize>, betas: &mut [f32]) {
        let betas = self.load_raw_betas(simd, tokens, betas);
        if let Some(scale) = self.inputs.rule.sigmoid_scale() {
            for x in betas.chunks_exact_mut(S::f32s::LEN) {
                (sigmoid(simd, S::f32s::from_slice(simd, x)) * scale).store_slice(x);
            }
        }
    }

    /// The same before any sigmoid. Like the other raw loads, it returns the whole vectors it filled.
    #[inline(always)]
    pub fn load_raw_betas<'b, S: Simd>(
        &self,
        simd: S,
        tokens: Range<usize>,
        betas: &'b mut [f32],
    ) -> &'b mut [f32] {
        let Some(beta) = self.inputs.rule.beta() else { return &mut [] };
        self.load_per_token(simd, |token| self.element(beta, token), tokens, betas)
    }

    /// The per-head log-decay of each of the `tokens`.
    #[inline(always)]
    pub fn load_head_decays<S: Simd>(&self, simd: S, tokens: Range<usize>, logs: &mut [f32]) {
        self.apply_gate(simd, self.load_raw_head_decays(simd, tokens.clone(), logs));
        if self.inputs.updates > 1 {
            tokens.zip(logs).filter(|x| !self.has_decay(x.0)).for_each(|(_, log)| *log = 0.0);
        }
    }

    /// The `dt` of a token, for a gate per head without a bound.
    #[inline(never)]
    pub fn dt<S: Simd>(&self, simd: S, token: usize) -> f32 {
        let (mut raw, gate) = ([0.0; MAX_LANES], self.inputs.gate().expect("only a gate has dt"));
        simd.vectorize(
            #[inline(always)]
            || {
                let raw = self.load_raw_head_decays(simd, token..token + 1, &mut raw);
                limited(simd, gate, softplus(simd, S::f32s::from_slice(simd, raw)))
                    .store_slice(raw);
                raw[0]
            },
        )
    }

    /// The log-decay of each channel of a token.
    #[inline(always)]
    pub fn load_channel_decays<S: Simd>(&self, simd: S, token: usize, logs: &mut [f32]) {
        if !self.has_decay(token) {
            return logs[..self.inputs.key_dim.next_multiple_of(S::f32s::LEN)].fill(0.0);
        }
        self.apply_gate(simd, self.load_raw_channel_decays(simd, token, logs));
    }

    /// The given per-head values of the `tokens`, plus the gate's bias.
    #[inline(always)]
    pub fn load_raw_head_decays<'b, S: Simd>(
        &self,
        simd: S,
        tokens: Range<usize>,
        raw: &'b mut [f32],
    ) -> &'b mut [f32] {
        let Some(decay) = &self.inputs.decay else {
            raw.fill(0.0);
            return raw;
        };
        let raw = self.load_per_token(simd, |token| self.row(&decay.values, token, 1), tokens, raw);
        if let Some(bias) = self.bias() {
            // SAFETY: `new`'s contract; the bias is `[HV, K]`.
            let bias = unsafe { bias.read_float(&[self.index]) };
            raw.iter_mut().for_each(|x| *x += bias);
        }
        raw
    }

    /// The given value of each channel of a token, plus the gate's bias.
    #[inline(always)]
    pub fn load_raw_channel_decays<'b, S: Simd>(
        &self,
        simd: S,
        token: usize,
        raw: &'b mut [f32],
    ) -> &'b mut [f32] {
        let Some(decay) = &self.inputs.decay else { return &mut [] };
        let len = self.inputs.key_dim;
        let raw = &mut raw[..len.next_multiple_of(S::f32s::LEN)];
        // SAFETY: `new`'s contract, and the row is K long.
        unsafe { self.row(&decay.values, token, 3).load(simd, &mut raw[..len]) };
        raw[len..].fill(0.0);
        if let Some(bias) = self.bias() {
            let mut buffer = [0.0; MAX_KEY_DIM];
            // SAFETY: `new`'s contract; the bias is `[HV, K]`, and no call writes it.
            let bias = unsafe { Row::new(bias, &[self.index], 1).read(simd, &mut buffer[..len]) };
            raw.iter_mut().zip(bias).for_each(|(x, bias)| *x += bias);
        }
        raw
    }

    /// `along_time` gives the run from a token on. Returns the whole vectors that were filled.
    #[inline(always)]
    fn load_per_token<'b, S: Simd>(
        &self,
        simd: S,
        along_time: impl Fn(usize) -> Row,
        tokens: Range<usize>,
        buffer: &'b mut [f32],
    ) -> &'b mut [f32] {
        assert!(tokens.end <= self.len());
        let run = if self.inputs.updates == 1 { tokens.len().max(1) } else { 1 };
        for (token, values) in
            tokens.clone().step_by(run).zip(buffer[..tokens.len()].chunks_mut(run))
        {
            // SAFETY: `new`'s contract, and the tokens were just checked.
            unsafe { along_time(token).load(simd, values) };
        }
        &mut buffer[..tokens.len().next_multiple_of(S::f32s::LEN)]
    }

    /// The gate, and its `exp(a_log)`.
    #[inline(always)]
    pub fn gate(&self) -> Option<(&'p DecayGate, f32)> {
        Some((self.inputs.gate()?, self.rate))
    }

    #[inline(always)]
    fn bias(&self) -> Option<&'p Strided> {
        self.gate()?.0.dt_bias.as_ref()
    }

    /// Turns raw `values` into log-decays.
    #[inline(never)]
    fn apply_gate<S: Simd>(&self, simd: S, values: &mut [f32]) {
        let Some((gate, rate)) = self.gate() else { return };
        simd.vectorize(
            #[inline(always)]
            || {
                for value in values.chunks_exact_mut(S::f32s::LEN) {
                    let x = S::f32s::from_slice(simd, value);
                    match gate.lower_bound {
                        None => limited(simd, gate, softplus(simd, x)) * -rate,
                        Some(bound) => sigmoid(simd, x * rate) * bound,
                    }
                    .store_slice(value);
                }
            },
        )
    }

    /// Queues the fetching of what those of the `tokens` that exist will read and write, without
    /// the queries and keys if those are in cache already, as `same_keys` says.
    pub fn prefetch(
        &self,
        tokens: Range<usize>,
        columns: Range<usize>,
        same_keys: bool,
        queue: &mut FetchQueue,
    ) {
        self.prefetch_inputs(tokens.clone(), columns.clone(), same_keys, queue);
        self.queue_runs(self.out, self.index, tokens, columns, queue);
    }

    /// As [`Head::prefetch`], without the output.
    pub fn prefetch_inputs(
        &self,
        tokens: Range<usize>,
        columns: Range<usize>,
        same_keys: bool,
        queue: &mut FetchQueue,
    ) {
        let inputs = self.inputs;
        let channels = if self.decay_kind() == DecayKind::PerChannel { inputs.key_dim } else { 1 };
        for (tensor, head, run) in [
            ((!same_keys).then_some(&inputs.q), self.key_head, 0..inputs.key_dim),
            ((!same_keys).then_some(&inputs.k), self.key_head, 0..inputs.key_dim),
            (Some(&inputs.v), self.index, columns),
            (inputs.rule.beta(), self.index, 0..1),
            (inputs.decay.as_ref().map(|decay| &decay.values), self.index, 0..channels),
        ] {
            let Some(tensor) = tensor else { continue };
            self.queue_runs(tensor, head, tokens.clone(), run, queue);
        }
    }

    /// Queues the fetching of the `tokens` in a tensor `[B, T, HV]` or `[B, T, HV, any]`.
    pub fn prefetch_rows(&self, tensor: &Strided, tokens: Range<usize>, queue: &mut FetchQueue) {
        let run = 0..tensor.shape().get(3).map_or(1, |&len| len);
        self.queue_runs(tensor, self.index, tokens, run, queue);
    }

    fn queue_runs(
        &self,
        tensor: &Strided,
        head: usize,
        tokens: Range<usize>,
        run: Range<usize>,
        queue: &mut FetchQueue,
    ) {
        let count = tokens.end.min(self.len()).saturating_sub(tokens.start);
        // Updates of one token need not be evenly spaced with those of the next.
        if count > 0 && !run.is_empty() && self.inputs.updates == 1 {
            let (first, size) = (self.at(tokens.start, head, run.start), tensor.dtype().size());
            queue.push(tensor.address(&first), run.len() * size, tensor.strides()[1] * size, count);
        }
    }

    /// This head's state in a tensor `[N, HV, K, V]`.
    pub fn state_in<'t>(&self, tensor: &'t Strided) -> StoredState<'t> {
        StoredState { tensor, slot: self.sequence, head: self.index }
    }

    /// The state that the sequence starts from, or `None` for zeros.
    pub fn start(&self) -> Option<StoredState<'p>> {
        // SAFETY: `new`'s contract.
        let slot = unsafe { self.inputs.states.start(self.sequence) }?;
        let tensor = self.folded.or(self.inputs.states.source.as_ref())?;
        Some(StoredState { tensor, slot, head: self.index })
    }

    /// Each place that takes a state, and after how many tokens.
    pub fn stores(&self) -> impl Iterator<Item = (StoredState<'p>, usize)> + Clone {
        let (states, head, updates) = (&self.inputs.states, self.index, self.inputs.updates);
        // SAFETY: `new`'s contract.
        unsafe { states.stores(self.sequence, self.span.tokens.len()) }.filter_map(
            move |(slot, after)| {
                Some((StoredState { tensor: states.target.as_ref()?, slot, head }, after * updates))
            },
        )
    }
}

/// One head's `[K, V]` state in a caller's tensor.
#[derive(Clone, Copy)]
pub(super) struct StoredState<'p> {
    pub tensor: &'p Strided,
    pub slot: usize,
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

/// Whether every row along K or V is dense, and each state is dense along one of them. Other rows
/// are moved one element at a time, so such a call is not tuned.
pub(super) fn reads_whole_vectors(inputs: &AttentionInputs, out: &Strided) -> bool {
    let decay = inputs.decay.as_ref().filter(|decay| decay.per_channel).map(|decay| &decay.values);
    let mut rows = [&inputs.q, &inputs.k, &inputs.v, out].into_iter().chain(decay);
    let mut states = inputs.states.source.iter().chain(&inputs.states.target);
    rows.all(|x| x.is_empty() || x.is_dense_along(3))
        && states.all(|x| x.is_dense_along(KEY_AXIS) || x.is_dense_along(VALUE_AXIS))
}

/// `dt` within the gate's limits. A NaN stays one.
#[inline(always)]
pub(super) fn limited<S: Simd>(simd: S, gate: &DecayGate, dt: S::f32s) -> S::f32s {
    let Some([least, most]) = gate.dt_limit else { return dt };
    let (least, most) = (S::f32s::splat(simd, least), S::f32s::splat(simd, most));
    dt.simd_lt(least).select(least, most.simd_lt(dt).select(most, dt))
}

/// Replaces each value `x` by `exp(x)`.
#[inline(always)]
pub(super) fn exponentiate<S: Simd>(simd: S, values: &mut [f32]) {
    debug_assert!(values.len().is_multiple_of(S::f32s::LEN) && S::f32s::LEN <= MAX_LANES);
    for x in values.chunks_exact_mut(S::f32s::LEN) {
        exp(simd, S::f32s::from_slice(simd, x)).store_slice(x);
    }
}
