// A warp's 16 value columns of the state, transposed, and their way into and out of registers.
#pragma once
#include "attention/hopper/layout.cuh"
#include "ptx/flag.cuh"

struct State {
    float values[8 * kKeyBlocks];

    __device__ void take(const Params& params, const Chunk& chunk, int warp) {
        if (chunk.extent.from == Link::kOtherBlock) {
            const int sender = blockIdx.x - params.division.team_size;
            ptx::flag_acquire(params.handed + sender * kStateWarps + warp, 1);
#pragma unroll
            for (int quad = 0; quad < 2 * kKeyBlocks; ++quad) {
                const Vector<float, 4> four = params.hand_overs[sender].values[warp][quad][lane_index()];
#pragma unroll
                for (int i = 0; i < 4; ++i) values[4 * quad + i] = four.at[i];
            }
            return;
        }
#pragma unroll
        for (float& value : values) value = 0.0f;
        const States<4>& states = params.problem.states;
        for_each(params.problem, states.source, states.start_slot(chunk.sequence), chunk, warp,
                 [](float& value, auto* element) { value = ptx::to_float(*element); });
    }

    __device__ void give(const Params& params, const Chunk& chunk, int warp) {
        if (chunk.extent.to == Link::kOtherBlock) {
#pragma unroll
            for (int quad = 0; quad < 2 * kKeyBlocks; ++quad) {
                const float* four = values + 4 * quad;
                params.hand_overs[blockIdx.x].values[warp][quad][lane_index()] = {{four[0], four[1], four[2], four[3]}};
            }
            __syncwarp();
            if (lane_index() == 0) ptx::flag_release(params.handed + blockIdx.x * kStateWarps + warp, 1);
            return;
        }
        const States<4>& states = params.problem.states;
#pragma unroll 1
        for (i64 store = 0; store < states.stores; ++store) {
            for_each(params.problem, states.target, states.store_slot(chunk.sequence, store), chunk, warp,
                     [](float value, auto* element) { store_rounded(element, value); });
        }
    }

    // Calls `use(value, element)` for each value that `tensor[slot]` has.
    template <class Use>
    __device__ void for_each(const Problem& problem, const Tensor<4>& tensor, i64 slot, const Chunk& chunk, int warp,
                             Use use) {
        if (slot != kNoSlot) {
            const int column = chunk.column + kBlock * warp;
            const Window window = {tensor.offset(slot, chunk.head, 0, column), tensor.stride[3], tensor.stride[2],
                                   problem.state_columns - column, problem.key_dim};
            window.for_each(tensor, values, use);
        }
    }
};
