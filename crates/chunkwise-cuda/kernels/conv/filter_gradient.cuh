// A thread's partial sums of the gradients of the weights and biases of N neighbouring channels.
#pragma once
#include "conv/inputs.cuh"

template <int N>
struct FilterGradient {
    float planes[kWidth + 1][N];  // the taps, then the bias

    // Adds a token whose sum of taps has the gradient `g`.
    template <class Input>
    __device__ void add(int c, u32 mask, float g, Input input_of_tap) {
#pragma unroll
        for (int tap = 0; tap < kWidth; ++tap) {
            if (mask >> tap & 1) planes[tap][c] = __fmaf_rn(g, input_of_tap(tap), planes[tap][c]);
        }
        if (mask >> (kWidth - 1) & 1) planes[kWidth][c] = __fadd_rn(planes[kWidth][c], g);
    }

    // Into `[count, W + 1, channels]`, for `sum_partials`.
    __device__ void store(float* partials, i64 partial, i64 channel, i64 channels) const {
#pragma unroll
        for (int plane = 0; plane <= kWidth; ++plane) {
            Packed<f32, N>::rounded(planes[plane])
                .store(partials + (partial * (kWidth + 1) + plane) * channels + channel);
        }
    }
};
