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
        u32 number = 0;
        Fields fields = wait_for(0);
        for (; shared_.stage_of(number).meta.chunk.extent.exists; ++number) {
            enter(shared_.stage_of(number));
            ChunkSums out(Unset{});
            for (const bool goes_on = is_plain(fields);; ++number) {
                fields = step(number, fields, out);
                if (!goes_on || fields != kPlain) break;
            }
            leave(shared_.stage_of(number).meta.chunk, out);
        }
        release_previous(number);
    }

private:
    using ChunkSums = RowSums<1>;
    // k S with the delta rule, and then q S with outputs.
    static constexpr int kReads = kDeltaRule + kOutputs;
    // The blocks of the state whose decays are loaded a step ahead: as many as the registers hold.
    static constexpr int kEarlyBlocks = kPaired ? kKeyBlocks : kKeyBlocks / 2;
    using ReadSums = RowSums<kReads == 2 ? 2 : 1>;

    // The `inputs`, `outputs`, `from` and `to` of an `Extent`, as one word.
    using Fields = u32;
    static constexpr Fields kPlain = kChunkLen | kOutputs * kChunkLen << 8;

    // Which 16 columns of a chunk's slice this warp holds. Recomputing it frees registers.
    __device__ static int part() { return (kPaired ? kStateWarps * ptx::cluster_rank() : 0) + warp_index(); }

    __device__ Fields wait_for(u32 number) const {
        const Stage stage = shared_.stage_of(number);
        stage.wait(stage.meta.prepared);
        return *reinterpret_cast<const Fields*>(&stage.meta.chunk.extent);
    }

    // Releases the stage of the chunk before that one.
    __device__ void release_previous(u32 number) const {
        const u32 previous = number - 1;
        ptx::Mbarrier& released = shared_.origin_of(previous).meta.released;
        if (number > 0 && is_own(previous)) ptx::mbarrier_arrive(released);
        if constexpr (kPaired) {
            __syncwarp();
            if (ptx::elect_one() && number > 0 && !is_own(previous))
                ptx::cluster_mbarrier_arrive(released, previous % 2);
            __syncwarp();
        }
    }

    // Whether it is a whole chunk that needs no `leave`, and no `enter` after another such chunk.
    __device__ bool is_plain(Fields fields) const {
        return fields == kPlain && (!kOutputs || params_.out_is_vectorized);
    }

    __device__ void enter(Stage stage) {
        const Chunk& chunk = stage.meta.chunk;
        const Problem& problem = params_.problem;
        if (chunk.extent.from != Link::kRegisters) state_.take(problem, params_.schedule, chunk, part());
        load_decays(stage);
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

    __device__ void load_decays(Stage stage) {
#pragma unroll
        for (int block = 0; block < kEarlyBlocks; ++block) decays_[block] = own(stage.meta.total, block);
    }

    __device__ void decay_state(Stage stage) {
#pragma unroll
        for (int block = 0; block < kKeyBlocks; ++block) {
            const auto decay = block < kEarlyBlocks ? decays_[block] : own(stage.meta.total, block);
#pragma unroll
            for (int i = 0; i < 8; ++i) state_(block, i) *= decay(i);
        }
    }

    // Stores this lane's part of the latest output.
    __device__ void store_row() const {
        if constexpr (kOutputs) ptx::store_global(out_, row_.at, has_row_);
    }

    // Runs one chunk, and returns the next one's fields. The three groups of products depend on each other. All other
    // work is placed where one is in flight, some of it in the step before or after its own.
    __device__ Fields step(u32 number, Fields fields, ChunkSums& out) {
        const Stage stage = shared_.stage_of(number);
        auto& made = stage.tiles.made;
        const auto pair_block = [&](PairBlock block) { return along<Major::kInner>(made.pairs, kBlock * block); };
        auto& values = ptx::at_shared_address<Vector<u32, 4>>(ptx::shared_address(&stage.tiles) + values_);
        if constexpr (!kOutputs && !kDeltaRule) {
            product_.multiply(params_.problem, params_.schedule, stage.meta.chunk,
                              [&](int channel) { return stage.meta.total[channel]; });
        }
        ReadSums read(Unset{});
        ChunkSums updates(Unset{});
        if constexpr (kReads > 0) {
            // Nothing is in flight here. But without this wait, ptxas puts one between the products and the decay.
            finish_products(state_);
            const auto start = state_.rounded();
            begin_products();
            read.add(start, along<Major::kInner>(stage.tiles.keys, 0, kDeltaRule ? 0 : kQueryRow), false);
            commit_products();
        }
        // The branch also keeps ptxas from moving these multiplications between the products.
        if (fields & 0xff) decay_state(stage);
        Operand v;
        ptx::load_matrices<ptx::Orientation::kTransposed>(v.pairs, &values);
        const auto k_read = own(stage.meta.k_read), q_read = kOutputs ? own(stage.meta.q_read) : k_read;
        release_previous(number);
        const Fields next = wait_for(number + 1);
        store_row();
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
        if constexpr (kOutputs) out.for_each([&](float& sum, int, int i) { sum = read(kReads - 1, i) * q_read(i); });
        if constexpr (kDeltaRule) finish_products(updates);
        const auto written = updates.rounded();
        if constexpr (kOutputs) {
            begin_products(out, state_);
            out.add(written, pair_block(kScores));
            commit_products();
        } else {
            begin_products(state_);
        }
        state_.add(written, along<Major::kOuter>(made.carried));
        commit_products();
        load_decays(shared_.stage_of(number + 1));
        if constexpr (kOutputs) {
            // The output is transposed through the place of v.
            finish_products<1>(out);
            ptx::store_matrices<ptx::Orientation::kTransposed>(&values, out.rounded().blocks[0].pairs);
            __syncwarp();
            row_ = values;
            has_row_ = token_ < (fields >> 8 & 0xff);
            out_ += kChunkLen * params_.problem.out.stride[1];
        }
        finish_products(state_);
        return next;
    }

    const Params& params_;
    Shared& shared_;
    u32 values_;  // the bytes from a stage's start to what this lane addresses of v
    u32 group_;   // this lane's, in a block of `ColumnFactors`
    u32 token_;   // whose output this lane stores, or kChunkLen for none
    // This lane's part of the latest output, with its address.
    Vector<u32, 4> row_ = {};
    bool has_row_;
    bf16* out_;
    ColumnFactors<kKeyDim>::OfBlock decays_[kEarlyBlocks];
    StatePart<kKeyBlocks, !kOutputs> state_ = {};
    DecayProduct<kKeyDim, kStateWarps * kWarpSize> product_;
};
