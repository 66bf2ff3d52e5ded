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

struct StateWarpgroup {
    const Params& params;
    int warp;  // among the state warps
    StatePart<kKeyBlocks, kDeltaRule && !kOutputs> state;
    StateUnit state_unit;

    __device__ float unit() const { return kScaled ? state_unit.get() : 1.0f; }

    __device__ static void scale(ChunkSums& sums, const TokenFactors& factors, float common = 1.0f) {
#pragma unroll
        for (int block = 0; block < kChunkBlocks; ++block) {
            const auto factor = factors.of_block(block);
#pragma unroll
            for (int i = 0; i < 8; ++i) sums(block, i) *= factor(i) * common;
        }
        sums.pin();
    }

    // Waits for v, and turns `written` from k S into the residual v - exp(G) k S, or into v without the delta rule.
    // Tokens past the chunk's end get 0.
    __device__ void add_values(Stage stage, int inputs, ChunkSums& written) const {
        stage.wait(stage.shared.values_loaded);
#pragma unroll
        for (int block = 0; block < kChunkBlocks; ++block) {
            const Operand v = Operand::load_transposed(stage.values(), kBlock * block, kBlock * warp);
            const auto factor = stage.factors().k_read.of_block(block);
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                float& sum = written(block, i);
                sum = kDeltaRule ? fmaf(sum, factor(i) * unit(), v.at<Input>(i)) : v.at<Input>(i);
            }
        }
        if (inputs < kChunkLen) {
#pragma unroll
            for (int i = 0; i < 8 * kChunkBlocks; ++i) {
                if (kBlock * (i / 8) + column_in_block(i % 8) >= inputs) written.values[i] = 0.0f;
            }
        }
    }

    // Computes `written` = k S and `out` = q S, and applies the chunk's decay to S while those products are in flight.
    __device__ void read_state(Stage stage, ChunkSums& out, ChunkSums& written) {
        if constexpr (kDeltaRule || kOutputs) {
            if constexpr (kScaled) state_unit.fit_state(state.values);
            const auto start = state.rounded<Input>();
            begin_products();
            if constexpr (kDeltaRule) written.add<Major::kInner>(start, stage.k(), false);
            if constexpr (kOutputs) out.add<Major::kInner>(start, stage.q(), false);
            commit_products();
        }
        // The branch also keeps the compiler from moving these multiplications below the wait.
        if (const float decay = stage.factors().chunk_decay; decay != 1.0f) {
#pragma unroll
            for (float& value : state.values) value *= decay;
        }
        if constexpr (kOutputs) finish_products(out);
        if constexpr (kDeltaRule) finish_products(written);
    }

    // Where beta is above 1, the recurrence hardly damps rounding errors. So this adds the cross terms with the low
    // parts of both operands.
    __device__ static void add_low_parts(Stage stage, const RowOperand<kChunkBlocks, Input>& high, ChunkSums& written) {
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
    __device__ RowOperand<kChunkBlocks, Input> carry(const Factors& factors, ChunkSums& written, float written_unit) {
        using Rows = RowOperand<kChunkBlocks, Input>;
        if constexpr (!kScaled)
            return Rows::of([&](int block, int i) { return written(block, i) * factors.carry.of_block(block)(i); });
        scale(written, factors.carry, written_unit);
        const float factor = state_unit.fit_writes(state.values, largest_in_warp(written.values), factors.chunk_decay);
        return Rows::of([&](int block, int i) { return written(block, i) * factor; });
    }

    // Runs one chunk. Each `wgmma` is issued as early as possible, and scalar work overlaps its latency.
    __device__ void step(Stage stage, Extent extent) {
        const Factors& factors = stage.factors();
        const bool beta_above_one = factors.beta_above_one;
        ChunkSums out(Unset{}), written(Unset{});
        read_state(stage, out, written);
        add_values(stage, extent.inputs, written);
        const float written_unit = fit_residual(written);
        if constexpr (kDeltaRule) {
            // T is stored without its unit diagonal. That term is the unrounded residual, which the accumulators
            // already hold.
            const auto residual = written.rounded<Input>();
            if (beta_above_one) add_low_parts(stage, residual, written);
            start_adding(written, residual, along<Major::kInner>(stage.t_high()));
        }
        if constexpr (kOutputs) scale(out, factors.q_read, kScaled ? unit() * inverse_of(written_unit) : 1.0f);
        if constexpr (kDeltaRule) finish_products(written);
        if constexpr (kOutputs) start_adding(out, written.rounded<Input>(), along<Major::kInner>(stage.a()));
        start_adding(state, carry(factors, written, written_unit), along<Major::kOuter>(stage.k()));
        if constexpr (kOutputs) {
            finish_products<1>(out);
            if constexpr (kScaled) {
                const float factor = written_unit * (params.problem.scale / kScoreLift);
                out.for_each([&](float& value, int, int) { value *= factor; });
            }
            store_output(stage, extent, out);
        }
        finish_products(state);
    }

    // The epilogue. A whole chunk goes to the stage's v tile, for a TMA store. Any other goes straight to global
    // memory.
    __device__ void store_output(Stage stage, Extent extent, ChunkSums& out) const {
        const Chunk& chunk = stage.chunk();
        if (params.stores_in_bulk(extent)) {
#pragma unroll
            for (int block = 0; block < kChunkBlocks; ++block) {
                Operand::of<Input>([&](int i) {
                    return out(block, i);
                }).store_transposed(stage.values(), kBlock * block, kBlock * warp);
            }
            ptx::async_proxy_fence();
            return;
        }
        if (extent.outputs == 0) return;
        const Tensor<4>& tensor = params.problem.out;
        const int column = chunk.column + kBlock * warp;
        const Window window = {tensor.offset(chunk.row, chunk.token, chunk.head, column), tensor.stride[3],
                               tensor.stride[1], params.problem.value_dim - column, extent.outputs};
        window.for_each(tensor, out.values, [](float value, auto* element) { store_rounded(element, value); });
    }

    // The second warpgroup of a block with half a slice has no columns, and only releases the stages.
    __device__ static void stand_by() {
#pragma unroll 1
        for (Stage stage = Stage::of(0); stage.chunk().extent.exists; ++stage.number) {
            stage.wait(stage.shared.prepared);
            ptx::mbarrier_arrive(stage.in(stage.shared.released));
        }
    }

    __device__ void run() {
        const Problem& problem = params.problem;
        if (kOutputs && warp >= kWarpgroupWarps && Stage::of(0).chunk().extent.is_half) return stand_by();
        DecayProduct<kKeyDim, kStateWarps * kWarpSize> decays;
        for (u32 number = 0;; ++number) {
            // A chunk is scheduled before the previous one is prepared, so its state can be loaded ahead of the wait.
            const Stage stage = Stage::of(number);
            const Chunk& chunk = stage.chunk();
            const Extent extent = chunk.extent;
            if (!extent.exists) return;
            if (extent.from != Link::kRegisters) {
                if constexpr (kScaled) state_unit.remove(state.values);
                state.take(problem, params.schedule, chunk, warp_index());
            }
            stage.wait(stage.shared.prepared);
            step(stage, extent);
            if constexpr (!kOutputs && !kDeltaRule)
                decays.multiply(problem, params.schedule, chunk, [&](int) { return stage.factors().chunk_decay; });
            ptx::mbarrier_arrive(stage.in(stage.shared.released));
            if (extent.to != Link::kRegisters) {
                if constexpr (kScaled) state_unit.remove(state.values);
                state.give(problem, params.schedule, chunk, warp_index());
            }
        }
    }
};
