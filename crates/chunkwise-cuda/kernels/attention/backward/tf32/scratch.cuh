// What the two kernels in f32's accuracy keep in scratch memory for each place. It is all f32, and padded with zeros.
#pragma once
#include "attention/backward/problem.cuh"

static_assert(sizeof(Params) == kParamBytes);

// A place has a state `[columns][channels]` in each direction. After the state come W in the forward direction, and dv
// and do in the reverse one, each as `[kChunkLen][columns]`.
struct KeptLayout {
    int channels, columns;

    __device__ explicit KeptLayout(const Problem& problem)
        : channels(ceil_div<u32>(problem.key_dim, 64) * 64), columns(ceil_div<u32>(problem.value_dim, 16) * 16) {}

    __device__ float* state(const Params& params, Direction direction, i64 place) const {
        return static_cast<float*>(params.scans[direction].states) +
               place * (columns * (channels + (1 + direction) * kChunkLen));
    }

    __device__ float* solved(const Params& params, Direction direction, i64 place) const {
        return state(params, direction, place) + columns * channels;
    }

    __device__ float* d_out(const Params& params, i64 place) const {
        return solved(params, kReverse, place) + kChunkLen * columns;
    }
};
