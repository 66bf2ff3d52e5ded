// From the gradients of the log-decay and of dt to those of the gate's input and parameters.
//
// Grid: one warp per (range of tokens, value head). A lane takes every 32nd token of the range.
#include "attention/rewrite/tokens.cuh"
#include "common/launch.cuh"

// Its host mirror is in `src/attention/rewrite/gates.rs`.
struct Params {
    Problem problem;
    Tensor<5> d_log_decay;  // [B, T, HV, channels, parts] in f32
    Tensor<4> d_dt;         // [B, T, HV, parts] in f32, or absent
    Tensor<4> d_raw;        // [B, T, HV, channels], or absent
    // Partial sums for each range, or null: [HV] for a_log, and [HV] or [HV, K] for what is added to the raw value.
    float *d_a_log, *d_bias;
    i64 positions, range_len;
    int ranges, channels, parts;
    bool bias_per_channel;
};
static_assert(sizeof(Params) == kParamBytes);

extern "C" __global__ void __launch_bounds__(kThreads, 8) attention_gate_gradients(const __grid_constant__ Params p) {
    follow_earlier_kernels();
    const Problem& problem = p.problem;
    const Gates& gates = problem.gates;
    const i64 task = (i64(blockIdx.x) * kThreads + threadIdx.x) / kWarpSize, range = task / problem.value_heads;
    const int lane = threadIdx.x % kWarpSize, head = task % problem.value_heads;
    if (range >= p.ranges) return;
    const i64 end = smaller((range + 1) * p.range_len, p.positions);
    float d_a_log = 0.0f, d_bias = 0.0f;
    for (int channel = 0; channel < p.channels; ++channel) {
        const GateConstants constants = gates.constants(head, channel);
        float sum = 0.0f;
        for (i64 position = range * p.range_len + lane; position < end; position += kWarpSize) {
            const Token token(problem, position);
            float d_raw = 0.0f;
            if (!token.is_padding(problem)) {
                float d_log = 0.0f, d_dt = 0.0f;
                for (int part = 0; part < p.parts; ++part) {
                    d_log +=
                        *p.d_log_decay.at<float>(p.d_log_decay.offset(token.row, token.index, head, channel, part));
                    if (p.d_dt.present()) d_dt += *p.d_dt.at<float>(p.d_dt.offset(token.row, token.index, head, part));
                }
                const float raw = token.raw_decay(gates, head, channel);
                const GateGradients through = with_gating<Accuracy::kFull>(
                    gates, [&](auto gating) { return gating.gradients(d_log, raw, constants); });
                d_raw = through.raw + d_dt * gates.value_scale_slope(raw, constants);
                d_a_log += through.a_log;
            }
            if (p.d_raw.present()) p.d_raw.store(p.d_raw.offset(token.row, token.index, head, channel), d_raw);
            sum += d_raw;
        }
        sum = sum_lanes(sum);
        if (p.d_bias && p.bias_per_channel && lane == 0) p.d_bias[task * p.channels + channel] = sum;
        d_bias += sum;
    }
    d_a_log = sum_lanes(d_a_log);
    if (p.d_a_log && lane == 0) p.d_a_log[task] = d_a_log;
    if (p.d_bias && !p.bias_per_channel && lane == 0) p.d_bias[task] = d_bias;
}
