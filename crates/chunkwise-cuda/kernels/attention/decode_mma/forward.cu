// Linear attention of every kind for a few tokens a sequence, on tensor cores, with or without a journal.
//
// Grid: one block per (sequence, value head), after the blocks that check the indices. `head.cuh` has the schedule.
// With the option kSharesCall, a prefill kernel takes the long sequences, and a block may take several rows. That
// kernel comes after this one if there is a journal, and otherwise runs beside it.
#include "attention/common/rows.cuh"
#include "attention/decode_mma/head.cuh"
#include "common/launch.cuh"
#include "ptx/shared.cuh"

struct Shared {
    HeadStorage head;
    RowWalk rows;
};
static_assert(sizeof(Shared) <= kSharedBytes && sizeof(Decoding) == kParamBytes);

// Attention alone: the tokens are used as they are, and the output goes straight to its tensor.
struct Attention {
    static constexpr bool kPrefetchesPasses = true;
    const Problem& p;

    __device__ void request(const Task&, u32, u32, bool) const {}

    __device__ void stage(const Task&, u32, u32, bool) const {}

    __device__ void emit(const Task& task, u32 token, u32 column, Float2 outputs) const {
        write_outputs(p, task, token, column, outputs);
    }
};

#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 8
constexpr bool kNeedsMoreRegisters = kArch == 86 || kArch == 89;
#else
constexpr bool kNeedsMoreRegisters = kArch >= 120 && sizeof(State) == 2;
#endif

// More blocks than this spill registers. A loop over rows with a journal allows three on any architecture.
constexpr int kMostBlocks = kNeedsMoreRegisters || kSharesCall && kJournal ? 3 : kArch >= 120 ? 4 : 5;
constexpr int kResidentBlocks = kBlocksPerSm < kMostBlocks ? kBlocksPerSm : kMostBlocks;

extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks)
    attention_decode_mma(const __grid_constant__ Decoding given) {
    if (blockIdx.x < given.check_blocks) {
        follow_earlier_kernels();
        return given.problem.check.run_in_blocks(given.check_blocks);
    }
    const Decoding& p = kOneToken ? with_one_token(given) : given;
    Shared& shared = ptx::shared_memory<Shared>();
    const auto run = [&](Head& head) {
        head.find_task();
        Attention attention = {p.problem};
        if (head.task.work >= Work::kTokens) head.run(attention);
    };
    if constexpr (kSharesCall) {
        kJournal ? follow_earlier_kernels() : join_previous_kernel();
        shared.rows.for_each(p.problem.check, Head(p, shared.head).task.pool.sequence, p.grid_rows, [&](u32 sequence) {
            Head head(p, shared.head);
            head.task.pool.sequence = sequence;
            run(head);
        });
    } else {
        Head head(p, shared.head);
        head.prefetch();
        follow_earlier_kernels();
        run(head);
    }
}
