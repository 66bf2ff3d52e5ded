// The second step of the backward pass: the two scans of `problem.cuh`, side by side.
//
// Grid: one block per (direction, sequence, value head, run of value tiles); before `sweep.cu`, only the reverse ones.
// Each of kGroups warpgroups has one tile of value columns. With several stages, chunks load while another is used.
//
// The block's first kThreads threads do its copies. With kHasProducer they are an extra producer warpgroup that does
// nothing else. That pays because the copies take about as many instructions as the arithmetic, which is on the
// critical path of every later chunk.
//
// Options: kPerChannel, kKeyTiles (to which K is padded with zeros), kGroups, kStages, kHasProducer, kWgmma,
// kKeepsLowParts.
#include "attention/backward/common/batch.cuh"
#include "attention/backward/scan/state.cuh"

constexpr int kAllThreads = (kHasProducer + kGroups) * kWarpgroupSize;
static_assert(kHasProducer ? kThreads == kWarpgroupSize && kStages > 1 : kThreads <= kAllThreads && kStages <= 2);
// How many tiles of the state are rounded at a time. More would not fit the registers.
constexpr int kTilesAtOnce = kKeyTiles > 2 ? 1 : 2;
static_assert(kKeyTiles % kTilesAtOnce == 0);
static_assert(!kHasProducer || (kWgmma && kKeyTiles == kTilesAtOnce && !kKeepsLowParts));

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

template <bool kWanted>
struct StoreBuffer {
    // The rounded state, staged for a bulk store. With a producer it is double-buffered: the producer stores one while
    // the consumers write the next.
    Tile kept[1 + kHasProducer][kGroups][kTilesAtOnce];
};

template <>
struct StoreBuffer<false> {};

struct Shared : StoreBuffer<kWgmma> {
    Stage stages[kStages];
    StageFactors factors[kStages];
    LoadBarrier loaded[kStages];
};
static_assert(sizeof(Shared) <= kSharedBytes);

__device__ inline int own_group() { return kAllThreads == kWarpgroupSize ? 0 : group_index() - kHasProducer; }

struct Task {
    Direction direction;
    u32 sequence;
    int head;
    int first_tile;  // of the value columns

    // The reverse scan is the longer one, so it goes first.
    __device__ static Task of(const Params& params, u32 block) {
        const Problem& problem = params.problem;
        const u32 runs = ceil_div<u32>(tiles_of(problem.value_dim), kGroups), heads = problem.value_heads;
        const u32 tasks = u32(problem.sequences.count) * heads * runs;
        const u32 index = block % tasks, pair = index / runs;
        if (params.marks) return {kForward, params.sequence_in(params.slots), int(pair), int(index % runs) * kGroups};
        return {block < tasks ? kReverse : kForward, pair / heads, int(pair % heads), int(index % runs) * kGroups};
    }

    __device__ int own_tile() const { return first_tile + own_group(); }
};

template <Direction kDirection>
class Scanner {
public:
    __device__ Scanner(const Params& params, const Task& task)
        : params_(params),
          task_(task),
          chunks_(params.piece_of(task.sequence)),
          steps_(chunks_.count()),
          key_head_(u32(task.head) / u32(params.problem.group)) {}

    // The consumers' loop. Without a producer they do the copies too.
    __device__ void run(Shared& shared, State& state) const {
        if (steps_ == 0) return;
        if constexpr (kHasProducer) {
#pragma unroll 1
            for (int step = 0; step < steps_; ++step) {
                shared.loaded[step % kStages].wait(step / kStages);
                sync_stage();
                advance(shared, state, step, [] {});
                ptx::async_proxy_fence();
            }
            sync_stage();
        } else {
            run_without_producer(shared, state);
        }
    }

    // The producer's loop. At each barrier it hands one filled stage to the consumers, and gets back the stage that
    // they have finished.
    template <class AnyShared>
    __device__ void fetch_and_store(AnyShared& shared) const {
        if (steps_ == 0) return;
        bool next_beta_above_one = beta_above_one(0);
#pragma unroll 1
        for (int step = 1 - kStages; step <= steps_; ++step) {
            // Each chunk's `cp.async` copies complete before the next chunk's are issued, and before the barrier that
            // hands their stage to the consumers.
            if constexpr (kStages == 2) wait_for_copies();
            if (step >= 0) sync_stage();
            if constexpr (kStages > 2) wait_for_copies();
            if (step > 0) {
                store_states(shared.kept[(step - 1) % 2], step - 1);
                store_results(shared, step - 1);
            }
            ptx::named_barrier_sync(kProducerBarrier, kThreads);
            if (const int next = step + kStages - 1; next < steps_) {
                request(shared, next, next_beta_above_one);
                next_beta_above_one = beta_above_one(next + 1);
            }
            finish_stores();
        }
    }

private:
    static constexpr bool kReversed = kDirection == kReverse;
    // The axis of T that is summed along.
    static constexpr Major kSolved = kReversed ? Major::kOuter : Major::kInner;
    static constexpr int kStageBarrier = 1, kProducerBarrier = 2;

    __device__ static void sync_stage() { ptx::named_barrier_sync(kStageBarrier, kAllThreads); }

    // Waits for this thread's `cp.async` copies, and makes them visible to the products after the next `sync_stage`.
    __device__ static void wait_for_copies() {
        ptx::cp_async_wait<0>();
        ptx::async_proxy_fence();
    }

    __device__ void run_without_producer(Shared& shared, State& state) const {
        request(shared, 0, beta_above_one(0));
        bool next_beta_above_one = beta_above_one(1);
#pragma unroll 1
        for (int step = 0; step < steps_; ++step) {
            const auto recycle_stage = [&](int done) {
                if (done >= 0) store_results(shared, done);
                if constexpr (kWgmma) __syncthreads();
                if (step + 1 < steps_) request(shared, step + 1, next_beta_above_one);
                next_beta_above_one = beta_above_one(step + 2);
            };
            ptx::cp_async_wait<0>();
            shared.loaded[step % kStages].wait(step / kStages);
            publish_tiles();
            advance(shared, state, step, [&] {
                if constexpr (kStages > 1) recycle_stage(step - 1);
            });
            if constexpr (kStages == 1) {
                publish_tiles();
                recycle_stage(step);
            }
        }
        __syncthreads();
        if constexpr (kStages > 1) store_results(shared, steps_ - 1);
        if constexpr (kWgmma) finish_stores();
    }

    __device__ bool copies() const { return kHasProducer || kThreads == kAllThreads || warp_index() < kWarps; }
    __device__ const Scan& scan() const { return params_.scans[kDirection]; }
    __device__ int index_at(int step) const { return kReversed ? steps_ - 1 - step : step; }
    __device__ Chunk chunk_at(int step) const { return chunks_[index_at(step)]; }
    __device__ u32 place_at(int step) const {
        return params_.place_of(chunks_.first_slot + index_at(step), task_.head);
    }

    // On sm_120 the largest state leaves no register for `key_head_`, so it is recomputed.
    __device__ int key_head() const {
        return kKeyTiles > 2 && kArch >= 120 ? ptx::opaque(task_.head) / u32(params_.problem.group) : key_head_;
    }

    __device__ bool beta_above_one(int step) const {
        return params_.records[place_at(smaller(step, steps_ - 1))].factors.beta_above_one;
    }

    __device__ void request(Shared& shared, int step, bool beta_above_one) const {
        if (!copies()) return;
        Stage& stage = shared.stages[step % kStages];
        StageFactors& factors = shared.factors[step % kStages];
        const u32 place = place_at(step);
        const Record& record = params_.records[place];
        const u32 thread = kKeyTiles > 2 || kGroups > 2 ? thread_index() : threadIdx.x;
        if constexpr (kReversed) record.a.request(stage.a, thread);
        if (params_.delta_rule()) record.t.request(stage.t, thread);
        if (beta_above_one) record.t_low.request(stage.t_low, thread);
        Batch::request(params_, shared.loaded[step % kStages], chunk_at(step), warp_index(), [&](Batch& batch) {
            if constexpr (kPerChannel) {
                const int tile_count = tiles_of(params_.problem.key_dim);
                const auto add = [&](Tile* keys, Decayed kind) {
                    batch.add(keys, kKeyTiles, decayed_tiles(params_, place, kind), tile_count);
                };
                add(stage.read_keys(), kReadKeys);
                add(stage.carried_keys(), kCarriedKeys);
                if constexpr (kReversed) add(stage.q, kReadQueries);
                batch.add_bytes(&factors.channels, &record.channel_decay, tile_count * kTileColumns * sizeof(float));
            } else {
                batch.add(stage.read_keys(), kKeyTiles, Source::kK, key_head(), 0);
                if constexpr (kReversed) batch.add(stage.q, kKeyTiles, Source::kQ, key_head(), 0);
            }
            batch.add(stage.values, kGroups, kReversed ? Source::kDOut : Source::kV, task_.head, task_.first_tile);
            batch.add_struct(factors.tokens, record.factors);
        });
    }

    __device__ void store_results(Shared& shared, int step) const {
        if (!copies() || (!kReversed && (!params_.delta_rule() || params_.marks))) return;
        const Rows rows(scan().results, kReversed ? chunk_at(step) : chunk_at(step).in_scratch(), task_.head,
                        params_.problem.value_dim);
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
            rows.store(shared.stages[step % kStages].values[group], task_.first_tile + group);
        }
    }

    // Each of the producer's last kGroups warps stores the state of one consumer warpgroup.
    __device__ void store_states(Tile (&staged)[kGroups][kTilesAtOnce], int step) const {
        const int group = kWarps - 1 - warp_index(), tile = task_.first_tile + group;
        if (params_.marks || group >= kGroups || tile >= tiles_of(params_.problem.value_dim) || !ptx::elect_one())
            return;
        ptx::bulk_store(state_tiles(params_, kDirection, place_at(step), tile), staged[group],
                        tiles_of(params_.problem.key_dim) * sizeof(Tile));
        ptx::tma_store_commit();
    }

    // Stores tiles of the state from `first` on, for the kernel that finds the gradients.
    template <bool kInBulk>
    __device__ void keep(StoreBuffer<kInBulk>& store_buffer, const TileOperand* rounded, int first, int step,
                         Part part) const {
        if (params_.marks || task_.own_tile() >= tiles_of(params_.problem.value_dim)) return;
        GlobalTile* kept = state_tiles(params_, kDirection, place_at(step), task_.own_tile(), part) + first;
        const auto for_each_tile = [&](auto use) {
#pragma unroll
            for (int i = 0; i < kTilesAtOnce; ++i) {
                if (first + i < tiles_of(params_.problem.key_dim)) use(i);
            }
        };
        if constexpr (kInBulk && kHasProducer) {
#pragma unroll
            for (int i = 0; i < kTilesAtOnce; ++i)
                rounded[i].store<Major::kInner>(store_buffer.kept[step % 2][own_group()][i]);
        } else if constexpr (kInBulk) {
            Tile* staged = store_buffer.kept[0][own_group()];
            finish_stores();
            for_each_tile([&](int i) { rounded[i].store<Major::kInner>(staged[i]); });
            start_stores([&] { for_each_tile([&](int i) { kept[i].store_row(staged[i], warp_in_group()); }); });
        } else {
            for_each_tile([&](int i) {
#pragma unroll
                for (int block = 0; block < kTileBlocks; ++block) {
                    kept[i].blocks[warp_in_group()][block].store(rounded[i].blocks[block]);
                }
            });
        }
    }

    // Stores the state for the next pass, and sets `sums` to its product with the keys. `overlapped()` runs while that
    // product is in flight.
    template <class Overlapped>
    __device__ void read_state(Shared& shared, State& state, TileSums& sums, Tile* keys, int step,
                               Overlapped overlapped) const {
#pragma unroll
        for (int first = 0; first < kKeyTiles; first += kTilesAtOnce) {
            TileOperand rounded[kTilesAtOnce];
            if constexpr (kKeepsLowParts) {
#pragma unroll
                for (int i = 0; i < kTilesAtOnce; ++i) {
                    const TileSums& tile = state.tiles[first + i];
                    rounded[i] = tile.low_part(tile.rounded());
                }
                keep<kWgmma>(shared, rounded, first, step, kLow);
            }
#pragma unroll
            for (int i = 0; i < kTilesAtOnce; ++i) rounded[i] = state.tiles[first + i].rounded();
            begin_products(sums);
#pragma unroll
            for (int i = 0; i < kTilesAtOnce; ++i) sums.add<Major::kInner>(rounded[i], keys[first + i], first + i > 0);
            commit_products();
            // On Blackwell the largest state leaves no registers to hold the address between tiles, so `opaque` forces
            // its recomputation.
            keep<kWgmma>(shared, rounded, first, kKeyTiles > 2 && kArch >= 100 ? ptx::opaque(step) : step, kHigh);
            if (first == 0) overlapped();
            finish_products(sums);
        }
    }

    template <class Overlapped>
    __device__ void advance(Shared& shared, State& state, int step, Overlapped overlapped) const {
        Stage& stage = shared.stages[step % kStages];
        const StageFactors& all_factors = shared.factors[step % kStages];
        const ScanFactors& factors = all_factors.tokens;
        Tile& own_values = stage.values[own_group()];
        TileSums sums{Unset()};
        read_state(shared, state, sums, kReversed ? stage.carried_keys() : stage.read_keys(), step, overlapped);
        state.decay(
            [&](int block, int i) { return kPerChannel ? all_factors.channels.of_block(block)(i) : factors.decay; });
        const TileOperand values = TileOperand::load<Major::kOuter>(own_values);
        if constexpr (kReversed) {
            sums.for_each([&](float& sum, int block, int i) { sum *= factors.carry.of_block(block)(i); });
            const auto read = TileOperand::of(
                [&](int block, int i) { return values.blocks[block].at(i) * factors.q_read.of_block(block)(i); });
            begin_products(sums, state);
            sums.add<Major::kOuter>(values, stage.a);
            state.add(read, stage.q);
            commit_products();
            finish_products(sums, state);
        } else {
            add_values(sums, values, factors);
        }
        if (params_.delta_rule()) solve<kSolved>(sums, stage.t, stage.t_low, factors.beta_above_one);
        const TileOperand written = weighted(sums, kReversed ? factors.k_read : factors.carry);
        begin_products(state);
        state.add(written, kReversed ? stage.read_keys() : stage.carried_keys());
        commit_products();
        sums.rounded().store<Major::kOuter>(own_values);
        finish_products(state);
    }

    const Params& params_;
    Task task_;
    Piece chunks_;
    int steps_, key_head_;
};

__device__ inline void set_up(Shared& shared) {
#pragma unroll 1
    for (int stage = 0; stage < kStages && threadIdx.x < kThreads; ++stage) {
        clear(shared.stages[stage].a);
        clear(shared.stages[stage].t);
        clear(shared.stages[stage].t_low);
        // Copies never write the decay of channels that pad K.
        auto& channels = shared.factors[stage].channels;
        if (threadIdx.x < sizeof(channels) / sizeof(Vec128)) reinterpret_cast<Vec128*>(&channels)[threadIdx.x] = {};
        if (threadIdx.x == 0) shared.loaded[stage].init();
    }
    publish_tiles();
}

extern "C" __global__ void __launch_bounds__(kAllThreads, 1)
    attention_backward_scan(const __grid_constant__ Params params) {
    Shared& shared = ptx::shared_memory<Shared>();
    const Problem& problem = params.problem;
    const Task task = Task::of(params, blockIdx.x);
    if (!params.piece_of(task.sequence).exists) return;
    set_up(shared);
    const auto with_scanner = [&](auto use) {
        if (task.direction == kReverse) {
            use(Scanner<kReverse>(params, task));
        } else {
            use(Scanner<kForward>(params, task));
        }
    };
    if (kHasProducer && warp_index() < kWarps) {
        with_scanner([&](const auto& scanner) {
            if constexpr (kHasProducer) scanner.fetch_and_store(shared);
        });
    } else {
        State state;
        state.load(problem, params.first_state(task.direction, params.piece_of(task.sequence)), task.sequence,
                   task.head, task.own_tile());
        with_scanner([&](const auto& scanner) { scanner.run(shared, state); });
        // The task is recomputed, so that it holds no registers during the scan.
        const Task done = Task::of(params, ptx::opaque(blockIdx.x));
        state.store(problem, params.last_state(done.direction, params.piece_of(done.sequence)), done.sequence,
                    done.head, done.own_tile());
    }
}
