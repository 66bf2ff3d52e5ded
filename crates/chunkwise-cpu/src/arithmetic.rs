//! What a matrix product's inner loop does to its operands: f32 multiply-adds, or bf16 dot products.
//!
//! Both work on *words* of 32 bits, which are kept as `f32`. So the same loops and buffers serve both.

use fearless_simd::Level;
use fearless_simd::prelude::*;

pub(crate) trait Arithmetic: Copy {
    /// The numbers in a word.
    const PER_WORD: usize;

    /// Adds to each lane of `sums` the products of the numbers in that lane's two words.
    fn add_products<S: Simd>(self, sums: S::f32s, a: S::f32s, b: S::f32s) -> S::f32s;
}

/// A word is one f32.
#[derive(Clone, Copy)]
pub(crate) struct Single;

impl Arithmetic for Single {
    const PER_WORD: usize = 1;

    #[inline(always)]
    fn add_products<S: Simd>(self, sums: S::f32s, a: S::f32s, b: S::f32s) -> S::f32s {
        a.mul_add(b, sums)
    }
}

/// A word is two bf16. Their products are exact and their sums f32, but subnormals count as 0.
///
/// A value proves that the processor has AVX512-BF16. Its methods need vectors that it [`fits`].
///
/// [`fits`]: Pairs::fits
#[derive(Clone, Copy)]
pub(crate) struct Pairs(());

impl Pairs {
    /// Whether `level` comes with the instructions, and they are faster than widening to f32.
    pub fn detect(level: Level) -> Option<Self> {
        native::detect(level).then_some(Self(()))
    }

    /// Tested in a `const` block, it spares the compiler the code for other levels.
    pub const fn fits<S: Simd>() -> bool {
        S::f32s::LEN == 16
    }

    /// As [`Simd::vectorize`], with these instructions too.
    #[inline(always)]
    pub fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        // SAFETY: `detect` found the features.
        unsafe { native::vectorize(body) }
    }

    /// Rounds two vectors into one, whose words are neighbours in `first` and then in `second`.
    #[inline(always)]
    pub fn along<S: Simd>(self, first: S::f32s, second: S::f32s) -> S::f32s {
        // SAFETY: `detect` found the features.
        unsafe { native::along::<S>(first, second) }
    }

    /// Rounds two vectors into one, whose words are a lane of `first` and that of `second`.
    #[inline(always)]
    pub fn across<S: Simd>(self, first: S::f32s, second: S::f32s) -> S::f32s {
        // SAFETY: `detect` found the features.
        unsafe { native::across::<S>(first, second) }
    }
}

impl Arithmetic for Pairs {
    const PER_WORD: usize = 2;

    #[inline(always)]
    fn add_products<S: Simd>(self, sums: S::f32s, a: S::f32s, b: S::f32s) -> S::f32s {
        // SAFETY: `detect` found the features.
        unsafe { native::add_products::<S>(sums, a, b) }
    }
}

/// Every unsafe function needs a processor on which `detect` is true.
#[cfg(target_arch = "x86_64")]
mod native {
    use std::arch::x86_64::*;
    use std::sync::LazyLock;

    use fearless_simd::Level;
    use fearless_simd::prelude::*;

    /// Zen 5 issues as many dot products as multiply-adds. Emerald Rapids issues a quarter as many,
    /// which made attention 1.7 times slower, so only AMD's count.
    pub fn detect(level: Level) -> bool {
        static IS_AMD: LazyLock<bool> = LazyLock::new(|| {
            #[allow(unused_unsafe, reason = "newer compilers know that it is safe")]
            // SAFETY: every x86-64 processor has the instruction.
            let CpuidResult { ebx, ecx, edx, .. } = unsafe { __cpuid(0) };
            [ebx, edx, ecx].map(u32::to_le_bytes).as_flattened() == b"AuthenticAMD"
        });
        level.as_avx512().is_some() && is_x86_feature_detected!("avx512bf16") && *IS_AMD
    }

    /// The other features are those of `fearless_simd::Avx512`, whose methods inline only with all.
    #[inline]
    #[target_feature(enable = "avx512bf16")]
    #[target_feature(enable = "avx512bitalg,avx512bw,avx512cd,avx512dq,avx512f,avx512ifma")]
    #[target_feature(enable = "avx512vbmi,avx512vbmi2,avx512vl,avx512vnni,avx512vpopcntdq")]
    #[target_feature(enable = "adx,aes,bmi1,bmi2,cmpxchg16b,fma,fxsr,gfni,lzcnt,movbe,pclmulqdq")]
    #[target_feature(enable = "popcnt,rdrand,rdseed,sha,vaes,vpclmulqdq")]
    #[target_feature(enable = "xsave,xsavec,xsaveopt,xsaves")]
    pub unsafe fn vectorize<R>(body: impl FnOnce() -> R) -> R {
        body()
    }

    /// # Safety
    /// Both types are vectors or arrays of numbers, so any bits are valid.
    #[inline(always)]
    unsafe fn bits<A: Copy, B: Copy>(vector: A) -> B {
        assert!(size_of::<A>() == size_of::<B>());
        // SAFETY: the caller's contract, and the sizes are equal.
        unsafe { std::mem::transmute_copy(&vector) }
    }

    #[inline(always)]
    pub unsafe fn along<S: Simd>(first: S::f32s, second: S::f32s) -> S::f32s {
        // SAFETY: the caller's contract.
        unsafe { bits(_mm512_cvtne2ps_pbh(bits(second), bits(first))) }
    }

    #[inline(always)]
    pub unsafe fn across<S: Simd>(first: S::f32s, second: S::f32s) -> S::f32s {
        const SOURCES: [u16; 32] = [
            0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23, 8, 24, 9, 25, 10, 26, 11, 27,
            12, 28, 13, 29, 14, 30, 15, 31,
        ];
        // SAFETY: the caller's contract.
        unsafe { bits(_mm512_permutexvar_epi16(bits(SOURCES), bits(along::<S>(first, second)))) }
    }

    #[inline(always)]
    pub unsafe fn add_products<S: Simd>(sums: S::f32s, a: S::f32s, b: S::f32s) -> S::f32s {
        // SAFETY: the caller's contract.
        unsafe { bits(_mm512_dpbf16_ps(bits(sums), bits(a), bits(b))) }
    }
}

#[cfg(not(target_arch = "x86_64"))]
mod native {
    use fearless_simd::{Level, Simd};

    pub use self::along as across;

    pub fn detect(_: Level) -> bool {
        false
    }

    pub unsafe fn vectorize<R>(_: impl FnOnce() -> R) -> R {
        unreachable!()
    }

    pub unsafe fn along<S: Simd>(_: S::f32s, _: S::f32s) -> S::f32s {
        unreachable!()
    }

    pub unsafe fn add_products<S: Simd>(_: S::f32s, _: S::f32s, _: S::f32s) -> S::f32s {
        unreachable!()
    }
}
