// A warpgroup's products of 64 rows: on `wgmma` with the option kWgmma, and else on `mma.sync`. Both leave warp w with
// the w-th row of blocks, so kernels are written once. Products between `begin_products` and `finish_products` may be
// in flight. A `Major` names the axis of a tile that is summed along.
#pragma once
#include "ptx/barrier.cuh"
#include "tile/block.cuh"
#include "tile/swizzled.cuh"

using ptx::Major;

constexpr int kWarpgroupWarps = kWarpgroupSize / kWarpSize;

// Hidden from the optimiser, for the same reason as `lane_index`.
__device__ inline u32 thread_index() { return ptx::opaque(threadIdx.x); }

__device__ inline int warp_in_group() { return thread_index() / kWarpSize % kWarpgroupWarps; }

__device__ inline int group_index() { return thread_index() / kWarpgroupSize; }

// The part of a tile that a product reads: it starts at `summed` along the kMajor axis, and at `other` along the other.
template <Major kMajor, class Tile>
struct TileAt {
    Tile& tile;
    int summed, other;

    __device__ u64 descriptor(int step) const {
        const int at = summed + kBlock * step;
        return kMajor == Major::kInner ? tile.template descriptor<kMajor>(other, at)
                                       : tile.template descriptor<kMajor>(at, other);
    }

    // A block with the summed axis along its columns.
    __device__ Operand load(int step, int block) const {
        const int at = summed + kBlock * step, across = other + kBlock * block;
        return kMajor == Major::kInner ? Operand::load(tile, across, at) : Operand::load_transposed(tile, at, across);
    }
};

template <Major kMajor, class Tile>
__device__ inline TileAt<kMajor, Tile> along(Tile& tile, int summed = 0, int other = 0) {
    return {tile, summed, other};
}

// A warp's 16 rows of a left operand, in registers.
template <int kBlocks, class T = bf16>
struct RowOperand {
    Operand blocks[kBlocks];

    // Rounds `value(block, i)`. The result is ready for products after the next `begin_products`.
    template <class Value>
    __device__ static RowOperand of(Value value) {
        RowOperand rows;
#pragma unroll
        for (int block = 0; block < kBlocks; ++block) {
            rows.blocks[block] = Operand::of<T>([&](int i) { return value(block, i); });
            if constexpr (kWgmma) ptx::pin(rows.blocks[block].pairs);
        }
        return rows;
    }

    // With kInner the rows are the tile's own, and with kOuter they are its columns.
    template <Major kMajor, class Tile>
    __device__ static Operand load_block(Tile& tile, int block) {
        return along<kMajor>(tile).load(block, warp_in_group());
    }

    template <Major kMajor, class Tile>
    __device__ static RowOperand load(Tile& tile) {
        RowOperand rows;
#pragma unroll
        for (int block = 0; block < kBlocks; ++block) rows.blocks[block] = load_block<kMajor>(tile, block);
        return rows;
    }

    template <Major kMajor, class Tile>
    __device__ void store(Tile& tile) const {
        const int own = kBlock * warp_in_group();
#pragma unroll
        for (int block = 0; block < kBlocks; ++block) {
            if constexpr (kMajor == Major::kInner) {
                blocks[block].store(tile, own, kBlock * block);
            } else {
                blocks[block].store_transposed(tile, kBlock * block, own);
            }
        }
    }
};

struct Unset {};

// A warp's 16 rows of f32 sums.
template <int kBlocks>
struct RowSums {
    float values[8 * kBlocks];

    __device__ RowSums() : values{} {}

    // For sums whose first product does not accumulate.
    __device__ explicit RowSums(Unset) {}

    __device__ float& operator()(int block, int i) { return values[8 * block + i]; }
    __device__ float operator()(int block, int i) const { return values[8 * block + i]; }

    // One of four blocks, by an index that is known only at run time.
    __device__ BlockSum block_at(int index) const {
        static_assert(kBlocks == 4);
        BlockSum block;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            block.values[i] = chosen(index & 2, chosen(index & 1, values[24 + i], values[16 + i]),
                                     chosen(index & 1, values[8 + i], values[i]));
        }
        return block;
    }

    template <class T = bf16>
    __device__ RowOperand<kBlocks, T> rounded() const {
        return RowOperand<kBlocks, T>::of([&](int block, int i) { return values[8 * block + i]; });
    }

    // The rounding error of `high`, which is `rounded()`.
    template <class T>
    __device__ RowOperand<kBlocks, T> low_part(const RowOperand<kBlocks, T>& high) const {
        return RowOperand<kBlocks, T>::of(
            [&](int block, int i) { return values[8 * block + i] - high.blocks[block].template at<T>(i); });
    }

    // Calls `use(value, block, i)` for each value.
    template <class Use>
    __device__ void for_each(Use use) {
#pragma unroll
        for (int i = 0; i < 8 * kBlocks; ++i) use(values[i], i / 8, i % 8);
    }

    // Adds a product whose left operand is in registers, which must stay unchanged until it is finished.
    template <int kSteps, class T, Major kRight, class Tile>
    __device__ void add(const RowOperand<kSteps, T>& left, TileAt<kRight, Tile> right, bool accumulate = true) {
        if (!kWgmma && !accumulate) *this = {};
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
            if constexpr (kWgmma) {
                ptx::wgmma<T, kRight>(values, left.blocks[step].pairs, right.descriptor(step), accumulate || step > 0);
            } else {
                add_step<T>(left.blocks[step], right, step);
            }
        }
    }

    // Adds a product of two tiles over kSteps blocks of the summed axis.
    template <int kSteps, Major kLeft, class Left, Major kRight, class Right>
    __device__ void add(TileAt<kLeft, Left> left, TileAt<kRight, Right> right, bool accumulate = true) {
        using T = typename Left::Value;
        static_assert(kSame<T, typename Right::Value>);
        if (!kWgmma && !accumulate) *this = {};
#pragma unroll(kWgmma ? kSteps : 1)
        for (int step = 0; step < kSteps; ++step) {
            if constexpr (kWgmma) {
                ptx::wgmma<T, kLeft, kRight>(values, left.descriptor(step), right.descriptor(step),
                                             accumulate || step > 0);
            } else {
                add_step<T>(left.load(step, warp_in_group()), right, step);
            }
        }
    }

    // The same two for whole tiles.
    template <Major kRight, int kSteps, class T, class Tile>
    __device__ void add(const RowOperand<kSteps, T>& left, Tile& right, bool accumulate = true) {
        add(left, along<kRight>(right), accumulate);
    }

    template <Major kLeft, Major kRight, class Left, class Right>
    __device__ void add(Left& left, Right& right, bool accumulate = true) {
        add<Left::template kLen<kLeft> / kBlock>(along<kLeft>(left), along<kRight>(right), accumulate);
    }

    __device__ void pin() {
        if constexpr (kWgmma) ptx::pin(values);
    }

private:
    template <class T, class Right>
    __device__ void add_step(const Operand& left, Right right, int step) {
#pragma unroll
        for (int block = 0; block < kBlocks; ++block)
            add_product<T>(values + 8 * block, left, RightOperand::of(right.load(step, block)).pairs);
    }
};

// Begins a group of products. The arguments are the accumulators that it will add to.
template <class... Sums>
__device__ inline void begin_products(Sums&... sums) {
    (sums.pin(), ...);
    if constexpr (kWgmma) ptx::wgmma_fence();
}

// Closes a group of products.
__device__ inline void commit_products() {
    if constexpr (kWgmma) ptx::wgmma_commit();
}

// Waits for all groups but the newest kPending. The arguments are the accumulators that are then complete.
template <int kPending = 0, class... Sums>
__device__ inline void finish_products(Sums&... sums) {
    if constexpr (kWgmma) ptx::wgmma_wait<kPending>();
    (sums.pin(), ...);
}

// A barrier of the whole block. After it, products may read all that any thread has stored or has waited for.
__device__ inline void publish_tiles() {
    if constexpr (kWgmma) ptx::async_proxy_fence();
    __syncthreads();
}
