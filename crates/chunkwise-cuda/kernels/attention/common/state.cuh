// 16 value columns of a state, transposed, in a warp's registers, with their loads and stores.
#pragma once
#include "attention/common/schedule.cuh"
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
        const u8 from = chunk.extent.from;
        if (from & Link::kOtherBlock) {
            const u32 index = index_of(chunk.hand_off, part);
            ptx::flag_acquire(schedule.ready + index, 1);
            load(schedule.handed, index);
        } else if (from != Link::kCheckpoint) {
#pragma unroll
            for (float& value : values) value = 0.0f;
            if (from & Link::kIdentity) {
                set_identity(chunk.column + kBlock * part - first_map_column(problem));
            } else {
                const States<4>& states = problem.states;
                const Place place = from & Link::kSequence
                                        ? Place{states.source, states.start_slot(chunk.sequence, chunk.len)}
                                        : Place{schedule.summaries, chunk.slot};
                move<Way::kIn>(problem, place, chunk, part);
            }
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
                const Place place = is_callers
                                        ? Place{states.target, states.store_slot(chunk.sequence, store, chunk.len)}
                                        : Place{schedule.summaries, chunk.slot};
                move<Way::kOut>(problem, place, chunk, part);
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

    enum class Way { kIn, kOut };

    struct Place {
        const Tensor<4>& tensor;
        i64 slot;
    };

    __device__ static u32 index_of(u32 state, int part) { return state * (kSliceColumns / kBlock) + part; }

    // Stores this part if it belongs to M, as the operands that `link.cu` takes.
    __device__ void store_map(const Problem& problem, const Schedule& schedule, const Chunk& chunk, int column) const {
        if (column < first_map_column(problem) || column >= schedule.state_columns) return;
        const Tensor<4>& summaries = schedule.summaries;
        auto* blocks =
            reinterpret_cast<RightBlock*>(summaries.at<float>(summaries.offset(chunk.slot, chunk.head, 0, column)));
#pragma unroll
        for (int block = 0; block < kKeyBlocks; ++block)
            blocks[block].store(SplitOperand::of([&](int i) { return values[8 * block + i]; }));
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

    // Loads or stores each value of this part that lies inside the tensor of `place`.
    template <Way kWay>
    __device__ void move(const Problem& problem, const Place& place, const Chunk& chunk, int part) {
        if (place.slot < 0 || chunk.column + kBlock * part >= problem.value_dim) return;
        const auto use = [](float& value, auto* element) {
            if constexpr (kWay == Way::kIn)
                value = ptx::to_float(*element);
            else
                store_rounded(element, value);
        };
        const Tensor<4>& tensor = place.tensor;
        const int column = chunk.column + kBlock * part;
        Window window = {tensor.offset(place.slot, chunk.head, 0, column), tensor.stride[3], tensor.stride[2],
                         problem.value_dim - column, problem.key_dim};
        if (tensor.dtype == DType::kF32 && window.rows >= kBlock && window.columns == kBlock * kKeyBlocks) {
            // The usual case, a full f32 state, is unrolled so that all its accesses are in flight at once.
            float* top = tensor.at<float>(window.offset + tensor.offset(0, 0, column_in_block(0), row_in_block(0)));
            if (tensor.stride[2] == 1 && (reinterpret_cast<u64>(top) | 4 * tensor.stride[3]) % 8 == 0) {
                // Pairs along K fill whole sectors.
#pragma unroll
                for (int i = 0; i < 2 * kQuads; ++i) {
                    auto& pair = *reinterpret_cast<Vector<float, 2>*>(top + i % 2 * 8 * tensor.stride[3] + i / 2 * 8);
                    if constexpr (kWay == Way::kOut) {
                        pair = {{values[2 * i], values[2 * i + 1]}};
                    } else {
                        const Vector<float, 2> loaded = pair;
                        values[2 * i] = loaded.at[0];
                        values[2 * i + 1] = loaded.at[1];
                    }
                }
                return;
            }
#pragma unroll
            for (int step = 0; step < kQuads; ++step, top += 8 * window.column_stride) {
#pragma unroll
                for (int i = 0; i < 4; ++i) use(values[4 * step + i], top + tensor.offset(0, 0, i % 2, i / 2 * 8));
            }
            return;
        }
        // Other cases loop over blocks, to keep the code short. Registers cannot be indexed at run time, so each
        // iteration rotates the array by one block. On sm_100 that spills when the largest state is stored, so such a
        // store picks each block with selects instead.
        constexpr bool kSelects = kWay == Way::kOut && kKeyBlocks > 8;
#pragma unroll 1
        for (int block = 0; block < kKeyBlocks; ++block) {
            float first[8];
#pragma unroll
            for (int i = 0; i < 8; ++i) first[i] = values[i];
#pragma unroll
            for (int i = 8; kSelects && i < 8 * kKeyBlocks; ++i)
                first[i % 8] = chosen(i / 8 == block, values[i], first[i % 8]);
            window.for_each(tensor, first, use);
#pragma unroll
            for (int i = 0; !kSelects && i < 8 * kKeyBlocks; ++i)
                values[i] = i + 8 < 8 * kKeyBlocks ? values[i + 8] : first[i % 8];
            window.offset += kBlock * window.column_stride;
            window.columns -= kBlock;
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
