//! The threads of callers who bring none.

use chunkwise_core::Executor;
use rayon::prelude::*;

/// rayon's current pool: the one that the caller is running in, or else the global one.
#[derive(Clone, Copy, Debug, Default)]
pub struct DefaultThreads;

impl Executor for DefaultThreads {
    fn threads(&self) -> usize {
        rayon::current_num_threads()
    }

    fn run(&self, jobs: usize, job: &(dyn Fn(usize) + Sync)) {
        (0..jobs).into_par_iter().for_each(job);
    }
}
