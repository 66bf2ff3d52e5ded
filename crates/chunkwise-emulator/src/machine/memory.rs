//! Global and shared memory: which bytes a kernel may touch, and its plain accesses and flags.

use std::ffi::CStr;
use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};

use super::clock::Kind;
use super::outcome::{Outcome, ensure};
use super::spaces::{Place, SHARED_START, within};
use super::state::{Cluster, Wait};

/// The accesses after which a thread yields, and how often a cluster's threads may do so.
const TURN: u32 = 1 << 16;
const MAX_TURNS: u32 = 1 << 13;

/// Global memory.
///
/// # Safety
/// [`Cluster::check_global`] has accepted the range, and the slice is dropped before a thread runs.
pub unsafe fn global<'a>(address: usize, bytes: usize) -> &'a mut [u8] {
    // SAFETY: the caller's contract.
    unsafe { std::slice::from_raw_parts_mut(with_exposed_provenance_mut(address), bytes) }
}

impl Cluster {
    pub fn shared(&mut self, place: Place, bytes: usize) -> &mut [u8] {
        let pages = &mut self.blocks[place.rank].shared.pages;
        &mut bytemuck::cast_slice_mut(pages)[place.offset..][..bytes]
    }

    /// The place of an instruction's operand in the caller's shared memory.
    pub fn check_shared(&self, address: usize, bytes: usize, alignment: usize) -> Outcome<Place> {
        let rank = self.rank();
        let addresses = &self.blocks[rank].shared.addresses;
        let place = || self.describe_address(address);
        ensure!(within(addresses, address, bytes), "stray access to {bytes} bytes {}", place());
        self.check_alignment(address, alignment)?;
        Ok(Place { rank, offset: address - addresses.start })
    }

    /// The same place in another block, which must be running.
    pub fn in_block(&self, place: Place, rank: usize) -> Outcome<Place> {
        ensure!(rank < self.blocks.len(), "the cluster has no block of rank {rank}");
        ensure!(self.blocks[rank].started, "the block of rank {rank} has not started");
        ensure!(self.blocks[rank].live_warps > 0, "the block of rank {rank} has ended");
        Ok(Place { rank, ..place })
    }

    #[inline]
    pub fn check_global(&self, address: usize, bytes: usize, kind: Kind) -> Outcome {
        let (what, place) = (kind.name(), || self.describe_address(address));
        ensure!(
            self.grid.tensors.hold(address, bytes),
            "stray {what} of {bytes} bytes {}",
            place()
        );
        ensure!(
            !self.blocks[self.rank()].early,
            "a programmatic launch makes a {what} {} before wait_for_earlier_kernels",
            place()
        );
        Ok(())
    }

    pub fn check_alignment(&self, address: usize, alignment: usize) -> Outcome {
        ensure!(
            address.is_multiple_of(alignment),
            "misaligned access {}: it needs a multiple of {alignment}",
            self.describe_address(address)
        );
        Ok(())
    }

    #[cold]
    fn describe_address(&self, address: usize) -> String {
        let (grid, shared) = (&self.grid, &self.blocks[self.rank()].shared.addresses);
        let offset = address.wrapping_sub(shared.start) as isize;
        let near_shared = (-1024..shared.len() as isize + 1024).contains(&offset);
        if near_shared && !grid.tensors.hold(address, 1) {
            format!("at byte {offset} of the launch's {} bytes of shared memory", shared.len())
        } else if grid.params.contains(&address) {
            format!("at byte {} of the parameters", address - grid.params.start)
        } else {
            grid.tensors.describe(address)
        }
    }

    /// Counts the caller's work, so that a loop that polls lets others run and does not hang.
    #[inline]
    fn count_work(&mut self, work: u32) -> Outcome {
        self.thread().work += work;
        if self.thread().work >= TURN {
            self.thread().work = 0;
            self.turns += 1;
            ensure!(self.turns < MAX_TURNS, "a loop does not end, or the case is far too large");
            self.stop(1 << self.caller.lane, Wait::Turn);
        }
        Ok(())
    }

    /// Reads of the parameters are the most frequent accesses, so they have a fast path.
    #[inline(always)]
    pub fn access(&mut self, address: usize, bytes: usize, write: bool) -> Outcome {
        if !write && within(&self.grid.params, address, bytes) {
            Ok(())
        } else if write {
            self.plain_access::<true>(address, bytes)
        } else {
            self.plain_access::<false>(address, bytes)
        }
    }

    #[inline(never)]
    fn plain_access<const WRITE: bool>(&mut self, address: usize, bytes: usize) -> Outcome {
        let (rank, access) =
            (self.rank(), self.stamp(if WRITE { Kind::Write } else { Kind::Read }));
        let shared = &self.blocks[rank].shared.addresses;
        if within(shared, address, bytes) {
            let place = Place { rank, offset: address - shared.start };
            self.touch(place, bytes, access)?;
        } else if WRITE || !self.grid.program.image.contains(&address) {
            self.touch_global(address, bytes, access)?;
        }
        // The access itself runs after the hook returns, so other threads may run in between only
        // if it is a read.
        if WRITE { Ok(()) } else { self.count_work(1) }
    }

    /// Lets other threads run before an atomic. `atomic` itself must not, since its update follows at once.
    pub fn before_atomic(&mut self, address: usize) -> Outcome {
        if self.block().shared.addresses.contains(&address) {
            return self.count_work(1);
        }
        self.preempt();
        self.count_work(TURN / 64)
    }

    /// An atomic in global memory counts as fenced on both sides.
    pub fn atomic(&mut self, address: usize, bytes: usize) -> Outcome {
        if self.block().shared.addresses.contains(&address) {
            let place = self.check_shared(address, bytes, bytes)?;
            return self.touch(place, bytes, self.stamp(Kind::Atomic));
        }
        self.check_alignment(address, bytes)?;
        self.check_global(address, bytes, Kind::Atomic)?;
        self.acquire(address, self.caller.warp);
        self.release(address);
        Ok(())
    }

    pub fn misaligned(&mut self, address: usize, alignment: u32) -> Outcome {
        self.check_alignment(address, alignment as usize)
    }

    pub fn trap(&mut self, reason: usize) -> Outcome {
        // SAFETY: the stand-ins pass string literals.
        Err(unsafe { CStr::from_ptr(with_exposed_provenance(reason)) }.to_string_lossy().into())
    }

    pub fn shared_memory(&mut self) -> Outcome<usize> {
        Ok(self.block().shared.addresses.start)
    }

    /// As on a GPU, the high bits tell the block's rank.
    pub fn shared_address(&mut self, address: usize) -> Outcome<u32> {
        let Place { rank, offset } = self.check_shared(address, 0, 1)?;
        Ok((rank << 24 | (SHARED_START + offset)) as u32)
    }

    pub fn wait_for_earlier_kernels(&mut self) -> Outcome {
        self.block().early = false;
        Ok(())
    }

    pub fn flag_release(&mut self, flag: usize, value: u32) -> Outcome {
        self.check_alignment(flag, 4)?;
        self.check_global(flag, 4, Kind::Write)?;
        // SAFETY: just checked.
        unsafe { global(flag, 4) }.copy_from_slice(&value.to_ne_bytes());
        self.release(flag);
        self.preempt();
        Ok(())
    }

    pub fn flag_acquire(&mut self, flag: usize, least: u32) -> Outcome {
        self.check_alignment(flag, 4)?;
        self.check_global(flag, 4, Kind::Read)?;
        self.stop(1 << self.caller.lane, Wait::Flag(flag, least));
        self.flag_waiters.push((self.caller.warp, self.caller.lane));
        self.reschedule = true;
        Ok(())
    }

    /// Wakes the threads whose flags are set.
    pub fn poll_flags(&mut self) {
        for (warp, lane) in std::mem::take(&mut self.flag_waiters) {
            let Wait::Flag(flag, least) = self.warps[warp].threads[lane].wait else { continue };
            // SAFETY: `flag_acquire` checked it.
            if bytemuck::pod_read_unaligned::<u32>(unsafe { global(flag, 4) }) >= least {
                self.warps[warp].ready |= 1 << lane;
                self.acquire(flag, warp);
            } else {
                self.flag_waiters.push((warp, lane));
            }
        }
    }
}
