// A chunk's sums over the value columns, from which dq, dk and the `PartialSums`s are made. Each of two warpgroups has
// one tile of channels.
#pragma once
#include "attention/backward/common/tile.cuh"

// The pairs of each token with itself.
struct OwnPairs {
    TokenFactors sum;   // the gradient of its q.k, summed over the heads so far
    TokenFactors term;  // this head's, times that q.k
};

// A warpgroup's products with the state and its gradient. They later become dq, dp and beta dw, all with respect to q
// and k before their norms. Tokens run down the rows with a decay per head, and along the columns with one per channel.
struct KeySums {
    TileSums queries, reads, writes;
    BlockSum states;  // its diagonal is the sum of S dS' for each of this warp's 16 channels

    KeySums() = default;
    __device__ explicit KeySums(Unset unset) : queries(unset), reads(unset), writes(unset) {}

    // These two start adding a tile of value columns. The states are transposed.
    __device__ void add_reads(Tile& d_out, Tile& d_v, Tile& state, bool accumulate) {
        add(queries, d_out, state, accumulate);
        add(reads, d_v, state, accumulate);
    }

    __device__ void add_writes(Tile& written, Tile& d_state, bool accumulate) {
        add(writes, written, d_state, accumulate);
    }

    __device__ void add_states(Tile& state, Tile& d_state) {
#pragma unroll
        for (int block = 0; block < kTileBlocks; ++block) {
            states.add(TileOperand::load_block<Major::kOuter>(state, block),
                       RightOperand::of(TileOperand::load_block<Major::kOuter>(d_state, block)));
        }
    }

    __device__ void pin() {
        queries.pin();
        reads.pin();
        writes.pin();
    }

private:
    __device__ static void add(TileSums& target, Tile& tokens, Tile& channels, bool accumulate) {
        if constexpr (kPerChannel) {
            target.add<Major::kOuter, Major::kInner>(channels, tokens, accumulate);
        } else {
            target.add<Major::kInner, Major::kOuter>(tokens, channels, accumulate);
        }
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

// The partial sum of dbeta over some channels, given their sum of k beta dw. The first partial sum also includes the
// token's pair with itself.
__device__ inline float beta_partial(TokenMeta& meta, OwnPairs& own, int token, float sum, bool is_first) {
    const float all = is_first ? sum + own.term[token] : sum;
    return all * meta.k_norm[token] * ptx::reciprocal(meta.write[token]);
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
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const float raw = (has_scores_ ? meta.q_norm : meta.k_norm)[token(half)];
            norm_[half] = has_scores_ ? params.problem.scale * raw : read_factor(params, raw);
            to_[half] = meta.log2_decay[token(half)];
            own_dot_[half] = meta.own[token(half)];
        }
#pragma unroll
        for (int block = 0; block < kTileBlocks; ++block) {
            write_[block] = meta.write.of_block(block);
            from_[block] = meta.log2_decay.of_block(block);
        }
    }

    // Applies the norms, beta and the decay, which gives the gradients of the raw q.k or k.k, and stores those.
    __device__ void store(Tile& target, OwnPairs& own_pairs, bool is_first_head) {
        const int ahead = row_in_block(0) - column_in_block(0);
        float own[2] = {};
#pragma unroll
        for (int block = 0; block < kTileBlocks; ++block) {
            const auto value = [&](int i) { return sums_(block, i) * norm_[i / 2 % 2] * write_[block](i); };
            const auto decayed = [&](int i) {
                return kPerChannel ? value(i) : value(i) * ptx::exp2(to_[i / 2 % 2] - from_[block](i));
            };
            Operand pairs = {};
            if (block < row_) {
                pairs = Operand::of(decayed);
            } else if (block == row_) {
                pairs =
                    Operand::of([&](int i) { return i / 2 == 1 || (i / 2 != 2 && i % 2 < ahead) ? decayed(i) : 0.0f; });
#pragma unroll
                for (int half = 0; half < 2; ++half)
                    own[half] = chosen(ahead == 0, value(6 * half), value(6 * half + 1));
            }
            pairs.store(target, kBlock * row_, kBlock * block);
        }
        if (!has_scores_ || !on_diagonal()) return;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            float& sum = own_pairs.sum[token(half)];
            sum = is_first_head ? own[half] : sum + own[half];
            own_pairs.term[token(half)] = own[half] * own_dot_[half];
        }
    }

private:
    __device__ int token(int half) const { return kBlock * row_ + row_in_block(2 * half); }

    TileSums sums_;
    bool has_scores_;
    int row_;
    float norm_[2], to_[2], own_dot_[2];
    TokenFactors::OfBlock write_[kTileBlocks], from_[kTileBlocks];
};
