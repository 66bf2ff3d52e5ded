//! Finds races in shared memory by vector clocks, whatever order the threads happened to run in.
//!
//! An access is stamped with an agent and that agent's time. It has happened before a warp's next
//! instruction if the warp's clock has reached that time, which only synchronisation brings about.
//! Lanes share their warp's clock, and race with each other if their stamps have the same time.
//! Every word remembers its last write, but 16 bytes only four of their reads. Both shortcuts can
//! hide a race, and neither can invent one.

use super::clock::{Agent, Caller, Granule, Kind, Stamp, WHOLE_WARP, granules};
use super::outcome::Outcome;
use super::spaces::Place;
use super::state::Cluster;

impl Cluster {
    /// An access that the caller makes now.
    #[inline]
    pub fn stamp(&self, kind: Kind) -> Stamp {
        let Caller { warp, lane, site } = self.caller;
        let agent = Agent::warp(warp);
        let time = self.warps[warp].clock.get(agent);
        Stamp { time, site, agent, bytes: 0, warp: warp as u16, lane: lane as u8, kind }
    }

    /// Whether an access in this cluster may come after the caller's.
    #[inline(always)]
    pub fn is_unordered(&self, earlier: &Stamp, access: &Stamp) -> bool {
        let known = self.warps[self.caller.warp].clock.get(earlier.agent);
        if earlier.time > known {
            return earlier.kind != Kind::Atomic || access.kind != Kind::Atomic;
        }
        // Lanes that all write one place usually write one value.
        (earlier.agent, earlier.time) == (Agent::warp(self.caller.warp), known)
            && earlier.lane != access.lane
            && earlier.lane.max(access.lane) != WHOLE_WARP
            && earlier.kind.writes() != access.kind.writes()
    }

    /// Checks that every conflicting access has happened before the caller's, and records that.
    #[inline(always)]
    pub fn touch(&mut self, place: Place, bytes: usize, access: Stamp) -> Outcome {
        let is_unordered = |earlier: &Stamp| self.is_unordered(earlier, &access);
        let is_unfenced = |write: &Stamp| {
            let fenced_by = |warp: usize| self.warps[warp].fenced.get(write.agent) >= write.time;
            matches!(access.kind, Kind::WgmmaRead | Kind::TmaRead)
                && !matches!(write.kind, Kind::TmaWrite | Kind::Send)
                && !fenced_by(write.warp.into())
                && !fenced_by(self.caller.warp)
        };
        let history = &self.blocks[place.rank].shared.history;
        for (index, mask) in granules(place.offset, bytes) {
            let Granule { writes, reads } = &history[index];
            let place = Place { offset: 16 * index + mask.trailing_zeros() as usize, ..place };
            for write in writes.iter().filter(|write| write.bytes & mask != 0) {
                if is_unordered(write) {
                    return Err(self.describe_shared_conflict("race", place, access, *write));
                }
                if is_unfenced(write) {
                    let what = "missing async_proxy_fence";
                    return Err(self.describe_shared_conflict(what, place, access, *write));
                }
            }
            if access.kind.writes()
                && let Some(read) = reads.iter().find(|x| x.bytes & mask != 0 && is_unordered(x))
            {
                return Err(self.describe_shared_conflict("race", place, access, *read));
            }
        }
        self.record(place, bytes, access);
        Ok(())
    }

    /// Records an access unchecked, as when one that was in flight completes.
    #[inline(always)]
    pub fn record(&mut self, place: Place, bytes: usize, access: Stamp) {
        let history = &mut self.blocks[place.rank].shared.history;
        for (index, mask) in granules(place.offset, bytes) {
            let granule = &mut history[index];
            if access.kind.writes() {
                for (word, write) in granule.writes.iter_mut().enumerate() {
                    let bytes = mask & 0xf << (4 * word);
                    if bytes != 0 {
                        *write = Stamp { bytes, ..access };
                    }
                }
            } else {
                // Granules hash a reader to different slots, so a tile as a whole remembers every reader.
                let mixed = (index as u32 + 1).wrapping_mul(0x9e37_79b9);
                let slot = mixed.wrapping_mul(2 * u32::from(access.agent.0) + 1) >> 30;
                let slot = (slot + mask.trailing_zeros() / 4) % 4;
                granule.reads[slot as usize] = Stamp { bytes: mask, ..access };
            }
        }
    }

    #[cold]
    #[inline(never)]
    fn describe_shared_conflict(
        &self,
        what: &str,
        place: Place,
        now: Stamp,
        earlier: Stamp,
    ) -> String {
        let what = format!("{what} at {}", self.describe_place(place));
        self.describe_conflict(&what, now, earlier, self.first_block)
    }

    /// Starts a new time for the caller's warp, so that what it does next is not yet published.
    pub fn tick(&mut self) {
        let agent = Agent::warp(self.caller.warp);
        self.warp().clock.tick(agent);
    }

    pub fn async_proxy_fence(&mut self) -> Outcome {
        let warp = self.warp();
        warp.fenced.join(&warp.clock);
        self.tick();
        Ok(())
    }
}
