//! Whether strided tensors share memory.
//!
//! Comparing address ranges would refuse interleaved slices of one buffer, which share no byte.
//! So each question becomes "is `sum(step * count)` ever `target`, with every count bounded?".

use std::ops::Range;

use crate::Strided;

/// Search steps before we give up and assume an overlap. Slices of one buffer take a handful.
const SEARCH_BUDGET: u32 = 1 << 16;

/// Any multiple of `step` from 0 to `max_count` times.
#[derive(Clone, Copy)]
struct Term {
    step: u128,
    max_count: u128,
}

fn axes(tensor: &Strided) -> impl Iterator<Item = Term> {
    let element = tensor.dtype().size();
    let axes = tensor.shape().iter().zip(tensor.strides()).filter(|(size, _)| **size > 1);
    axes.map(move |(size, stride)| Term {
        step: (stride * element) as u128,
        max_count: (size - 1) as u128,
    })
}

fn reach(terms: &[Term]) -> u128 {
    terms.iter().map(|term| term.step * term.max_count).sum()
}

fn gcd(a: u128, b: u128) -> u128 {
    if b == 0 { a } else { gcd(b, a % b) }
}

fn can_sum_to(mut terms: Vec<Term>, target: u128) -> bool {
    terms.retain(|term| term.step > 0 && term.max_count > 0);
    terms.sort_by_key(|term| term.step);
    // A term whose gaps the smaller one fills joins it.
    terms.dedup_by(|large, small| {
        let fills = large.step % small.step == 0 && large.step / small.step <= small.max_count + 1;
        if fills {
            small.max_count += large.step / small.step * large.max_count;
        }
        fills
    });
    search(&terms, target, &mut { SEARCH_BUDGET })
}

fn search(terms: &[Term], target: u128, budget: &mut u32) -> bool {
    let Some((largest, rest)) = terms.split_last() else { return target == 0 };
    if !target.is_multiple_of(terms.iter().fold(0, |divisor, term| gcd(term.step, divisor))) {
        return false;
    }
    let least = target.saturating_sub(reach(rest)).div_ceil(largest.step);
    (least..=largest.max_count.min(target / largest.step)).any(|count| {
        *budget = budget.saturating_sub(1);
        *budget == 0 || search(rest, target - count * largest.step, budget)
    })
}

/// From a tensor's first byte to its last.
pub(crate) fn byte_range(tensor: &Strided) -> Range<u128> {
    let start = tensor.data().addr() as u128;
    start..start + tensor.span_bytes() as u128
}

pub(crate) fn intersect(a: &Range<u128>, b: &Range<u128>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}

/// Whether two tensors on one device share a byte.
pub(crate) fn overlap(a: &Strided, b: &Strided) -> bool {
    let (range_a, range_b) = (byte_range(a), byte_range(b));
    if !intersect(&range_a, &range_b) {
        return false;
    }
    // Walk up from the first byte of `a` and down from the last byte of `b`.
    let within_elements =
        Term { step: 1, max_count: (a.dtype().size() + b.dtype().size() - 2) as u128 };
    let terms = axes(a).chain(axes(b)).chain([within_elements]);
    can_sum_to(terms.collect(), range_b.end - 1 - range_a.start)
}

/// Whether each axis steps over all that the later ones reach, as those of nearly all tensors do.
fn has_nested_axes(tensor: &Strided) -> bool {
    let mut axes = tensor.shape().iter().zip(tensor.strides()).rev().filter(|axis| *axis.0 > 1);
    let widen = |reach: usize, (size, &stride): (&usize, &usize)| {
        (stride > reach).then(|| reach + (size - 1) * stride)
    };
    axes.try_fold(0, widen).is_some()
}

/// Whether two indices of a tensor name one element.
pub(crate) fn overlaps_itself(tensor: &Strided) -> bool {
    if tensor.is_empty() || has_nested_axes(tensor) {
        return false;
    }
    let mut terms: Vec<Term> = axes(tensor).collect();
    terms.sort_by_key(|term| term.step);
    // Take the widest axis on which the two indices differ. One step or more up that axis must be
    // undone by the narrower ones, each of which can move either way.
    (0..terms.len()).any(|axis| {
        let (widest, narrower) = (terms[axis], &terms[..axis]);
        reach(narrower).checked_sub(widest.step).is_some_and(|target| {
            let either_way =
                narrower.iter().map(|term| Term { max_count: 2 * term.max_count, ..*term });
            let further = Term { max_count: widest.max_count - 1, ..widest };
            can_sum_to(either_way.chain([further]).collect(), target)
        })
    })
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::{DType, Device};

    fn tensor(dtype: DType, first: usize, axes: &[(usize, usize)]) -> Strided {
        let (shape, strides): (Vec<_>, Vec<_>) = axes.iter().copied().unzip();
        let data = std::ptr::without_provenance_mut(64 + first * dtype.size());
        Strided::new(data, dtype, Device::Cpu, &shape, &strides).unwrap()
    }

    fn any_tensor() -> impl Strategy<Value = Strided> {
        let dtype = prop::sample::select(vec![DType::F32, DType::BF16]);
        (dtype, 0..30usize, prop::collection::vec((0..5usize, 0..24usize), 0..4))
            .prop_map(|(dtype, first, axes)| tensor(dtype, first, &axes))
    }

    fn every_byte(tensor: &Strided) -> Vec<usize> {
        let size = tensor.dtype().size();
        let mut bytes: Vec<usize> = (0..size).map(|byte| tensor.data().addr() + byte).collect();
        for (&count, &stride) in tensor.shape().iter().zip(tensor.strides()) {
            let shifted = |i: usize| bytes.iter().map(move |byte| byte + i * stride * size);
            bytes = (0..count).flat_map(shifted).collect();
        }
        bytes
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 4000,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn answers_match_listing_every_byte(a in any_tensor(), b in any_tensor()) {
            let bytes: HashSet<usize> = every_byte(&a).into_iter().collect();
            prop_assert_eq!(overlap(&a, &b), every_byte(&b).iter().any(|x| bytes.contains(x)));
            prop_assert_eq!(overlaps_itself(&a), bytes.len() < every_byte(&a).len());
        }
    }

    #[test]
    fn large_slices_of_a_fused_buffer_are_told_apart() {
        let slice = |first| tensor(DType::BF16, first, &[(1 << 24, 8200), (32, 128), (128, 1)]);
        assert!(!overlap(&slice(0), &slice(4096)));
        assert!(overlap(&slice(0), &slice(4095)));
    }
}
