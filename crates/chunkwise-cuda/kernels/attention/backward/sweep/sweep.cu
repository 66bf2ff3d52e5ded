// The forward scan and the gradients in one kernel, for a decay per head on Hopper. Neither W nor the states of the
// forward scan reach global memory, which takes about half off the bytes that the two would move.
//
// Grid: one block per (entry of the list of sweeps, value head), in one cluster for each key head. K is two tiles,
// and V one or two. Each of two consumer warpgroups first advances its tile of value columns through a chunk, as in
// `scan.cu`. It then computes the gradients of its tile of channels, as in `gradients.cu`. A third warpgroup
// (`producer.cuh`) makes all copies from and to global memory. A `wgmma` with both operands in shared memory starves
// the warps' own shared-memory loads, so those loads are issued before it.
//
// Options: kHeads, the value heads of a key head; kValueTiles; kRoundsKeys.
#include "attention/backward/common/state.cuh"
#include "attention/backward/gradients/heads.cuh"
#include "attention/backward/sweep/producer.cuh"
#include "common/code_order.cuh"
#include "common/launch.cuh"

constexpr int kConsumerRegisters = 232;

// Where V is one tile, the second warpgroup has no value columns and no state.
template <bool kHasValues>
class Consumer : SweepRole {
public:
    __device__ explicit Consumer(const Params& params) : SweepRole{params}, warp_(warp_index()) {}

    __device__ void run() const {
        const SweepTask& task = shared_.task;
        State state;
        if (kHasValues && task.from >= 0) {
            if (task.waits) ptx::flag_acquire(params_.hand_off_flag(task.from, head_), 1);
            state.load_checkpoint(params_, task.from, head_, group());
        }
        const auto first_state = [&]() -> auto& { return params_.first_state(kForward, chunks_); };
        const auto load = [&] {
            const float unit = kScaled ? scales_of(params_, kForward, chunks_.first_slot, head_).entering : 1.0f;
            state.load(params_.problem, first_state(), chunks_.sequence, head_, group(), unit);
        };
        run_after(kHasValues && task.from < 0 && first_state().present(), load, [&] {
            publish();
#pragma unroll 1
            for (int index = 0; has(index); ++index) {
                PairSums pairs(warp_, TileSums(Unset()));
                const float states = advance(state, pairs, index);
                differentiate(pairs, states, index);
            }
            if (kHasValues && task.to >= 0) state.store_checkpoint(params_, task.to, head_, group());
            publish();
        });
    }

private:
    __device__ int group() const { return u32(warp_) / kTileBlocks; }

    // Leaves the state and W in shared memory, and takes the state through the chunk. Returns this lane's share of the
    // sum of S dS'.
    __device__ float advance(State& state, PairSums& pairs, int index) const {
        TileOperand rounded[kKeyTiles];
#pragma unroll
        for (int i = 0; kHasValues && i < kKeyTiles; ++i) rounded[i] = state.tiles[i].rounded<Input>();
        shared_.keys_loaded.wait(index);
        if (shared_.factors[index % 2].beta_above_one) publish();
        if constexpr (kHasValues) {
            start_update(state, rounded, index);
        } else {
            shared_.values_loaded.wait(index);
        }
        shared_.gradients_loaded.wait(index);
        BlockSum states[kKeyTiles];
#pragma unroll
        for (int i = 0; kHasValues && i < kKeyTiles * kTileBlocks; ++i) {
            const int tile = i % kKeyTiles, block = i / kKeyTiles;
            const Operand gradient =
                TileOperand::load_block<Major::kInner>(shared_.d_state[group() % kValueTiles][tile], block);
            states[tile].add<Input>(rounded[tile].blocks[block], RightOperand::of(gradient));
        }
        pairs.read_meta(params_, shared_.meta[index % 2]);
        publish();
        if constexpr (kHasValues) finish_products(state);
        return trace_share(states[0]) + trace_share(states[1]);
    }

    __device__ void start_update(State& state, const TileOperand (&rounded)[kKeyTiles], int index) const {
        const StepFactors<kForward> factors = {shared_.factors[index % 2]};
        Tile *keys = shared_.k[index % 2], &values = shared_.values[group() % kValueTiles];
        TileSums sums{Unset()};
        begin_products(sums);
#pragma unroll
        for (int i = 0; i < kKeyTiles; ++i) sums.add<Major::kInner>(rounded[i], keys[i], i > 0);
        commit_products();
#pragma unroll
        for (int i = 0; i < kKeyTiles; ++i) rounded[i].store<Major::kInner>(shared_.state[group() % kValueTiles][i]);
        finish_products(sums);
        state.decay([decay = factors.decay()](int, int) { return decay; });
        shared_.values_loaded.wait(index);
        const TileOperand v = TileOperand::load<Major::kOuter>(values);
        factors.add_values(sums, [&](int block, int i) { return v.blocks[block].at<Input>(i); }, factors.on_products());
        if (params_.delta_rule()) factors.solve(sums, shared_.t, shared_.pairs[0]);
        factors.start_writes(state, sums, keys, factors.on_writes());
        sums.rounded<Input>().store<Major::kOuter>(values);
    }

    // Returns the unit of the pairs' gradients.
    __device__ float sum_columns(KeySums& sums, PairSums& pairs) const {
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
        const float unit =
            pairs.store(shared_.pairs[own], shared_.own, true, [&] { ptx::mbarrier_sync(shared_.measured); });
        begin_products(sums.writes);
#pragma unroll
        for (int i = 0; i < kValueTiles; ++i) sums.add_writes(shared_.values[i], shared_.d_state[i][own], i > 0);
        commit_products();
        finish_products(sums);
        return unit;
    }

    __device__ void differentiate(PairSums& pairs, float states, int index) const {
        const int own = group();
        KeySums sums{Unset()};
        const float unit = sum_columns(sums, pairs);
        const Head head = {
            params_, shared_.meta[index % 2], shared_.own, shared_.q[own], shared_.k[index % 2][own], place(index),
            own,     chunks_[index].inputs,   unit};
        head.weigh(sums, states);
        shared_.queries_loaded.wait(index);
        auto q = TileOperand::load<Major::kInner>(head.q), k = TileOperand::load<Major::kInner>(head.k);
        publish();
        head.start_pairs(sums, shared_.pairs[0], shared_.pairs[1]);
        head.finish_pairs(sums, q, k, [&](int token, float q_along, float k_along) {
            shared_.along[0][own][token] = q_along;
            shared_.along[1][own][token] = k_along;
        });
        // q is reloaded. Otherwise the compiler keeps it converted to f32, in twice the registers.
        q = TileOperand::load<Major::kInner>(head.q);
        publish();
        shared_.exchange.begin(index);
        shared_.exchange.send(false, finished(head, sums.queries, q, k, head.meta.q_norm, shared_.along[0]));
        shared_.exchange.send(true, finished(head, sums.reads, k, q, head.meta.k_norm, shared_.along[1]));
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

    int warp_;
};

extern "C" __global__ void __launch_bounds__(kAllThreads, 1)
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
        ptx::mbarrier_init(shared.measured, kGroups * kWarpgroupSize);
        shared.tickets.init();
        shared.exchange.init();
    }
    follow_earlier_kernels();
    // As many blocks go on as there are tickets.
    if (params.lists.sweeps[blockIdx.x / heads].sequence == Work::kNone) return;
    __syncthreads();
    Exchange::join();
    if (threadIdx.x == 0) shared.task = SweepTask::of(params, shared.tickets.draw(params));
    publish_tiles();
    if (!shared.task.piece.exists) return;
    if (warp_index() < kGroups * kWarpgroupWarps) {
        ptx::grow_registers<kConsumerRegisters>();
        if (kValueTiles == kGroups || warp_index() < kWarpgroupWarps) return Consumer<true>(params).run();
        Consumer<false>(params).run();
    } else {
        ptx::shrink_registers<504 - kGroups * kConsumerRegisters>();
        Producer{{params}}.run();
    }
}
