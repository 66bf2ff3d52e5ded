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
    __device__ void request_next(const Params& params, Shared& shared, Stage& stage) {
        const Task task = shared.task(number_);
        const Problem& problem = params.problem;
        if (task.exists()) {
            if (thread_index() == 0 && head_ + panel_ == 0) shared.task(number_ + 1) = task.next(params);
            const int head = task.first_head + head_;
            const auto rows = [&](const Tensor<4>& tensor) {
                return Rows(tensor, task.chunk, head, problem.value_dim);
            };
            rows(params.scans[kReverse].values).request(stage.d_out, panel_);
            rows(params.scans[kReverse].results).request(stage.d_v, panel_);
            rows(params.scans[kForward].results).request(stage.written, panel_);
            const i64 place = params.place_of(task.slot, head);
#pragma unroll
            for (int i = 0; i < kKeyPanels; ++i) {
                const int panel = task.first_panel + i;
                const bool exists = panel < panels_of(problem.key_dim);
                state_panels(params, kForward, place, panel_)[panel].request(stage.state[i], exists);
                state_panels(params, kReverse, place, panel_)[panel].request(stage.d_state[i], exists);
            }
            if (++panel_ == panels_of(problem.value_dim)) {
                panel_ = 0;
                if (++head_ == params.heads_per_task) {
                    head_ = 0;
                    ++number_;
                }
            }
        }
        ptx::cp_async_commit();
    }

private:
    u32 number_ = 0;  // of the task
    int head_ = 0, panel_ = 0;
};

// Starts loading what a head needs once its value columns are summed.
template <class AnyTiles>
__device__ inline void request_keys(const Params& params, AnyTiles& tiles, TokenNotes& notes, const Task& task,
                                    int head) {
    const Problem& problem = params.problem;
    request_struct(notes, &params.records[params.place_of(task.slot, head)].notes);
    if (kStages > 1 && head != task.first_head) return;
    const int key_head = u32(head) / u32(problem.group);
    const Rows q(problem.q, task.chunk, key_head, problem.key_dim), k(problem.k, task.chunk, key_head, problem.key_dim);
#pragma unroll
    for (int i = 0; i < kKeyPanels; ++i) {
        q.request(tiles.q[i], task.first_panel + i);
        k.request(tiles.k[i], task.first_panel + i);
        if constexpr (kPerChannel) tiles.gate[i].request(params, task.chunk, head, task.first_panel + i);
    }
}

__device__ inline void multiply(Stage& stage, KeySums& sums, PanelSums& pairs) {
    Panel &state = stage.state[group_index()], &d_state = stage.d_state[group_index()];
#pragma unroll
    for (int block = 0; block < kPanelBlocks; ++block) {
        sums.states.add(PanelOperand::load_block<Major::kOuter>(state, block),
                        RightOperand::of(PanelOperand::load_block<Major::kOuter>(d_state, block)));
    }
    const auto add = [](PanelSums& target, Panel& tokens, Panel& channels) {
        if constexpr (kPerChannel) {
            target.add<Major::kOuter, Major::kInner>(channels, tokens);
        } else {
            target.add<Major::kInner, Major::kOuter>(tokens, channels);
        }
    };
    begin_products(sums.queries, sums.reads, sums.writes, pairs);
    add(sums.queries, stage.d_out, state);
    add(sums.reads, stage.d_v, state);
    add(sums.writes, stage.written, d_state);
    pairs.add<Major::kInner, Major::kInner>(group_index() == 0 ? stage.d_out : stage.d_v, stage.written);
    commit_products();
    finish_products(sums.queries, sums.reads, sums.writes, pairs);
}

// Weighs do.W into the gradients of the raw q.k, or dv.W into those of k.k, and stores them.
__device__ inline void store_pairs(const Params& params, Shared& shared, PanelSums& pairs, bool is_first_head) {
    TokenNotes& notes = shared.notes;
    const bool has_scores = group_index() == 0;
    const int top = kBlock * warp_in_group() + row_in_block(0), ahead = top - column_in_block(0);
    float norm[2], to[2], own[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const int token = top + 8 * half;
        norm[half] = has_scores ? params.problem.scale * notes.q_norm[token] : read_factor(params, notes.k_norm[token]);
        to[half] = notes.log2_decay[token];
    }
    PanelOperand::of([&](int block, int i) {
        const int half = i / 2 % 2, behind = kBlock * block + i / 4 * 8 + i % 2 - 8 * half;
        const float value = pairs(block, i) * norm[half] * notes.write.of_block(block)(i);
        if (i / 4 == half && behind == ahead) own[half] = value;
        const float decay = kPerChannel ? 1.0f : ptx::exp2(to[half] - notes.log2_decay.of_block(block)(i));
        return behind < ahead ? value * decay : 0.0f;
    }).store<Major::kInner>(has_scores ? shared.keys.scores : shared.keys.overlaps);
    if (!has_scores || !on_diagonal()) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const int token = top + 8 * half;
        shared.own_sum[token] = is_first_head ? own[half] : shared.own_sum[token] + own[half];
        shared.own_term[token] = own[half] * notes.own[token];
    }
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
            const float pair = shared.own_sum[token], norm = params.projects ? norms[token] : 0.0f;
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
    store(params.d_q, tiles.q, q, k, shared.notes.q_norm);
    store(params.d_k, tiles.k, k, q, shared.notes.k_norm);
}

class Worker {
public:
    __device__ Worker(const Params& params, Shared& shared) : params_(params), shared_(shared) {
#pragma unroll 1
        for (int stage = 0; kStages > 1 && stage < kStages; ++stage) {
            ptx::cp_async_commit();
            loader_.request_next(params, shared, shared.stages[stage]);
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
            store_pairs(params_, shared_, pairs, i == 0);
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
            Stage& stage = shared_.stages[steps_++ % kStages];
            if constexpr (kStages == 1) {
                __syncthreads();
                loader_.request_next(params_, shared_, stage);
            }
            ptx::cp_async_wait<2 * (kStages - 1)>();
            publish_panels();
            if constexpr (kStages > 1) {
                if (panel == 0) request_keys(params_, shared_.keys, shared_.notes, task, head);
                ptx::cp_async_commit();
            }
            multiply(stage, sums, pairs);
            if constexpr (kStages > 1) {
                if (panels == 1) ptx::cp_async_wait<0>();
                ptx::cp_async_wait<2>();
                __syncthreads();
                loader_.request_next(params_, shared_, stage);
            }
        }
        if constexpr (kStages == 1) {
            __syncthreads();
            request_keys(params_, shared_.keys, shared_.notes, task, head);
            ptx::cp_async_commit();
            ptx::cp_async_wait<0>();
            __syncthreads();
        }
    }

    const Params& params_;
    Shared& shared_;
    Loader loader_;
    u32 steps_ = 0;
};

extern "C" __global__ void __launch_bounds__(kThreads, 1) attention_backward(const __grid_constant__ Params params) {
    Shared& shared = ptx::shared_memory<Shared>();
    if (threadIdx.x == 0) shared.task(0) = Task::from(params, blockIdx.x);
    __syncthreads();
    Worker worker(params, shared);
#pragma unroll 1
    for (u32 number = 0; shared.task(number).exists(); ++number) worker.run(shared.task(number), shared.keys);
}
