//! The CPU as plans see it.

use chunkwise_core::Executor;
use fearless_simd::Level;

/// The CPU back end: the caller's threads, and a SIMD level that the processor has.
#[derive(Clone, Copy)]
pub struct Cpu<'e> {
    /// The threads.
    pub executor: &'e dyn Executor,
    /// The instruction set that kernels use.
    pub level: Level,
}

impl<'e> Cpu<'e> {
    /// Uses the best instruction set that the processor has.
    pub fn new(executor: &'e dyn Executor) -> Self {
        Self { executor, level: Level::new() }
    }
}
