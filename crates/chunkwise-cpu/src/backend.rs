//! The CPU as plans see it.

use chunkwise_core::Executor;
use fearless_simd::Level;

use crate::arithmetic::Pairs;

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

/// Every instruction set of this processor that kernels are built for, best first.
pub fn levels() -> Vec<Level> {
    let best = Level::new();
    #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
    if best.as_sse2().is_some() {
        let levels = [
            best.as_avx512().map(Level::Avx512),
            best.as_avx2().map(Level::Avx2),
            best.as_sse4_2().map(Level::Sse4_2),
            best.as_sse2().map(Level::Sse2),
        ];
        return levels.into_iter().flatten().collect();
    }
    vec![best]
}

/// Whether kernels at this level multiply bf16 by the processor's dot products.
pub fn has_bf16_dots(level: Level) -> bool {
    Pairs::detect(level).is_some()
}

/// What people call an instruction set.
pub fn level_name(level: Level) -> &'static str {
    match level {
        #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
        Level::Avx512(_) => "AVX-512",
        #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
        Level::Avx2(_) => "AVX2",
        #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
        Level::Sse4_2(_) => "SSE4.2",
        #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
        Level::Sse2(_) => "SSE2",
        #[cfg(target_arch = "aarch64")]
        Level::Neon(_) => "NEON",
        _ => "portable code",
    }
}
