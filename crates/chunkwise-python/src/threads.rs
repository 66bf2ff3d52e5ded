//! Running CPU kernels on torch's threads, so that two pools do not fight for the cores.

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread;

use chunkwise::Executor;
use libloading::Library;
use pyo3::prelude::*;

static FORKED: AtomicBool = AtomicBool::new(false);

/// Says that this process is a forked child. torch's OpenMP pool waits for ever there if the parent
/// has used it, so each call then starts threads of its own.
#[pyfunction]
pub fn note_fork() {
    FORKED.store(true, Relaxed);
}

type Worker<'a> = &'a (dyn Fn() + Sync);
type Callback = unsafe extern "C" fn(begin: i64, end: i64, context: *mut c_void);

/// The thread functions of libtorch's stable C interface. Both return 0 on success.
#[derive(Clone, Copy)]
pub struct TorchPool {
    thread_count: unsafe extern "C" fn(count: *mut u32) -> i32,
    parallel_for: unsafe extern "C" fn(i64, i64, grain: i64, Callback, *mut c_void) -> i32,
}

impl TorchPool {
    /// Finds them through the libraries that torch's extension module has loaded.
    pub fn find(torch_extension: &Path) -> Option<Self> {
        // SAFETY: the library is already loaded, and Python never unloads it. The signatures are
        // those of `torch/csrc/stable/c/shim.h`.
        unsafe {
            let library = Library::new(torch_extension).ok()?;
            Some(Self {
                thread_count: *library.get("torch_get_num_threads").ok()?,
                parallel_for: *library.get("torch_parallel_for").ok()?,
            })
        }
    }

    fn run(self, workers: usize, worker: Worker<'_>) {
        unsafe extern "C" fn call(_: i64, _: i64, context: *mut c_void) {
            // SAFETY: `context` is the `Worker` below, which outlives the loop.
            unsafe { (*context.cast::<Worker<'_>>())() }
        }
        let context = std::ptr::from_ref(&worker).cast_mut().cast();
        // SAFETY: torch calls `call` with `context` and returns when every such call has.
        unsafe { (self.parallel_for)(0, workers as i64, 1, call, context) };
    }
}

/// As many threads as `torch.set_num_threads` allows.
pub struct Threads(pub Option<TorchPool>);

impl Executor for Threads {
    fn threads(&self) -> usize {
        let mut count = 1;
        if let Some(pool) = self.0 {
            // SAFETY: it writes one `u32`, or nothing on failure.
            unsafe { (pool.thread_count)(&raw mut count) };
        }
        count.max(1) as usize
    }

    fn run(&self, jobs: usize, job: &(dyn Fn(usize) + Sync)) {
        let workers = if jobs > 1 { self.threads().min(jobs) } else { 1 };
        let Some(pool) = self.0.filter(|_| workers > 1) else { return (0..jobs).for_each(job) };
        let (next, panicked) = (AtomicUsize::new(0), AtomicBool::new(false));
        // Jobs differ in length, so each worker takes the next one when it is free.
        let worker = || {
            let claims = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
            let work = || claims.take_while(|&index| index < jobs).for_each(job);
            if catch_unwind(AssertUnwindSafe(work)).is_err() {
                panicked.store(true, Relaxed);
            }
        };
        if FORKED.load(Relaxed) {
            thread::scope(|scope| {
                for _ in 1..workers {
                    // A thread that cannot start leaves its jobs to the others.
                    let _ = thread::Builder::new().spawn_scoped(scope, worker);
                }
                worker();
            });
        } else {
            pool.run(workers, &worker);
            // Nothing is left, unless torch failed to run the loop.
            worker();
        }
        assert!(!panicked.load(Relaxed), "a CPU kernel panicked");
    }
}
