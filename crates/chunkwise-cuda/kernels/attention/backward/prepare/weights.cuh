// From a chunk's products of q and k to the contents of its `Record`, for one head. Four warps do this, each for one
// row of blocks of A and T. `warp` is that row.
#pragma once
#include "attention/backward/common/record.cuh"
#include "attention/common/decay.cuh"
#include "attention/common/levels.cuh"
#include "attention/common/solve.cuh"

struct HeadGates {
    TokenFactors log2_decay, beta;
    bool beta_above_one;

    // By one warp, with two tokens a lane.
    __device__ void read(const Params& params, const Chunk& chunk, int head) {
        const Gates& gates = params.problem.gates;
        GateReader<kChunkLen> decay_reader, beta_reader;
        if (!kPerChannel) decay_reader.fetch(gates.log_decay, chunk.row, chunk.token, head, chunk.inputs);
        beta_reader.fetch(gates.beta, chunk.row, chunk.token, head, chunk.inputs);
        GateReader<kChunkLen>::Values through = {};
        if (!kPerChannel) through = decay_reader.log2_decays(gates, gates.constants(head, 0), chunk.inputs);
        const auto betas = beta_reader.betas(gates, kChunkLen, params.delta_rule());
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            log2_decay[decay_reader.token(i)] = through.at[i];
            beta[beta_reader.token(i)] = kScaled && fabsf(betas.at[i]) < kMinBeta ? kMinBeta : betas.at[i];
        }
        const bool above_one = __any_sync(kFullWarp, betas.at[0] > 1.0f || betas.at[1] > 1.0f);
        if (lane_index() == 0) beta_above_one = above_one;
    }
};

// A warp's row of the blocks of Q K^T and K K^T.
struct PairRow {
    PairProducts own;  // the block on the diagonal
    BlockSum scores[kTileBlocks - 1], kkt[kTileBlocks - 1];
};

// What the four warps pass to each other in shared memory.
struct WeightScratch {
    InverseScratch::Diagonal diagonal[kTileBlocks];
    InverseScratch::Below below;
    TokenFactors q_norm, k_norm, own;
    TokenFactors q_length, k_length;  // with f16 inputs: after the norms and the scale
    u32 long_keys;                    // a byte for each warp, which is 0 if none of its keys is long

    // A barrier must follow.
    __device__ void find_norms(const Problem& problem, int inputs, const PairProducts& products, int warp) {
        const bool has_diagonal = lane_index() % 4 == lane_index() / 8, second = row_in_block(0) % 2;
        bool is_long = false;
#pragma unroll
        for (int i = 0; i < 8; i += 6) {
            const auto on_diagonal = [&](const BlockSum& sum) {
                const float left = sum(i), right = sum(i + 1);
                return second ? right : left;
            };
            const int token = kBlock * warp + row_in_block(i);
            const float q_squares = on_diagonal(products.queries), k_squares = on_diagonal(products.kkt);
            if (!has_diagonal) break;
            is_long |= !problem.normalize && k_squares > kMaxQuickSquares;
            q_norm[token] = token < inputs ? problem.norm_factor(q_squares) : 0.0f;
            k_norm[token] = token < inputs ? problem.norm_factor(k_squares) : 0.0f;
            own[token] = on_diagonal(products.scores);
            if constexpr (kScaled) {
                const auto length = [&](float squares) {
                    return squares > 0.0f ? squares * ptx::reciprocal_sqrt(squares) : 0.0f;
                };
                q_length[token] = length(q_squares) * q_norm[token] * fabsf(problem.scale);
                k_length[token] = length(k_squares) * k_norm[token];
            }
        }
        is_long = __any_sync(kFullWarp, is_long);
        if (lane_index() == 0) reinterpret_cast<u8*>(&long_keys)[warp] = is_long;
    }
};

// Whole warps call each member function.
class Weights {
public:
    // It follows the barrier after `find_norms`.
    __device__ Weights(const Params& params, WeightScratch& scratch, HeadGates& gates)
        : params(params), scratch(scratch), gates(gates) {}

    // Calls `store_a(column, block)` for this warp's row of A, and leaves that of N in shared memory, with the inverse
    // of its diagonal block. A barrier must come between this and `invert`.
    template <class StoreA>
    __device__ void weigh(const PairRow& pairs, int warp, StoreA store_a) const {
        float q_norm[2], k_norm[2], to[2];
        const float scale = kScaled ? params.problem.scale * inverse_of(unit_of_a()) : params.problem.scale;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int token = kBlock * warp + row_in_block(2 * half);
            q_norm[half] = scale * scratch.q_norm[token];
            k_norm[half] = -scratch.k_norm[token];
            to[half] = gates.log2_decay[token];
        }
        const auto weights_of = [&](int block) {
            const auto from = gates.log2_decay.of_block(block), beta = gates.beta.of_block(block);
            const auto norm = scratch.k_norm.of_block(block);
            BlockSum weights;
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                weights.values[i] =
                    (kScaled ? norm(i) : beta(i) * norm(i)) * (kPerChannel ? 1.0f : ptx::exp2(to[i / 2 % 2] - from(i)));
            }
            return weights;
        };
        // With f16 inputs, only N has beta.
        const auto with_beta = [&](float x, int block, int i) {
            return kScaled ? x * gates.beta.of_block(block)(i) : x;
        };
#pragma unroll
        for (int block = 0; block < kTileBlocks - 1; ++block) {
            if (block >= warp) break;
            const BlockSum weights = weights_of(block);
            store_a(block,
                    Operand::of<Input>([&](int i) { return pairs.scores[block](i) * weights(i) * q_norm[i / 2 % 2]; }));
            const auto kkt = [&](int i) {
                return with_beta(pairs.kkt[block](i) * weights(i) * k_norm[i / 2 % 2], block, i);
            };
            if (quick_) {
                scratch.below.at(warp, block).store({{}, Operand::of<f16>(kkt)}, true);
            } else {
                scratch.below.at(warp, block).store(SplitOperand::of(kkt));
            }
        }
        const BlockSum weights = weights_of(warp);
        store_a(warp, Operand::of<Input>([&](int i) {
                    return column_in_block(i) <= row_in_block(i) ? pairs.own.scores(i) * weights(i) * q_norm[i / 2 % 2]
                                                                 : 0.0f;
                }));
        if (!params.delta_rule()) return;
        const auto kkt = [&](int i) { return with_beta(pairs.own.kkt(i) * weights(i) * k_norm[i / 2 % 2], warp, i); };
        if (quick_) return scratch.diagonal[warp].set_inverse_quickly(Operand::of<f16>(kkt));
        scratch.diagonal[warp].set(kkt);
        scratch.diagonal[warp].invert();
    }

    // Calls `store_t(part, column, block)` for this warp's row of T.
    template <class StoreT>
    __device__ void invert(int warp, StoreT store_t) const {
        if (quick_) {
            return invert_row_quickly(warp, scratch.diagonal, scratch.below, lane_index(),
                                      [&](int column, const Operand& block) { store_t(kHigh, column, block); });
        }
        invert_row(warp, scratch.diagonal, scratch.below, lane_index(), [&](int column, const SplitOperand& block) {
            SplitOperand parts = block;
            if constexpr (kScaled) {
                const auto beta = gates.beta.of_block(column);
                const auto value = [&](int i) {
                    return (block.high.at(i) + block.low.at(i)) * ptx::reciprocal(beta(i));
                };
                parts.high = Operand::of<f16>(value);
                parts.low = Operand::of<f16>([&](int i) { return value(i) - parts.high.at<f16>(i); });
            }
            store_t(kHigh, column, parts.high);
            if (gates.beta_above_one) store_t(kLow, column, parts.low);
        });
    }

    // Stores what belongs to one token, in `meta` and in each of `targets`, which are `ScanFactors`.
    template <class... Targets>
    __device__ void store_token(int token, TokenMeta& meta, Targets&... targets) const {
        const float q_norm = scratch.q_norm[token], k_norm = scratch.k_norm[token], own = scratch.own[token];
        const float beta = gates.beta[token], through = gates.log2_decay[token];
        const DecayFactors factors = factors_of(token);
        const auto store = [&, beta_above_one = gates.beta_above_one](ScanFactors& target) {
            if constexpr (kScaled) target.beta[token] = beta;
            target.q_read[token] = factors.q_read;
            target.k_read[token] = params.delta_rule() ? factors.k_read : 0.0f;
            target.carry[token] = factors.carry;
            if (token == kChunkLen - 1) target.decay = factors.from_start, target.beta_above_one = beta_above_one;
        };
        (store(targets), ...);
        meta.log2_decay[token] = through;
        meta.q_norm[token] = q_norm;
        meta.k_norm[token] = k_norm;
        meta.write[token] = (fabsf(beta) < kMinBeta ? kMinBeta : beta) * k_norm;
        meta.own[token] = own;
    }

    // With f16 inputs: stores one direction's part of the `Bounds`, but for its `values`.
    __device__ void store_bounds(Direction direction, int inputs, Bounds& bounds) const {
        const bool is_forward = direction == kForward;
        float weights = 0.0f, decayed = 0.0f, factor = 0.0f;
#pragma unroll
        for (int first = 0; first < kChunkLen; first += kWarpSize) {
            const int token = first + lane_index();
            const DecayFactors factors = factors_of(token);
            const float through = gates.log2_decay[token], last = gates.log2_decay[kChunkLen - 1];
            const float weight = token >= inputs ? 0.0f : is_forward ? fabsf(gates.beta[token]) : 1.0f;
            weights += weight;
            decayed += weight * ptx::exp2(is_forward ? last - through : through);
            const bool has_key = factors.carry != 0.0f || (params.delta_rule() && factors.k_read != 0.0f);
            const float write = has_key ? weight * scratch.k_norm[token] : 0.0f;
            factor = fmaxf(factor, is_forward ? write : fabsf(factors.q_read));
        }
        weights = sum_lanes(weights), decayed = sum_lanes(decayed), factor = largest_of_lanes(factor);
        const float length = largest_of(is_forward ? scratch.k_length : scratch.q_length), a_unit = unit_of_a();
        if (lane_index() > 0) return;
        bounds.growth[direction] = weights * length;
        bounds.carried[direction] = decayed * length;
        if (is_forward) {
            bounds.k = length, bounds.write = factor;
        } else {
            bounds.a_unit = a_unit, bounds.q_read = factor;
        }
    }

private:
    // The largest of a number for each token, none of which is negative.
    __device__ static float largest_of(TokenFactors& numbers) {
        return largest_of_lanes(fmaxf(numbers[lane_index()], numbers[kWarpSize + lane_index()]));
    }

    // No element of A, without beta, is above the product of the longest q and k.
    __device__ float unit_of_a() const { return unit_for(largest_of(scratch.q_length) * largest_of(scratch.k_length)); }

    __device__ DecayFactors factors_of(int token) const {
        auto factors = DecayFactors::of(params.problem.scale * scratch.q_norm[token], scratch.k_norm[token],
                                        kScaled ? 1.0f : gates.beta[token], gates.log2_decay[token],
                                        gates.log2_decay[kChunkLen - 1]);
        // The norm of a vector of zeros is large and multiplies nothing, so it must not decide a unit.
        if (kScaled && scratch.q_length[token] == 0.0f) factors.q_read = 0.0f;
        if (kScaled && scratch.k_length[token] == 0.0f) factors.k_read = factors.carry = 0.0f;
        return factors;
    }

    const Params& params;
    WeightScratch& scratch;
    HeadGates& gates;
    bool quick_ = !kScaled && scratch.long_keys == 0 && !gates.beta_above_one;
};
