//! Top-k and top-p as thresholds, found by quickselect.
//!
//! A cheap bound leaves a list of candidates. Each round measures the part of the list above a pivot,
//! by count for top-k and by integer weight for top-p, and keeps the side that holds the cut.

use std::ops::RangeInclusive;

use chunkwise_core::sampling::Cuts;
use fearless_simd::prelude::*;

use super::blocks::{BLOCK_LEN, Block, Blocks, sum_whole_parts};

/// Gives the values of a row their weights.
pub(super) trait Weights {
    /// The weights are the integer parts of what this leaves, which is 0 for values below `least`.
    fn weigh<S: Simd>(&self, simd: S, values: &Block, least: f32, weights: &mut Block);

    /// A finite value below which every weight is under `weight`, which is 1 or more.
    fn bound(&self, weight: f32) -> f32;
}

/// The scratch memory of [`Search`] for one row.
pub(super) fn scratch_floats(cuts: &Cuts, vocab: usize) -> usize {
    if cuts.are_off() { 0 } else { vocab.saturating_add(2 * BLOCK_LEN) }
}

/// The least weight that is `share` of `total`, and 1 or more.
pub(super) fn share_of(total: u64, share: f32) -> u64 {
    let fraction = (share * (1u128 << 64) as f32) as u64;
    ((u128::from(fraction) * u128::from(total)).div_ceil(1 << 64) as u64).max(1)
}

/// The search for the cuts of one row, whose values are finite or `-inf`.
pub(super) struct Search<'s, 't, W> {
    pub row: &'s mut Blocks<'t>,
    /// The maximum of each block.
    pub maxima: &'s [f32],
    pub weights: &'s W,
    /// [`scratch_floats`] long. The candidates are at its start, and `-inf` fills their last block.
    pub list: &'s mut [f32],
}

impl<W: Weights> Search<'_, '_, W> {
    /// The least value that both cuts keep, or `floor` if that is higher. No value below `floor`
    /// has a weight.
    #[inline(always)]
    pub fn cut<S: Simd>(&mut self, simd: S, floor: f32, top_k: u64, top_p: f32) -> f32 {
        let (mut least, vocab) = (floor, self.row.vocab());
        // The first pass is for top-k, and the second for top-p. They share one copy of the code.
        for (by_count, wanted) in [(true, (1..vocab as u64).contains(&top_k)), (false, top_p < 1.0)]
        {
            if !wanted {
                continue;
            }
            let (need, bound) = if by_count {
                (top_k, self.bound_of_top_k(simd, top_k as usize))
            } else {
                // What lies below this bound weighs less, all together, than top-p drops.
                let total = self.total_weight(simd, least);
                let need = share_of(total, top_p);
                let each = total.saturating_sub(need) / vocab as u64;
                (need, if each == 0 { least } else { self.weights.bound(each as f32) })
            };
            let len = self.collect(simd, least.max(bound));
            least = self.select(simd, len, need, by_count).unwrap_or(least);
        }
        least
    }

    /// A value that `top_k` values or more reach: that many of the maxima of blocks, or for a large
    /// `top_k` of the columns of blocks.
    #[inline(always)]
    fn bound_of_top_k<S: Simd>(&mut self, simd: S, top_k: usize) -> f32 {
        let (blocks, lanes) = (self.maxima.len(), S::f32s::LEN);
        let len = if 2 * top_k <= blocks {
            self.list[..blocks].copy_from_slice(self.maxima);
            blocks
        } else if top_k <= blocks * lanes {
            for (block, maxima) in self.list.chunks_exact_mut(lanes).take(blocks).enumerate() {
                let mut most = S::f32s::splat(simd, f32::NEG_INFINITY);
                for values in self.row.read(simd, block).chunks_exact(lanes) {
                    most = most.max(S::f32s::from_slice(simd, values));
                }
                most.store_slice(maxima);
            }
            blocks * lanes
        } else {
            return f32::NEG_INFINITY;
        };
        nth_largest(&mut self.list[..len], top_k - 1)
    }

    /// The weight of the row's values from `least` up.
    #[inline(always)]
    pub fn total_weight<S: Simd>(&mut self, simd: S, least: f32) -> u64 {
        let (mut total, mut weights) = (0, [0.0; BLOCK_LEN]);
        for (block, &maximum) in self.maxima.iter().enumerate() {
            if maximum >= least {
                self.weights.weigh(simd, self.row.read(simd, block), least, &mut weights);
                total += sum_whole_parts(simd, &weights);
            }
        }
        total
    }

    /// Lists the row's values from `least` up, and returns their number.
    #[inline(always)]
    fn collect<S: Simd>(&mut self, simd: S, least: f32) -> usize {
        let mut len = 0;
        for (block, &maximum) in self.maxima.iter().enumerate() {
            if maximum >= least {
                for values in self.row.read(simd, block).chunks_exact(S::f32s::LEN) {
                    let values = S::f32s::from_slice(simd, values);
                    len += append::<S>(values, values.simd_ge(least), &mut self.list[len..]);
                }
            }
        }
        len
    }

    /// The largest candidate such that the candidates from it up have a count or weight of `need` or more.
    #[inline(always)]
    fn select<S: Simd>(
        &mut self,
        simd: S,
        mut len: usize,
        mut need: u64,
        by_count: bool,
    ) -> Option<f32> {
        let mut halved = true;
        while len > 0 {
            self.list[len..len.next_multiple_of(BLOCK_LEN)].fill(f32::NEG_INFINITY);
            // After a poor pivot comes the true median, so the time is linear for every input.
            let candidates = &mut self.list[..len];
            let pivot =
                if halved { near_median(candidates) } else { nth_largest(candidates, len / 2) };
            let [above, ties] = self.measure(simd, len, pivot, by_count);
            let kept = if above >= need {
                pivot.next_up()..=f32::MAX
            } else if above + ties >= need {
                return Some(pivot);
            } else {
                need -= above + ties;
                f32::MIN..=pivot.next_down()
            };
            let left = self.retain(simd, len, kept);
            (halved, len) = (4 * left <= 3 * len, left);
        }
        None
    }

    /// The count or weight of the candidates above `pivot`, and of those equal to it.
    #[inline(always)]
    fn measure<S: Simd>(&self, simd: S, len: usize, pivot: f32, by_count: bool) -> [u64; 2] {
        let (mut reaching, mut ties, mut weight) = (0, 0, 0);
        let mut weights = [0.0; BLOCK_LEN];
        for block in self.list[..len.next_multiple_of(BLOCK_LEN)].as_chunks::<BLOCK_LEN>().0 {
            for values in block.chunks_exact(S::f32s::LEN) {
                let values = S::f32s::from_slice(simd, values);
                reaching += count::<S>(values.simd_ge(pivot)) as u64;
                ties += count::<S>(values.simd_eq(pivot)) as u64;
            }
            if !by_count {
                self.weights.weigh(simd, block, pivot, &mut weights);
                weight += sum_whole_parts(simd, &weights);
            }
        }
        if by_count {
            return [reaching - ties, ties];
        }
        self.weights.weigh(simd, &[pivot; BLOCK_LEN], pivot, &mut weights);
        let of_ties = ties * weights[0] as u64;
        [weight - of_ties, of_ties]
    }

    /// Keeps the candidates in a finite range, and returns their number.
    #[inline(always)]
    fn retain<S: Simd>(&mut self, simd: S, len: usize, range: RangeInclusive<f32>) -> usize {
        let mut left = 0;
        for at in (0..len).step_by(S::f32s::LEN) {
            let values = S::f32s::from_slice(simd, &self.list[at..at + S::f32s::LEN]);
            let inside = values.simd_ge(*range.start()) & values.simd_le(*range.end());
            left += append::<S>(values, inside, &mut self.list[left..]);
        }
        left
    }
}

#[inline(always)]
fn count<S: Simd>(mask: S::mask32s) -> usize {
    mask.to_bitmask().count_ones() as usize
}

/// Stores the `wanted` values first in a whole vector of `target`, and returns their number.
#[inline(always)]
fn append<S: Simd>(values: S::f32s, wanted: S::mask32s, target: &mut [f32]) -> usize {
    values.compress(wanted).store_slice(&mut target[..S::f32s::LEN]);
    count::<S>(wanted)
}

/// `n` counts from 0.
fn nth_largest(values: &mut [f32], n: usize) -> f32 {
    *values.select_nth_unstable_by(n, |a, b| b.total_cmp(a)).1
}

/// The median of an evenly spaced sample.
fn near_median(values: &[f32]) -> f32 {
    const SAMPLES: usize = 15;
    let mut sample: [f32; SAMPLES] = std::array::from_fn(|i| values[i * values.len() / SAMPLES]);
    nth_largest(&mut sample, SAMPLES / 2)
}
