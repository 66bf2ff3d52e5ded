// The decay's gate with its derivatives, for one kind of gate at a time.
#pragma once
#include "attention/levels.cuh"

// The log-decay's derivatives by the raw value, which is also that by the bias, and by a_log.
struct GateSlopes {
    float raw, a_log;
};

template <GateKind kKind>
struct Gating {
    static constexpr GateKind kGateKind = kKind;
    float lower_bound;

    __device__ float log2_decay(float raw, GateConstants gate) const {
        if constexpr (kKind == GateKind::kNone) {
            return larger(kLog2E * raw, kLeastLog2Decay);
        } else if constexpr (kKind == GateKind::kBounded) {
            return larger(kLog2E * lower_bound * Gates::sigmoid(gate.rate * (raw + gate.bias)), kLeastLog2Decay);
        } else {
            return larger(-gate.rate * softplus_base_2(kLog2E * (raw + gate.bias)), kLeastLog2Decay);
        }
    }

    // They are 0 where nothing survives the decay: the gradient is then rounding noise, and they may be infinite.
    __device__ GateSlopes slopes(float raw, GateConstants gate) const {
        const float decay = log2_decay(raw, gate), x = raw + gate.bias;
        GateSlopes slopes = {1.0f, 0.0f};
        if constexpr (kKind == GateKind::kBounded) {
            const float share = Gates::sigmoid(gate.rate * x), slope = lower_bound * gate.rate * share * (1.0f - share);
            slopes = {slope, slope == 0.0f ? 0.0f : slope * x};
        } else if constexpr (kKind == GateKind::kSoftplus) {
            slopes = {-gate.rate * Gates::sigmoid(x), decay == 0.0f ? 0.0f : kLn2 * decay};
        }
        return decay > kLeastLog2Decay ? slopes : GateSlopes{};
    }
};

// Calls `use` with the `Gating` that applies, so that a loop branches only once.
template <class Use>
__device__ inline void with_gating(const Gates& gates, Use use) {
    if (!gates.a_log.present()) {
        use(Gating<GateKind::kNone>{});
    } else if (gates.bounded) {
        use(Gating<GateKind::kBounded>{gates.lower_bound});
    } else {
        use(Gating<GateKind::kSoftplus>{});
    }
}
