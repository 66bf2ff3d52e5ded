#pragma once
#include "emulator/values.h"

namespace emulator {

// The neighbour whose last bit is set, if `x` is no float. Rounding that again is as rounding `x` once.
inline float round_to_odd(double x) {
    const float nearest = float(x);
    if (nearest == x || x != x) return nearest;
    return __uint_as_float((__float_as_uint(nearest) - (fabsf(nearest) > __builtin_fabs(x))) | 1);
}

}  // namespace emulator

namespace ptx {

inline float to_float(float x) { return x; }

inline float to_float(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }

inline float to_float(f16 x) { return __builtin_bit_cast(_Float16, x.bits); }

template <class T>
inline T round_to(float x) {
    constexpr u16 kNan = 0x7fff;
    if constexpr (kSame<T, bf16>) {
        const u32 bits = __float_as_uint(x);
        return {x != x ? kNan : u16((bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
    } else if constexpr (kSame<T, f16>) {
        return {x != x ? kNan : __builtin_bit_cast(u16, _Float16(x))};
    } else {
        return x;
    }
}

template <class T>
inline u32 pack(float first, float second) {
    return u32(round_to<T>(second).bits) << 16 | round_to<T>(first).bits;
}

inline u32 pack_finite_f16(float first, float second) {
    const auto finite = [](float x) { return x < -65504.0f ? -65504.0f : x > 65504.0f ? 65504.0f : x; };
    return pack<f16>(finite(first), finite(second));
}

template <class T>
inline float first_of(u32 pair) {
    return to_float(T{u16(pair)});
}

template <class T>
inline float second_of(u32 pair) {
    return to_float(T{u16(pair >> 16)});
}

template <class T>
inline u32 fma_pairs(u32 a, u32 b, u32 c) {
    return pack<T>(emulator::round_to_odd(double(first_of<T>(a)) * first_of<T>(b) + first_of<T>(c)),
                   emulator::round_to_odd(double(second_of<T>(a)) * second_of<T>(b) + second_of<T>(c)));
}

inline u32 max_abs_f16(u32 a, u32 b) {
    return pack<f16>(fmaxf(fabsf(first_of<f16>(a)), fabsf(first_of<f16>(b))),
                     fmaxf(fabsf(second_of<f16>(a)), fabsf(second_of<f16>(b))));
}

}  // namespace ptx
