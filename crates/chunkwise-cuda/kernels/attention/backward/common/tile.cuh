// Tiles of 64 x 64 bf16 values, the unit that the tuned kernels load and multiply, and the data that those kernels keep
// in scratch memory. The first kThreads threads of a block all take part in a copy.
#pragma once
#include "attention/backward/problem.cuh"
#include "ptx/barrier.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/global.cuh"
#include "tile/copies.cuh"
#include "tile/warpgroup.cuh"

constexpr int kTileColumns = kSubtileColumns;
static_assert(sizeof(Params) == kParamBytes && kChunkLen == kTileColumns);
constexpr int kTileBlocks = kTileColumns / kBlock;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kMaxKeyDim = 256;

using Tile = SwizzledTile<bf16, kChunkLen, kTileColumns>;
using TileOperand = RowOperand<kTileBlocks>;
using TileSums = RowSums<kTileBlocks>;
using TokenFactors = ColumnFactors<kChunkLen>;
using Vec128 = Vector<u32, 4>;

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
        const u32 row = thread_index() / kWarpgroupSize, column = thread_index() / kWarpSize % kTileBlocks;
#pragma unroll
        for (int down = 0; down < kTileBlocks; down += kWarps / kTileBlocks) {
            blocks[row + down][column].request(tile, row + down, column, exists);
        }
    }
};

// The blocks on and below the diagonal.
struct Triangle {
    static constexpr int kBlocks = kTileBlocks * (kTileBlocks + 1) / 2;
    PackedBlock blocks[kBlocks];

    __device__ PackedBlock& at(int row, int column) { return blocks[row * (row + 1) / 2 + column]; }

    // Callers with registers to spare pass `threadIdx.x`, which lets the compiler work out the offsets once.
    __device__ void request(Tile& tile, u32 thread = thread_index()) const {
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

// The products use q and k as loaded, and these factors are applied to the results. A "norm" is the factor that
// normalises a raw q or k, or 0 past the chunk's end. They include a decay per head, but not one per channel.
struct alignas(16) ScanFactors {
    TokenFactors q_read;  // the scale, times q's norm, times the decay from the chunk's start
    TokenFactors k_read;  // minus k's norm times the same decay; 0 without the delta rule
    TokenFactors carry;   // beta, times k's norm, times the decay to the chunk's end
    float decay;          // of the whole chunk
    bool beta_above_one;  // some beta is above 1, so T has its low part
};

struct TokenMeta {
    TokenFactors log2_decay;  // from the chunk's start through each token
    TokenFactors q_norm, k_norm;
    TokenFactors write;  // k's norm times beta, or times kMinBeta if that is more
    TokenFactors own;    // q.k
};

// What `prepare.cu` finds for one chunk of one head.
struct alignas(128) Record {
    Triangle a, t, t_low;  // T is without its diagonal of ones
    ColumnFactors<kMaxKeyDim> channel_decay;
    TokenMeta meta;
    ScanFactors factors;
};
static_assert(sizeof(Record) == kRecordBytes);

// With a decay per channel, the scans read these in place of q and k.
enum Decayed {
    kReadQueries,  // q times the decay from the chunk's start
    kReadKeys,     // k times the same
    kCarriedKeys,  // k times the decay to the chunk's end
    kDecayedKinds
};

__device__ inline GlobalTile* decayed_tiles(const Params& params, u32 place, Decayed kind) {
    return params.decayed + (place * kDecayedKinds + kind) * tiles_of(params.problem.key_dim);
}

enum Part { kHigh, kLow };

// The stored tiles, along K, for one tile of a state's value columns.
__device__ inline GlobalTile* state_tiles(const Params& params, Direction direction, u32 place, int value_tile,
                                          Part part = kHigh) {
    const Scan& scan = params.scans[direction];
    const u32 before = place * tiles_of(params.problem.value_dim) + value_tile;
    return static_cast<GlobalTile*>(part == kHigh ? scan.states : scan.low_parts) +
           before * tiles_of(params.problem.key_dim);
}

// Zeroes a tile. Loads of a `Triangle` need this once, since they never write above the diagonal.
__device__ inline void clear(Tile& tile) {
#pragma unroll 1
    for (u32 i = threadIdx.x; i < sizeof(Tile) / sizeof(Vec128); i += kThreads)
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
#pragma unroll
        for (int pass = 0; pass < kChunkLen / kDown; ++pass) {
            ptx::cp_async(own(tile, pass), first_ + kRowBytes * index + pass * step_, kDown * pass < rows_ ? bytes : 0);
        }
    }

    // Asks L2 for a tile, a row a thread.
    __device__ void prefetch(int index) const {
        const int pass = thread_index() % kAcross;
        if (pass < kChunkLen / kDown && kDown * pass < rows_ && kRowBytes * index < bytes_) {
            ptx::prefetch(first_ + kRowBytes * index + pass * step_);
        }
    }

    // Stores a tile. It writes whole 16-byte vectors, even at the end of a row.
    __device__ void store(Tile& tile, int index) const {
#pragma unroll
        for (int pass = 0; pass < kChunkLen / kDown; ++pass) {
            const Vec128 vec = *own(tile, pass);
            ptx::store_global(first_ + kRowBytes * index + pass * step_, vec.at,
                              kDown * pass < rows_ && kRowBytes * index < bytes_);
        }
    }

private:
    static constexpr int kRowBytes = 128, kAcross = kRowBytes / 16, kDown = kThreads / kAcross;

    __device__ static int top() { return thread_index() / kAcross; }
    __device__ static int left() { return thread_index() % kAcross * 16; }

    __device__ static Vec128* own(Tile& tile, int pass) {
        return reinterpret_cast<Vec128*>(tile.at(top(), left() / 2) + kDown * pass * kTileColumns);
    }

    u8* first_;
    i64 step_;
    int rows_, bytes_;
};

// 64 channels of a decay per channel, or of its gradient: one tile of bf16, or two of f32.
struct GateTile {
    Tile halves[2];

    __device__ static bool is_wide(const Params& params) { return params.problem.gates.log_decay.dtype == DType::kF32; }

    __device__ float* wide_at(u32 token, u32 channel) {
        return reinterpret_cast<float*>(halves[channel / 32].at(token, channel % 32 * 2));
    }

    // Calls `move(rows, tile, index)` for each tile in use.
    template <class Move>
    __device__ void for_each(const Params& params, const Tensor<4>& tensor, const Chunk& chunk, int head, int index,
                             Move move) {
        const bool wide = is_wide(params);
        const Rows rows(tensor, chunk, head, params.problem.key_dim, wide ? 4 : 2);
        move(rows, halves[0], index << wide);
        if (wide) move(rows, halves[1], 2 * index + 1);
    }

    __device__ void request(const Params& params, const Chunk& chunk, int head, int index) {
        for_each(params, params.problem.gates.log_decay, chunk, head, index,
                 [](const Rows& rows, Tile& tile, int at) { rows.request(tile, at); });
    }

    __device__ void prefetch(const Params& params, const Chunk& chunk, int head, int index) {
        for_each(params, params.problem.gates.log_decay, chunk, head, index,
                 [](const Rows& rows, Tile&, int at) { rows.prefetch(at); });
    }

    __device__ void store(const Params& params, const Chunk& chunk, int head, int index) {
        for_each(params, params.d_channels, chunk, head, index,
                 [](const Rows& rows, Tile& tile, int at) { rows.store(tile, at); });
    }
};
