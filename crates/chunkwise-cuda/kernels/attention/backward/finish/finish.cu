// The last step of the backward pass: adds up the `PartialSums`s, takes them through the gate and the sigmoid, and
// zeroes the gradients of padding.
//
// Grid: any. Four lanes take one chunk of one value head. A warp so covers eight neighbouring heads, whose values for a
// token lie in one 32-byte sector.
#include "attention/backward/problem.cuh"
#include "common/launch.cuh"
#include "common/packed.cuh"
#include "tile/block.cuh"

// The gradients that have a time axis.
enum Result { kQ, kK, kV, kDecay, kBeta, kResults };

struct FinishParams {
    Params backward;
    Tensor<4> results[kResults];  // any may be absent
    float* head_sums;             // [slots, 2, HV] or null: each chunk's gradients of a bias and of a_log
    bool is_last;                 // whether no other stretch runs after this one
};
static_assert(sizeof(FinishParams) == kParamBytes);

constexpr int kLanes = 4, kTokens = kChunkLen / kLanes;

// Calls `run(task)` for this warp's tasks.
template <class Run>
__device__ inline void for_each_task(i64 tasks, Run run) {
    const i64 warps = i64(gridDim.x) * (kThreads / kWarpSize);
#pragma unroll 1
    for (i64 task = i64(blockIdx.x) * (kThreads / kWarpSize) + threadIdx.x / kWarpSize; task < tasks; task += warps)
        run(task);
}

// A lane's run of a chunk's tokens. All lanes make the same calls, whether or not they have tokens.
class Run {
public:
    __device__ Run(const FinishParams& params, u32 place)
        : params_(params), gates_(params.backward.problem.gates), first_(lane_index() % kLanes * kTokens) {
        const Params& backward = params.backward;
        slot_ = place / u32(backward.problem.value_heads);
        head_ = place % u32(backward.problem.value_heads);
        if (slot_ < backward.slots) chunk_ = backward.chunk_in(slot_);
        partials_ = backward.partials + place * backward.partials_per_head;
        parts_ = chunk_.inputs > 0 ? backward.partials_per_head : 0;
    }

    __device__ void finish() const {
        const Params& backward = params_.backward;
        if (params_.results[kBeta].present()) finish_beta();
        GateSlopes sums = {};
        if (backward.per_channel) {
            for (int part = first_ / kTokens; part < parts_; part += kLanes) {
                sums = {sums.raw + partials_[part].whole[1], sums.a_log + partials_[part].whole[0]};
            }
        } else if (gates_.log_decay.present()) {
            sums = finish_decay();
        }
        sums = {sum_lanes<1, kLanes>(sums.raw), sum_lanes<1, kLanes>(sums.a_log)};
        if (slot_ >= backward.slots) return;
        if (params_.head_sums != nullptr && first_ == 0) {
            float* of_slot = params_.head_sums + 2 * i64(slot_) * backward.problem.value_heads;
            of_slot[head_] = sums.raw;
            of_slot[backward.problem.value_heads + head_] = sums.a_log;
        }
        if (backward.bias_sums == nullptr || chunk_.inputs > 0) return;
        for (int channel = first_ / kTokens; channel < backward.problem.key_dim; channel += kLanes) {
            backward.bias_sums_of(slot_, head_)[channel] = 0.0f;
        }
    }

private:
    using Values = float[kTokens];

    __device__ bool has(int i) const { return first_ + i < chunk_.inputs; }

    // Calls `use(i, element)` for each token that exists.
    template <class Use>
    __device__ void for_each(const Tensor<4>& tensor, Use use) const {
        tensor.visit(tensor.offset(chunk_.row, chunk_.token + first_, head_), [&](auto* first) {
#pragma unroll
            for (int i = 0; i < kTokens; ++i) {
                if (has(i)) use(i, first + i * tensor.stride[1]);
            }
        });
    }

    __device__ void load(const Tensor<4>& tensor, Values& values) const {
        for_each(tensor, [&](int i, auto* element) { values[i] = ptx::to_float(*element); });
    }

    __device__ void store(Result result, const Values& values) const {
        if (!params_.results[result].present()) return;
        for_each(params_.results[result], [&](int i, auto* element) { store_rounded(element, values[i]); });
    }

    // Adds this run of a `PartialSums`'s numbers.
    __device__ void add(const float (&numbers)[kChunkLen], Values& sums) const {
#pragma unroll
        for (int quad = 0; quad < kTokens; quad += 4) {
            const auto four = Packed<f32, 4>::load(numbers + first_ + quad);
#pragma unroll
            for (int i = 0; i < 4; ++i) sums[quad + i] += has(quad + i) ? four[i] : 0.0f;
        }
    }

    __device__ void finish_beta() const {
        Values logits = {}, sums = {};
        if (gates_.beta_is_logit) load(gates_.beta, logits);
#pragma unroll 2
        for (int part = 0; part < parts_; ++part) add(partials_[part].beta, sums);
#pragma unroll
        for (int i = 0; i < kTokens; ++i) sums[i] *= gates_.beta_slope(logits[i]);
        store(kBeta, sums);
    }

    // For a decay per head. Returns this lane's part of the gradients of the bias and of a_log.
    __device__ GateSlopes finish_decay() const {
        Values raw = {}, steps = {};
        load(gates_.log_decay, raw);
        float whole = 0.0f;
#pragma unroll 2
        for (int part = 0; part < parts_; ++part) {
            add(partials_[part].decay, steps);
            const auto four = Packed<f32, 4>::load(partials_[part].whole);
            whole += (four[0] + four[1]) + (four[2] + four[3]);
        }
#pragma unroll
        for (int i = kTokens - 2; i >= 0; --i) steps[i] += steps[i + 1];
#pragma unroll
        for (int lane = kLanes - 1; lane > 0; --lane) {
            const float later = __shfl_sync(kFullWarp, steps[0], lane, kLanes);
            whole += first_ < lane * kTokens ? later : 0.0f;
        }
        const GateConstants constants = gates_.constants(head_, 0);
        GateSlopes sums = {};
        with_gating(gates_, [&](auto gating) {
#pragma unroll
            for (int i = 0; i < kTokens; ++i) {
                const GateSlopes slopes = gating.slopes(raw[i], constants);
                const float d_decay = whole + steps[i];
                steps[i] = d_decay * slopes.raw;
                if (has(i)) sums = {sums.raw + steps[i], sums.a_log + d_decay * slopes.a_log};
            }
        });
        store(kDecay, steps);
        return sums;
    }

    const FinishParams& params_;
    const Gates& gates_;
    int first_;
    u32 slot_;
    int head_;
    Chunk chunk_ = {};
    const PartialSums* partials_;
    int parts_;
};

__device__ inline void zero_padding(const FinishParams& params) {
    const Problem& problem = params.backward.problem;
    const Sequences& sequences = problem.sequences;
    const i64 before = sequences.boundary(0), end = larger(sequences.boundary(sequences.count), before);
    const int heads = problem.value_heads;
    for_each_task((before + sequences.tokens - end) * heads, [&](i64 task) {
        const i64 index = task / heads;
        const int token = int(index < before ? index : index - before + end), head = int(task % heads);
#pragma unroll 1
        for (int result = head < heads / problem.group ? kQ : kV; result < kResults; ++result) {
            const Tensor<4>& tensor = params.results[result];
            const bool has_channels = result < kV || (result == kDecay && params.backward.per_channel);
            const int columns = has_channels ? problem.key_dim : result == kV ? problem.value_dim : 1;
#pragma unroll 1
            for (int column = lane_index(); tensor.present() && column < columns; column += kWarpSize)
                tensor.store(tensor.offset(0, token, head, column), 0.0f);
        }
    });
}

extern "C" __global__ void __launch_bounds__(kThreads, 4)
    attention_backward_finish(const __grid_constant__ FinishParams params) {
    follow_earlier_kernels();
    if (params.is_last) params.backward.problem.check.run_in_blocks(gridDim.x);
    constexpr u32 kRuns = kWarpSize / kLanes;
    const u32 places = params.backward.slots * params.backward.problem.value_heads;
    for_each_task(ceil_div<u32>(places, kRuns),
                  [&](u32 task) { Run(params, kRuns * task + lane_index() / kLanes).finish(); });
    if (params.is_last && params.backward.problem.sequences.packed()) zero_padding(params);
}
