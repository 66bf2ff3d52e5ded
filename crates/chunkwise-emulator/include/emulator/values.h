// CUDA's vector types, and its built-ins that concern one thread.
#pragma once
#include "emulator/hook.h"

#define CW_VECTORS(NAME, T)                                    \
    struct alignas(2 * sizeof(T)) NAME##2 { T x, y; };         \
    struct alignas(4 * sizeof(T)) NAME##4 { T x, y, z, w; };   \
    inline NAME##2 make_##NAME##2(T x, T y) { return {x, y}; } \
    inline NAME##4 make_##NAME##4(T x, T y, T z, T w) { return {x, y, z, w}; }
CW_VECTORS(float, float)
CW_VECTORS(int, i32)
CW_VECTORS(uint, u32)
#undef CW_VECTORS

struct alignas(16) ulonglong2 {
    u64 x, y;
};

using size_t = decltype(sizeof 0);

#define CW_LOAD(NAME)                  \
    template <class T>                 \
    CW_TWIN T NAME(const T* address) { \
        return *address;               \
    }
CW_LOAD(__ldg)
CW_LOAD(__ldca)
CW_LOAD(__ldcg)
CW_LOAD(__ldcs)
CW_LOAD(__ldcv)
CW_LOAD(__ldlu)
#undef CW_LOAD

#define CW_STORE(NAME)                       \
    template <class T>                       \
    CW_TWIN void NAME(T* address, T value) { \
        *address = value;                    \
    }
CW_STORE(__stcg)
CW_STORE(__stcs)
CW_STORE(__stwb)
CW_STORE(__stwt)
#undef CW_STORE

extern "C" {
int printf(const char* format, ...);
float ceilf(float), erff(float), exp2f(float), expf(float), expm1f(float), fabsf(float), floorf(float);
float log1pf(float), log2f(float), logf(float), rintf(float), sqrtf(float), tanhf(float), truncf(float);
float copysignf(float, float), powf(float, float), ldexpf(float, int), fmaf(float, float, float);
}

inline float __uint_as_float(u32 x) { return __builtin_bit_cast(float, x); }
inline float __int_as_float(i32 x) { return __builtin_bit_cast(float, x); }
inline u32 __float_as_uint(float x) { return __builtin_bit_cast(u32, x); }
inline i32 __float_as_int(float x) { return __builtin_bit_cast(i32, x); }

inline bool isnan(float x) { return x != x; }
inline bool isinf(float x) { return __builtin_isinf(x); }
inline bool isfinite(float x) { return __builtin_isfinite(x); }

// Unlike the host's, these order -0 below 0.
#define fmaxf emulator::maximum
#define fminf emulator::minimum

namespace emulator {

inline float maximum(float a, float b) { return b != b || a > b || (a == b && __float_as_int(a) >= 0) ? a : b; }
inline float minimum(float a, float b) { return -maximum(-a, -b); }

// Toward zero, to the nearest value that T has. NaN becomes 0, but the top bit alone in 64 bits.
template <class T>
inline T saturated(float x, T low, T high) {
    if (x != x) return sizeof(T) == 8 ? T(1ull << 63) : 0;
    return x <= float(low) ? low : x >= float(high) ? high : T(x);
}

}  // namespace emulator

inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __expf(float x) { return expf(x); }
inline float __logf(float x) { return logf(x); }
inline float __log2f(float x) { return log2f(x); }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
inline float __fdividef(float a, float b) { return fabsf(b) > 0x1p126f ? a * copysignf(0, b) : a / b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fsqrt_rn(float x) { return sqrtf(x); }
inline float __int2float_rn(i32 x) { return float(x); }
inline float __uint2float_rn(u32 x) { return float(x); }
inline float __ull2float_rn(u64 x) { return float(x); }
inline i32 __float2int_rz(float x) { return emulator::saturated<i32>(x, -0x7fffffff - 1, 0x7fffffff); }
inline i32 __float2int_rn(float x) { return __float2int_rz(rintf(x)); }
inline u32 __float2uint_rz(float x) { return emulator::saturated<u32>(x, 0, ~0u); }
inline u32 __float2uint_rn(float x) { return __float2uint_rz(rintf(x)); }
inline u64 __float2ull_rz(float x) { return emulator::saturated<u64>(x, 0, ~0ull); }

template <class A, class B>
inline auto min(A a, B b) {
    using T = decltype(a + b);
    if constexpr (kSame<T, float>) return fminf(a, b);
    return smaller<T>(a, b);
}

template <class A, class B>
inline auto max(A a, B b) {
    using T = decltype(a + b);
    if constexpr (kSame<T, float>) return fmaxf(a, b);
    return larger<T>(a, b);
}

inline int abs(int x) { return x < 0 ? -x : x; }
inline int __popc(u32 x) { return __builtin_popcount(x); }
inline int __popcll(u64 x) { return __builtin_popcountll(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(i64 x) { return __builtin_ffsll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(i64 x) { return x ? __builtin_clzll(x) : 64; }
inline u32 __umulhi(u32 a, u32 b) { return u64(a) * b >> 32; }
inline u64 __umul64hi(u64 a, u64 b) { return (unsigned __int128)a * b >> 64; }
inline u32 __funnelshift_l(u32 low, u32 high, u32 shift) { return (u64(high) << 32 | low) << shift % 32 >> 32; }
inline u32 __funnelshift_r(u32 low, u32 high, u32 shift) { return (u64(high) << 32 | low) >> shift % 32; }

inline u32 __byte_perm(u32 low, u32 high, u32 selectors) {
    u32 result = 0;
    for (int i = 0; i < 4; ++i) result |= u32(u8((u64(high) << 32 | low) >> (selectors >> 4 * i & 7) * 8)) << 8 * i;
    return result;
}
