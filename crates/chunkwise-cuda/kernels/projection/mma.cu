// The projection on `mma.sync`, for any GPU and any layout: tiles of 128 tokens and 128 columns.
//
// Grid: blocks loop over tiles. Eight warps each keep 64 tokens of 32 columns, and all fill a ring of
// stages: by `cp.async` from rows that are aligned pieces, and else element by element.
#include "projection/fragments.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/mma.cuh"
#include "tile/swizzled.cuh"

using Params = Operands;
static_assert(sizeof(Params) == kParamBytes);

constexpr int kThreads = 256;
constexpr int kTileLen = 128;
constexpr int kWarpTokens = 64, kWarpColumns = 32;
constexpr int kStepLen = kPanelColumns;
constexpr int kStages = 3;
constexpr int kBandTiles = 12;
constexpr int kPieceLen = 8;
constexpr int kRowPieces = kStepLen / kPieceLen;
constexpr int kRowStep = kThreads / kRowPieces;
constexpr int kRowsEach = kTileLen / kRowStep;

using Tile = SwizzledTile<Element, kTileLen, kStepLen>;

struct Shared {
    Tile x[kStages], weight[kStages];
    float biases[kTileLen];
};
static_assert(sizeof(Shared) == kSharedBytes);

// The rows of one operand that this thread loads a piece of.
struct Source {
    const Element* rows[kRowsEach];

    __device__ void load(Tile& tile, i64 start, i64 inner, bool in_pieces, i64 stride) const {
        const u32 column = threadIdx.x % kRowPieces * kPieceLen;
        const i64 first = start + column;
        if (in_pieces) {
            const bool inside = first < inner;
#pragma unroll
            for (int i = 0; i < kRowsEach; ++i) {
                ptx::cp_async(tile.at(threadIdx.x / kRowPieces + i * kRowStep, column), rows[i] + (inside ? first : 0),
                              inside ? 16 : 0);
            }
            return;
        }
#pragma unroll
        for (int i = 0; i < kRowsEach; ++i) {
            Vector<Element, kPieceLen> piece;
#pragma unroll
            for (int j = 0; j < kPieceLen; ++j)
                piece.at[j] = first + j < inner ? rows[i][(first + j) * stride] : Element{0};
            *reinterpret_cast<Vector<Element, kPieceLen>*>(tile.at(threadIdx.x / kRowPieces + i * kRowStep, column)) =
                piece;
        }
    }
};

extern "C" __global__ void __launch_bounds__(kThreads, 1) projection_mma(const __grid_constant__ Params params) {
    using ptx::Orientation;
    Shared& shared = ptx::shared_memory<Shared>();
    const u32 warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
    const u32 warp_token = warp / 4 * kWarpTokens, warp_column = warp % 4 * kWarpColumns;
    const i64 down = ceil_div<i64>(params.tokens, kTileLen), across = ceil_div<i64>(params.columns, kTileLen);
    for (i64 tile = blockIdx.x; tile < down * across; tile += gridDim.x) {
        const TilePlace place = place_tile(tile, down, across, kBandTiles);
        const i64 token = place.down * kTileLen, column = place.across * kTileLen;
        Source x, weight;
#pragma unroll
        for (int i = 0; i < kRowsEach; ++i) {
            const u32 row = threadIdx.x / kRowPieces + i * kRowStep;
            x.rows[i] = params.x.last.at<Element>(params.x_offset(token + row));
            weight.rows[i] = params.weight.at<Element>(params.weight_offset(column + row));
        }
        const auto load = [&](u32 stage, i64 start) {
            if (start < params.inner) {
                x.load(shared.x[stage], start, params.inner, params.x.in_pieces, params.x.last.stride[0]);
                weight.load(shared.weight[stage], start, params.inner, params.weight_in_pieces,
                            params.weight.stride[2]);
            }
            ptx::cp_async_commit();
        };
#pragma unroll 1
        for (int stage = 0; stage < kStages - 1; ++stage) load(stage, stage * kStepLen);
        if (threadIdx.x < kTileLen) shared.biases[threadIdx.x] = params.bias_of(column + threadIdx.x);

        float sums[kWarpTokens / 16][kWarpColumns / 8][4] = {};
        u32 stage = 0;
        for (i64 start = 0; start < params.inner; start += kStepLen, stage = (stage + 1) % kStages) {
            ptx::cp_async_wait<kStages - 2>();
            __syncthreads();
            load((stage + kStages - 1) % kStages, start + (kStages - 1) * kStepLen);
#pragma unroll
            for (u32 k = 0; k < kStepLen; k += 16) {
                u32 weights[kWarpColumns / 16][4];
#pragma unroll
                for (u32 n = 0; n < kWarpColumns / 16; ++n) {
                    const u32 row = warp_column + 16 * n + lane / 16 * 8 + lane % 8;
                    ptx::load_matrices<Orientation::kAsStored>(weights[n],
                                                               shared.weight[stage].at(row, k + lane / 8 % 2 * 8));
                }
#pragma unroll
                for (u32 m = 0; m < kWarpTokens / 16; ++m) {
                    u32 inputs[4];
                    ptx::load_matrices<Orientation::kAsStored>(
                        inputs, shared.x[stage].at(warp_token + 16 * m + lane % 16, k + lane / 16 * 8));
#pragma unroll
                    for (u32 n = 0; n < kWarpColumns / 8; ++n) {
                        ptx::mma<Element>(sums[m][n], inputs, weights[n / 2][n % 2 * 2], weights[n / 2][n % 2 * 2 + 1]);
                    }
                }
            }
        }
        __syncthreads();
#pragma unroll
        for (u32 m = 0; m < kWarpTokens / 16; ++m) {
            float flat[kWarpColumns / 2];
#pragma unroll
            for (u32 i = 0; i < kWarpColumns / 2; ++i) flat[i] = sums[m][i / 4][i % 4];
            store_fragments(params, flat, shared.biases + warp_column, token + warp_token + 16 * m,
                            column + warp_column);
        }
        __syncthreads();
    }
}
