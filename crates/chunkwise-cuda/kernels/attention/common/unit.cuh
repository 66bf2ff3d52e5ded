// Scaling for f16 operands. Both operands of a tensor-core product have one type, and states and gradients can lie far
// outside the range of f16. So a value is divided by a "unit", a power of two, before it is rounded.
#pragma once
#include "tile/lanes.cuh"

// The unit that brings `largest` to between 2^13 and 2^14. It is from 2^-60 to 2^60, so that the product and the ratio
// of two units are normal numbers.
__device__ inline float unit_for(float largest) {
    const int exponent = int(__float_as_uint(largest) >> 23 & 0xff) - 13;
    return __uint_as_float(clamped(exponent, 127 - 60, 127 + 60) << 23);
}

// The exact reciprocal of a unit.
__device__ inline float inverse_of(float unit) { return __uint_as_float((254u << 23) - __float_as_uint(unit)); }

// The largest magnitude among a warp's values. The whole warp calls this.
template <int kCount>
__device__ inline float largest_in_warp(const float (&values)[kCount]) {
    float largest[4] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) largest[i % 4] = fmaxf(largest[i % 4], fabsf(values[i]));
    return largest_of_lanes(fmaxf(fmaxf(largest[0], largest[1]), fmaxf(largest[2], largest[3])));
}

// The unit in which a warp of a forward kernel holds its columns of a state. The whole warp calls each member function.
//
// Each unit depends only on the values at hand, so no bit depends on where a sequence was cut or on a later token.
// Units are 2^8 apart, so they seldom change, and only a change costs a pass over the state.
class StateUnit {
public:
    // The state's elements are below this many units while it is an operand.
    static constexpr float kLargest = 0x1p12f;

    __device__ float get() const { return unit_; }

    // Call it before the state is rounded.
    template <int kCount>
    __device__ void fit_state(float (&state)[kCount]) {
        change(state, coarse_unit(largest_in_warp(state) * unit_));
    }

    // Makes room for an operand whose product is added to the state, after the state's `decay`. Returns the factor that
    // takes that operand to the state's unit.
    template <int kCount>
    __device__ float fit_writes(float (&state)[kCount], float largest, float decay) {
        const bool fits = largest < 0x1p15f * unit_ && fmaxf(largest, 0x1p4f * decay * unit_) >= 0x1p-2f * unit_;
        if (!fits) change(state, coarse_unit(fmaxf(largest, kLargest * decay * unit_)));
        return inverse_of(unit_);
    }

    // Call it before the state is stored or loaded.
    template <int kCount>
    __device__ void remove(float (&state)[kCount]) {
        change(state, 1.0f);
    }

private:
    // It brings `largest` to between 2^4 and `kLargest`.
    __device__ static float coarse_unit(float largest) {
        const int exponent = int(__float_as_uint(largest) >> 23 & 0xff) - 127 - 4;
        return __uint_as_float((127 + clamped(exponent & ~7, -56, 56)) << 23);
    }

    template <int kCount>
    __device__ void change(float (&state)[kCount], float unit) {
        if (unit == unit_) return;
        const float factor = unit_ * inverse_of(unit);
#pragma unroll
        for (float& value : state) value *= factor;
        unit_ = unit;
    }

    float unit_ = 1.0f;
};
