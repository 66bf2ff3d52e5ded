// What `conv_edges` does, tuned for decoding: no dilation and no ids, tokens of T with dense channels, and states of
// S that are kStateLen long.
//
// Grid: one block per (group of sequences, tile of channels). Its warps share the weights, and each takes one sequence.
// States are staged in shared memory, so that a warp's accesses cover whole cache lines, and so that it has read its
// slot before it writes any slot.
#include "conv/edges.cuh"
#include "conv/state_tile.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/dependent.cuh"

static_assert(sizeof(EdgeParams) == kParamBytes);
static_assert(kStateLen >= kWidth - 1);

using Token = Packed<T, kVector>;

// A token's x and gates are fetched together. These are their places among its parts.
constexpr int kInputGatePart = kInputGate, kOutputGatePart = kInputGate + kOutputGate, kParts = 1 + kOutputGatePart;

struct Parts {
    Token at[kParts];

    // The convolution's input: x, times the input gate if there is one.
    __device__ Token input() const {
        if constexpr (!kInputGate) return at[0];
        float x[kVector], gate[kVector];
        at[0].widen(x), at[kInputGatePart].widen(gate);
        return gated<T>(x, gate);
    }
};

__device__ inline const Tensor<3>& tensor_of_part(const Inputs& inputs, int part) {
    return part == 0 ? inputs.x : part == kInputGatePart ? inputs.input_gate : inputs.output_gate;
}

// A state's spare columns are for drafts. That many tokens, and one more, are staged with the state.
constexpr int kStagedTokens = smaller(kStateLen - (kWidth - 1) + 1, kMaxStagedTokens);

struct WarpStorage {
    StateTile start;
    StateTile stored;
    alignas(16) T tokens[kStagedTokens][kParts][kTile];
};

struct Shared {
    WarpStorage warps[kWarps];
    alignas(16) T weight[kTile * kWidth];  // if it is dense
};
static_assert(sizeof(Shared) <= kSharedBytes);

// Starts to copy `len` of kLen elements, with kThreads neighbouring threads.
template <int kThreads, int kLen>
__device__ inline void request(T (&target)[kLen], const T* source, int len) {
    const int own = threadIdx.x % kThreads * kVecLen<T>;
#pragma unroll
    for (int first = 0; first < kLen; first += kThreads * kVecLen<T>) {
        if (first + own < len) ptx::cp_async(target + first + own, source + first + own);
    }
}

// A warp's work.
struct Decoder {
    const EdgeParams& params;
    const Shared& shared;
    WarpStorage& storage;
    i64 sequence;
    i64 channel;  // the first
    int channels;
    Span span;
    i64 slot;

    template <class Visit>
    __device__ void for_each_member(Visit visit) const {
#pragma unroll 1
        for (int member = threadIdx.x % kWarpSize; member * kVector < channels; member += kWarpSize) visit(member);
    }

    __device__ T* token_in(const Tensor<3>& tensor, i64 position, int member) const {
        return tensor.at<T>(tensor.offset(span.row, span.start + position) + channel) + member * kVector;
    }

    __device__ Token staged(int position, int part, int member) const {
        return Token::load(storage.tokens[position][part] + member * kVector);
    }

    // The first `count` parts of a token.
    __device__ Parts parts(i64 position, int member, int count = kParts) const {
        Parts parts = {};
#pragma unroll
        for (int part = 0; part < count; ++part) {
            parts.at[part] = position < kStagedTokens
                                 ? staged(int(position), part, member)
                                 : Token::load(token_in(tensor_of_part(params.inputs, part), position, member));
        }
        return parts;
    }

    __device__ void load(int member, Filter<kVector>& filter) const {
        filter.load(params.inputs, channel + member * kVector, shared.weight + member * kVector * kWidth);
    }

    // Writes a token's output, and moves a window of the latest inputs past it.
    template <int kLen>
    __device__ void advance(const Filter<kVector>& filter, float (&window)[kLen][kVector], const Parts& parts,
                            i64 position, int member) const {
        const Token token = parts.input();
        float y[kVector];
#pragma unroll
        for (int c = 0; c < kVector; ++c) {
            y[c] = activate(filter.sum(c, kPlain, [&](int tap) {
                return tap == kWidth - 1 ? token[c] : window[kLen - (kWidth - 1) + tap][c];
            }));
            if constexpr (kOutputGate) y[c] = __fmul_rn(y[c], parts.at[kOutputGatePart][c]);
        }
        if (params.inputs.residual.present()) {
            const Token added = Token::load(token_in(params.inputs.residual, position, member));
#pragma unroll
            for (int c = 0; c < kVector; ++c) y[c] = __fadd_rn(y[c], added[c]);
        }
        Token::rounded(y).store(token_in(params.out, position, member));
        slide(window);
        token.widen(window[kLen - 1]);
    }

    __device__ void write_zeros(i64 position) const {
        for_each_member([&](int member) { Token{}.store(token_in(params.out, position, member)); });
    }

    __device__ void store(i64 target) const {
        __syncwarp();
        storage.stored.for_each_vec(
            params.states.target, target, channel, channels,
            [](const S* here, S* there, bool exists) { Packed<S, kVecLen<S>>::load(here).store(there, exists); });
        __syncwarp();
    }

    // The usual case, in a straight line: one token, and then one store.
    __device__ void run_one_token(i64 target) const {
        for_each_member([&](int member) {
            Filter<kVector> filter;
            State state;
            load(member, filter);
            storage.start.get(member, state);
            advance(filter, state, parts(0, member), 0, member);
            storage.stored.put(member, state);
        });
        store(target);
    }

    __device__ void run_any(const Columns<i64>& columns) const {
        const States<3>& states = params.states;
        const bool is_padding = states.is_padding(sequence);
        const i64 count = params.outputs(span, slot, is_padding);
        if (is_padding) {
#pragma unroll 1
            for (i64 position = 0; position < count; ++position) write_zeros(position);
        } else if (count > 0) {
            for_each_member([&](int member) {
                Filter<kVector> filter;
                load(member, filter);
                constexpr int kReach = larger(kWidth - 1, 1);
                float window[kReach][kVector] = {};
#pragma unroll
                for (int back = 1; back < kWidth; ++back) {
                    if (const int column = columns.column_of(-back); column >= 0)
                        storage.start.get_column(member, column, window[kReach - back]);
                }
                Parts next = parts(0, member);
#pragma unroll 1
                for (i64 position = 0; position < count; ++position) {
                    const Parts token = next;
                    if (position + 1 < count) next = parts(position + 1, member);
                    advance(filter, window, token, position, member);
                }
            });
        }
#pragma unroll 1
        for (i64 index = 0; index < states.stores; ++index) {
            const i64 target = params.store_slot(columns, sequence, index, span.len);
            if (target == kNoSlot) continue;
            const i64 first = columns.position_of(0, params.store_after(columns, sequence, index, span.len));
            // The columns up to `old` come from the starting state, and those from there up to `end` from the tokens.
            const int old = clamped<i64>(-first, 0, kStateLen), end = clamped<i64>(span.len - first, 0, kStateLen);
            const int shift = old > 0 ? columns.column_of(first) : 0;
            for_each_member([&](int member) {
                Parts tokens[kStateLen] = {};
#pragma unroll
                for (int column = 0; column < kStateLen; ++column) {
                    if (column >= old && column < end) tokens[column] = parts(first + column, member, 1 + kInputGate);
                }
                State state;
#pragma unroll
                for (int column = 0; column < kStateLen; ++column) {
                    tokens[column].input().widen(state[column]);
                    if (column < old && column + shift >= 0)
                        storage.start.get_column(member, column + shift, state[column]);
                }
                storage.stored.put(member, state);
            });
            store(target);
        }
    }
};

__device__ inline void run_block(const EdgeParams& params, i64 group, i64 channel) {
    Shared& shared = ptx::shared_memory<Shared>();
    const Inputs& inputs = params.inputs;
    const States<3>& states = params.states;
    const int warp = __shfl_sync(kFullWarp, threadIdx.x / kWarpSize, 0);
    const int channels = smaller(inputs.channels - channel, i64(kTile));
    // Warps past the last sequence repeat it up to the barrier, and then return.
    const i64 wanted = group * kWarps + warp, sequence = smaller(wanted, inputs.sequences.count - 1);
    WarpStorage& storage = shared.warps[warp];
    const Span span = inputs.sequences.span(sequence);
    const bool reports = channel == 0 && threadIdx.x % kWarpSize == 0;
    const Columns<i64> columns = params.columns(sequence, span.len, reports);
    const i64 slot = params.start_slot(columns, sequence, span.len);
    const Decoder decoder = {params, shared, storage, sequence, channel, channels, span, slot};
    storage.start.for_each_vec(
        states.source, decoder.slot, channel, wanted == sequence && decoder.slot != kNoSlot ? channels : 0,
        [](S* here, const S* there, bool exists) { ptx::cp_async(here, there, exists ? 16 : 0); });
#pragma unroll 1
    for (int position = 0; position < smaller<i64>(span.len, kStagedTokens); ++position) {
#pragma unroll
        for (int part = 0; part < kParts; ++part)
            request<kWarpSize>(storage.tokens[position][part],
                               decoder.token_in(tensor_of_part(inputs, part), position, 0), channels);
    }
    request<kWarps * kWarpSize>(shared.weight, inputs.weight.at<T>(channel * kWidth),
                                inputs.dense_weight ? channels * kWidth : 0);
    ptx::cp_async_commit();
    const bool one_token = params.alone && decoder.span.len == 1 && states.stores == 1 && !states.after.present() &&
                           columns.read == kStateLen && columns.stored == kStateLen;
    const i64 target = one_token ? states.store_slot(sequence, 0, 1) : kNoSlot;
    ptx::cp_async_wait<0>();
    __syncthreads();
    if (wanted != sequence) return;
    if (target != kNoSlot) {
        decoder.run_one_token(target);
    } else {
        decoder.run_any(columns);
    }
    params.for_each_stray_token(sequence, [&](i64 token) { decoder.write_zeros(token - decoder.span.start); });
}

extern "C" __global__ void __launch_bounds__(kWarps* kWarpSize, kBlocksPerSm)
    conv_step(const __grid_constant__ EdgeParams params) {
    if constexpr (kArch >= 90) {
        ptx::wait_for_earlier_kernels();
        // A prefill kernel's few blocks are slower if they start on whichever SMs become free first.
        if (params.alone) ptx::allow_next_kernel();
    }
    if (blockIdx.x < params.check_blocks) return params.check.run_in_blocks(params.check_blocks);
    const u64 tiles = ceil_div(u64(params.inputs.channels), u64(kTile));
    const u64 tasks = tiles * ceil_div(u64(params.inputs.sequences.count), u64(kWarps));
    for (u64 task = params.block(); task < tasks; task += params.blocks()) {
        if (task != params.block()) __syncthreads();
        run_block(params, task / tiles, task % tiles * kTile);
    }
}
