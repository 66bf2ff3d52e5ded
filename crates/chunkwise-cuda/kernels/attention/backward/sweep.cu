// The forward scan and the gradients in one kernel, for a decay per head on Hopper. Neither W nor the states of the
// forward scan reach global memory, which takes about half off the bytes that the two would move.
//
// Grid: one block per (sequence, value head), in a cluster for each key head. K and V are two panels each.
// A warpgroup first takes its panel of value columns through a chunk, as in `scan.cu`, and then finds the gradients
// of its panel of channels, as in `gradients.cu`. Each tile is loaded again as soon as a barrier has freed it.
#include "attention/backward/batch.cuh"
#include "attention/backward/exchange.cuh"
#include "attention/backward/heads.cuh"
#include "attention/backward/state.cuh"

constexpr int kGroups = kThreads / kWarpgroupSize;
static_assert(kGroups == 2 && kKeyPanels == 2 && kWgmma && !kPerChannel);

struct Shared {
    Panel k[2][kKeyPanels];  // for even and odd chunks, as are the factors and the notes
    Panel q[kKeyPanels];
    Panel values[kGroups];  // and then W in their place
    Panel d_out[kGroups], d_v[kGroups];
    Panel state[kGroups][kKeyPanels];  // and then dq and dk on their way out
    Panel d_state[kGroups][kKeyPanels];
    Panel t;
    Panel pairs[kGroups];  // the scores and the overlaps; before those, T's low part
    Exchange exchange;
    ScanFactors factors[2];
    TokenNotes notes[2];
    OwnPairs own;
    TokenFactors along[2][kGroups];  // q.dq and k.dk in each panel
    Arrival keys_loaded, values_loaded, gradients_loaded, queries_loaded;
};
static_assert(sizeof(Shared) <= kSharedBytes);

class Sweep {
public:
    __device__ Sweep(const Params& params, Shared& shared, u32 sequence, int head)
        : params_(params),
          shared_(shared),
          span_(params.problem.sequences.span(sequence)),
          first_slot_(params.first_slot(sequence)),
          head_(head),
          key_head_(u32(head) / u32(params.problem.group)) {}

    __device__ void run(State& state) const {
        if (!has(0)) return;
        request_keys(0);
        request_values(0);
        request_queries(0);
        ptx::cp_async_wait<0>();
        publish_panels();
        int index = 0;
#pragma unroll 1
        for (; has(index); ++index) {
            advance(state, index);
            differentiate(index);
        }
        shared_.exchange.store(params_, index - 1, chunk(index - 1), key_head_);
    }

private:
    __device__ bool has(int index) const { return kChunkLen * index < int(span_.len); }

    __device__ Chunk chunk(int index) const {
        const int before = kChunkLen * index;
        return {int(span_.row), int(span_.start) + before, smaller(int(span_.len) - before, kChunkLen)};
    }

    __device__ i64 place(int index) const { return params_.place_of(first_slot_ + index, head_); }

    __device__ void request_keys(int index) const {
        if (!has(index)) return;
        const Record& record = params_.records[place(index)];
        Batch batch(params_, shared_.keys_loaded);
        batch.add<Source::kK, kKeyPanels>(shared_.k[index % 2], chunk(index), key_head_, 0);
        if (params_.delta_rule()) record.t.request(shared_.t);
        request_struct(shared_.factors[index % 2], &record.factors);
        request_struct(shared_.notes[index % 2], &record.notes);
        batch.close();
    }

    __device__ void request_values(int index) const {
        if (!has(index)) return;
        Batch values(params_, shared_.values_loaded);
        values.add<Source::kV, kGroups>(shared_.values, chunk(index), head_, 0);
        values.close();
        Batch gradients(params_, shared_.gradients_loaded);
        constexpr int kStatePanels = kGroups * kKeyPanels;
        gradients.add<kStatePanels>(shared_.d_state[0], state_panels(params_, kReverse, place(index), 0), kStatePanels);
        gradients.add<Source::kDOut, kGroups>(shared_.d_out, chunk(index), head_, 0);
        gradients.add<Source::kDv, kGroups>(shared_.d_v, chunk(index), head_, 0);
        gradients.close();
    }

    __device__ void request_queries(int index) const {
        if (!has(index)) return;
        Batch batch(params_, shared_.queries_loaded);
        batch.add<Source::kQ, kKeyPanels>(shared_.q, chunk(index), key_head_, 0);
        batch.close();
    }

    // Leaves the state and W in shared memory, and takes the state through the chunk.
    __device__ void advance(State& state, int index) const {
        const ScanFactors& factors = shared_.factors[index % 2];
        Panel *keys = shared_.k[index % 2], &values = shared_.values[group_index()];
        if (factors.overshoots) {
            params_.records[place(index)].t_low.request(shared_.pairs[0]);
            ptx::cp_async_commit();
            ptx::cp_async_wait<0>();
            publish_panels();
        }
        PanelSums sums;
        const PanelOperand rounded[] = {state.panels[0].rounded(), state.panels[1].rounded()};
        shared_.keys_loaded.wait(index);
        begin_products(sums);
#pragma unroll
        for (int i = 0; i < kKeyPanels; ++i) sums.add<Major::kInner>(rounded[i], keys[i]);
        commit_products();
#pragma unroll
        for (int i = 0; i < kKeyPanels; ++i) rounded[i].store<Major::kInner>(shared_.state[group_index()][i]);
        finish_products(sums);
        state.decay([decay = factors.decay](int, int) { return decay; });
        shared_.values_loaded.wait(index);
        add_values(sums, PanelOperand::load<Major::kOuter>(values), factors);
        if (params_.delta_rule()) solve<Major::kInner>(sums, shared_.t, shared_.pairs[0], factors.overshoots);
        const PanelOperand written = weighted(sums, factors.carry);
        begin_products(state);
        state.add(written, keys);
        commit_products();
        sums.rounded().store<Major::kOuter>(values);
        ptx::cp_async_wait<0>();
        shared_.gradients_loaded.wait(index);
        publish_panels();
        finish_products(state);
    }

    __device__ void sum_columns(KeySums& sums, int index) const {
        const int own = group_index();
        PanelSums pairs;
        begin_products(sums, pairs);
#pragma unroll
        for (int i = 0; i < kGroups; ++i) add_pairs(pairs, shared_.d_out[i], shared_.d_v[i], shared_.values[i]);
        commit_products();
#pragma unroll
        for (int i = 0; i < kGroups; ++i) {
            sums.add(shared_.d_out[i], shared_.d_v[i], shared_.values[i], shared_.state[i][own],
                     shared_.d_state[i][own]);
        }
        commit_products();
        finish_products<1>(pairs);
        store_pairs(params_, shared_.notes[index % 2], pairs, shared_.pairs[own], shared_.own, true);
        request_keys(index + 1);
        if (index > 0) {
            shared_.exchange.store(params_, index - 1, chunk(index - 1), key_head_);
            shared_.exchange.release(params_.problem.group);
        }
        finish_products(sums);
#pragma unroll
        for (int i = 0; i < kGroups; ++i) sums.add_states(shared_.state[i][own], shared_.d_state[i][own]);
    }

    __device__ void differentiate(int index) const {
        const int own = group_index();
        KeySums sums;
        sum_columns(sums, index);
        const Head head = {
            params_, shared_.notes[index % 2], shared_.own, shared_.q[own], shared_.k[index % 2][own], place(index),
            own,     chunk(index).inputs};
        head.weigh(sums);
        shared_.queries_loaded.wait(index);
        publish_panels();
        request_values(index + 1);
        head.start_pairs(sums, shared_.pairs[0], shared_.pairs[1]);
        head.finish_pairs(sums, [&](int token, float q_along, float k_along) {
            shared_.along[0][own][token] = q_along;
            shared_.along[1][own][token] = k_along;
        });
        const PanelOperand q = PanelOperand::load<Major::kInner>(head.q);
        ptx::cp_async_wait<0>();
        publish_panels();
        request_queries(index + 1);
        const PanelOperand k = PanelOperand::load<Major::kInner>(head.k);
        sums.reads.for_each([&](float& sum, int block, int i) { sum += sums.writes(block, i); });
        Panel* staged = shared_.state[own];
        finished(sums.queries, q, k, head.notes.q_norm, shared_.along[0]).store<Major::kInner>(staged[0]);
        finished(sums.reads, k, q, head.notes.k_norm, shared_.along[1]).store<Major::kInner>(staged[1]);
        __syncwarp();
        shared_.exchange.send(params_.problem.group, index, staged);
    }

    // Adds each token's own pair to the gradient of `vectors`, and takes it through the norm.
    __device__ PanelOperand finished(PanelSums& gradient, const PanelOperand& vectors, const PanelOperand& others,
                                     TokenFactors& norms, TokenFactors* along) const {
        float pair[2], radial[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int token = Head::token(half);
            const float norm = norms[token];
            pair[half] = shared_.own.sum[token];
            radial[half] =
                params_.projects ? (along[0][token] + along[1][token] + shared_.own.term[token]) * norm * norm : 0.0f;
        }
        return PanelOperand::of([&](int block, int i) {
            const float raw = fmaf(pair[i / 2 % 2], others.blocks[block].at(i), gradient(block, i));
            return fmaf(-radial[i / 2 % 2], vectors.blocks[block].at(i), raw);
        });
    }

    const Params& params_;
    Shared& shared_;
    Span span_;
    u32 first_slot_;
    int head_, key_head_;
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    attention_backward_sweep(const __grid_constant__ Params params) {
    Shared& shared = ptx::shared_memory<Shared>();
    const Problem& problem = params.problem;
    const u32 sequence = blockIdx.x / u32(problem.value_heads), head = blockIdx.x % u32(problem.value_heads);
    clear(shared.t);
    clear(shared.pairs[0]);
    if (threadIdx.x == 0) {
        shared.keys_loaded.init();
        shared.values_loaded.init();
        shared.gradients_loaded.init();
        shared.queries_loaded.init();
        shared.exchange.init(problem.group);
    }
    __syncthreads();
    Exchange::join(problem.group);
    State state;
    state.load(problem, params.scans[kForward].first_state, sequence, head, group_index());
    Sweep(params, shared, sequence, head).run(state);
}
