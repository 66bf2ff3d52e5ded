//! Sharing independent tasks among threads, each with scratch memory of its own.

use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};

use chunkwise_core::{Executor, SCRATCH_ALIGNMENT};

/// The least work that pays for waking a thread, in elements touched: some tens of microseconds.
const WORK_PER_WORKER: usize = 1 << 16;

/// A plan's tasks. Which worker runs which is left to chance, so a task must write only what is its
/// own, and must not depend on what it finds in its scratch memory.
#[derive(Clone, Copy)]
pub(crate) struct Tasks<'e> {
    executor: &'e dyn Executor,
    count: usize,
    workers: usize,
    scratch_floats: usize,
}

impl<'e> Tasks<'e> {
    /// `count` tasks that touch about `work` elements in all, and need `scratch_floats` each.
    pub fn new(
        executor: &'e dyn Executor,
        count: usize,
        work: usize,
        scratch_floats: usize,
    ) -> Self {
        let workers = match count.min((work / WORK_PER_WORKER).max(1)) {
            few @ (0 | 1) => few,
            useful => useful.min(executor.threads().max(1)),
        };
        let scratch_floats = scratch_floats.next_multiple_of(SCRATCH_ALIGNMENT / size_of::<f32>());
        Self { executor, count, workers, scratch_floats }
    }

    /// The scratch memory of all workers.
    pub fn scratch_bytes(&self) -> usize {
        self.scratch_floats.saturating_mul(self.workers * size_of::<f32>())
    }

    /// Calls `task(index, scratch)` once for each index, starting them in rising order. The slice is
    /// at least as long as was asked for, and aligned to [`SCRATCH_ALIGNMENT`].
    ///
    /// # Safety
    /// `scratch` is [`Tasks::scratch_bytes`] of host memory, so aligned, that nothing else uses.
    pub unsafe fn run(&self, scratch: *mut u8, task: &(dyn Fn(usize, &mut [f32]) + Sync)) {
        let (next_task, next_worker) = (AtomicUsize::new(0), AtomicUsize::new(0));
        let scratch = AtomicPtr::new(scratch.cast::<f32>());
        // An executor is safe code, so its job numbers are not trusted to be distinct.
        let work = |_| {
            let worker = next_worker.fetch_add(1, Ordering::Relaxed);
            if worker >= self.workers {
                return;
            }
            let own: &mut [f32] = match self.scratch_floats {
                0 => &mut [],
                // SAFETY: the caller's contract, and no other thread drew this worker's number.
                len => unsafe {
                    let data = scratch.load(Ordering::Relaxed).add(worker * len);
                    std::slice::from_raw_parts_mut(data, len)
                },
            };
            loop {
                match next_task.fetch_add(1, Ordering::Relaxed) {
                    index if index < self.count => task(index, own),
                    _ => return,
                }
            }
        };
        match self.workers {
            0 => {}
            1 => work(0),
            workers => self.executor.run(workers, &work),
        }
    }
}
