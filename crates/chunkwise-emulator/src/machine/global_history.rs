//! A launch's record of the accesses to global memory, which `global_race` checks against.

use std::collections::{BTreeMap, HashMap};

use super::clock::{Clock, Stamp};

const PAGE_GRANULES: usize = 64;

/// What has happened before some point, for each cluster by its first block.
#[derive(Default)]
pub struct Clocks(pub BTreeMap<u32, Clock>);

impl Clocks {
    pub fn join(&mut self, other: &Self) {
        for (&cluster, clock) in &other.0 {
            self.0.entry(cluster).or_default().join(clock);
        }
    }
}

#[derive(Clone, Copy, Default)]
pub struct Mark {
    pub first_block: u32,
    pub stamp: Stamp,
}

#[derive(Clone, Copy, Default)]
pub struct Granule {
    pub write: Mark,
    pub reads: [Mark; 2],
}

/// A launch's accesses to global memory.
#[derive(Default)]
pub struct GlobalHistory {
    pub ignores_races: bool,
    pages: Vec<Box<[Granule]>>,
    /// From a page's number to its index, and the same for some that were used lately.
    indices: HashMap<usize, usize>,
    recent: [(usize, usize); 32],
    /// What was released at each address.
    pub released: HashMap<usize, Clocks>,
}

impl GlobalHistory {
    pub fn new(ignores_races: bool) -> Self {
        Self { ignores_races, ..Self::default() }
    }

    #[inline]
    pub fn granule(&mut self, number: usize) -> &mut Granule {
        let page = number / PAGE_GRANULES;
        let recent = &mut self.recent[page % 32];
        if recent.0 != page {
            let index = self.indices.entry(page).or_insert_with(|| {
                self.pages.push(Box::new([Granule::default(); PAGE_GRANULES]));
                self.pages.len() - 1
            });
            *recent = (page, *index);
        }
        &mut self.pages[recent.1][number % PAGE_GRANULES]
    }
}
