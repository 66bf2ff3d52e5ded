// Finds the state after each piece of the split sequences. `layout.cuh` explains it.
//
// Grid: any. A block takes (split sequence, value head, 16 columns of the state) tasks in turn. A pair of warps
// computes 32 of the state's rows, transposed. Each of the two sums over half of M, and after exchanging partial sums
// keeps 8 of the columns. Each warp loads its own part of M into its own ring buffer, so the block needs only two
// barriers for a piece. Operands are split into two bf16 parts, so the sums keep 16 bits.
//
// Options: kKeyDim, the K that the rows of summaries are padded to, and kDeltaRule.
#include "attention/schedule/layout.cuh"
#include "ptx/cp_async.cuh"
#include "tile/split.cuh"

constexpr int kKeyBlocks = kKeyDim / kBlock;
constexpr int kThreads = kKeyBlocks * kWarpSize;
constexpr int kOwnBlocks = kKeyBlocks / 2;              // of the summed axis, for one warp
constexpr int kRing = kKeyDim <= 128 ? kOwnBlocks : 2;  // divides kOwnBlocks, and fits 99 KB

// Eight neighbouring rows of one column of the state: a lane's part.
struct Fragment {
    Vector<float, 4> quads[2];

    __device__ float& operator[](int row) { return quads[row / 4].at[row % 4]; }
};

// The weights in M of 16 rows of the old state, four for each `group` of lanes, in 32 rows of the new.
struct Weights {
    Vector<float, 4> quads[4][4][8];

    // The order keeps a warp's reads in different banks.
    __device__ Vector<float, 4>& at(int row, int group, int quad) { return quads[row][group][quad ^ 2 * group]; }

    // The right operands for each 16 of the new rows.
    __device__ void load(SplitOperand (&operands)[2], int lane) {
        Vector<float, 4> rows[4];
#pragma unroll
        for (int row = 0; row < 4; ++row) rows[row] = at(row, lane % 4, lane / 4);
#pragma unroll
        for (int part = 0; part < 2; ++part) {
            operands[part] = SplitOperand::of([&](int i) { return rows[i % 4].at[2 * part + i / 4]; });
        }
    }
};

struct Shared {
    StoredBlock state[kKeyBlocks];
    Vector<float, 4> partners_sums[2][kThreads];
    Weights rings[kKeyBlocks][kRing];
};
static_assert(sizeof(Shared) == kSharedBytes);

// One warp's sequential pass over the summaries of one head.
class Linker {
public:
    __device__ Linker(const Params& params, int head, int first_column)
        : problem_(params.problem),
          lane_(threadIdx.x % kWarpSize),
          pair_(threadIdx.x / kWarpSize / 2),
          half_(threadIdx.x / kWarpSize % 2),
          column_(first_column + 8 * half_ + lane_ / 4),
          row_(32 * pair_ + lane_ % 4 * 8) {
        const i64 per_head = (problem_.value_dim + (kDeltaRule ? problem_.key_dim : 1)) * kKeyDim;
        per_slot_ = per_head * problem_.value_heads;
        summaries_ = params.summaries + head * per_head;
        const int weight_row = kBlock * kOwnBlocks * half_ + lane_ / 8 * 8;
        weights_ = summaries_ + ((problem_.value_dim + weight_row) * kKeyDim + 32 * pair_ + lane_ % 8 * 4);
        weight_rows_ = problem_.key_dim - weight_row;
    }

    __device__ Fragment callers_state(i64 sequence, int head) const {
        Fragment state = {};
        const i64 slot = problem_.states.named_start(sequence);
        if (slot == kNoSlot) return state;
        const Tensor<4>& source = problem_.states.source;
        source.visit(0, [&](auto* data) {
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                if (exists(i)) state[i] = ptx::to_float(data[source.offset(slot, head, row_ + i, column_)]);
            }
        });
        return state;
    }

    __device__ void store(int slot, const Fragment& state) const {
        if (exists(0)) place(slot, column_) = state;
    }

    // Links the pieces in the slots from `first` to `end`. The slot before them holds the state that they start from.
    __device__ void link(int first, int end) {
        end_ = end;
#pragma unroll
        for (int block = 0; kDeltaRule && block < kRing; ++block) fetch(first, block);
        Fragment state = load(first - 1, column_);
#pragma unroll(kDeltaRule ? 1 : 4)
        for (int slot = first; slot < end; ++slot) {
            Fragment own = load(slot, column_);
            clean(state);
            if constexpr (kDeltaRule) {
                carry(state, own, slot);
            } else {
                Fragment decay = load(slot, problem_.value_dim);
#pragma unroll
                for (int i = 0; i < 8; ++i) state[i] = fmaf(decay[i], state[i], own[i]);
            }
            store(slot, state);
        }
        ptx::cp_async_wait<0>();
        __syncwarp();
    }

private:
    __device__ Fragment load(int slot, int column) const { return exists(0) ? place(slot, column) : Fragment{}; }

    // Zeroes the padding, which no summary has written.
    __device__ void clean(Fragment& state) const {
#pragma unroll
        for (int i = 0; i < 8; ++i) state[i] = exists(i) ? state[i] : 0.0f;
    }

    // Starts copying this warp's `block` of a piece's M. Neighbouring lanes copy neighbouring vectors, which is
    // several times faster than each lane fetching the elements that it uses. Garbage in M's padding reaches only
    // padded rows of the state.
    __device__ void fetch(int slot, int block) const {
        const int below = block / 2 * 32 + block % 2 * 4, rows = slot < end_ ? weight_rows_ : 0;
        const float* first = weights_ + slot * per_slot_;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            ptx::cp_async(&ring(block).at(i, lane_ / 8, lane_ % 8), first + (below + i) * kKeyDim,
                          below + i < rows ? 16 : 0);
        }
        ptx::cp_async_commit();
    }

    // Computes `state` = M `state` + `own`. On entry the ring holds the first blocks of this piece's M, and on return
    // those of the next piece's.
    __device__ void carry(Fragment& state, Fragment own, int slot) const {
        Shared& shared = ptx::shared_memory<Shared>();
        publish(state, shared);
        BlockSum sums[2];
#pragma unroll
        for (int block = 0; block < kOwnBlocks; ++block) {
            SplitOperand right[2];
            ptx::cp_async_wait<kRing - 1>();
            __syncwarp();
            ring(block).load(right, lane_);
            __syncwarp();
            fetch(slot + (block + kRing) / kOwnBlocks, (block + kRing) % kOwnBlocks);
            if (block == 0) __syncthreads();
            // The lane index is permuted so that the 8 columns that this warp keeps are the top half of the result.
            const SplitOperand left =
                shared.state[kOwnBlocks * half_ + block].load<ptx::Orientation::kAsStored>(false, lane_ ^ 8 * half_);
#pragma unroll
            for (int part = 0; part < 2; ++part) add_split_product(sums[part], left, right[part]);
        }
        const auto sum = [&](int row, bool is_own) {
            return sums[row / 2 % 2](row % 2 * 4 + row / 4 + (is_own ? 0 : 2));
        };
        Fragment partners;
#pragma unroll
        for (int i = 0; i < 8; ++i) partners[i] = sum(i, false);
#pragma unroll
        for (int i = 0; i < 2; ++i) shared.partners_sums[i][threadIdx.x ^ kWarpSize] = partners.quads[i];
        __syncthreads();
#pragma unroll
        for (int i = 0; i < 2; ++i) partners.quads[i] = shared.partners_sums[i][threadIdx.x];
#pragma unroll
        for (int i = 0; i < 8; ++i) state[i] = own[i] + (sum(i, true) + partners[i]);
    }

    __device__ Weights& ring(int block) const {
        return ptx::shared_memory<Shared>().rings[2 * pair_ + half_][block % kRing];
    }

    __device__ bool exists(int i) const { return row_ + i < problem_.key_dim && column_ < problem_.value_dim; }

    __device__ Fragment& place(int slot, int column) const {
        return *reinterpret_cast<Fragment*>(summaries_ + slot * per_slot_ + (column * kKeyDim + row_));
    }

    // Stores this lane's part of two left operands.
    __device__ void publish(Fragment& state, Shared& shared) const {
        const SplitOperand split = SplitOperand::of([&](int i) { return state[i]; });
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            StoredBlock& block = shared.state[2 * pair_ + i / 2];
            const int row = 8 * (half_ + i % 2 * 2) + lane_ / 4;
            block.high[row].at[lane_ % 4] = split.high.pairs[i];
            block.low[row].at[lane_ % 4] = split.low.pairs[i];
        }
    }

    const Problem& problem_;
    int lane_, pair_, half_;
    int column_, row_;  // of this lane's `Fragment`
    int end_;           // the slot after the last one that is being linked
    i64 per_slot_;
    float* summaries_;      // this head's in slot 0
    const float* weights_;  // this lane's first in that
    int weight_rows_;       // from there to M's end
};

extern "C" __global__ void __launch_bounds__(kThreads, kKeyDim > 128 ? 1 : 2)
    attention_link(const __grid_constant__ Params params) {
    follow_earlier_kernels();
    const Problem& problem = params.problem;
    const u32 groups = ceil_div(problem.value_dim, kBlock), heads = problem.value_heads;
#pragma unroll 1
    for (u32 task = blockIdx.x; task < params.lists->split_count * heads * groups; task += gridDim.x) {
        const u32 head = task / groups % heads;
        const SplitSequence split = params.split_sequences[task / groups / heads];
        Linker linker(params, head, kBlock * (task % groups));
        // The first piece started from the true state, and one with a shortcut has no M, so their N is the answer.
#pragma unroll 1
        for (int first = split.first_slot + 1, end = split.first_slot + split.pieces; first < end; first += kWarpSize) {
            const int own = first + lane_index();
            u32 exact = __ballot_sync(kFullWarp, own < end && params.skipped[own * heads + head] == kExact);
#pragma unroll 1
            while (exact != 0) {
                const u32 after_run = exact + (exact & -exact);  // the carry clears the lowest run of ones
                linker.link(first + __ffs(exact) - 1, first + (after_run == 0 ? kWarpSize : __ffs(after_run) - 1));
                exact &= after_run;
            }
        }
        if (problem.states.pooled) linker.store(split.start_slot, linker.callers_state(split.sequence, head));
    }
}
