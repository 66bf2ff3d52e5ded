//! Barriers, and the asynchronous work that is in flight: copies and `wgmma` products.

use super::clock::{Clock, Stamp};
use super::spaces::Place;

/// One of a block's sixteen barriers.
#[derive(Default)]
pub struct Barrier {
    /// The warps that a phase takes, or none for all that have not ended.
    pub expected: Option<u32>,
    pub arrived: u32,
    pub waiting: Vec<usize>,
    pub clock: Clock,
}

pub struct Mbarrier {
    pub place: Place,
    pub arrivals: u32,
    /// The number of phases that have ended, and what the current one still lacks.
    pub phase: u32,
    pub missing_arrivals: u32,
    pub missing_bytes: i64,
    pub has_waiters: bool,
    /// What has happened before the current phase's end, and before the last one's.
    pub current: Clock,
    pub ended: Clock,
}

/// A copy in flight. Its target holds poison.
pub struct Transfer {
    pub barrier: usize,
    pub target: Place,
    pub data: Vec<u8>,
    pub write: Stamp,
}

/// A `cp.async` in flight.
pub struct ThreadCopy {
    pub target: Place,
    pub data: [u8; 16],
    pub write: Stamp,
}

/// A TMA store that has not yet read shared memory.
pub struct Store {
    pub source: Place,
    pub bytes: usize,
    pub read: Stamp,
}

/// A product in flight.
pub struct Product {
    pub accumulators: [*mut f32; 32],
    /// By groups of 8 columns. Empty once a later product has taken over the accumulators.
    pub sums: Vec<[[f32; 8]; 16]>,
    pub read: Stamp,
}
