// What the steps of `channels.cuh` share. A warp has 16 channels down its rows, and all of the chunk's tokens along its
// columns.
#pragma once
#include "attention/backward/gradients/layout.cuh"

// For value `i` of a lane's eight in a block: which of the lane's two rows it belongs to.
__device__ constexpr int row_of_value(int i) { return i / 2 % 2; }

// Which of the task's channels that row is.
__device__ inline int own_channel(int row) { return thread_index() / kWarpSize * kBlock + row_in_block(2 * row); }

// The four lanes that share two rows are a quad.
__device__ inline int quad_lane() { return thread_index() % 4; }
__device__ inline float from_quad(float value, int lane) { return __shfl_sync(kFullWarp, value, lane, 4); }

// One number for each of a lane's two channels.
struct ChannelPair {
    float at[2];

    // That of value `i` of the lane's eight.
    __device__ float operator()(int i) const { return at[row_of_value(i)]; }
};

__device__ inline void scale_rows(BlockSum& sum, ChannelPair factors) {
#pragma unroll
    for (int i = 0; i < 8; ++i) sum.values[i] *= factors(i);
}

// A block of q and of k, times the decay between each token and its anchor.
struct Weighted {
    Operand decay, q, k;

    template <class Decay>
    __device__ static Weighted of(const Operand& q, const Operand& k, Decay decay) {
        const Operand rounded = Operand::of(decay);
        return {rounded, times(q, rounded), times(k, rounded)};
    }
};

// A block of pairs, to be summed over its earlier tokens with kInner, and over its later ones with kOuter.
template <Major kMajor>
__device__ inline RightOperand pairs_of(Tile& matrix, int later, int earlier) {
    return RightOperand::of(along<kMajor>(matrix, kBlock * (kMajor == Major::kInner ? earlier : later),
                                          kBlock * (kMajor == Major::kInner ? later : earlier))
                                .load(0, 0));
}

// The base-2 log-decays from the chunk's start.
struct ChunkDecays {
    TileSums through{Unset()};  // each token
    ChannelPair last = {};      // the whole chunk
};

struct ChannelWarp {
    const Params& params;
    Shared& shared;
    int inputs;
    const ChunkDecays& decays;
    KeyGradients& gradients;
    TileSums& steps;  // the log-decay's gradient is their sum from its token on

    __device__ bool has(int block) const { return kBlock * block < inputs; }

    __device__ static Operand load(Tile* tiles, int block) {
        return TileOperand::load_block<Major::kOuter>(tiles[group_index()], block);
    }

    // The log-decay through the last token of a block's first half, or of its second.
    __device__ float through_half(int block, int half, int row) const {
        return from_quad(decays.through(block, 4 * half + 2 * row + 1), 3);
    }

    // This lane's share of what the state that passes through the chunk adds to each token's gradient.
    __device__ ChannelPair passed_state(const KeySums& sums) const {
        ChannelPair terms;
#pragma unroll
        for (int row = 0; row < 2; ++row)
            terms.at[row] = on_diagonal() ? ptx::exp2(decays.last.at[row]) * diagonal_of(sums.states, row) : 0.0f;
        return terms;
    }

    // Adds the quad's shares to every token's gradient, by way of the last element of the suffix sum.
    __device__ void add_to_all_tokens(ChannelPair shares) const {
#pragma unroll
        for (int row = 0; row < 2; ++row) {
            const float whole = sum_lanes<1, 4>(shares.at[row]);
            if (quad_lane() == 3) steps(kTileBlocks - 1, 5 + 2 * row) += whole;
        }
    }

    // Rounds a finished block at once, which frees registers.
    template <class Value>
    __device__ static void round_block(Operand& target, Value value) {
        target = Operand::of(value);
        ptx::pin(target.pairs);
    }
};
