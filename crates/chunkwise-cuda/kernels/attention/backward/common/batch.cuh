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
        const auto with_maps = [&](bool mapped) {
            Batch batch(params, load_barrier, chunk, warp, mapped);
            list(batch);
            batch.close();
        };
        // One branch around all the copies keeps the TMA path short.
        if (kWgmma && params.mapped && chunk.inputs == kChunkLen) {
            with_maps(true);
        } else {
            with_maps(false);
        }
    }

    // `count` tiles of one head, from tile `first` on.
    __device__ void add(Tile* tiles, int count, Source source, int head, int first, int element_bytes = 2) {
        const int columns = source < Source::kV ? params_.problem.key_dim : params_.problem.value_dim;
        if (kUpdates > 1 && (source == Source::kQ || source == Source::kDOut))
            return TokenRows(tensor(source), chunk_, head, columns, source == Source::kQ).request(tiles, count, first);
        const Chunk chunk = params_.within(source, chunk_);
        if (mapped_) {
            return in_bulk(count * sizeof(Tile), [&] {
#pragma unroll
                for (int i = 0; i < count; ++i) {
                    const int at[] = {(first + i) * (2 * kTileColumns / element_bytes), chunk.token, head, chunk.row};
                    ptx::tma_load(tiles + i, params_.maps[int(source)], at, barrier_);
                }
            });
        }
        const Rows rows(tensor(source), chunk, head, columns, element_bytes);
#pragma unroll
        for (int i = 0; i < count; ++i) rows.request(tiles[i], first + i);
    }

    __device__ void add(GateTile& gate, int head, int index) {
        if (GateTile::is_wide(params_)) {
            add(gate.halves, 2, Source::kGate, head, 2 * index, 4);
        } else {
            add(gate.halves, 1, Source::kGate, head, index);
        }
    }

    // Loads `count` tiles from scratch memory. Only the first `existing`, at least one, are read, and the others become
    // zeros.
    __device__ void add(Tile* tiles, int count, const GlobalTile* kept, int existing) {
        if constexpr (kWgmma) {
            const u32 bytes = smaller(existing, count) * sizeof(Tile);
            in_bulk(bytes, [&] { ptx::bulk_load(tiles, kept, bytes, barrier_); });
        }
#pragma unroll
        for (int i = kWgmma ? 1 : 0; i < count; ++i) {
            if (!kWgmma || i >= existing) kept[i].request(tiles[i], !kWgmma && i < existing);
        }
    }

    // Loads `count` tiles of a state along K, from tile `first` on.
    __device__ void add(Tile* tiles, int count, const StoredState& state, int value_tile, int first) {
        if constexpr (kWgmma) {
            in_bulk(count * sizeof(Tile), [&] {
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
            in_bulk(bytes, [&] { ptx::bulk_load(target, source, bytes, barrier_); });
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
        if (!mapped_) return;
        in_bulk(0, [&] {
            const Chunk chunk = params_.within(source, chunk_);
            const int width = source == Source::kGate && GateTile::is_wide(params_) ? kTileColumns / 2 : kTileColumns;
#pragma unroll 1
            for (int column = kTileColumns * first; column < kTileColumns * (first + count); column += width) {
                ptx::tma_prefetch(params_.maps[int(source)], {column, chunk.token, head, chunk.row});
            }
        });
    }

private:
    __device__ Batch(const Params& params, LoadBarrier& load_barrier, const Chunk& chunk, int warp, bool mapped)
        : params_(params), barrier_(load_barrier.barrier), chunk_(chunk), warp_(warp), mapped_(kWgmma && mapped) {}

    __device__ const Tensor<4>& tensor(Source source) const {
        if (source == Source::kQ) return params_.problem.q;
        if (source == Source::kK) return params_.problem.k;
        if (source == Source::kGate) return params_.problem.gates.log_decay;
        const Scan& scan = params_.scans[source == Source::kV || source == Source::kWritten ? kForward : kReverse];
        return source < Source::kWritten ? scan.values : scan.results;
    }

    // Calls `issue()` in one elected lane, if this warp is next in the round-robin.
    template <class Issue>
    __device__ void in_bulk(u32 bytes, Issue issue) {
        if (kWarps > 1 && turns_++ % kWarps != warp_) return;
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
    u32 turns_ = 0, bytes_ = 0;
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
