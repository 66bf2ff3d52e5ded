// A state warpgroup, the consumer: the part of a chunk's work that depends on the state after the previous chunk.
//
// All matrices here are transposed, with value columns down the rows. So each `wgmma` takes its left operand from the
// previous one's accumulators, in registers, and its right operand from shared memory.
//
// With f16 inputs the state has a `StateUnit`, and the residual, W and the output have a unit for each warp and chunk.
#pragma once
#include "attention/common/unit.cuh"
#include "attention/sm90/layout.cuh"

// Starts `sums += left right`, as a group of its own.
template <class Sums, class Left, class Right>
__device__ inline void start_adding(Sums& sums, const Left& left, Right right) {
    begin_products(sums);
    sums.add(left, right);
    commit_products();
}

using OutputSums = RowSums<kQueryBlocks>;

#if __CUDACC_VER_MAJOR__ == 12
constexpr bool kIsCuda12 = true;
#else
constexpr bool kIsCuda12 = false;
#endif

class StateWarpgroup {
public:
    __device__ explicit StateWarpgroup(const Params& params) : params(params) {}

    // The code of unusual loads comes after that of the steps, as in `common/code_order.cuh`. The votes keep
    // the optimiser from merging the two loops.
    __device__ void run() {
        const Problem& problem = params.problem;
        DecayProduct<kKeyDim, kStateWarps * kWarpSize> decays;
        for (bool is_taken = false;; is_taken = __any_sync(kFullWarp, true)) {
            // A chunk is scheduled before the previous one is prepared, so its state can be loaded ahead of the wait.
            for (;; is_taken = false) {
                if (!stage.chunk().extent.exists) return;
                bool is_ready = is_taken || stage.chunk().extent.from == Link::kRegisters;
                if (!is_ready) {
                    if constexpr (kScaled) state_unit.remove(state.values);
                    is_ready = state.start_taking(problem, params.schedule, stage.chunk(), warp_index());
                }
                if (__any_sync(kFullWarp, !is_ready)) break;
                run_chunks(decays);
            }
            state.finish_taking(problem, params.schedule, stage.chunk(), warp_index());
            __syncwarp();
        }
    }

private:
    // The `inputs`, `outputs`, `from` and `to` of a chunk's `Extent`, as one word.
    __device__ static u32 fields_of(Stage of) { return *reinterpret_cast<const u32*>(&of.chunk().extent); }

    static constexpr u32 kPlain = kChunkLen | kOutputs * kChunkLen << 8;

    // Runs chunks until one needs more than `step`, and finishes that one. The loop holds no code for those, since a
    // jump over that would miss the instruction cache.
    template <class Decays>
    __device__ void run_chunks(Decays& decays) {
        const Problem& problem = params.problem;
        OutputSums out(Unset{});
        has_values = !kMaps || stage.chunk().column < problem.value_dim;
        for (u32 fields = fields_of(stage);; ++stage.number) {
            const u32 next = step(fields & 0xff, out);
            if constexpr (!kOutputs && !kDeltaRule)
                decays.multiply(problem, params.schedule, stage.chunk(),
                                [&](int) { return stage.factors().chunk_decay; });
            ptx::mbarrier_arrive(stage.in(stage.shared.released));
            if (fields != kPlain || next != kPlain || (kOutputs && !params.out_is_mapped)) break;
        }
        const Extent extent = stage.chunk().extent;
        if (kOutputs && !params.stores_in_bulk(extent.outputs))
            store_outputs(problem, stage.chunk(), warp_index(), out);
        if (extent.to != Link::kRegisters) {
            if constexpr (kScaled) state_unit.remove(state.values);
            state.give(problem, params.schedule, stage.chunk(), warp_index());
        }
        ++stage.number;
    }

    __device__ float unit() const { return kScaled ? state_unit.get() : 1.0f; }

    template <class Sums>
    __device__ static void scale(Sums& sums, const TokenFactors::Own& factors, float common) {
        sums.for_each([&](float& sum, int block, int i) { sum *= factors.of_block(block)(i) * common; });
        sums.pin();
    }

    // The 16 bytes that this lane addresses in a block of the tile of v.
    __device__ u32* own_values(int block) const {
        return &ptx::at_shared_address<u32>(ptx::shared_address(stage.values().subtile[0][kBlock * block]) +
                                            values_offset);
    }

    // Sets `out` to q S, and `written` to the residual v - exp(G) k S, or to v without the delta rule. The chunk's
    // decay is applied to S while the products are in flight. Returns whether some beta is above 1.
    __device__ bool read_state(OutputSums& out, ChunkSums& written, int lane) {
        if constexpr (kDeltaRule || kOutputs) {
            // Nothing is in flight here. But without this wait, the ptxas of CUDA 12.8 puts one before the decay.
            if constexpr (kOutputs && kIsCuda12) finish_products(state);
            if constexpr (kScaled) state_unit.fit_state(state.values);
            const auto start = state.rounded<Input>();
            stage.wait(stage.shared.prepared);
            begin_products();
            if constexpr (kDeltaRule) written.add<Major::kInner>(start, stage.k(), false);
            if constexpr (kOutputs) out.add<Major::kInner>(start, stage.q(), false);
            commit_products();
        } else {
            stage.wait(stage.shared.prepared);
        }
        const float decay = stage.factors().chunk_decay;
        const bool beta_above_one = kDeltaRule && stage.factors().beta_above_one;
        // The branch also keeps the compiler from moving these multiplications below the wait.
        if (decay != 1.0f) {
#pragma unroll
            for (float& value : state.values) value *= decay;
        }
        if (kMaps && !__all_sync(kFullWarp, has_values)) {
            const auto k_read = stage.factors().k_read.own(lane);
            finish_products(written);
            scale(written, k_read, unit());
            return beta_above_one;
        }
        stage.wait(stage.shared.values_loaded);
        Operand v[kChunkBlocks];
#pragma unroll
        for (int block = 0; block < kChunkBlocks; ++block)
            ptx::load_matrices<ptx::Orientation::kTransposed>(v[block].pairs, own_values(block));
        if constexpr (kOutputs) finish_products(out);
        if constexpr (kDeltaRule) finish_products(written);
        const auto k_read = stage.factors().k_read.own(lane);
        written.for_each([&](float& sum, int block, int i) {
            const float value = v[block].at<Input>(i);
            sum = kDeltaRule ? fmaf(sum, k_read.of_block(block)(i) * unit(), value) : value;
        });
        return beta_above_one;
    }

    // Tokens past the chunk's end write nothing.
    __device__ static void drop_padding(ChunkSums& written, int inputs, int lane) {
        written.for_each([&](float& sum, int block, int i) {
            if (kBlock * block + column_in_block(i, lane) >= inputs) sum = 0.0f;
        });
    }

    // Where beta is above 1, the recurrence hardly damps rounding errors. So this adds the cross terms with the low
    // parts of both operands.
    __device__ void add_low_parts(const RowOperand<kChunkBlocks, Input>& high, ChunkSums& written) const {
        start_adding(written, written.low_part(high), along<Major::kInner>(stage.t_high()));
        start_adding(written, high, along<Major::kInner>(stage.t_low()));
        finish_products(written);
    }

    // Takes the residual to a unit, which it returns. That leaves room for a W that is 2^7 times as large.
    __device__ float fit_residual(ChunkSums& residual) const {
        if constexpr (!kScaled) return 1.0f;
        const float own = fmaxf(0x1p6f * unit_for(largest_in_warp(residual.values)), 0x1p-24f * unit());
        residual.for_each([factor = inverse_of(own)](float& value, int, int) { value *= factor; });
        return own;
    }

    // The operand whose product with k is added to the state. It may overwrite `written`.
    __device__ RowOperand<kChunkBlocks, Input> carried(const TokenFactors::Own& carry, ChunkSums& written,
                                                       float written_unit) {
        using Rows = RowOperand<kChunkBlocks, Input>;
        if constexpr (!kScaled)
            return Rows::of([&](int block, int i) { return written(block, i) * carry.of_block(block)(i); });
        scale(written, carry, written_unit);
        const float factor =
            state_unit.fit_writes(state.values, largest_in_warp(written.values), stage.factors().chunk_decay);
        return Rows::of([&](int block, int i) { return written(block, i) * factor; });
    }

    // Runs one chunk, and returns the next one's fields. Each `wgmma` is issued as early as possible, and scalar work
    // overlaps its latency. The output goes to the stage's v tile, for a TMA store, and also stays in `out`.
    __device__ u32 step(int inputs, OutputSums& out) {
        // Only its last two bits are used, and the row that the lane addresses has the same ones.
        const int lane = values_offset / 128 % 4;
        const Factors& factors = stage.factors();
        ChunkSums written(Unset{});
        const bool beta_above_one = read_state(out, written, lane);
        if ((kScaled || !kDeltaRule) && inputs < kChunkLen) drop_padding(written, inputs, lane);
        const float written_unit = fit_residual(written);
        const auto q_read = factors.q_read.own(lane);
        if constexpr (kDeltaRule) {
            // T is stored without its unit diagonal. That term is the unrounded residual, which the accumulators
            // already hold. The two rare cases share one jump.
            auto residual = written.rounded<Input>();
            if (beta_above_one | (!kScaled && inputs < kChunkLen)) {
                if constexpr (!kScaled) drop_padding(written, inputs, lane), residual = written.rounded<Input>();
                if (beta_above_one) add_low_parts(residual, written);
            }
            start_adding(written, residual, along<Major::kInner>(stage.t_high()));
        }
        if constexpr (kOutputs) scale(out, q_read, kScaled ? unit() * inverse_of(written_unit) : 1.0f);
        const auto carry = factors.carry.own(lane);
        const u32 next = fields_of(stage.shifted(1));
        if constexpr (kDeltaRule) finish_products(written);
        if constexpr (kOutputs) start_adding(out, written.rounded<Input>(), along<Major::kInner>(stage.a()));
        start_adding(state, carried(carry, written, written_unit), along<Major::kOuter>(stage.k()));
        if constexpr (kOutputs) {
            finish_products<1>(out);
            if constexpr (kScaled) {
                const float factor = written_unit * (params.problem.scale / kScoreLift);
                out.for_each([&](float& value, int, int) { value *= factor; });
            }
#pragma unroll
            for (int block = 0; block < kQueryBlocks; ++block) {
                const Operand rounded = Operand::of<Input>([&](int i) { return out(block, i); });
                ptx::store_matrices<ptx::Orientation::kTransposed>(own_values(block), rounded.pairs);
            }
            ptx::async_proxy_fence();
            // The ptxas of CUDA 12.8 crashes if a wait for products follows that fence directly.
            if constexpr (kIsCuda12) __syncwarp();
        }
        finish_products(state);
        return next;
    }

    const Params& params;
    Stage stage = Stage::first();
    // The bytes from the start of the tile of v to what this lane addresses of its first block.
    u32 values_offset =
        ptx::opaque(ptx::shared_address(Operand::transposed_address(stage.values(), 0, kBlock* warp_index())) -
                    ptx::shared_address(&stage.values()));
    StatePart<kKeyBlocks, kMaps> state = {};
    StateUnit state_unit;
    bool has_values;  // false in a slice of M, where v counts as 0
};
