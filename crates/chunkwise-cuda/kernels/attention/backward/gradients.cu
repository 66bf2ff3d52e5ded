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

// Walks over the block's stages in order, and starts loading each. There must be a barrier between two requests.
class Loader {
public:
    __device__ void request_next(const Params& params, Shared& shared, int index) {
        const Task task = shared.task(number_);
        const Problem& problem = params.problem;
        if (!task.exists()) return ptx::cp_async_commit();
        if (thread_index() == 0 && head_ + panel_ == 0) shared.task(number_ + 1) = task.next(params);
        const int head = task.first_head + head_;
        Stage& stage = shared.stages[index];
        Batch batch(params, shared.loaded[index]);
        batch.add<Source::kDOut, 1>(&stage.d_out, task.chunk, head, panel_);
        batch.add<Source::kDv, 1>(&stage.d_v, task.chunk, head, panel_);
        batch.add<Source::kWritten, 1>(&stage.written, task.chunk, head, panel_);
        const auto add_states = [&](Panel* panels, Direction direction) {
            const KeptPanel* kept = state_panels(params, direction, params.place_of(task.slot, head), panel_);
            batch.add<kKeyPanels>(panels, kept + task.first_panel, panels_of(problem.key_dim) - task.first_panel);
        };
        add_states(stage.state, kForward);
        add_states(stage.d_state, kReverse);
        // The keys have no tiles until the task before has ended, and then no time for a trip to memory.
        if (kStages > 1 && head_ + panel_ == 0) {
            const int key_head = u32(head) / u32(problem.group);
            batch.prefetch<Source::kQ, kKeyPanels>(task.chunk, key_head, task.first_panel);
            batch.prefetch<Source::kK, kKeyPanels>(task.chunk, key_head, task.first_panel);
            if constexpr (kPerChannel) batch.prefetch<Source::kGate, kKeyPanels>(task.chunk, head, task.first_panel);
        }
        batch.close();
        if (++panel_ == panels_of(problem.value_dim)) {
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
__device__ inline void request_keys(const Params& params, Shared& shared, AnyTiles& tiles, const Task& task, int head) {
    Batch batch(params, shared.keys_loaded);
    request_struct(shared.notes, &params.records[params.place_of(task.slot, head)].notes);
    if (kStages == 1 || head == task.first_head) {
        const int key_head = u32(head) / u32(params.problem.group);
        batch.add<Source::kQ, kKeyPanels>(tiles.q, task.chunk, key_head, task.first_panel);
        batch.add<Source::kK, kKeyPanels>(tiles.k, task.chunk, key_head, task.first_panel);
        if constexpr (kPerChannel) {
#pragma unroll
            for (int i = 0; i < kKeyPanels; ++i) batch.add(tiles.gate[i], task.chunk, head, task.first_panel + i);
        }
    }
    batch.close();
}

__device__ inline void multiply(Stage& stage, KeySums& sums, PanelSums& pairs) {
    Panel &state = stage.state[group_index()], &d_state = stage.d_state[group_index()];
    sums.add_states(state, d_state);
    begin_products(sums, pairs);
    sums.add(stage.d_out, stage.d_v, stage.written, state, d_state);
    add_pairs(pairs, stage.d_out, stage.d_v, stage.written);
    commit_products();
    finish_products(sums, pairs);
}

// The scores and overlaps are stored, but not yet published.
__device__ inline void add_head(const Params& params, Shared& shared, const Task& task, int index, KeySums& sums,
                                KeyGradients& gradients) {
    KeyTiles& tiles = shared.keys;
    const Head head = {params,
                       shared.notes,
                       shared.own,
                       tiles.q[group_index()],
                       tiles.k[group_index()],
                       params.place_of(task.slot, index),
                       task.own_panel(),
                       task.chunk.inputs};
    head.weigh(sums);
    publish_panels();
    head.start_pairs(sums, tiles.scores, tiles.overlaps);
    head.finish_pairs(sums, [](int, float, float) {});
    gradients.q.for_each([&](float& total, int block, int i) { total += sums.queries(block, i); });
    gradients.k.for_each(
        [&](float& total, int block, int i) { total += sums.reads(block, i) + sums.writes(block, i); });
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
    Eight q[kPasses], k[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
        q[pass] = read(tiles.q, pass);
        k[pass] = read(tiles.k, pass);
    }
    __syncthreads();
    constexpr Major kMajor = kPerChannel ? Major::kOuter : Major::kInner;
    gradients.q.rounded().store<kMajor>(tiles.q[group_index()]);
    gradients.k.rounded().store<kMajor>(tiles.k[group_index()]);
    if constexpr (kPerChannel) {
#pragma unroll
        for (int i = 0; i < kKeyPanels; ++i) {
            if (params.d_channels.present())
                tiles.gate[i].store(params, task.chunk, task.first_head, task.first_panel + i);
        }
    }
    __syncthreads();
    const int head = u32(task.first_head) / u32(params.heads_per_task),
              column = kPanelColumns * task.first_panel + left;
    const auto store = [&](const Tensor<4>& tensor, Panel* panels, Eight* own, Eight* other, TokenFactors& norms) {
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
        }
    };
    store(params.d_keys[0], tiles.q, q, k, shared.notes.q_norm);
    store(params.d_keys[1], tiles.k, k, q, shared.notes.k_norm);
}

class Worker {
public:
    __device__ Worker(const Params& params, Shared& shared) : params_(params), shared_(shared) {
#pragma unroll 1
        for (int stage = 0; kStages > 1 && stage < kStages; ++stage) {
            ptx::cp_async_commit();
            loader_.request_next(params, shared, stage);
            __syncthreads();
        }
    }

    template <class AnyTiles>
    __device__ void run(const Task& task, AnyTiles& tiles) {
        const ChannelConstants constants(params_, task);
        KeyGradients gradients;
#pragma unroll 1
        for (int i = 0; i < (kPerChannel ? 1 : params_.heads_per_task); ++i) {
            const int head = task.first_head + i;
            KeySums sums;
            PanelSums pairs;
            sum_columns(task, head, sums, pairs);
            store_pairs(params_, shared_.notes, pairs, group_index() == 0 ? tiles.scores : tiles.overlaps, shared_.own,
                        i == 0);
            if constexpr (kPerChannel) {
                Channels(params_, shared_, task, tiles.gate[group_index()], constants, gradients).run(sums);
            } else {
                add_head(params_, shared_, task, head, sums, gradients);
            }
        }
        store_gradients(params_, shared_, tiles, task, gradients);
    }

private:
    // With two stages, each step closes two groups of copies: the head's keys or nothing, and then a stage.
    __device__ void sum_columns(const Task& task, int head, KeySums& sums, PanelSums& pairs) {
        const int panels = panels_of(params_.problem.value_dim);
#pragma unroll 1
        for (int panel = 0; panel < panels; ++panel) {
            const int stage = steps_ % kStages;
            if constexpr (kStages == 1) {
                __syncthreads();
                loader_.request_next(params_, shared_, stage);
            }
            ptx::cp_async_wait<2 * (kStages - 1)>();
            shared_.loaded[stage].wait(steps_++ / kStages);
            publish_panels();
            if constexpr (kStages > 1) {
                if (panel == 0) {
                    request_keys(params_, shared_, shared_.keys, task, head);
                } else {
                    ptx::cp_async_commit();
                }
            }
            multiply(shared_.stages[stage], sums, pairs);
            if constexpr (kStages > 1) {
                if (panels == 1) ptx::cp_async_wait<0>();
                ptx::cp_async_wait<2>();
                __syncthreads();
                loader_.request_next(params_, shared_, stage);
            }
        }
        if constexpr (kStages == 1) {
            __syncthreads();
            request_keys(params_, shared_, shared_.keys, task, head);
            ptx::cp_async_wait<0>();
            __syncthreads();
        }
        shared_.keys_loaded.wait(heads_++);
    }

    const Params& params_;
    Shared& shared_;
    Loader loader_;
    u32 steps_ = 0, heads_ = 0;
};

extern "C" __global__ void __launch_bounds__(kThreads, 1) attention_backward(const __grid_constant__ Params params) {
    Shared& shared = ptx::shared_memory<Shared>();
    if (threadIdx.x == 0) {
        shared.task(0) = Task::from(params, blockIdx.x);
        for (Arrival& arrival : shared.loaded) arrival.init();
        shared.keys_loaded.init();
    }
    __syncthreads();
    Worker worker(params, shared);
#pragma unroll 1
    for (u32 number = 0; shared.task(number).exists(); ++number) worker.run(shared.task(number), shared.keys);
}
