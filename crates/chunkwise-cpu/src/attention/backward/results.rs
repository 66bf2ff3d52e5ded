//! From a chunk's gradients to the caller's tensors, back through the sigmoid, the gate and the norm.

use std::ops::Range;

use chunkwise_core::Strided;
use chunkwise_core::attention::{AttentionGradients, MAX_KEY_DIM, MAX_VALUE_DIM};
use fearless_simd::prelude::*;

use super::reverse::{Reverse, ValueRows};
use super::wanted::Wanted;
use crate::attention::chunk::CHUNK_LEN;
use crate::attention::fetch::FetchQueue;
use crate::attention::head::{DecayKind, Head, limited};
use crate::attention::product::dot;
use crate::math::{sigmoid, softplus};
use crate::rows::Row;

/// What each value head contributes, in scratch memory.
pub(super) struct PartialSums {
    /// `[B, T, HV, K]`, before the norm is undone, for each that is wanted of grouped heads.
    pub query_and_key: [Option<Strided>; 2],
    /// `[N, HV, 2]` or `[N, HV, 1 + K]`: the gradient of `a_log`, then that of the decay's raw
    /// values, summed over a sequence's tokens.
    pub sums: Option<Strided>,
    /// `[N, HV, V]`: the gradient of the skip, summed likewise.
    pub skip: Option<Strided>,
}

/// Where one head's gradients go.
pub(super) struct Results<'p> {
    head: &'p Head<'p>,
    gradients: &'p AttentionGradients<Strided>,
    partials: &'p PartialSums,
    /// The sums over tokens that make a row of [`PartialSums::sums`].
    d_a_log: f64,
    d_raw: [f64; MAX_KEY_DIM],
    /// Those for [`PartialSums::skip`].
    d_skip: [f64; MAX_VALUE_DIM],
    /// What the later updates of a token have added to the gradient of its `dt`.
    pending_d_dt: f32,
}

impl<'p> Results<'p> {
    /// # Safety
    /// The tensors are those of the head's problem and are alive, and no other thread writes this
    /// head's part of them.
    pub unsafe fn new(
        head: &'p Head<'p>,
        gradients: &'p AttentionGradients<Strided>,
        partials: &'p PartialSums,
    ) -> Self {
        let (d_raw, d_skip) = ([0.0; MAX_KEY_DIM], [0.0; MAX_VALUE_DIM]);
        Self { head, gradients, partials, d_a_log: 0.0, d_raw, d_skip, pending_d_dt: 0.0 }
    }

    /// The tensors that take the gradients of q and k, with a row for each value head.
    fn query_and_key(&self) -> [Option<&'p Strided>; 2] {
        let [q, k] = &self.partials.query_and_key;
        [q.as_ref().or(self.gradients.q.as_ref()), k.as_ref().or(self.gradients.k.as_ref())]
    }

    fn per_token_decay(&self) -> Option<&'p Strided> {
        self.gradients.log_decay.as_ref().filter(|gradient| gradient.shape().len() > 1)
    }

    /// Queues the fetching of what [`Results::store`] will write.
    pub fn prefetch(&self, tokens: Range<usize>, queue: &mut FetchQueue) {
        let others = [self.gradients.v.as_ref(), self.per_token_decay()];
        for tensor in self.query_and_key().into_iter().chain(others).flatten() {
            self.head.prefetch_rows(tensor, tokens.clone(), queue);
        }
    }

    /// Writes the gradients of a chunk's `tokens`, and overwrites them in `reverse`.
    #[inline(never)]
    pub fn store<S: Simd>(
        &mut self,
        simd: S,
        tokens: Range<usize>,
        reverse: &mut Reverse,
        wanted: Wanted,
    ) {
        let (head, inputs) = (self.head, self.head.inputs);
        let (key_dim, value_dim) = (inputs.key_dim, inputs.value_dim);
        let grouped = inputs.value_heads > inputs.key_heads;
        let mut d_dts = [0.0; CHUNK_LEN];
        if inputs.skip.is_some() || inputs.scales_values() {
            self.undo_value_options(simd, tokens.clone(), &mut reverse.d_values, &mut d_dts);
        }
        for (i, token) in tokens.clone().enumerate() {
            let [q, k] = self.query_and_key();
            let rows = [&mut reverse.tokens.queries[i], &mut reverse.tokens.keys[i]];
            for ((tensor, row), input) in [q.filter(|_| head.has_output(token)), k]
                .into_iter()
                .zip(rows)
                .zip([&inputs.q, &inputs.k])
            {
                let Some(tensor) = tensor else { continue };
                // SAFETY: `new`'s contract. All these rows are K long, and without groups the key
                // head is the value head.
                unsafe {
                    if let Some(eps) = inputs.norm_eps.filter(|_| !grouped) {
                        undo_norm(simd, head.row(input, token, 3), eps, &mut row[..key_dim]);
                    }
                    head.row(tensor, token, 3).store(simd, &row[..key_dim]);
                }
            }
            if let Some(tensor) = &self.gradients.v {
                // SAFETY: `new`'s contract, and the row is V long.
                unsafe {
                    head.row(tensor, token, 3).store(simd, &reverse.d_values[i][..value_dim])
                };
            }
        }
        simd.vectorize(
            #[inline(always)]
            || {
                self.store_betas(simd, tokens.clone(), &mut reverse.d_betas);
                if !wanted.decay {
                    return;
                }
                let (rows, mut raw) = (&mut reverse.tokens.decays, [0.0; MAX_KEY_DIM]);
                let gated = head.gate().is_some();
                if head.decay_kind() == DecayKind::PerChannel {
                    for (token, row) in tokens.zip(rows).filter(|x| head.has_decay(x.0)) {
                        if gated {
                            head.load_raw_channel_decays(simd, token, &mut raw);
                        }
                        self.store_decays(simd, token, 3, &mut raw, (row, None), key_dim);
                    }
                    return;
                }
                let mut sums = [0.0; CHUNK_LEN];
                for (sum, row) in sums.iter_mut().zip(&rows[..tokens.len()]) {
                    *sum = dot(simd, &row[..key_dim], &[1.0; MAX_KEY_DIM]);
                }
                if gated {
                    head.load_raw_head_decays(simd, tokens.clone(), &mut raw);
                }
                // Only a token's first update has a decay.
                let mut decaying = tokens.clone().filter(|&token| head.has_decay(token)).peekable();
                let (Some(&first), mut len) = (decaying.peek(), 0) else { return };
                for i in decaying.map(|token| token - tokens.start) {
                    (sums[len], raw[len], d_dts[len]) = (sums[i], raw[i], d_dts[i]);
                    len += 1;
                }
                self.store_decays(simd, first, 1, &mut raw, (&mut sums, Some(&d_dts)), len);
            },
        )
    }

    /// Turns the gradients of the values as the updates took them into those of the given values.
    /// `d_dts` takes the share of `dt`'s gradient that comes from scaling them.
    #[inline(never)]
    fn undo_value_options<S: Simd>(
        &mut self,
        simd: S,
        tokens: Range<usize>,
        d_values: &mut ValueRows,
        d_dts: &mut [f32; CHUNK_LEN],
    ) {
        let (head, len) = (self.head, self.head.inputs.value_dim);
        simd.vectorize(
            #[inline(always)]
            || {
                let [mut v, mut d_out, mut skip] = [[0.0; MAX_VALUE_DIM]; 3];
                head.load_skip(simd, 0..len, &mut skip);
                for (i, token) in tokens.enumerate().rev() {
                    let d_v = &mut d_values[i][..len];
                    head.load_given_value(simd, token, 0..len, &mut v);
                    if head.inputs.scales_values() {
                        self.pending_d_dt += dot(simd, d_v, &v);
                        if head.has_decay(token) {
                            d_dts[i] = std::mem::take(&mut self.pending_d_dt);
                        }
                        let dt = head.dt(simd, token);
                        d_v.iter_mut().for_each(|d| *d *= dt);
                    }
                    if head.inputs.skip.is_some() {
                        head.load_output(simd, token, &mut d_out);
                        for (c, (d_v, d_skip)) in d_v.iter_mut().zip(&mut self.d_skip).enumerate() {
                            *d_v += skip[c] * d_out[c];
                            *d_skip += f64::from(d_out[c] * v[c]);
                        }
                    }
                }
            },
        )
    }

    #[inline(always)]
    fn store_betas<S: Simd>(&self, simd: S, tokens: Range<usize>, d_betas: &mut [f32; CHUNK_LEN]) {
        let Some(tensor) = &self.gradients.beta else { return };
        if let Some(most) = self.head.inputs.rule.sigmoid_scale() {
            let (lanes, mut logits) = (S::f32s::LEN, [0.0; CHUNK_LEN]);
            self.head.load_raw_betas(simd, tokens.clone(), &mut logits);
            for (d, x) in d_betas.chunks_exact_mut(lanes).zip(logits.chunks_exact(lanes)) {
                let slope = sigmoid_slope(simd, S::f32s::from_slice(simd, x)) * most;
                (S::f32s::from_slice(simd, d) * slope).store_slice(d);
            }
        }
        for (token, d_beta) in tokens.zip(d_betas.chunks(1)) {
            // SAFETY: `new`'s contract, and the token is the head's.
            unsafe { self.head.element(tensor, token).store(simd, d_beta) };
        }
    }

    /// Takes the gradients of `len` log-decays, which run along `axis` from `token`, through the gate
    /// whose inputs were `raw`. `d_dts` adds to the gradient of each `dt`.
    #[inline(never)]
    fn store_decays<S: Simd>(
        &mut self,
        simd: S,
        token: usize,
        axis: usize,
        raw: &mut [f32],
        (gradients, d_dts): (&mut [f32], Option<&[f32; CHUNK_LEN]>),
        len: usize,
    ) {
        simd.vectorize(
            #[inline(always)]
            || {
                if let Some((gate, rate)) = self.head.gate() {
                    let lanes = S::f32s::LEN;
                    let vectors = gradients[..len.next_multiple_of(lanes)].chunks_exact_mut(lanes);
                    for (i, (gradient, raw)) in vectors.zip(raw.chunks_exact_mut(lanes)).enumerate()
                    {
                        let (x, d_log) =
                            (S::f32s::from_slice(simd, raw), S::f32s::from_slice(simd, gradient));
                        let zero = S::f32s::splat(simd, 0.0);
                        let (d_raw, d_a_log) = match gate.lower_bound {
                            None => {
                                let free = softplus(simd, x);
                                let dt = limited(simd, gate, free);
                                let slope = dt.simd_lt(free).select(zero, sigmoid(simd, x));
                                let slope = free.simd_lt(dt).select(zero, slope);
                                let d_dt = d_dts.map_or(zero, |all| {
                                    S::f32s::from_slice(simd, &all[i * lanes..][..lanes])
                                });
                                // An infinite input has no gradient, and gives none to `a_log`.
                                let d_a_log = d_log.simd_eq(0.0).select(zero, d_log * (dt * -rate));
                                (d_log * (slope * -rate) + d_dt * slope, d_a_log)
                            }
                            Some(bound) => {
                                let slope = sigmoid_slope(simd, x * rate) * (bound * rate);
                                let d_raw = d_log * slope;
                                (d_raw, d_raw.simd_eq(0.0).select(zero, d_log * (slope * x)))
                            }
                        };
                        d_raw.store_slice(gradient);
                        d_a_log.store_slice(raw);
                    }
                    self.d_a_log += f64::from(dot(simd, &raw[..len], &[1.0; MAX_KEY_DIM]));
                }
                if self.partials.sums.is_some() {
                    let sums = self.d_raw.iter_mut().zip(&gradients[..len]);
                    sums.for_each(|(sum, &gradient)| *sum += f64::from(gradient));
                }
            },
        );
        if let Some(tensor) = self.per_token_decay() {
            // SAFETY: `new`'s contract, and the run is K long or of tokens of this head.
            unsafe { self.head.row(tensor, token, axis).store(simd, &gradients[..len]) };
        }
    }

    /// Writes the sums over all of the head's tokens.
    pub fn finish<S: Simd>(&self, simd: S) {
        if let Some(sums) = &self.partials.skip {
            let row = &self.d_skip.map(|sum| sum as f32)[..sums.shape()[2]];
            // SAFETY: `new`'s contract, and the row is that long.
            unsafe { Row::new(sums, &self.head.position(), 2).store(simd, row) };
        }
        let Some(sums) = &self.partials.sums else { return };
        let (mut row, len) = ([self.d_a_log as f32; 1 + MAX_KEY_DIM], sums.shape()[2]);
        row[1..].iter_mut().zip(&self.d_raw).for_each(|(x, &sum)| *x = sum as f32);
        if len == 2 {
            row[1] = self.d_raw.iter().sum::<f64>() as f32;
        }
        // SAFETY: `new`'s contract, and the row is that long.
        unsafe { Row::new(sums, &self.head.position(), 2).store(simd, &row[..len]) };
    }
}

#[inline(always)]
fn sigmoid_slope<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    sigmoid(simd, x) * sigmoid(simd, -x)
}

/// Turns the `gradient` of a normalised row into that of the row as it is in `input`.
///
/// # Safety
/// As for [`Row::load`] of that many elements.
#[inline(never)]
pub(super) unsafe fn undo_norm<S: Simd>(simd: S, input: Row, eps: f32, gradient: &mut [f32]) {
    let mut buffer = [0.0; MAX_KEY_DIM];
    // SAFETY: the caller's contract, and no call writes its inputs.
    let x = unsafe { input.read(simd, &mut buffer[..gradient.len()]) };
    simd.vectorize(
        #[inline(always)]
        || {
            let factor = (dot(simd, x, x) + eps).sqrt().recip();
            let along = dot(simd, x, gradient) * factor;
            gradient.iter_mut().zip(x).for_each(|(d, x)| *d = (*d - x * factor * along) * factor);
        },
    )
}
