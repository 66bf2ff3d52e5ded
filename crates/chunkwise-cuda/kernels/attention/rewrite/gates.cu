// Writes the log-decay of each update, and the offsets that count updates in place of tokens. It checks the indices.
//
// Grid: any. Threads take elements in turn.
#include "attention/rewrite/tokens.cuh"
#include "common/launch.cuh"

// Its host mirror is in `src/attention/rewrite/gates.rs`.
struct Params {
    Problem problem;
    Tensor<5> log_decay;  // [B, T, HV, channels, updates] in f32, or absent
    i64* offsets;         // [N + 1], or null
    i64 positions;
    int channels, updates;
};
static_assert(sizeof(Params) == kParamBytes);

extern "C" __global__ void __launch_bounds__(kThreads) attention_rewrite_gates(const __grid_constant__ Params p) {
    follow_earlier_kernels();
    const Problem& problem = p.problem;
    const Sequences& sequences = problem.sequences;
    problem.check.run_in_blocks(gridDim.x);
    const i64 thread = i64(blockIdx.x) * kThreads + threadIdx.x, threads = i64(gridDim.x) * kThreads;
    for (i64 n = thread; p.offsets && n <= sequences.count; n += threads)
        p.offsets[n] = sequences.boundary(n) * p.updates;
    const i64 per_token = i64(problem.value_heads) * p.channels;
    for (i64 n = thread; p.log_decay.present() && n < p.positions * per_token; n += threads) {
        const Token token(problem, n / per_token);
        const int head = n % per_token / p.channels, channel = n % p.channels;
        const float first = problem.gates.log_decay_of(token.raw_decay(problem.gates, head, channel),
                                                       problem.gates.constants(head, channel));
        for (int update = 0; update < p.updates; ++update)
            *p.log_decay.at<float>(p.log_decay.offset(token.row, token.index, head, channel, update)) =
                update == 0 ? first : 0.0f;
    }
}
