//! Prefetching that is spread over the arithmetic. In a burst it would fill the processor's queue of
//! cache misses, and stall it just as the loads would have.

use fearless_simd::prelude::*;

use crate::processor::{LINE_BYTES, prefetch};
use crate::transpose::MAX_LANES;

/// One dense run of memory, or none.
pub(super) struct FetchRun(pub Option<*const u8>);

impl FetchRun {
    /// Fetches its next `bytes`.
    #[inline(always)]
    pub fn advance(&mut self, bytes: usize) {
        let Some(address) = &mut self.0 else { return };
        for line in 0..bytes.div_ceil(LINE_BYTES) {
            prefetch(address.wrapping_add(line * LINE_BYTES));
        }
        *address = address.wrapping_add(bytes);
    }
}

/// At this pace, the fetches for f32 at K = V = 128 last for most of a chunk's products.
const LINES_AT_ONCE: usize = 4;
const CAPACITY: usize = 12;

/// Rows that lie too far apart for the hardware prefetcher, as one head's tokens do. What does not
/// fit is left out.
pub(super) struct FetchQueue {
    runs: [Rows; CAPACITY],
    len: usize,
    /// The run that is being fetched, and the lines of its first row that have been.
    current: usize,
    lines_done: usize,
}

#[derive(Clone, Copy)]
struct Rows {
    first: *const u8,
    stride_bytes: usize,
    count: usize,
    lines: usize,
    /// The lines that are fetched together.
    lines_per_step: usize,
}

impl Default for FetchQueue {
    fn default() -> Self {
        let none = Rows {
            first: std::ptr::null(),
            stride_bytes: 0,
            count: 0,
            lines: 0,
            lines_per_step: 0,
        };
        Self { runs: [none; CAPACITY], len: 0, current: 0, lines_done: 0 }
    }
}

impl FetchQueue {
    /// Adds `count` rows of `bytes` each, which are `stride_bytes` apart. Neither number is 0.
    pub fn push(&mut self, first: *const u8, bytes: usize, stride_bytes: usize, count: usize) {
        let lines = (first.addr() % LINE_BYTES + bytes).div_ceil(LINE_BYTES);
        // Each row's first prefetch misses the TLB. Those misses overlap only if they are issued together.
        (0..count).for_each(|row| prefetch(first.wrapping_add(row * stride_bytes)));
        if lines > 1 && self.len < CAPACITY {
            let lines_per_step = lines.div_ceil((lines / LINES_AT_ONCE).max(1));
            self.runs[self.len] = Rows { first, stride_bytes, count, lines, lines_per_step };
            self.len += 1;
        }
    }

    /// Fetches a few lines.
    #[inline(always)]
    pub fn advance(&mut self) {
        let Some(rows) = self.runs[..self.len].get_mut(self.current) else { return };
        let lines = rows.lines_per_step.min(rows.lines - self.lines_done);
        for line in (0..2 * LINES_AT_ONCE).take_while(|&line| line < lines) {
            prefetch(rows.first.wrapping_add((self.lines_done + line) * LINE_BYTES));
        }
        self.lines_done += lines;
        if self.lines_done == rows.lines {
            (rows.first, rows.count) = (rows.first.wrapping_add(rows.stride_bytes), rows.count - 1);
            (self.current, self.lines_done) = (self.current + usize::from(rows.count == 0), 0);
        }
    }
}

/// Prefetches after one tile of a product with the state. With AVX-512 there are so few tiles that
/// one step of the queue after each would leave most of it unfetched.
#[inline(always)]
pub(super) fn prefetch_between_tiles<S: Simd>(queue: &mut FetchQueue) {
    for _ in 0..if S::f32s::LEN == MAX_LANES { 6 } else { 1 } {
        queue.advance();
    }
}
