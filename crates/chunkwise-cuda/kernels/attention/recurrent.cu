// Linear attention of every kind, token by token in f32.
//
// Grid: any. A block takes (sequence, value head, slice of 32 value columns) tasks in turn, and keeps
// that slice of the state in registers: four neighbouring lanes share a column. Tokens are staged
// in shared memory a few at a time, one per warp, with the norm and the gates applied.
//
// Options: kKeyDim, the K that rows are padded to; kUpdates for each token.
#include "attention/common/problem.cuh"
#include "attention/common/updates.cuh"
#include "config.cuh"
#include "ptx/shared.cuh"
#include "tile/lanes.cuh"

constexpr int kWarps = kThreads / kWarpSize;
constexpr int kParts = kThreads / kColumns;   // lanes per column
constexpr int kQuads = kKeyDim / kParts / 4;  // runs of four rows per lane

struct StagedToken {
    alignas(16) float q[kKeyDim];
    float k[kKeyDim];
    float decay[kKeyDim];
    float v[kColumns];
    float skipped[kColumns];  // the skip's share of the output
    float beta;
};

struct Shared {
    StagedToken tokens[kWarps];
};
static_assert(sizeof(Shared) == kSharedBytes && sizeof(Problem) == kParamBytes && kColumns == kWarpSize);

struct Task {
    i64 sequence;
    int head;
    int first_column;
    Span span;
};

// One warp reads a q or a k into shared memory.
__device__ inline void stage_vector(const Problem& p, const Tensor<4>& x, i64 offset, float scale, float* target) {
    const int lane = threadIdx.x % kWarpSize;
    float values[kKeyDim / kWarpSize], squares = 0.0f;
#pragma unroll
    for (int i = 0; i < kKeyDim / kWarpSize; ++i) {
        const int channel = i * kWarpSize + lane;
        values[i] = channel < p.key_dim ? x.load(offset + channel * x.stride[3]) : 0.0f;
        squares += values[i] * values[i];
    }
    const float factor = scale * p.norm_factor(sum_lanes(squares));
#pragma unroll
    for (int i = 0; i < kKeyDim / kWarpSize; ++i) target[i * kWarpSize + lane] = values[i] * factor;
}

using Position = TokenUpdate<kUpdates, u64>;

__device__ inline void stage_token(const Problem& p, const Task& task, Position update, StagedToken& staged) {
    const int lane = threadIdx.x % kWarpSize, column = task.first_column + lane, head = task.head;
    const Gates& gates = p.gates;
    const auto offset = [&](const Tensor<4>& x, int head, int column = 0, i64 update_stride = 0) {
        return x.offset(task.span.row, 0, head, column) + update.offset(x.stride[1], update_stride);
    };
    stage_vector(p, p.q, offset(p.q, head / p.group), p.scale, staged.q);
    stage_vector(p, p.k, offset(p.k, head / p.group, 0, p.k_update_stride), 1.0f, staged.k);
    const auto raw_decay = [&](int channel) { return gates.log_decay.load(offset(gates.log_decay, head, channel)); };
    for (int channel = lane; channel < kKeyDim; channel += kWarpSize) {
        const bool decays = gates.log_decay.present() && channel < p.key_dim && update.is_first();
        staged.decay[channel] =
            decays ? expf(gates.log_decay_of(raw_decay(channel), gates.constants(head, channel))) : 1.0f;
    }
    const float v = column < p.value_dim ? p.v.load(offset(p.v, head, column, p.v_update_stride)) : 0.0f;
    staged.v[lane] = gates.scales_values ? v * gates.value_scale(raw_decay(0), gates.constants(head, 0)) : v;
    const bool skips = gates.skip.present() && column < p.value_dim;
    staged.skipped[lane] = skips ? v * gates.skip.load(gates.skip.offset(head, column)) : 0.0f;
    if (gates.beta.present() && lane == 0)
        staged.beta = gates.beta_of(gates.beta.load(offset(gates.beta, head, 0, gates.beta.stride[3])));
}

// This lane's share of one column of the state.
struct Column {
    float rows[kQuads][4];

    __device__ static int row_of(int quad) { return 4 * (quad * kParts + threadIdx.x % kParts); }

    // Calls `use(value, element)` for each row that `tensor[slot]` has.
    template <class Use>
    __device__ void for_each(const Problem& p, const Tensor<4>& tensor, i64 slot, int head, int column, Use use) {
        if (slot == kNoSlot || column >= p.value_dim) return;
        tensor.visit(0, [&](auto* data) {
            data += tensor.offset(slot, head, 0, column);
#pragma unroll
            for (int i = 0; i < 4 * kQuads; ++i) {
                const int row = row_of(i / 4) + i % 4;
                if (row < p.key_dim) use(rows[i / 4][i % 4], data + row * tensor.stride[2]);
            }
        });
    }

    // Calls `use(value, factor)` with each row's entry of a staged vector.
    template <class Use>
    __device__ void zip(const float* vector, Use use) {
#pragma unroll
        for (int quad = 0; quad < kQuads; ++quad) {
            const auto factors = *reinterpret_cast<const Vector<float, 4>*>(vector + row_of(quad));
#pragma unroll
            for (int i = 0; i < 4; ++i) use(rows[quad][i], factors.at[i], i);
        }
    }

    __device__ float dot(const float* vector) {
        float sums[4] = {};
        zip(vector, [&](float value, float factor, int i) { sums[i] = fmaf(value, factor, sums[i]); });
        return sum_lanes<1, kParts>((sums[0] + sums[1]) + (sums[2] + sums[3]));
    }

    // Takes one token, and returns its output.
    __device__ float step(const StagedToken& token, bool delta_rule) {
        zip(token.decay, [](float& value, float decay, int) { value *= decay; });
        float written = token.v[threadIdx.x / kParts];
        if (delta_rule) written = token.beta * (written - dot(token.k));
        zip(token.k, [&](float& value, float k, int) { value = fmaf(k, written, value); });
        return dot(token.q) + token.skipped[threadIdx.x / kParts];
    }
};

__device__ inline void run_task(const Problem& p, const Task& task, Shared& shared) {
    const int warp = threadIdx.x / kWarpSize, column = task.first_column + threadIdx.x / kParts;
    const i64 len = task.span.len;
    const States<4>& states = p.states;
    const bool writes = column < p.value_dim && threadIdx.x % kParts == 0;
    const auto store_output = [&](i64 t, float value) {
        const Position update = {u64(task.span.start + t)};
        if (writes && update.is_last())
            p.out.store(p.out.offset(task.span.row, update.token(), task.head, column), value);
    };
    if (states.is_padding(task.sequence)) {
        for (i64 t = 0; t < len; ++t) store_output(t, 0.0f);
        return;
    }
    Column state = {};
    state.for_each(p, states.source, states.start_slot(task.sequence, len), task.head, column,
                   [](float& value, auto* element) { value = ptx::to_float(*element); });
    for (i64 t = 0;; ++t) {
        for (i64 store = 0; store < states.stores && (t == len || states.after.present()); ++store) {
            if (states.store_after(task.sequence, store, len) != t) continue;
            state.for_each(p, states.target, states.store_slot(task.sequence, store, len), task.head, column,
                           [](float value, auto* element) { store_rounded(element, value); });
        }
        if (t == len) return;
        if (t % kWarps == 0) {
            __syncthreads();
            if (t + warp < len) stage_token(p, task, {u64(task.span.start + t + warp)}, shared.tokens[warp]);
            __syncthreads();
        }
        store_output(t, state.step(shared.tokens[t % kWarps], p.gates.beta.present()));
    }
}

extern "C" __global__ void __launch_bounds__(kThreads) attention_recurrent(const __grid_constant__ Problem p) {
    p.check.run_in_blocks(gridDim.x);
    const int slices = ceil_div(p.value_dim, kColumns);
    for (i64 index = blockIdx.x; index < p.sequences.count * p.value_heads * slices; index += gridDim.x) {
        const i64 pair = index / slices, sequence = pair / p.value_heads;
        const Task task = {sequence, int(pair % p.value_heads), int(index % slices) * kColumns,
                           p.sequences.span(sequence)};
        if (p.takes(sequence, task.span.len)) run_task(p, task, ptx::shared_memory<Shared>());
    }
    p.zero_padding(i64(blockIdx.x) * kWarps + threadIdx.x / kWarpSize, i64(gridDim.x) * kWarps);
}
