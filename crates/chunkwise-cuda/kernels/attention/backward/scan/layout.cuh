// The tasks and the shared memory of `scan.cu`.
#pragma once
#include "attention/backward/common/batch.cuh"

constexpr int kAllThreads = (kHasProducers + kGroups) * kWarpgroupSize;
static_assert(kHasProducers ? kWgmma && kThreads == kWarpSize && kStages > 1 && kStages <= kWarpgroupWarps
                            : kThreads <= kAllThreads && kStages <= 2);
// How many tiles of the state are rounded at a time. More would not fit the registers.
constexpr int kTilesAtOnce = kKeyTiles > 2 ? 1 : 2;
static_assert(kKeyTiles % kTilesAtOnce == 0);

struct Stage {
    Tile q[kKeyTiles], k[kPerChannel ? 2 : 1][kKeyTiles];  // k as it reads the state, and as it is carried into it
    Tile values[kGroups];                                  // and then the results in their place
    Tile a, t, t_low;

    __device__ Tile* read_keys() { return k[0]; }
    __device__ Tile* carried_keys() { return k[kPerChannel]; }
};

struct StageFactors {
    ScanFactors tokens;
    ColumnFactors<kPerChannel ? kKeyTiles * kTileColumns : kBlock> channels;
};

// What a block scans. Steps are counted in the order of its direction.
struct Task {
    Piece piece;
    Direction direction;
    int head, key_head;
    int first_tile;  // of the value columns
    int steps;
    int warm_up;    // the first steps, whose results are another block's
    bool is_first;  // whether it starts from the scan's first state in this stretch, and not from zeros
    bool is_last;   // whether it ends in the last one
    bool keeps;     // whether the states and the results are stored

    __device__ Chunk chunk_at(int step) const { return piece[direction == kReverse ? steps - 1 - step : step]; }
    __device__ bool keeps_step(int step) const { return keeps && step >= warm_up; }

    // The whole warp calls this. The piece is absent where there is no work.
    __device__ static Task of(const Params& params, u32 block) {
        const Problem& problem = params.problem;
        const u32 runs = ceil_div<u32>(tiles_of(problem.value_dim), kGroups), per_entry = problem.value_heads * runs;
        Work work = params.lists.scans[block / per_entry];
        if (work.sequence == Work::kNone) return {};
        const Piece whole = params.piece_of(work.sequence);
        const int head = block % per_entry / runs, count = whole.count();
        if (work.last_cut > 0) {
            // If the head remembers more than lies between two cuts, the last scan makes all checkpoints.
            const int each = work.end - work.begin;
            const bool remembers =
                forgetting_steps(params, whole.first_slot + work.last_cut - 1, -1, each, head) == each;
            if (remembers && work.end < work.last_cut) return {};
            work.begin = remembers ? 0 : work.end - 1;
        }
        const bool reversed = work.tag == kReverse;
        const int earlier = reversed ? count - work.end : work.begin, own = work.end - work.begin;
        const int warm_up = reversed ? forgetting_steps(params, whole.first_slot + work.end, 1, earlier, head)
                                     : forgetting_steps(params, whole.first_slot + work.begin - 1, -1, earlier, head);
        return {reversed ? whole.part(work.begin, work.end + warm_up) : whole.part(work.begin - warm_up, work.end),
                Direction(work.tag),
                head,
                int(u32(head) / u32(problem.group)),
                int(block % runs) * kGroups,
                warm_up + own,
                warm_up,
                warm_up == earlier,
                earlier + own == count,
                reversed || !(params.marks || params.lists.sweep_count > 0)};
    }

private:
    // How many of the `most` chunks from `slot` on it takes for the head's decay to fall under 2^-24, or all of them.
    // No update grows the state, so what comes before those is below its rounding.
    __device__ static int forgetting_steps(const Params& params, u32 slot, int onwards, int most, int head) {
        float before = 0.0f;
#pragma unroll 1
        for (int first = 0; first < most; first += kWarpSize) {
            const int index = smaller(first + lane_index(), most - 1);
            Record& record = params.records[params.place_of(slot + onwards * index, head)];
            const float through = before + prefix_sum(record.meta.log2_decay[kChunkLen - 1]);
            const u32 forgotten = __ballot_sync(kFullWarp, through < -24.0f);
            if (forgotten != 0) return smaller(first + __ffs(forgotten), most);
            before = __shfl_sync(kFullWarp, through, kWarpSize - 1);
        }
        return most;
    }
};

// Where a consumer warpgroup stores its states. It is worked out once, since each step would wait for it.
struct alignas(16) KeptStates {
    u32 first_place;  // of step 0
    int stride;       // from step to step
    int first_step;   // that is stored
    int value_tile;

    __device__ u32 place(int step) const { return first_place + step * stride; }

    __device__ static KeptStates of(const Params& params, const Task& task, int group) {
        const Problem& problem = params.problem;
        const int tile = task.first_tile + group, heads = problem.value_heads;
        return {params.place_of(task.chunk_at(0).slot, task.head), task.direction == kReverse ? -heads : heads,
                task.keeps && tile < tiles_of(problem.value_dim) ? task.warm_up : task.steps, tile};
    }
};

template <bool kWanted>
struct StoreBuffer {
    Tile kept[kGroups][kTilesAtOnce];  // the rounded state, staged for a bulk store
};

template <>
struct StoreBuffer<false> {};

struct Shared : StoreBuffer<kWgmma> {
    Stage stages[kStages];
    StageFactors factors[kStages];
    Task task;
    KeptStates kept_states[kGroups];
    LoadBarrier loaded[kStages];
    ptx::Mbarrier copied[kStages];    // producer -> consumers: all of the stage's copies have arrived
    ptx::Mbarrier released[kStages];  // consumers -> producer: the results are written, and the rest is free
};
static_assert(sizeof(Shared) <= kSharedBytes);
