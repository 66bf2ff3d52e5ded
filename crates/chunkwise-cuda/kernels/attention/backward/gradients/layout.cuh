// The tasks and the shared memory of `gradients.cu`.
#pragma once
#include "attention/backward/common/batch.cuh"
#include "attention/backward/gradients/sums.cuh"

// The tiles of channels in a task, one for each warpgroup.
constexpr int kKeyTiles = kThreads / kWarpgroupSize;
static_assert(kKeyTiles == 2);

// One tile of one head's value columns.
struct Stage {
    Tile d_out, d_v, written;
    Tile state[kKeyTiles], d_state[kKeyTiles];  // transposed
};

template <bool kWanted>
struct GateTiles {
    GateTile gate[kKeyTiles];  // and then its gradient in its place
};

template <>
struct GateTiles<false> {};

struct KeyTiles : GateTiles<kPerChannel> {
    Tile q[kKeyTiles], k[kKeyTiles];  // and at last their gradients in their place
    Tile scores, kkt;                 // the gradients of q.k and k.k for pairs of tokens, strictly below the diagonal
};

template <int kCount>
struct Tiles {
    Stage stages[kCount];
    KeyTiles keys;
};

// Where shared memory is small, the stage and the key tiles share the same memory.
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
    Chunk chunk;
    int first_head, key_head;
    int first_tile;  // of the channels

    __device__ bool exists() const { return chunk.inputs > 0; }
    __device__ int own_tile() const { return first_tile + group_index(); }

    // The first of this block's tasks from `index` on.
    __device__ static Task from(const Params& params, u32 index) {
        const u32 slices = ceil_div<u32>(tiles_of(params.problem.key_dim), kKeyTiles);
        const u32 per_slot = u32(params.problem.value_heads) / u32(params.heads_per_task) * slices;
#pragma unroll 1
        for (;; index += gridDim.x) {
            const u32 slot = index / per_slot, within = index % per_slot;
            if (slot >= params.slots) return {};
            const Chunk chunk = params.chunk_in(slot);
            if (chunk.inputs == 0) continue;
            const u32 head = within / slices * params.heads_per_task;
            return {index, chunk, int(head), int(head / u32(params.problem.group)), int(within % slices) * kKeyTiles};
        }
    }
};

// With a decay per channel: a warp's sums over its channels.
struct WarpSums {
    float written[kChunkLen];  // k beta dw, wherever dbeta needs it
    float gate[2];             // as `PartialSums::whole`
};

struct Shared : Tiles<kStages> {
    TokenMeta meta;
    OwnPairs own;
    LoadBarrier loaded[kStages], keys_loaded;
    GateConstants constants[kPerChannel ? kKeyTiles * kTileColumns : 1];
    WarpSums warp_sums[kPerChannel ? kWarps : 1];
    Task tasks[4];  // a ring, which runs ahead of the loads

    static constexpr u32 kTasksAhead = 3;

    __device__ Task& task(u32 number) { return tasks[number % 4]; }

    // Computes task `number`. One thread calls this, for each number in order.
    __device__ void plan(const Params& params, u32 number) {
        const bool is_past_end = number > 0 && !task(number - 1).exists();
        task(number) =
            is_past_end ? Task{} : Task::from(params, number == 0 ? blockIdx.x : task(number - 1).index + gridDim.x);
    }
};
static_assert(sizeof(Shared) <= kSharedBytes);
