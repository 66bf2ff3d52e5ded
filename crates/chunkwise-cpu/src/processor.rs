//! What kernels ask of the processor beside arithmetic: prefetching, stores that bypass the caches,
//! and the rounding of subnormals.

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use std::arch::asm;

use fearless_simd::Simd;

/// The size of a cache line, or less.
pub(crate) const LINE_BYTES: usize = 64;

/// Starts to bring a line into the second-level cache. Any address is allowed.
#[inline(always)]
pub(crate) fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction, and it never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: the instruction never faults and changes nothing.
    unsafe {
        asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}

/// Writes zeros, if it can without first reading their lines into the caches.
///
/// # Safety
/// The bytes are the caller's to write, and are not touched again before [`finish_streaming`].
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub(crate) unsafe fn stream_zeros<S: Simd>(simd: S, address: *mut u8, bytes: usize) {
    // On Zen 5 this pays only where one store fills a line.
    #[cfg(target_arch = "x86_64")]
    if simd.level().as_avx512().is_some() && (address.addr() | bytes).is_multiple_of(LINE_BYTES) {
        use std::arch::x86_64::{_mm512_setzero_ps, _mm512_stream_ps};
        for line in 0..bytes / LINE_BYTES {
            // SAFETY: the caller's contract, and the level has the instructions.
            unsafe { _mm512_stream_ps(address.add(line * LINE_BYTES).cast(), _mm512_setzero_ps()) };
        }
        return;
    }
    // SAFETY: the caller's contract.
    unsafe { address.write_bytes(0, bytes) }
}

/// Orders this thread's [`stream_zeros`] before whatever it does next.
#[inline(always)]
pub(crate) fn finish_streaming() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction.
    unsafe {
        asm!("sfence", options(nostack, preserves_flags));
    }
}

/// Runs `work` with subnormal numbers counting as 0, and then restores the thread's mode.
///
/// Decay makes subnormals, and many processors take a hundred times longer over them. The compiler
/// assumes the default mode, so `work` must be right whether or not any one value is flushed.
pub(crate) fn flushing_subnormals(work: &mut dyn FnMut()) {
    struct Restore(u64);
    impl Drop for Restore {
        fn drop(&mut self) {
            set_mode(self.0);
        }
    }
    // Flush-to-zero, and on x86 denormals-are-zero.
    const FLUSH: u64 = if cfg!(target_arch = "aarch64") { 1 << 24 } else { 1 << 15 | 1 << 6 };
    let before = Restore(mode());
    set_mode(before.0 | FLUSH);
    work();
}

fn mode() -> u64 {
    #[allow(unused_mut, reason = "other processors have no mode")]
    #[cfg_attr(target_arch = "aarch64", allow(unused_assignments, reason = "`mrs` sets all of it"))]
    let mut mode = 0u64;
    #[cfg(target_arch = "x86_64")]
    // SAFETY: it writes the low half of `mode`.
    unsafe {
        asm!("stmxcsr [{}]", in(reg) &raw mut mode, options(nostack, preserves_flags));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: it only reads a register.
    unsafe {
        asm!("mrs {}, fpcr", out(reg) mode, options(nostack, preserves_flags));
    }
    mode
}

fn set_mode(mode: u64) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the value is one that `mode` gave, with at most the flushing bits added.
    unsafe {
        asm!("ldmxcsr [{}]", in(reg) &raw const mode, options(nostack));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: as above.
    unsafe {
        asm!("msr fpcr, {}", in(reg) mode, options(nostack, preserves_flags));
    }
    let _ = mode;
}

#[cfg(all(test, any(target_arch = "x86_64", target_arch = "aarch64")))]
mod tests {
    use std::hint::black_box;

    use super::*;

    #[test]
    fn subnormals_are_flushed_inside_and_only_there() {
        let tiny = || black_box(black_box(f32::MIN_POSITIVE) / black_box(4.0)).to_bits();
        flushing_subnormals(&mut || assert_eq!(tiny(), 0));
        assert_ne!(tiny(), 0);
    }
}
