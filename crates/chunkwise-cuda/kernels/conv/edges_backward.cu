// The part of the backward pass that states touch. It follows `conv_backward`, and adds what that left out: the
// share of the weights' gradients from tokens that reach into a starting state. It also writes the starting state's
// gradient, and writes d_x again, whole, for the tokens that either kind of state bears on.
//
// Grid: one thread per (partial sum, channel). It takes every `partial_count`-th sequence.
#include "conv/edges.cuh"
#include "conv/filter_gradient.cuh"

struct Params {
    Inputs inputs;
    Tensor<3> state;
    Tensor<3> d_out;
    Tensor<3> d_final_state;
    Tensor<3> d_x;
    Tensor<3> d_state;
    i64 state_len;
    float* partials;  // [partial_count, W + 1, D], or null
    i64 partial_count;
};
static_assert(sizeof(Params) == kParamBytes);

// The gradient of a live token's sum of taps.
__device__ inline float sum_gradient(const Params& params, const History& history, const Filter<1>& filter,
                                     i64 position) {
    return through_activation(history.sum(filter, position),
                              params.d_out.load(history.offset_in(params.d_out, position)));
}

// The gradient of a token, or of an element of the starting state.
__device__ inline float input_gradient(const Params& params, const History& history, const Filter<1>& filter,
                                       i64 sequence, i64 position) {
    const Tensor<2>& weight = params.inputs.weight;
    float gradient = 0;
#pragma unroll 1
    for (int tap = kWidth - 1; tap >= 0; --tap) {
        const i64 user = position + history.lag(tap);
        if (user < 0 || user >= history.span.len || !(history.mask(user) >> tap & 1)) continue;
        const float g = sum_gradient(params, history, filter, user);
        gradient = __fmaf_rn(g, weight.load(weight.offset(history.channel, tap)), gradient);
    }
    const i64 kept = position - (history.span.len - params.state_len);
    if (params.d_final_state.present() && kept >= 0) {
        gradient += params.d_final_state.load(params.d_final_state.offset(sequence, history.channel, kept));
    }
    return gradient;
}

__device__ inline void run_sequence(const Params& params, const Filter<1>& filter, i64 sequence, i64 channel,
                                    FilterGradient<1>& gradient) {
    const Inputs& inputs = params.inputs;
    const i64 slot = params.state.present() ? sequence : kNoSlot;
    const History history = {inputs, params.state, params.state_len, slot, inputs.sequences.span(sequence), channel};
    const i64 len = history.span.len, heads = slot == kNoSlot ? 0 : smaller(len, inputs.reach());
    for (i64 position = 0; params.partials && position < heads; ++position) {
        gradient.add(0, history.mask(position), sum_gradient(params, history, filter, position),
                     [&](int tap) { return history.at(position - history.lag(tap)); });
    }
    const i64 tail = params.d_final_state.present() ? larger(len - params.state_len, heads) : len;
    const i64 end = params.d_x.present() ? len : 0;
    for (i64 position = params.d_state.present() ? -params.state_len : 0;; ++position) {
        if (position == heads) position = tail;
        if (position >= end) break;
        const float value = input_gradient(params, history, filter, sequence, position);
        if (position < 0) {
            params.d_state.store(params.d_state.offset(sequence, channel, params.state_len + position), value);
        } else {
            params.d_x.store(history.offset_in(params.d_x, position), value);
        }
    }
}

extern "C" __global__ void conv_edges_backward(const __grid_constant__ Params params) {
    const u64 channels = params.inputs.channels, tasks = channels * params.partial_count;
    for (u64 task = u64(blockIdx.x) * blockDim.x + threadIdx.x; task < tasks; task += u64(gridDim.x) * blockDim.x) {
        const i64 partial = task / channels, channel = task % channels;
        Filter<1> filter;
        filter.load<f32>(params.inputs, channel);
        FilterGradient<1> gradient = {};
        for (i64 sequence = partial; sequence < params.inputs.sequences.count; sequence += params.partial_count) {
            run_sequence(params, filter, sequence, channel, gradient);
        }
        if (params.partials) gradient.store(params.partials, partial, channel, channels);
    }
}
