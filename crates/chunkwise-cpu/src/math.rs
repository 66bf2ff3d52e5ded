//! Elementwise functions of a SIMD vector. Each lane's result depends on that lane alone, and a NaN
//! gives a NaN unless said otherwise. The bounds are on the relative error, at every SIMD level.

use fearless_simd::prelude::*;

/// `ln 2` in two parts. The first has so few bits that its product with an exponent is exact.
const LN_2: [f32; 2] = [355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32];

/// `e^x`, within 1.5e-7. It is exactly 1 at 0, and never subnormal: below -87 it is 0.
///
/// With `x = n ln 2 + r` and `|r| <= ln 2 / 2`, it is `2^(n - 1)` times a polynomial for `2 e^r`.
/// That way the power's exponent field fits at both ends, and is 0 at the lower clamp.
#[inline(always)]
pub(crate) fn exp<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    // Adding it rounds to an integer, and leaves that integer plus 126 in the low bits.
    const ROUNDER: f32 = (3 << 22) as f32 + 126.0;
    // A minimax fit, highest power first.
    const POLYNOMIAL: [f32; 7] =
        [0.0027628867, 0.016737593, 0.08333679, 0.3333304, 0.9999999, 2.0, 2.0];
    let x = x.simd_lt(-87.3).select(S::f32s::splat(simd, -87.3), x);
    let x = x.simd_gt(89.0).select(S::f32s::splat(simd, 89.0), x);
    let rounded = x.mul_add(std::f32::consts::LOG2_E, ROUNDER);
    let n = rounded - ROUNDER;
    let r = n.mul_add(-LN_2[1], n.mul_add(-LN_2[0], x));
    horner(simd, r, POLYNOMIAL) * S::f32s::from_bits(rounded.to_bits() << 23)
}

/// `1 / (1 + e^-x)`, within 3e-7 from -87 up.
#[inline(always)]
pub(crate) fn sigmoid<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    S::f32s::splat(simd, 1.0) / (exp(simd, -x) + 1.0)
}

/// `1 + e^-x`, by which SiLU divides `x`; the quotient is within 3e-7. From -88.8 down it is infinite.
///
/// It takes less work than [`exp`], since it has no use for small powers, and need not keep a NaN,
/// which `x` carries.
/// The vectors are interleaved to hide the latency of each dependent operation.
#[inline(always)]
pub(crate) fn silu_divisors<S: Simd, const N: usize>(simd: S, x: [S::f32s; N]) -> [S::f32s; N] {
    // Adding it rounds to an integer, and leaves that integer plus 127 in the low bits.
    const ROUNDER: f32 = (3 << 22) as f32 + 127.0;
    // A minimax fit of `e^-r` for `|r| <= ln 2 / 2`, highest power first.
    const POLYNOMIAL: [f32; 6] =
        [-0.008290315, 0.04189793, -0.16667636, 0.4999915, -0.99999976, 1.0];
    let (mut rounded, mut rests) = (x, x);
    for n in 0..N {
        rests[n] = x[n].max(-88.8).min(40.0);
    }
    for n in 0..N {
        rounded[n] = rests[n].mul_add(-std::f32::consts::LOG2_E, ROUNDER);
    }
    for n in 0..N {
        let whole = rounded[n] - ROUNDER;
        rests[n] = whole.mul_add(LN_2[1], whole.mul_add(LN_2[0], rests[n]));
    }
    let mut sums = [S::f32s::splat(simd, POLYNOMIAL[0]); N];
    for &coefficient in &POLYNOMIAL[1..] {
        for n in 0..N {
            sums[n] = sums[n].mul_add(rests[n], coefficient);
        }
    }
    for n in 0..N {
        sums[n] = sums[n].mul_add(S::f32s::from_bits(rounded[n].to_bits() << 23), 1.0);
    }
    sums
}

/// SiLU and its derivative, given the [`silu_divisors`] of `x`.
#[inline(always)]
pub(crate) fn silu_and_slope<S: Simd>(simd: S, x: S::f32s, divisor: S::f32s) -> (S::f32s, S::f32s) {
    let share = S::f32s::splat(simd, 1.0) / divisor;
    (x * share, (x * share).mul_add(S::f32s::splat(simd, 1.0) - share, share))
}

/// `ln(1 + e^x)`, within 4e-7 from -86 up.
///
/// It is `max(x, 0) + ln(1 + u)` with `u = e^-|x|`, and `ln(1 + u) = 2 atanh(u / (2 + u))`, whose
/// series is short because the argument is at most 1/3.
#[inline(always)]
pub(crate) fn softplus<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    const SERIES: [f32; 7] =
        [2.0 / 13.0, 2.0 / 11.0, 2.0 / 9.0, 2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0, 2.0];
    let u = exp(simd, -x.abs());
    let s = u / (u + 2.0);
    horner(simd, s * s, SERIES).mul_add(s, x.simd_gt(0.0).select(x, S::f32s::splat(simd, 0.0)))
}

#[inline(always)]
fn horner<S: Simd, const N: usize>(simd: S, x: S::f32s, highest_first: [f32; N]) -> S::f32s {
    let mut sum = S::f32s::splat(simd, highest_first[0]);
    for &coefficient in &highest_first[1..] {
        sum = sum.mul_add(x, coefficient);
    }
    sum
}

#[cfg(test)]
mod tests {
    use fearless_simd::{Level, dispatch};

    use super::*;

    fn all(level: Level, x: f32) -> [f32; 4] {
        dispatch!(level, simd => {
            let x = SimdBase::splat(simd, x);
            [exp(simd, x)[0], sigmoid(simd, x)[0], (x / silu_divisors(simd, [x])[0])[0], softplus(simd, x)[0]]
        })
    }

    #[test]
    fn errors_are_within_the_stated_bounds() {
        let magnitudes = (1e-10f32.to_bits()..86f32.to_bits()).step_by(2003).map(f32::from_bits);
        for level in crate::levels() {
            for x in magnitudes.clone().flat_map(|x| [x, -x]) {
                let (wide, power) = (f64::from(x), f64::from(x).exp());
                let share = power / (1.0 + power);
                let wanted =
                    [(power, 1.5e-7), (share, 3e-7), (wide * share, 3e-7), (power.ln_1p(), 4e-7)];
                for (actual, (expected, bound)) in all(level, x).into_iter().zip(wanted) {
                    let error = (f64::from(actual) / expected - 1.0).abs();
                    assert!(error <= bound, "{actual} for {expected} at {x} on {level:?}");
                }
            }
        }
    }

    #[test]
    fn the_ends_are_exact() {
        const INFINITY: f32 = f32::INFINITY;
        for level in crate::levels() {
            assert_eq!(all(level, 0.0)[..3], [1.0, 0.5, 0.0]);
            assert_eq!(all(level, -316.0), [0.0; 4]);
            assert_eq!(all(level, -87.1)[0], 0.0);
            assert_eq!(all(level, -INFINITY)[..2], [0.0; 2]);
            assert!(all(level, 88.7)[0].is_finite());
            assert_eq!(all(level, 100.0), [INFINITY, 1.0, 100.0, 100.0]);
            assert_eq!(all(level, INFINITY), [INFINITY, 1.0, INFINITY, INFINITY]);
            assert!(all(level, f32::NAN).iter().all(|x| x.is_nan()));
        }
    }
}
