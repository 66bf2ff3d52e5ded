// Q K^T and K K^T of a chunk, with a decay per channel if there is one. Each of four warps computes one row of blocks,
// up to the diagonal.
#pragma once
#include "attention/backward/common/batch.cuh"
#include "attention/backward/prepare/channels.cuh"
#include "common/packed.cuh"

static_assert(!(kPerChannel && kScaled), "a decay per channel needs the range of bf16");

constexpr int kTilesAtOnce = kPerChannel ? 1 : 2;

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

    // Starts loading from tile `first` on.
    template <class Tiles>
    __device__ void request(Tiles& tiles, int first) const {
        Batch::request(params_, loaded_, chunk_, warp_, [&](Batch& batch) {
            const int later = first == 0 ? tiles_of(params_.problem.key_dim) - kTilesAtOnce : 0;
            if constexpr (!kRoundsKeys) {
                batch.add(tiles.q, kTilesAtOnce, Source::kQ, key_head(), first);
                batch.add(tiles.k, kTilesAtOnce, Source::kK, key_head(), first);
            }
            if constexpr (kPerChannel) batch.add(tiles.gate, head_, first);
            if (later <= 0) return;
            if constexpr (!kRoundsKeys) {
                batch.prefetch(later, Source::kQ, key_head(), kTilesAtOnce);
                batch.prefetch(later, Source::kK, key_head(), kTilesAtOnce);
            }
            if constexpr (kPerChannel) batch.prefetch(later, Source::kGate, head_, kTilesAtOnce);
        });
#pragma unroll 1
        for (int tile = 0; kRoundsKeys && tile < kTilesAtOnce; ++tile)
            round_keys(tiles.q[tile], tiles.k[tile], first + tile);
    }

    // The loads of the first tiles have been started. `spare` is this warp's own scratch memory for one block of f32.
    template <class Tiles>
    __device__ void find(Tiles& tiles, float* spare) {
        if constexpr (kPerChannel) {
            ChannelPairs pairs(params_, tiles, tiles.q[0], tiles.k[0], chunk_.inputs,
                               params_.place_of(chunk_.slot, head_), warp_);
            for_each_load(tiles, [&](int tile) { pairs.add(tile, *this); });
            own = pairs.diagonal(spare);
        } else {
            for_each_load(tiles, [&](int) { add_plain(tiles); });
        }
    }

private:
    __device__ int key_head() const { return u32(head_) / u32(params_.problem.group); }

    // Calls `use(first tile)` whenever the next tiles have arrived.
    template <class Tiles, class Use>
    __device__ void for_each_load(Tiles& tiles, Use use) const {
#pragma unroll 1
        for (int first = 0; first < tiles_of(params_.problem.key_dim); first += kTilesAtOnce) {
            if (first > 0) {
                if constexpr (kPerChannel && kWgmma) finish_stores();
                publish_tiles();
                request(tiles, first);
            }
            ptx::cp_async_wait<0>();
            loaded_.wait(first / kTilesAtOnce);
            __syncthreads();
            use(first);
        }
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

    __device__ void add_plain(PairTiles& tiles) {
#pragma unroll 1
        for (int tile = 0; tile < kTilesAtOnce; ++tile) {
#pragma unroll
            for (int column = 0; column < kTileColumns; column += kBlock) {
                const Operand q = Operand::load(tiles.q[tile], kBlock * warp_, column);
                const Operand k = Operand::load(tiles.k[tile], kBlock * warp_, column);
                own.add<Input>(q, k);
#pragma unroll
                for (int block = 0; block < kTileBlocks - 1; ++block) {
                    if (block >= warp_) break;
                    const RightOperand earlier = RightOperand::of(Operand::load(tiles.k[tile], kBlock * block, column));
                    scores[block].add<Input>(q, earlier);
                    kkt[block].add<Input>(k, earlier);
                }
            }
        }
    }

    const Params& params_;
    LoadBarrier& loaded_;
    const Chunk& chunk_;
    const int& head_;
    int warp_;
};
