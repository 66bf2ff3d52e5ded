// A head's gradients under a decay per channel of any strength.
//
// The decay between a pair of tokens is factored at reference tokens, the "anchors": q and k are each multiplied by the
// decay between their own token and an anchor. The decay's gradient uses the same rounded values, so a pair's two terms
// in it cancel as exactly as f32 allows. Each warp chooses between two ways to place the anchors.
#pragma once
#include "attention/backward/gradients/channels/gate.cuh"
#include "attention/backward/gradients/channels/mild.cuh"
#include "attention/backward/gradients/channels/steep.cuh"

// Whether dbeta of some token has to be summed over the channels. The whole warp calls this.
__device__ inline bool has_tiny_beta(TokenMeta& meta, int inputs) {
    const auto is_tiny = [&](int token) { return token < inputs && !dv_gives_d_beta(meta, token); };
    return __any_sync(kFullWarp, is_tiny(lane_index()) | is_tiny(kWarpSize + lane_index()));
}

// The gradients of Q K^T and K K^T have been written to shared memory, but no barrier has followed yet.
template <class AnyTiles>
__device__ inline void differentiate_channels(const Params& params, Shared& shared, AnyTiles& tiles, const Task& task,
                                              KeySums& sums, KeyGradients& gradients) {
    const int inputs = task.chunk.inputs;
    const ChannelGate gate(params, shared, tiles.gate[group_index()], inputs);
    ChunkDecays decays;
    gate.find_decays(decays);
    __syncthreads();
    TileSums steps{Unset()};
    const ChannelWarp warp = {params, shared, inputs, decays, gradients, steps};
    const auto own_sums = [&]() -> WarpSums& { return shared.warp_sums[thread_index() / kWarpSize]; };
    MildChannels mild(warp);
    const bool is_mild = mild.applies() & !has_tiny_beta(shared.meta, inputs);
    // In this form ptxas places the mild path's code first, for the reason that `common/code_order.cuh` gives.
    if (__builtin_expect(__any_sync(kFullWarp, !is_mild), false)) {
        SteepChannels(warp).run(sums, own_sums().written);
    } else {
        mild.run(sums);
    }
    const Vector<GateGradients, 2> totals = gate.store_gradient(steps, !is_mild);
    const float a_log = sum_lanes(totals.at[0].a_log + totals.at[1].a_log);
    const float biases[] = {sum_lanes<1, 4>(totals.at[0].raw), sum_lanes<1, 4>(totals.at[1].raw)};
    const float bias = sum_lanes<4>(biases[0] + biases[1]);
    if (lane_index() == 0) own_sums().gate[0] = a_log, own_sums().gate[1] = bias;
    const int channel = kTileColumns * task.first_tile + own_channel(quad_lane() % 2);
    if (params.bias_sums != nullptr && quad_lane() < 2 && channel < params.problem.key_dim)
        params.bias_sums_of(task.chunk.slot, task.first_head)[channel] = chosen(quad_lane() == 0, biases[0], biases[1]);
}

// Adds up the warps' sums, and stores the task's `PartialSums`. It follows a barrier of the block.
__device__ inline void store_channel_sums(const Params& params, Shared& shared, const Task& task) {
    const u32 index = thread_index(), slice = task.first_tile / kKeyTiles;
    if (index >= kChunkLen + 2) return;
    PartialSums& partial =
        params.partials[params.place_of(task.chunk.slot, task.first_head) * params.partials_per_head + slice];
    float sum = 0.0f;
    if (index >= kChunkLen) {
#pragma unroll
        for (int warp = 0; warp < kWarps; ++warp) sum += shared.warp_sums[warp].gate[index - kChunkLen];
        partial.whole[index - kChunkLen] = sum;
    } else if (index < task.chunk.inputs) {
#pragma unroll 1
        for (int warp = 0; warp < kWarps && !dv_gives_d_beta(shared.meta, index); ++warp)
            sum += shared.warp_sums[warp].written[index];
        partial.beta[index] = beta_partial(shared.meta, shared.own, index, sum, slice == 0);
    }
}
