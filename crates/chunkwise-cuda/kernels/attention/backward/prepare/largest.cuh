// For f16 inputs: finds the largest magnitudes in a chunk of v and of do, which takes one more reading of them.
#pragma once
#include "attention/backward/common/record.cuh"
#include "common/packed.cuh"

// The largest magnitude in the pairs of f16 that a warp's lanes hold.
__device__ inline float largest_of_pairs(u32 pair) {
    return largest_of_lanes(fmaxf(ptx::first_of<f16>(pair), ptx::second_of<f16>(pair)));
}

// Returns that of this warp's part of v, and if kTensors is 2 also that of do. An aligned run of kTeam threads calls
// this.
template <int kTensors, int kTeam>
__device__ inline Vector<float, kTensors> largest_values(const Params& params, const Chunk& chunk, int head) {
    constexpr int kAcross = 16, kDown = kTeam / kAcross, kPasses = kChunkLen / kDown;
    const int columns = params.problem.value_dim, top = thread_index() % kTeam / kAcross, rows = chunk.inputs - top;
    u32 largest[kTensors] = {};
#pragma unroll 1
    for (int column = thread_index() % kAcross * 8; column < columns; column += 8 * kAcross) {
        Packed<f16, 8> loaded[kTensors][kPasses] = {};
#pragma unroll
        for (int n = 0; n < kTensors; ++n) {
            const Tensor<4>& tensor = params.scans[n].values;
            const f16* first =
                tensor.at<f16>(tensor.offset(u32(chunk.row), u32(chunk.token + top), u32(head)) + column);
            const i64 step = kDown * tensor.stride[1];
            if (column + 8 <= columns) {
#pragma unroll
                for (int i = 0; i < kPasses; ++i) {
                    if (kDown * i < rows) loaded[n][i] = Packed<f16, 8>::load(first + i * step);
                }
                continue;
            }
            // The last columns are fewer than a vector's.
#pragma unroll 1
            for (int row = 0; row < rows; row += kDown, first += step) {
#pragma unroll 1
                for (int i = 0; column + i < columns; ++i) largest[n] = ptx::max_abs_f16(largest[n], first[i].bits);
            }
        }
#pragma unroll
        for (int i = 0; i < kTensors * kPasses; ++i) {
            u32& own = largest[i % kTensors];
            for (u32 pair : loaded[i % kTensors][i / kTensors].words) own = ptx::max_abs_f16(own, pair);
        }
    }
    Vector<float, kTensors> results;
#pragma unroll
    for (int n = 0; n < kTensors; ++n) results.at[n] = largest_of_pairs(largest[n]);
    return results;
}
