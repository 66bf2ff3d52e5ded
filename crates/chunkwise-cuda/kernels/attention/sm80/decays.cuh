// A prepare warp's pass over a decay per channel, which applies the gate to the raw values.
#pragma once
#include "attention/sm80/layout.cuh"

// The address of this lane's part of a block of `LogDecays`. It overwrites raw values that have already been read.
__device__ inline LogDecays& log_decays_at(PaddedTile<Decay, kKeyDim>& tile, int block) {
    return *reinterpret_cast<LogDecays*>(tile.block<f16>(block).at(addressed_row(), addressed_column()));
}

// A lane's values of a block of `log_decay`, in the order of `LogDecays`.
template <class T>
class RawDecays {
public:
    __device__ RawDecays(PaddedTile<T, kKeyDim>& tile, int block) {
        if constexpr (kSame<T, float>) {
            const float* first = tile.block(block).at(column_in_block(0), row_in_block(0));
#pragma unroll
            for (int i = 0; i < 8; ++i) wide_[i] = first[(i % 2 + i / 2 % 2 * 8) * tile.kStride + i / 4 * 8];
        } else {
            const RightOperand right = tile.block(block).load_right_transposed();
            narrow_ = {{right.pairs[0], right.pairs[1], right.pairs[2], right.pairs[3]}};
        }
    }

    __device__ float operator()(int i) const {
        if constexpr (kSame<T, float>) {
            return wide_[i];
        } else {
            return narrow_.at<T>(i);
        }
    }

private:
    float wide_[8];
    Operand narrow_;
};

// Writes `LogDecays` and the chunk's total decay to the stage. `gate(raw, bias)` returns a log-decay in units of
// `LogDecays::kUnit`. Returns whether the decay of every token is safely within the range that `Anchored` supports.
template <class AnyStage, class Gate>
__device__ inline bool gate_decays(AnyStage& stage, WarpMeta& meta, Gate gate) {
    const Operand all = LogDecays::selection(stage.chunk.extent.inputs, [](int, int) { return true; });
    const int lane = lane_index();
    float* total = &stage.total[lane / 4 + lane % 2 * 8];
    float least = 0.0f;
#pragma unroll 1
    for (int first = 0; first < kKeyBlocks; first += 2) {
        const RawDecays<Decay> raw[] = {{stage.gate, first}, {stage.gate, first + 1}};
        const Vector<float, 2> bias[] = {meta.bias[first][lane / 4], meta.bias[first + 1][lane / 4]};
        __syncwarp();
#pragma unroll
        for (int n = 0; n < 2; ++n) {
            const LogDecays logs = LogDecays::of([&](int i) { return gate(raw[n](i), bias[n].at[i / 4]); });
            log_decays_at(stage.gate, first + n) = logs;
            const float sum = logs.total(all);
            least = fminf(least, sum);
            if (lane % 4 < 2) total[kBlock * (first + n)] = ptx::exp2(sum);
        }
    }
    __syncwarp();
    return __all_sync(kFullWarp, least > kMinAnchoredLog2 + 1.0f);
}

template <class AnyStage>
__device__ inline bool find_decays(AnyStage& stage, WarpMeta& meta, const Gates& gates) {
    const float rate = stage.chunk.gate.rate;
    return with_gating(gates, [&](auto gating) {
        const float weight = gating.weight({rate, 0.0f}, kLog2E / LogDecays::kUnit);
        return gate_decays(stage, meta,
                           [&](float raw, float bias) { return weight * gating.curve(raw, {rate, bias}); });
    });
}
