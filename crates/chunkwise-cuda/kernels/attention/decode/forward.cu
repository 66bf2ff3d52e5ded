// Linear attention of every kind for a few tokens a sequence, in f32. The state is read and written once.
//
// Grid: one block per (sequence, value head, slice of 32 value columns), after the blocks that check the indices. With
// the option kSharesCall, it runs beside a prefill kernel, which takes the long sequences and zeroes the padding, and a
// block may take several rows.
#include "attention/common/rows.cuh"
#include "attention/decode/slice.cuh"
#include "common/launch.cuh"
#include "ptx/shared.cuh"
#include "ptx/warp.cuh"

struct Params {
    Recurrence recurrence;
    Tensor32<4> q, out;
    Tensor32<5> k, v;     // the last axis is that of the updates
    Tensor32<1> offsets;  // absent for one sequence per row
    Divisor slices;       // per value head
    Divisor value_heads;
    Divisor group;  // value heads per key head
    u32 sequences;
    u32 tokens;
    u32 longest;      // with kSharesCall
    u32 grid_rows;    // the sequences that have blocks of their own
    bool prefetches;  // whether to ask L2 for the states while the kernel before this one still runs
    u32 check_blocks;
    IndexCheck check;
};

struct Shared {
    SliceStorage slice;
    RowWalk rows;
};
static_assert(sizeof(Shared) <= kSharedBytes && sizeof(Params) == kParamBytes);

struct Task {
    const Params& p;
    u32 sequence, head, first_column;
    u32 row, start, len;

    __device__ Task(const Params& p, u32 block) : p(p), sequence(block - p.check_blocks) {
        first_column = p.slices.split_off(sequence) * kColumns;
        head = p.value_heads.split_off(sequence);
        row = sequence, start = 0, len = p.tokens;
    }

    // The tokens between two offsets, which the host could not check.
    __device__ void find_span(u32 from, u32 to) {
        const FetchedIndex first = p.offsets.fetch_index(0, from), last = p.offsets.fetch_index(0, to);
        row = 0, start = first.clamped_to(p.tokens);
        len = larger(last.clamped_to(p.tokens), start) - start;
    }

    __device__ void write(u32 token, u32 column, float value) const {
        column += first_column;
        if (column < p.recurrence.value_dim) p.out.store(value, row, token, head, column);
    }

    // Zeroes the output of tokens that are in no sequence. The sequences' blocks divide those tokens among them.
    __device__ void zero_padding() {
        find_span(0, p.sequences);
#pragma unroll 1
        for (u32 token = sequence; token < p.tokens; token += p.sequences) {
            if (token - start >= len) write(token, threadIdx.x, 0.0f);
        }
    }
};

// This thread's elements of q, k and v.
struct VectorReader {
    const Task& task;
    Fetched q = {}, k = {}, v = {};

    __device__ void request(u32 token, u32 update) {
        const Params& p = task.p;
        const u32 c = threadIdx.x, key_head = p.group.quotient(task.head), column = task.first_column + c;
        if (c < p.recurrence.key_dim)
            q = p.q.fetch(task.row, token, key_head, c), k = p.k.fetch(task.row, token, key_head, c, update);
        if (c < kColumns && column < p.recurrence.value_dim) v = p.v.fetch(task.row, token, task.head, column, update);
    }

    __device__ void stage(StagedToken& token) const {
        token.put_vectors(task.p.q.decode(q), task.p.k.decode(k), task.p.v.decode(v));
    }
};

__device__ inline void run(Task& task, Slice& slice) {
    const Params& p = task.p;
    const SlotTables& tables = p.recurrence.tables;
    const FetchedSlots fetched = tables.fetch(task.sequence);
    if (p.offsets.present()) {
        task.find_span(task.sequence, task.sequence + 1);
        if (kSharesCall && task.len > p.longest) return;
    }
    GateStager gates(p.recurrence, task.row, task.head);
    VectorReader vectors = {task};
    const auto request = [&](u32 t) {
        if (t >= task.len * kUpdates) return;
        vectors.request(task.start + t / kUpdates, t % kUpdates);
        gates.request(task.start + t / kUpdates, t % kUpdates);
    };
    request(0);
    const Slots slots = tables.decode(fetched, task.len);
    slice.load(slots.start);
    gates.receive();
    if (tables.pooled && slots.all_null()) {
#pragma unroll 1
        for (u32 t = threadIdx.x / kWarpSize; t < task.len; t += kWarps)
            task.write(task.start + t, threadIdx.x % kWarpSize, 0.0f);
    } else {
        const auto stage = [&](u32 t, StagedToken& token) {
            vectors.stage(token);
            gates.stage(token, t % kUpdates);
            request(t + 1);
        };
        slice.run(slots, task.len * kUpdates, stage,
                  [&](u32 t, u32 column, float value) { task.write(task.start + t, column, value); });
    }
}

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    attention_decode(const __grid_constant__ Params p) {
    if (blockIdx.x < p.check_blocks) {
        follow_earlier_kernels();
        return p.check.run_in_blocks(p.check_blocks);
    }
    Shared& shared = ptx::shared_memory<Shared>();
    // The task is found again for each use, so that it need not stay in registers.
    const auto own_task = [&] { return Task(p, ptx::opaque(blockIdx.x)); };
    if constexpr (kSharesCall) {
        join_previous_kernel();
        shared.rows.for_each(p.check, own_task().sequence, p.grid_rows, [&](u32 sequence) {
            Task task = own_task();
            task.sequence = sequence;
            Slice slice(p.recurrence, shared.slice, task.head, task.first_column);
            run(task, slice);
        });
    } else {
        Task task = own_task();
        Slice slice(p.recurrence, shared.slice, task.head, task.first_column);
        if (kArch >= 90 && p.prefetches) slice.prefetch(p.recurrence.tables.likely_start(task.sequence));
        follow_earlier_kernels();
        run(task, slice);
        if (p.offsets.present() && threadIdx.x < kColumns) own_task().zero_padding();
    }
}
