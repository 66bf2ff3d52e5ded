//! The two address spaces: the tensors in global memory, and a block's shared memory.

use std::cell::Cell;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::clock::Granule;

/// NaN in every float type, and -1 as an index.
pub const POISON: u8 = 0xff;

/// The address of a block's first byte in instructions. CUDA keeps the bytes below for itself.
pub const SHARED_START: usize = 1024;

/// The global memory that kernels may touch.
pub struct Tensors {
    ranges: Vec<Range<usize>>,
    last_used: Cell<usize>,
}

impl Tensors {
    pub fn new(ranges: Vec<Range<usize>>) -> Self {
        Self { ranges, last_used: Cell::new(0) }
    }

    /// Whether one tensor has all of these bytes.
    #[inline]
    pub fn hold(&self, address: usize, bytes: usize) -> bool {
        let holds = |range: &Range<usize>| within(range, address, bytes);
        self.ranges.get(self.last_used.get()).is_some_and(holds)
            || self.ranges.iter().position(holds).map(|index| self.last_used.set(index)).is_some()
    }

    /// Where an address is, from the nearest tensor.
    pub fn describe(&self, address: usize) -> String {
        let distance =
            |range: &&Range<usize>| address.abs_diff(address.clamp(range.start, range.end));
        match self.ranges.iter().min_by_key(distance).filter(|range| distance(range) < 1 << 24) {
            Some(range) => {
                let offset = address.wrapping_sub(range.start) as isize;
                format!("at byte {offset} of a tensor of {} bytes", range.len())
            }
            None => format!("at {address:#x}, near no tensor"),
        }
    }
}

pub fn within(range: &Range<usize>, address: usize, bytes: usize) -> bool {
    range.start <= address && address.saturating_add(bytes) <= range.end
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(1024))]
pub struct Page([u8; 1024]);

/// A block's shared memory.
pub struct SharedMemory {
    pub pages: Vec<Page>,
    pub addresses: Range<usize>,
    pub history: Vec<Granule>,
}

impl SharedMemory {
    pub fn new(bytes: usize) -> Self {
        let mut pages = vec![Page([POISON; 1024]); bytes / 1024 + 1];
        let start = pages.as_mut_ptr().expose_provenance();
        let history = vec![Granule::default(); bytes.div_ceil(16)];
        Self { pages, addresses: start..start + bytes, history }
    }

    pub fn len(&self) -> usize {
        self.addresses.len()
    }
}

/// A byte of a cluster's shared memory.
#[derive(Clone, Copy, PartialEq)]
pub struct Place {
    pub rank: usize,
    pub offset: usize,
}
