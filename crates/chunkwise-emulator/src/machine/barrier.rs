//! A block's sixteen barriers and the cluster's one. They count whole warps.

use super::outcome::{Outcome, ensure};
use super::state::{ALL_LANES, Arrivals, Cluster, Collective, Wait};
use super::units::Barrier;

impl Cluster {
    pub fn sync_block(&mut self) -> Outcome {
        static SYNC: Collective = Collective {
            name: "__syncthreads",
            whole_warp: false,
            execute: |cluster, Arrivals { lanes, .. }| cluster.arrive(0, None, lanes),
        };
        self.gather(&SYNC, ALL_LANES, 0, [0; 3])
    }

    pub fn named_barrier(&mut self, id: u32, threads: u32, wait: bool) -> Outcome {
        static NAMED: Collective = Collective {
            name: "a named barrier",
            whole_warp: false,
            execute: |cluster, Arrivals { lanes, uniform: [id, threads, wait], .. }| {
                cluster.arrive(id as usize, Some(threads / 32), if wait == 1 { lanes } else { 0 })
            },
        };
        ensure!((1..16).contains(&id), "there is no named barrier {id}");
        ensure!(threads > 0 && threads.is_multiple_of(32), "{threads} threads are not whole warps");
        self.gather(&NAMED, ALL_LANES, 0, [id, threads, wait.into()])
    }

    fn arrive(&mut self, id: usize, expected: Option<u32>, waiting_lanes: u32) -> Outcome {
        let warp = &self.warps[self.caller.warp];
        let barrier = &mut self.blocks[warp.rank].barriers[id];
        let agrees = barrier.arrived == 0 || barrier.expected == expected;
        ensure!(agrees, "warps disagree on how many threads barrier {id} takes");
        barrier.expected = expected;
        barrier.arrived += 1;
        barrier.clock.join(&warp.clock);
        if waiting_lanes != 0 {
            barrier.waiting.push(self.caller.warp);
            self.stop(waiting_lanes, Wait::Barrier(id));
        }
        self.release_if_complete(id);
        Ok(())
    }

    fn release_if_complete(&mut self, id: usize) {
        let block = self.block();
        let barrier = &mut block.barriers[id];
        if barrier.arrived < barrier.expected.unwrap_or(block.live_warps) {
            return;
        }
        let Barrier { waiting, clock, .. } = std::mem::take(barrier);
        for warp in waiting {
            self.warps[warp].clock.join(&clock);
            self.wake(warp..warp + 1, Wait::Barrier(id));
        }
    }

    /// The barriers of a whole block or cluster do not wait for the caller's warp, which has ended.
    pub fn leave_barriers(&mut self) {
        let warp = &self.warps[self.caller.warp];
        self.blocks[warp.rank].barriers[0].clock.join(&warp.clock);
        self.release_if_complete(0);
        self.release_cluster_if_complete();
    }

    /// It is relaxed, so no clock passes through it.
    pub fn cluster_arrive(&mut self) -> Outcome {
        static ARRIVE: Collective = Collective {
            name: "cluster_arrive",
            whole_warp: false,
            execute: |cluster, _| {
                let phase = cluster.barrier_phase;
                let earlier = cluster.warp().cluster_phase.replace(phase);
                ensure!(earlier.is_none(), "cluster_arrive comes twice with no cluster_wait");
                cluster.release_cluster_if_complete();
                Ok(())
            },
        };
        self.gather(&ARRIVE, ALL_LANES, 0, [0; 3])
    }

    pub fn cluster_wait(&mut self) -> Outcome {
        static WAIT: Collective = Collective {
            name: "cluster_wait",
            whole_warp: false,
            execute: |cluster, Arrivals { lanes, .. }| {
                let current = cluster.barrier_phase;
                match cluster.warp().cluster_phase {
                    None => return Err("cluster_wait comes with no cluster_arrive".into()),
                    Some(phase) if phase == current => cluster.stop(lanes, Wait::Cluster),
                    Some(_) => cluster.warp().cluster_phase = None,
                }
                Ok(())
            },
        };
        self.gather(&WAIT, ALL_LANES, 0, [0; 3])
    }

    fn release_cluster_if_complete(&mut self) {
        let phase = Some(self.barrier_phase);
        if self.warps.iter().all(|warp| warp.live == 0 || warp.cluster_phase == phase) {
            self.barrier_phase += 1;
            for warp in 0..self.warps.len() {
                if self.wake(warp..warp + 1, Wait::Cluster) {
                    self.warps[warp].cluster_phase = None;
                }
            }
        }
    }
}
