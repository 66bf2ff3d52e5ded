// A prepare warp's pass over the gate. It leaves a chunk's log-decays where the carried keys will be.
#pragma once
#include "attention/sm90_channels/layout.cuh"

// A lane's values of the gate for the block at `column` of the keys' subtile n, in the order of `LogDecays`.
class RawBlock {
public:
    __device__ RawBlock(GateTile& gate, const BlockColumn& blocks, u32 lane, u32 column, int n) {
        if constexpr (kSame<Decay, float>) {
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                const u32 token = lane % 4 * 2 + i % 2, channel = column % 2 * kBlock + i / 4 * 8 + lane / 4;
                const bf16* row = gate.subtile[column / 2 * 2 + n][token + i / 2 % 2 * 8];
                values_[i] = reinterpret_cast<const float*>(row)[channel ^ 4 * token];
            }
        } else {
            const Operand narrow = blocks.load<ptx::Orientation::kTransposed>(gate, n);
#pragma unroll
            for (int i = 0; i < 8; ++i) values_[i] = narrow.at<Decay>(i);
        }
    }

    __device__ float operator()(int i) const { return values_[i]; }

private:
    float values_[8];
};

// A pair of a selection that takes both of its tokens.
__device__ inline u32 all_tokens() { return ptx::pack<f16>(LogDecays::kUnit, LogDecays::kUnit); }

// The sums of the log-decays over a chunk's tokens, on the tensor cores.
class TotalDecay {
public:
    // Adds the block at `column` of subtile n. As a left operand, a block has its first 8 tokens in the top rows
    // and its first 8 channels in the left columns. The right operand sums those channels into column `2 * column`, and
    // the others into the next column.
    __device__ void add(const LogDecays& logs, int lane, int column, int n) {
        const u32 units = all_tokens();
        add_narrow_product<f16>(sums_[n], logs.pairs.at, lane / 4 == 2 * column ? units : 0,
                                lane / 4 == 2 * column + 1 ? units : 0);
    }

    // Stores the decays. Returns whether they are safely within the range that `Anchored` supports.
    __device__ bool store(ColumnFactors<kKeyDim>& total, int lane) const {
        float least = 0.0f;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const float sum = sums_[i / 2][i % 2] + sums_[i / 2][i % 2 + 2];
            least = fminf(least, sum);
            total.groups[lane % 4 + i / 2 * kColumnsOfBlocks][lane / 8].four.at[i % 2 * 2 + lane / 4 % 2] =
                ptx::exp2(sum);
        }
        __syncwarp();
        return __all_sync(kFullWarp, least > kMinAnchoredLog2 + 1.0f);
    }

private:
    float sums_[2][4] = {};
};

// Applies the gate to the stage's raw values, and stores the log-decays and the chunk's total decay. Tokens past the
// chunk's end get no decay. Returns whether the decay is mild.
__device__ inline bool apply_gate(const Gates& gates, Stage stage, const BlockColumn& blocks, int inputs) {
    const float rate = stage.meta.chunk.gate.rate;
    const int lane = lane_index();
    u32 masks[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const int kept = inputs - (lane % 4 * 2 + 8 * half);
        masks[half] = kept > 1 ? ~0u : kept == 1 ? 0xffffu : 0;
    }
    TotalDecay total;
    with_gating(gates, [&](auto gating) {
        const float weight = gating.weight({rate, 0.0f}, kLog2E / LogDecays::kUnit);
#pragma unroll 1
        for (u32 column = 0; column < kColumnsOfBlocks; ++column) {
            const BlockColumn at = blocks[column];
            const RawBlock raw[] = {{stage.tiles.gate, at, u32(lane), column, 0},
                                    {stage.tiles.gate, at, u32(lane), column, 1}};
            const Vector<float, 4> bias = stage.meta.bias[column][lane / 4];
            __syncwarp();
#pragma unroll
            for (int n = 0; n < 2; ++n) {
                LogDecays logs = LogDecays::of(
                    [&](int i) { return weight * gating.curve(raw[n](i), {rate, bias.at[2 * n + i / 4]}); });
#pragma unroll
                for (int i = 0; i < 4; ++i) logs.pairs.at[i] &= masks[i % 2];
                at.own(stage.tiles.made.carried, n) = logs.pairs;
                total.add(logs, lane, column, n);
            }
        }
    });
    return total.store(stage.meta.total, lane);
}

// The matrix that sums the log-decays of the tokens j for which `takes(i, j)`, for each token i.
template <class Takes>
__device__ inline Operand token_selection(Takes takes) {
    // The shuffles hide from ptxas that pairs are constant or equal. It would build the operand anew for each product.
    const int lane = lane_index(), left = lane % 4 * 2;
    const int rows[] = {__shfl_sync(kFullWarp, lane / 4, lane), __shfl_sync(kFullWarp, lane / 4 + 8, lane)};
    return Operand::of<f16>(
        [&](int i) { return takes(rows[i / 2 % 2], left + i % 2 + i / 4 * 8) ? LogDecays::kUnit : 0.0f; });
}
