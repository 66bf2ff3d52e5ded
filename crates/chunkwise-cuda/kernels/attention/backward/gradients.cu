// The third step of the backward pass: dq, dk and each chunk's `Share`s, for all chunks at once. `problem.cuh` has
// the mathematics.
//
// Grid: persistent, one block per multiprocessor. Each of its two warpgroups has one panel of a `Task`'s channels.
// For each head they sum over the value columns, a `Stage` at a time, and warpgroup 0 also sums do.W and warpgroup 1
// dv.W. Then `heads.cuh` or `channels.cuh` adds the pairs of tokens. With two stages, the loads run two ahead of the
// products, into the next head or task.
//
// Options: kPerChannel, kStages, kWgmma.
#include "attention/backward/channels.cuh"
#include "attention/backward/heads.cuh"
#include "common/packed.cuh"

// Walks over the block's stages in order, and starts loading each.
class Loader {
public:
    __device__ void request_next(const Params& params, Shared& shared, int index, int warp) {
        const Task task = shared.task(number_);
        if (!task.exists()) return ptx::cp_async_commit();
        const int head = task.first_head + head_;
        Stage& stage = shared.stages[index];
        Batch::request(params, shared.loaded[index], task.chunk, warp, [&](Batch& batch) {
            batch.add(&stage.d_out, 1, Source::kDOut, head, panel_);
            batch.add(&stage.d_v, 1, Source::kDv, head, panel_);
            batch.add(&stage.written, 1, Source::kWritten, head, panel_);
            const auto add_states = [&](Panel* panels, Direction direction) {
                const KeptPanel* kept = state_panels(params, direction, params.place_of(task.slot, head), panel_);
                batch.add(panels, kKeyPanels, kept + task.first_panel,
                          panels_of(params.problem.key_dim) - task.first_panel);
            };
            add_states(stage.state, kForward);
            add_states(stage.d_state, kReverse);
            // The keys have no tiles until the task before has ended, and then no time for a trip to memory.
            if (kStages == 1 || head_ + panel_ > 0) return;
            batch.prefetch(kKeyPanels, Source::kQ, task.key_head, task.first_panel);
            batch.prefetch(kKeyPanels, Source::kK, task.key_head, task.first_panel);
            if constexpr (kPerChannel) batch.prefetch(kKeyPanels, Source::kGate, head, task.first_panel);
        });
        if (++panel_ == panels_of(params.problem.value_dim)) {
            panel_ = 0;
            if (++head_ == params.heads_per_task) {
                head_ = 0;
                ++number_;
            }
        }
    }

private:
    u32 number_ = 0;  // of the task
    int head_ = 0, panel_ = 0;
};

// Starts loading what a head needs once its value columns are summed.
template <class AnyTiles>
__device__ inline void request_keys(const Params& params, Shared& shared, AnyTiles& tiles, const Task& task, int head,
                                    int warp) {
    Batch::request(params, shared.keys_loaded, task.chunk, warp, [&](Batch& batch) {
        batch.add_struct(shared.notes, params.records[params.place_of(task.slot, head)].notes);
        if (kStages > 1 && head != task.first_head) return;
        batch.add(tiles.q, kKeyPanels, Source::kQ, task.key_head, task.first_panel);
        batch.add(tiles.k, kKeyPanels, Source::kK, task.key_head, task.first_panel);
        if constexpr (kPerChannel) {
#pragma unroll
            for (int i = 0; i < kKeyPanels; ++i) batch.add(tiles.gate[i], head, task.first_panel + i);
        }
    });
}

// The scores and overlaps are stored, but not yet published.
__device__ inline void add_head(const Params& params, Shared& shared, const Task& task, int index, int group,
                                KeySums& sums, PanelSums& d_q, PanelSums& d_k) {
    KeyTiles& tiles = shared.keys;
    const Head head = {params,
                       shared.notes,
                       shared.own,
                       tiles.q[group],
                       tiles.k[group],
                       params.place_of(task.slot, index),
                       task.first_panel + group,
                       task.chunk.inputs};
    head.weigh(sums);
    const auto q = PanelOperand::load<Major::kInner>(head.q), k = PanelOperand::load<Major::kInner>(head.k);
    publish_panels();
    head.start_pairs(sums, tiles.scores, tiles.overlaps);
    head.finish_pairs(sums, q, k, [](int, float, float) {});
    d_q.for_each([&](float& total, int block, int i) { total += sums.queries(block, i); });
    d_k.for_each([&](float& total, int block, int i) { total += sums.reads(block, i); });
}

// Adds each token's own pair, takes the gradients through the norms, and stores them. 16 lanes have a row.
template <class AnyTiles>
__device__ inline void store_gradients(const Params& params, Shared& shared, AnyTiles& tiles, const Task& task,
                                       const KeyGradients& gradients) {
    using Eight = Packed<bf16, 8>;
    constexpr int kAcross = kKeyPanels * kPanelColumns / 8, kDown = kThreads / kAcross, kPasses = kChunkLen / kDown;
    const int top = thread_index() / kAcross, left = thread_index() % kAcross * 8;
    const auto read = [&](Panel* panels, int pass) {
        return Eight::load(panels[left / kPanelColumns].at(top + kDown * pass, left % kPanelColumns));
    };
    Eight own[kPasses], other[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
        own[pass] = read(tiles.q, pass);
        other[pass] = read(tiles.k, pass);
    }
    __syncthreads();
    constexpr Major kMajor = kPerChannel ? Major::kOuter : Major::kInner;
    gradients.q.store<kMajor>(tiles.q[group_index()]);
    gradients.k.store<kMajor>(tiles.k[group_index()]);
    if constexpr (kPerChannel) {
#pragma unroll
        for (int i = 0; i < kKeyPanels; ++i) {
            if (params.d_channels.present())
                tiles.gate[i].store(params, task.chunk, task.first_head, task.first_panel + i);
        }
    }
    __syncthreads();
    const int head = params.heads_per_task == 1 ? task.first_head : task.key_head,
              column = kPanelColumns * task.first_panel + left;
    // For q, and then with the two exchanged, for k.
#pragma unroll 1
    for (int is_k = 0; is_k < 2; ++is_k) {
        const Tensor<4>& tensor = params.d_keys[is_k];
        Panel* panels = is_k ? tiles.k : tiles.q;
        TokenFactors& norms = is_k ? shared.notes.k_norm : shared.notes.q_norm;
        bf16* first = tensor.at<bf16>(tensor.offset(task.chunk.row, task.chunk.token + top, head) + column);
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
            const int token = top + kDown * pass;
            const float pair = shared.own.sum[token], norm = params.projects ? norms[token] : 0.0f;
            float gradient[8], along = 0.0f;
            read(panels, pass).widen(gradient);
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                gradient[i] = fmaf(pair, other[pass][i], gradient[i]);
                along = fmaf(gradient[i], own[pass][i], along);
            }
            along = sum_lanes<1, kAcross>(along * norm) * norm;
#pragma unroll
            for (int i = 0; i < 8; ++i) gradient[i] = fmaf(-along, own[pass][i], gradient[i]);
            Eight::rounded(gradient).store(
                first + kDown * pass * tensor.stride[1],
                tensor.present() && token < task.chunk.inputs && column < params.problem.key_dim);
            const Eight done = own[pass];
            own[pass] = other[pass];
            other[pass] = done;
        }
    }
}

class Worker {
public:
    __device__ Worker(const Params& params, Shared& shared) : params_(params), shared_(shared), warp_(warp_index()) {
#pragma unroll 1
        for (int stage = 0; kStages > 1 && stage < kStages; ++stage) {
            ptx::cp_async_commit();
            loader_.request_next(params, shared, stage, warp_);
        }
    }

    template <class AnyTiles>
    __device__ __forceinline__ void run(u32 number, AnyTiles& tiles) {
        const Task& task = shared_.task(number);
        KeyGradients gradients;
        PanelSums d_q, d_k;
#pragma unroll 1
        for (int i = 0; i < (kPerChannel ? 1 : params_.heads_per_task); ++i) {
            const int head = task.first_head + i;
            KeySums sums;
            PairSums pairs(warp_, PanelSums());
            sum_columns(number, head, sums, pairs);
            pairs.read_notes(params_, shared_.notes);
            pairs.store(group() == 0 ? tiles.scores : tiles.overlaps, shared_.own, i == 0);
            if constexpr (kPerChannel) {
                Channels(params_, shared_, task, tiles.gate[group()], gradients).run(sums);
            } else {
                add_head(params_, shared_, task, head, group(), sums, d_q, d_k);
            }
        }
        if constexpr (!kPerChannel) gradients = {d_q.rounded(), d_k.rounded()};
        store_gradients(params_, shared_, tiles, task, gradients);
    }

private:
    __device__ int group() const { return u32(warp_) / kPanelBlocks; }

    // What has to wait for memory or for divisions, and so is best done while products are in flight.
    __device__ void run_errands(u32 number, int head) {
        const Task& task = shared_.task(number);
        if constexpr (kStages > 1) request_keys(params_, shared_, shared_.keys, task, head, warp_);
        if (head != task.first_head) return;
        if (thread_index() == kThreads - 1) shared_.plan(params_, number + Shared::kTasksAhead);
        if (kPerChannel && thread_index() < kKeyPanels * kPanelColumns) {
            const int channel =
                smaller<int>(kPanelColumns * task.first_panel + thread_index(), params_.problem.key_dim - 1);
            shared_.constants[thread_index()] = params_.problem.gates.constants(head, channel);
        }
    }

    // With two stages, each step closes two groups of copies: the head's keys or nothing, and then a stage.
    __device__ void sum_columns(u32 number, int head, KeySums& sums, PairSums& pairs) {
        const int panels = panels_of(params_.problem.value_dim);
#pragma unroll 1
        for (int panel = 0; panel < panels; ++panel) {
            const int index = steps_ % kStages;
            if constexpr (kStages == 1) {
                __syncthreads();
                loader_.request_next(params_, shared_, index, warp_);
            }
            ptx::cp_async_wait<2 * (kStages - 1)>();
            shared_.loaded[index].wait(steps_++ / kStages);
            publish_panels();
            Stage& stage = shared_.stages[index];
            Panel &state = stage.state[group()], &d_state = stage.d_state[group()];
            sums.add_states(state, d_state);
            begin_products(sums, pairs);
            sums.add_reads(stage.d_out, stage.d_v, state, true);
            sums.add_writes(stage.written, d_state, true);
            pairs.add(stage.d_out, stage.d_v, stage.written, true);
            commit_products();
            if (panel == 0) {
                run_errands(number, head);
            } else {
                ptx::cp_async_commit();
            }
            finish_products(sums, pairs);
            if constexpr (kStages > 1) {
                if (panels == 1) ptx::cp_async_wait<0>();
                ptx::cp_async_wait<2>();
                __syncthreads();
                loader_.request_next(params_, shared_, index, warp_);
            }
        }
        if constexpr (kStages == 1) {
            __syncthreads();
            request_keys(params_, shared_, shared_.keys, shared_.task(number), head, warp_);
            ptx::cp_async_wait<0>();
            __syncthreads();
        }
        shared_.keys_loaded.wait(heads_++);
    }

    const Params& params_;
    Shared& shared_;
    int warp_;
    Loader loader_;
    u32 steps_ = 0, heads_ = 0;
};

extern "C" __global__ void __launch_bounds__(kThreads, 1) attention_backward(const __grid_constant__ Params params) {
    Shared& shared = ptx::shared_memory<Shared>();
    if (threadIdx.x == 0) {
#pragma unroll 1
        for (u32 number = 0; number < Shared::kTasksAhead; ++number) shared.plan(params, number);
        for (Arrival& arrival : shared.loaded) arrival.init();
        shared.keys_loaded.init();
    }
    __syncthreads();
    Worker worker(params, shared);
#pragma unroll 1
    for (u32 number = 0; shared.task(number).exists(); ++number) worker.run(number, shared.keys);
}
