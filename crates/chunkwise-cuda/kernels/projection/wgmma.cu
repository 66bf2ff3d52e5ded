// The projection on Hopper: a persistent product of tiles of 128 tokens and kTileColumns columns.
//
// The weight's tensor map is [heads, width, inner], and a tile of it is loaded as strips that each lie
// in one head, so the interleaving costs nothing.
//
// Grid: one block per SM, alone or in clusters of two. The two blocks take neighbouring tiles of tokens, and each
// multicasts every other strip of the weights to both. Warpgroups 0 and 1 are the consumers, and each multiplies 64
// tokens. Warpgroup 2 is the producer: one elected thread of each of its warps issues TMA loads.
//
// TMA is several times slower on rows outside a tensor, so no load reaches outside: the last tile of tokens is shifted
// back, and strips past the last head repeat that head. The duplicate sums that result are not stored.
#include "projection/fragments.cuh"
#include "ptx/cluster.cuh"
#include "tile/copies.cuh"
#include "tile/warpgroup.cuh"

struct Params {
    ptx::TensorMap x_map, weight_map;
    Operands operands;
    u32 cluster;
    u32 strip_rows;
    u32 box_tokens;  // a tile's, or all if that is fewer
    u32 heads;
    u32 tiles_down, tiles_across;  // of a cluster
};
static_assert(sizeof(Params) == kParamBytes);

constexpr int kTileTokens = 128;
constexpr int kStepLen = kSubtileColumns;
constexpr int kMathGroups = 2;
constexpr int kGroupTokens = kTileTokens / kMathGroups;
constexpr int kMathThreads = kMathGroups * kWarpgroupSize;
constexpr int kLoaders = kWarpgroupSize / kWarpSize;
constexpr int kBandTokens = 2048;

struct Stage {
    SwizzledTile<Element, kTileTokens, kStepLen> x;
    SwizzledTile<Element, kTileColumns, kStepLen> weight;
};

struct Shared {
    Stage stages[kStages];
    float biases[kMathGroups][kTileColumns];
    ptx::Mbarrier loaded[kStages];    // TMA -> math: the stage is filled
    ptx::Mbarrier released[kStages];  // math warps of the cluster -> loader: they have done with it
};
static_assert(sizeof(Shared) == kSharedBytes);

// Calls `visit(first token loaded, first token stored, first column)` for each of this block's tiles.
template <class Visit>
__device__ void for_each_tile(const Params& params, Visit visit) {
    const u32 tiles = params.tiles_down * params.tiles_across, cluster = params.cluster;
    for (u32 tile = blockIdx.x / cluster; tile < tiles; tile += gridDim.x / cluster) {
        const TilePlace place =
            place_tile(tile, params.tiles_down, params.tiles_across, kBandTokens / kTileTokens / cluster);
        const int token = int(place.down * cluster + blockIdx.x % cluster) * kTileTokens;
        visit(smaller<int>(token, params.operands.tokens - params.box_tokens), token, int(place.across) * kTileColumns);
    }
}

// The cluster's loaders take the strips in turn, and each block's last one takes x too.
__device__ void load(const Params& params, Shared& shared, int loader) {
    const int width = params.operands.width, inner = params.operands.inner, last_head = params.heads - 1;
    const int first_row = (loader * params.cluster + blockIdx.x % params.cluster) * params.strip_rows;
    const int row_step = kLoaders * params.cluster * params.strip_rows;
    const int head_step = row_step / width, within_step = row_step % width;
    const bool loads_x = loader == kLoaders - 1;
    if (first_row >= kTileColumns && !loads_x) return;
    RingPosition<kStages> cursor;
    for_each_tile(params, [&](int token, int, int column) {
        const int first_head = (column + first_row) / width, first_within = (column + first_row) % width;
        for (int start = 0; start < inner; start += kStepLen, cursor.advance()) {
            Stage& stage = shared.stages[cursor.stage];
            ptx::Mbarrier& loaded = shared.loaded[cursor.stage];
            ptx::mbarrier_wait(shared.released[cursor.stage], cursor.parity ^ 1);
            if (loads_x) {
                ptx::mbarrier_arrive_expecting(loaded, (params.box_tokens + kTileColumns) * kStepLen * sizeof(Element));
                ptx::tma_load(&stage.x, params.x_map, {start, token}, loaded);
            }
            int head = first_head, within = first_within;
#pragma unroll 1
            for (int row = first_row; row < kTileColumns; row += row_step) {
                const int at[3] = {start, within, smaller(head, last_head)};
                if (params.cluster > 1)
                    ptx::tma_multicast(stage.weight.subtile[0][row], params.weight_map, at, loaded, 0b11);
                else
                    ptx::tma_load(stage.weight.subtile[0][row], params.weight_map, at, loaded);
                head += head_step, within += within_step;
                if (within >= width) within -= width, ++head;
            }
        }
    });
    // The other block's consumers arrive on these barriers, so this block must not exit before they have.
    for (int i = 0; i < kStages; ++i, cursor.advance())
        ptx::mbarrier_wait(shared.released[cursor.stage], cursor.parity ^ 1);
}

__device__ void multiply(const Params& params, Shared& shared, int group) {
    constexpr int kBiasesEach = ceil_div(kTileColumns, kWarpgroupSize);
    const int thread = threadIdx.x % kWarpgroupSize, lane = threadIdx.x % kWarpSize;
    const int steps = ceil_div<int>(params.operands.inner, kStepLen);
    const auto release = [&](u32 stage) {
        if (params.cluster == 1 && lane == 0) ptx::mbarrier_arrive(shared.released[stage]);
        if (params.cluster > 1 && lane < 2) ptx::cluster_mbarrier_arrive(shared.released[stage], lane);
    };
    RingPosition<kStages> cursor;
    RowSums<kTileColumns / kBlock> sums;
    for_each_tile(params, [&](int token, int min_token, int column) {
        float biases[kBiasesEach];
#pragma unroll
        for (int i = 0; i < kBiasesEach; ++i) biases[i] = params.operands.bias_of(column + i * kWarpgroupSize + thread);

        u32 previous = 0;
#pragma unroll 1
        for (int step = 0; step < steps; ++step, cursor.advance()) {
            Stage& stage = shared.stages[cursor.stage];
            ptx::mbarrier_wait(shared.loaded[cursor.stage], cursor.parity);
            begin_products(sums);
            sums.add<kStepLen / kBlock>(along<Major::kInner>(stage.x, 0, group * kGroupTokens),
                                        along<Major::kInner>(stage.weight), step > 0);
            commit_products();
            finish_products<1>();
            if (step > 0) release(previous);
            previous = cursor.stage;
        }
        // The last tile's biases have been read once the whole warpgroup is here.
        ptx::named_barrier_sync(1 + group, kWarpgroupSize);
#pragma unroll
        for (int i = 0; i < kBiasesEach; ++i) {
            if (i * kWarpgroupSize + thread < kTileColumns)
                shared.biases[group][i * kWarpgroupSize + thread] = biases[i];
        }
        ptx::named_barrier_sync(1 + group, kWarpgroupSize);
        finish_products(sums);
        release(previous);
        store_fragments(params.operands, sums.values, shared.biases[group], min_token,
                        token + threadIdx.x / kWarpSize * 16, column);
    });
}

extern "C" __global__ void __launch_bounds__(kMathThreads + kWarpgroupSize, 1)
    projection_wgmma(const __grid_constant__ Params params) {
    Shared& shared = ptx::shared_memory<Shared>();
    const int groups = ceil_div<int>(params.box_tokens, kGroupTokens);
    if (threadIdx.x < kStages) {
        ptx::mbarrier_init(shared.loaded[threadIdx.x], 1);
        ptx::mbarrier_init(shared.released[threadIdx.x], params.cluster * groups * kWarpgroupSize / kWarpSize);
        ptx::mbarrier_init_fence();
    }
    __syncthreads();
    if (params.cluster > 1) {
        ptx::cluster_arrive();
        ptx::cluster_wait();
    }
    const int warp = warp_index();
    if (warp >= kMathThreads / kWarpSize) {
        ptx::shrink_registers<56>();
        if (ptx::elect_one()) load(params, shared, warp % kLoaders);
    } else {
        ptx::grow_registers<224>();
        if (warp / 4 < groups) multiply(params, shared, warp / 4);
    }
}
