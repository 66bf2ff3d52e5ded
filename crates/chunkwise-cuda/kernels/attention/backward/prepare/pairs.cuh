// Q K^T and K K^T of a chunk, with a decay per channel if there is one. Each of four warps computes one row of blocks,
// up to the diagonal.
#pragma once
#include "attention/backward/common/batch.cuh"
#include "attention/backward/prepare/channels.cuh"
#include "common/packed.cuh"

static_assert(!(kPerChannel && kScaled), "a decay per channel needs the range of bf16");

constexpr int kTilesAtOnce = 2;

template <bool kWanted>
struct OptionalChannelTiles : ChannelTiles {};

template <>
struct OptionalChannelTiles<false> {};

struct PairTiles : OptionalChannelTiles<kPerChannel> {
    Tile q[kTilesAtOnce], k[kTilesAtOnce];  // a decay per channel from their block's start is applied in place
};

class Pairs : public PairRow {
public:
    // `chunk` and `head` lie in shared memory, and `warp` is the row of blocks.
    __device__ Pairs(const Params& params, LoadBarrier& loaded, const Chunk& chunk, const int& head, int warp)
        : params_(params), loaded_(loaded), chunk_(chunk), head_(head), warp_(warp) {}

    // Calls `overlapped()` once the first loads have been started, and stops if that returns false.
    template <class Tiles, class Overlapped>
    __device__ bool find(Tiles& tiles, WeightScratch& scratch, Overlapped overlapped) {
        if constexpr (kPerChannel) {
            ChannelPairs pairs(params_, tiles, scratch, tiles.q, tiles.k, chunk_.inputs,
                               params_.place_of(chunk_.slot, head_), warp_);
            if (!for_each_tile(tiles, overlapped, [&](int tile) { pairs.add(tile, *this); })) return false;
            own = pairs.diagonal();
            return true;
        } else {
            return for_each_tile(tiles, overlapped, [&](int tile) { add_plain(tiles.q[tile & 1], tiles.k[tile & 1]); });
        }
    }

private:
    __device__ int key_head() const { return u32(head_) / u32(params_.problem.group); }

    // Of a gate in f32, there is room for only one tile.
    __device__ bool loads_singly() const { return kPerChannel && GateTile::is_wide(params_); }

    // Starts loading that tile, with the next one as far as there is room.
    template <class Tiles>
    __device__ void request(Tiles& tiles, int first) const {
        const bool loads_keys = first % kTilesAtOnce == 0;
        Batch::request(params_, loaded_, chunk_, warp_, [&](Batch& batch) {
            const int count = tiles_of(params_.problem.key_dim), later = first == 0 ? count - kTilesAtOnce : 0;
            if constexpr (kPerChannel) batch.add(tiles.gate, head_, first, true);
            if (!kRoundsKeys && loads_keys) {
                batch.add(tiles.q, kTilesAtOnce, Source::kQ, key_head(), first);
                batch.add(tiles.k, kTilesAtOnce, Source::kK, key_head(), first);
            }
            if (!kRoundsKeys && later > 0) {
                batch.prefetch(later, Source::kQ, key_head(), kTilesAtOnce);
                batch.prefetch(later, Source::kK, key_head(), kTilesAtOnce);
            }
            if (const int loaded = loads_singly() ? 1 : 2; kPerChannel && first == 0 && count > loaded)
                batch.prefetch(count - loaded, Source::kGate, head_, loaded);
        });
#pragma unroll 1
        for (int tile = 0; kRoundsKeys && loads_keys && tile < kTilesAtOnce; ++tile)
            round_keys(tiles.q[tile], tiles.k[tile], first + tile);
    }

    // Calls `use(tile)` for each tile, when it has arrived.
    template <class Tiles, class Overlapped, class Use>
    __device__ bool for_each_tile(Tiles& tiles, Overlapped overlapped, Use use) const {
#pragma unroll 1
        for (int tile = 0; tile < tiles_of(params_.problem.key_dim); ++tile) {
            const bool loads = loads_singly() || (tile & 1) == 0;
            if (loads) {
                if (tile > 0) {
                    if constexpr (kPerChannel && kWgmma) finish_stores();
                    publish_tiles();
                }
                request(tiles, tile);
                if (tile == 0 && !overlapped()) return false;
                ptx::cp_async_wait<0>();
                loaded_.wait(loads_singly() ? tile : tile >> 1);
            }
            if (kPerChannel || loads) __syncthreads();
            use(tile);
        }
        return true;
    }

    // Rounds a tile of q and one of k from f32. The block of a key head's first value head also stores them for the
    // later kernels. K is a multiple of 4.
    __device__ void round_keys(Tile& q, Tile& k, int index) const {
        constexpr int kAcross = kTileColumns / 4, kDown = kThreads / kAcross, kPasses = kChunkLen / kDown;
        // A decay per channel leaves registers for the loads of only one tile.
        constexpr int kAtOnce = kPerChannel ? 1 : 2;
        const Problem& problem = params_.problem;
        const int top = thread_index() / kAcross, left = thread_index() % kAcross * 4;
        const int column = kTileColumns * index + left, rows = column < problem.key_dim ? chunk_.inputs - top : 0;
#pragma unroll
        for (int first = 0; first < 2; first += kAtOnce) {
            Packed<f32, 4> loaded[kAtOnce][kPasses] = {};
#pragma unroll
            for (int n = 0; n < kAtOnce; ++n) {
                const Tensor<4>& wide = params_.wide_keys[first + n];
                const float* source = wide.at<f32>(wide.offset(chunk_.row, chunk_.token + top, key_head()) + column);
#pragma unroll
                for (int pass = 0; pass < kPasses; ++pass) {
                    if (kDown * pass < rows)
                        loaded[n][pass] = Packed<f32, 4>::load(source + kDown * pass * wide.stride[1]);
                }
            }
#pragma unroll
            for (int n = 0; n < kAtOnce; ++n) {
                const Tensor<4>& narrow = first + n > 0 ? problem.k : problem.q;
                Input* target = narrow.at<Input>(narrow.offset(chunk_.slot, top, key_head()) + column);
#pragma unroll
                for (int pass = 0; pass < kPasses; ++pass) {
                    float values[4];
                    loaded[n][pass].widen(values);
                    const auto rounded = Packed<Input, 4>::rounded(values);
                    *reinterpret_cast<Packed<Input, 4>*>((first + n > 0 ? k : q).at(top + kDown * pass, left)) =
                        rounded;
                    rounded.store(target + kDown * pass * narrow.stride[1],
                                  kDown * pass < rows && key_head() * problem.group == head_);
                }
            }
        }
    }

    __device__ void add_plain(Tile& q_tile, Tile& k_tile) {
#pragma unroll
        for (int column = 0; column < kTileColumns; column += kBlock) {
            const Operand q = Operand::load(q_tile, kBlock * warp_, column);
            const Operand k = Operand::load(k_tile, kBlock * warp_, column);
            own.add<Input>(q, k);
#pragma unroll
            for (int block = 0; block < kTileBlocks - 1; ++block) {
                if (block >= warp_) break;
                const RightOperand earlier = RightOperand::of(Operand::load(k_tile, kBlock * block, column));
                scores[block].add<Input>(q, earlier);
                kkt[block].add<Input>(k, earlier);
            }
        }
    }

    const Params& params_;
    LoadBarrier& loaded_;
    const Chunk& chunk_;
    const int& head_;
    int warp_;
};
