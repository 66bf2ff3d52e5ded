// A warp's two passes over the gate: from its raw values to the decays, and back to its gradient.
#pragma once
#include "attention/backward/gradients/channels/warp.cuh"
#include "attention/common/anchored.cuh"
#include "attention/common/gate.cuh"

// An inclusive suffix sum along each row, from the last block to the first.
class SuffixSums {
public:
    __device__ void accumulate(float* values) {
#pragma unroll
        for (int step = 3; step >= 0; --step) {
            float *pair = values + 2 * step, &total = totals_.at[step % 2];
            const float own = pair[0] + pair[1], neighbour = __shfl_xor_sync(kFullWarp, own, 1);
            const float others = __shfl_xor_sync(kFullWarp, own + neighbour, 2);
            pair[1] += fmaf(neighbour, precedes_neighbour_, fmaf(others, precedes_others_, total));
            pair[0] += pair[1];
            total += own + neighbour + others;
        }
    }

private:
    ChannelPair totals_ = {};
    float precedes_neighbour_ = quad_lane() % 2 == 0, precedes_others_ = quad_lane() / 2 == 0;
};

class ChannelGate {
public:
    __device__ ChannelGate(const Params& params, Shared& shared, GateTile& tile, int inputs)
        : params_(params), shared_(shared), tile_(tile), inputs_(inputs) {}

    __device__ void find_decays(ChunkDecays& decays) const {
        TileSums values{Unset()};
        read(values);
        with_own_gating([&](auto gating, const GateConstants* constants) {
            const float weight = gating.weight(constants[0], kLog2E / LogDecays::kUnit);
            values.for_each([&](float& x, int, int i) { x = weight * gating.curve(x, constants[row_of_value(i)]); });
        });
        clear_padding(values);
        // The prefix sums are products with a triangle of ones, as in the first step of the backward pass.
        const int lead = row_in_block(0) - column_in_block(0);
        const u32 ones = ptx::pack<f16>(LogDecays::kUnit, LogDecays::kUnit);
        const u32 triangle = lead > 0 ? ones : lead == 0 ? ones & 0xffff : 0;
        float earlier[4] = {};
#pragma unroll
        for (int block = 0; block < kTileBlocks; ++block) {
            const Operand logs = Operand::finite_f16([&](int i) { return values(block, i); });
            float* through = &decays.through(block, 0);
#pragma unroll
            for (int i = 0; i < 8; ++i) through[i] = earlier[i % 4];
            add_product<f16>(through, logs, {triangle, 0, ones, triangle});
            add_narrow_product<f16>(earlier, logs.pairs, ones, ones);
        }
        decays.last = {{earlier[0], earlier[2]}};
    }

    // Sums the `steps` into the log-decay's gradient, takes that through the gate, and leaves it in the gate's place.
    // Returns this lane's parts of the gradients of a_log and of the bias, for each of its channels.
    __device__ Vector<GateGradients, 2> store_gradient(TileSums& steps, bool may_be_clamped) const {
        TileSums raw{Unset()};
        read(raw);
        SuffixSums sums;
#pragma unroll
        for (int block = kTileBlocks - 1; block >= 0; --block) sums.accumulate(&steps(block, 0));
        clear_padding(steps);
        if (may_be_clamped) {
            with_own_gating([&](auto gating, const GateConstants* constants) {
                steps.for_each([&](float& gradient, int block, int i) {
                    gradient = gating.kept(gradient, raw(block, i), constants[row_of_value(i)]);
                });
            });
        }
        Vector<GateGradients, 2> totals = {};
        with_own_gating([&](auto gating, const GateConstants* constants) {
            steps.for_each([&](float& gradient, int block, int i) {
                const GateGradients own = gating.kept_gradients(gradient, raw(block, i), constants[row_of_value(i)]);
                totals.at[row_of_value(i)] += own;
                gradient = own.raw;
            });
        });
        if (GateTile::is_wide(params_)) {
            steps.for_each([&](float gradient, int block, int i) { wide_at(block, i) = gradient; });
        } else {
            steps.rounded().store<Major::kOuter>(tile_.halves[0]);
        }
        return totals;
    }

private:
    // Calls `use(gating, the constants of the lane's two channels)`.
    template <class Use>
    __device__ void with_own_gating(Use use) const {
        const GateConstants constants[] = {shared_.constants[own_channel(0)], shared_.constants[own_channel(1)]};
        with_gating(params_.problem.gates, [&](auto gating) { use(gating, constants); });
    }

    // Where value `i` of a block lies in a gate of f32.
    __device__ float& wide_at(int block, int i) const {
        const u32 down = kBlock * block + i / 4 * 8;
        return tile_.wide_at(column_in_block(i % 2),
                             own_channel(row_of_value(i)) % kTileColumns)[down * kTileColumns / 2];
    }

    __device__ void read(TileSums& raw) const {
        if (GateTile::is_wide(params_)) {
            raw.for_each([&](float& value, int block, int i) { value = wide_at(block, i); });
        } else {
            const auto narrow = TileOperand::load<Major::kOuter>(tile_.halves[0]);
            raw.for_each([&](float& value, int block, int i) { value = narrow.blocks[block].at(i); });
        }
    }

    // Zeroes the values past the chunk's end.
    __device__ void clear_padding(TileSums& values) const {
        if (inputs_ == kChunkLen) return;
        const int end = inputs_ - column_in_block(0);
        values.for_each(
            [&](float& value, int block, int i) { value = kBlock * block + i / 4 * 8 + i % 2 < end ? value : 0.0f; });
        // This keeps the branch, which the compiler would replace by a selection for every chunk.
        ptx::pin(values.values);
    }

    const Params& params_;
    Shared& shared_;
    GateTile& tile_;
    int inputs_;
};
