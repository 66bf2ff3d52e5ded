// What `conv_edges` does, tuned for decoding: no dilation and no ids, tokens of T with dense channels, and states of
// S that are kStateLen long. With kChannelRows a state is a dense [D, L]; else its channels are dense.
//
// Grid: one warp per (sequence, tile of channels). A lane keeps the states of kVector channels in registers, so a
// slot has been read before any is written.
#include "conv/edges.cuh"
#include "ptx/shared.cuh"

static_assert(sizeof(EdgeParams) == kParamBytes);
static_assert(kStateLen >= kWidth - 1);

using Token = Packed<T, kVector>;
using Run = Packed<S, kVector>;
using State = float[kStateLen][kVector];

// A lane's channel rows are kStateLen runs in a row. Lanes trade them here, to store whole sectors.
struct Shared {
    Run runs[kWarps][kWarpSize * kStateLen];
};
static_assert(sizeof(Shared) <= kSharedBytes);

// Element `i` of the lane's run number `run`.
template <class Values>
__device__ inline auto& element(Values& state, int run, int i) {
    const int flat = run * kVector + i;
    return kChannelRows ? state[flat % kStateLen][flat / kStateLen] : state[run][i];
}

__device__ inline void load_state(State& state, const Tensor<3>& source, i64 slot, i64 channel) {
    const S* first = source.at<S>(source.offset(slot, channel));
#pragma unroll
    for (int run = 0; run < kStateLen; ++run) {
        Run values = {};
        if (slot != kNoSlot) values = Run::load(first + run * (kChannelRows ? kVector : source.stride[2]));
#pragma unroll
        for (int i = 0; i < kVector; ++i) element(state, run, i) = values[i];
    }
}

// The whole warp stores the states of `lanes * kVector` channels from `channel` on.
__device__ inline void store_state(const State& state, const Tensor<3>& target, i64 slot, i64 channel, int lanes) {
    const int lane = threadIdx.x % kWarpSize;
    Run* runs = ptx::shared_memory<Shared>().runs[threadIdx.x / kWarpSize];
    S* first = target.at<S>(target.offset(slot, channel)) + lane * kVector;
#pragma unroll
    for (int run = 0; run < kStateLen; ++run) {
        float values[kVector];
#pragma unroll
        for (int i = 0; i < kVector; ++i) values[i] = element(state, run, i);
        if constexpr (kChannelRows) {
            runs[lane * kStateLen + run] = Run::rounded(values);
        } else {
            Run::rounded(values).store(first + run * target.stride[2], lane < lanes);
        }
    }
    if constexpr (kChannelRows) {
        __syncwarp();
#pragma unroll
        for (int i = 0; i < kWarpSize * kStateLen; i += kWarpSize) {
            const Run values = runs[i + lane];
            values.store(first + i * kVector, i + lane < lanes * kStateLen);
        }
        __syncwarp();
    }
}

__device__ inline void run_sequence(const EdgeParams& params, i64 sequence, i64 first_channel) {
    const Inputs& inputs = params.inputs;
    const States<3>& states = params.states;
    const int lane = threadIdx.x % kWarpSize;
    const int lanes = smaller((inputs.channels - first_channel) / kVector, i64(kWarpSize));
    const i64 channel = first_channel + (lane < lanes ? lane : 0) * kVector;
    const Span span = inputs.sequences.span(sequence);
    const i64 slot = states.start_slot(sequence);
    const auto token_of = [&](const Tensor<3>& tensor, i64 position) {
        return tensor.at<T>(tensor.offset(span.row, span.start + position) + channel);
    };

    Token next = {};
    if (span.len > 0) next = Token::load(token_of(inputs.x, 0));
    State start;
    load_state(start, states.source, slot, channel);
    Filter<kVector> filter;
    filter.load<T>(inputs, channel);

    float window[kWidth][kVector];
#pragma unroll
    for (int back = 1; back < kWidth; ++back) {
#pragma unroll
        for (int c = 0; c < kVector; ++c) window[kWidth - back][c] = start[kStateLen - back][c];
    }
    const bool is_padding = states.is_padding(sequence);
#pragma unroll 1
    for (i64 position = 0, count = params.outputs(span, slot, is_padding); position < count; ++position) {
        slide(window);
        next.widen(window[kWidth - 1]);
        if (position + 1 < count) next = Token::load(token_of(inputs.x, position + 1));
        float y[kVector];
#pragma unroll
        for (int c = 0; c < kVector; ++c)
            y[c] = activate(filter.sum(c, kPlain, [&](int tap) { return window[tap][c]; }));
        if (inputs.residual.present()) {
            const Token added = Token::load(token_of(inputs.residual, position));
#pragma unroll
            for (int c = 0; c < kVector; ++c) y[c] = __fadd_rn(y[c], added[c]);
        }
        (is_padding ? Token{} : Token::rounded(y)).store(token_of(params.out, position), lane < lanes);
    }
    params.for_each_stray_token(
        sequence, [&](i64 token) { Token{}.store(token_of(params.out, token - span.start), lane < lanes); });

#pragma unroll 1
    for (i64 store = 0; store < states.stores; ++store) {
        const i64 target = states.store_slot(sequence, store);
        if (target == kNoSlot) continue;
        const i64 after = states.store_after(sequence, store, span.len);

        State state;
#pragma unroll
        for (int i = 0; i < kStateLen * kVector; ++i) state[i / kVector][i % kVector] = start[i / kVector][i % kVector];
#pragma unroll 1
        for (i64 position = larger(after - kStateLen, i64(0)); position < after; ++position) {
            slide(state);
            Token::load(token_of(inputs.x, position)).widen(state[kStateLen - 1]);
        }
        __syncwarp();  // a lane without channels has read those of lane 0
        store_state(state, states.target, target, first_channel, lanes);
    }
}

extern "C" __global__ void __launch_bounds__(kWarps* kWarpSize, kBlocksPerSm)
    conv_step(const __grid_constant__ EdgeParams params) {
    constexpr i64 kTile = kWarpSize * kVector;
    const int warp = __shfl_sync(kFullWarp, threadIdx.x / kWarpSize, 0);
    const u64 tiles = ceil_div(params.inputs.channels, kTile), tasks = tiles * params.inputs.sequences.count;
    for (u64 task = u64(blockIdx.x) * kWarps + warp; task < tasks; task += u64(gridDim.x) * kWarps) {
        run_sequence(params, task / tiles, task % tiles * kTile);
    }
}
