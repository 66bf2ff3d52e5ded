// The gated norm's gradients for dense, aligned rows of T, each read once.
//
// Grid: one block per partial sum of d_weight. A group's blocks take its runs of kRows * kTeams rows in turn.
#include "norm/vectors.cuh"
#include "ptx/warp.cuh"

static_assert(sizeof(Params<5>) == kParamBytes);

struct Shared {
    float d_weight[kTeams][kLanes * kRun];
    WarpSums<2 * kRows> sums;
};
static_assert(sizeof(Shared) <= kSharedBytes);

using Columns = float[kVecs][kRun];

// Whether the weight stays in registers. The widest rows have none to spare, and reload it from the cache at each use.
constexpr bool kKeepsWeight = kVecs * kRun < 32;

// Forces the second pass to convert the vectors to f32 again. Otherwise the compiler keeps the first pass's f32 values,
// and spills.
__device__ inline void forget_widened(PackedRun (&vecs)[kVecs]) {
#pragma unroll
    for (int p = 0; p < kVecs; ++p) {
#pragma unroll
        for (u32& word : vecs[p].words) word = ptx::opaque(word);
    }
}

__device__ inline void run_rows(const Params<5>& params, u64 task, Columns& weight, Columns& d_weight) {
    PackedRun x[kRows][kVecs], gate[kRows][kVecs], d_out[kRows][kVecs];
    i64 offsets[kRows][5];
    int widths[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
        params.locate(row_of(task, r), offsets[r]);
        widths[r] = row_of(task, r) < u64(params.rows) ? params.width : 0;
        load_row(x[r], params.tensors[kX].at<T>(offsets[r][kX]), widths[r]);
        load_row(gate[r], params.tensors[kGate].at<T>(offsets[r][kGate]), widths[r]);
        load_row(d_out[r], params.tensors[kDOut].at<T>(offsets[r][kDOut]), widths[r]);
    }
    float sums[2 * kRows] = {};  // of x^2 and of m x
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
#pragma unroll
        for (int column = 0; column < kVecs * kRun; ++column) {
            const int p = column / kRun, i = column % kRun;
            if (!kKeepsWeight && i == 0) load_weight(weight[p], params, p);
            const Activation activation(gate[r][p][i]);
            const float input = x[r][p][i] * activation.before();
            sums[2 * r] += input * input;
            sums[2 * r + 1] += d_out[r][p][i] * activation.after() * weight[p][i] * input;
        }
        if constexpr (!kKeepsWeight || kGateFirst || kArch >= 120)
            forget_widened(x[r]), forget_widened(gate[r]), forget_widened(d_out[r]);
    }
    sum_over_team(sums, ptx::shared_memory<Shared>().sums);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
        // These forms have no registers to keep the offsets in.
        if constexpr (kGateFirst || kArch >= 100) params.locate(row_of(task + ptx::opaque(0u), r), offsets[r]);
        const float scale = params.inverse_rms(sums[2 * r]), mean = sums[2 * r + 1] * scale * params.inverse_width;
#pragma unroll
        for (int p = 0; p < kVecs; ++p) {
            if (column_of(p) >= widths[r]) continue;
            if constexpr (!kKeepsWeight) load_weight(weight[p], params, p);
            float d_x[kRun], d_gate[kRun];
#pragma unroll
            for (int i = 0; i < kRun; ++i) {
                const Gradients element(x[r][p][i], gate[r][p][i], weight[p][i], d_out[r][p][i], scale, mean);
                d_x[i] = element.d_x;
                d_gate[i] = element.d_gate;
                d_weight[p][i] += element.d_weight;
            }
            const auto store = [&](int which, const float (&values)[kRun]) {
                const auto& tensor = params.tensors[which];
                PackedRun::rounded(values).store(tensor.at<T>(offsets[r][which] + column_of(p)), tensor.present());
            };
            store(kDX, d_x);
            store(kDGate, d_gate);
        }
    }
}

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    norm_backward(const __grid_constant__ Params<5> params) {
    Columns weight, d_weight = {};
#pragma unroll
    for (int p = 0; kKeepsWeight && p < kVecs; ++p) load_weight(weight[p], params, p);
    for (u64 task = params.first_task(); task * kRows * kTeams < u64(params.rows); task += params.task_stride()) {
        run_rows(params, task, weight, d_weight);
    }
    if (!params.partials) return;

    Shared& shared = ptx::shared_memory<Shared>();
#pragma unroll
    for (int p = 0; p < kVecs; ++p) {
#pragma unroll
        for (int i = 0; i < kRun; ++i) shared.d_weight[threadIdx.x / kLanes][column_of(0) + i] = d_weight[p][i];
        __syncthreads();
        const int first = p * kLanes * kRun, count = smaller(int(params.width) - first, kLanes * kRun);
        for (int column = threadIdx.x; column < count; column += kThreads) {
            float sum = 0;
            for (int team = 0; team < kTeams; ++team) sum += shared.d_weight[team][column];
            params.partials[blockIdx.x * params.width + first + column] = sum;
        }
        __syncthreads();
    }
}
