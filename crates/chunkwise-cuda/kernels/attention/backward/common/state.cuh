// A warpgroup's tile of the value columns of a state, or of its gradient, in registers. All matrices are transposed,
// with value columns down the rows, so each product takes its left operand from the previous one's accumulators.
#pragma once
#include "attention/backward/common/record.cuh"

struct State {
    TileSums tiles[kKeyTiles];

    __device__ void pin() {
#pragma unroll
        for (TileSums& tile : tiles) tile.pin();
    }

    // Starts adding `left x right`.
    __device__ void add(const TileOperand& left, Tile* right) {
#pragma unroll
        for (int tile = 0; tile < kKeyTiles; ++tile) tiles[tile].add<Major::kOuter>(left, right[tile]);
    }

    // Multiplies by `factor(block of channels, i)`.
    template <class Factor>
    __device__ void decay(Factor factor) {
#pragma unroll
        for (int tile = 0; tile < kKeyTiles; ++tile) {
            tiles[tile].for_each(
                [&](float& value, int block, int i) { value *= factor(kTileBlocks * tile + block, i); });
        }
    }

    // Calls `use(value, element)` for each value that the tensor has.
    template <class Use>
    __device__ void for_each(const Problem& problem, const Tensor<4>& tensor, i64 sequence, int head, int value_tile,
                             Use use) {
        if (!tensor.present()) return;
        const int column = kTileColumns * value_tile + kBlock * warp_in_group();
        // The loop stays rolled to keep the code short. Registers cannot be indexed at run time, so each iteration
        // rotates the array by one tile.
#pragma unroll 1
        for (int first = 0; first < kKeyTiles * kTileColumns; first += kTileColumns) {
            const Window window = {tensor.offset(sequence, head, first, column), tensor.stride[3], tensor.stride[2],
                                   problem.value_dim - column, problem.key_dim - first};
            TileSums tile = tiles[0];
            window.for_each(tensor, tile.values, use);
#pragma unroll
            for (int i = 1; i < kKeyTiles; ++i) tiles[i - 1] = tiles[i];
            tiles[kKeyTiles - 1] = tile;
        }
    }

    // The registers hold the state in `unit`.
    __device__ void load(const Problem& problem, const Tensor<4>& tensor, i64 sequence, int head, int value_tile,
                         float unit) {
        for_each(problem, tensor, sequence, head, value_tile, [&](float& value, auto* element) {
            value = kScaled ? ptx::to_float(*element) * inverse_of(unit) : ptx::to_float(*element);
        });
    }

    __device__ void store(const Problem& problem, const Tensor<4>& tensor, i64 sequence, int head, int value_tile,
                          float unit) {
        for_each(problem, tensor, sequence, head, value_tile,
                 [&](float value, auto* element) { store_rounded(element, kScaled ? value * unit : value); });
    }

    // Calls `use(four values, vector)` for this thread's part of a checkpoint.
    template <class Use>
    __device__ void for_each_in_checkpoint(const Params& params, int checkpoint, int head, int value_tile, Use use) {
        constexpr int kQuads = 2 * kTileBlocks;
        const u32 index = params.place_of(checkpoint, head) * tiles_of(params.problem.value_dim) + value_tile;
        auto* quads = reinterpret_cast<Vector<float, 4>*>(params.lists.checkpoints) +
                      (i64(index) * kKeyTiles * kQuads * kWarpgroupSize + thread_index() % kWarpgroupSize);
#pragma unroll
        for (int quad = 0; quad < kKeyTiles * kQuads; ++quad)
            use(tiles[quad / kQuads].values + quad % kQuads * 4, quads[quad * kWarpgroupSize]);
    }

    __device__ void load_checkpoint(const Params& params, int checkpoint, int head, int value_tile) {
        for_each_in_checkpoint(params, checkpoint, head, value_tile, [](float* values, Vector<float, 4> four) {
#pragma unroll
            for (int i = 0; i < 4; ++i) values[i] = four.at[i];
        });
    }

    __device__ void store_checkpoint(const Params& params, int checkpoint, int head, int value_tile) {
        for_each_in_checkpoint(params, checkpoint, head, value_tile, [](float* values, Vector<float, 4>& four) {
            four = {{values[0], values[1], values[2], values[3]}};
        });
    }
};

// The scalar work of one step of a scan, which applies a chunk's `ScanFactors`.
template <Direction kDirection>
struct StepFactors {
    const ScanFactors& factors;

    __device__ float decay() const { return kScaled ? scales().decay : factors.decay; }

    // The factors that `add_values` and `start_writes` take. A caller may load them into registers first.
    __device__ const TokenFactors& on_products() const {
        return kDirection == kForward ? factors.k_read : factors.carry;
    }
    __device__ const TokenFactors& on_writes() const { return kDirection == kForward ? factors.carry : factors.k_read; }

    // Turns the product of the keys with the state into what T multiplies. `value(block, i)` is v, or A^T do.
    template <class Value, class Factors>
    __device__ void add_values(TileSums& sums, Value value, const Factors& keys) const {
        const float on_state = scales().state, on_values = scales().values;
        sums.for_each([&](float& sum, int block, int i) {
            const float factor = keys.of_block(block)(i);
            sum = kScaled ? fmaf(sum, factor * on_state, value(block, i) * on_values)
                          : fmaf(sum, factor, value(block, i));
        });
    }

    // That `add_values` in a reverse step.
    __device__ void add_pairs(TileSums& sums, Tile& d_out, Tile& a) const {
        TileSums pairs{Unset()};
        begin_products();
        pairs.add<Major::kOuter, Major::kOuter>(d_out, a, false);
        commit_products();
        finish_products(pairs);
        add_values(sums, pairs, on_products());
    }

    // Starts adding the product of do with the queries to the state's gradient.
    __device__ void start_reads(State& state, Tile& d_out, Tile* q) const {
        const TileOperand left = read(TileOperand::load<Major::kOuter>(d_out), factors.q_read);
        begin_products(state);
        state.add(left, q);
        commit_products();
    }

    // Multiplies by T, which is stored without its unit diagonal: that term is the unrounded value that the
    // accumulators already hold.
    __device__ void solve(TileSums& sums, Tile& t, Tile& t_low) const {
        constexpr Major kSummed = kDirection == kReverse ? Major::kOuter : Major::kInner;
        const auto value = [&](int block, int i) {
            return kScaled ? sums(block, i) * factors.beta.of_block(block)(i) : sums(block, i);
        };
        const TileOperand high = TileOperand::of(value);
        if (factors.beta_above_one) {
            // Where beta is above 1, the recurrence hardly damps rounding errors. So add the cross terms with the low
            // parts of both operands.
            const TileOperand low =
                TileOperand::of([&](int block, int i) { return value(block, i) - high.blocks[block].at<Input>(i); });
            begin_products(sums);
            sums.add<kSummed>(low, t);
            sums.add<kSummed>(high, t_low);
            commit_products();
            finish_products(sums);
        }
        begin_products(sums);
        sums.add<kSummed>(high, t);
        commit_products();
        finish_products(sums);
    }

    // Starts adding the product of W or dv with the keys to the state.
    template <class Factors>
    __device__ void start_writes(State& state, const TileSums& sums, Tile* keys, const Factors& on_keys) const {
        const float scale = scales().written;
        const TileOperand written = TileOperand::of([&](int block, int i) {
            const float factor = on_keys.of_block(block)(i);
            return sums(block, i) * (kScaled ? factor * factors.beta.of_block(block)(i) * scale : factor);
        });
        begin_products(state);
        state.add(written, keys);
        commit_products();
    }

    // do, as it multiplies the queries.
    template <class Factors>
    __device__ TileOperand read(const TileOperand& d_out, const Factors& q_read) const {
        const float scale = scales().read;
        return TileOperand::of([&](int block, int i) {
            const float factor = q_read.of_block(block)(i);
            return d_out.blocks[block].at<Input>(i) * (kScaled ? factor * scale : factor);
        });
    }

private:
    __device__ const StepScales& scales() const { return factors.scales[kDirection]; }
};

__device__ inline const StepScales& scales_of(const Params& params, Direction direction, u32 slot, int head) {
    return params.records[params.place_of(slot, head)].factors.scales[direction];
}
