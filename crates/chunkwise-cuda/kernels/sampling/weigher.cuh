// A token's weight is an integer, made by IEEE operations alone, which the CPU's kernel repeats one
// for one. `docs/reference/sampling.md` has the definition, which must never change.
#pragma once
#include "sampling/rows.cuh"

struct Weigher {
    static constexpr bool kLogits = true;
    static constexpr float kLargest = 0x1.fffffep127f;

    float scale;  // from a difference of logits to the binary logarithm of a ratio of probabilities
    float min_p;
    float unit;   // the weight of the likeliest token
    float reach;  // no logit further below the maximum has any weight
    float maximum;
    float least;  // nor has one below this, which top-k and top-p raise

    __device__ Weigher(float temperature, float min_p, int fraction_bits)
        : min_p(min_p), unit(power_of_two(fraction_bits)) {
        constexpr float kMinNormal = 0x1p-126f;
        scale = temperature == 0.0f ? kLargest : clamped(__fdiv_rn(kLog2E, temperature), kMinNormal, kLargest);
        reach = temperature == 0.0f ? 0.0f : reach_of(larger(ptx::log2(min_p), -40.0f));
    }

    __device__ void set_maximum(float logit) { maximum = logit, least = logit - reach; }

    // No logit below this has a weight, whatever min-p is.
    __device__ float floor() const { return larger(maximum - reach_of(-40.0f), -kLargest); }

    __device__ bool may_weigh(float logit) const { return logit >= least; }

    __device__ u64 weight(float logit) const {
        const float ratio = this->ratio(logit);
        return __float2ull_rz(may_weigh(logit) && ratio >= min_p ? ratio * unit : 0.0f);
    }

    __device__ u64 weight(const PackedRun& vec) const {
        u64 sum = 0;
#pragma unroll
        for (int i = 0; i < kVecLen; ++i) sum += weight(vec[i]);
        return sum;
    }

private:
    // The margin is far wider than any rounding, so this bound decides nothing that the weights would not.
    __device__ float reach_of(float log2_ratio) const { return __fdiv_rn(0.01f - log2_ratio, scale); }

    // A token's probability over that of the likeliest.
    __device__ float ratio(float logit) const {
        constexpr float kRounder = 3 << 22;  // adding it rounds to an integer, and leaves that in the low bits
        const float exponent = fmaxf(__fmul_rn(__fadd_rn(logit, -maximum), scale), -64.0f);
        const float rounded = __fadd_rn(exponent, kRounder);
        const float fraction = __fadd_rn(exponent, -__fadd_rn(rounded, -kRounder));
        float power = __fmaf_rn(0.0013264727f, fraction, 0.009671513f);
        power = __fmaf_rn(power, fraction, 0.055507336f);
        power = __fmaf_rn(power, fraction, 0.24022242f);
        power = __fmaf_rn(power, fraction, 0.693147f);
        power = __fmaf_rn(power, fraction, 1.0f);
        return __uint_as_float(__float_as_uint(power) + (__float_as_uint(rounded) << 23));
    }
};
