// Conversions between f32 and the 16-bit types, and arithmetic on pairs of those.
// A pair is a u32 with its first value in the low half. Rounding is to nearest even.
#pragma once
#include "common/types.cuh"

namespace ptx {

__device__ inline float to_float(float x) { return x; }

__device__ inline float to_float(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }

__device__ inline float to_float(f16 x) {
    float y;
    asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
    return y;
}

template <class T>
__device__ inline T round_to(float x) {
    T y;
    if constexpr (kSame<T, bf16>) {
        asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
    } else if constexpr (kSame<T, f16>) {
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
    } else {
        y = x;
    }
    return y;
}

template <class T>
__device__ inline u32 pack(float first, float second) {
    static_assert(sizeof(T) == 2);
    u32 pair;
    if constexpr (kSame<T, bf16>) {
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    } else {
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    }
    return pair;
}

// As `pack<f16>`, but what is too large, or infinite, becomes the largest finite value of its sign.
__device__ inline u32 pack_finite_f16(float first, float second) {
    u32 pair;
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

template <class T>
__device__ inline float first_of(u32 pair) {
    return to_float(T{u16(pair)});
}

template <class T>
__device__ inline float second_of(u32 pair) {
    if constexpr (kSame<T, bf16>)
        return __uint_as_float(pair & 0xffff0000u);
    else
        return to_float(T{u16(pair >> 16)});
}

// a * b + c on both halves, rounded once.
template <class T>
__device__ inline u32 fma_pairs(u32 a, u32 b, u32 c) {
    u32 d;
    if constexpr (kSame<T, bf16>) {
        asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
    } else {
        asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
    }
    return d;
}

// The larger magnitude in each half of two pairs of f16. A NaN is ignored.
__device__ inline u32 max_abs_f16(u32 a, u32 b) {
    u32 d;
    asm("{\n.reg .b32 a, b;\nabs.f16x2 a, %1;\nabs.f16x2 b, %2;\nmax.f16x2 %0, a, b;\n}" : "=r"(d) : "r"(a), "r"(b));
    return d;
}

}  // namespace ptx
