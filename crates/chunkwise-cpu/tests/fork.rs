//! A program of its own, so that no other test's thread holds a lock when it forks.

#![cfg(target_os = "linux")]

use std::sync::atomic::{AtomicUsize, Ordering};

use chunkwise_core::Executor;
use chunkwise_cpu::DefaultThreads;

fn runs_every_job_once() -> bool {
    let seen = AtomicUsize::new(0);
    DefaultThreads.run(9, &|job| _ = seen.fetch_add(1 << (2 * job), Ordering::Relaxed));
    seen.into_inner() == 0b01_01_01_01_01_01_01_01_01
}

#[test]
fn the_default_threads_work_in_a_forked_child() {
    assert!(runs_every_job_once());
    let mut status = -1;
    // SAFETY: the pool's threads are idle, and the child leaves without running destructors.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            // A hang ends as a failure.
            libc::alarm(60);
            libc::_exit(i32::from(!runs_every_job_once()));
        }
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
    }
    assert_eq!(status, 0);
}
