// A thread's part of a dense, aligned row of T: kVecs vectors of 16 bytes, which it keeps in registers.
#pragma once
#include "norm/rows.cuh"

constexpr int kRun = kVecLen<T>;
using PackedRun = Packed<T, kRun>;

__device__ inline int column_of(int vec) { return (vec * kLanes + threadIdx.x % kLanes) * kRun; }

// The row that this thread's team takes as number `r` of kRows in a block's task.
__device__ inline u64 row_of(u64 task, int r) { return (task * kRows + r) * kTeams + threadIdx.x / kLanes; }

// Columns from `width` on are 0.
__device__ inline void load_row(PackedRun (&vecs)[kVecs], const T* row, int width) {
#pragma unroll
    for (int p = 0; p < kVecs; ++p) {
        vecs[p] = {};
        if (column_of(p) < width) vecs[p] = PackedRun::load(row + column_of(p));
    }
}

template <int kTensors>
__device__ inline void load_weight(float (&weight)[kRun], const Params<kTensors>& params, int vec) {
    const int column = column_of(vec) < params.width ? column_of(vec) : 0;
    if (params.dense_weight) {
        PackedRun::load(params.weight.template at<T>(params.group() * params.weight.stride[0] + column)).widen(weight);
    } else if (params.weight.present()) {
        params.weight.visit(params.weight_offset(column), [&](const auto* first) {
#pragma unroll
            for (int i = 0; i < kRun; ++i) weight[i] = ptx::to_float(first[params.weight.offset(0, i)]);
        });
    } else {
#pragma unroll
        for (int i = 0; i < kRun; ++i) weight[i] = 1;
    }
}
