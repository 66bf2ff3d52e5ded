// Both passes of the gated norm for any types, strides and width. A row is read twice, an element at a time.
//
// Grid: a block is one team, and a group's blocks take its rows in turn. In the backward pass each has a partial sum of
// d_weight.
#include "norm/rows.cuh"

using ForwardParams = Params<3>;
using BackwardParams = Params<5>;
static_assert(sizeof(Params<kTensors>) == kParamBytes && kTeams == 1);
static_assert(sizeof(WarpSums<2>) <= kSharedBytes);

template <int kCount>
struct Row {
    const Params<kCount>& params;
    i64 offsets[kCount];

    __device__ Row(const Params<kCount>& params, u64 row) : params(params) { params.locate(row, offsets); }

    __device__ float load(int which, i64 column) const {
        return params.tensors[which].load(offsets[which] + params.tensors[which].offset(column));
    }

    __device__ void store(int which, i64 column, float value) const {
        const auto& tensor = params.tensors[which];
        if (tensor.present()) tensor.store(offsets[which] + tensor.offset(column), value);
    }

    __device__ float weight(i64 column) const {
        return params.weight.present() ? params.weight.load(params.weight_offset(column)) : 1;
    }
};

__device__ inline void run_row(const ForwardParams& params, u64 index) {
    const Row<3> row(params, index);
    float squares[1] = {};
    for (i64 column = threadIdx.x; column < params.width; column += kLanes) {
        const float x = row.load(kX, column) * Activation(row.load(kGate, column)).before();
        squares[0] += x * x;
    }
    sum_over_team(squares, ptx::shared_memory<WarpSums<1>>());
    const float scale = params.inverse_rms(squares[0]);
    for (i64 column = threadIdx.x; column < params.width; column += kLanes) {
        const float gated = Activation(row.load(kGate, column)).value;
        row.store(kOut, column, row.load(kX, column) * scale * row.weight(column) * gated);
    }
}

__device__ inline void run_row(const BackwardParams& params, u64 index) {
    const Row<5> row(params, index);
    float sums[2] = {};  // of x^2 and of m x
    for (i64 column = threadIdx.x; column < params.width; column += kLanes) {
        const Activation activation(row.load(kGate, column));
        const float x = row.load(kX, column) * activation.before();
        sums[0] += x * x;
        sums[1] += row.load(kDOut, column) * activation.after() * row.weight(column) * x;
    }
    sum_over_team(sums, ptx::shared_memory<WarpSums<2>>());
    const float scale = params.inverse_rms(sums[0]), mean = sums[1] * scale * params.inverse_width;
    for (i64 column = threadIdx.x; column < params.width; column += kLanes) {
        const Gradients element(row.load(kX, column), row.load(kGate, column), row.weight(column),
                                row.load(kDOut, column), scale, mean);
        row.store(kDX, column, element.d_x);
        row.store(kDGate, column, element.d_gate);
        if (params.partials) {
            float& partial = params.partials[blockIdx.x * params.width + column];
            partial = (index == params.first_task() ? 0 : partial) + element.d_weight;
        }
    }
}

extern "C" __global__ void norm_general(const __grid_constant__ Params<kTensors> params) {
    for (u64 row = params.first_task(); row < u64(params.rows); row += params.task_stride()) run_row(params, row);
}
