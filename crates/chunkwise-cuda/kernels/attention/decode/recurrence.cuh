// What the decoding kernels know of linear attention, beside q, k, v and the output. The host mirror is in
// `src/attention/decode.rs`.
#pragma once
#include "attention/common/problem.cuh"
#include "common/slots.cuh"
#include "config.cuh"
#include "tile/lanes.cuh"

constexpr int kWarps = kThreads / kWarpSize;
constexpr int kKeyWarps = kKeyDim / kWarpSize;
static_assert(kKeyDim <= kThreads && kColumns == kWarpSize);

struct Recurrence {
    Tensor32<4> source, target;  // [slots, HV, K, V]
    SlotTables tables;
    GatesOf<Tensor32> gates;
    u32 key_dim, value_dim;
    float scale;
    float norm_eps;
    bool normalize;

    // The factor that normalises a q or k, given each warp's sum of its squares.
    __device__ float norm_factor(const float (&squares)[kKeyWarps]) const {
        float sum = norm_eps;
#pragma unroll
        for (float part : squares) sum += part;
        return normalize ? ptx::reciprocal_sqrt(sum) : 1.0f;
    }
};

// One token in shared memory. Thread c writes channel c of q, k and the decay, and column c of v. q and k are not
// normalised here: their norms are applied to the dot products later.
struct StagedToken {
    alignas(16) float q[kKeyDim];
    float k[kKeyDim];
    float decay[kKeyDim];
    float v[kColumns];
    float q_squares[kKeyWarps];
    float k_squares[kKeyWarps];
    float beta;
    float value_scale;  // with kMamba

    __device__ void put_vectors(float own_q, float own_k, float own_v) {
        const u32 c = threadIdx.x;
        if (c < kColumns) v[c] = own_v;
        if (kKeyDim < kThreads && c >= kKeyDim) return;
        q[c] = own_q, k[c] = own_k;
        // Even lanes sum for q, and odd ones for k.
        const bool odd = c % 2;
        const float kept = odd ? own_k : own_q, given = odd ? own_q : own_k;
        const float sum = sum_lanes<2>(fmaf(kept, kept, __shfl_xor_sync(kFullWarp, given * given, 1)));
        if (c % kWarpSize < 2) (odd ? k_squares : q_squares)[c / kWarpSize] = sum;
    }
};

// Stages a head's gates one token at a time, with one channel in each thread. A token's bits are requested early, and
// decoded only when it is staged.
class GateStager {
public:
    __device__ GateStager(const Recurrence& p, u32 row, u32 head)
        : gates(p.gates), row(row), head(head), channel(smaller(threadIdx.x, p.key_dim - 1)) {
        if (gates.a_log.present()) a_log = gates.a_log.fetch(head);
        if (gates.dt_bias.present()) dt_bias = gates.dt_bias.fetch(head, channel);
    }

    __device__ void request(u32 token, u32 update = 0) {
        if (gates.log_decay.present()) log_decay = gates.log_decay.fetch(row, token, head, channel);
        if (gates.beta.present()) beta = gates.beta.fetch(row, token, head, update);
    }

    // Waits for the head's constants. It must come before `stage`.
    __device__ void receive() { constants = {gates.rate_of(gates.a_log.decode(a_log)), gates.dt_bias.decode(dt_bias)}; }

    __device__ void stage(StagedToken& token, u32 update = 0) const {
        const float raw = gates.log_decay.decode(log_decay);
        const float logarithm = update == 0 ? gates.log_decay_of(raw, constants) : 0.0f;
        if (kMamba && threadIdx.x == 0) token.value_scale = gates.value_scale(raw, constants);
        if (kKeyDim == kThreads || threadIdx.x < kKeyDim) token.decay[threadIdx.x] = ptx::exp2(kLog2E * logarithm);
        const float used = gates.beta_of(gates.beta.decode(beta));
        if (threadIdx.x == 0) token.beta = used;
    }

private:
    const GatesOf<Tensor32>& gates;
    u32 row, head, channel;
    Fetched a_log = {}, dt_bias = {}, log_decay = {}, beta = {};
    GateConstants constants;
};
