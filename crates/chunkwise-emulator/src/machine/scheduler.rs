//! Chooses what runs next.
//!
//! The ready warp of the highest priority always runs, so it gets as far ahead of the others as the
//! kernel lets it. Its lanes run one after another, each until it must wait.
//!
//! | Seed modulo 8 | Blocks, warps and lanes | A bulk copy lands when |
//! |---|---|---|
//! | 0 | last to first | nothing can run |
//! | 1 | first to last | a thread waits for it |
//! | 2 | last to first | a thread waits for it |
//! | 3 | first to last | nothing can run |
//! | 4 to 7 | at random, drawn again now and then | as for 0 to 3 |

use std::rc::Rc;

use fastrand::Rng;

use super::clock::Caller;
use super::fiber::Fiber;
use super::outcome::Outcome;
use super::state::{Cluster, Grid, Wait};

/// Clusters that a random order keeps running side by side, unless they wait for more.
const SIDE_BY_SIDE: usize = 3;

#[derive(Clone, Copy, PartialEq)]
enum Order {
    Forward,
    Backward,
    Random,
}

struct Resident {
    cluster: Cluster,
    fibers: Vec<[Fiber; 32]>,
    priorities: Vec<u64>,
}

struct Scheduler {
    grid: Rc<Grid>,
    order: Order,
    latest_transfers: bool,
    random: Rng,
    /// The clusters that have not started, the next one last.
    queued: Vec<u32>,
    residents: Vec<Resident>,
}

/// Runs every block to its end, or until the first fault.
pub fn run(grid: Grid, seed: u64) -> Outcome {
    let order = [Order::Backward, Order::Forward, Order::Backward, Order::Forward];
    let order = order.get(seed as usize % 8).copied().unwrap_or(Order::Random);
    let mut random = Rng::with_seed(seed);
    let mut queued: Vec<u32> = (0..grid.launch.blocks / grid.launch.cluster).collect();
    match order {
        Order::Forward => queued.reverse(),
        Order::Backward => (),
        Order::Random => random.shuffle(&mut queued),
    }
    let (grid, latest_transfers) = (Rc::new(grid), matches!(seed % 4, 0 | 3));
    Scheduler { grid, order, latest_transfers, random, queued, residents: Vec::new() }.run()
}

impl Scheduler {
    fn run(&mut self) -> Outcome {
        loop {
            let wanted = if self.order == Order::Random { SIDE_BY_SIDE } else { 1 };
            while self.residents.len() < wanted && self.admit() {}
            if self.residents.is_empty() {
                return Ok(());
            }
            match self.choose() {
                Some((resident, warp)) => self.run_warp(resident, warp)?,
                None => self.unblock()?,
            }
        }
    }

    /// Starts a cluster, if there is one and the GPU is sure to have room for it.
    fn admit(&mut self) -> bool {
        let Grid { facts, launch, program, .. } = &*self.grid;
        let by_shared = (facts.shared_bytes + 1024) / (launch.shared_bytes + 1024);
        let blocks = facts.sm_count * program.bounds.blocks.min(by_shared);
        if self.residents.len() >= (blocks / launch.cluster).max(1) as usize {
            return false;
        }
        let Some(index) = self.queued.pop() else { return false };
        let cluster = Cluster::new(self.grid.clone(), index, self.latest_transfers);
        let warps = cluster.warps.len() as u64;
        let priority = |warp| match self.order {
            Order::Forward => warps - warp,
            Order::Backward => warp,
            Order::Random => self.random.u64(..),
        };
        let priorities = (0..warps).map(priority).collect();
        let fibers = (0..warps).map(|_| Default::default()).collect();
        self.residents.push(Resident { cluster, fibers, priorities });
        true
    }

    fn choose(&mut self) -> Option<(usize, usize)> {
        let mut best = None;
        for (index, resident) in self.residents.iter_mut().enumerate() {
            resident.cluster.poll_flags();
            let warps = resident.cluster.warps.iter().zip(&resident.priorities).enumerate();
            let ready = warps.filter(|(_, (warp, _))| warp.ready != 0);
            let top = ready.map(|(warp, (_, &priority))| (priority, warp)).max();
            // In a fixed order an older cluster goes first, so a waiter runs once its flag is set.
            let rank =
                |priority| if self.order == Order::Random { priority } else { !index as u64 };
            best = best.max(top.map(|(priority, warp)| (rank(priority), index, warp)));
        }
        best.map(|(_, resident, warp)| (resident, warp))
    }

    fn run_warp(&mut self, index: usize, warp: usize) -> Outcome {
        let Resident { cluster, fibers, priorities } = &mut self.residents[index];
        let flips = match self.order {
            Order::Forward => 0,
            Order::Backward => 31,
            Order::Random => self.random.usize(..32),
        };
        cluster.reschedule = false;
        while cluster.warps[warp].ready != 0 && !cluster.reschedule {
            for lane in (0..32).map(|lane| lane ^ flips) {
                if cluster.warps[warp].ready >> lane & 1 == 0 {
                    continue;
                }
                cluster.caller = Caller { warp, lane, ..cluster.caller };
                cluster.block().started = true;
                if fibers[warp][lane].resume(cluster) {
                    cluster.fault = cluster.end_thread().err();
                    cluster.pause = false;
                }
                if let Some(fault) = cluster.fault.take() {
                    return Err(format!("{fault}\n  by {}", cluster.describe(cluster.caller)));
                }
                // Lanes start each stretch between collective instructions in the same order.
                if cluster.warps[warp].ready >> lane & 1 == 1 && !cluster.reschedule {
                    break;
                }
            }
        }
        if self.order == Order::Random && self.random.u8(..16) == 0 {
            priorities[warp] = self.random.u64(..);
        }
        if cluster.blocks.iter().all(|block| block.live_warps == 0) {
            self.residents.remove(index).cluster.finish_stores();
        }
        Ok(())
    }

    /// When no thread is ready, takes the smallest step that may unblock one.
    fn unblock(&mut self) -> Outcome {
        for Resident { cluster, .. } in &mut self.residents {
            if cluster.complete_a_transfer(&mut self.random) {
                return Ok(());
            }
        }
        let mut woken = false;
        for Resident { cluster, .. } in &mut self.residents {
            woken |= cluster.wake(0..cluster.warps.len(), Wait::Turn);
        }
        if self.admit() || woken {
            return Ok(());
        }
        let mut report = String::from("deadlock: every thread waits");
        if !self.queued.is_empty() {
            let blocks = self.queued.len() as u32 * self.grid.launch.cluster;
            report += &format!(", and there is no room for the other {blocks} blocks");
        }
        let waits = self.residents.iter().flat_map(|resident| resident.cluster.describe_waits());
        Err(waits.take(24).fold(report, |report, line| report + "\n  " + &line))
    }
}
