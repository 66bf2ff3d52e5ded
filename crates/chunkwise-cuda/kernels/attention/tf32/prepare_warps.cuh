// The prepare warps: all of a step's work that does not depend on the state. 16 lanes share a token, and each of them
// has four of every 64 channels.
#pragma once
#include "attention/tf32/layout.cuh"

template <Mode kMode>
class PrepareWarps {
public:
    // `values` is v or do.
    __device__ PrepareWarps(const Problem& problem, const Tensor<4>& values, Shared& shared)
        : problem_(problem), values_(values), shared_(shared) {}

    // Prepares each step that `steps.next()` gives, and passes on the first that does not exist.
    template <class Steps>
    __device__ void run(Steps steps) {
        const int channel = smaller<int>(thread(), problem_.key_dim - 1);
        const GateConstants constants = problem_.gates.constants(shared_.slice.head, channel);
        if (thread() < kKeyDim) shared_.bias[thread()] = constants.bias;
        if (thread() == 0) find_offsets(), shared_.rate = constants.rate;
        Barriers::prepare_warps();
        Step step = steps.next();
        fetch(step);
#pragma unroll 1
        for (u32 turn = 0;; ++turn) {
            Stage& stage = shared_.stages[turn % kStages];
            if (thread() == 0) stage.step = step;
            if (!step.exists) return Barriers::all();
            const float beta = store_inputs(stage, step, shared_.rate);
            step = steps.next();
            // The widest keys leave no registers for loads in flight during the products.
            if constexpr (kKeyQuads < 4) fetch(step);
            Barriers::prepare_warps();
            weigh(stage, shared_.exchange, beta);
            if constexpr (kKeyQuads == 4) fetch(step);
            Barriers::all();
            if constexpr (kStages == 1) Barriers::all();
        }
    }

private:
    static constexpr int kKeyQuads = kKeyDim / 64, kValueQuads = ceil_div(kColumns, 64);
    static constexpr bool kReadsQueries = kMode != Mode::kStates;

    __device__ static u32 thread() { return threadIdx.x % kRoleThreads; }
    __device__ static int token() { return thread() / 16; }
    __device__ static int column(int quad) { return 64 * quad + threadIdx.x % 16 * 4; }

    __device__ void find_offsets() const {
        const auto [sequence, row, head, first_column] = shared_.slice;
        shared_.offsets[kQueries] = problem_.q.offset(row, 0, head / problem_.group);
        shared_.offsets[kKeys] = problem_.k.offset(row, 0, head / problem_.group);
        shared_.offsets[kValues] = values_.offset(row, 0, head);
        shared_.offsets[kDecays] = problem_.gates.log_decay.offset(row, 0, head);
        shared_.offsets[kBetas] = problem_.gates.beta.offset(row, 0, head);
    }

    // Starts the loads of this thread's inputs. Tokens past the step's end get 0.
    __device__ void fetch(const Step& step) {
        const Gates& gates = problem_.gates;
        const bool exists = step.exists && token() < step.inputs;
        const auto offset = [&](const Tensor<4>& tensor, Input input, i64 update_stride = 0) {
            return shared_.offsets[input] + step.update(token()).offset(tensor.stride[1], update_stride);
        };
        const auto fetch_row = [&](const Tensor<4>& tensor, Input input, Quad(&quads)[kKeyQuads]) {
            const i64 first = offset(tensor, input, input == kKeys ? problem_.k_update_stride : 0);
#pragma unroll
            for (int n = 0; n < kKeyQuads; ++n)
                quads[n] = Quad::fetch(tensor, first, column(n), exists ? problem_.key_dim : 0);
        };
        if constexpr (kReadsQueries) fetch_row(problem_.q, kQueries, q_);
        fetch_row(problem_.k, kKeys, k_);
        if constexpr (kPerChannel) fetch_row(gates.log_decay, kDecays, gate_);
        const i64 first = offset(values_, kValues, problem_.v_update_stride);
#pragma unroll
        for (int n = 0; n < kValueQuads; ++n) {
            const int len = exists && column(n) < kColumns ? problem_.value_dim : 0;
            v_[n] = Quad::fetch(values_, first, shared_.slice.first_column + column(n), len);
        }
        decay_ = beta_ = {};
        if (!kPerChannel && exists && gates.log_decay.present())
            decay_ = gates.log_decay.fetch(offset(gates.log_decay, kDecays));
        if (exists && gates.beta.present()) beta_ = gates.beta.fetch(offset(gates.beta, kBetas, gates.beta.stride[3]));
    }

    // Returns the sum of their squares.
    __device__ static float widen(const Tensor<4>& tensor, Quad (&quads)[kKeyQuads]) {
        float squares = 0.0f;
#pragma unroll
        for (Quad& quad : quads) {
            quad.widen(tensor);
            squares = quad.dot(quad, squares);
        }
        return squares;
    }

    __device__ void store_normalised(Stage& stage, bool exists) {
        // Even lanes find the norm of q, and odd ones that of k.
        const float of_q = kReadsQueries ? widen(problem_.q, q_) : 0.0f, of_k = widen(problem_.k, k_);
        const bool is_odd = threadIdx.x % 2;
        const float squares = (is_odd ? of_k : of_q) + __shfl_xor_sync(kFullWarp, is_odd ? of_q : of_k, 1);
        const float norm = problem_.norm_factor(sum_lanes<2, 16>(squares)), own = exists ? norm : 0.0f;
        const float other = __shfl_xor_sync(kFullWarp, own, 1);
#pragma unroll
        for (int n = 0; n < kKeyQuads; ++n) {
            if constexpr (kReadsQueries)
                (q_[n] * (problem_.scale * (is_odd ? other : own))).store(&stage.q[token()][column(n)]);
            (k_[n] * (is_odd ? own : other)).store(&stage.k[token()][column(n)]);
        }
    }

    // These two apply the gate. `decays` is whether the token does.
    __device__ void store_decay(Stage&, Exchange<false>& exchange, bool decays, float rate) {
        const Gates& gates = problem_.gates;
        with_gating<Accuracy::kFull>(gates, [&](auto gating) {
            const float log = gating.log2_decay(gates.log_decay.decode(decay_), {rate, shared_.bias[0]});
            if (column(0) == 0) exchange.logs[token()] = decays ? log : 0.0f;
        });
    }

    __device__ void store_decay(Stage& stage, Exchange<true>& exchange, bool decays, float rate) {
        const Gates& gates = problem_.gates;
        with_gating<Accuracy::kFull>(gates, [&](auto gating) {
#pragma unroll
            for (int n = 0; n < kKeyQuads; ++n) {
                const Quad bias = Quad::load(&shared_.bias[column(n)]);
                gate_[n].widen(gates.log_decay);
#pragma unroll
                for (int i = 0; i < 4; ++i) gate_[n].at[i] = gating.log2_decay(gate_[n].at[i], {rate, bias.at[i]});
            }
        });
#pragma unroll
        for (int n = 0; n < kKeyQuads; ++n) {
            Quad factors, sums;
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const float own = decays ? gate_[n].at[i] : 0.0f;
                factors.at[i] = ptx::exp2(own);
                sums.at[i] = sum_lanes<16>(own);
            }
            factors.store(&stage.carried[token()][column(n)]);
            if (token() % 2 == 0) sums.store(&exchange.log_sums[token() / 2][column(n)]);
        }
    }

    // Stores what `fetch` has loaded, after the norms and the gates. Returns the token's beta.
    __device__ float store_inputs(Stage& stage, const Step& step, float rate) {
        const bool exists = token() < step.inputs;
        store_normalised(stage, exists);
        store_decay(stage, shared_.exchange, exists && step.update(token()).is_first(), rate);
#pragma unroll
        for (int n = 0; n < kValueQuads; ++n) {
            v_[n].widen(values_);
            if constexpr (kMamba) {
                const Gates& gates = problem_.gates;
                v_[n] = v_[n] *
                        (exists ? gates.value_scale(gates.log_decay.decode(decay_), {rate, shared_.bias[0]}) : 0.0f);
            }
            if (column(n) < kColumns) v_[n].store(&stage.values[token()][column(n)]);
        }
        const Gates& gates = problem_.gates;
        return gates.beta.present() ? gates.beta_of(gates.beta.decode(beta_)) : 1.0f;
    }

    // Stores this token's column of A and of N. `carried` starts as its key times beta, and passes each later token's
    // decay.
    __device__ void find_pairs(Stage& stage, Quad (&carried)[kKeyQuads]) const {
        constexpr int kRows = kStepLen / 2;
        const int j = token(), first_in_warp = 2 * (warp_index() % kRoleWarps);
#pragma unroll 1
        for (int top = first_in_warp / kRows * kRows; top < kStepLen; top += kRows) {
            float sums[2 * kRows] = {};
#pragma unroll
            for (int first = 0; first < kRows; first += 2) {
                if (top + first < first_in_warp) continue;
#pragma unroll
                for (int row = first; row < first + 2; ++row) {
#pragma unroll
                    for (int n = 0; n < kKeyQuads; ++n) {
                        const auto at = [&](KeyRows& rows) { return Quad::load(&rows[top + row][column(n)]); };
                        if (top + row > j) carried[n] = carried[n] * at(stage.carried);
                        if constexpr (kReadsQueries) sums[2 * row] = carried[n].dot(at(stage.q), sums[2 * row]);
                        sums[2 * row + 1] = carried[n].dot(at(stage.k), sums[2 * row + 1]);
                    }
                }
            }
            scatter_sums<16>(sums);
            store_pair(stage, top + threadIdx.x % 16 / 2, threadIdx.x % 2, sums[0]);
        }
        if (j >= kRows) store_pair(stage, threadIdx.x % 16 / 2, threadIdx.x % 2, 0.0f);
    }

    // Stores the product of this token's key with the query or the key of token `i`.
    __device__ static void store_pair(Stage& stage, int i, bool with_key, float product) {
        constexpr bool kReversed = kMode == Mode::kReverse;
        const int j = token(), row = kReversed ? i : kStepLen - 1 - j, across = kReversed ? j : kStepLen - 1 - i;
        if (!with_key) {
            (kReversed ? stage.scores[i][j] : stage.scores[j][i]) = j <= i ? product : 0.0f;
        } else {
            stage.kkt.rows[row][across / 4].at[across % 4] = -product;
        }
    }

    __device__ static float* own(KeyRows& rows, int quad) { return &rows[token()][column(quad)]; }

    // Stores this warp's share of K Q^T or of K K^T.
    __device__ static void multiply_keys(Stage& stage, Exchange<false>& exchange) {
        using Left = Tf32Operand<true>;
        constexpr int kShares = Exchange<false>::kShares, kChannels = kKeyDim / kShares;
        const int with_keys = thread() / kWarpSize / kShares, share = thread() / kWarpSize % kShares;
        if (!kReadsQueries && !with_keys) return;
        float sums[2][4] = {};
        const auto multiply = [&](auto add) {
#pragma unroll 4
            for (int first = 0; first < kChannels; first += 8) {
                const int channel = kChannels * share + first;
                const Left keys = Left::load_paired(&stage.k[0][channel], kKeyStride);
                add(keys, channel, 0), add(keys, channel, 1);
            }
        };
        if (with_keys) {
            // The left operand holds the right one's values too.
            multiply([&](const Left& keys, int, int half) {
                multiply_add(sums[half], keys.parts, keys.parts[half], keys.parts[half + 2]);
            });
        } else {
            multiply([&](const Left& keys, int channel, int half) {
                keys.add_paired(sums[half], &stage.q[8 * half][channel], kKeyStride);
            });
        }
#pragma unroll
        for (int n = 0; n < 8; n += 2) {
            float* first = &exchange.pairs[with_keys][share][Left::row(n % 4)][n / 4 * 8 + Left::column(0)];
            *reinterpret_cast<Vector<float, 2>*>(first) = {{sums[n / 4][n % 4], sums[n / 4][n % 4 + 1]}};
        }
    }

    // These two find A and N, and apply the decays to the tiles of q and k. Here a thread has the pair of tokens (i,
    // j).
    __device__ void weigh(Stage& stage, Exchange<false>& exchange, float beta) const {
        const int i = threadIdx.x % 16, j = token();
        const float log = exchange.logs[i];
        const float weight = beta * ptx::exp2(prefix_sum<16>(i > j ? log : 0.0f));
        const float carry = __shfl_sync(kFullWarp, weight, lane_index() | 15);
        const float from_start = ptx::exp2(sum_lanes<1, 16>(i <= j ? log : 0.0f)), total = sum_lanes<1, 16>(log);
        multiply_keys(stage, exchange);
        if (thread() >= kRoleThreads - kKeyDim) stage.decay[thread() % kKeyDim] = ExactDecay::of(total);
        Barriers::prepare_warps();
#pragma unroll
        for (int with_key = !kReadsQueries; with_key < 2; ++with_key) {
            float sum = 0.0f;
#pragma unroll
            for (const auto& share : exchange.pairs[with_key]) sum += share[j][i];
            store_pair(stage, i, with_key, sum * weight);
        }
#pragma unroll
        for (int n = 0; n < kKeyQuads; ++n) {
            if constexpr (kReadsQueries) (Quad::load(own(stage.q, n)) * from_start).store(own(stage.q, n));
            const Quad k = Quad::load(own(stage.k, n));
            (k * -from_start).store(own(stage.k, n));
            (k * carry).store(own(stage.carried, n));
        }
    }

    __device__ void weigh(Stage& stage, Exchange<true>& exchange, float beta) const {
        Quad carried[kKeyQuads], from_start[kKeyQuads];
#pragma unroll
        for (int n = 0; n < kKeyQuads; ++n) carried[n] = Quad::load(own(stage.k, n)) * beta;
        find_pairs(stage, carried);
#pragma unroll
        for (int n = 0; n < kKeyQuads; ++n) from_start[n] = Quad::load(own(stage.carried, n));
#pragma unroll 2
        for (int i = 0; i < token(); ++i) {
#pragma unroll
            for (int n = 0; n < kKeyQuads; ++n)
                from_start[n] = from_start[n] * Quad::load(&stage.carried[i][column(n)]);
        }
        if (thread() < kKeyDim) {
            float sum = 0.0f;
#pragma unroll
            for (int warp = 0; warp < kRoleWarps; ++warp) sum += exchange.log_sums[warp][thread()];
            stage.decay[thread()] = ExactDecay::of(sum);
        }
        Barriers::prepare_warps();
#pragma unroll
        for (int n = 0; n < kKeyQuads; ++n) {
            if constexpr (kReadsQueries) (Quad::load(own(stage.q, n)) * from_start[n]).store(own(stage.q, n));
            (Quad::load(own(stage.k, n)) * from_start[n] * -1.0f).store(own(stage.k, n));
            carried[n].store(own(stage.carried, n));
        }
    }

    const Problem& problem_;
    const Tensor<4>& values_;
    Shared& shared_;
    Quad q_[kKeyQuads], k_[kKeyQuads], gate_[kKeyQuads], v_[kValueQuads];
    Fetched decay_, beta_;
};
