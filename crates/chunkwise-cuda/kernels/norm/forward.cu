// The gated norm of dense, aligned rows of T, each read once.
//
// Grid: one block per kRows * kTeams rows.
#include "norm/vectors.cuh"

static_assert(sizeof(Params<3>) == kParamBytes);
static_assert(sizeof(WarpSums<kRows>) <= kSharedBytes);

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    norm_forward(const __grid_constant__ Params<3> params) {
    for (u64 task = params.first_task(); task * kRows * kTeams < u64(params.rows); task += params.task_stride()) {
        PackedRun x[kRows][kVecs], gate[kRows][kVecs];
        T* out[kRows];
        int widths[kRows];
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
            i64 offsets[3];
            params.locate(row_of(task, r), offsets);
            widths[r] = row_of(task, r) < u64(params.rows) ? params.width : 0;
            load_row(x[r], params.tensors[kX].at<T>(offsets[kX]), widths[r]);
            load_row(gate[r], params.tensors[kGate].at<T>(offsets[kGate]), widths[r]);
            out[r] = params.tensors[kOut].at<T>(offsets[kOut]);
        }
        float weight[kVecs][kRun], squares[kRows] = {};
#pragma unroll
        for (int p = 0; p < kVecs; ++p) load_weight(weight[p], params, p);
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
#pragma unroll
            for (int i = 0; i < kVecs * kRun; ++i) {
                const float input = x[r][i / kRun][i % kRun] * Activation(gate[r][i / kRun][i % kRun]).before();
                squares[r] += input * input;
            }
        }
        sum_over_team(squares, ptx::shared_memory<WarpSums<kRows>>());
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
            const float scale = params.inverse_rms(squares[r]);
#pragma unroll
            for (int p = 0; p < kVecs; ++p) {
                float y[kRun];
#pragma unroll
                for (int i = 0; i < kRun; ++i) {
                    const Activation activation(gate[r][p][i]);
                    y[i] = x[r][p][i] * activation.before() * scale * weight[p][i] * activation.after();
                }
                PackedRun::rounded(y).store(out[r] + column_of(p), column_of(p) < widths[r]);
            }
        }
    }
}
