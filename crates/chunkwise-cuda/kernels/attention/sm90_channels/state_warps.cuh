// A warp of a state warpgroup, the consumer: the part of a chunk's work that depends on the state after the previous
// chunk.
//
// All matrices here are transposed, with value columns down the rows. So the left operand of each `wgmma` is the
// rounded result of the previous one, in registers.
#pragma once
#include "attention/sm90_channels/layout.cuh"
#include "ptx/global.cuh"

class StateWarp {
public:
    __device__ StateWarp(const Params& params, Shared& shared) : params_(params), shared_(shared) {}

    // The inner loop runs the plain chunks. It holds no code for the others, since a jump over that would miss the
    // instruction cache.
    __device__ void run() {
        values_ = ptx::opaque(
            offset_in(shared_.tiles[0], Operand::transposed_address(shared_.tiles[0].values, 0, kBlock * part())));
        group_ = ptx::opaque(lane_index() % 4);
        lane_ = __shfl_sync(kFullWarp, lane_index(), lane_index());
        u32 number = 0;
        Place now = place_of(0);
        // The first state is loaded while the first chunk is being prepared.
        ptx::mbarrier_wait(shared_.first_found, 0);
        for (const Chunk* chunk = &shared_.first;; ++number, chunk = &now.meta().chunk) {
            const bool exists = chunk->extent.exists;
            if (exists) enter(*chunk);
            Fields fields = wait_for(now);
            if (!exists) return;
            ChunkSums out(Unset{});
            Place next;
            for (; leads_in(params_, fields & 0xff, fields >> 8 & 0xff); ++number) {
                next = place_of(number + 1);
                fields = step<false>(now, next, fields, out);
                release(now);
                now = next;
            }
            for (const bool goes_on = is_plain(fields);; ++number) {
                next = place_of(number + 1);
                fields = step<kOutputs>(now, next, fields, out);
                if (!goes_on || fields != kPlain) break;
                release(now);
                now = next;
            }
            leave(now.meta().chunk, out);
            release(now);
            now = next;
        }
    }

private:
    using ChunkSums = RowSums<1>;
    static constexpr int kBlocksAtOnce = 4;

    // The `inputs`, `outputs`, `from` and `to` of an `Extent`, as one word.
    using Fields = u32;
    static constexpr Fields kPlain = kChunkLen | kOutputs * kChunkLen << 8;

    // Which 16 columns of a chunk's slice this warp holds. Recomputing it frees registers.
    __device__ static int part() { return (kPaired ? kStateWarps * ptx::cluster_rank() : 0) + warp_index(); }

    // The shared-memory addresses that belong to a chunk. They are computed a step ahead, where other work hides the
    // latency of that arithmetic.
    struct Place {
        u32 tiles_at, meta_at, parity;
        u32 released_at;  // in the block that prepared the chunk
        u32 preparer;     // that block's rank

        __device__ StageTiles& tiles() const { return ptx::at_shared_address<StageTiles>(tiles_at); }
        __device__ StageMeta& meta() const { return ptx::at_shared_address<StageMeta>(meta_at); }
    };

    __device__ Place place_of(u32 number) const {
        const auto address = [](const auto& place) { return ptx::opaque(ptx::shared_address(&place)); };
        const Stage stage = shared_.stage_of(number);
        return {address(stage.tiles), address(stage.meta), ptx::opaque(stage.lap % 2),
                address(shared_.origin_of(number).meta.released), number % kClusterBlocks};
    }

    __device__ static Fields wait_for(const Place& place) {
        ptx::mbarrier_wait(place.meta().prepared, place.parity);
        return *reinterpret_cast<const Fields*>(&place.meta().chunk.extent);
    }

    __device__ void release(const Place& place) const {
        auto& released = ptx::at_shared_address<ptx::Mbarrier>(place.released_at);
        if (is_own(place.preparer)) ptx::mbarrier_arrive(released);
        if constexpr (kPaired) {
            __syncwarp();
            if (!is_own(place.preparer) && lane_ == 0) ptx::cluster_mbarrier_arrive(released, place.preparer);
            __syncwarp();
        }
    }

    // Whether it is a whole chunk that needs no `leave`, and no `enter` after another such chunk.
    __device__ bool is_plain(Fields fields) const {
        return fields == kPlain && (!kOutputs || params_.out_is_vectorized);
    }

    __device__ void enter(const Chunk& chunk) {
        const Problem& problem = params_.problem;
        if (chunk.extent.from != Link::kRegisters) state_.take(problem, params_.schedule, chunk, part());
        if constexpr (kOutputs) {
            // A lane stores the 16 bytes of the value tile that it addresses.
            const int token = lane_index() % 8 + lane_index() / 16 * 8;
            const int column = chunk.column + kBlock * part() + lane_index() / 8 % 2 * 8;
            out_ = problem.out.at<bf16>(problem.out.offset(chunk.row, chunk.token - kChunkLen + token, chunk.head) +
                                        column);
            token_ = params_.out_is_vectorized && column < problem.value_dim ? token : kChunkLen;
            has_row_ = false;
        }
    }

    __device__ void leave(const Chunk& chunk, ChunkSums& out) {
        store_row();
        if (kOutputs && !params_.out_is_vectorized) store_outputs(params_.problem, chunk, part(), out);
        if (chunk.extent.to != Link::kRegisters) state_.give(params_.problem, params_.schedule, chunk, part());
    }

    template <int kLen>
    __device__ auto own(const ColumnFactors<kLen>& factors, int block = 0) const {
        return factors.groups[block][group_];
    }

    // Starts the products with the state, and applies the chunk's decay to it while they are in flight.
    template <int kReads>
    __device__ void start_reading(const Place& now, RowSums<larger(kReads, 1)>& read) {
        // Nothing is in flight here. But without this wait, ptxas puts one between the products and the decay.
        finish_products(state_);
#pragma unroll
        for (int first = 0; first < kKeyBlocks; first += kBlocksAtOnce) {
            ColumnFactors<kKeyDim>::OfBlock decays[kBlocksAtOnce];
#pragma unroll
            for (int n = 0; n < kBlocksAtOnce; ++n) decays[n] = own(now.meta().total, first + n);
            if constexpr (kReads > 0) {
                const auto start = RowOperand<kBlocksAtOnce>::of([&](int n, int i) { return state_(first + n, i); });
                const auto keys = along<Major::kInner>(now.tiles().keys, kBlock * first, kDeltaRule ? 0 : kQueryRow);
                begin_products();
                read.add(start, keys, first > 0);
                if (first + kBlocksAtOnce == kKeyBlocks) commit_products();
            }
#pragma unroll
            for (int i = 0; i < 8 * kBlocksAtOnce; ++i) state_.values[8 * first + i] *= decays[i / 8](i % 8);
        }
    }

    // Stores this lane's part of the latest output.
    __device__ void store_row() const {
        if constexpr (kOutputs) ptx::store_global(out_, row_.at, has_row_);
    }

    // Runs one chunk, and returns the next one's fields. The three groups of products depend on each other. Other work
    // runs while one is in flight, including the store of the previous output and the wait for the next chunk.
    template <bool kQueries>
    __device__ Fields step(const Place& now, const Place& next, Fields fields, ChunkSums& out) {
        // k S with the delta rule, and then q S.
        constexpr int kReads = kDeltaRule + kQueries;
        StageMeta& meta = now.meta();
        auto& made = now.tiles().made;
        const auto pair_block = [&](PairBlock block) { return along<Major::kInner>(made.pairs, kBlock * block); };
        auto& values = ptx::at_shared_address<Vec128>(now.tiles_at + values_);
        if constexpr (!kOutputs && !kDeltaRule) {
            product_.multiply(params_.problem, params_.schedule, meta.chunk,
                              [&](int channel) { return meta.total[channel]; });
        }
        RowSums<larger(kReads, 1)> read(Unset{});
        ChunkSums updates(Unset{});
        start_reading<kReads>(now, read);
        Operand v;
        ptx::load_matrices<ptx::Orientation::kTransposed>(v.pairs, &values);
        const auto k_read = own(meta.k_read), q_read = kQueries ? own(meta.q_read) : k_read;
        if constexpr (kReads > 0) finish_products(read);
        if constexpr (kDeltaRule) {
            const auto residual = RowOperand<1>::of([&](int, int i) { return fmaf(read(0, i), k_read(i), v.at(i)); });
            begin_products();
            updates.add(residual, pair_block(kWritesHigh), false);
            updates.add(residual, pair_block(kWritesLow));
            commit_products();
        } else {
            updates.for_each([&](float& update, int, int i) { update = v.at(i) * k_read(i); });
        }
        if constexpr (kQueries) {
            out.for_each([&](float& sum, int, int i) { sum = read(kReads - 1, i) * q_read(i); });
            store_row();
        }
        const Fields next_fields = wait_for(next);
        if constexpr (kDeltaRule) finish_products(updates);
        const auto written = updates.rounded();
        if constexpr (kQueries) {
            begin_products(out, state_);
            out.add(written, pair_block(kScores));
            commit_products();
        } else {
            begin_products(state_);
        }
        state_.add(written, along<Major::kOuter>(made.carried));
        commit_products();
        if constexpr (kQueries) {
            // The output is transposed through the place of v.
            finish_products<1>(out);
            ptx::store_matrices<ptx::Orientation::kTransposed>(&values, out.rounded().blocks[0].pairs);
            __syncwarp();
            row_ = values;
            has_row_ = token_ < (fields >> 8 & 0xff);
        }
        if constexpr (kOutputs) out_ += kChunkLen * params_.problem.out.stride[1];
        finish_products(state_);
        return next_fields;
    }

    const Params& params_;
    Shared& shared_;
    u32 values_;  // the bytes from a stage's start to what this lane addresses of v
    u32 lane_;    // hidden from ptxas, which would read the special register again in each step
    u32 group_;   // this lane's, in a block of `ColumnFactors`
    u32 token_;   // whose output this lane stores, or kChunkLen for none
    // This lane's part of the latest output, with its address.
    Vec128 row_ = {};
    bool has_row_;
    bf16* out_;
    StatePart<kKeyBlocks, !kOutputs> state_ = {};
    DecayProduct<kKeyDim, kStateWarps * kWarpSize> product_;
};
