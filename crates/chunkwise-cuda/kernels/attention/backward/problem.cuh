// What every kernel of linear attention's backward pass is given. Its host mirror is in
// `src/attention/backward/params.rs`.
//
// For a chunk that takes state S to S', with D(j, i) the decay of the tokens after j through i, and
// with the norms and the scale folded into q and k:
//
//     A[i][j] =  q[i].(D(j, i) k[j]) beta[j]   for j <= i
//     N[i][j] = -k[i].(D(j, i) k[j]) beta[j]   for j < i,     T = (I - N)^-1
//     W  = T (v - (D(start, .) k) S)                          S' = D S + (D(., last) k beta)^T W
//     dv = T^T (A^T do + (D(., last) k beta) dS')             dS = D dS' + (D(start, .) q)^T do - (D(start, .) k)^T dv
//
// A forward and a reverse scan store W, dv, and each chunk's S and dS'. Given those, chunks are independent:
//
//     dq[i] =  D(start, i) S do[i] + sum over j < i of (do[i].W[j]) D(j, i) k[j] beta[j]
//     dp[i] = -D(start, i) S dv[i] - sum over j < i of (dv[i].W[j]) D(j, i) k[j] beta[j]
//     dw[j] =  D(j, last) dS' W[j] + sum over i > j of D(j, i) ((do[i].W[j]) q[i] - (dv[i].W[j]) k[i])
//
// Then dk = dp + beta dw and dbeta = k.dw, and in each channel the log-decay's gradient is
//
//     dg[t] = dg[t + 1] + (q dq + k dp - beta k dw)[t]
//
// which runs backwards from the last token. A token's pair with itself, (do[i].W[i]) q[i].k[i], has no decay. It is
// added to dq, dk and dbeta separately. Otherwise its two equal terms in dg would cancel, and under strong decay their
// rounding error would exceed the rest.
//
// Without the delta rule, beta = 1, T = I, and the terms in which k reads the state are left out.
//
// Each pass has a folder, and `common/` has what several of them use. They run in this order:
//
//   1. `prepare/` computes A, T and the per-token factors of every chunk.
//   2. `scan/` runs the two scans.
//   3. `gradients/` computes dq, dk and the partial sums of the other gradients, for every chunk.
//   4. `finish/` adds up the partial sums.
//
// On Hopper, `sweep/` can replace the forward scan and pass 3. `plain/` replaces passes 1 to 3 for inputs that the
// tensor-core kernels do not take.
//
// A "slot" is a chunk's index in scratch memory, and a "place" is the index of a (slot, value head) pair.
#pragma once
#include "attention/common/problem.cuh"
#include "config.cuh"
#include "ptx/tma.cuh"
#include "tile/lanes.cuh"

// The contribution of some of a head's channels to the gradients that are sums over channels, for one chunk.
struct alignas(16) PartialSums {
    float beta[kChunkLen];
    float decay[kChunkLen];  // per head: a token's gradient is the sum from that token on, plus all of `whole`
    float whole[4];          // with a decay per channel: the gradients of a_log and of the bias, and nothing more
};

struct Record;
struct GlobalTile;

// The two scans, by their direction in time.
enum Direction { kForward, kReverse };

struct Scan {
    Tensor<4> first_state, last_state;  // either may be absent
    Tensor<4> values, results;          // v and W, or do and dv; W is v itself without the delta rule
    void* states;                       // transposed, for each slot and head: the value before that chunk
    void* low_parts;                    // their bf16 rounding errors, where `refine.cu` runs
};

struct Chunk {
    int row, token;
    int inputs;  // tokens that exist: 0 in a slot that no sequence uses
};

// The tensors that are read a chunk at a time.
enum class Source { kQ, kK, kGate, kV, kDOut, kWritten, kDv, kCount };

struct Params {
    ptx::TensorMap maps[int(Source::kCount)];
    Problem problem;
    Scan scans[2];
    Tensor<4> d_keys[2];    // dq and dk: one head for every `heads_per_task` value heads; either may be absent
    Tensor<4> d_channels;   // of a decay per channel, or absent
    Record* records;        // for each slot and head
    GlobalTile* decayed;    // for each slot and head: the tiles of a `Decayed`
    PartialSums* partials;  // for each slot and head, `partials_per_head`
    float* bias_sums;       // [slots, HV + 1, K] or null: each chunk's gradient of a bias per channel
    u32 slots;              // for chunks
    int partials_per_head;
    int heads_per_task;  // value heads whose dq and dk are summed on chip
    bool per_channel;
    bool projects;  // whether the norms' gradients are taken on chip
    bool mapped;    // whether there are `maps`

    __device__ bool delta_rule() const { return problem.gates.beta.present(); }

    __device__ u32 place_of(u32 slot, int head) const { return slot * problem.value_heads + head; }

    __device__ float* bias_sums_of(u32 slot, int head) const {
        return bias_sums + i64(place_of(slot, head) + slot) * problem.key_dim;
    }

    // A packed sequence's first slot is computed from its own offset alone, with no prefix sum. The price is one slot
    // for each sequence that may stay empty.
    __device__ u32 first_slot(i64 sequence) const {
        const Sequences& sequences = problem.sequences;
        if (sequences.packed()) return u32(sequences.boundary(sequence)) / kChunkLen + u32(sequence);
        return u32(sequence) * ceil_div<u32>(u32(sequences.tokens), kChunkLen);
    }

    __device__ static Chunk chunk_of(const Span& span, int index) {
        const int inputs = index < 0 ? 0 : int(clamped<i64>(span.len - i64(index) * kChunkLen, 0, kChunkLen));
        return {int(span.row), inputs == 0 ? 0 : int(span.start) + index * kChunkLen, inputs};
    }

    __device__ Chunk chunk_in(u32 slot) const {
        const Sequences& sequences = problem.sequences;
        u32 sequence = 0;
        if (sequences.packed()) {
#pragma unroll 1
            for (u32 end = u32(sequences.count); end - sequence > 1;) {
                const u32 middle = (sequence + end) / 2;
                (first_slot(middle) <= slot ? sequence : end) = middle;
            }
        } else {
            sequence = slot / ceil_div<u32>(u32(sequences.tokens), kChunkLen);
        }
        return chunk_of(sequences.span(sequence), int(slot - first_slot(sequence)));
    }
};

// The chunks of one sequence.
struct Chunks {
    int row, start, tokens;
    u32 first_slot;

    __device__ static Chunks of(const Params& params, u32 sequence) {
        const Span span = params.problem.sequences.span(sequence);
        return {int(span.row), int(span.start), int(span.len), params.first_slot(sequence)};
    }

    __device__ int count() const { return ceil_div<u32>(tokens, kChunkLen); }

    __device__ Chunk operator[](int index) const {
        const int before = kChunkLen * index;
        return {row, start + before, smaller(tokens - before, kChunkLen)};
    }
};
