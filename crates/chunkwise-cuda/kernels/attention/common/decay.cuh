// A chunk's gates where they have one value for each token, and the factors that follow from them.
#pragma once
#include "attention/common/gate.cuh"
#include "attention/common/updates.cuh"
#include "tile/block.cuh"

// Reads one gate of one head for a chunk of kLen tokens. A whole warp runs it, and each lane has kOwn neighbouring
// tokens. A chunk that is shorter than the warp is repeated in the further lanes.
template <int kLen, int kUpdates = 1>
class GateReader {
public:
    static constexpr int kOwn = ceil_div(kLen, kWarpSize), kLanes = kLen / kOwn;
    using Values = Vector<float, kOwn>;

    __device__ static int token(int i = 0) { return kOwn * (lane_index() % kLanes) + i; }

    // Starts the loads for the `inputs` tokens from `first` on.
    __device__ void fetch(const Tensor<4>& tensor, int row, int first, int head, int inputs) {
        if (!tensor.present() || inputs == 0) return;
        const i64 start = tensor.offset(u32(row), 0, u32(head));
        // The hidden index keeps the arithmetic in both branches, so that ptxas does not predicate them. A load that is
        // predicated off would still wait for the other branch's load into the same register.
        const auto load = [&](auto* first_token) {
#pragma unroll
            for (int i = 0; i < kOwn; ++i) {
                const TokenUpdate<kUpdates> update = {u32(first + smaller(int(ptx::opaque(token(i))), inputs - 1))};
                raw_[i] = first_token[update.offset(tensor.stride[1], tensor.stride[3])];
            }
        };
        if (tensor.dtype == DType::kF32) {
            load(tensor.at<u32>(start));
        } else {
            load(tensor.at<u16>(start));
        }
    }

    // Beta, which is 1 without the delta rule, and 0 past the chunk's end.
    __device__ Values betas(const Gates& gates, int inputs, bool delta_rule) const {
        Values betas;
#pragma unroll
        for (int i = 0; i < kOwn; ++i)
            betas.at[i] = chosen(token(i) < inputs, delta_rule ? gates.beta_of(decode(gates.beta, i)) : 1.0f, 0.0f);
        return betas;
    }

    // The base-2 log-decay from the chunk's start through each token. No sum involves a later token. `first` is
    // as in `fetch`, and matters only with several updates a token.
    template <Accuracy kAccuracy = Accuracy::kFast>
    __device__ Values log2_decays(const Gates& gates, GateConstants constants, int inputs, u32 first = 0) const {
        Values own;
        with_gating<kAccuracy>(gates, [&](auto gating) {
#pragma unroll
            for (int i = 0; i < kOwn; ++i) {
                own.at[i] =
                    chosen(decays(i, inputs, first), gating.log2_decay(decode(gates.log_decay, i), constants), 0.0f);
            }
        });
        return running_sums(own);
    }

    // The same with Mamba-2's limits on dt. `scales` gets the factor on each token's values, or 0 past the chunk's end.
    __device__ Values limited_log2_decays(const Gates& gates, GateConstants constants, int inputs, Values& scales,
                                          u32 first = 0) const {
        return running_sums(own_log2_decays(gates, constants, inputs, scales, first));
    }

    // Those of the single tokens.
    __device__ Values own_log2_decays(const Gates& gates, GateConstants constants, int inputs, Values& scales,
                                      u32 first) const {
        Values own;
        with_gating(gates, [&](auto gating) {
#pragma unroll
            for (int i = 0; i < kOwn; ++i) {
                float curve = gating.curve(decode(gates.log_decay, i), constants);
                if constexpr (gating.kHasDt) curve = clamped(curve, kLog2E * gates.min_dt, kLog2E * gates.max_dt);
                own.at[i] = decays(i, inputs, first) ? larger(gating.weight(constants) * curve, kMinLog2Decay) : 0.0f;
                scales.at[i] = token(i) >= inputs ? 0.0f : gates.scales_values ? kLn2 * curve : 1.0f;
            }
        });
        return own;
    }

private:
    __device__ float decode(const Tensor<4>& tensor, int i) const {
        if (tensor.dtype == DType::kF16) return ptx::to_float(f16{u16(raw_[i])});
        return __uint_as_float(raw_[i] << (tensor.dtype == DType::kF32 ? 0 : 16));
    }

    __device__ static bool decays(int i, int inputs, u32 first) {
        return token(i) < inputs && TokenUpdate<kUpdates>{first + token(i)}.is_first();
    }

    __device__ static Values running_sums(Values own) {
        static_assert(kOwn == 1 || kLen == 2 * kWarpSize);
        if constexpr (kOwn == 1) {
            return {{prefix_sum<kLanes>(own.at[0])}};
        } else {
            const float first = sum_of_earlier_lanes(own.at[0] + own.at[1]) + own.at[0];
            return {{first, first + own.at[1]}};
        }
    }

    u32 raw_[kOwn] = {};  // the elements' bits, or 0 for an absent tensor
};

// A decay in two parts, for a state that must keep f32's accuracy. The rounding error of one number near 1 would be the
// same in every step of a slow decay, and would add up.
struct alignas(8) ExactDecay {
    float high, low;

    __device__ static ExactDecay of(float log2_decay) {
        const float x = kLn2 * log2_decay;
        if (!(fabsf(x) < 0.125f)) return {ptx::exp2(log2_decay), 0.0f};
        return {1.0f, x * fmaf(x, fmaf(x, fmaf(x, fmaf(x, 1.0f / 120, 1.0f / 24), 1.0f / 6), 0.5f), 1.0f)};
    }
};

// The products use q and k as loaded, and these factors of a token are applied to their results. A "norm" is the factor
// that normalises a raw q or k.
struct DecayFactors {
    float from_start;  // the decay from the chunk's start through the token
    float q_read;      // the scale, times q's norm, times `from_start`
    float k_read;      // minus k's norm, times `from_start`
    float carry;       // beta, times k's norm, times the decay from after the token to the chunk's end

    // `q_norm` includes the scale. `through` and `last` are base-2 log-decays from the chunk's start.
    __device__ static DecayFactors of(float q_norm, float k_norm, float beta, float through, float last) {
        const float from_start = ptx::exp2(through);
        return {from_start, q_norm * from_start, -k_norm * from_start, beta * k_norm * ptx::exp2(last - through)};
    }
};
