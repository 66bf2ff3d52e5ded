// A prepare warp, the producer: all of a chunk's work that does not depend on the state.
//
// The products use q and k without their norms. Those and beta are applied afterwards, as factors on the rows and
// columns of the 16 x 16 results. The carried keys have no norm either, so T's rows include k's.
#pragma once
#include "attention/common/decay.cuh"
#include "attention/sm90_channels/copies.cuh"
#include "attention/sm90_channels/products.cuh"

class PrepareWarp {
public:
    __device__ PrepareWarp(const Params& params, Shared& shared) : params_(params), shared_(shared) {}

    // `index` counts the block's prepare warps.
    __device__ void run(u32 index) {
        constexpr u32 kStride = kClusterBlocks * kPrepareWarps;
        const Gates& gates = params_.problem.gates;
        u32 number = kPaired ? 2 * index + ptx::cluster_rank() : index;
        for (bool exists = kLoadsEarly && request(number);; number += kStride) {
            if constexpr (!kLoadsEarly) exists = request(number);
            if (!exists) break;
            const Stage stage = shared_.origin_of(number);
            const Chunk& chunk = stage.meta.chunk;
            const int inputs = chunk.extent.inputs;
            GateReader<kChunkLen> betas;
            if constexpr (kDeltaRule) betas.fetch(gates.beta, chunk.row, chunk.token, chunk.head, inputs);
            store_bias(stage.meta);
            stage.wait(stage.meta.loaded);
            if (inputs < kChunkLen) clear_rows(stage.tiles, inputs);
            const BlockColumn blocks(stage.tiles);
            const bool is_mild = apply_gate(gates, stage, blocks, inputs);
            const auto beta = [&] { return betas.betas(gates, inputs, kDeltaRule).at[0]; };
            if (is_mild && leads_in(params_, inputs, chunk.extent.outputs)) {
                const ChunkProducts products = find_products<false>(stage, blocks, true);
                solve<false>(stage, blocks, products, beta(), kChunkLen);
            } else {
                const ChunkProducts products = find_products<kOutputs>(stage, blocks, is_mild);
                const float own_beta = beta();
                if constexpr (kLoadsEarly) exists = request(number + kStride);
                solve<kOutputs>(stage, blocks, products, own_beta, inputs);
            }
            publish(number);
        }
        // The state warps stop at the first chunk that does not exist.
        if (!kPaired || follows_a_chunk_) publish(number);
    }

private:
    // With enough spare stages, the next chunk's stage is free before the solve, which then hides the loads' latency.
    static constexpr bool kLoadsEarly = !kPaired && kStages >= kPrepareWarps + 4;

    // Finds the chunk of that number and starts loading it. Returns whether there is one.
    __device__ bool request(u32 number) {
        constexpr u32 kTurn = kClusterBlocks * kPrepareWarps;
        const Problem& problem = params_.problem;
        const Stage stage = shared_.origin_of(number);
        const auto wait_for_stage = [&] {
            if (stage.lap > 0) ptx::mbarrier_wait(stage.meta.released, (stage.lap - 1) % 2);
        };
        // In a pair the warp has only one stage, and the state warps would wait for whatever it does after its release.
        Chunk& chunk = kPaired ? shared_.upcoming[number / 2 % kPrepareWarps] : stage.meta.chunk;
        if constexpr (!kPaired) wait_for_stage();
#pragma unroll 1
        for (u32 next = kPaired && number > 0 ? number - 1 : number; next <= number; ++next) {
            shared_.scheduler.next(problem, params_.schedule, next % kTurn, next / kTurn, chunk);
            if (next == 0 && lane_index() == 0) {
                shared_.first = chunk;
                ptx::mbarrier_arrive(shared_.first_found);
            }
            if (next < number) follows_a_chunk_ = chunk.extent.exists;
            if (!kPaired) break;
        }
        const Copies copies(params_, chunk);
        if constexpr (kPaired) {
            const u32 own = lane_index() % (sizeof(Chunk) / sizeof(Vec128));
            const Vec128 words = reinterpret_cast<const Vec128*>(&chunk)[own];
            wait_for_stage();
            if (own == lane_index()) reinterpret_cast<Vec128*>(&stage.meta.chunk)[own] = words;
        }
        return copies.load(stage);
    }

    __device__ void publish(u32 number) const {
        ptx::async_proxy_fence();
        ptx::mbarrier_arrive(shared_.origin_of(number).meta.prepared);
        if constexpr (kPaired) send_chunk(shared_, number);
    }

    // Reads the bias of the channel `first`, and of those 8, 64 and 72 higher.
    __device__ void read_bias(int head, int first) {
        const Tensor<2>& bias = params_.problem.gates.dt_bias;
        const int key_dim = params_.problem.key_dim;
        const auto channel = [&](int i) { return first + i % 2 * 8 + i / 2 * kSubtileColumns; };
        Fetched fetched[4] = {};
#pragma unroll
        for (int i = 0; i < 4 && bias.present(); ++i)
            fetched[i] = bias.fetch(bias.offset(head, smaller(channel(i), key_dim - 1)));
#pragma unroll
        for (int i = 0; i < 4; ++i) bias_.at[i] = channel(i) < key_dim ? bias.decode(fetched[i]) : kClosedGate;
        bias_head_ = head;
    }

    // The warp keeps the latest head's bias in its registers, and copies it to each stage.
    __device__ void store_bias(StageMeta& meta) {
        const int lane = lane_index(), head = meta.chunk.head;
        if (head != bias_head_) read_bias(head, lane / 8 * kBlock + lane % 8);
        meta.bias[lane / 8][lane % 8] = bias_;
        __syncwarp();
    }

    // The factor that normalises this lane's token, from the diagonal of `squares`.
    __device__ float norm_of(const BlockSum& squares, int lane, int inputs) const {
        const int token = lane % kChunkLen, owner = token % 8 * 4 + token % 8 / 2;
        const bool is_odd = lane / 4 % 2;
        const float top = __shfl_sync(kFullWarp, is_odd ? squares(1) : squares(0), owner);
        const float bottom = __shfl_sync(kFullWarp, is_odd ? squares(7) : squares(6), owner);
        return token < inputs ? params_.problem.norm_factor(token < 8 ? top : bottom) : 0.0f;
    }

    // Stores the per-token factors, T and A. Lanes l and l + 16 both handle token l.
    template <bool kQueries>
    __device__ void solve(Stage stage, const BlockColumn& blocks, const ChunkProducts& products, float beta,
                          int inputs) const {
        const PairSums& sums = products.pairs;
        auto& made = stage.tiles.made;
        const int lane = lane_index(), top = lane / 4, left = lane % 4 * 2;
        const auto of_token = [](float value, int token) { return __shfl_sync(kFullWarp, value, token); };
        const float k_norm = norm_of(sums.kkt, lane, inputs);
        if (lane < kChunkLen) stage.meta.k_read[lane] = kDeltaRule ? -k_norm / kLift : k_norm;
        Operand scores;
        if constexpr (kQueries) {
            float rows[2];
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                const float q_norm = params_.problem.scale * params_.problem.norm_factor(products.q_squares[2 * half]);
                rows[half] = top + 8 * half < inputs ? q_norm : 0.0f;
                if (left == 0) stage.meta.q_read[top + 8 * half] = rows[half] / kLift;
            }
            scores = Operand::of([&](int i) {
                const bool is_past = i / 2 == 1 || (i / 2 != 2 && left + i % 2 <= top);
                return is_past ? sums.scores(i) * rows[i / 2 % 2] : 0.0f;
            });
        }
        if constexpr (kDeltaRule) {
            const float write = beta * k_norm;
            const float rows[] = {of_token(k_norm, top), of_token(k_norm, top + 8)};
            float columns[4];
#pragma unroll
            for (int i = 0; i < 4; ++i) columns[i] = of_token(write, left + i % 2 + i / 2 * 8);
            made.kkt.set([&](int i) { return -sums.kkt(i) * rows[i / 2 % 2] * columns[i / 4 * 2 + i % 2]; });
            const auto [high, low] = made.kkt.inverse_row(write);
            blocks[kWritesHigh].own(made.pairs) = {{high.pairs[0], high.pairs[1], high.pairs[2], high.pairs[3]}};
            blocks[kWritesLow].own(made.pairs) = {{low.pairs[0], low.pairs[1], low.pairs[2], low.pairs[3]}};
        }
        if constexpr (kQueries) blocks[kScores].store(scores, made.pairs);
    }

    const Params& params_;
    Shared& shared_;
    Vector<float, 4> bias_ = {};
    int bias_head_ = -1;
    bool follows_a_chunk_ = true;  // whether the chunk before the latest one exists
};
