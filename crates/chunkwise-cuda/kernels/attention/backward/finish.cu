// The last step of the backward pass: adds up the `Share`s, takes them through the gate and the sigmoid, and zeroes
// the gradients of padding.
//
// Grid: any. Each warp takes (slot, value head) tasks in turn, with two tokens a lane.
#include "attention/backward/gate.cuh"
#include "attention/backward/plain.cuh"

// The gradients that have a time axis.
enum Result { kQ, kK, kV, kDecay, kBeta, kResults };

struct FinishParams {
    Params backward;
    Tensor<4> results[kResults];  // any may be absent
    float* head_sums;             // [slots, 2, HV] or null: each chunk's gradients of a bias and of a_log
};
static_assert(sizeof(FinishParams) == kParamBytes);

// What a lane needs for its two tokens. All of it is asked for at once, since the kernel's time is memory's latency.
struct TokenSums {
    Fetched raw_beta[2] = {}, raw_decay[2] = {};
    float beta[2] = {}, steps[2] = {}, whole = 0.0f;

    __device__ TokenSums(const Params& params, const Chunk& chunk, int head, const Share* shares) {
        const Gates& gates = params.problem.gates;
        const bool per_head = !params.per_channel && gates.log_decay.present();
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const int token = chunk.token + smaller(2 * lane_index() + i, chunk.inputs - 1);
            if (gates.beta_is_logit) raw_beta[i] = gates.beta.fetch(gates.beta.offset(chunk.row, token, head));
            if (per_head) raw_decay[i] = gates.log_decay.fetch(gates.log_decay.offset(chunk.row, token, head));
        }
#pragma unroll 2
        for (int part = 0; part < params.shares_per_head; ++part) {
#pragma unroll
            for (int i = 0; i < 2; ++i) {
                const int token = 2 * lane_index() + i;
                const float own_beta = shares[part].beta[token], step = per_head ? shares[part].decay[token] : 0.0f;
                beta[i] += own_beta;
                steps[i] += token < chunk.inputs ? step : 0.0f;
            }
#pragma unroll
            for (const float& value : shares[part].whole) whole += per_head ? value : 0.0f;
        }
    }
};

__device__ inline void finish_beta(const FinishParams& params, const Chunk& chunk, int head, const TokenSums& sums) {
    const Problem& problem = params.backward.problem;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
        if (2 * lane_index() + i >= chunk.inputs) break;
        const float share = Gates::sigmoid(problem.gates.beta.decode(sums.raw_beta[i]));
        const float slope = problem.gates.beta_is_logit ? problem.gates.sigmoid_scale * share * (1.0f - share) : 1.0f;
        Token{problem, chunk.row, chunk.token + 2 * lane_index() + i, head}.store(params.results[kBeta], 0,
                                                                                  sums.beta[i] * slope);
    }
}

// For a decay per head. Returns this lane's part of the gradients of the bias and of a_log.
__device__ inline GateSlopes finish_decay(const FinishParams& params, const Chunk& chunk, int head,
                                          const TokenSums& given) {
    const Problem& problem = params.backward.problem;
    const int lane = lane_index();
    const float *steps = given.steps, whole = given.whole;
    const GateConstants constants = problem.gates.constants(head, 0);
    float onwards = steps[0] + steps[1];
#pragma unroll
    for (int step = 1; step < kWarpSize; step *= 2) {
        const float later = __shfl_down_sync(kFullWarp, onwards, step);
        if (lane + step < kWarpSize) onwards += later;
    }
    const float after = __shfl_down_sync(kFullWarp, onwards, 1);
    const float d_decay[] = {whole + onwards, whole + (steps[1] + (lane + 1 < kWarpSize ? after : 0.0f))};
    GateSlopes sums = {};
    with_gating(problem.gates, [&](auto gating) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            if (2 * lane + i >= chunk.inputs) break;
            const GateSlopes slopes = gating.slopes(problem.gates.log_decay.decode(given.raw_decay[i]), constants);
            Token{problem, chunk.row, chunk.token + 2 * lane + i, head}.store(params.results[kDecay], 0,
                                                                              d_decay[i] * slopes.raw);
            sums = {sums.raw + d_decay[i] * slopes.raw, sums.a_log + d_decay[i] * slopes.a_log};
        }
    });
    return sums;
}

__device__ inline void finish_chunk(const FinishParams& params, u32 slot, int head) {
    const Params& backward = params.backward;
    const Problem& problem = backward.problem;
    const Chunk chunk = backward.chunk_in(slot);
    const Share* shares = backward.shares + backward.place_of(slot, head) * backward.shares_per_head;
    GateSlopes sums = {};
    if (chunk.inputs == 0) {
        for (int i = 0; backward.bias_sums != nullptr && channel_of(i) < problem.key_dim; ++i) {
            backward.bias_sums_of(slot, head)[channel_of(i)] = 0.0f;
        }
    } else {
        const TokenSums given(backward, chunk, head, shares);
        finish_beta(params, chunk, head, given);
        if (backward.per_channel) {
            if (lane_index() < backward.shares_per_head)
                sums = {shares[lane_index()].whole[1], shares[lane_index()].whole[0]};
        } else if (problem.gates.log_decay.present()) {
            sums = finish_decay(params, chunk, head, given);
        }
    }
    if (params.head_sums == nullptr) return;
    sums = {sum_lanes(sums.raw), sum_lanes(sums.a_log)};
    if (lane_index() < 2)
        params.head_sums[(2 * i64(slot) + lane_index()) * problem.value_heads + head] =
            lane_index() == 0 ? sums.raw : sums.a_log;
}

__device__ inline void zero_padding(const FinishParams& params) {
    const Problem& problem = params.backward.problem;
    const Sequences& sequences = problem.sequences;
    const i64 before = sequences.boundary(0), end = larger(sequences.boundary(sequences.count), before);
    const int heads = problem.value_heads;
    for_each_task((before + sequences.tokens - end) * heads, [&](i64 task) {
        const i64 index = task / heads;
        const Token token = {problem, 0, int(index < before ? index : index - before + end), int(task % heads)};
#pragma unroll 1
        for (int result = token.head < heads / problem.group ? kQ : kV; result < kResults; ++result) {
            const bool has_channels = result < kV || (result == kDecay && params.backward.per_channel);
            const int columns = has_channels ? problem.key_dim : result == kV ? problem.value_dim : 1;
#pragma unroll 1
            for (int column = lane_index(); column < columns; column += kWarpSize)
                token.store(params.results[result], column, 0.0f);
        }
    });
}

extern "C" __global__ void __launch_bounds__(kThreads)
    attention_backward_finish(const __grid_constant__ FinishParams params) {
    const u32 heads = params.backward.problem.value_heads;
    for_each_task(i64(params.backward.slots) * heads,
                  [&](i64 task) { finish_chunk(params, u32(task) / heads, u32(task) % heads); });
    if (params.backward.problem.sequences.packed()) zero_padding(params);
}
