// What the gated norm's kernels share. kLanes neighbouring threads, a team, work on one row.
//
//     n = x r      r = 1 / sqrt(mean(x^2) + eps)      y = n * weight * a(gate)
//
// With m = d_out * weight * a(gate):
//
//     d_x = r (m - n mean(m n))      d_gate = d_out * n * weight * a'(gate)      d_weight = sum of d_out * n * a(gate)
//
// With kGateFirst, x * a(gate) takes the place of x, and a(gate) is 1 elsewhere in these formulas.
//
// Block b works on the rows of group b % groups, which share a row of the weight. Rows are counted within that group.
#pragma once
#include "common/packed.cuh"
#include "common/sigmoid.cuh"
#include "config.cuh"
#include "ptx/shared.cuh"

constexpr int kRowAxes = 7;
constexpr int kTeams = kThreads / kLanes;

// Indices into `Params::tensors`. The forward pass has the first three.
enum : int { kX, kGate, kOut, kDOut = kOut, kDX, kDGate };

// Its host mirror is in `src/norm/params.rs`.
template <int kTensors>
struct Params {
    Tensor<1 + kRowAxes> tensors[kTensors];  // the columns, then the axes of rows, fastest first
    i64 sizes[kRowAxes];
    Tensor<2> weight;  // [groups, width]
    float* partials;   // [blocks, width] of d_weight, or null
    i64 rows;          // of each group
    i64 width;
    i32 axes;
    u32 groups;
    float eps;
    float inverse_width;
    bool dense_weight;  // whether it is aligned to 16 bytes, and of the kernel's type

    __device__ u32 group() const { return kGrouped ? blockIdx.x % groups : 0; }

    // This block's number among those of its group, and how many those are.
    __device__ u32 first_task() const { return kGrouped ? blockIdx.x / groups : blockIdx.x; }
    __device__ u32 task_stride() const { return kGrouped ? gridDim.x / groups : gridDim.x; }

    __device__ i64 weight_offset(i64 column) const { return weight.offset(group(), column); }

    // Where a row starts in each tensor.
    __device__ void locate(u64 row, i64 (&offsets)[kTensors]) const {
        if constexpr (kGrouped) row = row * groups + group();
#pragma unroll
        for (int i = 0; i < kTensors; ++i) offsets[i] = 0;
        int axis = 0;
#pragma unroll 1
        for (; axis + 1 < axes; ++axis) {
            const u64 outer = row / u64(sizes[axis]), index = row - outer * sizes[axis];
#pragma unroll
            for (int i = 0; i < kTensors; ++i) offsets[i] += index * tensors[i].stride[1 + axis];
            row = outer;
        }
#pragma unroll
        for (int i = 0; i < kTensors; ++i) offsets[i] += row * tensors[i].stride[1 + axis];
    }

    __device__ float inverse_rms(float squares) const { return ptx::reciprocal_sqrt(squares * inverse_width + eps); }
};

struct Activation {
    float value;
    float slope;

    __device__ explicit Activation(float gate) {
        const float sigma = sigmoid(gate);
        value = kSilu ? gate * sigma : sigma;
        slope = kSilu ? silu_slope(gate, sigma) : sigma * (1 - sigma);
    }

    // The factor on x before the norm, and that on its result.
    __device__ float before() const { return kGateFirst ? value : 1; }
    __device__ float after() const { return kGateFirst ? 1 : value; }
};

// One element's gradients, given its row's r and mean(m n).
struct Gradients {
    float d_x, d_gate, d_weight;

    __device__ Gradients(float x, float gate, float weight, float d_out, float scale, float mean) {
        const Activation activation(gate);
        const float normed = x * activation.before() * scale, gated = d_out * activation.after();
        const float d_input = scale * (gated * weight - normed * mean);
        d_x = d_input * activation.before();
        d_gate = kGateFirst ? d_input * x * activation.slope : d_out * activation.slope * weight * normed;
        d_weight = gated * normed;
    }
};

template <int N>
using WarpSums = float[N][kThreads / kWarpSize];

// Replaces each of N values by its sum over the team. The whole block must call it.
template <int N>
__device__ inline void sum_over_team(float (&values)[N], WarpSums<N>& shared) {
#pragma unroll
    for (int distance = smaller(kLanes, kWarpSize) / 2; distance > 0; distance /= 2) {
#pragma unroll
        for (int i = 0; i < N; ++i) values[i] += __shfl_xor_sync(kFullWarp, values[i], distance);
    }
    if constexpr (kLanes > kWarpSize) {
        constexpr int kTeamWarps = ceil_div(kLanes, kWarpSize);
        const int warp = threadIdx.x / kWarpSize;
        __syncthreads();
#pragma unroll
        for (int i = 0; i < N; ++i) {
            if (threadIdx.x % kWarpSize == 0) shared[i][warp] = values[i];
        }
        __syncthreads();
#pragma unroll
        for (int i = 0; i < N; ++i) {
            values[i] = 0;
#pragma unroll
            for (int other = 0; other < kTeamWarps; ++other)
                values[i] += shared[i][warp / kTeamWarps * kTeamWarps + other];
        }
    }
}
