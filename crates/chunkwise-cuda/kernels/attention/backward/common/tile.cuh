// Tiles of 64 x 64 16-bit values, which most kernels of the backward pass load and multiply, and their copies. Any
// aligned run of kThreads threads of a block makes a copy together.
//
// Options: Input, which is bf16 or f16; kWgmma; kThreads; kUpdates, the updates of a token.
#pragma once
#include "attention/backward/problem.cuh"
#include "attention/common/updates.cuh"
#include "ptx/barrier.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/global.cuh"
#include "tile/copies.cuh"
#include "tile/warpgroup.cuh"

constexpr int kTileColumns = kSubtileColumns;
static_assert(sizeof(Params) == kParamBytes && kChunkLen == kTileColumns);
constexpr int kTileBlocks = kTileColumns / kBlock;
constexpr int kWarps = kThreads / kWarpSize;

using Tile = SwizzledTile<Input, kChunkLen, kTileColumns>;
using TileOperand = RowOperand<kTileBlocks, Input>;
using TileSums = RowSums<kTileBlocks>;
using TokenFactors = ColumnFactors<kChunkLen>;

// This thread's index among those that take part in a copy.
__device__ inline u32 copier_index() { return kThreads == kWarpSize ? lane_index() : thread_index() % kThreads; }

__device__ inline int tiles_of(int columns) { return ceil_div<u32>(columns, kTileColumns); }

// A block in global memory, as four 8 x 8 quarters. A warp writes it straight from registers in whole cache lines.
struct PackedBlock {
    Vec128 vecs[kWarpSize];

    __device__ void store(const Operand& block) {
#pragma unroll
        for (int i = 0; i < 4; ++i)
            reinterpret_cast<u32*>(vecs)[kWarpSize * i + thread_index() % kWarpSize] = block.pairs[i];
    }

    // One warp starts copying it into a tile, or zeros in its place.
    __device__ void request(Tile& tile, u32 row, u32 column, bool exists = true) const {
        const u32 lane = thread_index() % kWarpSize;
        ptx::cp_async(tile.at(kBlock * row + lane % 16, kBlock * column + lane / 16 * 8), vecs + lane, exists ? 16 : 0);
    }
};

// A tile in global memory. With kWgmma it holds the swizzled bytes of a `Tile` instead of blocks, and bulk copies move
// it.
struct GlobalTile {
    PackedBlock blocks[kTileBlocks][kTileBlocks];

    // With kWgmma, one lane starts storing a row of blocks.
    __device__ void store_row(Tile& tile, int row) {
        ptx::bulk_store(blocks[row], tile.at(kBlock * row, 0), sizeof(blocks[row]));
    }

    __device__ void request(Tile& tile, bool exists) const {
#pragma unroll(kWarps == 1 ? 1 : kTileBlocks * kTileBlocks / kWarps)
        for (u32 first = 0; first < kTileBlocks * kTileBlocks; first += kWarps) {
            const u32 index = first + copier_index() / kWarpSize, row = index / kTileBlocks,
                      column = index % kTileBlocks;
            blocks[row][column].request(tile, row, column, exists);
        }
    }
};

// The blocks on and below the diagonal.
struct Triangle {
    static constexpr int kBlocks = kTileBlocks * (kTileBlocks + 1) / 2;
    PackedBlock blocks[kBlocks];

    __device__ PackedBlock& at(int row, int column) { return blocks[row * (row + 1) / 2 + column]; }

    // Callers with registers to spare pass `threadIdx.x`, which lets the compiler work out the offsets once.
    __device__ void request(Tile& tile, u32 thread = copier_index()) const {
        // The row and the column of each block of the triangle, in two bits each.
        constexpr u32 kRows = 0b11'11'11'11'10'10'10'01'01'00, kColumns = 0b11'10'01'00'10'01'00'01'00'00;
#pragma unroll
        for (u32 first = 0; first < kBlocks; first += kWarps) {
            const u32 index = first + thread / kWarpSize % kWarps;
            const u32 row = kBlock * (kRows >> 2 * index & 3) + thread % 16;
            const u32 vec = (2 * (kColumns >> 2 * index & 3) + thread / 16 % 2) ^ thread % 8;
            if (index < kBlocks) {
                ptx::cp_async(reinterpret_cast<Vec128*>(&tile) + (8 * row + vec),
                              reinterpret_cast<const Vec128*>(blocks + first) + thread);
            }
        }
    }
};

// The whole block zeroes a tile. Loads of a `Triangle` need this once, since they never write above the diagonal.
__device__ inline void clear(Tile& tile) {
#pragma unroll 1
    for (u32 i = threadIdx.x; i < sizeof(Tile) / sizeof(Vec128); i += blockDim.x)
        reinterpret_cast<Vec128*>(&tile)[i] = {};
}

// A chunk of one head of a tensor whose rows are dense and aligned to 16 bytes. A tile takes 128 bytes of each row. A
// thread stores the same vectors of a tile that it loads, so it needs no barrier between a store and the next load.
class Rows {
public:
    __device__ Rows(const Tensor<4>& tensor, const Chunk& chunk, int head, int columns, int element_bytes = 2)
        : first_(tensor.at<u8>(element_bytes * tensor.offset(chunk.row, chunk.token + top(), head) + left())),
          step_(element_bytes * kDown * tensor.stride[1]),
          rows_(chunk.inputs - top()),
          bytes_(element_bytes * columns - left()) {}

    // What lies past the chunk's tokens or the head's columns becomes 0, and is not read.
    __device__ void request(Tile& tile, int index) const {
        const int bytes = clamped(bytes_ - kRowBytes * index, 0, 16);
#pragma unroll(kThreads == kWarpSize ? 2 : kChunkLen / kDown)
        for (int pass = 0; pass < kChunkLen / kDown; ++pass) {
            ptx::cp_async(own(tile, pass), first_ + kRowBytes * index + pass * step_, kDown * pass < rows_ ? bytes : 0);
        }
    }

    // Asks L2 for a tile, with one request for each row.
    __device__ void prefetch(int index) const {
#pragma unroll
        for (int first = 0; first < kChunkLen / kDown; first += kAcross) {
            const int pass = first + thread_index() % kAcross;
            if (pass < kChunkLen / kDown && kDown * pass < rows_ && kRowBytes * index < bytes_)
                ptx::prefetch(first_ + kRowBytes * index + pass * step_);
        }
    }

    // Stores a tile. It writes whole 16-byte vectors, even at the end of a row.
    __device__ void store(Tile& tile, int index) const {
        store(tile, index, [](Vec128 vec, int) { return vec; });
    }

    // The same with `change(vector, token)` in the place of each vector.
    template <class Change>
    __device__ void store(Tile& tile, int index, Change change) const {
#pragma unroll(kThreads == kWarpSize ? 2 : kChunkLen / kDown)
        for (int pass = 0; pass < kChunkLen / kDown; ++pass) {
            const Vec128 vec = change(*own(tile, pass), top() + kDown * pass);
            ptx::store_global(first_ + kRowBytes * index + pass * step_, vec.at,
                              kDown * pass < rows_ && kRowBytes * index < bytes_);
        }
    }

private:
    friend class TokenRows;
    static constexpr int kRowBytes = 128, kAcross = kRowBytes / 16, kDown = kThreads / kAcross;

    __device__ static int top() { return copier_index() / kAcross; }
    __device__ static int left() { return copier_index() % kAcross * 16; }

    __device__ static Vec128* own(Tile& tile, int pass) {
        const int within = kDown * pass % 8, below = kDown * pass - within;
        return reinterpret_cast<Vec128*>(tile.at(top() + within, left() / 2) + below * kTileColumns);
    }

    u8* first_;
    i64 step_;
    int rows_, bytes_;
};

// The same for q or the output's gradient, which have one row for the kUpdates of a token. Each of those gets the
// token's q, and only the last gets the gradient.
class TokenRows {
public:
    __device__ TokenRows(const Tensor<4>& tensor, const Chunk& chunk, int head, int columns, bool repeats)
        : first_(tensor.at<u8>(2 * tensor.offset(chunk.row, 0, head) + Rows::left())),
          stride_(2 * tensor.stride[1]),
          position_(chunk.token + Rows::top()),
          rows_(chunk.inputs - Rows::top()),
          bytes_(2 * columns - Rows::left()),
          repeats_(repeats) {}

    // Starts loading `count` tiles, from tile `first` on.
    __device__ void request(Tile* tiles, int count, int first) const {
#pragma unroll 2
        for (int pass = 0; pass < kChunkLen / Rows::kDown; ++pass) {
            const TokenUpdate<kUpdates> update = {position_ + Rows::kDown * pass};
            const bool exists = Rows::kDown * pass < rows_ && (repeats_ || update.is_last());
#pragma unroll
            for (int i = 0; i < count; ++i) {
                const int left = Rows::kRowBytes * (first + i);
                ptx::cp_async(Rows::own(tiles[i], pass), first_ + update.offset(stride_) + left,
                              exists ? clamped(bytes_ - left, 0, 16) : 0);
            }
        }
    }

private:
    u8* first_;
    i64 stride_;
    u32 position_;
    int rows_, bytes_;
    bool repeats_;
};

// 64 channels of a decay per channel, or of its gradient: one tile of bf16, or two of f32.
struct GateTile {
    Tile halves[2];

    __device__ static bool is_wide(const Params& params) { return params.problem.gates.log_decay.dtype == DType::kF32; }

    __device__ float* wide_at(u32 token, u32 channel) {
        return reinterpret_cast<float*>(halves[channel / 32].at(token, channel % 32 * 2));
    }

    // Stores tile `index` of the gradient's channels.
    __device__ void store(const Params& params, const Chunk& chunk, int head, int index) {
        const bool wide = is_wide(params);
        const Rows rows(params.d_channels, chunk, head, params.problem.key_dim, wide ? 4 : 2);
        rows.store(halves[0], index << wide);
        if (wide) rows.store(halves[1], 2 * index + 1);
    }
};
