// The list of work that the persistent kernels draw from. `attention/schedule/plan.cu` makes it on the device, from the
// offsets, so that a CUDA graph can be replayed with other ones. The host mirrors are in `src/attention/schedule.rs`.
//
// A "stream" is a slice of one value head's columns. A "task" is a stretch of one sequence, and a "ticket" is one
// stream of a task. Blocks draw tickets from an atomic counter. A ticket waits only for a lower one, which some running
// block has already drawn, so nothing depends on how many SMs are free or on the order in which blocks start.
//
// One wave of tickets is cut in two, as `ramp.cuh` explains. A summary that leaves out tokens is short anyway, and is
// not cut.
#pragma once
#include "attention/common/problem.cuh"
#include "attention/common/ramp.cuh"
#include "common/launch.cuh"
#include "common/tensor32.cuh"

// Tasks start and are cut at multiples of this many tokens from their sequence's start. Every chunk length divides it.
constexpr int kStep = 64;

// Where the state comes from before a chunk, or goes to after it: `kRegisters` if it stays in registers, or else a bit
// set of the other values.
struct Link {
    static constexpr u8 kRegisters = 0;
    static constexpr u8 kSequence = 1;  // the caller's states
    static constexpr u8 kOtherBlock = 2;
    static constexpr u8 kCheckpoint = 4;
    static constexpr u8 kSummary = 8;    // a slot of `Schedule::summaries`
    static constexpr u8 kIdentity = 16;  // zeros, and the identity from `first_map_column` on
};

struct alignas(16) Task {
    u32 sequence;
    int token, len;  // of the whole sequence
    int begin, end;  // counted from its start
    int slot;        // of the summary that the state comes from or goes to
    u16 cut;         // its number among the tasks that are cut
    Portion portion;
    u8 from, to;      // each a `Link`
    bool is_padding;  // whether it is a pool's padding, whose output is 0

    __device__ static Task of(const Problem& problem, u32 sequence, const Span& span) {
        const int len = int(span.len);
        return {sequence,
                int(span.start),
                len,
                0,
                len,
                0,
                0,
                Portion::kWhole,
                Link::kSequence,
                Link::kSequence,
                problem.states.is_padding(sequence)};
    }

    // An empty sequence has one step too, which copies its state through.
    __device__ u32 steps() const { return larger(ceil_div<u32>(end - begin, kStep), 1u); }
};

struct TaskList {
    alignas(16) u32 count;
    bool is_drawn;  // if not, there is a block for each ticket and none waits, so a block takes that of its own number
    bool halves;    // as in `Schedule`
    Ramp ramp;
    u32 counter;
};

// In `Schedule::skipped`: a piece needs all its tokens, and its M.
constexpr int kExact = -1;

// The column of a summary at which M starts.
__device__ inline int first_map_column(const Problem& problem) { return ceil_div(problem.value_dim, 16) * 16; }

// Whether the link needs more of M's bits than bf16 has, beyond its diagonal blocks.
__device__ inline bool needs_exact_map(const Problem& problem) { return problem.v.dtype != DType::kBf16; }

struct Schedule {
    TaskList* list;  // null where each sequence is a task, and there is a block for each ticket
    const Task* tasks;
    Divisor value_heads;
    Divisor slices;  // the streams of a head, without those for M
    Divisor group;   // value heads per key head
    // Whether each ticket is shared by two blocks, which take half of its columns each. That changes no bit, and is
    // faster where SMs would be idle. A `list` has its own value.
    bool halves;
    // Whether each ticket is a relay of two legs, which run at the same time. The first computes the earlier outputs.
    // The second computes only the state over those tokens, its "lead-in", and then the later outputs. That changes no
    // bit. There must be no `list`, and no `after`.
    bool relays;
    // The rest is explained in `attention/schedule/layout.cuh`.
    Tensor<4> summaries;  // [slots, HV, K, columns]
    const int* skipped;   // [slots, HV] in the launch that computes summaries, and else null
    int state_columns;    // V, or the end of M where that is computed: v counts as 0 in the further columns
    int state_slices;     // those of `state_columns`
    // States lie in these two in the layout of the registers.
    Vector<float, 4>* handed;  // for each ticket that is cut, the state after its head
    Vector<float, 4>* kept;    // for each block, its state during a checkpoint pass
    u32* ready;                // for each ticket that is cut, a flag per 16 columns
};
static_assert(sizeof(Task) == 32 && sizeof(TaskList) == 32, "the host reserves these");
