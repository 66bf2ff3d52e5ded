// A prepare warp, the producer: all of a chunk's work that does not depend on the state.
//
// The products use q and k as loaded. Their norms, beta and a decay per head are applied afterwards, as factors on the
// rows and columns of the 16 x 16 results.
#pragma once
#include "attention/sm80/load.cuh"
#include "attention/sm80/products.cuh"

class PrepareWarp {
public:
    __device__ PrepareWarp(const Params& params, Shared& shared, int index)
        : params_(params), shared_(shared), index_(index) {}

    __device__ void run() {
        const Problem& problem = params_.problem;
        request(0);
        for (u32 turn = 0;; ++turn) {
            Stage& stage = stage_of(turn);
            ptx::cp_async_wait<0>();
            __syncwarp();
            if (!stage.chunk.extent.exists) {
                if (kDepth > 1 && turn > 0) wait_for_release(turn - 1);
                Prepared::send(index_);
                return;
            }
            if constexpr (kPerChannel) read_bias(stage.chunk.head);
            const TokenGates gates = gates_.finish(problem.gates, stage.chunk);
            const ChunkSums sums = find_products(stage, meta(), problem.gates);
            if constexpr (kDepth > 1) {
                if (turn > 0) wait_for_release(turn - 1);
                request(turn + 1);
            }
            const float carry = find_factors(stage, sums, gates);
            weigh(stage, sums);
            solve(stage, carry);
            Prepared::send(index_);
            if constexpr (kDepth == 1) {
                wait_for_release(turn);
                request(turn + 1);
            }
        }
    }

private:
    __device__ Stage& stage_of(u32 turn) const { return shared_.stages[turn % kDepth][index_]; }
    __device__ WarpMeta& meta() const { return shared_.meta[index_]; }

    __device__ void wait_for_release(u32 turn) const { ptx::mbarrier_wait(meta().released, turn % 2); }

    // Finds the chunk of that turn, and starts loading it into its stage.
    __device__ void request(u32 turn) {
        const Problem& problem = params_.problem;
        Stage& stage = stage_of(turn);
        shared_.scheduler.next(problem, params_.schedule, index_, turn, stage.chunk);
        const Chunk chunk = stage.chunk;
        if (!chunk.extent.exists) return;
        const int token = chunk.token / kUpdates;
        if (lane_index() == 0)
            stage.out = problem.out.at<Input>(problem.out.offset(chunk.row, token, chunk.head) + chunk.column);
        load_tiles(stage, problem, chunk);
        gates_.fetch(problem.gates, chunk);
    }

    __device__ void read_bias(int head) {
        if (head == bias_head_) return;
        bias_head_ = head;
        const Tensor<2>& bias = params_.problem.gates.dt_bias;
#pragma unroll
        for (int channel = lane_index(); channel < kKeyDim; channel += kWarpSize) {
            float value = channel < params_.problem.key_dim ? 0.0f : kClosedGate;
            if (bias.present() && channel < params_.problem.key_dim) value = bias.load(bias.offset(head, channel));
            meta().bias[channel / kBlock][channel % 8].at[channel / 8 % 2] = value;
        }
        __syncwarp();
    }

    // The diagonal element of this lane's token.
    __device__ static float diagonal_of(const BlockSum& sum) {
        const int token = lane_index() % kChunkLen, pair = token / 2, owner = 4 * pair + pair / 2;
        const bool second = row_in_block(0) % 2;
        const float even = __shfl_sync(kFullWarp, second ? sum(1) : sum(0), owner);
        const float odd = __shfl_sync(kFullWarp, second ? sum(7) : sum(6), owner);
        return token % 2 ? odd : even;
    }

    // Stores the per-token factors. Returns the factor by which the update of this lane's token enters the state.
    __device__ float find_factors(Stage& stage, const ChunkSums& sums, TokenGates gates) const {
        const Problem& problem = params_.problem;
        const int token = lane_index() % kChunkLen;
        const bool counts = token < stage.chunk.extent.inputs;
        const float q_squares = diagonal_of(sums.q_squares), k_squares = diagonal_of(sums.k_squares);
        const float q_norm = counts ? problem.scale * problem.norm_factor(q_squares) : 0.0f;
        const float k_norm = counts ? problem.norm_factor(k_squares) : 0.0f;
        const float last = kPerChannel ? 0.0f : __shfl_sync(kFullWarp, gates.log2_decay, kChunkLen - 1);
        const auto factors =
            DecayFactors::of(q_norm, k_norm, gates.beta, kPerChannel ? -kLog2Lift : gates.log2_decay, last);
        const float write = gates.beta * k_norm;
        if (lane_index() < kChunkLen) {
            meta().q_norm.at(token) = q_norm;
            meta().k_norm.at(token) = -k_norm;
            meta().write.at(token) = write;
            meta().log2_decay.at(token) = gates.log2_decay;
            stage.q_read[row_of(token)] = factors.q_read;
            stage.k_read[row_of(token)] = factors.k_read;
            if (token == kChunkLen - 1) stage.decay = factors.from_start;
        }
        __syncwarp();
        return kPerChannel ? write : factors.carry;
    }

    // Stores A and N. In paired order a lane has two neighbouring tokens' rows, and four neighbouring tokens' columns.
    __device__ void weigh(Stage& stage, const ChunkSums& sums) const {
        const int quad = lane_index() % 4;
        const Vector<float, 4> write = meta().write.quads[quad], from = meta().log2_decay.quads[quad];
#pragma unroll
        for (int odd = 0; odd < 2; ++odd) {
            const int token = 2 * row_in_block(0) + odd;
            const float q_norm = meta().q_norm.at(token), k_norm = meta().k_norm.at(token);
            const float to = meta().log2_decay.at(token);
            Vector<float, 4> scores, kkt;
#pragma unroll
            for (int j = 0; j < 4; ++j) {
                const int i = j / 2 + 2 * odd + j % 2 * 4;
                const float weight = kPerChannel ? write.at[j] : write.at[j] * ptx::exp2(to - from.at[j]);
                scores.at[j] = 4 * quad + j <= token ? sums.scores(i) * q_norm * weight : 0.0f;
                kkt.at[j] = sums.kkt(i) * k_norm * weight;
            }
            stage.scores.rows[token][quad] = scores;
            if constexpr (kDeltaRule) stage.writes.rows[token][quad] = kkt;
        }
        __syncwarp();
    }

    // Multiplies diag(carry) and A by T in f32: each half of the warp takes one of them, and each lane a row.
    __device__ static void solve(Stage& stage, float carry) {
        const int token = lane_index() % kChunkLen;
        const bool has_scores = lane_index() >= kChunkLen;
        float x[kChunkLen];
#pragma unroll
        for (int j = 0; j < kChunkLen; ++j) x[j] = j == token ? carry : 0.0f;
        if (has_scores) {
#pragma unroll
            for (int quad = 0; quad < 4; ++quad) {
                const Vector<float, 4> four = stage.scores.rows[token][quad];
#pragma unroll
                for (int j = 0; j < 4; ++j) x[4 * quad + j] = four.at[j];
            }
        }
        if constexpr (kDeltaRule) stage.writes.substitute(x);
        __syncwarp();
        StoredBlock& stored = (has_scores ? stage.scores : stage.writes).inverse;
#pragma unroll
        for (int odd = 0; odd < 2; ++odd) {
            const auto [high, low] = SplitOperand::of([&](int i) { return x[2 * i + odd]; });
            const int place = token / 2 + 8 * odd + token % 2 * kBlock;
            stored.high[place] = {{high.pairs[0], high.pairs[1], high.pairs[2], high.pairs[3]}};
            stored.low[place] = {{low.pairs[0], low.pairs[1], low.pairs[2], low.pairs[3]}};
        }
    }

    const Params& params_;
    Shared& shared_;
    int index_;
    FetchedGates gates_;
    int bias_head_ = -1;
};
