// For f16 inputs: completes each chunk's `Bounds`, which takes one more reading of v and do.
//
// Grid: one block per (slot, value head). Its first warpgroup reads v, and its second do.
#include "attention/backward/common/record.cuh"
#include "common/launch.cuh"
#include "common/packed.cuh"

struct Shared {
    float largest[kWarps];
};
static_assert(sizeof(Shared) <= kSharedBytes && kThreads == 2 * kWarpgroupSize);

// The largest magnitude in this thread's part of a chunk. Magnitudes are ordered as their bits are.
__device__ inline float largest_value(const Tensor<4>& tensor, const Chunk& chunk, int head, int columns) {
    constexpr int kAcross = 16, kDown = kWarpgroupSize / kAcross, kPasses = kChunkLen / kDown;
    const int top = threadIdx.x % kWarpgroupSize / kAcross;
    const f16* first = tensor.at<f16>(tensor.offset(chunk.row, chunk.token + top, head));
    u32 largest = 0;
#pragma unroll 1
    for (int column = threadIdx.x % kAcross * 8; column < columns; column += 8 * kAcross) {
        if (column + 8 > columns) {
#pragma unroll 1
            for (int token = 0; top + token < chunk.inputs; token += kDown) {
#pragma unroll 1
                for (int i = column; i < columns; ++i)
                    largest = larger(largest, u32(first[token * tensor.stride[1] + i].bits) << 17);
            }
            break;
        }
        Packed<f16, 8> loaded[kPasses] = {};
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
            if (top + kDown * pass < chunk.inputs)
                loaded[pass] = Packed<f16, 8>::load(first + kDown * pass * tensor.stride[1] + column);
        }
#pragma unroll
        for (int n = 0; n < 4 * kPasses; ++n) {
            const u32 pair = loaded[n / 4].words[n % 4];
            largest = larger(largest, larger(pair << 1, pair << 17));
        }
    }
    return ptx::to_float(f16{u16(largest >> 17)});
}

extern "C" __global__ void __launch_bounds__(kThreads, 4)
    attention_backward_bounds(const __grid_constant__ Params params) {
    Shared& shared = ptx::shared_memory<Shared>();
    follow_earlier_kernels();
    const u32 heads = params.problem.value_heads;
    const Chunk chunk = params.chunk_in(blockIdx.x / heads);
    if (chunk.inputs == 0) return;
    const Direction direction = Direction(group_index());
    const float own =
        largest_value(params.scans[direction].values, chunk, blockIdx.x % heads, params.problem.value_dim);
    const float of_warp = largest_of_lanes(own);
    if (lane_index() == 0) shared.largest[threadIdx.x / kWarpSize] = of_warp;
    __syncthreads();
    if (warp_in_group() > 0) return;
    const float value = largest_of_lanes(shared.largest[kWarpgroupWarps * direction + lane_index() % kWarpgroupWarps]);
    Record& record = params.records[blockIdx.x];
    float weights = 0.0f, decayed = 0.0f, factor = 0.0f;
#pragma unroll
    for (int token = lane_index(); token < kChunkLen; token += kWarpSize) {
        const float through = record.meta.log2_decay[token], last = record.meta.log2_decay[kChunkLen - 1];
        const float weight = token >= chunk.inputs   ? 0.0f
                             : direction == kForward ? fabsf(record.factors.beta[token])
                                                     : 1.0f;
        weights += weight;
        decayed += weight * ptx::exp2(direction == kForward ? last - through : through);
        const bool has_key = record.factors.carry[token] != 0.0f || record.factors.k_read[token] != 0.0f;
        const float write = has_key ? record.meta.write[token] : 0.0f;
        factor = fmaxf(factor, fabsf(direction == kForward ? write : record.factors.q_read[token]));
    }
    weights = sum_lanes(weights), decayed = sum_lanes(decayed), factor = largest_of_lanes(factor);
    if (lane_index() > 0) return;
    Bounds& bounds = record.bounds;
    const float each = value * (direction == kForward ? bounds.k : bounds.q);
    bounds.values[direction] = value;
    bounds.growth[direction] = weights * each;
    bounds.carried[direction] = decayed * each;
    (direction == kForward ? bounds.write : bounds.q_read) = factor;
}
