// The projection on `mma.sync`, for any GPU and any layout: tiles of 128 tokens and 128 columns.
//
// Grid: blocks loop over tiles. Four warps each keep 64 tokens of 64 columns, and all fill a ring of
// stages: by `cp.async` if kVectorized, and else element by element. A warp loads the fragments of the next
// 16 terms while it multiplies these.
#include "projection/fragments.cuh"
#include "ptx/cp_async.cuh"
#include "tile/block.cuh"
#include "tile/swizzled.cuh"

using Params = Operands;
static_assert(sizeof(Params) == kParamBytes);

constexpr int kTileLen = 128;
constexpr int kThreads = kTileLen;
constexpr int kWarpLen = 64;
constexpr int kWarpBlocks = kWarpLen / kBlock;
constexpr int kStepLen = kSubtileColumns;
constexpr int kStepBlocks = kStepLen / kBlock;
constexpr int kStages = 3;
constexpr int kBandTiles = 12;
constexpr int kVecLen = 8;
constexpr int kRowVecs = kStepLen / kVecLen;

using Tile = SwizzledTile<Element, kTileLen, kStepLen>;
using Rows = const Element* [kTileLen];

struct Shared {
    Tile x[kStages], weight[kStages];
    Rows x_rows, weight_rows;
    float biases[kTileLen];
};
static_assert(sizeof(Shared) == kSharedBytes);

// Fills a tile from `start` along the summed axis on, with zeros from `inner` on.
__device__ void fill(Tile& tile, const Rows& rows, i64 stride, i64 start, i64 inner) {
    const u32 column = threadIdx.x % kRowVecs * kVecLen;
    const i64 first = start + column;
    const auto row = [](u32 i) { return threadIdx.x / kRowVecs + i * (kThreads / kRowVecs); };
    if constexpr (kVectorized) {
        // The compiler cannot move a shared-memory load across a `cp.async`, so all row pointers are loaded first.
        const Element* sources[kRowVecs];
#pragma unroll
        for (u32 i = 0; i < kRowVecs; ++i) sources[i] = rows[row(i)] + (first < inner ? first : 0);
#pragma unroll
        for (u32 i = 0; i < kRowVecs; ++i) ptx::cp_async(tile.at(row(i), column), sources[i], first < inner ? 16 : 0);
    } else {
#pragma unroll 1
        for (u32 i = 0; i < kRowVecs; ++i) {
            Vector<Element, kVecLen> vec;
#pragma unroll
            for (int j = 0; j < kVecLen; ++j)
                vec.at[j] = first + j < inner ? rows[row(i)][(first + j) * stride] : Element{0};
            *reinterpret_cast<Vector<Element, kVecLen>*>(tile.at(row(i), column)) = vec;
        }
    }
}

// A warp's operands for 16 terms.
struct Fragments {
    u32 x[kWarpBlocks][4], weight[kWarpBlocks][4];

    __device__ void load(Shared& shared, u32 stage, u32 k) {
        constexpr auto kAsStored = ptx::Orientation::kAsStored;
        const u32 warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
#pragma unroll
        for (u32 i = 0; i < kWarpBlocks; ++i) {
            const u32 token = warp / 2 * kWarpLen + kBlock * i + lane % 16;
            const u32 column = warp % 2 * kWarpLen + kBlock * i + lane / 16 * 8 + lane % 8;
            ptx::load_matrices<kAsStored>(x[i], shared.x[stage].at(token, k + lane / 16 * 8));
            ptx::load_matrices<kAsStored>(weight[i], shared.weight[stage].at(column, k + lane / 8 % 2 * 8));
        }
    }

    __device__ void multiply(float (&sums)[kWarpBlocks][2 * kWarpBlocks][4]) const {
#pragma unroll
        for (int m = 0; m < kWarpBlocks; ++m) {
#pragma unroll
            for (int n = 0; n < 2 * kWarpBlocks; ++n)
                add_narrow_product<Element>(sums[m][n], x[m], weight[n / 2][n % 2 * 2], weight[n / 2][n % 2 * 2 + 1]);
        }
    }
};

__device__ inline void store_tile(const Params& params, Shared& shared,
                                  const float (&sums)[kWarpBlocks][2 * kWarpBlocks][4], TilePlace place) {
    const i64 token = place.down * kTileLen, column = place.across * kTileLen;
    const u32 warp = ptx::opaque(threadIdx.x) / kWarpSize;
    const u32 warp_token = warp / 2 * kWarpLen, warp_column = warp % 2 * kWarpLen;
#pragma unroll
    for (u32 m = 0; m < kWarpBlocks; ++m) {
        float flat[kWarpLen / 2];
#pragma unroll
        for (u32 i = 0; i < kWarpLen / 2; ++i) flat[i] = sums[m][i / 4][i % 4];
        store_fragments(params, flat, shared.biases + warp_column, token, token + warp_token + kBlock * m,
                        column + warp_column);
    }
}

extern "C" __global__ void __launch_bounds__(kThreads) projection_mma(const __grid_constant__ Params params) {
    Shared& shared = ptx::shared_memory<Shared>();
    const auto fill_x = [&](u32 stage, i64 start) {
        fill(shared.x[stage], shared.x_rows, params.x.last.stride[0], start, params.inner);
    };
    const auto fill_weight = [&](u32 stage, i64 start) {
        fill(shared.weight[stage], shared.weight_rows, params.weight.stride[2], start, params.inner);
        ptx::cp_async_commit();
    };
    const i64 down = ceil_div<i64>(params.tokens, kTileLen), across = ceil_div<i64>(params.columns, kTileLen);
    for (i64 tile = blockIdx.x; tile < down * across; tile += gridDim.x) {
        const TilePlace place = place_tile(tile, down, across, kBandTiles);
        const i64 token = place.down * kTileLen, column = place.across * kTileLen;
        // Rows past the end wrap around: many reads of one last row would queue in L2.
        shared.x_rows[threadIdx.x] = params.x.last.at<Element>(params.x_offset((token + threadIdx.x) % params.tokens));
        shared.weight_rows[threadIdx.x] =
            params.weight.at<Element>(params.weight_offset((column + threadIdx.x) % params.columns));
        __syncthreads();
#pragma unroll 1
        for (int stage = 0; stage < kStages - 1; ++stage) {
            fill_x(stage, stage * kStepLen);
            fill_weight(stage, stage * kStepLen);
        }
        shared.biases[threadIdx.x] = params.bias_of(column + threadIdx.x);
        ptx::cp_async_wait<kStages - 2>();
        __syncthreads();

        float sums[kWarpBlocks][2 * kWarpBlocks][4] = {};
        Fragments fragments[2];
        u32 stage = 0, free_stage = kStages - 1;
        fragments[0].load(shared, stage, 0);
#pragma unroll 1
        for (i64 start = 0; start < params.inner; start += kStepLen) {
#pragma unroll
            for (u32 k = 0; k < kStepBlocks; ++k) {
                if (k == kStepBlocks - 1) {
                    ptx::cp_async_wait<kStages - 2>();
                    __syncthreads();
                    free_stage = stage;
                    stage = stage + 1 == kStages ? 0 : stage + 1;
                }
                fragments[(k + 1) % 2].load(shared, stage, (k + 1) % kStepBlocks * kBlock);
                if (k == 0) fill_x(free_stage, start + (kStages - 1) * kStepLen);
                if (k == 1) fill_weight(free_stage, start + (kStages - 1) * kStepLen);
                fragments[k % 2].multiply(sums);
            }
        }
        // The place is worked out again, because on sm_120 the loop above has no registers to keep it in.
        store_tile(params, shared, sums, place_tile(tile + ptx::opaque(0), down, across, kBandTiles));
        ptx::cp_async_wait<0>();
    }
}
