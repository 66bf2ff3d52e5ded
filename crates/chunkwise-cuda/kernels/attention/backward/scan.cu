// The second step of the backward pass: the two scans of `problem.cuh`, side by side.
//
// Grid: one block per (direction, sequence, value head, run of value panels). Each warpgroup keeps one panel of value
// columns of the state, or of its gradient, in registers. All is transposed, with value columns down the rows, so each
// product takes its left side from the registers of the last one. With two stages, a chunk loads while another is used.
//
// Options: kPerChannel, kKeyPanels (to which K is padded with zeros), kStages, kWgmma.
#include "attention/backward/product.cuh"

constexpr int kGroups = kThreads / kWarpgroupSize;
// How many panels of the state are rounded at a time. More would not fit the registers.
constexpr int kPanelsAtOnce = 2;
static_assert(kKeyPanels % kPanelsAtOnce == 0);

struct Stage {
    Panel q[kKeyPanels], k[kPerChannel ? 2 : 1][kKeyPanels];  // k as it reads the state, and as it is carried into it
    Panel values[kGroups];                                    // and then the results in their place
    Panel a, t, t_low;

    __device__ Panel* read_keys() { return k[0]; }
    __device__ Panel* carried_keys() { return k[kPerChannel]; }
};

struct StageFactors {
    ScanFactors tokens;
    ColumnFactors<kPerChannel ? kKeyPanels * kPanelColumns : kBlock> channels;
};

struct Shared {
    Stage stages[kStages];
    StageFactors factors[kStages];
};
static_assert(sizeof(Shared) <= kSharedBytes);

struct State {
    PanelSums panels[kKeyPanels];

    __device__ void pin() {
#pragma unroll
        for (PanelSums& panel : panels) panel.pin();
    }

    // Starts adding `left x right`.
    __device__ void add(const PanelOperand& left, Panel* right) {
#pragma unroll
        for (int panel = 0; panel < kKeyPanels; ++panel) panels[panel].add<Major::kOuter>(left, right[panel]);
    }

    __device__ void decay(const StageFactors& factors) {
#pragma unroll
        for (int panel = 0; panel < kKeyPanels; ++panel) {
            panels[panel].for_each([&](float& value, int block, int i) {
                value *=
                    kPerChannel ? factors.channels.of_block(kPanelBlocks * panel + block)(i) : factors.tokens.decay;
            });
        }
    }
};

struct Task {
    i64 sequence;
    int head;
    int first_panel;  // of the value columns

    __device__ int own_panel() const { return first_panel + threadIdx.x / kWarpgroupSize; }

    // Calls `use(value, element)` for each value of the state that the tensor has.
    template <class Use>
    __device__ void for_each(const Problem& problem, const Tensor<4>& tensor, State& state, Use use) const {
        if (!tensor.present()) return;
        const int column = kPanelColumns * own_panel() + kBlock * warp_in_group();
        // Registers cannot be indexed, so they rotate. That keeps the code short.
#pragma unroll 1
        for (int first = 0; first < kKeyPanels * kPanelColumns; first += kPanelColumns) {
            const Window window = {tensor.offset(sequence, head, first, column), tensor.stride[3], tensor.stride[2],
                                   problem.value_dim - column, problem.key_dim - first};
            PanelSums panel = state.panels[0];
            window.for_each(tensor, panel.values, use);
#pragma unroll
            for (int i = 1; i < kKeyPanels; ++i) state.panels[i - 1] = state.panels[i];
            state.panels[kKeyPanels - 1] = panel;
        }
    }
};

template <Direction kDirection>
class Sweep {
public:
    __device__ Sweep(const Params& params, const Task& task)
        : params_(params),
          task_(task),
          span_(params.problem.sequences.span(task.sequence)),
          first_slot_(params.first_slot(task.sequence)),
          chunks_(ceil_div<u32>(u32(span_.len), kChunkLen)) {}

    __device__ void run(Shared& shared, State& state) const {
        if (chunks_ == 0) return;
        request(shared, 0, overshoots(0));
        bool next_overshoots = overshoots(1);
#pragma unroll 1
        for (int step = 0; step < chunks_; ++step) {
            const auto turn_over = [&](int done) {
                if (done >= 0) store_results(shared, done);
                if (step + 1 < chunks_) request(shared, step + 1, next_overshoots);
                next_overshoots = overshoots(step + 2);
            };
            ptx::cp_async_wait<0>();
            publish_panels();
            if constexpr (kStages > 1) turn_over(step - 1);
            advance(shared.stages[step % kStages], shared.factors[step % kStages], state, step);
            if constexpr (kStages == 1) {
                __syncthreads();
                turn_over(step);
            }
        }
        __syncthreads();
        if constexpr (kStages > 1) store_results(shared, chunks_ - 1);
    }

private:
    static constexpr bool kReversed = kDirection == kReverse;
    // The axis of T that is summed along.
    static constexpr Major kSolved = kReversed ? Major::kOuter : Major::kInner;

    __device__ const Scan& scan() const { return params_.scans[kDirection]; }
    __device__ int index_at(int step) const { return kReversed ? chunks_ - 1 - step : step; }
    __device__ Chunk chunk_at(int step) const { return Params::chunk_of(span_, index_at(step)); }
    __device__ i64 place_at(int step) const { return params_.place_of(first_slot_ + index_at(step), task_.head); }

    __device__ bool overshoots(int step) const {
        return params_.records[place_at(smaller(step, chunks_ - 1))].factors.overshoots;
    }

    __device__ void request(Shared& shared, int step, bool overshoots) const {
        const Problem& problem = params_.problem;
        Stage& stage = shared.stages[step % kStages];
        const Chunk chunk = chunk_at(step);
        const i64 place = place_at(step);
        const Record& record = params_.records[place];
        const auto request_keys = [&](Panel* panels, const Tensor<4>& tensor, Decayed kind) {
            const Rows rows(tensor, chunk, u32(task_.head) / u32(problem.group), problem.key_dim);
#pragma unroll
            for (int panel = 0; panel < kKeyPanels; ++panel) {
                if constexpr (kPerChannel) {
                    decayed_panels(params_, place, kind)[panel].request(panels[panel],
                                                                        panel < panels_of(problem.key_dim));
                } else {
                    rows.request(panels[panel], panel);
                }
            }
        };
        request_keys(stage.read_keys(), problem.k, kReadKeys);
        if constexpr (kPerChannel) request_keys(stage.carried_keys(), problem.k, kCarriedKeys);
        if constexpr (kReversed) {
            request_keys(stage.q, problem.q, kReadQueries);
            record.a.request(stage.a);
        }
        const Rows values(scan().values, chunk, task_.head, problem.value_dim);
#pragma unroll
        for (int group = 0; group < kGroups; ++group) values.request(stage.values[group], task_.first_panel + group);
        if (params_.delta_rule()) record.t.request(stage.t);
        if (overshoots) record.t_low.request(stage.t_low);
        StageFactors& factors = shared.factors[step % kStages];
        request_struct(factors.tokens, &record.factors);
        if (kPerChannel && 4 * threadIdx.x < kPanelColumns * panels_of(problem.key_dim)) {
            request_struct(factors.channels, &record.channel_decay);
        }
        ptx::cp_async_commit();
    }

    __device__ void store_results(Shared& shared, int step) const {
        if (!kReversed && !params_.delta_rule()) return;
        const Rows rows(scan().results, chunk_at(step), task_.head, params_.problem.value_dim);
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
            rows.store(shared.stages[step % kStages].values[group], task_.first_panel + group);
        }
    }

    // Keeps the state for `gradients.cu`, and adds its product with the keys to `sums`. Then it decays.
    __device__ void read_state(State& state, PanelSums& sums, Panel* keys, const StageFactors& factors,
                               int step) const {
        const bool exists = task_.own_panel() < panels_of(params_.problem.value_dim);
        PackedPanel* kept = state_panels(params_, kDirection, place_at(step), task_.own_panel());
#pragma unroll
        for (int first = 0; first < kKeyPanels; first += kPanelsAtOnce) {
            PanelOperand rounded[kPanelsAtOnce];
#pragma unroll
            for (int i = 0; i < kPanelsAtOnce; ++i) rounded[i] = state.panels[first + i].rounded();
            begin_products(sums);
#pragma unroll
            for (int i = 0; i < kPanelsAtOnce; ++i) sums.add<Major::kInner>(rounded[i], keys[first + i]);
            commit_products();
#pragma unroll
            for (int i = 0; i < kPanelsAtOnce; ++i) {
                if (!exists || first + i >= panels_of(params_.problem.key_dim)) break;
#pragma unroll
                for (int block = 0; block < kPanelBlocks; ++block) {
                    kept[first + i].blocks[warp_in_group()][block].store(rounded[i].blocks[block]);
                }
            }
            finish_products(sums);
        }
        state.decay(factors);
    }

    // Multiplies by T, whose diagonal of ones is the sum that is already there, unrounded.
    __device__ void solve(PanelSums& sums, Stage& stage, bool overshoots) const {
        const PanelOperand high = sums.rounded();
        if (overshoots) {
            // Errors hardly fade now, so add the low parts of both operands.
            const auto low =
                PanelOperand::of([&](int block, int i) { return sums(block, i) - high.blocks[block].at(i); });
            begin_products(sums);
            sums.add<kSolved>(low, stage.t);
            sums.add<kSolved>(high, stage.t_low);
            commit_products();
            finish_products(sums);
        }
        begin_products(sums);
        sums.add<kSolved>(high, stage.t);
        commit_products();
        finish_products(sums);
    }

    __device__ void advance(Stage& stage, const StageFactors& all_factors, State& state, int step) const {
        const ScanFactors& factors = all_factors.tokens;
        Panel& own_values = stage.values[threadIdx.x / kWarpgroupSize];
        PanelSums sums;
        read_state(state, sums, kReversed ? stage.carried_keys() : stage.read_keys(), all_factors, step);
        const PanelOperand values = PanelOperand::load<Major::kOuter>(own_values);
        if constexpr (kReversed) {
            sums.for_each([&](float& sum, int block, int i) { sum *= factors.carry.of_block(block)(i); });
            const auto read = PanelOperand::of(
                [&](int block, int i) { return values.blocks[block].at(i) * factors.q_read.of_block(block)(i); });
            begin_products(sums, state);
            sums.add<Major::kOuter>(values, stage.a);
            state.add(read, stage.q);
            commit_products();
            finish_products(sums, state);
        } else {
            sums.for_each([&](float& sum, int block, int i) {
                sum = fmaf(sum, factors.k_read.of_block(block)(i), values.blocks[block].at(i));
            });
        }
        if (params_.delta_rule()) solve(sums, stage, factors.overshoots);
        const TokenFactors& weights = kReversed ? factors.k_read : factors.carry;
        const auto written =
            PanelOperand::of([&](int block, int i) { return sums(block, i) * weights.of_block(block)(i); });
        begin_products(state);
        state.add(written, kReversed ? stage.read_keys() : stage.carried_keys());
        commit_products();
        sums.rounded().store<Major::kOuter>(own_values);
        finish_products(state);
    }

    const Params& params_;
    Task task_;
    Span span_;
    u32 first_slot_;
    int chunks_;
};

// Copies never write what lies above the triangles' diagonals, nor the decay of channels that pad K.
__device__ inline void clear(Shared& shared) {
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) {
        Piece* pieces = reinterpret_cast<Piece*>(&shared.stages[stage].a);
        for (u32 i = threadIdx.x; i < 3 * sizeof(Panel) / sizeof(Piece); i += kThreads) pieces[i] = {};
        auto& channels = shared.factors[stage].channels;
        if (threadIdx.x < sizeof(channels) / sizeof(Piece)) reinterpret_cast<Piece*>(&channels)[threadIdx.x] = {};
    }
    __syncthreads();
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    attention_backward_scan(const __grid_constant__ Params params) {
    Shared& shared = ptx::shared_memory<Shared>();
    const Problem& problem = params.problem;
    // The reverse scan is the longer one, so it goes first.
    const u32 tasks = gridDim.x / 2, runs = ceil_div<u32>(panels_of(problem.value_dim), kGroups);
    const Direction direction = blockIdx.x < tasks ? kReverse : kForward;
    const u32 index = blockIdx.x % tasks, pair = index / runs, heads = problem.value_heads;
    const Task task = {pair / heads, int(pair % heads), int(index % runs) * kGroups};
    State state;
    clear(shared);
    task.for_each(problem, params.scans[direction].first_state, state,
                  [](float& value, auto* element) { value = ptx::to_float(*element); });
    if (direction == kReverse) {
        Sweep<kReverse>(params, task).run(shared, state);
    } else {
        Sweep<kForward>(params, task).run(shared, state);
    }
    task.for_each(problem, params.scans[direction].last_state, state,
                  [](float value, auto* element) { store_rounded(element, value); });
}
