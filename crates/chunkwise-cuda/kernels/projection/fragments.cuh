// The epilogue: stores a warp's accumulators, which are laid out as in `ptx/mma.cuh`.
#pragma once
#include "projection/operands.cuh"

// Lane q of each four ends up with what lanes 0 to 3 had in `words[q]`.
__device__ inline void transpose_in_quads(Vec128& words) {
#pragma unroll
    for (int bit = 1; bit <= 2; bit *= 2) {
        const bool upper = threadIdx.x & bit;
#pragma unroll
        for (int low = 0; low < 4; ++low) {
            if (low & bit) continue;
            const u32 received = __shfl_xor_sync(kFullWarp, upper ? words.at[low] : words.at[low + bit], bit);
            words.at[low] = upper ? received : words.at[low];
            words.at[low + bit] = upper ? words.at[low + bit] : received;
        }
    }
}

// Stores 16 tokens of 2 kCount columns, after adding `biases`, which start at `first_column` too.
// Tokens before `min_token` are left out. It leaves `sums` undefined.
template <int kCount>
__device__ inline void store_fragments(const Operands& operands, float (&sums)[kCount], const float* biases,
                                       i64 min_token, i64 first_token, i64 first_column) {
    static_assert(kCount % 16 == 0);
    const TokenRows& out = operands.out;
    const int lane = threadIdx.x % kWarpSize, pair = lane % 4 * 2;
    i64 start[2];
    int end[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const i64 token = first_token + 8 * half + lane / 4;
        start[half] = out.offset(token) + out.last.offset(first_column);
        end[half] = token >= min_token && token < operands.tokens
                        ? clamped<i64>(operands.columns - first_column, 0, 2 * kCount)
                        : 0;
    }
    if (out.is_vectorized && out.last.dtype == (kSame<Element, bf16> ? DType::kBf16 : DType::kF16)) {
#pragma unroll
        for (int first = 0; first < 2 * kCount; first += 32) {
            Vec128 words[2];
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                const float *values = &sums[first / 2 + 2 * i], *bias = &biases[first + i / 2 * 8 + pair];
                words[i % 2].at[i / 2] = ptx::pack<Element>(values[0] + bias[0], values[1] + bias[1]);
            }
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                transpose_in_quads(words[half]);
                auto* vecs = reinterpret_cast<Vec128*>(out.last.at<Element>(start[half])) + lane % 4;
                if (first + 4 * pair < end[half]) vecs[first / 8] = words[half];
            }
        }
        return;
    }
    // The loop stays rolled. Registers cannot be indexed at run time, so each iteration shifts the sums down by one
    // block.
#pragma unroll 1
    for (int first = 0; first < 2 * kCount; first += 16) {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const int half = i / 2 % 2, column = first + i / 4 * 8 + pair + i % 2;
            if (column < end[half]) out.last.store(start[half] + out.last.offset(column), sums[i] + biases[column]);
        }
#pragma unroll
        for (int i = 8; i < kCount; ++i) sums[i - 8] = sums[i];
    }
}
