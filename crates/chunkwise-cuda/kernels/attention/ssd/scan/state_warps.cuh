// A warpgroup that keeps one slice of the state, transposed, in its accumulators. Each warp has 16 value columns, so
// every product takes its left operand from that warp's registers, and the warps never wait for each other.
#pragma once
#include "attention/ssd/scan/layout.cuh"

// The factors on a token's product with the state, and on its update.
__device__ inline ColumnFactors<kChunkLen>& read_factors(Factors& all) {
    return kReverse ? all.to_end : all.from_start;
}
__device__ inline ColumnFactors<kChunkLen>& write_factors(Factors& all) {
    return kReverse ? all.from_start : all.to_end;
}

// Powers of two that bring this thread's two rows of the state into f16's range, and back. They are 1 for bf16.
struct RowScales {
    float down[2] = {1.0f, 1.0f}, up[2] = {1.0f, 1.0f};

    __device__ explicit RowScales(TileSums (&state)[kKeyTiles]) {
        if constexpr (kSame<Input, f16>) {
            float largest[2] = {};
#pragma unroll
            for (TileSums& part : state)
                part.for_each([&](float x, int, int i) { largest[i / 2 % 2] = fmaxf(largest[i / 2 % 2], fabsf(x)); });
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                float x = largest[half];
                x = fmaxf(x, __shfl_xor_sync(kFullWarp, x, 1));
                x = fmaxf(x, __shfl_xor_sync(kFullWarp, x, 2));
                // The largest value comes to lie from 2^13 to 2^14.
                const int shift = clamped(int(__float_as_uint(x) >> 23) - 140, -100, 114);
                down[half] = __uint_as_float((127 - shift) << 23), up[half] = __uint_as_float((127 + shift) << 23);
            }
        }
    }
};

class StateWarps {
public:
    __device__ StateWarps(const Params& p, Shared& shared, int s) : p(p), problem(p.problem), shared(shared), s(s) {
        const Tensor<2>& skip = problem.gates.skip;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int own = smaller(column() + row_in_block(2 * half), problem.value_dim - 1);
            skips[half] = kOutputs && skip.present() ? skip.load(skip.offset(head(), own)) : 0.0f;
        }
    }

    __device__ void run() {
        for_each_sequence(p, false, [&](const Sequence& sequence) {
            if (!sequence.stores && sequence.len == 0) return;
            const i64 slot = problem.states.start_slot(sequence.index, sequence.len);
#pragma unroll
            for (int tile = 0; tile < kKeyTiles; ++tile) {
                state[tile] = {};
                if (slot == kNoSlot) continue;
                state_window(problem.states.source, slot, tile)
                    .for_each(problem.states.source, state[tile].values,
                              [](float& value, auto* element) { value = ptx::to_float(*element); });
            }
            if constexpr (kSaves)
                first_saved = p.slices.saved(p.saved, first_slot(problem.sequences, sequence.index), slice());
            int checkpoint = next_checkpoint(sequence, 0);
#pragma unroll 1
            for (int step = 0; step < sequence.chunks(); ++step, position.advance(), buffer.advance()) {
                ptx::mbarrier_wait(shared.keys_loaded[position.stage], position.parity);
                ptx::mbarrier_wait(shared.values_loaded[position.stage], position.parity);
                ptx::mbarrier_wait(shared.prepared[buffer.stage], buffer.parity);
#pragma unroll 1
                for (; !kSaves && checkpoint < smaller((step + 1) * kChunkLen, sequence.len);
                     checkpoint = next_checkpoint(sequence, checkpoint + 1))
                    store_checkpoint(sequence, checkpoint);
                if (sequence.has_outputs(step)) {
                    take_chunk<kOutputs>(sequence, step);
                } else {
                    take_chunk<false>(sequence, step);
                }
                arrive(shared.consumed[position.stage]);
                if (!sequence.stores && step == 0 && lane_index() == 0) ptx::cluster_mbarrier_arrive(shared.started, 1);
            }
#pragma unroll
            for (int tile = 0; tile < kKeyTiles; ++tile) store_state(sequence, sequence.len, tile, state[tile]);
        });
        if constexpr (kSaves) finish_stores();
    }

private:
    // The tiles of the state that are rounded at once. More would not fit the registers.
    static constexpr int kBatch = kKeyTiles == 2 ? 2 : 1;

    const Params& p;
    const Problem& problem;
    Shared& shared;
    const int s;
    float skips[2];
    u8* first_saved = nullptr;  // of the sequence
    StagePosition position;
    ScorePosition buffer;
    TileSums state[kKeyTiles];

    // These are needed rarely, so they are found again and take no registers.
    __device__ int slice() const { return Unit(p).first_slice + ptx::opaque(s); }
    __device__ int head() const { return p.slices.head(slice()); }
    __device__ int column() const { return p.slices.first_column(slice()) + kBlock * warp_in_group(); }

    __device__ Window state_window(const Tensor<4>& states, i64 slot, int tile) const {
        const int channel = tile * kSubtileColumns;
        return {states.offset(slot, head(), channel, column()), states.stride[3], states.stride[2],
                problem.value_dim - column(), problem.key_dim - channel};
    }

    // Stores a tile of the state to each slot that wants it after that many tokens.
    __device__ void store_state(const Sequence& sequence, int after, int tile, TileSums& part) const {
        const States<4>& states = problem.states;
        // The slot may be the one that the cluster's first block starts from.
        if (kMayShare && sequence.silent > 0) ptx::mbarrier_wait(shared.started, 0);
#pragma unroll 1
        for (i64 store = 0; sequence.stores && store < states.stores; ++store) {
            const i64 slot = states.store_slot(sequence.index, store, sequence.len);
            if (slot == kNoSlot || states.store_after(sequence.index, store, sequence.len) != after) continue;
            state_window(states.target, slot, tile)
                .for_each(states.target, part.values,
                          [](float value, auto* element) { store_rounded(element, value); });
        }
    }

    // The fewest tokens, from `least` on, after which a state is stored. The sequence's length if there is no other.
    __device__ int next_checkpoint(const Sequence& sequence, int least) const {
        const States<4>& states = problem.states;
        int next = sequence.len;
#pragma unroll 1
        for (i64 store = 0; !kSaves && sequence.stores && states.after.present() && store < states.stores; ++store) {
            const int after = states.store_after(sequence.index, store, sequence.len);
            if (after >= least) next = smaller(next, after);
        }
        return __shfl_sync(kFullWarp, next, 0);
    }

    // Updates a copy of the state by the chunk's tokens before the checkpoint, a tile at a time, and stores that.
    __device__ void store_checkpoint(const Sequence& sequence, int after) {
        Factors& factors = shared.factors[position.stage][s];
        const int len = after % kChunkLen;
        const float last = len > 0 ? factors.log2_decay[len - 1] : 0.0f;
        const TileOperand written = scaled_values([&](int block, int i) {
            const float factor =
                factors.dt.of_block(block)(i) * ptx::exp2(last - factors.log2_decay.of_block(block)(i));
            return kBlock * block + column_in_block(i) < len ? factor : 0.0f;
        });
#pragma unroll
        for (int tile = 0; tile < kKeyTiles; ++tile) {
            TileSums copy = state[tile];
            copy.for_each([&](float& x, int, int) { x *= ptx::exp2(last); });
            begin_products(copy);
            copy.add<Major::kOuter>(written, shared.keys(position.stage)[tile]);
            commit_products();
            finish_products(copy);
            store_state(sequence, after, tile, copy);
        }
    }

    // V^T, with each token times `factor(block, i)`.
    template <class Factor>
    __device__ TileOperand scaled_values(Factor factor) const {
        TileOperand scaled;
#pragma unroll
        for (int block = 0; block < kBlocks; ++block) {
            const Operand values = TileOperand::load_block<Major::kOuter>(shared.values(position.stage, s), block);
            scaled.blocks[block] = Operand::of<Input>([&](int i) { return values.at<Input>(i) * factor(block, i); });
            ptx::pin(scaled.blocks[block].pairs);
        }
        return scaled;
    }

    // Starts to copy this warp's rows of some rounded tiles of the state to their slot.
    __device__ void save(const TileOperand (&rounded)[kBatch], int first_tile, const Sequence& sequence,
                         int step) const {
        if (first_tile == 0) finish_stores();
        Tile* buffers = shared.state_buffer(s) + first_tile;
#pragma unroll
        for (int i = 0; i < kBatch; ++i) rounded[i].store<Major::kInner>(buffers[i]);
        start_stores([&] {
            constexpr int kWarpBytes = sizeof(Tile) / kWarpgroupWarps;
            const int warp = warp_in_group();
            u8* saved = p.slices.saved(first_saved, sequence.number(step), 0, first_tile) + warp * kWarpBytes;
#pragma unroll
            for (int i = 0; i < kBatch; ++i)
                ptx::bulk_store(saved + i * sizeof(Tile), buffers[i].subtile[0][kBlock * warp], kWarpBytes);
        });
    }

    template <bool kReads>
    __device__ void take_chunk(const Sequence& sequence, int step) {
        const u32 stage = position.stage;
        Factors& factors = shared.factors[stage][s];
        const RowScales scales(state);
        TileSums out(Unset{});
        TileOperand rounded[kBatch];
#pragma unroll
        for (int first = 0; (kReads || kSaves) && first < kKeyTiles; first += kBatch) {
            if (kReads && first > 0) finish_products(out);
#pragma unroll
            for (int i = 0; i < kBatch; ++i)
                rounded[i] = TileOperand::of(
                    [&](int block, int j) { return state[first + i](block, j) * scales.down[j / 2 % 2]; });
            if constexpr (kSaves) save(rounded, first, sequence, step);
            if constexpr (kReads) {
                begin_products(out);
#pragma unroll
                for (int i = 0; i < kBatch; ++i)
                    out.add<Major::kInner>(rounded[i], shared.queries(stage)[first + i], first + i > 0);
                commit_products();
            }
        }

        const TileOperand written =
            scaled_values([&](int block, int i) { return write_factors(factors).of_block(block)(i); });
        const float decay = factors.chunk_decay;
#pragma unroll
        for (TileSums& part : state) part.for_each([&](float& x, int, int) { x *= decay; }), part.pin();
        begin_products();
#pragma unroll
        for (int tile = 0; tile < kKeyTiles; ++tile) state[tile].add<Major::kOuter>(written, shared.keys(stage)[tile]);
        commit_products();

        if constexpr (kReads) {
            finish_products<1>(out);
            const TileOperand values = TileOperand::load<Major::kOuter>(shared.values(stage, s));
            out.for_each([&](float& x, int block, int i) {
                x = fmaf(x * scales.up[i / 2 % 2], read_factors(factors).of_block(block)(i),
                         skips[i / 2 % 2] * values.blocks[block].at<Input>(i));
            });
            begin_products(out);
            out.add<Major::kInner>(values, shared.scores(buffer.stage, s));
            commit_products();
            finish_products(out);
        } else {
            finish_products();
        }
#pragma unroll
        for (TileSums& part : state) part.pin();
        if constexpr (kReads) write_outputs(out, sequence, sequence.chunk(step));
    }

    // A whole chunk goes to the stage, from which the producer stores it. Any other is stored from the registers.
    __device__ void write_outputs(TileSums& out, const Sequence& sequence, Chunk chunk) const {
        const Tensor<4>& tensor = problem.out;
        if (p.out_is_mapped && chunk.len == kChunkLen) {
            out.rounded<Input>().store<Major::kOuter>(shared.values(position.stage, s));
            ptx::async_proxy_fence();
        } else if (tensor.present()) {
            const Window window = {tensor.offset(sequence.row, chunk.first, head(), column()), tensor.stride[3],
                                   tensor.stride[1], problem.value_dim - column(), chunk.len};
            window.for_each(tensor, out.values, [](float value, auto* element) { store_rounded(element, value); });
        }
    }
};
