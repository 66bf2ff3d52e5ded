// 16 x 16 blocks of a matrix, spread over a warp in the fragment layout of `mma.sync`.
//
// A lane holds eight values of a block, as four pairs: one in each 8 x 8 quarter, in the order top
// left, bottom left, top right, bottom right. An accumulator is a row of such blocks.
#pragma once
#include "common/tensor.cuh"
#include "config.cuh"
#include "ptx/convert.cuh"
#include "ptx/warp.cuh"
#include "tile/lanes.cuh"
#include "tile/mma.cuh"

constexpr int kBlock = 16;

// The value is hidden from the optimiser, which would otherwise keep every address derived from it in a register of its
// own.
__device__ inline int lane_index() { return ptx::opaque(threadIdx.x) % kWarpSize; }

// The shuffle tells the compiler that the value is warp-uniform. The whole warp must call it.
__device__ inline int warp_index() { return __shfl_sync(kFullWarp, threadIdx.x / kWarpSize, 0); }

// `condition ? a : b`, but never turned into a run-time index, which would move an array out of registers.
__device__ inline float chosen(bool condition, float a, float b) {
    const float hidden = __uint_as_float(ptx::opaque(__float_as_uint(a)));
    return condition ? hidden : b;
}

// Where value `i` of this lane's eight lies in its block.
__device__ inline int row_in_block(int i, int lane = lane_index()) { return lane / 4 + 8 * (i / 2 % 2); }
__device__ inline int column_in_block(int i, int lane = lane_index()) { return lane % 4 * 2 + i % 2 + 8 * (i / 4); }

// The position of the 16 bytes whose address this lane gives to `ldmatrix` or `stmatrix`.
__device__ inline int addressed_row() { return lane_index() % 16; }
__device__ inline int addressed_column() { return lane_index() / 16 * 8; }

// `ptx::store_matrices`, for any GPU.
template <ptx::Orientation kOrientation>
__device__ inline void store_quarters(void* row, const u32 (&pairs)[4]) {
    if constexpr (kArch >= 90) {
        ptx::store_matrices<kOrientation>(row, pairs);
    } else {
        const int lane = lane_index(), own = ptx::shared_address(row);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const u32 pair = kOrientation == ptx::Orientation::kTransposed ? ptx::transpose_matrix(pairs[i]) : pairs[i];
            const int distance = __shfl_sync(kFullWarp, own, 8 * i + lane / 4) - own;
            reinterpret_cast<u32*>(static_cast<u8*>(row) + distance)[lane % 4] = pair;
        }
        __syncwarp();
    }
}

// A block of 16-bit values, bf16 unless said otherwise: the left operand of a product.
struct Operand {
    u32 pairs[4];

    // Rounds `value(0)` to `value(7)`.
    template <class T = bf16, class Value>
    __device__ static Operand of(Value value) {
        Operand block;
#pragma unroll
        for (int i = 0; i < 4; ++i) block.pairs[i] = ptx::pack<T>(value(2 * i), value(2 * i + 1));
        return block;
    }

    // The same to f16, where what is too large becomes the largest finite value.
    template <class Value>
    __device__ static Operand finite_f16(Value value) {
        Operand block;
#pragma unroll
        for (int i = 0; i < 4; ++i) block.pairs[i] = ptx::pack_finite_f16(value(2 * i), value(2 * i + 1));
        return block;
    }

    template <class T = bf16>
    __device__ float at(int i) const {
        return i % 2 == 0 ? ptx::first_of<T>(pairs[i / 2]) : ptx::second_of<T>(pairs[i / 2]);
    }

    // The block of a tile that starts at `row` and `column`.
    template <class Tile>
    __device__ static Operand load(Tile& tile, int row, int column) {
        Operand block;
        ptx::load_matrices<ptx::Orientation::kAsStored>(block.pairs,
                                                        tile.at(row + addressed_row(), column + addressed_column()));
        return block;
    }

    template <class Tile>
    __device__ void store(Tile& tile, int row, int column) const {
        store_quarters<ptx::Orientation::kAsStored>(tile.at(row + addressed_row(), column + addressed_column()), pairs);
    }

    // The transpose of the block of a tile that starts at `row` and `column`.
    template <class Tile>
    __device__ static Operand load_transposed(Tile& tile, int row, int column) {
        Operand block;
        ptx::load_matrices<ptx::Orientation::kTransposed>(block.pairs, transposed_address(tile, row, column));
        return block;
    }

    template <class Tile>
    __device__ void store_transposed(Tile& tile, int row, int column) const {
        store_quarters<ptx::Orientation::kTransposed>(transposed_address(tile, row, column), pairs);
    }

    template <class Tile>
    __device__ static auto* transposed_address(Tile& tile, int row, int column) {
        return tile.at(row + lane_index() % 8 + lane_index() / 16 * 8, column + lane_index() / 8 % 2 * 8);
    }
};

// The elementwise product of two blocks of bf16, rounded once.
__device__ inline Operand times(const Operand& a, const Operand& b) {
    Operand product;
#pragma unroll
    for (int i = 0; i < 4; ++i) product.pairs[i] = ptx::fma_pairs<bf16>(a.pairs[i], b.pairs[i], 0);
    return product;
}

// The right operand of a product: the quarters of a block in the order top left, top right, bottom left,
// bottom right, where the summed axis runs along the columns.
struct RightOperand {
    u32 pairs[4];

    __device__ static RightOperand of(const Operand& block) {
        return {{block.pairs[0], block.pairs[2], block.pairs[1], block.pairs[3]}};
    }
};

// Adds a product of blocks to this lane's eight sums. `right` has its quarters in a `RightOperand`'s order.
template <class T = bf16>
__device__ inline void add_product(float* sums, const Operand& left, const u32 (&right)[4]) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
        add_narrow_product<T>(sums + 4 * half, left.pairs, right[2 * half], right[2 * half + 1]);
}

// A block of f32 sums.
struct BlockSum {
    float values[8] = {};

    __device__ float operator()(int i) const { return values[i]; }

    template <class T = bf16, class Right>
    __device__ void add(const Operand& left, const Right& right) {
        add_product<T>(values, left, right.pairs);
    }
};

// One number for each of kLen columns, ordered so that a lane gets its four of a block in one load.
template <int kLen>
struct ColumnFactors {
    struct OfBlock {
        Vector<float, 4> four;

        // The factor of value `i` of this lane's eight.
        __device__ float operator()(int i) const { return four.at[i / 4 * 2 + i % 2]; }
    };

    // All of a lane's, in registers.
    struct Own {
        OfBlock blocks[kLen / kBlock];

        __device__ OfBlock of_block(int block) const { return blocks[block]; }
    };

    OfBlock groups[kLen / kBlock][4];

    __device__ float& operator[](u32 column) {
        return groups[column / kBlock][column / 2 % 4].four.at[column / 8 % 2 * 2 + column % 2];
    }

    // The factor of this lane's top (0) or bottom (1) row, for a block whose rows are those columns.
    __device__ float& of_row(int block, int half, u32 lane = lane_index()) {
        return reinterpret_cast<float*>(groups[block])[lane / 8 * 4 + lane / 4 % 2 + 2 * half];
    }

    __device__ OfBlock of_block(int block, int lane = lane_index()) const { return groups[block][lane % 4]; }

    __device__ Own own(int lane = lane_index()) const {
        Own loaded;
#pragma unroll
        for (int block = 0; block < kLen / kBlock; ++block) loaded.blocks[block] = of_block(block, lane);
        return loaded;
    }
};

// The region of a tensor in global memory that corresponds to a warp's row of blocks.
struct Window {
    i64 offset;
    i64 row_stride, column_stride;
    int rows, columns;  // those that exist

    // Calls `use(value, element)` for each of this lane's values that exists.
    template <int kRank, int kCount, class Use>
    __device__ void for_each(const Tensor<kRank>& tensor, float (&values)[kCount], Use use) const {
        const int top = row_in_block(0), left = column_in_block(0);
        tensor.visit(0, [&](auto* data) {
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                if (top + 8 * half >= rows) break;
                auto* pair = data + offset + (top + 8 * half) * row_stride + left * column_stride;
#pragma unroll
                for (int step = 0; step < kCount / 4; ++step, pair += 8 * column_stride) {
                    if (8 * step < columns - left) use(values[4 * step + 2 * half], pair);
                    if (8 * step + 1 < columns - left) use(values[4 * step + 2 * half + 1], pair + column_stride);
                }
            }
        });
    }
};
