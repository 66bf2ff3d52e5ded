// The task and the shared memory of `fused_scan.cu`.
#pragma once
#include "attention/backward/common/batch.cuh"
#include "attention/backward/prepare/units.cuh"
#include "attention/backward/prepare/weights.cuh"

constexpr int kGroups = 2;  // of consumers
constexpr int kAllThreads = (kGroups + 2) * kWarpgroupSize;
static_assert(kThreads == kWarpSize && kKeyTiles == 2 && kWgmma && !kPerChannel && kUpdates == 1);

// One whole sequence of one head. Steps are counted from its end.
struct Task {
    Piece piece;
    int head, steps;

    __device__ Chunk chunk_at(int step) const { return piece[steps - 1 - step]; }

    __device__ u32 place_at(const Params& params, int step) const { return params.place_of(chunk_at(step).slot, head); }
};

struct Shared {
    // q and k are loaded, prepared and consumed in three successive steps.
    static constexpr int kKeyStages = 3, kStages = 2;

    Tile q[kKeyStages][kKeyTiles], k[kKeyStages][kKeyTiles];
    Tile values[kStages][kGroups];  // do, and then dv in its place
    Tile a[kStages], t[kStages], t_low[kStages];
    Tile kept[kGroups][kKeyTiles];  // the rounded state, staged for its store
    WeightScratch scratch;
    HeadGates gates[kKeyStages];
    ScanFactors factors[kStages];
    Task task;

    // With f16 inputs.
    Bounds bounds[kStages];
    StateBound running;  // after the latest step that has its units
    // The largest magnitudes in each consumer warp's part of the first state, and of a chunk of v.
    using OfWarps = float[kGroups * kWarpgroupWarps];
    OfWarps largest_state, largest_values[kStages];

    LoadBarrier keys_loaded[kKeyStages], values_loaded[kStages];
    ptx::Mbarrier gated[kKeyStages];  // key producer -> prepare warps: the gates and any `cp.async` copies have arrived
    ptx::Mbarrier prepared[kStages];  // prepare warps -> value producer: A, T and the factors are written
    ptx::Mbarrier ready[kStages];     // value producer -> consumers: so are do and the units
    ptx::Mbarrier
        released[kStages];  // consumers -> value producer and prepare warps: dv is written, and the rest is free
    ptx::Mbarrier keys_released[kKeyStages];  // consumers -> key producer
    ptx::Mbarrier measured;                   // by the consumers, once: `largest_state` is written

    // By one thread, before a barrier of the block.
    __device__ void init_barriers() {
#pragma unroll 1
        for (int i = 0; i < kKeyStages; ++i) {
            ptx::mbarrier_init(gated[i], kWarpSize);
            ptx::mbarrier_init(keys_released[i], kGroups * kWarpgroupSize);
            keys_loaded[i].init();
            if (i >= kStages) continue;
            ptx::mbarrier_init(prepared[i], kWarpgroupSize);
            ptx::mbarrier_init(ready[i], kWarpSize);
            ptx::mbarrier_init(released[i], kGroups * kWarpgroupSize);
            values_loaded[i].init();
        }
        ptx::mbarrier_init(measured, kGroups * kWarpgroupSize);
    }

    // With f16 inputs. The whole warp calls these two.
    __device__ static float largest_of(const OfWarps& parts) {
        return largest_of_lanes(parts[lane_index() % (kGroups * kWarpgroupWarps)]);
    }

    __device__ StateBound first_bound() {
        ptx::mbarrier_wait(measured, 0);
        return StateBound::of(largest_of(largest_state));
    }
};
static_assert(sizeof(Shared) <= kSharedBytes);

// A step's entry in a ring of stages.
template <class T, int kCount>
__device__ inline T& at_step(T (&ring)[kCount], u32 step) {
    return ring[step % kCount];
}

// Waits for a step's phase. It returns at once for a step before the first.
template <int kCount>
__device__ inline void wait_for_step(ptx::Mbarrier (&ring)[kCount], int step) {
    if (step >= 0) ptx::mbarrier_wait(at_step(ring, step), u32(step) / kCount % 2);
}
