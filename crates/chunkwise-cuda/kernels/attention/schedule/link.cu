// Finds the state after each piece of the split sequences. `layout.cuh` explains it.
//
// Grid: any. A block takes (split sequence, value head, 16 columns of the state) tasks in turn. The state is
// transposed, and each warp computes one 16 x 16 block of it. Each lane loads its own part of N and M, and the warps
// exchange their blocks through shared memory.
//
// A piece takes as long as an SM needs to load M. So where there are few tasks, a "pair", a cluster of two blocks,
// takes each, and a block computes half of the channels. It then has two teams of warps, which take alternate pieces,
// so that one loads and stores while the other multiplies.
//
// Operands are split into two bf16 parts, so the sums keep 16 bits. For bf16 results, only the products with M's
// diagonal blocks need the low parts: the others' rounding errors do not add up from piece to piece.
//
// Options: kKeyDim, the K that the rows of summaries are padded to; kDeltaRule; kPaired.
#include "attention/schedule/exchange.cuh"
#include "attention/schedule/layout.cuh"

// One warp's sequential pass over the summaries of one head.
class Linker {
public:
    __device__ Linker(const Params& params, Exchange& exchange, int head, int first_column)
        : problem_(params.problem),
          exchange_(exchange),
          exact_map_(needs_exact_map(params.problem)),
          first_column_(first_column) {
        const u32 per_head = params.summary_columns * kKeyDim;
        per_slot_ = u64(per_head) * problem_.value_heads;
        summaries_ = params.summaries + u64(per_head) * head;
    }

    // Links the pieces in the slots from `first` to `end`. The slot before them holds the state that they start from.
    __device__ void link(u32 first, u32 end) const {
        if constexpr (kDeltaRule) {
            link_maps(first, end);
        } else {
            link_decays(first, end);
        }
    }

    // Copies the state that a sequence starts from into a slot.
    __device__ void copy_start(u32 sequence, int head, u32 slot) const {
        if (exchange_.team() > 0) return;
        const Tensor<4>& source = problem_.states.source;
        BlockSum state;
        if (const i64 start = problem_.states.named_start(sequence); start != kNoSlot) {
            const Window window = {source.offset(start, head, kBlock * block_, first_column_), source.stride[3],
                                   source.stride[2], problem_.value_dim - first_column_,
                                   problem_.key_dim - kBlock * block_};
            window.for_each(source, state.values, [](float& value, auto* element) { value = ptx::to_float(*element); });
        }
        store(summary_in(slot), state);
    }

private:
    using Neighbours = Vector<float, 2>;

    // What this warp needs of a piece, with the delta rule.
    struct Summary {
        BlockSum from_zeros;  // its block of N
        // The high parts of the weights in M of each block of the old state, in this warp's block of the new one. The
        // i-th belongs to block `block_at(i)`. They are 0 in K's padding.
        Operand weights[kKeyBlocks];
        Operand own_low;  // the low parts of the first of those
    };

    __device__ void link_decays(u32 first, u32 end) const {
        const auto both = [&](u32 slot) {
            float* summary = summary_in(smaller(slot, end - 1));
            return Vector<BlockSum, 2>{{load(summary, first_map_column(problem_), 0), load(summary, first_column_, 1)}};
        };
        BlockSum state = load(summary_in(first - 1), first_column_, 1);
        Vector<BlockSum, 2> next = both(first);
#pragma unroll 4
        for (u32 slot = first; slot < end; ++slot) {
            const auto [decay, from_zeros] = next.at;
            next = both(slot + 1);
#pragma unroll
            for (int i = 0; i < 8; ++i) state.values[i] = fmaf(state(i), decay(i), from_zeros(i));
            state = cleaned(state);
            store(summary_in(slot), state);
        }
    }

    __device__ void link_maps(u32 first, u32 end) const {
#pragma unroll 1
        for (u32 turn = exchange_.team(); first + turn < end; turn += kTeams) {
            float* summary = summary_in(first + turn);
            BlockSum state;
            if (turn == 0) state = load(summary - per_slot_, first_column_, 1);
            const Summary own = summary_of(summary);
            if (turn == 0) exchange_.send(turn, cleaned(state));
            state = cleaned(multiply(exchange_.receive(turn), own, summary));
            if (first + turn + 1 < end) exchange_.send(turn + 1, state);
            store(summary, state);
        }
        Exchange::end_run();
    }

    __device__ float* summary_in(u32 slot) const { return summaries_ + slot * per_slot_; }

    // Values `i` and `i + 1` of this lane's eight. The block's rows are `step` columns of the summary apart.
    __device__ Neighbours& neighbours(float* summary, int column, int step, int i) const {
        const u32 own =
            (column + step * row_in_block(0, lane_)) * kKeyDim + kBlock * block_ + column_in_block(0, lane_);
        return *reinterpret_cast<Neighbours*>(summary + own + (i / 2 % 2 * step * 8 * kKeyDim + i / 4 * 8));
    }

    __device__ BlockSum load(float* summary, int column, int step) const {
        BlockSum block;
#pragma unroll
        for (int i = 0; i < 8; i += 2) {
            const Neighbours both = neighbours(summary, column, step, i);
            block.values[i] = both.at[0], block.values[i + 1] = both.at[1];
        }
        return block;
    }

    // No summary has written the padding. That of the columns reaches no other column, and that of K is zeroed.
    __device__ BlockSum cleaned(BlockSum block) const {
#pragma unroll
        for (int i = 0; i < 8; ++i) block.values[i] = i / 4 * 8 + i % 2 < own_channels_ ? block(i) : 0.0f;
        return block;
    }

    __device__ void store(float* summary, const BlockSum& block) const {
#pragma unroll
        for (int i = 0; i < 8; i += 2) neighbours(summary, first_column_, 1, i) = {{block(i), block(i + 1)}};
    }

    // The blocks of channels, from the warp's own on. With wide keys, there are no registers to keep all of their
    // addresses from piece to piece.
    __device__ int block_at(int i) const { return (kKeyDim > 128 ? int(ptx::opaque(u32(block_))) : block_) ^ i; }

    // This lane's part of the weights of a block of the old state.
    __device__ Operand load_weights(const float* summary, int block, bool is_low) const {
        if (block >= weighted_blocks_) return {};
        const Vec128* own = reinterpret_cast<const Vec128*>(summary) + first_weights_;
        return operand_of(own[block * kKeyBlocks * (sizeof(RightBlock) / sizeof(Vec128)) + is_low * kWarpSize]);
    }

    __device__ Summary summary_of(float* summary) const {
        Summary own = {load(summary, first_column_, 1)};
        own.own_low = load_weights(summary, block_, true);
#pragma unroll
        for (int i = 0; i < kKeyBlocks; ++i) own.weights[i] = load_weights(summary, block_at(i), false);
        return own;
    }

    // Returns this warp's block of M times the state, plus N.
    __device__ BlockSum multiply(const Inbox& state, const Summary& own, const float* summary) const {
        const auto high = [&](int block) { return operand_of(state.high[block][lane_]); };
        const auto low = [&](int block) { return operand_of(state.low[block][lane_]); };
        BlockSum sums[2] = {own.from_zeros};
        sums[0].add(high(block_), own.own_low);
        sums[1].add(low(block_), own.weights[0]);
#pragma unroll
        for (int i = 0; i < kKeyBlocks; ++i) sums[i % 2].add(high(block_at(i)), own.weights[i]);
#pragma unroll 2
        for (int block = 0; exact_map_ && block < kKeyBlocks; ++block) {
            const auto other = [&](bool is_low) {
                return block == block_ ? Operand{} : load_weights(summary, block, is_low);
            };
            sums[0].add(high(block), other(true));
            sums[1].add(low(block), other(false));
        }
#pragma unroll
        for (int i = 0; i < 8; ++i) sums[0].values[i] += sums[1](i);
        return sums[0];
    }

    const Problem& problem_;
    Exchange& exchange_;
    bool exact_map_;
    int block_ = exchange_.block();  // of the channels
    int first_column_, lane_ = threadIdx.x % kWarpSize;
    int own_channels_ = problem_.key_dim - kBlock * block_ - column_in_block(0, lane_);  // from this lane's first on
    int weighted_blocks_ = kBlock * block_ < problem_.key_dim ? ceil_div<u32>(problem_.key_dim, kBlock) : 0;
    // In vectors from a summary's start.
    u32 first_weights_ =
        (first_map_column(problem_) * kKeyDim * sizeof(float) + block_ * sizeof(RightBlock)) / 16 + lane_;
    u64 per_slot_;
    float* summaries_;  // this head's in slot 0
};

extern "C" __global__ void __launch_bounds__(kThreads, kThreads > 256 ? 1 : 2)
    attention_link(const __grid_constant__ Params params) {
    Exchange exchange(needs_exact_map(params.problem));
    follow_earlier_kernels();
    const Problem& problem = params.problem;
    const u32 groups = ceil_div(problem.value_dim, kBlock), heads = problem.value_heads;
#pragma unroll 1
    for (u32 task = blockIdx.x / kClusterBlocks;; task += gridDim.x / kClusterBlocks) {
        // Neighbouring blocks tend to share an SM, and often only a few heads have work. So they take different heads.
        const u32 head = task % heads, index = task / heads / groups;
        // These two are read beside the count, so that the first sequence takes no further round trip.
        const auto is_exact = [&](u32 slot) {
            return params.skipped[smaller(slot, params.slots - 1) * heads + head] == kExact;
        };
        bool own_is_exact = is_exact(1 + lane_index());
        const SplitSequence split = params.split_sequences[smaller(index, params.slots - 1)];
        if (index >= params.lists->split_count) return;
        const Linker linker(params, exchange, head, kBlock * (task / heads % groups));
        // The first piece started from the true state, and one with a shortcut has no M, so their N is the answer.
#pragma unroll 1
        for (int first = split.first_slot + 1, end = split.first_slot + split.pieces; first < end; first += kWarpSize) {
            const int own = first + lane_index();
            if (first != 1) own_is_exact = is_exact(own);
            u32 exact = __ballot_sync(kFullWarp, own < end && own_is_exact);
#pragma unroll 1
            while (exact != 0) {
                const u32 after_run = exact + (exact & -exact);  // the carry clears the lowest run of ones
                linker.link(first + __ffs(exact) - 1, first + (after_run == 0 ? kWarpSize : __ffs(after_run) - 1));
                exact &= after_run;
            }
        }
        if (problem.states.pooled) linker.copy_start(split.sequence, head, split.start_slot);
    }
}
