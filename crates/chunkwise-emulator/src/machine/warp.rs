//! Instructions that lanes execute together, and the end of a thread.

use std::ptr::with_exposed_provenance_mut;

use super::outcome::{Outcome, ensure};
use super::state::{ALL_LANES, Arrivals, Cluster, Collective, Wait, lanes_of};

/// One lane's part in a shuffle, vote or reduction.
#[repr(C)]
struct Exchange {
    values: [u64; 32],
    own: u64,
    lanes: u32,
}

impl Cluster {
    /// Brings the caller and the address of its operands to a collective instruction.
    pub fn gather(
        &mut self,
        instruction: &'static Collective,
        expected: u32,
        operands: usize,
        uniform: [u32; 3],
    ) -> Outcome {
        let (lane, name) = (1 << self.caller.lane, instruction.name);
        ensure!(expected & lane != 0, "the mask {expected:#x} of {name} leaves out its caller");
        self.thread().operands = operands;
        self.stop(lane, Wait::Lanes(instruction, expected));
        let arrivals = &mut self.warp().arrivals;
        let same = |x: &Arrivals| x.instruction == instruction && x.expected == expected;
        let index = arrivals.iter().position(same).unwrap_or_else(|| {
            arrivals.push(Arrivals { instruction, expected, lanes: 0, uniform });
            arrivals.len() - 1
        });
        let first = arrivals[index].uniform;
        ensure!(first == uniform, "lanes disagree at {name}: {first:?} and {uniform:?}");
        arrivals[index].lanes |= lane;
        self.execute_if_complete(index)
    }

    fn execute_if_complete(&mut self, index: usize) -> Outcome {
        let warp = self.warp();
        let arrived = warp.arrivals[index];
        let Arrivals { instruction, expected, lanes, .. } = arrived;
        if lanes != expected & warp.live {
            return Ok(());
        }
        let name = instruction.name;
        ensure!(lanes == ALL_LANES || !instruction.whole_warp, "{name} has only lanes {lanes:#x}");
        warp.arrivals.swap_remove(index);
        warp.ready |= lanes;
        (instruction.execute)(self, arrived)?;
        self.tick();
        Ok(())
    }

    /// What a lane of the caller's warp brought to the instruction being executed.
    ///
    /// # Safety
    /// The lane takes part, `T` is what its stand-in passes, and no other reference to it is in use.
    pub unsafe fn operands<'a, T>(&self, lane: usize) -> &'a mut T {
        let address = self.warps[self.caller.warp].threads[lane].operands;
        // SAFETY: it is on the stack of a thread that is paused in the hook.
        unsafe { &mut *with_exposed_provenance_mut(address) }
    }

    pub fn end_thread(&mut self) -> Outcome {
        if let Some((_, store)) = self.thread().stores.items.front() {
            self.caller = store.read.caller();
            return Err("a thread ends without waiting for this TMA store".into());
        }
        let lane = 1 << self.caller.lane;
        let warp = self.warp();
        warp.live &= !lane;
        warp.ready &= !lane;
        for index in (0..warp.arrivals.len()).rev() {
            self.execute_if_complete(index)?;
        }
        if self.warp().live == 0 {
            if let Some((_, product)) = self.warp().products.items.front() {
                self.caller = product.read.caller();
                return Err("a warp ends without waiting for this wgmma".into());
            }
            self.block().live_warps -= 1;
            self.leave_barriers();
            self.check_no_transfer_outlives_its_block()?;
        }
        Ok(())
    }

    /// `which` is a `Coordinate` of `include/emulator/threads.h`.
    pub fn coordinate(&mut self, which: u32) -> Outcome<u32> {
        Ok(match which {
            0 => (32 * self.warp_in_block(self.caller.warp) + self.caller.lane) as u32,
            1 => self.first_block + self.rank() as u32,
            2 => self.grid.launch.threads,
            3 => self.grid.launch.blocks,
            _ => self.rank() as u32,
        })
    }

    pub fn sync_warp(&mut self, lanes: u32) -> Outcome {
        static SYNC: Collective =
            Collective { name: "__syncwarp", whole_warp: false, execute: |_, _| Ok(()) };
        self.gather(&SYNC, lanes, 0, [0; 3])
    }

    pub fn exchange(&mut self, lanes: u32, operands: usize) -> Outcome {
        static EXCHANGE: Collective = Collective {
            name: "a shuffle or vote",
            whole_warp: false,
            execute: |cluster, Arrivals { lanes, .. }| {
                // SAFETY: these lanes passed an `Exchange`.
                let of = |lane| unsafe { cluster.operands::<Exchange>(lane) };
                let mut values = [u64::MAX; 32];
                lanes_of(lanes).for_each(|lane| values[lane] = of(lane).own);
                lanes_of(lanes).for_each(|lane| *of(lane) = Exchange { values, own: 0, lanes });
                Ok(())
            },
        };
        self.gather(&EXCHANGE, lanes, operands, [0; 3])
    }

    pub fn set_registers(&mut self, registers: u32, grow: bool) -> Outcome {
        static SET: Collective =
            Collective { name: "setmaxnreg", whole_warp: true, execute: Cluster::resize_registers };
        self.gather(&SET, ALL_LANES, 0, [registers, grow.into(), 0])
    }

    fn resize_registers(&mut self, arrived: Arrivals) -> Outcome {
        let ([wanted, grow, _], held) = (arrived.uniform, self.warp().registers);
        ensure!(held > 0, "setmaxnreg needs __launch_bounds__");
        let is_valid = (24..=256).contains(&wanted) && wanted.is_multiple_of(8);
        ensure!(is_valid, "setmaxnreg takes a multiple of 8 from 24 to 256, not {wanted}");
        if grow == 1 {
            ensure!(wanted >= held, "setmaxnreg cannot grow from {held} registers to {wanted}");
            self.stop(ALL_LANES, Wait::Registers(wanted));
        } else {
            ensure!(wanted <= held, "setmaxnreg cannot shrink from {held} registers to {wanted}");
            self.warp().registers = wanted;
            self.block().free_registers += held - wanted;
        }
        for index in self.block().warps.clone() {
            let warp = &mut self.warps[index];
            let free = &mut self.blocks[warp.rank].free_registers;
            if let (0, Wait::Registers(wanted)) = (warp.ready, warp.threads[0].wait)
                && let Some(left) = (*free + warp.registers).checked_sub(wanted)
            {
                (*free, warp.registers) = (left, wanted);
                self.wake(index..index + 1, Wait::Registers(wanted));
            }
        }
        Ok(())
    }
}
