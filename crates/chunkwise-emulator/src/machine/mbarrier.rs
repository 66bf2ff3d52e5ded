//! Mbarriers, and the copies into shared memory that complete on them.

use std::ptr::with_exposed_provenance;
use std::slice;

use fastrand::Rng;

use super::clock::{Agent, Clock, Kind};
use super::outcome::{Outcome, ensure};
use super::spaces::{POISON, Place};
use super::state::{Cluster, Wait};
use super::units::{Mbarrier, Transfer};

/// Marks the 8 bytes of an initialised mbarrier, whose low half is its index in the cluster.
const MAGIC: u64 = 0x7fc0_ba55 << 32;

/// The bound on a phase's arrivals, and on its bytes either way.
const MAX_COUNT: u32 = (1 << 20) - 1;

impl Cluster {
    pub fn mbarrier_init(&mut self, barrier: usize, arrivals: u32) -> Outcome {
        ensure!((1..=MAX_COUNT).contains(&arrivals), "an mbarrier cannot take {arrivals} arrivals");
        let place = self.check_shared(barrier, 8, 8)?;
        self.touch(place, 8, self.stamp(Kind::Write))?;
        let mark = MAGIC | self.mbarriers.len() as u64;
        self.shared(place, 8).copy_from_slice(&mark.to_ne_bytes());
        self.mbarriers.push(Mbarrier {
            place,
            arrivals,
            phase: 0,
            missing_arrivals: arrivals,
            missing_bytes: 0,
            has_waiters: false,
            current: Clock::default(),
            ended: Clock::default(),
        });
        Ok(())
    }

    /// The index of the mbarrier that is at `address` in the caller's block, in block `rank`.
    pub fn find_mbarrier(&mut self, address: usize, rank: usize) -> Outcome<usize> {
        let place = self.in_block(self.check_shared(address, 8, 8)?, rank)?;
        let index = (bytemuck::pod_read_unaligned::<u64>(self.shared(place, 8)) ^ MAGIC) as usize;
        ensure!(
            self.mbarriers.get(index).is_some_and(|barrier| barrier.place == place),
            "the mbarrier at {} is not initialised, or was overwritten",
            self.describe_place(place)
        );
        Ok(index)
    }

    pub fn mbarrier_arrive(&mut self, barrier: usize, expected_bytes: u32) -> Outcome {
        let index = self.find_mbarrier(barrier, self.rank())?;
        self.arrive_at(index, expected_bytes)
    }

    pub fn cluster_mbarrier_arrive(
        &mut self,
        barrier: usize,
        expected_bytes: u32,
        rank: u32,
    ) -> Outcome {
        let index = self.find_mbarrier(barrier, rank as usize)?;
        self.arrive_at(index, expected_bytes)
    }

    fn arrive_at(&mut self, index: usize, expected_bytes: u32) -> Outcome {
        ensure!(expected_bytes <= MAX_COUNT, "an mbarrier cannot expect {expected_bytes} bytes");
        let has_room = self.mbarriers[index].missing_arrivals > 0;
        ensure!(has_room, "one arrival too many at {}", self.describe_mbarrier(index));
        self.publish(index);
        let barrier = &mut self.mbarriers[index];
        barrier.missing_arrivals -= 1;
        barrier.missing_bytes += i64::from(expected_bytes);
        self.end_phase_if_complete(index);
        self.serve_waiters(index);
        Ok(())
    }

    /// Orders what the caller has done before the end of the current phase.
    fn publish(&mut self, index: usize) {
        self.mbarriers[index].current.join(&self.warps[self.caller.warp].clock);
        self.tick();
    }

    fn end_phase_if_complete(&mut self, index: usize) {
        let barrier = &mut self.mbarriers[index];
        if (barrier.missing_arrivals, barrier.missing_bytes) != (0, 0) {
            return;
        }
        barrier.phase += 1;
        barrier.missing_arrivals = barrier.arrivals;
        barrier.current.set(Agent::mbarrier(index), barrier.phase);
        barrier.ended.join(&barrier.current);
        if std::mem::take(&mut barrier.has_waiters) {
            let warps = self.blocks[barrier.place.rank].warps.clone();
            self.wake(warps, Wait::Mbarrier(index));
        }
    }

    /// The parity of the current phase.
    pub fn mbarrier_parity(&mut self, barrier: usize) -> Outcome<u32> {
        let index = self.find_mbarrier(barrier, self.rank())?;
        Ok(self.mbarriers[index].phase % 2)
    }

    /// Tells whether the phase of that parity has ended. If not, the caller is to ask again.
    pub fn mbarrier_try_wait(&mut self, barrier: usize, parity: u32) -> Outcome<bool> {
        ensure!(parity < 2, "a parity is 0 or 1, not {parity}");
        let index = self.find_mbarrier(barrier, self.rank())?;
        let barrier = &mut self.mbarriers[index];
        if barrier.phase % 2 == parity {
            barrier.has_waiters = true;
            self.stop(1 << self.caller.lane, Wait::Mbarrier(index));
            self.serve_waiters(index);
            return Ok(false);
        }
        let clock = &mut self.warps[self.caller.warp].clock;
        if clock.get(Agent::mbarrier(index)) < barrier.phase {
            clock.join(&barrier.ended);
        }
        Ok(true)
    }

    pub fn cluster_send(
        &mut self,
        place: usize,
        value: usize,
        bytes: u32,
        barrier: usize,
        rank: u32,
    ) -> Outcome {
        ensure!(self.blocks.len() > 1, "cluster_send is an illegal instruction without a cluster");
        let bytes = bytes as usize;
        // SAFETY: the stand-ins pass the address and the size of their own argument.
        let value = unsafe { slice::from_raw_parts(with_exposed_provenance(value), bytes) };
        let target = self.in_block(self.check_shared(place, bytes, bytes)?, rank as usize)?;
        let barrier = self.find_mbarrier(barrier, target.rank)?;
        self.publish(barrier);
        self.start_transfer(target, value.into(), barrier, Kind::Send)
    }

    pub fn cluster_copy(
        &mut self,
        target: usize,
        source: usize,
        bytes: u32,
        barrier: usize,
        rank: u32,
    ) -> Outcome {
        ensure!(self.blocks.len() > 1, "cluster_copy is an illegal instruction without a cluster");
        ensure!(bytes.is_multiple_of(16), "a bulk copy cannot have {bytes} bytes");
        let bytes = bytes as usize;
        let source = self.check_shared(source, bytes, 16)?;
        let target = self.in_block(self.check_shared(target, bytes, 16)?, rank as usize)?;
        let barrier = self.find_mbarrier(barrier, target.rank)?;
        // The source is being read until the barrier's phase ends.
        let mut read = self.stamp(Kind::TmaRead);
        (read.agent, read.time) = (Agent::mbarrier(barrier), self.mbarriers[barrier].phase + 1);
        self.touch(source, bytes, read)?;
        let data = self.shared(source, bytes).to_vec();
        self.start_transfer(target, data, barrier, Kind::Send)
    }

    pub fn start_transfer(
        &mut self,
        target: Place,
        data: Vec<u8>,
        barrier: usize,
        kind: Kind,
    ) -> Outcome {
        let write = self.stamp(kind).in_flight();
        self.touch(target, data.len(), write)?;
        self.shared(target, data.len()).fill(POISON);
        self.transfers.push(Transfer { barrier, target, data, write });
        self.serve_waiters(barrier);
        Ok(())
    }

    fn complete_transfer(&mut self, index: usize) {
        let Transfer { barrier, target, data, mut write } = self.transfers.remove(index);
        self.shared(target, data.len()).copy_from_slice(&data);
        (write.agent, write.time) = (Agent::mbarrier(barrier), self.mbarriers[barrier].phase + 1);
        self.record(target, data.len(), write);
        self.mbarriers[barrier].missing_bytes -= data.len() as i64;
        self.end_phase_if_complete(barrier);
    }

    /// Completes the copies that threads wait for, unless this run puts that off further.
    fn serve_waiters(&mut self, barrier: usize) {
        while !self.latest_transfers
            && self.mbarriers[barrier].has_waiters
            && let Some(index) = self.transfers.iter().position(|x| x.barrier == barrier)
        {
            self.complete_transfer(index);
        }
    }

    /// Completes one copy that a thread waits for, if there is one.
    pub fn complete_a_transfer(&mut self, random: &mut Rng) -> bool {
        let is_awaited = |&index: &usize| self.mbarriers[self.transfers[index].barrier].has_waiters;
        let awaited: Vec<usize> = (0..self.transfers.len()).filter(is_awaited).collect();
        random.choice(awaited).map(|index| self.complete_transfer(index)).is_some()
    }

    pub fn check_no_transfer_outlives_its_block(&mut self) -> Outcome {
        let is_lost = |transfer: &&Transfer| self.blocks[transfer.target.rank].live_warps == 0;
        let Some(transfer) = self.transfers.iter().find(is_lost) else { return Ok(()) };
        self.caller = transfer.write.caller();
        let place = self.describe_place(transfer.target);
        Err(format!("a block ends without waiting for this copy to {place}"))
    }
}
