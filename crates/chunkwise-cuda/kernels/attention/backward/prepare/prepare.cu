// The first step of the backward pass: each chunk's `Record`, which depends on no state. `problem.cuh` has the
// mathematics.
//
// Grid: one block of four warps per (slot, key head, up to kHeads of its value heads), which share the products of q
// and k. Each warp has one row of blocks of A and T. One more block comes first, and runs `schedule.cuh`.
//
// Options: kPerChannel; kRoundsKeys, for q and k in f32.
#include "attention/backward/prepare/largest.cuh"
#include "attention/backward/prepare/pairs.cuh"
#include "attention/backward/prepare/schedule.cuh"
#include "attention/common/decay.cuh"
#include "attention/common/solve.cuh"
#include "common/launch.cuh"

static_assert(kWarps == kTileBlocks && kHeads <= kWarps);

struct HeadGates {
    TokenFactors log2_decay, beta;
    bool beta_above_one;
};

struct Shared {
    PairTiles tiles;
    InverseScratch::Diagonal diagonal[kTileBlocks];
    InverseScratch::Below below;
    HeadGates gates[kHeads];
    TokenFactors q_norm, k_norm, own;
    TokenFactors q_length, k_length;  // with f16 inputs: after the norms and the scale
    LargestValues largest[kHeads];    // with f16 inputs
    u32 first_place, heads, inputs;   // kept here to spare registers
};
static_assert(sizeof(Shared) <= kSharedBytes && sizeof(Scheduling) <= kSharedBytes);

// By one warp, with two tokens a lane.
__device__ inline void read_gates(const Params& params, const Chunk& chunk, int head, HeadGates& target) {
    const Gates& gates = params.problem.gates;
    GateReader<kChunkLen> decay, beta;
    if (!kPerChannel) decay.fetch(gates.log_decay, chunk.row, chunk.token, head, chunk.inputs);
    beta.fetch(gates.beta, chunk.row, chunk.token, head, chunk.inputs);
    const auto through = decay.log2_decays(gates, gates.constants(head, 0), kPerChannel ? 0 : chunk.inputs);
    const auto betas = beta.betas(gates, kChunkLen, params.delta_rule());
#pragma unroll
    for (int i = 0; i < 2; ++i) {
        target.log2_decay[decay.token(i)] = through.at[i];
        target.beta[beta.token(i)] = kScaled && fabsf(betas.at[i]) < kMinBeta ? kMinBeta : betas.at[i];
    }
    const bool beta_above_one = __any_sync(kFullWarp, betas.at[0] > 1.0f || betas.at[1] > 1.0f);
    if (lane_index() == 0) target.beta_above_one = beta_above_one;
}

__device__ inline void find_norms(const Params& params, const Chunk& chunk, const PairProducts& own, int warp,
                                  Shared& shared) {
    if (lane_index() % 4 != lane_index() / 8) return;
    const bool second = row_in_block(0) % 2;
#pragma unroll
    for (int i = 0; i < 8; i += 6) {
        const auto diagonal = [&](const BlockSum& sum) {
            const float left = sum(i), right = sum(i + 1);
            return second ? right : left;
        };
        const int token = kBlock * warp + row_in_block(i);
        shared.q_norm[token] = token < chunk.inputs ? params.problem.norm_factor(diagonal(own.queries)) : 0.0f;
        shared.k_norm[token] = token < chunk.inputs ? params.problem.norm_factor(diagonal(own.kkt)) : 0.0f;
        shared.own[token] = diagonal(own.scores);
        if constexpr (kScaled) {
            const auto length = [&](float squares) {
                return squares > 0.0f ? squares * ptx::reciprocal_sqrt(squares) : 0.0f;
            };
            shared.q_length[token] = length(diagonal(own.queries)) * shared.q_norm[token] * fabsf(params.problem.scale);
            shared.k_length[token] = length(diagonal(own.kkt)) * shared.k_norm[token];
        }
    }
}

// The largest of a number for each token, none of which is negative. The whole warp calls this.
__device__ inline float largest_of(TokenFactors& numbers) {
    return largest_of_lanes(fmaxf(numbers[lane_index()], numbers[kWarpSize + lane_index()]));
}

// No element of A, without beta, is above the product of the longest q and k.
__device__ inline float unit_of_a(Shared& shared) {
    return unit_for(largest_of(shared.q_length) * largest_of(shared.k_length));
}

__device__ inline DecayFactors factors_of(const Params& params, Shared& shared, HeadGates& gates, int token) {
    auto factors =
        DecayFactors::of(params.problem.scale * shared.q_norm[token], shared.k_norm[token],
                         kScaled ? 1.0f : gates.beta[token], gates.log2_decay[token], gates.log2_decay[kChunkLen - 1]);
    // The norm of a vector of zeros is large and multiplies nothing, so it must not decide a unit.
    if (kScaled && shared.q_length[token] == 0.0f) factors.q_read = 0.0f;
    if (kScaled && shared.k_length[token] == 0.0f) factors.k_read = factors.carry = 0.0f;
    return factors;
}

// With f16 inputs, one warp stores the `Bounds` of each direction. `value` is the largest magnitude in v or in do.
__device__ inline void store_bounds(const Params& params, Shared& shared, HeadGates& gates, Direction direction,
                                    float value, Bounds& bounds) {
    const bool is_forward = direction == kForward;
    float weights = 0.0f, decayed = 0.0f, factor = 0.0f;
#pragma unroll
    for (int first = 0; first < kChunkLen; first += kWarpSize) {
        const u32 token = first + lane_index();
        const DecayFactors factors = factors_of(params, shared, gates, token);
        const float through = gates.log2_decay[token], last = gates.log2_decay[kChunkLen - 1];
        const float weight = token >= shared.inputs ? 0.0f : is_forward ? fabsf(gates.beta[token]) : 1.0f;
        weights += weight;
        decayed += weight * ptx::exp2(is_forward ? last - through : through);
        const bool has_key = factors.carry != 0.0f || (params.delta_rule() && factors.k_read != 0.0f);
        const float write = has_key ? weight * shared.k_norm[token] : 0.0f;
        factor = fmaxf(factor, is_forward ? write : fabsf(factors.q_read));
    }
    weights = sum_lanes(weights), decayed = sum_lanes(decayed), factor = largest_of_lanes(factor);
    const float length = largest_of(is_forward ? shared.k_length : shared.q_length), a_unit = unit_of_a(shared);
    if (lane_index() > 0) return;
    bounds.values[direction] = value;
    bounds.growth[direction] = weights * (value * length);
    bounds.carried[direction] = decayed * (value * length);
    if (is_forward) {
        bounds.k = length, bounds.write = factor;
    } else {
        bounds.a_unit = a_unit, bounds.q_read = factor;
    }
}

__device__ inline void store_factors(const Params& params, Shared& shared, HeadGates& gates, int token,
                                     Record& record) {
    const float q_norm = shared.q_norm[token], k_norm = shared.k_norm[token], beta = gates.beta[token];
    const float through = gates.log2_decay[token];
    const DecayFactors factors = factors_of(params, shared, gates, token);
    if constexpr (kScaled) record.factors.beta[token] = beta;
    record.factors.q_read[token] = factors.q_read;
    record.factors.k_read[token] = params.delta_rule() ? factors.k_read : 0.0f;
    record.factors.carry[token] = factors.carry;
    record.meta.log2_decay[token] = through;
    record.meta.q_norm[token] = q_norm;
    record.meta.k_norm[token] = k_norm;
    record.meta.write[token] = (fabsf(beta) < kMinBeta ? kMinBeta : beta) * k_norm;
    record.meta.own[token] = shared.own[token];
    if (token == kChunkLen - 1) {
        record.factors.decay = factors.from_start;
        record.factors.beta_above_one = gates.beta_above_one;
    }
}

__device__ inline bool inverts_quickly(const Params& params, const HeadGates& gates) {
    return !kScaled && params.problem.normalize && !gates.beta_above_one;
}

// Stores this warp's row of A, and leaves that of N in shared memory. In the quick form it inverts the diagonal block.
__device__ inline void weigh(const Params& params, Shared& shared, HeadGates& gates, const Pairs& pairs, int warp,
                             Record& record) {
    float q_norm[2], k_norm[2], to[2];
    const float scale = kScaled ? params.problem.scale * inverse_of(unit_of_a(shared)) : params.problem.scale;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const int token = kBlock * warp + row_in_block(2 * half);
        q_norm[half] = scale * shared.q_norm[token];
        k_norm[half] = -shared.k_norm[token];
        to[half] = gates.log2_decay[token];
    }
    const auto weights_of = [&](int block) {
        const auto from = gates.log2_decay.of_block(block), beta = gates.beta.of_block(block);
        const auto norm = shared.k_norm.of_block(block);
        BlockSum weights;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            weights.values[i] =
                (kScaled ? norm(i) : beta(i) * norm(i)) * (kPerChannel ? 1.0f : ptx::exp2(to[i / 2 % 2] - from(i)));
        }
        return weights;
    };
    // With f16 inputs, only N has beta.
    const auto with_beta = [&](float x, int block, int i) { return kScaled ? x * gates.beta.of_block(block)(i) : x; };
#pragma unroll
    for (int block = 0; block < kTileBlocks - 1; ++block) {
        if (block >= warp) break;
        const BlockSum weights = weights_of(block);
        record.a.at(warp, block).store(Operand::of<Input>([&](int i) {
            return pairs.scores[block](i) * weights(i) * q_norm[i / 2 % 2];
        }));
        const auto kkt = [&](int i) {
            return with_beta(pairs.kkt[block](i) * weights(i) * k_norm[i / 2 % 2], block, i);
        };
        if (inverts_quickly(params, gates)) {
            shared.below.at(warp, block).store(SplitOperand::of(kkt, true), true);
        } else {
            shared.below.at(warp, block).store(SplitOperand::of(kkt));
        }
    }
    const BlockSum weights = weights_of(warp);
    record.a.at(warp, warp).store(Operand::of<Input>([&](int i) {
        return column_in_block(i) <= row_in_block(i) ? pairs.own.scores(i) * weights(i) * q_norm[i / 2 % 2] : 0.0f;
    }));
    const auto kkt = [&](int i) { return with_beta(pairs.own.kkt(i) * weights(i) * k_norm[i / 2 % 2], warp, i); };
    if (inverts_quickly(params, gates)) return shared.diagonal[warp].set_inverse_quickly(Operand::of<f16>(kkt));
    shared.diagonal[warp].set(kkt);
}

// Stores this warp's row of T.
__device__ inline void invert(const Params& params, Shared& shared, HeadGates& gates, int warp, Record& record) {
    const bool quick = inverts_quickly(params, gates);
    if (!quick) shared.diagonal[warp].invert();
    __syncthreads();
    const auto store_high = [&](int column, const Operand& block) { record.t.at(warp, column).store(block); };
    if (quick) return invert_row_quickly(warp, shared.diagonal, shared.below, lane_index(), store_high);
    invert_row(warp, shared.diagonal, shared.below, lane_index(), [&](int column, const SplitOperand& block) {
        SplitOperand parts = block;
        if constexpr (kScaled) {
            const auto beta = gates.beta.of_block(column);
            const auto value = [&](int i) { return (block.high.at(i) + block.low.at(i)) * ptx::reciprocal(beta(i)); };
            parts.high = Operand::of<f16>(value);
            parts.low = Operand::of<f16>([&](int i) { return value(i) - parts.high.at<f16>(i); });
        }
        store_high(column, parts.high);
        if (gates.beta_above_one) record.t_low.at(warp, column).store(parts.low);
    });
}

extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks)
    attention_backward_prepare(const __grid_constant__ Params params) {
    follow_earlier_kernels();
    if (blockIdx.x == 0) return ptx::shared_memory<Scheduling>().run(params);
    Shared& shared = ptx::shared_memory<Shared>();
    const u32 group = params.problem.group, per_group = ceil_div<u32>(group, kHeads);
    const u32 per_slot = params.problem.value_heads / group * per_group;
    const u32 slot = (blockIdx.x - 1) / per_slot, task = (blockIdx.x - 1) % per_slot,
              within = task % per_group * kHeads;
    const int first_head = task / per_group * group + within, heads = smaller<u32>(group - within, kHeads);
    const Chunk chunk = params.chunk_in(slot);
    if (chunk.inputs == 0) return;
    // Lower rows of the triangle are more work, so the assignment rotates by block to balance the SM's four warp
    // schedulers.
    const int warp = (warp_index() + blockIdx.x) % kWarps;
    Pairs pairs(params, chunk, slot, first_head, warp);
    pairs.request(shared.tiles, 0);
    if (threadIdx.x == 0) {
        shared.first_place = params.place_of(slot, first_head);
        shared.heads = heads;
        shared.inputs = chunk.inputs;
    }
    if (warp < heads) read_gates(params, chunk, first_head + warp, shared.gates[warp]);
    if constexpr (kScaled) {
#pragma unroll 1
        for (int head = 0; head < heads; ++head) shared.largest[head].find(params, chunk, first_head + head);
    }
    pairs.find(shared.tiles, reinterpret_cast<float*>(&shared.diagonal[warp]));
    find_norms(params, chunk, pairs.own, warp, shared);
#pragma unroll 1
    for (u32 head = 0; head < shared.heads; ++head) {
        // It is looked up for each use, which spares registers.
        const auto record = [&]() -> Record& { return params.records[shared.first_place + head]; };
        HeadGates& gates = shared.gates[head];
        __syncthreads();
        weigh(params, shared, gates, pairs, warp, record());
        // ptxas would keep all that follows from `warp` in registers, and spill, so here it seems to vary.
        if (params.delta_rule()) invert(params, shared, gates, ptx::opaque(warp + kWarps * head) % kWarps, record());
        if (warp < 2) {
            store_factors(params, shared, gates, kWarpSize * warp + lane_index(), record());
        } else if constexpr (kScaled) {
            const Direction direction = Direction(warp - 2);
            store_bounds(params, shared, gates, direction, shared.largest[head].of(direction), record().bounds);
        }
    }
    if constexpr (kPerChannel && kWgmma) finish_stores();
}
