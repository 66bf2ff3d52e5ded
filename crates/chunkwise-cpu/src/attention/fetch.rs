//! Prefetching that is spread over the arithmetic. In a burst it would fill the processor's queue of
//! cache misses, and stall it just as the loads would have.

use crate::processor::{LINE_BYTES, prefetch};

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
const CAPACITY: usize = 256;

/// Rows that lie too far apart for the processor to foresee, as one head's tokens do. What does not
/// fit is left out.
pub(super) struct FetchQueue {
    /// An address and a count of lines.
    pieces: [(*const u8, usize); CAPACITY],
    len: usize,
    done: usize,
}

impl Default for FetchQueue {
    fn default() -> Self {
        Self { pieces: [(std::ptr::null(), 0); CAPACITY], len: 0, done: 0 }
    }
}

impl FetchQueue {
    /// Adds `count` rows of `bytes` each, which are `stride_bytes` apart.
    pub fn push(&mut self, first: *const u8, bytes: usize, stride_bytes: usize, count: usize) {
        let lines = (first.addr() % LINE_BYTES + bytes).div_ceil(LINE_BYTES);
        let each = lines.div_ceil((lines / LINES_AT_ONCE).max(1));
        for row in 0..count {
            // A prefetch waits for its page's address, and those waits overlap only when together.
            prefetch(first.wrapping_add(row * stride_bytes));
            let mut line = 0;
            while line < lines && self.len < CAPACITY {
                let address = first.wrapping_add(row * stride_bytes + line * LINE_BYTES);
                self.pieces[self.len] = (address, each.min(lines - line));
                (self.len, line) = (self.len + 1, line + each);
            }
        }
    }

    /// Fetches a few lines.
    #[inline(always)]
    pub fn advance(&mut self) {
        if self.done < self.len {
            let (address, lines) = self.pieces[self.done % CAPACITY];
            for line in (0..2 * LINES_AT_ONCE).take_while(|&line| line < lines) {
                prefetch(address.wrapping_add(line * LINE_BYTES));
            }
            self.done += 1;
        }
    }
}
