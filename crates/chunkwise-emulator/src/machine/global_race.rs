//! Finds a read and a write of global memory, in one launch, that nothing orders.
//!
//! Clusters learn each other's clocks through flags and atomics, and all of a cluster knows what
//! one of its threads has learnt. 16 bytes remember their last write and their first and last read.
//! Two writes never count as a race, since offsets that overlap may cause them.

use super::clock::{Agent, Stamp, granules};
use super::global_history::{Granule, Mark};
use super::outcome::Outcome;
use super::state::Cluster;

impl Cluster {
    /// Checks the caller's access for its bounds and for races, and records it.
    #[inline(always)]
    pub fn touch_global(&self, address: usize, bytes: usize, access: Stamp) -> Outcome {
        self.check_global(address, bytes, access.kind)?;
        let mut history = self.grid.history.borrow_mut();
        if history.ignores_races {
            return Ok(());
        }
        for (number, mask) in granules(address, bytes) {
            let Granule { write, reads } = history.granule(number);
            let mut mark = Mark { first_block: self.first_block, stamp: access };
            mark.stamp.bytes = mask;
            if access.kind.writes() {
                reads.iter().try_for_each(|read| self.check_order(read, &mark, number))?;
                *write = mark;
            } else {
                self.check_order(write, &mark, number)?;
                reads[usize::from(reads[0].stamp.bytes != 0)] = mark;
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn check_order(&self, earlier: &Mark, now: &Mark, granule: usize) -> Outcome {
        let Mark { first_block, stamp } = *earlier;
        let common = stamp.bytes & now.stamp.bytes;
        let is_unordered = || {
            if first_block == self.first_block {
                return self.is_unordered(&stamp, &now.stamp);
            }
            self.known.0.get(&first_block).is_none_or(|clock| clock.get(stamp.agent) < stamp.time)
        };
        if common == 0 || !is_unordered() {
            return Ok(());
        }
        let place = self.grid.tensors.describe(16 * granule + common.trailing_zeros() as usize);
        Err(self.describe_conflict(&format!("race {place}"), now.stamp, stamp, first_block))
    }

    /// Hands all that has happened before the caller's next instruction to whoever acquires `flag`.
    pub fn release(&mut self, flag: usize) {
        let mut history = self.grid.history.borrow_mut();
        let released = history.released.entry(flag).or_default();
        let clock = &mut self.warps[self.caller.warp].clock;
        released.join(&self.known);
        released.0.entry(self.first_block).or_default().join(clock);
        clock.tick(Agent::warp(self.caller.warp));
    }

    pub fn acquire(&mut self, flag: usize, warp: usize) {
        if let Some(released) = self.grid.history.borrow().released.get(&flag) {
            self.known.join(released);
            if let Some(own) = released.0.get(&self.first_block) {
                self.warps[warp].clock.join(own);
            }
        }
    }
}
