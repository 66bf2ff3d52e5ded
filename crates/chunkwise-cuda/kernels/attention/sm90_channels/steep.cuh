// Q K^T and K K^T for a chunk whose decay leaves the range of `Anchored`, by the levels of
// `attention/common/levels.cuh`.
//
// At each level a token is in the earlier or in the later half of its run, so it needs one factor per channel: the
// decay between it and the run's middle. Here the tensor cores sum that factor's logarithm, and the levels are a loop.
// That takes more exponentials than `Levels`, but half of its registers and far less code.
#pragma once
#include "attention/sm90_channels/decays.cuh"

// Where the column's token is later than the row's, they are garbage.
struct PairSums {
    BlockSum scores, kkt;

    __device__ void add(const KeyBlock& keys) {
        scores.add(keys.q, RightOperand::of(keys.k));
        kkt.add(keys.k, RightOperand::of(keys.k));
    }
};

class SteepChunk {
public:
    // Computes the sums while q and k are still as loaded. They wait in shared memory, which frees their registers.
    __device__ static void store_sums(StageTiles& tiles, const BlockColumn& blocks) {
        PairSums exact;
#pragma unroll 1
        for (int column = 0; column < kColumnsOfBlocks; ++column) {
            const BlockColumn at = blocks[column];
            exact.add(at.keys(0));
            exact.add(at.keys(1));
        }
        const int apart = row_in_block(0) ^ column_in_block(0);
#pragma unroll 1
        for (int half = 1; half < kChunkLen && (kOutputs || kDeltaRule); half *= 2) {
            const PairSums level = level_sums(blocks, half);
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                if ((apart ^ i % 2 ^ (i / 2 % 2 ^ i / 4) * 8) < half) continue;
                exact.scores.values[i] = level.scores(i);
                if constexpr (kDeltaRule) exact.kkt.values[i] = level.kkt(i);
            }
        }
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            if constexpr (kOutputs) tiles.made.exact[half][lane_index()] = row_of(exact.scores, half);
            tiles.made.exact[2 + half][lane_index()] = row_of(exact.kkt, half);
        }
    }

    // Returns a block of the carried keys, and notes the rows whose lifted decay `through` is out of range.
    __device__ Operand carry(const Operand& k, const LogDecays& logs, const BlockSum& through,
                             const Operand& prefixes) {
#pragma unroll
        for (int i = 0; i < 8; ++i) least_[i / 2 % 2] = fminf(least_[i / 2 % 2], through(i));
        Operand suffixes;
#pragma unroll
        for (int i = 0; i < 4; ++i) suffixes.pairs[i] = prefixes.pairs[i] ^ all_tokens();
        const BlockSum after = logs.sums(suffixes, 0.0f);
        return Operand::of([&](int i) { return k.at(i) * ptx::exp2(after(i)); });
    }

    // Replaces the rows that are out of range. The others keep their bits, whatever the decay of later tokens is.
    __device__ void replace_rows(StageTiles& tiles, PairSums& sums) const {
        const int lane = lane_index();
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const u32 beyond = __ballot_sync(kFullWarp, least_[half] < kMinAnchoredLog2 + kLog2Lift);
            if ((beyond >> lane / 4 * 4) % 16 == 0) continue;
            if constexpr (kOutputs) set_row(sums.scores, half, tiles.made.exact[half][lane]);
            set_row(sums.kkt, half, tiles.made.exact[2 + half][lane]);
        }
        __syncwarp();
    }

private:
    // A lane's four values in the top or the bottom half of a block.
    __device__ static Vector<float, 4> row_of(const BlockSum& sum, int half) {
        return {{sum(2 * half), sum(2 * half + 1), sum(2 * half + 4), sum(2 * half + 5)}};
    }

    __device__ static void set_row(BlockSum& sum, int half, Vector<float, 4> row) {
#pragma unroll
        for (int i = 0; i < 4; ++i) sum.values[2 * half + i % 2 + i / 2 * 4] = row.at[i];
    }

    // They are right for the pairs that have one token in each half of a run of `2 * half` tokens.
    __device__ static PairSums level_sums(const BlockColumn& blocks, int half) {
        const Operand to_middle =
            token_selection([&](int i, int j) { return (i ^ j) < half && (j <= i) == bool(i & half); });
        PairSums sums;
#pragma unroll 1
        for (int column = 0; column < kColumnsOfBlocks; ++column) {
            const BlockColumn at = blocks[column];
#pragma unroll
            for (int n = 0; n < 2; ++n) {
                const BlockSum logs = at.logs(n).sums(to_middle, 0.0f);
                const Operand decay = Operand::of([&](int i) { return ptx::exp2(logs(i)); });
                const auto [k, q] = at.keys(n);
                sums.add({times(k, decay), times(q, decay)});
            }
        }
        return sums;
    }

    float least_[2] = {};  // for this lane's two rows
};
