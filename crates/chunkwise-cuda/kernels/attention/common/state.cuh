// 16 value columns of a state, transposed, in a warp's registers, with their loads and stores.
#pragma once
#include "attention/common/region.cuh"
#include "ptx/flag.cuh"
#include "tile/split.cuh"
#include "tile/warpgroup.cuh"

// In the member functions, `part` says which 16 of the chunk's columns this warp holds. Without kSummarises it never
// has a part of M.
template <int kKeyBlocks, bool kSummarises = true>
struct StatePart : RowSums<kKeyBlocks> {
    using RowSums<kKeyBlocks>::values;

    // Loads the state before a chunk, from where `extent.from` says. Before a checkpoint pass it also saves the state.
    __device__ void take(const Problem& problem, const Schedule& schedule, const Chunk& chunk, int part) {
        if (!start_taking(problem, schedule, chunk, part)) finish_taking(problem, schedule, chunk, part);
    }

    // `take` in two functions, of which the first has the short code of the usual cases. It returns whether it is done.
    __device__ bool start_taking(const Problem& problem, const Schedule& schedule, const Chunk& chunk, int part) {
        const u8 from = chunk.extent.from;
        if (from & Link::kOtherBlock) {
            const u32 index = index_of(chunk.hand_off, part);
            ptx::flag_acquire(schedule.ready + index, 1);
            load(schedule.handed, index);
        } else if (from != Link::kCheckpoint) {
#pragma unroll
            for (float& value : values) value = 0.0f;
            if (from & Link::kIdentity) {
                if constexpr (kSummarises) set_identity(chunk.column + kBlock * part - first_map_column(problem));
            } else if (!Region(problem, source_of(problem, schedule, chunk), chunk, part)
                            .template move_pairs<Way::kIn>(values)) {
                return false;
            }
        }
        return !(from & Link::kCheckpoint);
    }

    __device__ void finish_taking(const Problem& problem, const Schedule& schedule, const Chunk& chunk, int part) {
        const u8 from = chunk.extent.from;
        if (from & (Link::kSequence | Link::kSummary)) {
            const Region region(problem, source_of(problem, schedule, chunk), chunk, part);
            if (!region.has_pairs()) region.template move_elements<Way::kIn>(values);
        }
        if (from & Link::kCheckpoint) store(schedule.kept, index_of(blockIdx.x, part));
    }

    // Stores the state after a chunk, to where `extent.to` says. After a checkpoint pass it restores the saved state.
    __device__ void give(const Problem& problem, const Schedule& schedule, const Chunk& chunk, int part) {
        const u8 to = chunk.extent.to;
        if (to & (Link::kSequence | Link::kSummary)) {
            const States<4>& states = problem.states;
            const bool is_callers = to & Link::kSequence;
#pragma unroll 1
            for (i64 store = 0; store < (is_callers ? states.stores : 1); ++store) {
                if (is_callers && states.store_after(chunk.sequence, store, chunk.len) != chunk.stop) continue;
                const StateSlot target =
                    is_callers ? StateSlot{states.target, states.store_slot(chunk.sequence, store, chunk.len)}
                               : StateSlot{schedule.summaries, chunk.slot};
                const Region region(problem, target, chunk, part);
                const bool is_moved = region.template move_pairs<Way::kOut>(values);
                if (__any_sync(kFullWarp, !is_moved)) region.template move_elements<Way::kOut>(values);
            }
        }
        if (kSummarises && to & Link::kSummary) store_map(problem, schedule, chunk, chunk.column + kBlock * part);
        if (to & Link::kCheckpoint) load(schedule.kept, index_of(blockIdx.x, part));
        if (to & Link::kOtherBlock) {
            const u32 index = index_of(chunk.hand_off, part);
            store(schedule.handed, index);
            __syncwarp();
            if (lane_index() == 0) ptx::flag_release(schedule.ready + index, 1);
        }
    }

private:
    static constexpr int kQuads = 2 * kKeyBlocks;

    using Region = StateRegion<kKeyBlocks>;

    __device__ static StateSlot source_of(const Problem& problem, const Schedule& schedule, const Chunk& chunk) {
        const States<4>& states = problem.states;
        return chunk.extent.from & Link::kSequence
                   ? StateSlot{states.source, states.start_slot(chunk.sequence, chunk.len)}
                   : StateSlot{schedule.summaries, chunk.slot};
    }

    __device__ static u32 index_of(u32 state, int part) { return state * (kSliceColumns / kBlock) + part; }

    // Stores this part if it belongs to M, as the operands that `link.cu` takes.
    __device__ void store_map(const Problem& problem, const Schedule& schedule, const Chunk& chunk, int column) const {
        if (column < first_map_column(problem) || column >= schedule.state_columns) return;
        const Tensor<4>& summaries = schedule.summaries;
        auto* blocks =
            reinterpret_cast<RightBlock*>(summaries.at<float>(summaries.offset(chunk.slot, chunk.head, 0, column)));
#pragma unroll
        for (int block = 0; block < kKeyBlocks; ++block) {
            const bool is_diagonal = column == first_map_column(problem) + kBlock * block;
            blocks[block].store(SplitOperand::of([&](int i) { return values[8 * block + i]; }),
                                is_diagonal || needs_exact_map(problem));
        }
    }

    // `first` is the column of the identity at which this part starts.
    __device__ void set_identity(int first) {
        const int lead = first + row_in_block(0) - column_in_block(0);
#pragma unroll
        for (int i = 0; i < 8 * kKeyBlocks; ++i) {
            values[i] = lead == kBlock * (i / 8) + i / 4 % 2 * 8 + i % 2 - i / 2 % 2 * 8 ? 1.0f : 0.0f;
        }
    }

    __device__ void load(const Vector<float, 4>* scratch, u32 index) {
        const Vector<float, 4>* quads = scratch + (index * kQuads * kWarpSize + lane_index());
#pragma unroll
        for (int quad = 0; quad < kQuads; ++quad) {
            const Vector<float, 4> four = quads[quad * kWarpSize];
#pragma unroll
            for (int i = 0; i < 4; ++i) values[4 * quad + i] = four.at[i];
        }
    }

    __device__ void store(Vector<float, 4>* scratch, u32 index) const {
        Vector<float, 4>* quads = scratch + (index * kQuads * kWarpSize + lane_index());
#pragma unroll
        for (int quad = 0; quad < kQuads; ++quad) {
            const float* four = values + 4 * quad;
            quads[quad * kWarpSize] = {{four[0], four[1], four[2], four[3]}};
        }
    }
};

// Stores a warp's transposed outputs of a chunk element by element, for any type and strides.
template <int kBlocks>
__device__ inline void store_outputs(const Problem& problem, const Chunk& chunk, int part, RowSums<kBlocks>& out) {
    if (chunk.extent.outputs == 0) return;
    const Tensor<4>& tensor = problem.out;
    const int column = chunk.column + kBlock * part;
    const Window window = {tensor.offset(chunk.row, chunk.token, chunk.head, column), tensor.stride[3],
                           tensor.stride[1], problem.value_dim - column, chunk.extent.outputs};
    window.for_each(tensor, out.values, [](float value, auto* element) { store_rounded(element, value); });
}

// Without the delta rule, a summary's M is diagonal: the product of its chunks' decays. The block's first kThreads
// threads each keep that of their own channels.
template <int kKeyDim, int kThreads>
class DecayProduct {
public:
    // `decay(channel)` gives the chunk's.
    template <class Decay>
    __device__ void multiply(const Problem& problem, const Schedule& schedule, const Chunk& chunk, Decay decay) {
        const Tensor<4>& summaries = schedule.summaries;
#pragma unroll
        for (int i = 0; i < kOwn; ++i) {
            const int channel = i * kThreads + threadIdx.x;
            if (channel >= kKeyDim) break;
            own_[i] = (chunk.extent.from == Link::kRegisters ? own_[i] : 1.0f) * decay(channel);
            if (chunk.extent.to & Link::kSummary && chunk.column == 0)
                *summaries.at<float>(summaries.offset(chunk.slot, chunk.head, channel, first_map_column(problem))) =
                    own_[i];
        }
    }

private:
    static constexpr int kOwn = ceil_div(kKeyDim, kThreads);
    float own_[kOwn] = {};
};
