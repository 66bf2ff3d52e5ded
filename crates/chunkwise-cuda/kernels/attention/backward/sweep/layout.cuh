// The shared memory of `sweep.cu`, and what its two roles have in common.
#pragma once
#include "attention/backward/common/batch.cuh"
#include "attention/backward/sweep/exchange.cuh"
#include "attention/backward/sweep/task.cuh"
#include "ptx/flag.cuh"

constexpr int kAllThreads = (kGroups + 1) * kWarpgroupSize;
static_assert(kThreads == kWarpgroupSize && kKeyTiles == 2 && kWgmma && !kPerChannel);

struct Shared {
    Tile k[2][kKeyTiles];  // for even and odd chunks, as are `factors` and `meta`
    Tile q[kKeyTiles];
    Tile values[kValueTiles];  // and then W in their place
    Tile d_out[kValueTiles], d_v[kValueTiles];
    Tile state[kValueTiles][kKeyTiles];
    Tile d_state[kValueTiles][kKeyTiles];
    Tile t;
    Tile pairs[kGroups];  // the gradients of Q K^T and K K^T; before those, T's low part
    Exchange exchange;
    ScanFactors factors[2];
    TokenMeta meta[2];
    OwnPairs own;
    TokenFactors along[2][kGroups];  // q.dq and k.dk in each tile
    LoadBarrier keys_loaded, values_loaded, gradients_loaded, queries_loaded;
    ptx::Mbarrier measured;  // by the consumers, with f16 inputs: `OwnPairs::largest` is written
    SweepTask task;
    Tickets tickets;
};
static_assert(sizeof(Shared) <= kSharedBytes);

struct SweepRole {
    const Params& params_;
    Shared& shared_ = ptx::shared_memory<Shared>();
    Piece chunks_ = shared_.task.piece;
    int head_ = shared_.task.head;

    __device__ bool has(int index) const { return kChunkLen * index < chunks_.tokens; }
    __device__ u32 place(int index) const { return params_.place_of(chunks_.first_slot + index, head_); }

    // `publish_tiles`, for a barrier that the warpgroups reach in different code.
    __device__ static void publish() {
        ptx::async_proxy_fence();
        ptx::named_barrier_sync(1, kAllThreads);
    }
};
