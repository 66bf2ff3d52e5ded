// The states of kTile channels in shared memory, in the same order as in global memory: with kChannelRows a dense
// [kTile, kStateLen] array of S, and else its transpose. A "member" is a group of kVector neighbouring channels, which
// one lane handles at a time.
#pragma once
#include "conv/inputs.cuh"

constexpr int kMembers = kTile / kVector;
using State = float[kStateLen][kVector];

class alignas(16) StateTile {
    using Run = Packed<S, kVector>;

public:
    // Visits this lane's 16-byte vectors: where each is here and in global memory, and whether it exists.
    template <class Visit>
    __device__ void for_each_vec(const Tensor<3>& states, i64 slot, i64 channel, u32 channels, Visit visit) {
        constexpr int kLen = kStateLen * kTile, kLenAtOnce = kWarpSize * kVecLen<S>;
        S* origin = states.at<S>(states.offset(slot) + channel * (kChannelRows ? kStateLen : 1));
#pragma unroll
        for (int first = 0; first < kLen; first += kLenAtOnce) {
            const u32 at = first + threadIdx.x % kWarpSize * kVecLen<S>;
            if (first + kLenAtOnce > kLen && at >= kLen) break;
            if constexpr (kChannelRows) {
                visit(values_ + at, origin + at, at < channels * kStateLen);
            } else {
                visit(values_ + at, origin + at / kTile * states.stride[2] + at % kTile, at % kTile < channels);
            }
        }
    }

    __device__ void get(int member, State& state) {
#pragma unroll
        for (int index = 0; index < kStateLen; ++index) {
            const Run packed = run(member, index);
#pragma unroll
            for (int i = 0; i < kVector; ++i) element(state, index, i) = packed[i];
        }
    }

    // One column, whose index is known only at run time.
    __device__ void get_column(int member, int index, float (&column)[kVector]) {
        if constexpr (kChannelRows) {
#pragma unroll
            for (int i = 0; i < kVector; ++i)
                column[i] = ptx::to_float(values_[(member * kVector + i) * kStateLen + index]);
        } else {
            run(member, index).widen(column);
        }
    }

    __device__ void put(int member, State& state) {
#pragma unroll
        for (int index = 0; index < kStateLen; ++index) {
            float unpacked[kVector];
#pragma unroll
            for (int i = 0; i < kVector; ++i) unpacked[i] = element(state, index, i);
            run(member, index) = Run::rounded(unpacked);
        }
    }

private:
    // A member's state is kStateLen runs.
    __device__ Run& run(int member, int index) {
        return reinterpret_cast<Run*>(values_)[kChannelRows ? member * kStateLen + index : index * kMembers + member];
    }

    __device__ static float& element(State& state, int run, int i) {
        const int flat = run * kVector + i;
        return kChannelRows ? state[flat % kStateLen][flat / kStateLen] : state[run][i];
    }

    S values_[kStateLen * kTile];
};
