// The forward scan and the gradients in one kernel, for a decay per head on Hopper. Neither W nor the states of the
// forward scan reach global memory, which takes about half off the bytes that the two would move.
//
// Grid: one block per (entry of the list of sweeps, value head), in one cluster for each key head. K is two tiles,
// and V one or two. A warpgroup first advances its tile of value columns through a chunk, as in `scan.cu`. It then
// computes the gradients of its tile of channels, as in `gradients.cu`. Each tile is reloaded as soon as a barrier has
// freed it. A `wgmma` with both operands in shared memory starves the warps' own shared-memory loads, so those loads
// are issued before it.
//
// Options: kHeads, the value heads of a key head; kValueTiles; kRoundsKeys.
#include "attention/backward/common/batch.cuh"
#include "attention/backward/common/state.cuh"
#include "attention/backward/gradients/heads.cuh"
#include "attention/backward/sweep/exchange.cuh"
#include "common/launch.cuh"

constexpr int kGroups = kThreads / kWarpgroupSize;
static_assert(kGroups == 2 && kKeyTiles == 2 && kWgmma && !kPerChannel);

struct Shared {
    Tile k[2][kKeyTiles];  // for even and odd chunks, as are `factors` and `meta`
    Tile q[kKeyTiles];
    Tile values[kValueTiles];  // and then W in their place
    Tile d_out[kValueTiles], d_v[kValueTiles];
    Tile state[kGroups][kKeyTiles];  // and then dq and dk on their way out
    Tile d_state[kValueTiles][kKeyTiles];
    Tile t;
    Tile pairs[kGroups];  // the gradients of Q K^T and K K^T; before those, T's low part
    Exchange exchange;
    ScanFactors factors[2];
    TokenMeta meta[2];
    OwnPairs own;
    TokenFactors along[2][kGroups];  // q.dq and k.dk in each tile
    LoadBarrier keys_loaded, values_loaded, gradients_loaded, queries_loaded;
};
static_assert(sizeof(Shared) <= kSharedBytes);

class Sweep {
public:
    __device__ Sweep(const Params& params, Shared& shared, const Piece& piece, int head)
        : params_(params), shared_(shared), chunks_(piece), head_(head), warp_(warp_index()) {}

    __device__ void run(int checkpoint) const {
        request_keys(0);
        request_values(0);
        request_queries(0);
        State state;
        if (!has_values()) {
            state = {};
        } else if (checkpoint >= 0) {
            state.load_checkpoint(params_, checkpoint, head_, group());
        } else {
            const float unit = kScaled ? scales_of(params_, kForward, chunks_.first_slot, head_).entering : 1.0f;
            state.load(params_.problem, params_.first_state(kForward, chunks_), chunks_.sequence, head_, group(), unit);
        }
        ptx::cp_async_wait<0>();
        publish_tiles();
        Exchange::join();
        int index = 0;
#pragma unroll 1
        for (; has(index); ++index) {
            PairSums pairs(warp_, TileSums(Unset()));
            advance(state, pairs, index);
            differentiate(pairs, index);
        }
        Exchange::store(params_, shared_.exchange.collect(index - 1), chunks_[index - 1], key_head());
    }

private:
    __device__ bool has(int index) const { return kChunkLen * index < chunks_.tokens; }
    __device__ u32 place(int index) const { return params_.place_of(chunks_.first_slot + index, head_); }
    __device__ int key_head() const { return u32(head_) / kHeads; }
    __device__ int group() const { return u32(warp_) / kTileBlocks; }

    __device__ bool has_values() const { return kValueTiles == kGroups || group() < kValueTiles; }

    template <class List>
    __device__ void request(LoadBarrier& load_barrier, int index, List list) const {
        if (has(index)) Batch::request(params_, load_barrier, chunks_[index], warp_, list);
    }

    __device__ void request_keys(int index) const {
        request(shared_.keys_loaded, index, [&](Batch& batch) {
            const Record& record = params_.records[place(index)];
            if (params_.delta_rule()) record.t.request(shared_.t);
            batch.add(shared_.k[index % 2], kKeyTiles, Source::kK, key_head(), 0);
            batch.add_struct(shared_.factors[index % 2], record.factors);
            batch.add_struct(shared_.meta[index % 2], record.meta);
        });
    }

    __device__ void request_values(int index) const {
        request(shared_.values_loaded, index,
                [&](Batch& batch) { batch.add(shared_.values, kValueTiles, Source::kV, head_, 0); });
        request(shared_.gradients_loaded, index, [&](Batch& batch) {
            constexpr int kStateTiles = kValueTiles * kKeyTiles;
            batch.pass();
            batch.add(shared_.d_out, kValueTiles, Source::kDOut, head_, 0);
            batch.add(shared_.d_v, kValueTiles, Source::kDv, head_, 0);
            batch.add(shared_.d_state[0], kStateTiles, state_tiles(params_, kReverse, place(index), 0), kStateTiles);
        });
    }

    __device__ void request_queries(int index) const {
        request(shared_.queries_loaded, index,
                [&](Batch& batch) { batch.add(shared_.q, kKeyTiles, Source::kQ, key_head(), 0); });
    }

    // `publish_tiles`, for a barrier that the warpgroups may reach in different code.
    __device__ static void publish_all() {
        if constexpr (kValueTiles == kGroups) return publish_tiles();
        ptx::async_proxy_fence();
        ptx::named_barrier_sync(1, kThreads);
    }

    // Leaves the state and W in shared memory, and takes the state through the chunk.
    __device__ void advance(State& state, PairSums& pairs, int index) const {
        const StepFactors<kForward> factors = {shared_.factors[index % 2]};
        Tile *keys = shared_.k[index % 2], &values = shared_.values[group() % kValueTiles];
        const TileOperand rounded[] = {state.tiles[0].rounded<Input>(), state.tiles[1].rounded<Input>()};
        shared_.keys_loaded.wait(index);
        if (shared_.factors[index % 2].beta_above_one) {
            params_.records[place(index)].t_low.request(shared_.pairs[0]);
            ptx::cp_async_commit();
            ptx::cp_async_wait<0>();
            publish_tiles();
        }
        if (!has_values()) {
            pairs.read_meta(params_, shared_.meta[index % 2]);
            ptx::cp_async_wait<0>();
            shared_.values_loaded.wait(index);
            shared_.gradients_loaded.wait(index);
            return publish_all();
        }
        TileSums sums{Unset()};
        begin_products(sums);
#pragma unroll
        for (int i = 0; i < kKeyTiles; ++i) sums.add<Major::kInner>(rounded[i], keys[i], i > 0);
        commit_products();
#pragma unroll
        for (int i = 0; i < kKeyTiles; ++i) rounded[i].store<Major::kInner>(shared_.state[group()][i]);
        finish_products(sums);
        state.decay([decay = factors.decay()](int, int) { return decay; });
        shared_.values_loaded.wait(index);
        const TileOperand v = TileOperand::load<Major::kOuter>(values);
        factors.add_values(sums, [&](int block, int i) { return v.blocks[block].at<Input>(i); }, factors.on_products());
        if (params_.delta_rule()) factors.solve(sums, shared_.t, shared_.pairs[0]);
        const TileOperand written = factors.written(sums, factors.on_writes());
        begin_products(state);
        state.add(written, keys);
        commit_products();
        sums.rounded<Input>().store<Major::kOuter>(values);
        pairs.read_meta(params_, shared_.meta[index % 2]);
        ptx::cp_async_wait<0>();
        shared_.gradients_loaded.wait(index);
        publish_all();
        finish_products(state);
    }

    // Returns the unit of the pairs' gradients.
    __device__ float sum_columns(KeySums& sums, PairSums& pairs, int index) const {
        const int own = group();
        begin_products(pairs, sums.queries, sums.reads);
#pragma unroll
        for (int i = 0; i < kValueTiles; ++i) pairs.add(shared_.d_out[i], shared_.d_v[i], shared_.values[i], i > 0);
        commit_products();
#pragma unroll
        for (int i = 0; i < kValueTiles; ++i)
            sums.add_reads(shared_.d_out[i], shared_.d_v[i], shared_.state[i][own], i > 0);
        commit_products();
        finish_products<1>(pairs);
        const float unit = pairs.store(shared_.pairs[own], shared_.own, true);
        const Exchange::Part part = index > 0 ? shared_.exchange.collect(index - 1) : Exchange::Part{};
        begin_products(sums.writes);
#pragma unroll
        for (int i = 0; i < kValueTiles; ++i) sums.add_writes(shared_.values[i], shared_.d_state[i][own], i > 0);
        commit_products();
        if (index > 0) {
            Exchange::store(params_, part, chunks_[index - 1], key_head());
            shared_.exchange.release();
        }
        request_keys(index + 1);
#pragma unroll
        for (int i = 0; kScaled && i < kValueTiles; ++i) {
            store_d_values(params_, shared_.d_v[i], chunks_[index], head_, i, shared_.factors[index % 2].beta,
                           shared_.meta[index % 2].units[kReverse].solved);
        }
        finish_products(sums);
#pragma unroll
        for (int i = 0; i < kValueTiles; ++i) sums.add_states(shared_.state[i][own], shared_.d_state[i][own]);
        return unit;
    }

    __device__ void differentiate(PairSums& pairs, int index) const {
        const int own = group();
        KeySums sums{Unset()};
        const float unit = sum_columns(sums, pairs, index);
        const Head head = {
            params_, shared_.meta[index % 2], shared_.own, shared_.q[own], shared_.k[index % 2][own], place(index),
            own,     chunks_[index].inputs,   unit};
        head.weigh(sums);
        shared_.queries_loaded.wait(index);
        auto q = TileOperand::load<Major::kInner>(head.q), k = TileOperand::load<Major::kInner>(head.k);
        publish_tiles();
        head.start_pairs(sums, shared_.pairs[0], shared_.pairs[1]);
        request_values(index + 1);
        head.finish_pairs(sums, q, k, [&](int token, float q_along, float k_along) {
            shared_.along[0][own][token] = q_along;
            shared_.along[1][own][token] = k_along;
        });
        // q is reloaded. Otherwise the compiler keeps it converted to f32, in twice the registers.
        q = TileOperand::load<Major::kInner>(head.q);
        ptx::cp_async_wait<0>();
        publish_tiles();
        request_queries(index + 1);
        // The warp's index is recomputed. Otherwise the compiler keeps the addresses of the state's stores in registers
        // until here.
        Tile* staged = shared_.state[u32(warp_index()) / kTileBlocks];
        finished(head, sums.queries, q, k, head.meta.q_norm, shared_.along[0]).store<Major::kInner>(staged[0]);
        finished(head, sums.reads, k, q, head.meta.k_norm, shared_.along[1]).store<Major::kInner>(staged[1]);
        __syncwarp();
        shared_.exchange.send(index, staged);
    }

    // Adds each token's own pair to the gradient of `vectors`, and takes it through the norm.
    __device__ TileOperand finished(const Head& head, TileSums& gradient, const TileOperand& vectors,
                                    const TileOperand& others, TokenFactors& norms, TokenFactors* along) const {
        float pair[2], radial[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int token = Head::token(half);
            const float norm = norms[token];
            pair[half] = shared_.own.sum[token];
            radial[half] =
                params_.projects ? (along[0][token] + along[1][token] + shared_.own.term[token]) * norm * norm : 0.0f;
        }
        return TileOperand::of([&](int block, int i) {
            const float raw =
                fmaf(pair[i / 2 % 2], others.blocks[block].at<Input>(i), head.unscaled(gradient(block, i)));
            return fmaf(-radial[i / 2 % 2], vectors.blocks[block].at<Input>(i), raw);
        });
    }

    const Params& params_;
    Shared& shared_;
    Piece chunks_;
    int head_, warp_;
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    attention_backward_sweep(const __grid_constant__ Params params) {
    Shared& shared = ptx::shared_memory<Shared>();
    const u32 heads = params.problem.value_heads;
    clear(shared.t);
    clear(shared.pairs[0]);
    if (threadIdx.x == 0) {
        shared.keys_loaded.init();
        shared.values_loaded.init();
        shared.gradients_loaded.init();
        shared.queries_loaded.init();
        shared.exchange.init();
    }
    follow_earlier_kernels();
    const Work work = params.lists.sweeps[blockIdx.x / heads];
    if (work.sequence == Work::kNone) return;
    const Piece piece = params.piece_of(work.sequence).part(work.begin, work.end);
    publish_tiles();
    Sweep(params, shared, piece, blockIdx.x % heads).run(work.tag);
}
