//! The state of a running cluster. A plain launch has clusters of one block.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;

use chunkwise_cuda::{Facts, Launch};

use super::clock::{Agent, Caller, Clock};
use super::global_history::{Clocks, GlobalHistory};
use super::outcome::Outcome;
use super::spaces::{SharedMemory, Tensors};
use super::units::{Barrier, Mbarrier, Product, Store, ThreadCopy, Transfer};
use crate::program::{Program, Site};

const REGISTER_FILE: u32 = 1 << 16;

/// A launch.
pub struct Grid {
    pub program: &'static Program,
    pub facts: Facts,
    pub launch: Launch,
    /// The addresses of the parameter struct.
    pub params: Range<usize>,
    pub tensors: Tensors,
    pub history: RefCell<GlobalHistory>,
}

pub const ALL_LANES: u32 = u32::MAX;

/// An instruction that takes effect when the last of its lanes has arrived.
pub struct Collective {
    pub name: &'static str,
    /// Whether all 32 lanes must arrive, or those that have ended are left out.
    pub whole_warp: bool,
    /// Does the work for the lanes that arrived.
    pub execute: fn(&mut Cluster, Arrivals) -> Outcome,
}

impl PartialEq for Collective {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

/// The lanes that have arrived at a collective instruction.
#[derive(Clone, Copy)]
pub struct Arrivals {
    pub instruction: &'static Collective,
    pub expected: u32,
    pub lanes: u32,
    /// The operands that must be the same in every lane.
    pub uniform: [u32; 3],
}

/// Why a thread cannot run.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Wait {
    #[default]
    Start,
    Lanes(&'static Collective, u32),
    Barrier(usize),
    Cluster,
    Mbarrier(usize),
    Flag(usize, u32),
    Registers(u32),
    /// It has run for long, and yields in case it is polling.
    Turn,
}

/// Asynchronous work that is committed and waited for in groups.
pub struct Groups<T> {
    /// The oldest first, each with the number of its group.
    pub items: VecDeque<(u32, T)>,
    committed: u32,
}

impl<T> Default for Groups<T> {
    fn default() -> Self {
        Self { items: VecDeque::new(), committed: 0 }
    }
}

impl<T> Groups<T> {
    pub fn push(&mut self, item: T) {
        self.items.push_back((self.committed, item));
    }

    pub fn commit(&mut self) {
        self.committed += 1;
    }

    /// The oldest item that is committed, but not in the newest `pending` groups.
    pub fn pop(&mut self, pending: u32) -> Option<T> {
        let is_due = self.items.front()?.0 + pending < self.committed;
        if is_due { self.items.pop_front().map(|item| item.1) } else { None }
    }
}

#[derive(Default)]
pub struct Thread {
    pub wait: Wait,
    pub site: Site,
    /// The address of its operands for a collective instruction.
    pub operands: usize,
    /// Its accesses since it last yielded.
    pub work: u32,
    pub copies: Groups<ThreadCopy>,
    pub stores: Groups<Store>,
}

#[derive(Default)]
pub struct Warp {
    pub threads: [Thread; 32],
    pub rank: usize,
    /// The lanes that have not ended, and those of them that can run.
    pub live: u32,
    pub ready: u32,
    pub arrivals: Vec<Arrivals>,
    /// What has happened before its next instruction, and before its last proxy fence.
    pub clock: Clock,
    pub fenced: Clock,
    pub products: Groups<Product>,
    pub products_issued: u32,
    pub registers: u32,
    /// The phase of the cluster's barrier that it has arrived at and not yet waited for.
    pub cluster_phase: Option<u32>,
}

pub struct Block {
    pub warps: Range<usize>,
    pub shared: SharedMemory,
    pub barriers: [Barrier; 16],
    pub live_warps: u32,
    /// Registers that `setmaxnreg` has freed, counted per thread of a warp.
    pub free_registers: u32,
    pub started: bool,
    /// Whether the stream's earlier kernels may still be running.
    pub early: bool,
}

pub struct Cluster {
    pub grid: Rc<Grid>,
    pub first_block: u32,
    pub blocks: Vec<Block>,
    pub warps: Vec<Warp>,
    /// How often the cluster's barrier has opened.
    pub barrier_phase: u32,
    pub mbarriers: Vec<Mbarrier>,
    /// Copies that will complete on an mbarrier.
    pub transfers: Vec<Transfer>,
    /// Whether those wait until nothing can run, or only until a thread waits for them.
    pub latest_transfers: bool,
    /// The bytes of TMA stores that have left shared memory, by their address in global memory.
    pub writes: Vec<(usize, Vec<u8>)>,
    /// The threads that wait for a flag.
    pub flag_waiters: Vec<(usize, usize)>,
    /// What its threads have acquired from flags and atomics.
    pub known: Clocks,
    /// The thread that is running.
    pub caller: Caller,
    /// Whether its hook must return to the scheduler, and whether that must choose a warp anew.
    pub pause: bool,
    pub reschedule: bool,
    /// How often its threads have yielded.
    pub turns: u32,
    pub fault: Option<String>,
}

/// The numbers of the bits that are set.
pub fn lanes_of(mut mask: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

impl Cluster {
    pub fn new(grid: Rc<Grid>, index: u32, latest_transfers: bool) -> Self {
        let Launch { threads, shared_bytes, cluster, programmatic, .. } = grid.launch;
        let per_block = threads.div_ceil(32) as usize;
        let block = |rank| Block {
            warps: rank * per_block..(rank + 1) * per_block,
            shared: SharedMemory::new(shared_bytes as usize),
            barriers: Default::default(),
            live_warps: per_block as u32,
            free_registers: 0,
            started: false,
            early: programmatic,
        };
        let bounds = grid.program.bounds;
        let registers = REGISTER_FILE.checked_div(bounds.threads * bounds.blocks).unwrap_or(0);
        let warp = |index| {
            let live = u32::MAX >> (32 - (threads - (index % per_block * 32) as u32).min(32));
            let (rank, registers) = (index / per_block, (registers / 8 * 8).min(256));
            let mut warp = Warp { rank, live, ready: live, registers, ..Warp::default() };
            warp.clock.tick(Agent::warp(index));
            warp
        };
        Self {
            first_block: index * cluster,
            blocks: (0..cluster as usize).map(block).collect(),
            warps: (0..cluster as usize * per_block).map(warp).collect(),
            barrier_phase: 0,
            mbarriers: Vec::new(),
            transfers: Vec::new(),
            latest_transfers,
            writes: Vec::new(),
            flag_waiters: Vec::new(),
            known: Clocks::default(),
            caller: Caller::default(),
            pause: false,
            reschedule: false,
            turns: 0,
            fault: None,
            grid,
        }
    }

    /// The caller's block's number in the cluster.
    pub fn rank(&self) -> usize {
        self.warps[self.caller.warp].rank
    }

    pub fn block(&mut self) -> &mut Block {
        let rank = self.rank();
        &mut self.blocks[rank]
    }

    pub fn warp(&mut self) -> &mut Warp {
        &mut self.warps[self.caller.warp]
    }

    pub fn thread(&mut self) -> &mut Thread {
        &mut self.warps[self.caller.warp].threads[self.caller.lane]
    }

    /// A warp's number in its block.
    pub fn warp_in_block(&self, warp: usize) -> usize {
        warp - self.blocks[self.warps[warp].rank].warps.start
    }

    /// Stops lanes of the caller's warp.
    pub fn stop(&mut self, lanes: u32, wait: Wait) {
        let site = self.caller.site;
        let warp = self.warp();
        warp.ready &= !lanes;
        for lane in lanes_of(lanes) {
            (warp.threads[lane].wait, warp.threads[lane].site) = (wait, site);
        }
        self.pause = true;
    }

    /// Lets the threads in `warps` that wait for `wait` run, and tells whether there were any.
    pub fn wake(&mut self, warps: Range<usize>, wait: Wait) -> bool {
        let mut any = false;
        for warp in &mut self.warps[warps] {
            for lane in lanes_of(warp.live & !warp.ready) {
                if warp.threads[lane].wait == wait {
                    warp.ready |= 1 << lane;
                    any = true;
                }
            }
        }
        self.reschedule |= any;
        any
    }

    /// Lets another thread run between the caller's last instruction and its next.
    pub fn preempt(&mut self) {
        (self.pause, self.reschedule) = (true, true);
    }
}
