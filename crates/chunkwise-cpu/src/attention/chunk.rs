//! The part of a chunk's work that does not involve the state. With `a` the decay, for `j <= i`:
//!
//! ```text
//! scores[i, j] = sum over c of q[i, c] k[j, c] a[j + 1, c] .. a[i, c]
//! kkt[i, j]    = the same with k[i] in the place of q[i]
//! ```
//!
//! Decays are only ever multiplied together, so none overflows and any down to 0 is exact. Entries
//! with `j > i`, and all beyond the chunk's length or K, hold anything and are never used.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use chunkwise_core::attention::{MAX_KEY_DIM, MAX_VALUE_DIM};
use fearless_simd::prelude::*;

use super::head::{DecayKind, Head, exponentiate};
use super::product::{Line, ROW_BLOCK, add_multiple, load_line, store_line, width};
use crate::transpose::{MAX_LANES, transpose};

/// The work within a chunk grows with its length, and the share spent on loading and storing the
/// state falls. At K = V = 128 the sum is least from 8 to 16, and 16 fills an AVX-512 vector.
pub(super) const CHUNK_LEN: usize = 16;

/// One cache line more than the longest row along K, so that rows do not compete for cache sets.
pub(super) const STRIDE: usize = MAX_KEY_DIM + MAX_LANES;
/// The same for rows along V.
pub(super) const VALUE_STRIDE: usize = MAX_VALUE_DIM + MAX_LANES;

/// Up to [`CHUNK_LEN`] tokens, as the operands of the products with the state.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Chunk {
    /// The queries, and from [`first_key`] on the keys. Each row is multiplied by the starting state.
    pub qk_rows: [[f32; STRIDE]; 2 * CHUNK_LEN],
    /// The factor that normalised each of the `qk_rows`, or 1 where that cannot be undone.
    pub norms: [f32; 2 * CHUNK_LEN],
    /// The keys, transposed. They are the left operand of the state's update.
    pub keys_t: [[f32; CHUNK_LEN]; MAX_KEY_DIM],
    /// The decay from the start to each token, unless `qk_rows` include it.
    pub since_start: [f32; CHUNK_LEN],
    /// The decay from each token to the end, unless `keys_t` include it.
    pub until_end: [f32; CHUNK_LEN],
    /// Each channel's decay over the whole chunk, [`in_parts`]. It comes from the sum of the logarithms.
    /// The rounding error of a product of factors, or of one number near 1, would be the same in every
    /// chunk of a steady decay, and would add up over a long sequence.
    pub chunk_decay: [[f32; MAX_KEY_DIM]; 2],
    pub scores: [[f32; CHUNK_LEN]; CHUNK_LEN],
    pub kkt: [[f32; CHUNK_LEN]; CHUNK_LEN],
    pub betas: [f32; CHUNK_LEN],
    /// `scores` and `kkt` before a per-head decay.
    dots: [[[f32; CHUNK_LEN]; CHUNK_LEN]; 2],
    head_decays: [f32; CHUNK_LEN],
    /// Each token's decay, if that is per channel or after [`Chunk::separate_decays`].
    pub channel_decays: [[f32; STRIDE]; CHUNK_LEN],
}

/// The row of `qk_rows` at which the keys of `len` tokens start.
pub(super) fn first_key(len: usize) -> usize {
    len.next_multiple_of(ROW_BLOCK)
}

/// `power`, which is `e^x`, as a sum of two parts. For a small `x` they are 1 and `e^x - 1`.
#[inline(always)]
fn in_parts(x: f32, power: f32) -> (f32, f32) {
    let less_one = x * (1.0 + x * (0.5 + x * (1.0 / 6.0 + x * (1.0 / 24.0 + x * (1.0 / 120.0)))));
    if x.abs() < 0.125 { (1.0, less_one) } else { (power, 0.0) }
}

impl Chunk {
    /// A `line` of the state's row `key` times the chunk's decay, plus `added`.
    #[inline(always)]
    pub fn decayed<S: Simd>(&self, key: usize, line: Line<S>, added: Line<S>) -> Line<S> {
        let added = add_multiple::<S, _>(added, self.chunk_decay[1][key], line);
        add_multiple::<S, _>(added, self.chunk_decay[0][key], line)
    }

    /// The same in place, in a `panel` of the state.
    #[inline(always)]
    pub fn add_to_state<S: Simd>(&self, simd: S, panel: &mut [f32], key: usize, added: Line<S>) {
        let row = &mut panel[key * width::<S>()..];
        store_line::<S, _>(self.decayed::<S>(key, load_line(simd, row), added), row);
    }

    /// `same_keys` says that the last call had these `tokens` and this key head. Unless the decay is
    /// per channel, most of its work is then reused.
    #[inline(never)]
    pub fn prepare<S: Simd>(
        &mut self,
        simd: S,
        head: &Head<'_>,
        tokens: Range<usize>,
        same_keys: bool,
    ) {
        simd.vectorize(
            #[inline(always)]
            || {
                let (len, key_dim) = (tokens.len(), head.inputs.key_dim);
                let per_channel = head.decay_kind() == DecayKind::PerChannel;
                head.load_betas(simd, tokens.clone(), &mut self.betas);
                if same_keys && !per_channel {
                    return self.decay_by_head(simd, head, tokens);
                }
                self.load_qk_rows(simd, head, tokens.clone());
                let keys = &self.qk_rows[first_key(len)..];
                let keys_t = (self.keys_t.as_flattened_mut(), CHUNK_LEN);
                transpose(simd, [len, key_dim], (keys.as_flattened(), STRIDE), keys_t);
                if per_channel {
                    self.load_channel_decays(simd, head, tokens);
                    self.multiply_by_keys::<S, true, true>(simd, len, key_dim);
                    [self.scores, self.kkt] = self.dots;
                    return self.decay_qk_rows(simd, len, key_dim);
                }
                if head.inputs.rule.is_delta() {
                    self.multiply_by_keys::<S, false, true>(simd, len, key_dim);
                } else {
                    self.multiply_by_keys::<S, false, false>(simd, len, key_dim);
                }
                self.decay_by_head(simd, head, tokens);
            },
        )
    }

    /// Leaves the prepared `tokens` with no decay in their `qk_rows`, and with each token's decay in
    /// `channel_decays`.
    #[inline(never)]
    pub fn separate_decays<S: Simd>(&mut self, simd: S, head: &Head<'_>, tokens: Range<usize>) {
        simd.vectorize(
            #[inline(always)]
            || {
                if head.decay_kind() == DecayKind::PerChannel {
                    return self.load_qk_rows(simd, head, tokens);
                }
                for (row, &decay) in self.channel_decays.iter_mut().zip(&self.head_decays) {
                    row[..head.inputs.key_dim].fill(decay);
                }
            },
        )
    }

    #[inline(always)]
    fn load_qk_rows<S: Simd>(&mut self, simd: S, head: &Head<'_>, tokens: Range<usize>) {
        let (queries, keys) = self.qk_rows.split_at_mut(first_key(tokens.len()));
        let (query_norms, key_norms) = self.norms.split_at_mut(queries.len());
        for (i, token) in tokens.enumerate() {
            let norms = head.load_query_and_key(simd, token, &mut queries[i], &mut keys[i]);
            [query_norms[i], key_norms[i]] = norms.map(|x| if x.is_normal() { x } else { 1.0 });
        }
    }

    /// Fills `dots` with `Q K^T`, and with `WITH_KKT` also `K K^T`. A vector's lanes are the earlier tokens `j`.
    ///
    /// With `DECAY`, each token in turn multiplies the earlier columns of `keys_t` by its decay, before
    /// its own row is computed. Afterwards every column includes its decay to the end of the chunk.
    #[inline(always)]
    fn multiply_by_keys<S: Simd, const DECAY: bool, const WITH_KKT: bool>(
        &mut self,
        simd: S,
        len: usize,
        key_dim: usize,
    ) {
        let (lanes, zero) = (S::f32s::LEN, S::f32s::splat(simd, 0.0));
        for first in (0..len).step_by(ROW_BLOCK) {
            let queries = &self.qk_rows[first..][..ROW_BLOCK];
            let keys = &self.qk_rows[first_key(len) + first..][..ROW_BLOCK];
            let decays = &self.channel_decays[first..][..ROW_BLOCK];
            for column in (0..CHUNK_LEN / lanes).map(|vector| vector * lanes) {
                if column >= first + ROW_BLOCK {
                    break;
                }
                let mut is_earlier = [zero.simd_lt(zero); ROW_BLOCK];
                for (r, mask) in is_earlier.iter_mut().enumerate() {
                    *mask = positions(simd, column).simd_lt((first + r) as f32);
                }
                let (mut scores, mut kkt) = ([zero; ROW_BLOCK], [zero; ROW_BLOCK]);
                for (channel, keys_t) in self.keys_t[..key_dim].iter_mut().enumerate() {
                    let keys_t = &mut keys_t[column..column + lanes];
                    let mut earlier = S::f32s::from_slice(simd, keys_t);
                    for r in 0..ROW_BLOCK {
                        if DECAY {
                            earlier = is_earlier[r].select(earlier * decays[r][channel], earlier);
                        }
                        scores[r] = earlier.mul_add(queries[r][channel], scores[r]);
                        if WITH_KKT {
                            kkt[r] = earlier.mul_add(keys[r][channel], kkt[r]);
                        }
                    }
                    if DECAY {
                        earlier.store_slice(keys_t);
                    }
                }
                for r in 0..ROW_BLOCK {
                    scores[r].store_slice(&mut self.dots[0][first + r][column..column + lanes]);
                    kkt[r].store_slice(&mut self.dots[1][first + r][column..column + lanes]);
                }
            }
        }
    }

    /// Scales the `dots` by a decay that all channels share.
    #[inline(always)]
    fn decay_by_head<S: Simd>(&mut self, simd: S, head: &Head<'_>, tokens: Range<usize>) {
        let (lanes, len) = (S::f32s::LEN, tokens.len());
        let mut decays = [0.0; CHUNK_LEN];
        head.load_head_decays(simd, tokens, &mut decays);
        let mut sum = 0.0;
        for (since_start, log) in self.since_start.iter_mut().zip(&decays) {
            sum += log;
            *since_start = sum;
        }
        let total = self.since_start[len - 1];
        exponentiate(simd, &mut self.since_start);
        exponentiate(simd, &mut decays);
        self.head_decays = decays;
        let (high, low) = in_parts(total, self.since_start[len - 1]);
        self.chunk_decay[0][..head.inputs.key_dim].fill(high);
        self.chunk_decay[1][..head.inputs.key_dim].fill(low);
        for column in (0..CHUNK_LEN / lanes).map(|vector| vector * lanes) {
            let mut between = S::f32s::splat(simd, 1.0);
            for (i, &decay) in decays[..len].iter().enumerate().skip(column) {
                let is_earlier = positions(simd, column).simd_lt(i as f32);
                between = is_earlier.select(between * decay, between);
                for (decayed, dots) in [&mut self.scores, &mut self.kkt].into_iter().zip(&self.dots)
                {
                    let dots = S::f32s::from_slice(simd, &dots[i][column..column + lanes]);
                    (dots * between).store_slice(&mut decayed[i][column..column + lanes]);
                }
            }
            between.store_slice(&mut self.until_end[column..column + lanes]);
        }
    }

    #[inline(always)]
    fn load_channel_decays<S: Simd>(&mut self, simd: S, head: &Head<'_>, tokens: Range<usize>) {
        let (len, channels) = (tokens.len(), head.inputs.key_dim.next_multiple_of(S::f32s::LEN));
        let [chunk_decay, lows] = self.chunk_decay.each_mut().map(|part| &mut part[..channels]);
        chunk_decay.fill(0.0);
        for (token, decays) in tokens.zip(&mut self.channel_decays) {
            head.load_channel_decays(simd, token, decays);
            for (sum, log) in chunk_decay.iter_mut().zip(&*decays) {
                *sum += log;
            }
            exponentiate(simd, &mut decays[..channels]);
        }
        lows.copy_from_slice(chunk_decay);
        exponentiate(simd, chunk_decay);
        for (high, low) in chunk_decay.iter_mut().zip(lows) {
            (*high, *low) = in_parts(*low, *high);
        }
        // Dot products are made for whole blocks of rows, and those past the end must not decay anything.
        self.channel_decays[len..first_key(len)].iter_mut().for_each(|decays| decays.fill(1.0));
        (self.since_start, self.until_end) = ([1.0; CHUNK_LEN], [1.0; CHUNK_LEN]);
    }

    /// Multiplies the `qk_rows` by each channel's decay since the start.
    #[inline(always)]
    fn decay_qk_rows<S: Simd>(&mut self, simd: S, len: usize, key_dim: usize) {
        let lanes = S::f32s::LEN;
        for channel in (0..key_dim).step_by(lanes) {
            let mut since_start = S::f32s::splat(simd, 1.0);
            for (i, decays) in self.channel_decays[..len].iter().enumerate() {
                since_start *= S::f32s::from_slice(simd, &decays[channel..channel + lanes]);
                for row in [i, first_key(len) + i] {
                    let qk_row = &mut self.qk_rows[row][channel..channel + lanes];
                    (S::f32s::from_slice(simd, qk_row) * since_start).store_slice(qk_row);
                }
            }
        }
    }
}

/// The numbers of the tokens in the vector that starts at `first`.
#[inline(always)]
pub(super) fn positions<S: Simd>(simd: S, first: usize) -> S::f32s {
    S::f32s::from_fn(simd, |lane| lane as f32) + first as f32
}
