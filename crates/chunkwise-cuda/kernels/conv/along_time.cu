// The forward pass with lanes along time, for undilated tensors of T whose tokens are dense. Sequences start from
// zeros.
//
// A channel's tokens may start at any address, as long as x, the residual and the output have the same offset within 16
// bytes. Tiles then begin that many tokens early, so that all of a channel's vectors but the first and the last are
// whole and aligned. Channels that are `channel_step` apart have the same offset too, and so share a tile and its
// masks.
//
// Grid: one block per (row, group of channels, tile of tokens), tokens fastest. Each warp has kChannels channels.
#include "common/faults.cuh"
#include "common/occupancy.cuh"
#include "conv/inputs.cuh"
#include "ptx/cp_async.cuh"

struct Params {
    Inputs inputs;
    Tensor<3> out;
    i64 tiles;
    i64 groups;
    i32 channel_step;
    IndexCheck check;
};
static_assert(sizeof(Params) == kParamBytes);

constexpr int kRun = kVecLen<T>;
constexpr int kTileLen = kWarpSize * kRun;
constexpr int kHalo = ceil_div(kWidth - 1, kRun);  // vectors in front of a tile that its taps reach
using PackedRun = Packed<T, kRun>;
using Tile = PackedRun[kChannels][kHalo + kWarpSize];

struct Shared {
    Tile tiles[kResidual ? 2 : 1][kWarps];
    u32 masks[kTileLen];
};
static_assert(sizeof(Shared) <= kSharedBytes);

// A warp's work.
struct Patch {
    i64 row;
    i64 token;    // the first, which may lie in front of the row
    i64 channel;  // the first
    int channels;
    int begin;  // the tokens that exist, counted from `token`
    int end;

    __device__ bool holds_vec(int at) const { return at >= begin && at + kRun <= end; }
};

// Starts to load a tile. Tokens and channels that do not exist are 0.
__device__ inline void request(Tile& tile, const Tensor<3>& tensor, const Patch& patch, i64 channel_step) {
    const int lane = threadIdx.x % kWarpSize;
    const T* origin = tensor.at<T>(tensor.offset(patch.row, patch.token, patch.channel));
    const i64 pitch = tensor.stride[2] * channel_step;
    const auto is_cut = [&](int at) { return !patch.holds_vec(at) && at + kRun > patch.begin && at < patch.end; };
    const auto copy = [&](int c, int vec) {
        const int at = vec * kRun;
        if (is_cut(at)) return;
        const bool exists = c < patch.channels && patch.holds_vec(at);
        ptx::cp_async(&tile[c][kHalo + vec], origin + c * pitch + at, exists ? 16 : 0);
    };
#pragma unroll
    for (int c = 0; c < kChannels; ++c) copy(c, lane);
    if constexpr (kHalo > 0) {
        for (int i = lane; i < kChannels * kHalo; i += kWarpSize) copy(i % kChannels, -1 - i / kChannels);
    }
    // A vector that straddles the row's start or end is loaded element by element.
    const int cuts[] = {patch.begin & -kRun, patch.end & -kRun};
#pragma unroll
    for (int side = 0; side < 2; ++side) {
        if (!is_cut(cuts[side]) || cuts[side] >= kTileLen || (side == 1 && cuts[1] == cuts[0])) continue;
#pragma unroll
        for (int i = 0; i < kChannels * kRun; i += kWarpSize) {
            const int c = (i + lane) / kRun, at = cuts[side] + lane % kRun;
            const bool exists = c < patch.channels && at >= patch.begin && at < patch.end;
            if (c < kChannels) reinterpret_cast<T*>(&tile[c][kHalo])[at] = exists ? origin[c * pitch + at] : T{};
        }
    }
}

template <bool kMasked>
__device__ inline void run_channels(const Params& params, const Patch& patch, const Shared& shared, int warp,
                                    const Filter<1>& filters, const u32 (&masks)[kRun]) {
    const int lane = threadIdx.x % kWarpSize, at = lane * kRun;
    T* target = params.out.at<T>(params.out.offset(patch.row, patch.token + at, patch.channel));
#pragma unroll 1
    for (int c = 0; c < patch.channels; ++c, target += params.out.stride[2] * params.channel_step) {
        Filter<1> filter;
#pragma unroll
        for (int tap = 0; tap < kWidth; ++tap)
            filter.weight[tap][0] = __shfl_sync(kFullWarp, filters.weight[tap][0], c);
        filter.bias[0] = __shfl_sync(kFullWarp, filters.bias[0], c);
        PackedRun vecs[kHalo + 1], added;
#pragma unroll
        for (int i = 0; i <= kHalo; ++i) vecs[i] = shared.tiles[0][warp][c][lane + i];
        if constexpr (kResidual) added = shared.tiles[kResidual][warp][c][kHalo + lane];
        float y[kRun];
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
            const u32 mask = kMasked ? masks[i] : kPlain;
            y[i] = activate(filter.sum(0, mask, [&](int tap) {
                const int position = kHalo * kRun + i - (kWidth - 1 - tap);
                return vecs[position / kRun][position % kRun];
            }));
            if constexpr (kResidual) y[i] = __fadd_rn(y[i], added[i]);
            if (!(mask & kLive)) y[i] = 0;
        }
        if (patch.holds_vec(at)) {
            PackedRun::rounded(y).store(target);
        } else {
#pragma unroll
            for (int i = 0; i < kRun; ++i) {
                if (at + i >= patch.begin && at + i < patch.end) store_rounded(target + i, y[i]);
            }
        }
    }
}

extern "C" __global__ void __launch_bounds__(kWarps* kWarpSize, kResidentBlocks)
    conv_along_time(const __grid_constant__ Params params) {
    params.check.run_in_blocks(gridDim.x);
    Shared& shared = ptx::shared_memory<Shared>();
    const Inputs& inputs = params.inputs;
    const int warp = __shfl_sync(kFullWarp, threadIdx.x / kWarpSize, 0), lane = threadIdx.x % kWarpSize;
    const int step = params.channel_step;  // 1 or kRun
    const bool packed = inputs.sequences.packed() || inputs.ids.present();
    const u64 tiles = params.tiles, groups = params.groups;
    for (u64 task = blockIdx.x; task < inputs.batch * groups * tiles; task += gridDim.x) {
        const u64 line = task / tiles;
        Patch patch;
        patch.row = line / groups;
        const i64 group = line - patch.row * groups, residue = group & (step - 1);
        patch.channel = (group - residue) * (kWarps * kChannels) + residue + warp * kChannels * step;
        const int left = clamped(inputs.channels - patch.channel, i64(0), i64(kChannels * step));
        patch.channels = step == 1 ? left : ceil_div(left, kRun);
        const u64 address = reinterpret_cast<u64>(inputs.x.at<T>(inputs.x.offset(patch.row, 0, patch.channel)));
        patch.token = i64(task - line * tiles) * kTileLen - i64(address % 16 / sizeof(T));
        patch.begin = larger(-patch.token, i64(-kHalo * kRun));
        patch.end = smaller(inputs.sequences.tokens - patch.token, i64(kTileLen));
        if (patch.end <= 0) continue;

        request(shared.tiles[0][warp], inputs.x, patch, step);
        if constexpr (kResidual) request(shared.tiles[kResidual][warp], inputs.residual, patch, step);
        ptx::cp_async_commit();
        Filter<1> filters;  // lane c has those of channel c
        filters.load<T>(inputs, lane < patch.channels ? patch.channel + lane * step : 0);

        u32 masks[kRun];
        bool plain = true;
        if (packed) {
            for (int i = threadIdx.x; i < kTileLen; i += kWarps * kWarpSize) {
                const bool exists = i >= patch.begin && i < patch.end;
                shared.masks[i] = exists ? inputs.place(patch.row, patch.token + i).mask : kPlain;
            }
            __syncthreads();
#pragma unroll
            for (int i = 0; i < kRun; ++i) {
                masks[i] = shared.masks[lane * kRun + i];
                plain &= masks[i] == kPlain;
            }
            plain = __all_sync(kFullWarp, plain);
            __syncthreads();
        }
        ptx::cp_async_wait<0>();
        __syncwarp();
        if (plain) {
            run_channels<false>(params, patch, shared, warp, filters, masks);
        } else {
            run_channels<true>(params, patch, shared, warp, filters, masks);
        }
        __syncwarp();
    }
}
