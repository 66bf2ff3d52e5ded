// For f16 inputs: finds the largest magnitudes in a chunk of v and of do, which takes one more reading of both.
#pragma once
#include "attention/backward/common/record.cuh"
#include "common/packed.cuh"

// Of one head. It lives in shared memory.
class LargestValues {
public:
    // The whole block calls this. The loads of both tensors are in flight together.
    __device__ void find(const Params& params, const Chunk& chunk, int head) {
        const int columns = params.problem.value_dim, top = thread_index() / kAcross;
        u32 largest[2] = {};
#pragma unroll 1
        for (int column = thread_index() % kAcross * 8; column < columns; column += 8 * kAcross) {
            Packed<f16, 8> loaded[2][kPasses] = {};
#pragma unroll
            for (int direction = 0; direction < 2; ++direction) {
                const Tensor<4>& tensor = params.scans[direction].values;
                const f16* first = tensor.at<f16>(tensor.offset(chunk.row, chunk.token + top, head) + column);
                const i64 step = kDown * tensor.stride[1];
                if (column + 8 > columns) {
                    largest[direction] = with_rest(largest[direction], first, step, chunk.inputs - top, columns - column);
                    continue;
                }
#pragma unroll
                for (int pass = 0; pass < kPasses; ++pass) {
                    if (kDown * pass < chunk.inputs - top) loaded[direction][pass] = Packed<f16, 8>::load(first + pass * step);
                }
            }
#pragma unroll
            for (int i = 0; i < 2 * kPasses; ++i) {
                for (u32 pair : loaded[i % 2][i / 2].words) largest[i % 2] = ptx::max_abs_f16(largest[i % 2], pair);
            }
        }
#pragma unroll
        for (int direction = 0; direction < 2; ++direction) {
            const u32 pair = largest[direction];
            const float of_warp = largest_of_lanes(fmaxf(ptx::first_of<f16>(pair), ptx::second_of<f16>(pair)));
            if (lane_index() == 0) of_warps_[direction][thread_index() / kWarpSize] = of_warp;
        }
    }

    // Of v, or of do. A whole warp calls this, after a barrier of the block.
    __device__ float of(Direction direction) const {
        return largest_of_lanes(of_warps_[direction][lane_index() % kWarps]);
    }

private:
    static constexpr int kAcross = 16, kDown = kThreads / kAcross, kPasses = kChunkLen / kDown;

    // Takes in the last `columns` of this thread's rows, which are fewer than a vector's.
    __device__ static u32 with_rest(u32 largest, const f16* first, i64 step, int rows, int columns) {
#pragma unroll 1
        for (; rows > 0; rows -= kDown, first += step) {
#pragma unroll 1
            for (int i = 0; i < columns; ++i) largest = ptx::max_abs_f16(largest, first[i].bits);
        }
        return largest;
    }

    float of_warps_[2][kWarps];
};
