// A chunk's sums over the value columns, from which dq, dk and the `PartialSums`s are made. Each of two warpgroups has
// one tile of channels.
#pragma once
#include "attention/backward/common/record.cuh"
#include "common/packed.cuh"

// The pairs of each token with itself.
struct OwnPairs {
    TokenFactors sum;                // the gradient of its q.k, summed over the heads so far
    TokenFactors term;               // this head's, times that q.k
    TokenFactors d_beta;             // dv.W / beta
    float largest[2 * kTileBlocks];  // with f16 inputs: each warp's largest gradient of a pair
};

// A warpgroup's products with the state and its gradient. They later become dq, dp and beta dw, all with respect to q
// and k before their norms. Tokens run down the rows with a decay per head, and along the columns with one per channel.
struct KeySums {
    TileSums queries, reads, writes;
    BlockSum states;  // its diagonal is the sum of S dS' for each of this warp's 16 channels

    KeySums() = default;
    __device__ explicit KeySums(Unset unset) : queries(unset), reads(unset), writes(unset) {}

    // These two start adding a tile of value columns. The states are transposed. With a decay per channel they are the
    // warp's channels in registers, and otherwise tiles.
    template <class State>
    __device__ void add_reads(Tile& d_out, Tile& d_v, State& state, bool accumulate) {
        add(queries, d_out, state, accumulate);
        add(reads, d_v, state, accumulate);
    }

    template <class State>
    __device__ void add_writes(Tile& written, State& d_state, bool accumulate) {
        add(writes, written, d_state, accumulate);
    }

    __device__ void add_states(const Operand& state, const Operand& d_state) {
        states.add<Input>(state, RightOperand::of(d_state));
    }

    __device__ void pin() {
        queries.pin();
        reads.pin();
        writes.pin();
    }

private:
    __device__ static void add(TileSums& target, Tile& tokens, Tile& channels, bool accumulate) {
        target.add<Major::kInner, Major::kOuter>(tokens, channels, accumulate);
    }

    __device__ static void add(TileSums& target, Tile& tokens, const TileOperand& channels, bool accumulate) {
        target.add<Major::kInner>(channels, tokens, accumulate);
    }
};

// Oriented as the `KeySums` are.
struct KeyGradients {
    TileOperand q, k;
};

// The factor on what a key reads, given its norm.
__device__ inline float read_factor(const Params& params, float k_norm) { return params.delta_rule() ? -k_norm : 0.0f; }

// Whether this lane has elements of a block's diagonal: value 0 or 1 for its upper row, and 6 or 7 for its lower one.
__device__ inline bool on_diagonal() { return thread_index() % 4 == thread_index() % kWarpSize / 8; }

__device__ inline float diagonal_of(const BlockSum& sum, int half) {
    const float left = sum(6 * half), right = sum(6 * half + 1);
    return thread_index() / 4 % 2 ? right : left;
}

// This lane's share of the sum of a block's diagonal.
__device__ inline float trace_share(const BlockSum& sum) {
    return on_diagonal() ? diagonal_of(sum, 0) + diagonal_of(sum, 1) : 0.0f;
}

// Whether beta is large enough for dv to have kept its bits.
__device__ inline bool dv_gives_d_beta(TokenMeta& meta, int token) {
    return kScaled || fabsf(meta.write[token]) > kMinBeta * meta.k_norm[token];
}

// The partial sum of dbeta over some channels, given their sum of k beta dw. Between correlated keys the terms of that
// sum cancel, and their roundings do not. So wherever dv has kept its bits, the first partial sum is dv.W / beta
// instead, and the others are 0.
__device__ inline float beta_partial(TokenMeta& meta, OwnPairs& own, int token, float sum, bool is_first) {
    const float k_norm = meta.k_norm[token], write = meta.write[token];
    if (dv_gives_d_beta(meta, token)) return is_first ? own.d_beta[token] : 0.0f;
    return (is_first ? sum + own.term[token] : sum) * k_norm * ptx::reciprocal(write);
}

// With f16 inputs: stores a tile of dv, given the reverse scan's scaled one.
__device__ inline void store_d_values(const Params& params, Tile& scaled, const Chunk& chunk, int head, int tile,
                                      TokenFactors& beta, float unit) {
    if (!params.d_values.present()) return;
    Rows(params.d_values, chunk, head, params.problem.value_dim).store(scaled, tile, [&](Vec128 vec, int token) {
        const float factor = beta[token] * unit;
#pragma unroll
        for (u32& pair : vec.at)
            pair = ptx::pack<f16>(ptx::first_of<f16>(pair) * factor, ptx::second_of<f16>(pair) * factor);
        return vec;
    });
}

// Stores eight channels of dq or dk, whose type is Input, or with the option kRoundsKeys may be f32.
__device__ inline void store_keys(const Tensor<4>& tensor, i64 offset, const Packed<Input, 8>& eight, bool wanted) {
    if (kRoundsKeys && tensor.dtype == DType::kF32) {
#pragma unroll
        for (int first = 0; first < 8; first += 4) {
            const float four[] = {eight[first], eight[first + 1], eight[first + 2], eight[first + 3]};
            Packed<f32, 4>::rounded(four).store(tensor.at<f32>(offset) + first, wanted);
        }
    } else {
        eight.store(tensor.at<Input>(offset), wanted && tensor.present());
    }
}

// The sums do.W in warpgroup 0, and dv.W in warpgroup 1, for each pair of tokens.
class PairSums {
public:
    // `warp` is the caller's `warp_index`.
    __device__ PairSums(int warp, const TileSums& start)
        : sums_(start), has_scores_(warp < kTileBlocks), row_(u32(warp) % kTileBlocks) {}

    // Starts adding a tile of value columns.
    __device__ void add(Tile& d_out, Tile& d_v, Tile& written, bool accumulate) {
        sums_.add<Major::kInner, Major::kInner>(has_scores_ ? d_out : d_v, written, accumulate);
    }

    __device__ void pin() { sums_.pin(); }

    // Takes what `store` needs into registers.
    __device__ void read_meta(const Params& params, TokenMeta& meta) {
        const float w_unit = kScaled ? meta.units[kForward].solved : 1.0f;
        const float both_units = kScaled ? w_unit * meta.units[kReverse].solved : 1.0f;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const float k_norm = meta.k_norm[token(half)], write = meta.write[token(half)];
            if (has_scores_) {
                norm_[half] = params.problem.scale * meta.q_norm[token(half)] * w_unit;
                own_factor_[half] = meta.own[token(half)];
            } else {
                norm_[half] = read_factor(params, kScaled ? write : k_norm) * both_units;
                own_factor_[half] = kScaled ? both_units : k_norm * ptx::reciprocal(write);
            }
            to_[half] = meta.log2_decay[token(half)];
        }
#pragma unroll
        for (int block = 0; block < kTileBlocks; ++block) {
            write_[block] = meta.write.of_block(block);
            from_[block] = meta.log2_decay.of_block(block);
        }
    }

    // Applies the norms, beta and the decay, which gives the gradients of the raw q.k or k.k, and stores those. Returns
    // their unit. With f16 inputs that takes `sync()`, a barrier of both warpgroups.
    template <class Sync>
    __device__ float store(Tile& target, OwnPairs& own_pairs, bool is_first_head, Sync sync) {
        const int ahead = row_in_block(0) - column_in_block(0);
        float own[2] = {}, largest = 0.0f;
        const auto keep = [&](int block, auto value) {
            if constexpr (kScaled) {
#pragma unroll
                for (int i = 0; i < 8; ++i) largest = fmaxf(largest, fabsf(sums_(block, i) = value(i)));
            } else {
                Operand::of(value).store(target, kBlock * row_, kBlock * block);
            }
        };
#pragma unroll
        for (int block = 0; block < kTileBlocks; ++block) {
            const auto value = [&](int i) { return sums_(block, i) * norm_[i / 2 % 2] * write_[block](i); };
            const auto decayed = [&](int i) {
                return kPerChannel ? value(i) : value(i) * ptx::exp2(to_[i / 2 % 2] - from_[block](i));
            };
            if (block < row_) {
                keep(block, decayed);
            } else if (block == row_) {
#pragma unroll
                for (int half = 0; half < 2; ++half) {
                    const auto diagonal = [&](int i) { return has_scores_ ? value(i) : sums_(block, i); };
                    own[half] = chosen(ahead == 0, diagonal(6 * half), diagonal(6 * half + 1));
                }
                keep(block, [&](int i) { return i / 2 == 1 || (i / 2 != 2 && i % 2 < ahead) ? decayed(i) : 0.0f; });
            } else {
                keep(block, [](int) { return 0.0f; });
            }
        }
        if (on_diagonal()) store_own(own, own_pairs, is_first_head);
        if constexpr (!kScaled) return 1.0f;
        largest = largest_of_lanes(largest);
        if (lane_index() == 0) own_pairs.largest[thread_index() / kWarpSize] = largest;
        sync();
        const float unit = unit_for(largest_of_lanes(own_pairs.largest[lane_index() % (2 * kTileBlocks)]));
        TileOperand::of([&](int block, int i) {
            return sums_(block, i) * inverse_of(unit);
        }).template store<Major::kInner>(target);
        return unit;
    }

private:
    __device__ int token(int half) const { return kBlock * row_ + row_in_block(2 * half); }

    __device__ void store_own(const float (&own)[2], OwnPairs& own_pairs, bool is_first_head) const {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            (has_scores_ ? own_pairs.term : own_pairs.d_beta)[token(half)] = own[half] * own_factor_[half];
            float& sum = own_pairs.sum[token(half)];
            if (has_scores_) sum = is_first_head ? own[half] : sum + own[half];
        }
    }

    TileSums sums_;
    bool has_scores_;
    int row_;
    float norm_[2], to_[2], own_factor_[2];
    TokenFactors::OfBlock write_[kTileBlocks], from_[kTileBlocks];
};
