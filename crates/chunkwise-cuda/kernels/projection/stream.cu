// The projection of a few tokens, which is one pass over the weight.
//
// Grid: blocks loop over runs of up to kMaxStrips strips of 8 columns. A block's warps share the summed
// axis, and their sums are added in the order of the warps.
//
// Operands go from global memory straight into the fragments of `mma.sync`. A lane's 16 bytes are not the positions
// along the summed axis that the fragment layout assigns to it. But x and the weight are permuted in the same way, so
// the sum is the same.
#include "common/launch.cuh"
#include "projection/operands.cuh"
#include "ptx/global.cuh"
#include "tile/mma.cuh"

struct Params {
    Operands operands;
    int strips;
};
static_assert(sizeof(Params) == kParamBytes);

constexpr int kWarps = kThreads / kWarpSize;
constexpr int kVecLen = 8;
constexpr int kQuadLen = 4 * kVecLen;
constexpr int kStepLen = kDepth * kQuadLen;
constexpr int kLineLen = 128 / sizeof(Element);
constexpr int kMaxColumns = 8 * kMaxStrips;

struct Shared {
    float sums[kWarps][kTokens][kMaxColumns];
};
static_assert(sizeof(Shared) == kSharedBytes);

// The rows' vectors for one step: zeros for rows from `count` on, and past the rows' end.
template <int kRows, class Load>
__device__ void load_step(Vec128 (&vecs)[kRows][kDepth], const Element* data, const i64 (&rows)[kRows], int count,
                          i64 start, i64 inner, Load load) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
        const Vec128* source = reinterpret_cast<const Vec128*>(data + rows[row] + start);
#pragma unroll
        for (int i = 0; i < kDepth; ++i)
            vecs[row][i] = row < count && start + i * kQuadLen < inner ? load(source + 4 * i) : Vec128{};
    }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) projection_stream(const __grid_constant__ Params params) {
    const Operands& operands = params.operands;
    Shared& shared = ptx::shared_memory<Shared>();
    const int warp = threadIdx.x / kWarpSize, quad = threadIdx.x % kWarpSize / 4, quad_lane = threadIdx.x % 4;
    const int columns = 8 * params.strips, token_rows = ceil_div(int(operands.tokens) - quad, 8);
    i64 x_rows[kTokens / 8];
#pragma unroll
    for (int i = 0; i < kTokens / 8; ++i) x_rows[i] = operands.x_offset(8 * i + quad);

    for (i64 first = i64(blockIdx.x) * columns; first < operands.columns; first += i64(gridDim.x) * columns) {
        i64 weight_rows[kMaxStrips];
        operands.weight_offsets(weight_rows, first + quad, 8);

        if (first == i64(blockIdx.x) * columns) {
            // The first step's weights are on their way to L2 while the previous kernel ends.
            const int own = warp * kStepLen + quad_lane * kLineLen;
#pragma unroll
            for (int n = 0; n < kMaxStrips; ++n) {
                if (n < params.strips && quad_lane * kLineLen < kStepLen && own < operands.inner)
                    ptx::prefetch(operands.weight.at<Element>(weight_rows[n] + own));
            }
            follow_earlier_kernels();
        }

        float sums[kTokens / 16][kMaxStrips][4] = {};
#pragma unroll 1
        for (i64 start = warp * kStepLen; start < operands.inner; start += kWarps * kStepLen) {
            Vec128 weights[kMaxStrips][kDepth], x[kTokens / 8][kDepth];
            const i64 own = start + quad_lane * kVecLen;
            load_step(weights, operands.weight.at<Element>(0), weight_rows, params.strips, own, operands.inner,
                      [](const Vec128* source) { return ptx::load_once(source); });
            load_step(x, operands.x.last.at<Element>(0), x_rows, token_rows, own, operands.inner,
                      [](const Vec128* source) { return *source; });
#pragma unroll
            for (int word = 0; word < 4 * kDepth; word += 2) {
                const int i = word / 4, j = word % 4;
#pragma unroll
                for (int m = 0; m < kTokens / 16; ++m) {
                    const Vec128 &top = x[2 * m][i], &bottom = x[2 * m + 1][i];
                    const u32 inputs[4] = {top.at[j], bottom.at[j], top.at[j + 1], bottom.at[j + 1]};
#pragma unroll
                    for (int n = 0; n < kMaxStrips; ++n)
                        add_narrow_product<Element>(sums[m][n], inputs, weights[n][i].at[j], weights[n][i].at[j + 1]);
                }
            }
        }

#pragma unroll
        for (int row = 0; row < kTokens / 8; ++row) {
#pragma unroll
            for (int i = 0; i < 2 * kMaxStrips; ++i) {
                shared.sums[warp][8 * row + quad][i / 2 * 8 + 2 * quad_lane + i % 2] =
                    sums[row / 2][i / 2][row % 2 * 2 + i % 2];
            }
        }
        __syncthreads();
        for (int place = threadIdx.x; place < operands.tokens * kMaxColumns; place += kThreads) {
            const int token = place / kMaxColumns, column = place % kMaxColumns;
            float sum = 0.0f;
#pragma unroll
            for (int other = 0; other < kWarps; ++other) sum += shared.sums[other][token][column];
            if (column < columns) operands.finish(token, first + column, sum);
        }
        __syncthreads();
    }
}
