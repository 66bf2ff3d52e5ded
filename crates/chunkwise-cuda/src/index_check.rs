//! The check of a call's offsets and slots, which kernels run on the device.

use chunkwise_core::{Sequences, States};

use crate::Cuda;
use crate::params::TensorParam;

const WARP_SIZE: usize = 32;
/// The blocks of a check loop over its tasks, so this bounds only the grid.
const MAX_BLOCKS: usize = 1024;

/// `IndexCheck`: what a kernel needs to check a call's indices, and to report other faults.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct IndexCheck {
    faults: usize,
    tasks: u32,
    columns: u32,
    offsets: TensorParam<1>,
    read: TensorParam<1>,
    write: TensorParam<2>,
    after: TensorParam<2>,
    rewind: TensorParam<1>,
    sequences: i64,
    tokens: i64,
    slots: i64,
    null_slot: i64,
    flushes: bool,
}

impl IndexCheck {
    /// The check of a call's offsets and of its pool's tables, as far as it has any.
    pub fn new(cuda: &Cuda<'_>, sequences: &Sequences, states: &States) -> Self {
        let slots = states.slots.as_ref().filter(|x| x.write.is_some() || x.after.is_some());
        let slots = slots.filter(|_| sequences.count > 0);
        let columns = slots.map_or(1, |slots| slots.stores.saturating_add(1));
        let tasks = sequences.count.div_ceil(WARP_SIZE).max(1).saturating_mul(columns);
        let wanted = slots.is_some() || sequences.offsets.is_some();
        let saturated = |count| i32::try_from(count).unwrap_or(i32::MAX).cast_unsigned();
        Self {
            faults: std::ptr::from_ref(cuda.faults).expose_provenance(),
            tasks: if wanted { saturated(tasks) } else { 0 },
            columns: saturated(columns),
            offsets: TensorParam::new(&sequences.offsets),
            read: TensorParam::new(slots.and_then(|slots| slots.read.as_ref())),
            write: TensorParam::new(slots.and_then(|slots| slots.write.as_ref())),
            after: TensorParam::new(slots.and_then(|slots| slots.after.as_ref())),
            rewind: TensorParam::new(slots.and_then(|slots| slots.rewind.as_ref())),
            sequences: sequences.count as i64,
            tokens: sequences.tokens as i64,
            slots: slots.map_or(0, |slots| slots.count as i64),
            null_slot: slots.map_or(-1, |slots| slots.null_slot),
            flushes: slots.is_some_and(|slots| slots.flushes),
        }
    }

    /// The same with no tasks unless `wanted`. Of a call's launches only one should check, so that a
    /// fault is reported once.
    pub fn only_if(self, wanted: bool) -> Self {
        Self { tasks: if wanted { self.tasks } else { 0 }, ..self }
    }

    /// How many blocks of that many threads give each task a warp. 0 if there is nothing to check.
    pub fn blocks(&self, threads: usize) -> usize {
        (self.tasks as usize).div_ceil(threads / WARP_SIZE).min(MAX_BLOCKS)
    }
}
