// The tasks and the shared memory of `gradients.cu`.
#pragma once
#include "attention/backward/batch.cuh"
#include "attention/backward/sums.cuh"

// The panels of channels in a task, one for each warpgroup.
constexpr int kKeyPanels = kThreads / kWarpgroupSize;
static_assert(kKeyPanels == 2);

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
    int first_head, key_head;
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
            const u32 head = within / slices * params.heads_per_task;
            return {index,
                    slot,
                    chunk,
                    int(head),
                    int(head / u32(params.problem.group)),
                    int(within % slices) * kKeyPanels};
        }
    }
};

struct Shared : Tiles<kStages> {
    TokenNotes notes;
    OwnPairs own;
    Arrival loaded[kStages], keys_loaded;
    GateConstants constants[kPerChannel ? kKeyPanels * kPanelColumns : 1];
    Task tasks[4];  // a ring, which runs ahead of the loads

    static constexpr u32 kTasksAhead = 3;

    __device__ Task& task(u32 number) { return tasks[number % 4]; }

    // By one thread, for each number in turn.
    __device__ void plan(const Params& params, u32 number) {
        const bool is_past_end = number > 0 && !task(number - 1).exists();
        task(number) =
            is_past_end ? Task{} : Task::from(params, number == 0 ? blockIdx.x : task(number - 1).index + gridDim.x);
    }
};
static_assert(sizeof(Shared) <= kSharedBytes);
