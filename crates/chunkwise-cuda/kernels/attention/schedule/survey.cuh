// Finds how many of a piece's first tokens a head's summary can leave out, because the decay of the others is under
// 2^-24. With unit keys and beta from 0 to 2 no update grows the state, so that decay bounds all that came before.
//
// The block goes backwards from the piece's end, a window of 32 runs of tokens at a time.
#pragma once
#include "attention/common/decay.cuh"
#include "attention/schedule/split.cuh"

// It lives in shared memory.
class Survey {
public:
    // Returns a multiple of kStep, or kExact. All threads call it.
    __device__ int skipped(const Params& params, const Task& piece, int head) {
        const Problem& problem = params.problem;
        const int row = problem.sequences.packed() ? 0 : piece.sequence, len = piece.end - piece.begin;
        const int run_len = params.per_channel ? kChannelRun : kStep;
        float later = 0.0f;
#pragma unroll 1
        for (int seen = 0; seen < len; seen += kWarpSize * run_len) {
            // A piece is whole steps, so each run lies wholly inside it or wholly before it.
            const int left = len - seen - kOwnRuns * run_len * warp_index(), end = piece.token + piece.begin + left;
            float* own_sums = sums_ + kOwnRuns * warp_index();
            __syncthreads();
            if (params.per_channel) {
                sum_slowest_channels(problem, row, head, end, left, own_sums);
            } else {
                sum_steps(problem.gates, row, head, end, left, own_sums);
            }
            __syncthreads();
            const float through = later + prefix_sum(sums_[lane_index()]);
            if (const u32 enough = __ballot_sync(kFullWarp, through < kLog2Negligible)) {
                return larger(len - seen - __ffs(enough) * run_len, 0) / kStep * kStep;
            }
            later = __shfl_sync(kFullWarp, through, kWarpSize - 1);
            // The search ends where this rate would not be enough. Reading a decay per channel costs much more.
            const float reach = params.per_channel ? smaller(len, kMaxChannelTokens) : len;
            if (!(later * reach < kLog2Negligible * (seen + kWarpSize * run_len))) break;
        }
        return kExact;
    }

private:
    // With a margin for the gates' own rounding.
    static constexpr float kLog2Negligible = -24.25f;
    static constexpr int kOwnRuns = kWarpSize / kWarps, kChannelRun = 4, kMaxChannelTokens = 1024;

    // These two write the base-2 log-decay of a warp's runs, the latest first. Those end at token `end`, and only the
    // `left` tokens before that count.
    __device__ static void sum_steps(const Gates& gates, int row, int head, int end, int left, float* sums) {
        using Reader = GateReader<kOwnRuns * kStep, kUpdates>;
        constexpr int kRunLanes = kWarpSize / kOwnRuns;
        const int inputs = clamped(left, 0, kOwnRuns * kStep);
        Reader reader;
        reader.fetch(gates.log_decay, row, end - inputs, head, inputs);
        Reader::Values scales;
        float sum = 0.0f;
        for (float own : reader.own_log2_decays(gates, gates.constants(head, 0), inputs, scales, end - inputs).at)
            sum += own;
        // The runs that do not count have sums of 0, and wrap around to the last places.
        sum = sum_lanes<1, kRunLanes>(sum);
        if (lane_index() % kRunLanes == 0) sums[u32(inputs / kStep - 1 - lane_index() / kRunLanes) % kOwnRuns] = sum;
    }

    // The delta rule mixes channels, so each token counts with its own slowest one.
    __device__ static void sum_slowest_channels(const Problem& problem, int row, int head, int end, int left,
                                                float* sums) {
        constexpr int kTokens = kOwnRuns * kChannelRun;
        const Gates& gates = problem.gates;
        float slowest[kTokens];
#pragma unroll
        for (float& value : slowest) value = left > 0 ? kMinLog2Decay : 0.0f;
#pragma unroll 1
        for (int channel = lane_index(); left > 0 && channel < problem.key_dim; channel += kWarpSize) {
            const i64 last = gates.log_decay.offset(row, end - 1, head, channel);
            Fetched raw[kTokens];
#pragma unroll
            for (int i = 0; i < kTokens; ++i) raw[i] = gates.log_decay.fetch(last - i * gates.log_decay.stride[1]);
            const GateConstants constants = gates.constants(head, channel);
            with_gating(gates, [&](auto gating) {
#pragma unroll
                for (int i = 0; i < kTokens; ++i)
                    slowest[i] =
                        ptx::max_or_nan(slowest[i], gating.log2_decay(gates.log_decay.decode(raw[i]), constants));
            });
        }
#pragma unroll 1
        for (int step = 1; step < kWarpSize; step *= 2) {
#pragma unroll
            for (float& value : slowest) value = ptx::max_or_nan(value, __shfl_xor_sync(kFullWarp, value, step));
        }
#pragma unroll
        for (int i = 0; i < kTokens; i += kChannelRun) {
            if (lane_index() == 0)
                sums[i / kChannelRun] = slowest[i] + slowest[i + 1] + slowest[i + 2] + slowest[i + 3];
        }
    }

    float sums_[kWarpSize];
};
