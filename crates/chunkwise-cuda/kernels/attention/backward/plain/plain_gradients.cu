// Each value head's dq and dk, and each chunk's `PartialSums`s, token by token in f32. `problem.cuh` has the
// mathematics.
//
// Grid: any. Each warp takes (slot, value head, 32 channels) tasks in turn. Once W and dv are known, a channel's row of
// the state evolves alone, and so does its gradient: a lane replays both through the chunk, kColumns at a time.
#include "attention/backward/common/plain.cuh"
#include "attention/common/gate.cuh"

// One channel at one token.
struct Step {
    float q, k, q_factor, k_factor, beta, decay;
    float d_q, d_read, d_written;  // dq, dp and dw
    float own;                     // do.W
};

struct Task {
    const Params& params;
    Chunk chunk;
    u32 slot;
    int head, part;

    __device__ int channel() const { return channel_of(part); }
    __device__ bool exists() const { return channel() < params.problem.key_dim; }
    __device__ Token token(int t) const { return {params.problem, chunk.row, chunk.token + t, head}; }

    // Adds the terms of kColumns value columns to `steps`. Returns their contribution to the gradient of the last
    // token's decay, without the terms in which that token reads the state.
    __device__ float replay(Step* steps, int first_column) const {
        const int columns = params.problem.value_dim - first_column;
        const i64 place = params.place_of(slot, head);
        float state[kColumns], d_state[kColumns], d_out[kColumns], d_v[kColumns], written[kColumns], whole = 0.0f;
#pragma unroll
        for (int i = 0; i < kColumns; ++i) {
            state[i] =
                exists() && i < columns ? kept_state(params, kForward, place, channel(), first_column + i) : 0.0f;
            d_state[i] =
                exists() && i < columns ? kept_state(params, kReverse, place, channel(), first_column + i) : 0.0f;
        }
        const auto read = [&](int t) {
#pragma unroll
            for (int i = 0; i < kColumns; ++i) {
                const auto load = [&](const Tensor<4>& tensor) {
                    return i < columns ? token(t).load(tensor, first_column + i) : 0.0f;
                };
                d_out[i] = load(params.scans[kReverse].values);
                d_v[i] = params.delta_rule() ? load(params.scans[kReverse].results) : 0.0f;
                written[i] = load(params.scans[kForward].results);
            }
        };
#pragma unroll 1
        for (int t = 0; t < chunk.inputs; ++t) {
            Step step = steps[t];
            read(t);
#pragma unroll
            for (int i = 0; i < kColumns; ++i) {
                state[i] *= step.decay;
                step.d_q += d_out[i] * state[i];
                step.d_read -= d_v[i] * state[i];
                step.own += d_out[i] * written[i];
                if (t == chunk.inputs - 1) whole += state[i] * d_state[i];
                state[i] += step.beta * step.k * written[i];
            }
            steps[t] = step;
        }
#pragma unroll 1
        for (int t = chunk.inputs - 1; t >= 0; --t) {
            Step& step = steps[t];
            read(t);
#pragma unroll
            for (int i = 0; i < kColumns; ++i) {
                step.d_written += written[i] * d_state[i];
                d_state[i] = (d_state[i] + step.q * d_out[i] - step.k * d_v[i]) * step.decay;
            }
        }
        return whole;
    }

    __device__ void store(const Step* steps, float whole) const {
        const Gates& gates = params.problem.gates;
        PartialSums& partial = params.partials[params.place_of(slot, head) * params.partials_per_head + part];
        float d_decay = whole, d_a_log = 0.0f, d_bias = 0.0f;
#pragma unroll 1
        for (int t = chunk.inputs - 1; t >= 0; --t) {
            const Step step = steps[t];
            const float d_written = step.d_written + step.own * step.q;
            const float carried = t < chunk.inputs - 1 ? step.beta * step.k * step.d_written : 0.0f;
            const float change = step.q * step.d_q + step.k * step.d_read - carried;
            const float sums[] = {sum_lanes(step.k * d_written), sum_lanes(change)};
            if (lane_index() == 0) {
                partial.beta[t] = sums[0];
                partial.decay[t] = sums[1];
            }
            if (!exists()) continue;
            token(t).store(params.d_keys[0], channel(), (step.d_q + step.own * step.beta * step.k) * step.q_factor);
            token(t).store(params.d_keys[1], channel(), (step.d_read + step.beta * d_written) * step.k_factor);
            if (!params.per_channel) continue;
            d_decay += change;
            with_gating(gates, [&](auto gating) {
                const GateSlopes slopes =
                    gating.slopes(token(t).load(gates.log_decay, channel()), gates.constants(head, channel()));
                token(t).store(params.d_channels, channel(), d_decay * slopes.raw);
                d_bias += d_decay * slopes.raw;
                d_a_log += d_decay * slopes.a_log;
            });
        }
        const float totals[] = {sum_lanes(params.per_channel ? d_a_log : whole), sum_lanes(d_bias), 0.0f, 0.0f};
        if (lane_index() < 4) partial.whole[lane_index()] = totals[lane_index()];
        if (params.bias_sums != nullptr && exists()) params.bias_sums_of(slot, head)[channel()] = d_bias;
    }

    __device__ void run() const {
        const Problem& problem = params.problem;
        Step steps[kChunkLen];
#pragma unroll 1
        for (int t = 0; t < chunk.inputs; ++t) {
            const KeyVector q = token(t).vector(problem.q, problem.scale), k = token(t).vector(problem.k, 1.0f);
            steps[t] = {q.at[part], k.at[part], q.factor, k.factor, token(t).beta(), token(t).decay(channel())};
        }
        float whole = 0.0f;
#pragma unroll 1
        for (int column = 0; column < problem.value_dim; column += kColumns) whole += replay(steps, column);
        store(steps, whole);
    }
};

extern "C" __global__ void __launch_bounds__(kThreads) attention_backward_plain(const __grid_constant__ Params params) {
    const int heads = params.problem.value_heads, parts = params.partials_per_head;
    for_each_task(i64(params.slots) * heads * parts, [&](i64 index) {
        const u32 slot = u32(index / parts / heads);
        const Task task = {params, params.chunk_in(slot), slot, int(index / parts % heads), int(index % parts)};
        if (task.chunk.inputs > 0) task.run();
    });
}
