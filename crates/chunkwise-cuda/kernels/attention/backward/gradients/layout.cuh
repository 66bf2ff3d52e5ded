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
    Chunk chunk;
    int first_head, key_head;
    int first_tile;  // of the channels

    __device__ bool exists() const { return chunk.inputs > 0; }
    __device__ int own_tile() const { return first_tile + group_index(); }
};

// The block's tasks in order, in a ring that runs ahead of the loads. One warp finds them, up to 32 at a time.
class Tasks {
public:
    static constexpr u32 kAhead = 2;  // the most tasks that the loads are ahead

    __device__ Task& operator[](u32 number) { return ring_[number % kRing]; }

    // Those that have been found.
    __device__ u32 count() const { return count_; }

    // By one thread.
    __device__ void init() { count_ = 0, next_index_ = blockIdx.x; }

    // One warp calls it, between barriers of the block. After the last task come ones that do not exist.
    __device__ void plan_through(const Params& params, u32 number) {
#pragma unroll 1
        while (count_ <= number) {
            const u32 slices = ceil_div<u32>(tiles_of(params.problem.key_dim), kKeyTiles);
            const u32 per_slot = u32(params.problem.value_heads) / u32(params.heads_per_task) * slices;
            const u32 index = next_index_ + lane_index() * gridDim.x, slot = index / per_slot,
                      within = index % per_slot;
            const Chunk chunk = slot < params.slots ? params.chunk_in(slot) : Chunk{};
            const u32 head = within / slices * params.heads_per_task;
            const bool is_listed = chunk.inputs > 0 || slot >= params.slots;
            const u32 listed = __ballot_sync(kFullWarp, is_listed);
            if (is_listed) {
                (*this)[count_ + __popc(listed & ((1u << lane_index()) - 1))] = {
                    chunk, int(head), int(head / u32(params.problem.group)), int(within % slices) * kKeyTiles};
            }
            __syncwarp();
            if (lane_index() == 0) count_ += __popc(listed), next_index_ += kWarpSize * gridDim.x;
            __syncwarp();
        }
    }

private:
    static constexpr u32 kRing = 2 * kWarpSize;

    Task ring_[kRing];
    u32 count_, next_index_;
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
    Tasks tasks;

    __device__ Task& task(u32 number) { return tasks[number]; }
};
static_assert(sizeof(Shared) <= kSharedBytes);
