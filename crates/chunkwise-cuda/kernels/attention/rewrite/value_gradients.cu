// The gradients that come from products with v: that of dt as the values' factor, and that of the skip.
//
// Grid: one warp per (range of tokens, value head). A lane takes every 32nd column.
#include "attention/rewrite/tokens.cuh"
#include "common/launch.cuh"

// Its host mirror is in `src/attention/rewrite/backward.rs`.
struct Params {
    Problem problem;
    Tensor<5> v, d_scaled;  // [B, T, HV, V, updates]: v, and the gradient of dt * v
    Tensor<4> d_out;
    Tensor<3> d_dt;  // in f32, or absent
    float* d_skip;   // a partial sum [HV] or [HV, V] for each range, or null
    i64 positions, range_len;
    int ranges, updates;
    bool skip_per_channel;
};
static_assert(sizeof(Params) == kParamBytes);

extern "C" __global__ void __launch_bounds__(kThreads) attention_value_gradients(const __grid_constant__ Params p) {
    follow_earlier_kernels();
    const Problem& problem = p.problem;
    const i64 task = (i64(blockIdx.x) * kThreads + threadIdx.x) / kWarpSize, range = task / problem.value_heads;
    const int lane = threadIdx.x % kWarpSize, head = task % problem.value_heads, width = problem.value_dim;
    if (range >= p.ranges) return;
    const i64 first = range * p.range_len, end = smaller(first + p.range_len, p.positions);
    for (i64 position = first; p.d_dt.present() && position < end; ++position) {
        const Token token(problem, position);
        float sum = 0.0f;
        for (int update = 0; update < p.updates; ++update) {
            for (int column = lane; column < width; column += kWarpSize) {
                const auto load = [&](const Tensor<5>& x) {
                    return x.load(x.offset(token.row, token.index, head, column, update));
                };
                sum = fmaf(load(p.v), load(p.d_scaled), sum);
            }
        }
        sum = sum_lanes(sum);
        if (lane == 0) *p.d_dt.at<float>(p.d_dt.offset(token.row, token.index, head)) = sum;
    }
    if (!p.d_skip) return;
    float total = 0.0f;
    for (int column = lane; column < width; column += kWarpSize) {
        float sum = 0.0f;
        for (i64 position = first; position < end; ++position) {
            const Token token(problem, position);
            const auto load = [&](const auto& x) { return x.load(x.offset(token.row, token.index, head, column)); };
            if (!token.is_padding(problem)) sum = fmaf(load(p.v), load(p.d_out), sum);
        }
        if (p.skip_per_channel) p.d_skip[task * width + column] = sum;
        total += sum;
    }
    total = sum_lanes(total);
    if (!p.skip_per_channel && lane == 0) p.d_skip[task] = total;
}
