// How the rows of a [rows, vocab] tensor are shared out, and one block's part of a row.
//
// A row is a run of pieces, each 16 aligned bytes, and -inf fills the first and the last where they
// reach outside it. Each of a row's blocks takes a run of pieces, and each warp a run of those. A
// block keeps what fits in shared memory, and reads the rest again in every pass.
#pragma once
#include "common/tensor.cuh"
#include "config.cuh"
#include "ptx/barrier.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/math.cuh"

constexpr int kMaxThreads = 512;
constexpr int kMaxCluster = 16;
constexpr int kPieceLen = 16 / sizeof(Element);
using Piece = Vector<Element, kPieceLen>;

__device__ inline float infinity() { return __uint_as_float(0x7f800000u); }

// 2^exponent, for an exponent from -126 to 127.
__device__ inline float power_of_two(int exponent) { return __uint_as_float(u32(exponent + 127) << 23); }

// The twins of these two are in `src/sampling/`.
struct Split {
    Tensor<2> values;
    i64 vocab;
    i64 first_row;
    u64* partials;  // see `Team`
    u32 pass;       // see `Team`
    u32 log2_parts;
    u32 part_pieces;
    u32 held_pieces;
    int fraction_bits;
};

template <class Number>
struct RowValues {
    Tensor<1> tensor;
    Number number;

    __device__ Number at(i64 row) const {
        if (!tensor.present()) return number;
        if constexpr (kSame<Number, float>)
            return tensor.load(tensor.offset(row));
        else
            return tensor.load_index(tensor.offset(row));
    }
};

// The held pieces follow it.
struct alignas(128) Shared {
    u64 of_warp[2][kMaxThreads / kWarpSize];
    u64 of_part[2][kMaxCluster];
    ptx::Mbarrier received[2];  // every part -> this block: `of_part` is filled
};
static_assert(sizeof(Shared) == kHeaderBytes);

struct Run {
    u32 begin, end;

    // The share of one of the block's warps: a whole number of pieces for each lane.
    __device__ Run of_warp(u32 warp) const {
        const u32 shift = __ffs(blockDim.x) - 1;
        const u32 len = ((end - begin + blockDim.x - 1) >> shift) * kWarpSize;
        return {smaller(begin + warp * len, end), smaller(begin + (warp + 1) * len, end)};
    }
};

struct Part {
    i64 row;
    u32 rank;
    u32 lead;        // elements of the row's first piece that lie before the row
    i64 first;       // the token at the start of this part's first piece
    Run all, whole;  // its pieces, and those that are dense and inside the row
    Run own;         // this warp's pieces

    __device__ explicit Part(const Split& split) : split(split) {
        row = split.first_row + (blockIdx.x >> split.log2_parts);
        rank = blockIdx.x & ((1u << split.log2_parts) - 1);
        data = split.values.at<Element>(split.values.offset(row));
        held = reinterpret_cast<Piece*>(&ptx::shared_memory<Shared>() + 1);
        const bool dense = split.values.stride[1] == 1;
        lead = dense ? u64(data) / sizeof(Element) % kPieceLen : 0;
        first = i64(rank) * split.part_pieces * kPieceLen - lead;
        const u64 left = clamped<i64>(split.vocab - first, 0, i64(split.part_pieces) * kPieceLen);
        all = {0, u32(ceil_div<u64>(left, kPieceLen))};
        whole = {first < 0, dense ? u32(left / kPieceLen) : 0};
        own = all.of_warp(threadIdx.x / kWarpSize);
    }

    __device__ bool is_whole(u32 piece) const { return piece >= whole.begin && piece < whole.end; }

    __device__ i64 token(u32 piece, int position) const { return first + i64(piece) * kPieceLen + position; }

    __device__ bool in_row(i64 token) const { return u64(token) < u64(split.vocab); }

    // Starts to fill shared memory with this thread's pieces.
    __device__ void start_loading() const {
        const u32 end = smaller(own.end, split.held_pieces);
        u32 piece = own.begin + threadIdx.x % kWarpSize;
        if (piece < end && piece < whole.begin) {
            held[piece] = fetch(piece);
            piece += kWarpSize;
        }
        const Piece* source = reinterpret_cast<const Piece*>(data + first) + piece;
#pragma unroll 2
        for (; piece < smaller(end, whole.end); piece += kWarpSize, source += kWarpSize)
            ptx::cp_async(&held[piece], source);
        ptx::cp_async_commit();
#pragma unroll 1
        for (; piece < end; piece += kWarpSize) held[piece] = fetch(piece);
    }

    // Ends the loading, and gives the maximum of this thread's pieces, or NaN if they hold one.
    __device__ float thread_maximum() const {
        ptx::cp_async_wait<0>();
        float most = -infinity();
        for_each<4>(own, [&](u32, const Piece& piece) { most = ptx::max_or_nan(most, maximum(piece)); });
        return most;
    }

    // Calls `visit(index, piece)` for this lane's pieces of `run`.
    template <int kUnroll = 2, class Visit>
    __device__ void for_each(Run run, Visit visit) const {
        u32 piece = run.begin + threadIdx.x % kWarpSize;
#pragma unroll(kUnroll)
        for (; piece < smaller(run.end, split.held_pieces); piece += kWarpSize) visit(piece, copy(held[piece]));
#pragma unroll 1
        for (; piece < run.end; piece += kWarpSize) visit(piece, fetch(piece));
    }

    // One element, which must be inside the row.
    __device__ float at(u32 piece, int position) const {
        if (piece < split.held_pieces) return ptx::to_float(held[piece].at[position]);
        return ptx::to_float(data[token(piece, position) * split.values.stride[1]]);
    }

    __device__ static float maximum(const Piece& piece) {
        float most = ptx::to_float(piece.at[0]);
#pragma unroll
        for (int i = 1; i < kPieceLen; ++i) most = ptx::max_or_nan(most, ptx::to_float(piece.at[i]));
        return most;
    }

private:
    const Split& split;
    const Element* data;
    Piece* held;

    // One wide load, whatever is then used of it.
    __device__ static Piece copy(const Piece& piece) { return piece; }

    __device__ Piece fetch(u32 piece) const {
        if (is_whole(piece)) return *reinterpret_cast<const Piece*>(data + token(piece, 0));
        const i64 id = token(piece, 0), stride = split.values.stride[1];
        const int begin = id < 0 ? lead : 0, end = smaller<i64>(split.vocab - id, kPieceLen);
        const Element* source = data + id * stride;
        Piece values;
#pragma unroll
        for (int i = 0; i < kPieceLen; ++i, source += stride) {
            values.at[i] = i >= begin && i < end ? *source : ptx::round_to<Element>(-infinity());
        }
        return values;
    }
};
