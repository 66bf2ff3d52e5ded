// Each value head's dq and dk, and each chunk's `PartialSums`s, in f32's accuracy. `problem.cuh` has the mathematics.
//
// Grid: one block per (slot, value head, 64 channels). It first sums over the value columns on tensor cores
// (`products.cuh`). Then each thread has one channel of one block of 16 tokens, and adds the terms of the pairs of
// tokens in f32. It multiplies by one token's decay at a time, as in Horner's rule, which is exact for any decay.
//
// Options: kSplit, which takes each operand of a product in two TF32 parts; kAligned, as for `Quad`.
#include "attention/backward/tf32/products.cuh"

// Fills `shared.inputs`, beta and the norms. 16 lanes share a token. Tokens past the chunk's end are 0, and do not
// decay.
__device__ inline void load_inputs(const Params& params, Shared& shared, const Task& task) {
    const Problem& problem = params.problem;
    const Gates& gates = problem.gates;
    const int left = threadIdx.x % 16 * 4, channel = task.first_channel + left;
#pragma unroll 1
    for (int token = threadIdx.x / 16; token < kChunkLen; token += kThreads / 16) {
        const bool exists = token < task.chunk.inputs;
        const int len = exists ? problem.key_dim : 0, key_head = u32(task.head) / u32(problem.group);
        const auto offset = [&](const Tensor<4>& tensor, int head) {
            return tensor.offset(task.chunk.row, task.chunk.token + token, head);
        };
        const auto fetch = [&](const Tensor<4>& tensor, int head, int column) {
            return Quad::fetch(tensor, offset(tensor, head), column, len);
        };
        Quad q = fetch(problem.q, key_head, channel), k = fetch(problem.k, key_head, channel), decay = {};
        float beta = 1.0f, squares[2] = {};
        if (params.per_channel) {
            decay = fetch(gates.log_decay, task.head, channel);
            decay.widen(gates.log_decay);
        } else if (exists && gates.log_decay.present()) {
            const float raw = gates.log_decay.load(offset(gates.log_decay, task.head));
            decay = {{raw, raw, raw, raw}};
        }
        if (exists && params.delta_rule()) beta = gates.beta_of(gates.beta.load(offset(gates.beta, task.head)));
#pragma unroll 1
        for (int column = left; problem.normalize && column < len; column += kChannels) {
            Quad both[] = {fetch(problem.q, key_head, column), fetch(problem.k, key_head, column)};
#pragma unroll
            for (int i = 0; i < 2; ++i) {
                both[i].widen(i == 0 ? problem.q : problem.k);
                squares[i] = both[i].dot(both[i], squares[i]);
            }
        }
        const float q_norm = problem.norm_factor(sum_lanes<1, 16>(squares[0])) * problem.scale;
        const float k_norm = problem.norm_factor(sum_lanes<1, 16>(squares[1]));
        q.widen(problem.q);
        k.widen(problem.k);
        (q * (exists ? q_norm : 0.0f)).store(&shared.inputs.q[token][left]);
        (k * (exists ? k_norm : 0.0f)).store(&shared.inputs.k[token][left]);
        with_gating<Accuracy::kFull>(gates, [&](auto gating) {
#pragma unroll
            for (int i = 0; i < 4; ++i)
                decay.at[i] = exists ? ptx::exp2(gating.log2_decay(decay.at[i], shared.constants[left + i])) : 1.0f;
        });
        decay.store(&shared.inputs.decay[token][left]);
        if (left == 0) shared.beta[token] = beta, shared.q_norm[token] = q_norm, shared.k_norm[token] = k_norm;
    }
}

// One channel of one block of tokens.
class Channel {
public:
    // Takes the products with the states out of shared memory.
    __device__ Channel(const Params& params, Shared& shared, const Task& task)
        : params_(params), shared_(shared), task_(task) {
#pragma unroll
        for (int i = 0; i < kBlock; ++i) {
            d_q_[i] = shared.products.queries[first() + i][channel()];
            d_read_[i] = shared.products.reads[first() + i][channel()];
            d_written_[i] = shared.products.writes[first() + i][channel()];
        }
    }

    // `states` is this thread's share of the sum of S dS'.
    __device__ void run(float states) {
        const float whole = decay_products(states);
        add_earlier_blocks();
        add_later_blocks();
        add_own_block();
        float steps[kBlock];
        store_keys_and_beta(steps);
        if (params_.per_channel) return store_decay(steps, whole);
        const float all = sum_lanes(whole);
        if (lane_index() == 0) partial().whole[block()] = all;
        store_sums(steps, partial().decay);
    }

private:
    __device__ static int channel() { return threadIdx.x % kChannels; }
    __device__ static int block() { return threadIdx.x / kChannels; }
    __device__ static int first() { return kBlock * block(); }

    // Keeps the compiler from starting more loads of an unrolled loop than the registers hold.
    __device__ static void limit_loads(int i) {
        if (i % 4 == 0) __syncwarp();
    }

    __device__ float q(int token) const { return shared_.inputs.q[token][channel()]; }
    __device__ float k(int token) const { return shared_.inputs.k[token][channel()]; }
    __device__ float decay(int token) const { return shared_.inputs.decay[token][channel()]; }
    __device__ float write(int token) const { return shared_.beta[token] * k(token); }

    // The last token's write to the state has no decay, so it adds nothing to the decay's gradient.
    __device__ float carried(int i, float d_written) const {
        return first() + i < task_.chunk.inputs - 1 ? write(first() + i) * d_written : 0.0f;
    }

    __device__ PartialSums& partial() const {
        const int index = (task_.first_channel + channel()) / kWarpSize;
        return params_.partials[task_.place * params_.partials_per_head + index];
    }

    // Applies the decay of the other blocks to the products with the states. Returns this thread's share of the term
    // that is in every token's gradient of the decay.
    __device__ float decay_products(float states) {
        float before = 1.0f, after = 1.0f;
#pragma unroll 4
        for (int token = 0; token < first(); ++token) before *= decay(token);
#pragma unroll 4
        for (int token = first() + kBlock; token < kChunkLen; ++token) after *= decay(token);
        float whole = 0.0f, to_end = 1.0f;
#pragma unroll
        for (int i = kBlock - 1; i >= 0; --i) {
            d_q_[i] *= before, d_read_[i] *= before, d_written_[i] *= after;
            whole += carried(i, d_written_[i] * to_end);
            to_end *= decay(first() + i);
            limit_loads(i);
        }
        return fmaf(before * to_end * after, states, whole);
    }

    __device__ void add_earlier_blocks() {
        float between = 1.0f;
#pragma unroll 1
        for (int j = first() - 4; j >= 0; j -= 4) {
            Quad writes;
#pragma unroll
            for (int n = 3; n >= 0; --n) writes.at[n] = write(j + n) * between, between *= decay(j + n);
#pragma unroll
            for (int i = 0; i < kBlock; ++i) {
                d_q_[i] = writes.dot(Quad::load(&shared_.scores[first() + i][j]), d_q_[i]);
                d_read_[i] = writes.dot(Quad::load(&shared_.kkt[first() + i][j]), d_read_[i]);
            }
        }
    }

    // Calls `use(j, score, kkt)` for the pairs of `token` with this block's first `count` tokens.
    template <class Use>
    __device__ void for_each_pair(int token, int count, Use use) const {
#pragma unroll
        for (int j = 0; j < count; j += 4) {
            const Quad scores = Quad::load(&shared_.scores[token][first() + j]);
            const Quad kkt = Quad::load(&shared_.kkt[token][first() + j]);
#pragma unroll
            for (int n = 0; n < 4; ++n) {
                if (j + n < count) use(j + n, scores.at[n], kkt.at[n]);
            }
        }
    }

    __device__ void add_later_blocks() {
        float between = 1.0f;
#pragma unroll 2
        for (int token = first() + kBlock; token < kChunkLen; ++token) {
            between *= decay(token);
            const float query = q(token) * between, key = k(token) * between;
            for_each_pair(token, kBlock, [&](int j, float score, float kkt) {
                d_written_[j] = fmaf(score, query, fmaf(kkt, key, d_written_[j]));
            });
        }
    }

    __device__ void add_own_block() {
        float writes[kBlock], from_start = 1.0f;
#pragma unroll
        for (int i = 0; i < kBlock; ++i) {
            limit_loads(i);
            const float own_decay = decay(first() + i);
            from_start *= own_decay;
            d_q_[i] *= from_start, d_read_[i] *= from_start;
            for_each_pair(first() + i, i, [&](int j, float score, float kkt) {
                writes[j] *= own_decay;
                d_q_[i] = fmaf(score, writes[j], d_q_[i]);
                d_read_[i] = fmaf(kkt, writes[j], d_read_[i]);
            });
            writes[i] = write(first() + i);
        }
#pragma unroll
        for (int i = kBlock - 1; i > 0; --i) {
            limit_loads(i + 1);
            const float query = q(first() + i), key = k(first() + i), own_decay = decay(first() + i);
            for_each_pair(first() + i, i, [&](int j, float score, float kkt) {
                d_written_[j] = fmaf(score, query, fmaf(kkt, key, d_written_[j])) * own_decay;
            });
        }
    }

    // Sums a number for each of the block's tokens over the warp's channels.
    __device__ static void store_sums(float (&values)[kBlock], float (&target)[kChunkLen]) {
        scatter_sums<kBlock>(values);
        const float sum = sum_lanes<kBlock>(values[0]);
        if (lane_index() < kBlock) target[first() + lane_index()] = sum;
    }

    // Also sets `steps`, whose sum from a token on is in that token's gradient of the decay.
    __device__ void store_keys_and_beta(float (&steps)[kBlock]) const {
        const int in_head = task_.first_channel + channel();
        const Tensor<4>& layout = params_.d_keys[0];
        const i64 offset = layout.offset(task_.chunk.slot, first(), task_.head, in_head);
        float d_betas[kBlock];
#pragma unroll
        for (int i = 0; i < kBlock; ++i) {
            limit_loads(i);
            const int token = first() + i;
            const float own = shared_.scores[token][token], beta = shared_.beta[token];
            const float d_written = fmaf(own, q(token), d_written_[i]);
            steps[i] = fmaf(q(token), d_q_[i], fmaf(k(token), d_read_[i], -carried(i, d_written_[i])));
            // dbeta is also dv.W / beta, which has none of the cancellation between correlated keys.
            const float direct = in_head == 0 ? -shared_.kkt[token][token] * ptx::reciprocal(beta) : 0.0f;
            d_betas[i] = fabsf(beta) < kMinBeta ? k(token) * d_written : direct;
            if (in_head >= params_.problem.key_dim) continue;
            const i64 at = offset + i * layout.stride[1];
            *params_.d_keys[0].at<float>(at) = fmaf(own, write(token), d_q_[i]) * shared_.q_norm[token];
            *params_.d_keys[1].at<float>(at) = fmaf(beta, d_written, d_read_[i]) * shared_.k_norm[token];
        }
        store_sums(d_betas, partial().beta);
    }

    // Gives `use(block, first, second)` the two numbers of each thread that has this channel.
    template <class Use>
    __device__ void exchange(int round, float first, float second, Use use) const {
        auto& numbers = shared_.exchanged[round];
        numbers[0][block()][channel()] = first, numbers[1][block()][channel()] = second;
        __syncthreads();
#pragma unroll
        for (int other = 0; other < kChunkBlocks; ++other)
            use(other, numbers[0][other][channel()], numbers[1][other][channel()]);
    }

    // Takes the gradient of a decay per channel through the gate.
    __device__ void store_decay(float (&steps)[kBlock], float whole) const {
        const Gates& gates = params_.problem.gates;
#pragma unroll
        for (int i = kBlock - 2; i >= 0; --i) steps[i] += steps[i + 1];
        float later = 0.0f;
        exchange(0, steps[0], whole,
                 [&](int other, float sum, float share) { later += other > block() ? sum + share : share; });
        const int in_head = task_.first_channel + channel();
        const bool exists = in_head < params_.problem.key_dim;
        const int inputs = exists ? task_.chunk.inputs - first() : 0;
        const auto for_each = [&](const Tensor<4>& tensor, auto use) {
            tensor.visit(tensor.offset(task_.chunk.row, task_.chunk.token + first(), task_.head, in_head),
                         [&](auto* at) {
#pragma unroll
                             for (int i = 0; i < kBlock; ++i, at += tensor.stride[1]) {
                                 if (i < inputs) use(i, at);
                             }
                         });
        };
        float raw[kBlock] = {};
        for_each(gates.log_decay, [&](int i, auto* element) { raw[i] = ptx::to_float(*element); });
        const GateConstants constants = shared_.constants[channel()];
        GateGradients own = {}, sums = {};
        with_gating<Accuracy::kFull>(gates, [&](auto gating) {
#pragma unroll
            for (int i = 0; i < kBlock; ++i) {
                const GateGradients gradients = gating.gradients(steps[i] + later, raw[i], constants);
                steps[i] = gradients.raw;
                if (i < inputs) own += gradients;
            }
        });
        if (params_.d_channels.present())
            for_each(params_.d_channels, [&](int i, auto* element) { store_rounded(element, steps[i]); });
        exchange(1, own.raw, own.a_log, [&](int, float d_raw, float d_a_log) { sums += {d_raw, d_a_log}; });
        if (block() > 0) return;
        const float totals[] = {sum_lanes(sums.a_log), sum_lanes(sums.raw)};
        if (lane_index() < 2) partial().whole[lane_index()] = lane_index() == 0 ? totals[0] : totals[1];
        if (params_.bias_sums != nullptr && exists)
            params_.bias_sums_of(task_.chunk.slot, task_.head)[in_head] = sums.raw;
    }

    const Params& params_;
    Shared& shared_;
    const Task& task_;
    float d_q_[kBlock], d_read_[kBlock], d_written_[kBlock];  // dq, dp and dw
};

extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks)
    attention_backward_tf32(const __grid_constant__ Params params) {
    Shared& shared = ptx::shared_memory<Shared>();
    const Task& task = shared.task;
    if (threadIdx.x == 0) {
        const u32 slices = ceil_div<u32>(params.problem.key_dim, kChannels), heads = params.problem.value_heads;
        const u32 place = blockIdx.x / slices;
        shared.task = {params.chunk_in(place / heads), place, int(place % heads), int(blockIdx.x % slices) * kChannels};
    }
    __syncthreads();
    if (task.chunk.inputs == 0) return;
    if (threadIdx.x < kChannels) {
        const int channel = smaller<int>(task.first_channel + threadIdx.x, params.problem.key_dim - 1);
        shared.constants[threadIdx.x] = params.problem.gates.constants(task.head, channel);
    }
    const float states = ColumnSums().run(params, shared, task);
    __syncthreads();
    Channel channel(params, shared, task);
    __syncthreads();
    load_inputs(params, shared, task);
    __syncthreads();
    channel.run(states);
}
