// 16 value columns of a state, transposed, and their way into and out of a warp's registers.
#pragma once
#include "attention/schedule.cuh"
#include "ptx/flag.cuh"
#include "tile/block.cuh"

// Scratch memory for the states that go from block to block. Its twin is in `src/attention/division.rs`.
struct HandOvers {
    Vector<float, 4>* values;  // for each block, its state as the warps hold it
    u32* ready;                // for each block, a flag per 16 columns, 0 at the start
};

// `part` says which 16 of the chunk's columns these are.
template <int kKeyBlocks>
struct StatePart {
    float values[8 * kKeyBlocks];

    __device__ void take(const Problem& problem, const Division& division, const HandOvers& hand_overs,
                         const Chunk& chunk, int part) {
        if (chunk.extent.from == Link::kOtherBlock) {
            const u32 place = place_of(blockIdx.x - division.team_size, part);
            ptx::flag_acquire(hand_overs.ready + place, 1);
            const Vector<float, 4>* quads = quads_at(hand_overs, place);
#pragma unroll
            for (int quad = 0; quad < kQuads; ++quad) {
                const Vector<float, 4> four = quads[quad * kWarpSize];
#pragma unroll
                for (int i = 0; i < 4; ++i) values[4 * quad + i] = four.at[i];
            }
            return;
        }
#pragma unroll
        for (float& value : values) value = 0.0f;
        for_each(problem, problem.states.source, problem.states.start_slot(chunk.sequence), chunk, part,
                 [](float& value, auto* element) { value = ptx::to_float(*element); });
    }

    __device__ void give(const Problem& problem, const HandOvers& hand_overs, const Chunk& chunk, int part) {
        if (chunk.extent.to == Link::kOtherBlock) {
            const u32 place = place_of(blockIdx.x, part);
            Vector<float, 4>* quads = quads_at(hand_overs, place);
#pragma unroll
            for (int quad = 0; quad < kQuads; ++quad) {
                const float* four = values + 4 * quad;
                quads[quad * kWarpSize] = {{four[0], four[1], four[2], four[3]}};
            }
            __syncwarp();
            if (lane_index() == 0) ptx::flag_release(hand_overs.ready + place, 1);
            return;
        }
        const States<4>& states = problem.states;
#pragma unroll 1
        for (i64 store = 0; store < states.stores; ++store) {
            for_each(problem, states.target, states.store_slot(chunk.sequence, store), chunk, part,
                     [](float value, auto* element) { store_rounded(element, value); });
        }
    }

private:
    static constexpr int kQuads = 2 * kKeyBlocks;

    __device__ static u32 place_of(u32 block, int part) { return block * (kSliceColumns / kBlock) + part; }

    // This lane's first four values.
    __device__ static Vector<float, 4>* quads_at(const HandOvers& hand_overs, u32 place) {
        return hand_overs.values + (place * kQuads * kWarpSize + lane_index());
    }

    // Calls `use(value, element)` for each value that `tensor[slot]` has.
    template <class Use>
    __device__ void for_each(const Problem& problem, const Tensor<4>& tensor, i64 slot, const Chunk& chunk, int part,
                             Use use) {
        if (slot == kNoSlot) return;
        const int column = chunk.column + kBlock * part;
        Window window = {tensor.offset(slot, chunk.head, 0, column), tensor.stride[3], tensor.stride[2],
                         problem.state_columns - column, problem.key_dim};
        if (tensor.dtype == DType::kF32 && window.rows >= kBlock && window.columns == kBlock * kKeyBlocks) {
            // The usual case has all its accesses in flight at once.
            float* top = tensor.at<float>(window.offset + tensor.offset(0, 0, column_in_block(0), row_in_block(0)));
#pragma unroll
            for (int step = 0; step < kQuads; ++step, top += 8 * window.column_stride) {
#pragma unroll
                for (int i = 0; i < 4; ++i) use(values[4 * step + i], top + tensor.offset(0, 0, i % 2, i / 2 * 8));
            }
            return;
        }
        // Any other takes a block at a time, to keep the code short. Registers cannot be indexed, so they rotate.
#pragma unroll 1
        for (int block = 0; block < kKeyBlocks; ++block) {
            float first[8];
#pragma unroll
            for (int i = 0; i < 8; ++i) first[i] = values[i];
            window.for_each(tensor, first, use);
#pragma unroll
            for (int i = 0; i < 8 * kKeyBlocks; ++i) values[i] = i + 8 < 8 * kKeyBlocks ? values[i + 8] : first[i % 8];
            window.offset += kBlock * window.column_stride;
            window.columns -= kBlock;
        }
    }
};
