// What the two small kernels of a planned call share: `plan.cu`, which lists the tasks, and `link.cu`.
//
// Where there are too few heads to fill the GPU, long sequences are split over time into segments, which run side by
// side. A stretch of tokens maps its starting state by S -> M S + N. N is its final state when it starts from zeros,
// and M is its final state when it starts from the identity with v = 0. So a chunked kernel computes both as one state
// with K more columns, the summary [N | M]. M is stored as the operands that multiply the state. Without the delta rule
// M is diagonal, and takes one column. Such a call is four launches:
//
//   1. `plan.cu` chooses the segments from the lengths alone, and divides each one that has a successor into pieces.
//   2. The chunked kernel, with no output, summarises all pieces. A sequence's first piece starts from the true state,
//      and needs no M.
//   3. `link.cu` goes through each sequence's summaries, and puts the state after each piece in place of its N.
//   4. The chunked kernel runs all segments from those states.
//
// Where a head's decay over the end of a piece is under 2^-24, earlier tokens are below the state's rounding. Then M
// counts as 0, and N is computed from that end alone. `survey.cuh` finds those pieces, from their own tokens only.
#pragma once
#include "attention/common/tasks.cuh"
#include "config.cuh"

// A sequence that was split. Its pieces have consecutive slots among the summaries.
struct SplitSequence {
    u32 sequence;
    int first_slot, pieces;
    int start_slot;  // for a copy of the state that it starts from in a pool, whose slot a later segment may overwrite
};

struct Lists {
    TaskList summaries, outputs;
    u32 split_count;
};

// Times as multiples of that of one step of one stream. The host mirror is in `src/heuristics/prefill.rs`.
struct Costs {
    float summary;   // of a step of a summary
    float link;      // of linking one piece
    float launches;  // of the launches of a call that may be split, which by now are paid
    float overhead;  // what they take more if it is split
    float half;      // of a step of half a stream, or 1 for a kernel that cannot halve them
    u32 min_segment;
    u32 min_cut;          // the shortest task that is cut, in steps
    u32 min_spare_cut;    // the same where all tickets fit the GPU, and the cut serves only if some SMs are taken
    u32 spare_tickets;    // the fewest tickets that are worth that
    u32 min_summary_cut;  // the shortest summary that is cut

    // Whether that many tickets are each shared by two blocks.
    __device__ bool halves(u64 tickets, u32 sm_count) const { return half < 1.0f && 2 * tickets <= sm_count; }
};

// Its host mirror is in `src/attention/schedule.rs`.
struct Params {
    Problem problem;
    Lists* lists;
    Task* pieces;  // one for each slot
    Task* tasks;
    SplitSequence* split_sequences;
    int* skipped;      // [slots, HV]: the tokens that a piece's summary leaves out, or kExact
    float* summaries;  // [slots, HV, columns, padded K]
    u32* flags;        // `Schedule::ready` of the outputs, and then of the summaries
    u32 flag_count;
    u32 streams;          // of a sequence
    u32 summary_streams;  // the same with those for M
    u32 summary_columns;
    u32 sm_count;
    u32 slots;  // 0 where nothing may be split
    Costs costs;
    bool may_cut;
    bool may_skip;  // whether no update can grow the state, so that the decay bounds M
    bool per_channel;
};
static_assert(sizeof(Params) == kParamBytes);
static_assert(sizeof(Lists) == 80 && sizeof(SplitSequence) == 16, "the host reserves these");

__device__ inline u32 steps_of(const Span& span) { return larger(ceil_div<u32>(u32(span.len), kStep), 1u); }
