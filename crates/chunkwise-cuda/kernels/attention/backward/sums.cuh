// A chunk's sums over the value columns, from which dq, dk and the `Share`s are made. Each of two warpgroups has one
// panel of channels.
#pragma once
#include "attention/backward/product.cuh"

// The pairs of each token with itself.
struct OwnPairs {
    TokenFactors sum;   // the gradient of its q.k, summed over the heads so far
    TokenFactors term;  // this head's, times that q.k
};

// A warpgroup's products with the state and its gradient, which then become dq, dp and beta dw, all by the raw q and k.
// Tokens run down the rows with a decay per head, and along the columns with one per channel.
struct KeySums {
    PanelSums queries, reads, writes;
    BlockSum states;  // its diagonal is the sum of S dS' for each of this warp's 16 channels

    // Starts adding a panel of value columns. The states are transposed.
    __device__ void add(Panel& d_out, Panel& d_v, Panel& written, Panel& state, Panel& d_state) {
        const auto add = [](PanelSums& target, Panel& tokens, Panel& channels) {
            if constexpr (kPerChannel) {
                target.add<Major::kOuter, Major::kInner>(channels, tokens);
            } else {
                target.add<Major::kInner, Major::kOuter>(tokens, channels);
            }
        };
        add(queries, d_out, state);
        add(reads, d_v, state);
        add(writes, written, d_state);
    }

    __device__ void add_states(Panel& state, Panel& d_state) {
#pragma unroll
        for (int block = 0; block < kPanelBlocks; ++block) {
            states.add(PanelOperand::load_block<Major::kOuter>(state, block),
                       RightOperand::of(PanelOperand::load_block<Major::kOuter>(d_state, block)));
        }
    }

    __device__ void pin() {
        queries.pin();
        reads.pin();
        writes.pin();
    }
};

// Oriented as the `KeySums` are.
struct KeyGradients {
    PanelSums q, k;
};

// The factor on what a key reads, given its norm.
__device__ inline float read_factor(const Params& params, float k_norm) { return params.delta_rule() ? -k_norm : 0.0f; }

// Whether this lane has elements of a block's diagonal: value 0 or 1 for its upper row, and 6 or 7 for its lower one.
__device__ inline bool on_diagonal() { return thread_index() % 4 == thread_index() % kWarpSize / 8; }

__device__ inline float diagonal_of(const BlockSum& sum, int half) {
    const float left = sum(6 * half), right = sum(6 * half + 1);
    return thread_index() / 4 % 2 ? right : left;
}

// What a share of the channels adds to dbeta, given its sum of k beta dw. The first also adds the token's own pair.
__device__ inline float beta_share(TokenNotes& notes, OwnPairs& own, int token, float sum, bool is_first) {
    const float all = is_first ? sum + own.term[token] : sum;
    return all * notes.k_norm[token] * ptx::reciprocal(notes.write[token]);
}

// Starts adding a panel of value columns: to do.W in warpgroup 0, and to dv.W in warpgroup 1.
__device__ inline void add_pairs(PanelSums& pairs, Panel& d_out, Panel& d_v, Panel& written) {
    pairs.add<Major::kInner, Major::kInner>(group_index() == 0 ? d_out : d_v, written);
}

// Weighs do.W into the gradients of the raw q.k, or dv.W into those of k.k, and stores them.
__device__ inline void store_pairs(const Params& params, TokenNotes& notes, PanelSums& pairs, Panel& target,
                                   OwnPairs& own_pairs, bool is_first_head) {
    const bool has_scores = group_index() == 0;
    const int top = kBlock * warp_in_group() + row_in_block(0), ahead = top - column_in_block(0);
    float norm[2], to[2], own[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const int token = top + 8 * half;
        norm[half] = has_scores ? params.problem.scale * notes.q_norm[token] : read_factor(params, notes.k_norm[token]);
        to[half] = notes.log2_decay[token];
    }
    PanelOperand::of([&](int block, int i) {
        const int half = i / 2 % 2, behind = kBlock * block + i / 4 * 8 + i % 2 - 8 * half;
        const float value = pairs(block, i) * norm[half] * notes.write.of_block(block)(i);
        if (i / 4 == half && behind == ahead) own[half] = value;
        const float decay = kPerChannel ? 1.0f : ptx::exp2(to[half] - notes.log2_decay.of_block(block)(i));
        return behind < ahead ? value * decay : 0.0f;
    }).store<Major::kInner>(target);
    if (!has_scores || !on_diagonal()) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const int token = top + 8 * half;
        own_pairs.sum[token] = is_first_head ? own[half] : own_pairs.sum[token] + own[half];
        own_pairs.term[token] = own[half] * notes.own[token];
    }
}
