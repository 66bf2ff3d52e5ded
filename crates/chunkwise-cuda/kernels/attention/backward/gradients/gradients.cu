// The third step of the backward pass: dq, dk and each chunk's `PartialSums`s, for all chunks at once. `problem.cuh`
// has the mathematics.
//
// Grid: persistent, one block per SM. Each of its two warpgroups has one tile of a `Task`'s channels. For each head
// they sum over the value columns, one `Stage` at a time. Warpgroup 0 also sums do.W, and warpgroup 1 dv.W. Then
// `heads.cuh` or `channels.cuh` adds the terms of the pairs of tokens. With two stages, the loads run two stages ahead
// of the products, also across the end of a head or a task.
//
// Options: kPerChannel, kRoundsKeys, kStages, kWgmma, kMaxValueDim.
#include "attention/backward/gradients/channels.cuh"
#include "attention/backward/gradients/epilogue.cuh"
#include "attention/backward/gradients/heads.cuh"
#include "common/launch.cuh"

// Walks over the block's stages in order, and starts loading each.
class Loader {
public:
    __device__ void request_next(const Params& params, Shared& shared, int index, int warp) {
        const Task task = shared.task(number_);
        if (!task.exists()) return ptx::cp_async_commit();
        const int head = task.first_head + place_ / kMaxTiles, tile = place_ % kMaxTiles;
        Stage& stage = shared.stages[index];
        Batch::request(params, shared.loaded[index], task.chunk, warp, [&](Batch& batch) {
            batch.add(&stage.d_out, 1, Source::kDOut, head, tile);
            batch.add(&stage.d_v, 1, Source::kDv, head, tile);
            batch.add(&stage.written, 1, Source::kWritten, head, tile);
            const u32 place = params.place_of(task.chunk.slot, head);
            batch.add(stage.state, kKeyTiles, StoredState{params, kForward, place}, tile, task.first_tile);
            batch.add(stage.d_state, kKeyTiles, StoredState{params, kReverse, place}, tile, task.first_tile);
            // The tiles of q and k are in use until the previous task ends, and a load from DRAM would then be too
            // late. So they are prefetched into L2 here. With a decay per channel, that costs more than it gains.
            if (kStages == 1 || kPerChannel || place_ > 0) return;
            batch.prefetch(kKeyTiles, Source::kQ, task.key_head, task.first_tile);
            batch.prefetch(kKeyTiles, Source::kK, task.key_head, task.first_tile);
        });
        place_ += tile + 1 < tiles_of(params.problem.value_dim) ? 1 : kMaxTiles - tile;
        if (place_ / kMaxTiles == params.heads_per_task) place_ = 0, ++number_;
    }

private:
    static constexpr u32 kMaxTiles = kMaxValueDim / kTileColumns;

    u32 number_ = 0;  // of the task
    u32 place_ = 0;   // its head and the tile of value columns, which share a register
};

// Starts loading what a head needs once its value columns are summed.
template <class AnyTiles>
__device__ inline void request_keys(const Params& params, Shared& shared, AnyTiles& tiles, const Task& task, int head,
                                    int warp) {
    Batch::request(params, shared.keys_loaded, task.chunk, warp, [&](Batch& batch) {
        batch.add_struct(shared.meta, params.records[params.place_of(task.chunk.slot, head)].meta);
        if (kStages > 1 && head != task.first_head) return;
        batch.add(tiles.q, kKeyTiles, Source::kQ, task.key_head, task.first_tile);
        batch.add(tiles.k, kKeyTiles, Source::kK, task.key_head, task.first_tile);
        if constexpr (kPerChannel) {
#pragma unroll
            for (int i = 0; i < kKeyTiles; ++i) batch.add(tiles.gate[i], head, task.first_tile + i);
        }
    });
}

// Adds one head's gradients under a decay per head. The gradients of Q K^T and K K^T have been written to shared
// memory, but no barrier has followed yet.
__device__ inline void add_head(const Params& params, Shared& shared, const Task& task, int index, int group,
                                float unit, KeySums& sums, TileSums& d_q, TileSums& d_k) {
    KeyTiles& tiles = shared.keys;
    const Head head = {params,
                       shared.meta,
                       shared.own,
                       tiles.q[group],
                       tiles.k[group],
                       params.place_of(task.chunk.slot, index),
                       task.first_tile + group,
                       task.chunk.inputs,
                       unit};
    head.weigh(sums, trace_share(sums.states));
    const auto q = TileOperand::load<Major::kInner>(head.q), k = TileOperand::load<Major::kInner>(head.k);
    publish_tiles();
    head.start_pairs(sums, tiles.scores, tiles.kkt);
    head.finish_pairs(sums, q, k, [](int, float, float) {});
    d_q.for_each([&](float& total, int block, int i) { total += head.unscaled(sums.queries(block, i)); });
    d_k.for_each([&](float& total, int block, int i) { total += head.unscaled(sums.reads(block, i)); });
}

template <class AnyTiles>
__device__ inline void store_gradients(const Params& params, Shared& shared, AnyTiles& tiles, const Task& task,
                                       const KeyGradients& gradients) {
    const Epilogue epilogue(tiles);
    __syncthreads();
    constexpr Major kMajor = kPerChannel ? Major::kOuter : Major::kInner;
    gradients.q.store<kMajor>(tiles.q[group_index()]);
    gradients.k.store<kMajor>(tiles.k[group_index()]);
    if constexpr (kPerChannel) {
        store_channel_sums(params, shared, task);
#pragma unroll
        for (int i = 0; i < kKeyTiles; ++i) {
            if (params.d_channels.present())
                tiles.gate[i].store(params, task.chunk, task.first_head, task.first_tile + i);
        }
    }
    __syncthreads();
    epilogue.store(params, shared, task);
}

class Worker {
public:
    __device__ Worker(const Params& params, Shared& shared) : params_(params), shared_(shared), warp_(warp_index()) {}

    // Starts the first loads.
    __device__ void start() {
#pragma unroll 1
        for (int stage = 0; kStages > 1 && stage < kStages; ++stage) {
            if constexpr (!kReloadsLate) ptx::cp_async_commit();
            loader_.request_next(params_, shared_, stage, warp_);
        }
    }

    template <class AnyTiles>
    __device__ __forceinline__ void run(u32 number, AnyTiles& tiles) {
        const Task& task = shared_.task(number);
        KeyGradients gradients;
        TileSums d_q, d_k;
#pragma unroll 1
        for (int i = 0; i < (kPerChannel ? 1 : params_.heads_per_task); ++i) {
            const int head = task.first_head + i;
            KeySums sums;
            PairSums pairs(warp_, TileSums());
            sum_columns(number, head, sums, pairs);
            pairs.read_meta(params_, shared_.meta);
            const float unit =
                pairs.store(group() == 0 ? tiles.scores : tiles.kkt, shared_.own, i == 0, [] { __syncthreads(); });
            if constexpr (kPerChannel) {
                differentiate_channels(params_, shared_, tiles, task, sums, gradients);
            } else {
                add_head(params_, shared_, task, head, group(), unit, sums, d_q, d_k);
            }
        }
        if constexpr (!kPerChannel) gradients = {d_q.rounded<Input>(), d_k.rounded<Input>()};
        store_gradients(params_, shared_, tiles, task, gradients);
    }

private:
    // Whether a stage is reloaded during the next step's products, which spares a barrier, and not at once. With a
    // decay per head the loads would then be too late.
    static constexpr bool kReloadsLate = kStages > 1 && kPerChannel;

    __device__ int group() const { return u32(warp_) / kTileBlocks; }

    // Reloads the stage of the latest step.
    __device__ void reload(int tile_count) {
        if (tile_count == 1) ptx::cp_async_wait<0>();
        ptx::cp_async_wait<2>();
        __syncthreads();
        loader_.request_next(params_, shared_, (steps_ - 1) % kStages, warp_);
    }

    // With two stages, each step commits two `cp.async` groups: a stage, and the head's q and k or an empty group. Both
    // follow a stage's own group before that stage is used, or with kReloadsLate at least one does.
    __device__ void sum_columns(u32 number, int head, KeySums& sums, PairSums& pairs) {
        const int tile_count = tiles_of(params_.problem.value_dim);
        const Gates& gates = params_.problem.gates;
        Vector<Fetched, 2> constants = {};
#pragma unroll 1
        for (int tile = 0; tile < tile_count; ++tile) {
            const int index = steps_ % kStages;
            if constexpr (kStages == 1) {
                __syncthreads();
                loader_.request_next(params_, shared_, index, warp_);
            }
            ptx::cp_async_wait<(kReloadsLate ? 1 : 2) * (kStages - 1)>();
            shared_.loaded[index].wait(steps_++ / kStages);
            publish_tiles();
            Stage& stage = shared_.stages[index];
            Tile &state = stage.state[group()], &d_state = stage.d_state[group()];
            const auto start = [&](auto& of_state, auto& of_gradient) {
                begin_products(sums, pairs);
                sums.add_reads(stage.d_out, stage.d_v, of_state, true);
                sums.add_writes(stage.written, of_gradient, true);
                pairs.add(stage.d_out, stage.d_v, stage.written, true);
                commit_products();
            };
            TileOperand own_state, own_gradient;
            if constexpr (kPerChannel) {
                own_state = TileOperand::load<Major::kOuter>(state);
                own_gradient = TileOperand::load<Major::kOuter>(d_state);
                start(own_state, own_gradient);
            } else {
#pragma unroll
                for (int block = 0; block < kTileBlocks; ++block) {
                    sums.add_states(TileOperand::load_block<Major::kOuter>(state, block),
                                    TileOperand::load_block<Major::kOuter>(d_state, block));
                }
                start(state, d_state);
            }
            if (tile == 0) {
                if constexpr (kStages > 1)
                    request_keys(params_, shared_, shared_.keys, shared_.task(number), head, warp_);
                if constexpr (kPerChannel) {
                    const int channel =
                        kTileColumns * shared_.task(number).first_tile + thread_index() % (kKeyTiles * kTileColumns);
                    constants = gates.fetch_constants(head, smaller(channel, params_.problem.key_dim - 1));
                }
            } else if constexpr (kStages > 1) {
                if constexpr (kReloadsLate) loader_.request_next(params_, shared_, 1 - index, warp_);
                ptx::cp_async_commit();
            }
            if (const Task& task = shared_.task(number); kScaled && task.first_tile == 0) {
                Record& record = params_.records[params_.place_of(task.chunk.slot, head)];
                store_d_values(params_, stage.d_v, task.chunk, head, tile, record.factors.beta,
                               record.meta.units[kReverse].solved);
            }
#pragma unroll
            for (int block = 0; kPerChannel && block < kTileBlocks; ++block)
                sums.add_states(own_state.blocks[block], own_gradient.blocks[block]);
            finish_products(sums, pairs);
            if (kPerChannel && tile == tile_count - 1 && thread_index() < kKeyTiles * kTileColumns)
                shared_.constants[thread_index()] = gates.decode_constants(constants);
            if constexpr (kStages > 1 && !kReloadsLate) reload(tile_count);
        }
        if constexpr (kReloadsLate) reload(tile_count);
        if constexpr (kStages == 1) {
            __syncthreads();
            request_keys(params_, shared_, shared_.keys, shared_.task(number), head, warp_);
            ptx::cp_async_wait<0>();
            __syncthreads();
        }
        shared_.keys_loaded.wait(heads_++);
    }

    const Params& params_;
    Shared& shared_;
    int warp_;
    Loader loader_;
    u32 steps_ = 0, heads_ = 0;
};

extern "C" __global__ void __launch_bounds__(kThreads, 1) attention_backward(const __grid_constant__ Params params) {
    Shared& shared = ptx::shared_memory<Shared>();
    // Without offsets the tasks depend on no global memory, so the first ones are found while the scans still run.
    const bool is_packed = params.problem.sequences.packed();
    if (is_packed) follow_earlier_kernels();
    if (threadIdx.x == 0) {
        shared.tasks.init();
        for (LoadBarrier& load_barrier : shared.loaded) load_barrier.init();
        shared.keys_loaded.init();
    }
    Worker worker(params, shared);
#pragma unroll 1
    for (u32 number = 0;;) {
        __syncthreads();
        if (warp_index() == 0) shared.tasks.plan_through(params, number + Tasks::kAhead);
        __syncthreads();
        if (number == 0) {
            if (!is_packed) follow_earlier_kernels();
            worker.start();
        }
#pragma unroll 1
        for (; number + Tasks::kAhead < shared.tasks.count(); ++number) {
            if (!shared.task(number).exists()) return;
            worker.run(number, shared.keys);
        }
    }
}
