// A head's gradients under a decay per head, which is a factor on rows and on pairs of tokens.
//
// The row's and the column's token take a pair's gradient from the same rounded matrix. So the pair's two terms in the
// decay's gradient cancel as exactly as f32 allows.
#pragma once
#include "attention/backward/gradients/sums.cuh"

// For each of a lane's two tokens, the sum of `sums` times the tile, over the lane's channels.
__device__ inline Vector<float, 2> row_dots(TileSums& sums, const TileOperand& tile) {
    Vector<float, 2> dots = {};
    sums.for_each([&](float sum, int block, int i) {
        dots.at[i / 2 % 2] = fmaf(sum, tile.blocks[block].at<Input>(i), dots.at[i / 2 % 2]);
    });
    return dots;
}

// A warpgroup's tile of channels, in one chunk of one head.
struct Head {
    const Params& params;
    TokenMeta& meta;
    OwnPairs& own;
    Tile &q, &k;
    u32 place;
    int tile;
    int inputs;
    float unit;  // with f16 inputs: of the pairs' gradients, and so of the `KeySums` after `weigh`

    __device__ float unscaled(float x) const { return kScaled ? x * unit : x; }

    // A lane's two tokens.
    __device__ static int token(int half) { return kBlock * warp_in_group() + row_in_block(0) + 8 * half; }

    // Applies the tokens' factors to the products with the states. `states` is this lane's share of the sum of S dS'.
    __device__ void weigh(KeySums& sums, float states) const {
        const float last = meta.log2_decay[kChunkLen - 1];
        float q_read[2], k_read[2], carry[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const float through = meta.log2_decay[token(half)], decay = ptx::exp2(through);
            q_read[half] = params.problem.scale * meta.q_norm[token(half)] * decay;
            k_read[half] = read_factor(params, meta.k_norm[token(half)]) * decay;
            carry[half] = meta.write[token(half)] * ptx::exp2(last - through);
            if constexpr (kScaled) {
                const KeptUnits forward = meta.units[kForward], reverse = meta.units[kReverse];
                const float state = forward.state * inverse_of(unit);
                q_read[half] *= state;
                k_read[half] = read_factor(params, meta.write[token(half)]) * decay * reverse.solved * state;
                carry[half] *= forward.solved * (reverse.state * inverse_of(unit));
            }
        }
        sums.queries.for_each([&](float& sum, int, int i) { sum *= q_read[i / 2 % 2]; });
        sums.reads.for_each([&](float& sum, int, int i) { sum *= k_read[i / 2 % 2]; });
        sums.writes.for_each([&](float& sum, int, int i) { sum *= carry[i / 2 % 2]; });

        // The last token's decay scales the state, and what each earlier token carries into it.
        const Vector<float, 2> carried = row_dots(sums.writes, TileOperand::load<Major::kInner>(k));
        if constexpr (kScaled) states *= meta.units[kForward].state * meta.units[kReverse].state;
        float whole = ptx::exp2(last) * states;
#pragma unroll
        for (int half = 0; half < 2; ++half) whole += token(half) < inputs - 1 ? unscaled(carried.at[half]) : 0.0f;
        whole = sum_lanes(whole);
        if (lane_index() == 0) partial().whole[warp_in_group()] = whole;
    }

    // Starts adding the pairs of different tokens.
    __device__ void start_pairs(KeySums& sums, Tile& scores, Tile& kkt) const {
        begin_products(sums);
        sums.queries.add<Major::kInner, Major::kOuter>(scores, k);
        sums.reads.add<Major::kInner, Major::kOuter>(kkt, k);
        commit_products();
        sums.writes.add<Major::kOuter, Major::kOuter>(scores, q);
        sums.writes.add<Major::kOuter, Major::kOuter>(kkt, k);
        commit_products();
    }

    // Completes the `PartialSums`, and leaves all of dk in `sums.reads`.
    // Two lanes of each four call `use(token, q.dq, k.dk)`, without the token's own pair.
    template <class Use>
    __device__ void finish_pairs(KeySums& sums, const TileOperand& queries, const TileOperand& keys, Use use) const {
        finish_products<1>(sums.queries, sums.reads);
        Vector<float, 2> queried = row_dots(sums.queries, queries), read = {};
        ptx::pin(queried.at);
        // The branch also keeps the compiler from moving these sums below the wait.
        if (params.delta_rule()) {
            read = row_dots(sums.reads, keys);
            ptx::pin(read.at);
        }
        finish_products(sums.writes);
        const Vector<float, 2> written = row_dots(sums.writes, keys);
        sums.reads.for_each([&](float& sum, int block, int i) { sum += sums.writes(block, i); });
        sums.reads.pin();
        // Even lanes gather the first token, and odd ones the second.
        const bool is_odd = thread_index() % 2;
        const auto gathered = [&](const Vector<float, 2>& dots) {
            const float other = __shfl_xor_sync(kFullWarp, chosen(is_odd, dots.at[0], dots.at[1]), 1);
            return unscaled(sum_lanes<2, 4>(chosen(is_odd, dots.at[1], dots.at[0]) + other));
        };
        const float as_query = gathered(queried), as_reader = gathered(read), as_column = gathered(written);
        if (thread_index() % 4 >= 2) return;
        const int own_token = token(is_odd);
        const float as_row = as_query + as_reader;
        partial().decay[own_token] = own_token < inputs - 1 ? as_row - as_column : as_row;
        partial().beta[own_token] = beta_partial(meta, own, own_token, as_column, tile == 0);
        use(own_token, as_query, as_reader + as_column);
    }

    __device__ PartialSums& partial() const { return params.partials[place * params.partials_per_head + tile]; }
};
