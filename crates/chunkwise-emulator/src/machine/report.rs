//! Describing threads, addresses and waits in a fault's message.

use super::clock::{Caller, IN_FLIGHT, Stamp};
use super::spaces::Place;
use super::state::{Cluster, Wait, lanes_of};

impl Cluster {
    fn block_number(&self, rank: usize) -> usize {
        self.first_block as usize + rank
    }

    pub fn describe(&self, caller: Caller) -> String {
        self.describe_in(self.first_block, caller)
    }

    /// A thread of the cluster that starts at `first_block`.
    fn describe_in(&self, first_block: u32, Caller { warp, lane, site }: Caller) -> String {
        let (block, warp) =
            (first_block as usize + self.warps[warp].rank, self.warp_in_block(warp));
        let line = self.grid.program.locate(site);
        format!("thread {} (warp {warp}) of block {block} at {line}", 32 * warp + lane)
    }

    /// The caller's access, and an earlier one by the cluster that starts at `first_block`.
    #[cold]
    pub fn describe_conflict(
        &self,
        what: &str,
        now: Stamp,
        earlier: Stamp,
        first_block: u32,
    ) -> String {
        let state = if earlier.time == IN_FLIGHT { ", still in flight" } else { "" };
        let (kind, thread) = (earlier.kind.name(), self.describe_in(first_block, earlier.caller()));
        format!("{what}\n  earlier: a {kind}{state}\n  by {thread}\n  now: a {}", now.kind.name())
    }

    pub fn describe_place(&self, place: Place) -> String {
        format!("byte {} of block {}'s shared memory", place.offset, self.block_number(place.rank))
    }

    pub fn describe_mbarrier(&self, index: usize) -> String {
        let barrier = &self.mbarriers[index];
        format!(
            "the mbarrier at {}, whose phase {} lacks {} of {} arrivals and {} bytes",
            self.describe_place(barrier.place),
            barrier.phase,
            barrier.missing_arrivals,
            barrier.arrivals,
            barrier.missing_bytes
        )
    }

    fn describe_wait(&self, rank: usize, wait: Wait) -> String {
        let block = &self.blocks[rank];
        match wait {
            Wait::Start | Wait::Turn => "their turn".into(),
            Wait::Lanes(instruction, mask) => format!("lanes {mask:#x} at {}", instruction.name),
            Wait::Barrier(id) => {
                let barrier = &block.barriers[id];
                let expected = barrier.expected.unwrap_or(block.live_warps);
                let name = if id == 0 { "__syncthreads".into() } else { format!("barrier {id}") };
                format!("{name}, which has {} of {} threads", 32 * barrier.arrived, 32 * expected)
            }
            Wait::Cluster => "the cluster's barrier".into(),
            Wait::Mbarrier(index) => self.describe_mbarrier(index),
            Wait::Flag(flag, least) => {
                format!("the flag {} to reach {least}", self.grid.tensors.describe(flag))
            }
            Wait::Registers(wanted) => {
                format!("{wanted} registers, with {} a thread free", block.free_registers / 4)
            }
        }
    }

    /// A line for each run of threads that wait for the same thing at the same place.
    pub fn describe_waits(&self) -> impl Iterator<Item = String> {
        let mut threads = Vec::new();
        for (index, warp) in self.warps.iter().enumerate() {
            for lane in lanes_of(warp.live) {
                let (thread, number) = (&warp.threads[lane], 32 * self.warp_in_block(index) + lane);
                threads.push((number, (warp.rank, thread.wait, thread.site)));
            }
        }
        let runs = threads.chunk_by(|a, b| a.1 == b.1).map(|run| (run[0], run[run.len() - 1].0));
        runs.collect::<Vec<_>>().into_iter().map(|((first, (rank, wait, site)), last)| {
            format!(
                "threads {first} to {last} of block {} at {}\n    wait for {}",
                self.block_number(rank),
                self.grid.program.locate(site),
                self.describe_wait(rank, wait)
            )
        })
    }
}
