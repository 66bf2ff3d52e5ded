//! The gradient of a weight, as partial sums that are added in a fixed order.

use std::ops::Range;
use std::slice::from_raw_parts_mut;

use chunkwise_core::ScratchLayout;

/// It bounds the scratch memory, and does not depend on the threads, so that the bits do not either.
const MAX_PARTIALS: usize = 64;

/// Arrays of f32 in scratch memory, each for an equal share of some items.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Partials {
    count: usize,
    items: usize,
    len: usize,
    offset: usize,
}

impl Partials {
    /// How many arrays that many items get: from one up to `max_count`.
    pub fn count(items: usize, max_count: usize) -> usize {
        max_count.min(items).clamp(1, MAX_PARTIALS)
    }

    /// Sets aside [`Partials::count`] arrays of `len` values.
    pub fn new(layout: &mut ScratchLayout, items: usize, max_count: usize, len: usize) -> Self {
        let count = Self::count(items, max_count);
        Self {
            count,
            items,
            len,
            offset: layout.reserve(len.saturating_mul(count * size_of::<f32>())),
        }
    }

    /// The items that array `index` sums.
    pub fn items(&self, index: usize) -> Range<usize> {
        let start =
            |index: usize| (self.items as u128 * index as u128 / self.count as u128) as usize;
        start(index)..start(index + 1)
    }

    /// The positions `part` of array `index`.
    ///
    /// # Safety
    /// `scratch` has the layout that `new` was given, and nothing else uses that part meanwhile.
    pub unsafe fn part<'s>(
        &self,
        scratch: *mut u8,
        index: usize,
        part: Range<usize>,
    ) -> &'s mut [f32] {
        assert!(index < self.count && part.end <= self.len);
        if part.is_empty() {
            return &mut [];
        }
        // SAFETY: the caller's contract, and the part is inside what `new` set aside.
        unsafe {
            let arrays = scratch.add(self.offset).cast::<f32>();
            from_raw_parts_mut(arrays.add(index * self.len + part.start), part.len())
        }
    }

    /// Adds every other array to the first, and returns that.
    ///
    /// # Safety
    /// As for [`Partials::part`], for all of them.
    pub unsafe fn total<'s>(&self, scratch: *mut u8) -> &'s [f32] {
        // SAFETY: the caller's contract, and each array is taken once.
        let array = |index| unsafe { self.part(scratch, index, 0..self.len) };
        let total = array(0);
        for index in 1..self.count {
            total.iter_mut().zip(array(index)).for_each(|(total, part)| *total += *part);
        }
        total
    }
}
