// Panels of 64 x 64 bf16 values, the unit in which the tuned kernels move and multiply, and what they keep in
// scratch memory. A block's first kThreads threads all take part in a copy.
#pragma once
#include "attention/backward/problem.cuh"
#include "ptx/barrier.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/global.cuh"
#include "tile/block.cuh"
#include "tile/swizzled.cuh"

static_assert(sizeof(Params) == kParamBytes && kChunkLen == kPanelColumns);
constexpr int kPanelBlocks = kPanelColumns / kBlock;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kMostKeyDim = 256;

using Panel = SwizzledTile<bf16, kChunkLen, kPanelColumns>;
using TokenFactors = ColumnFactors<kChunkLen>;
using Piece = Vector<u32, 4>;

// Opaque for the reason that `lane_index` is.
__device__ inline u32 thread_index() { return ptx::opaque(threadIdx.x); }

__device__ inline int panels_of(int columns) { return ceil_div<u32>(columns, kPanelColumns); }

// A block in global memory, as four 8 x 8 quarters. A warp writes it straight from registers in whole cache lines.
struct PackedBlock {
    Piece pieces[kWarpSize];

    __device__ void store(const Operand& block) {
#pragma unroll
        for (int i = 0; i < 4; ++i)
            reinterpret_cast<u32*>(pieces)[kWarpSize * i + thread_index() % kWarpSize] = block.pairs[i];
    }

    // One warp starts copying it into a panel, or zeros in its place.
    __device__ void request(Panel& panel, u32 row, u32 column, bool exists = true) const {
        const u32 lane = thread_index() % kWarpSize;
        ptx::cp_async(panel.at(kBlock * row + lane % 16, kBlock * column + lane / 16 * 8), pieces + lane,
                      exists ? 16 : 0);
    }
};

// A panel in global memory. With kWgmma it has the bytes of a `Panel` instead of blocks, and moves in bulk.
struct KeptPanel {
    PackedBlock blocks[kPanelBlocks][kPanelBlocks];

    // With kWgmma, one lane starts storing a row of blocks.
    __device__ void store_row(Panel& panel, int row) {
        ptx::bulk_store(blocks[row], panel.at(kBlock * row, 0), sizeof(blocks[row]));
    }

    __device__ void request(Panel& panel, bool exists) const {
        const u32 row = thread_index() / kWarpgroupSize, column = thread_index() / kWarpSize % kPanelBlocks;
#pragma unroll
        for (int down = 0; down < kPanelBlocks; down += kWarps / kPanelBlocks) {
            blocks[row + down][column].request(panel, row + down, column, exists);
        }
    }
};

// Has one lane call `store()` to start bulk stores of what its warp has written to shared memory.
template <class Store>
__device__ inline void start_stores(Store store) {
    ptx::async_proxy_fence();
    __syncwarp();
    if (ptx::elect_one()) {
        store();
        ptx::tma_store_commit();
    }
}

// Waits until the warp's bulk stores have read their shared memory.
__device__ inline void finish_stores() {
    if (ptx::elect_one()) ptx::tma_store_wait<0>();
    __syncwarp();
}

// The blocks on and below the diagonal.
struct Triangle {
    static constexpr int kBlocks = kPanelBlocks * (kPanelBlocks + 1) / 2;
    PackedBlock blocks[kBlocks];

    __device__ PackedBlock& at(int row, int column) { return blocks[row * (row + 1) / 2 + column]; }

    // Callers with registers to spare pass `threadIdx.x`, which lets the compiler work out the offsets once.
    __device__ void request(Panel& panel, u32 thread = thread_index()) const {
        // Two bits for each block.
        constexpr u32 kRows = 0b11'11'11'11'10'10'10'01'01'00, kColumns = 0b11'10'01'00'10'01'00'01'00'00;
#pragma unroll
        for (u32 first = 0; first < kBlocks; first += kWarps) {
            const u32 index = first + thread / kWarpSize % kWarps;
            const u32 row = kBlock * (kRows >> 2 * index & 3) + thread % 16;
            const u32 piece = (2 * (kColumns >> 2 * index & 3) + thread / 16 % 2) ^ thread % 8;
            if (index < kBlocks) {
                ptx::cp_async(reinterpret_cast<Piece*>(&panel) + (8 * row + piece),
                              reinterpret_cast<const Piece*>(blocks + first) + thread);
            }
        }
    }
};

// Products take q and k as they are, and these are applied to the results. A "norm" is the factor that normalises a
// raw q or k, or 0 past the chunk's end. Only a decay per head is part of them.
struct alignas(16) ScanFactors {
    TokenFactors q_read;  // the scale, times q's norm, times the decay from the chunk's start
    TokenFactors k_read;  // minus k's norm times the same decay; 0 without the delta rule
    TokenFactors carry;   // beta, times k's norm, times the decay to the chunk's end
    float decay;          // of the whole chunk
    bool overshoots;      // some beta is above 1, so T has its low part
};

struct TokenNotes {
    TokenFactors log2_decay;  // from the chunk's start through each token
    TokenFactors q_norm, k_norm;
    TokenFactors write;  // k's norm times beta, or times kLeastBeta if that is more
    TokenFactors own;    // q.k
};

// dbeta is found as beta times itself, so beta stays clear of 0 there. No f32 sum of ordinary terms can tell.
constexpr float kLeastBeta = 0x1p-40f;

// What `prepare.cu` finds for one chunk of one head.
struct alignas(128) Record {
    Triangle a, t, t_low;  // T is without its diagonal of ones
    ColumnFactors<kMostKeyDim> channel_decay;
    TokenNotes notes;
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

__device__ inline KeptPanel* decayed_panels(const Params& params, u32 place, Decayed kind) {
    return params.decayed + (place * kDecayedKinds + kind) * panels_of(params.problem.key_dim);
}

enum Part { kHigh, kLow };

// The panels along the keys of one panel of a state's value columns.
__device__ inline KeptPanel* state_panels(const Params& params, Direction direction, u32 place, int value_panel,
                                          Part part = kHigh) {
    const Scan& scan = params.scans[direction];
    const u32 before = place * panels_of(params.problem.value_dim) + value_panel;
    return static_cast<KeptPanel*>(part == kHigh ? scan.states : scan.low_parts) +
           before * panels_of(params.problem.key_dim);
}

// Copies of a `Triangle` never write what lies above its diagonal.
__device__ inline void clear(Panel& panel) {
#pragma unroll 1
    for (u32 i = threadIdx.x; i < sizeof(Panel) / sizeof(Piece); i += kThreads)
        reinterpret_cast<Piece*>(&panel)[i] = {};
}

// A chunk of one head of a tensor whose rows are dense and start on 16 bytes. A panel takes 128 bytes of each.
// A thread stores the very pieces of a panel that it requests, so it needs no barrier between the two.
class Rows {
public:
    __device__ Rows(const Tensor<4>& tensor, const Chunk& chunk, int head, int columns, int element_bytes = 2)
        : first_(tensor.at<u8>(element_bytes * tensor.offset(chunk.row, chunk.token + top(), head) + left())),
          step_(element_bytes * kDown * tensor.stride[1]),
          rows_(chunk.inputs - top()),
          bytes_(element_bytes * columns - left()) {}

    // What lies past the chunk's tokens or the head's columns becomes 0, and is not read.
    __device__ void request(Panel& panel, int index) const {
        const int bytes = clamped(bytes_ - kRowBytes * index, 0, 16);
#pragma unroll
        for (int pass = 0; pass < kChunkLen / kDown; ++pass) {
            ptx::cp_async(own(panel, pass), first_ + kRowBytes * index + pass * step_,
                          kDown * pass < rows_ ? bytes : 0);
        }
    }

    // Asks L2 for a panel, a row a thread.
    __device__ void prefetch(int index) const {
        const int pass = thread_index() % kAcross;
        if (pass < kChunkLen / kDown && kDown * pass < rows_ && kRowBytes * index < bytes_) {
            ptx::prefetch(first_ + kRowBytes * index + pass * step_);
        }
    }

    // It writes whole pieces.
    __device__ void store(Panel& panel, int index) const {
#pragma unroll
        for (int pass = 0; pass < kChunkLen / kDown; ++pass) {
            const Piece piece = *own(panel, pass);
            ptx::store_global(first_ + kRowBytes * index + pass * step_, piece.at,
                              kDown * pass < rows_ && kRowBytes * index < bytes_);
        }
    }

private:
    static constexpr int kRowBytes = 128, kAcross = kRowBytes / 16, kDown = kThreads / kAcross;

    __device__ static int top() { return thread_index() / kAcross; }
    __device__ static int left() { return thread_index() % kAcross * 16; }

    __device__ static Piece* own(Panel& panel, int pass) {
        return reinterpret_cast<Piece*>(panel.at(top(), left() / 2) + kDown * pass * kPanelColumns);
    }

    u8* first_;
    i64 step_;
    int rows_, bytes_;
};

// 64 channels of a decay per channel, or of its gradient: one panel of bf16, or two of f32.
struct GatePanel {
    Panel halves[2];

    __device__ static bool is_wide(const Params& params) { return params.problem.gates.log_decay.dtype == DType::kF32; }

    __device__ float* wide_at(u32 token, u32 channel) {
        return reinterpret_cast<float*>(halves[channel / 32].at(token, channel % 32 * 2));
    }

    // Calls `move(rows, panel, index)` for each panel in use.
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
                 [](const Rows& rows, Panel& panel, int at) { rows.request(panel, at); });
    }

    __device__ void prefetch(const Params& params, const Chunk& chunk, int head, int index) {
        for_each(params, params.problem.gates.log_decay, chunk, head, index,
                 [](const Rows& rows, Panel&, int at) { rows.prefetch(at); });
    }

    __device__ void store(const Params& params, const Chunk& chunk, int head, int index) {
        for_each(params, params.d_channels, chunk, head, index,
                 [](const Rows& rows, Panel& panel, int at) { rows.store(panel, at); });
    }
};
