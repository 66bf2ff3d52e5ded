//! The threads of callers who bring none.

use std::sync::atomic::{AtomicU32, Ordering};

use chunkwise_core::Executor;
use rayon::prelude::*;

/// rayon's current pool: the one that the caller is running in, or else the global one.
///
/// `fork` leaves a pool's threads behind, so a child of a process that has used this executor starts
/// threads for each call instead.
#[derive(Clone, Copy, Debug, Default)]
pub struct DefaultThreads;

/// Whether another process made the first call of this function, and this one is its fork.
fn forked() -> bool {
    static FIRST: AtomicU32 = AtomicU32::new(0);
    let this = std::process::id();
    let first = FIRST.compare_exchange(0, this, Ordering::Relaxed, Ordering::Relaxed);
    first.is_err_and(|first| first != this)
}

impl Executor for DefaultThreads {
    fn threads(&self) -> usize {
        // This may start the pool, so note whose it is.
        forked();
        rayon::current_num_threads()
    }

    fn run(&self, jobs: usize, job: &(dyn Fn(usize) + Sync)) {
        if !forked() {
            return (0..jobs).into_par_iter().for_each(job);
        }
        let threads = self.threads().min(jobs);
        std::thread::scope(|scope| {
            for first in 0..threads {
                let share = move || (first..jobs).step_by(threads).for_each(job);
                let last = first + 1 == threads;
                if last || std::thread::Builder::new().spawn_scoped(scope, share).is_err() {
                    share();
                }
            }
        });
    }
}
