// The tasks, the shared memory and the sums of `gradients.cu`.
#pragma once
#include "attention/backward/product.cuh"

// The panels of channels in a task, one for each warpgroup.
constexpr int kKeyPanels = kThreads / kWarpgroupSize;
static_assert(kKeyPanels == 2);

__device__ inline int group_index() { return thread_index() / kWarpgroupSize; }

// One panel of one head's value columns.
struct Stage {
    Panel d_out, d_v, written;
    Panel state[kKeyPanels], d_state[kKeyPanels];  // transposed
};

template <bool kWanted>
struct GateTiles {
    GatePanel gate[kKeyPanels];  // and then its gradient in its place
};

template <>
struct GateTiles<false> {};

struct KeyTiles : GateTiles<kPerChannel> {
    Panel q[kKeyPanels], k[kKeyPanels];  // and at last their gradients in their place
    Panel scores, overlaps;  // the gradients of q.k and k.k for pairs of tokens, strictly below the diagonal
};

template <int kCount>
struct Tiles {
    Stage stages[kCount];
    KeyTiles keys;
};

// Where shared memory is small, the two take turns.
template <>
struct Tiles<1> {
    union {
        Stage stages[1];
        KeyTiles keys;
    };
};

// A chunk, a slice of the channels, and the value heads whose dq and dk are summed. A block takes every `gridDim.x`-th.
struct alignas(16) Task {
    u32 index;
    u32 slot;
    Chunk chunk;
    int first_head;
    int first_panel;  // of the channels

    __device__ bool exists() const { return chunk.inputs > 0; }
    __device__ int own_panel() const { return first_panel + group_index(); }

    // The first of this block's tasks from `index` on.
    __device__ static Task from(const Params& params, u32 index) {
        const u32 slices = ceil_div<u32>(panels_of(params.problem.key_dim), kKeyPanels);
        const u32 per_slot = u32(params.problem.value_heads) / u32(params.heads_per_task) * slices;
#pragma unroll 1
        for (;; index += gridDim.x) {
            const u32 slot = index / per_slot, within = index % per_slot;
            if (slot >= params.slots) return {};
            const Chunk chunk = params.chunk_in(slot);
            if (chunk.inputs == 0) continue;
            return {index, slot, chunk, int(within / slices) * params.heads_per_task,
                    int(within % slices) * kKeyPanels};
        }
    }

    __device__ Task next(const Params& params) const { return from(params, index + gridDim.x); }
};

struct Shared : Tiles<kStages> {
    TokenNotes notes;
    TokenFactors own_sum;   // the gradient of each token's own q.k, summed over the task's heads
    TokenFactors own_term;  // this head's, times that q.k
    Task tasks[8];          // a ring, which runs ahead of the loads

    __device__ Task& task(u32 number) { return tasks[number % 8]; }
};
static_assert(sizeof(Shared) <= kSharedBytes);

// A warpgroup's products with the state and its gradient, which then become dq, dp and beta dw, all by the raw q and k.
// Tokens run down the rows with a decay per head, and along the columns with one per channel.
struct KeySums {
    PanelSums queries, reads, writes;
    BlockSum states;  // its diagonal is the sum of S dS' for each of this warp's 16 channels
};

// Oriented as the `KeySums` are.
struct KeyGradients {
    PanelSums q, k;
};

// The factor on what a key reads, given its norm.
__device__ inline float read_factor(const Params& params, float k_norm) { return params.delta_rule() ? -k_norm : 0.0f; }

// Whether this lane has elements of a block's diagonal: value 0 or 1 for its upper row, and 6 or 7 for its lower one.
__device__ inline bool on_diagonal() { return thread_index() % 4 == thread_index() % kWarpSize / 8; }

__device__ inline float diagonal_of(const BlockSum& sum, int half) {
    const float left = sum(6 * half), right = sum(6 * half + 1);
    return thread_index() / 4 % 2 ? right : left;
}

// What a share of the channels adds to dbeta, given its sum of k beta dw. The first also adds the token's own pair.
__device__ inline float beta_share(Shared& shared, int token, float sum, bool is_first) {
    const float all = is_first ? sum + shared.own_term[token] : sum;
    return all * shared.notes.k_norm[token] * ptx::reciprocal(shared.notes.write[token]);
}
