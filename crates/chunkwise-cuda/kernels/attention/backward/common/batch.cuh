// Copies into shared memory that are waited for together. All the threads that copy make the same calls.
//
// With kWgmma the warps issue TMA and bulk copies round-robin. Issuing one does not stall the warp, however busy the
// memory is. `cp.async` does the rest: every copy on other GPUs, and on Hopper the triangles, `TokenRows`, and
// whatever must be filled with zeros.
#pragma once
#include "attention/backward/common/record.cuh"

// The mbarrier on which the bulk copies of successive batches complete.
struct LoadBarrier {
    ptx::Mbarrier barrier;

    // One thread calls this, before a barrier of the block.
    __device__ void init() {
        if constexpr (kWgmma) {
            ptx::mbarrier_init(barrier, kWarps);
            ptx::mbarrier_init_fence();
        }
    }

    // Waits for the bulk copies of batch `number`. Its other copies need a `cp_async_wait` and a barrier.
    __device__ void wait(u32 number) {
        if constexpr (kWgmma) ptx::mbarrier_wait(barrier, number % 2);
    }
};

// The copies of one chunk.
class Batch {
public:
    // Starts the copies that `list(batch)` adds. `warp` is the caller's `warp_index`.
    template <class List>
    __device__ static void request(const Params& params, LoadBarrier& load_barrier, const Chunk& chunk, int warp,
                                   List list) {
        const bool mapped = kWgmma && params.mapped && chunk.inputs == kChunkLen;
        Batch batch(params, load_barrier, chunk, warp, mapped, kNotPicking);
        list(batch);
        // Rows that TMA cannot load are rare on Hopper, so one loop has the code for all of them.
#pragma unroll 1
        for (u32 index = 0; kWgmma && !mapped && index < batch.runs_; ++index) {
            Batch picking(params, load_barrier, chunk, warp, false, index % kNotPicking);
            list(picking);
            batch.request_rows(picking.picked_);
        }
        batch.close();
    }

    // `count` tiles of one head, from tile `first` on.
    __device__ void add(Tile* tiles, int count, Source source, int head, int first, int element_bytes = 2) {
        if (kUpdates > 1 && (source == Source::kQ || source == Source::kDOut)) {
            return call([&] {
                TokenRows(tensor(source), chunk_, head, columns(source), source == Source::kQ)
                    .request(tiles, count, first);
            });
        }
        const Run run = {tiles, count, source, head, first, element_bytes};
        if constexpr (!kWgmma) return request_rows(run);
        if (runs_++ <= pick_) picked_ = run;
        in_bulk(mapped_, count * sizeof(Tile), [&] {
            const Chunk chunk = params_.within(source, chunk_);
#pragma unroll
            for (int i = 0; i < kMaxRun && i < count; ++i) {
                const int at[] = {(first + i) * (kTileColumns >> element_bytes / 4), chunk.token, head, chunk.row};
                ptx::tma_load(tiles + i, params_.maps[int(source)], at, barrier_);
            }
        });
    }

    __device__ void add(Tile& tile, const Triangle& triangle) {
        call([&] { triangle.request(tile); });
    }

    // `list` may run several times. This runs `task` once.
    template <class Task>
    __device__ void call(Task task) {
        if (pick_ == kNotPicking) task();
    }

    // With `fills`, a gate of 16 bits brings the next tile too.
    __device__ void add(GateTile& gate, int head, int index, bool fills = false) {
        const int halves = GateTile::is_wide(params_) ? 2 : 1;
        add(gate.halves, fills ? 2 : halves, Source::kGate, head, halves * index, 2 * halves);
    }

    // Loads `count` tiles from scratch memory. Only the first `existing`, at least one, are read, and the others become
    // zeros.
    __device__ void add(Tile* tiles, int count, const GlobalTile* kept, int existing) {
        if constexpr (kWgmma) {
            const u32 bytes = smaller(existing, count) * sizeof(Tile);
            in_bulk(true, bytes, [&] { ptx::bulk_load(tiles, kept, bytes, barrier_); });
        }
#pragma unroll
        for (int i = kWgmma ? 1 : 0; i < count; ++i) {
            if (!kWgmma || i >= existing) call([&] { kept[i].request(tiles[i], !kWgmma && i < existing); });
        }
    }

    // Loads `count` tiles of a state along K, from tile `first` on.
    __device__ void add(Tile* tiles, int count, const StoredState& state, int value_tile, int first) {
        if constexpr (kWgmma) {
            in_bulk(true, count * sizeof(Tile), [&] {
#pragma unroll
                for (int i = 0; i < count; ++i) state.load(tiles[i], value_tile, first + i, barrier_);
            });
        } else {
            add(tiles, count, state.tiles(value_tile) + first, tiles_of(params_.problem.key_dim) - first);
        }
    }

    // `bytes` is a multiple of 16, and without kWgmma at most 16 times kThreads.
    __device__ void add_bytes(void* target, const void* source, u32 bytes) {
        if constexpr (kWgmma) {
            in_bulk(true, bytes, [&] { ptx::bulk_load(target, source, bytes, barrier_); });
        } else if (const u32 own = copier_index(); own < bytes / sizeof(Vec128)) {
            ptx::cp_async(static_cast<Vec128*>(target) + own, static_cast<const Vec128*>(source) + own);
        }
    }

    template <class T>
    __device__ void add_struct(T& target, const T& source) {
        static_assert(sizeof(T) % sizeof(Vec128) == 0 && (kWgmma || sizeof(T) <= kThreads * sizeof(Vec128)));
        add_bytes(&target, &source, sizeof(T));
    }

    // Skips one warp in the round-robin, so that it does not issue the next copy.
    __device__ void pass() { ++turns_; }

    // Prefetches `count` times 64 columns into L2, if TMA will load them.
    __device__ void prefetch(int count, Source source, int head, int first) {
        in_bulk(mapped_, 0, [&] {
            const Chunk chunk = params_.within(source, chunk_);
            const int width = source == Source::kGate && GateTile::is_wide(params_) ? kTileColumns / 2 : kTileColumns;
#pragma unroll 1
            for (int column = kTileColumns * first; column < kTileColumns * (first + count); column += width) {
                ptx::tma_prefetch(params_.maps[int(source)], {column, chunk.token, head, chunk.row});
            }
        });
    }

private:
    static constexpr u32 kNotPicking = 16;  // more than a batch has runs
    static constexpr int kMaxRun = kMaxKeyDim / kTileColumns;

    // The arguments of the first `add`.
    struct Run {
        Tile* tiles;
        int count;
        Source source;
        int head, first, element_bytes;
    };

    // Unless `pick` is kNotPicking, the batch starts no copy, and only picks out the run of that number.
    __device__ Batch(const Params& params, LoadBarrier& load_barrier, const Chunk& chunk, int warp, bool mapped,
                     u32 pick)
        : params_(params), barrier_(load_barrier.barrier), chunk_(chunk), warp_(warp), mapped_(mapped), pick_(pick) {}

    __device__ int columns(Source source) const {
        return source < Source::kV ? params_.problem.key_dim : params_.problem.value_dim;
    }

    __device__ void request_rows(const Run& run) const {
        const Rows rows(tensor(run.source), params_.within(run.source, chunk_), run.head, columns(run.source),
                        run.element_bytes);
#pragma unroll(kWgmma ? 1 : kMaxRun)
        for (int i = 0; i < kMaxRun && i < run.count; ++i) rows.request(run.tiles[i], run.first + i);
    }

    __device__ const Tensor<4>& tensor(Source source) const {
        if (source == Source::kQ) return params_.problem.q;
        if (source == Source::kK) return params_.problem.k;
        if (source == Source::kGate) return params_.problem.gates.log_decay;
        const Scan& scan = params_.scans[source == Source::kV || source == Source::kWritten ? kForward : kReverse];
        return source < Source::kWritten ? scan.values : scan.results;
    }

    // Calls `issue()` in one elected lane, if it is `wanted` and this warp is next in the round-robin.
    template <class Issue>
    __device__ void in_bulk(bool wanted, u32 bytes, Issue issue) {
        if (!kWgmma || pick_ != kNotPicking || ((kWarps > 1 && turns_++ % kWarps != warp_) | !wanted)) return;
        bytes_ += bytes;
        if (ptx::elect_one()) issue();
    }

    __device__ void close() {
        ptx::cp_async_commit();
        if constexpr (kWgmma) {
            if (ptx::elect_one()) ptx::mbarrier_arrive_expecting(barrier_, bytes_);
        }
    }

    const Params& params_;
    ptx::Mbarrier& barrier_;
    Chunk chunk_;
    u32 warp_;
    bool mapped_;
    u32 pick_;
    Run picked_;
    u32 runs_ = 0, turns_ = 0, bytes_ = 0;
};

// Stores kCount tiles of a chunk's W or dv. With kInBulk a warp does that by TMA where it can, which needs a
// `finish_stores`.
template <int kCount, bool kInBulk>
__device__ inline void store_scan_results(const Params& params, Direction direction, Tile* tiles, Chunk chunk, int head,
                                          int first_tile) {
    const Source results = direction == kReverse ? Source::kDv : Source::kWritten;
    chunk = params.within(results, chunk);
    if constexpr (kInBulk) {
        if (params.mapped && chunk.inputs == kChunkLen) {
            if (!ptx::elect_one()) return;
#pragma unroll
            for (int i = 0; i < kCount; ++i)
                store_tile(tiles[i], params.maps[int(results)],
                           {kTileColumns * (first_tile + i), chunk.token, head, chunk.row});
            return;
        }
    }
    const Rows rows(params.scans[direction].results, chunk, head, params.problem.value_dim);
#pragma unroll
    for (int i = 0; i < kCount; ++i) rows.store(tiles[i], first_tile + i);
}
