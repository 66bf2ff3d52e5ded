// The sums of one slice that need no product, and their way into the gradients of its gates and its skip.
#pragma once
#include "attention/ssd/gradients/layout.cuh"
#include "common/packed.cuh"

// The two warpgroups of dq and dk share S . D.
__device__ inline void sum_states(Stage& stage, SliceSums& sums) {
    constexpr int kVectors = kKeyTiles * sizeof(Tile) / sizeof(Vec128);
    float sum = 0.0f;
#pragma unroll
    for (int first = 0; first < kVectors; first += 2 * kWarpgroupSize) {
        const Vec128 s = reinterpret_cast<Vec128*>(stage.states[0])[first + thread_index()];
        const Vec128 d = reinterpret_cast<Vec128*>(stage.states[1])[first + thread_index()];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            sum = fmaf(ptx::first_of<Input>(s.at[i]), ptx::first_of<Input>(d.at[i]), sum);
            sum = fmaf(ptx::second_of<Input>(s.at[i]), ptx::second_of<Input>(d.at[i]), sum);
        }
    }
    sum = sum_lanes(sum);
    if (lane_index() == 0) sums.states[thread_index() / kWarpSize] = sum;
}

// One warp writes a slice's partial sum of the skip's gradient, the sum of dO * V over the tokens. `stage` is null for
// a slot without a chunk. A lane has 8 columns of every fourth token.
__device__ inline void write_d_skip(const Params& p, const Task& task, int slice, Stage* stage) {
    if (!p.d_skip || task.key_range > 0) return;
    const int lane = lane_index(), first = lane / 4 * 8;
    float sums[8] = {};
#pragma unroll 4
    for (int step = 0; stage && step < kChunkLen / 4; ++step) {
        const int token = step / 2 * 8 + step % 2 + lane % 4 * 2;
        const auto d_out = Packed<Input, 8>::load(stage->tokens[0].at(token, first));
        const auto v = Packed<Input, 8>::load(stage->tokens[1].at(token, first));
#pragma unroll
        for (int i = 0; i < 8; ++i) sums[i] = fmaf(d_out[i], v[i], sums[i]);
    }
    scatter_sums<4>(sums);
    const int heads = p.problem.value_heads, width = p.problem.value_dim, head = p.slices.head(slice);
    if (p.skip_per_channel) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const int column = p.slices.first_column(slice) + 2 * lane + i;
            if (column < width) p.d_skip[(i64(task.slot) * heads + head) * width + column] = sums[i];
        }
        return;
    }
    const float total = sum_lanes(sums[0] + sums[1]);
    const i64 partial = i64(task.slot) * p.slices.per_head + slice % p.slices.per_head;
    if (lane == 0) p.d_skip[partial * heads + head] = total;
}

// One warp writes a slice's part of the gradients of the log-decay and of dt. Each lane has two neighbouring tokens.
__device__ inline void write_d_gates(const Params& p, const Task& task, int slice, Factors& factors,
                                     const SliceSums& sums) {
    if (!p.d_log_decay.present()) return;
    float states = 0.0f;
#pragma unroll
    for (float part : sums.states) states += part;
    const float last = factors.log2_decay[kChunkLen - 1];
    float later[2], earlier[2], d_dt[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
        const int t = 2 * lane_index() + i;
        const float column = (sums.columns[0][t] + sums.columns[1][t]) + (sums.columns[2][t] + sums.columns[3][t]);
        const float written = ptx::exp2(last - factors.log2_decay[t]) * sums.through_state[1][t];
        later[i] = factors.from_start[t] * sums.through_state[0][t] + sums.rows[t] - factors.dt[t] * column;
        earlier[i] = factors.dt[t] * written;
        d_dt[i] = column + sums.diagonal[t] + written;
    }
    // The lanes are reversed for the sum over later tokens.
    const int mirror = kWarpSize - 1 - lane_index();
    const float from_own =
        __shfl_sync(kFullWarp, prefix_sum(__shfl_sync(kFullWarp, later[0] + later[1], mirror)), mirror);
    const float next = __shfl_down_sync(kFullWarp, from_own, 1);
    const float previous = __shfl_up_sync(kFullWarp, prefix_sum(earlier[0] + earlier[1]), 1);
    const float before = (lane_index() > 0 ? previous : 0.0f) + factors.chunk_decay * states;
    const float d_log[2] = {from_own + before, (mirror > 0 ? next : 0.0f) + later[1] + (before + earlier[0])};
    const int part = slice % p.slices.per_head * p.key_ranges + task.key_range;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
        const int t = 2 * lane_index() + i;
        const i64 offset = p.d_dt.offset(task.row, task.first + t, p.slices.head(slice), part);
        if (t < task.len) *p.d_log_decay.at<float>(offset) = d_log[i], *p.d_dt.at<float>(offset) = d_dt[i];
    }
}
