// How the rows of a [rows, vocab] tensor are shared out, and one block's part of a row.
//
// A row is a run of aligned 16-byte vectors. Where the first or the last reaches outside the row, it is filled with
// -inf. Each of a row's blocks takes a run of vectors, its "part", and each warp a run of those. A block keeps what
// fits in shared memory, after a header, and reloads the rest in every pass.
//
// With top-k and top-p (`kCuts`), a block keeps either all of its vectors in shared memory or none. Each thread's
// vectors form up to 32 groups, and the maximum of each group is stored after the vectors. Later passes read only the
// groups whose maximum reaches a threshold.
#pragma once
#include "common/tensor.cuh"
#include "config.cuh"
#include "ptx/barrier.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/global.cuh"
#include "ptx/math.cuh"
#include "sampling/warp.cuh"

constexpr int kMaxThreads = 512;
constexpr int kMaxCluster = 16;
constexpr int kVecLen = 16 / sizeof(Element);

// Words keep 16-bit elements two to a register, wherever the vector comes from.
struct alignas(16) PackedRun {
    u32 words[4];

    template <class T = Element>
    __device__ float operator[](int i) const {
        if constexpr (kSame<T, f32>)
            return __uint_as_float(words[i]);
        else
            return i % 2 == 0 ? ptx::first_of<T>(words[i / 2]) : ptx::second_of<T>(words[i / 2]);
    }

    template <class T = Element>
    __device__ static PackedRun lowest() {
        constexpr u32 kWord = kSame<T, f32> ? 0xff800000 : kSame<T, bf16> ? 0xff80ff80 : 0xfc00fc00;
        return {kWord, kWord, kWord, kWord};
    }

    // Drops the first element, and appends one.
    __device__ void shift_in(f32 value) { shift_in(__float_as_uint(value), 32); }

    template <class Half>
    __device__ void shift_in(Half value) {
        shift_in(value.bits, 16);
    }

private:
    __device__ void shift_in(u32 bits, int width) {
#pragma unroll
        for (int i = 0; i < 4; ++i) words[i] = pair_of(i < 3 ? words[(i + 1) % 4] : bits, words[i]) >> width;
    }
};

__device__ inline float infinity() { return __uint_as_float(0x7f800000u); }

// 2^exponent, for an exponent from -126 to 127.
__device__ inline float power_of_two(int exponent) { return __uint_as_float(u32(exponent + 127) << 23); }

// The host mirrors of these two are in `src/sampling/`.
struct Split {
    Tensor<2> values;
    i64 vocab;
    i64 first_row;
    u64* partials;  // see `Team`
    u32 pass;       // see `Team`
    u32 log2_parts;
    u32 part_vecs;
    u32 held_vecs;
    u32 log2_group;
    int fraction_bits;
};

template <class Number>
struct RowValues {
    Tensor<1> tensor;
    Number number;

    __device__ Number at(i64 row) const {
        if (!tensor.present()) return number;
        if constexpr (kSame<Number, float>)
            return tensor.load(tensor.offset(row));
        else
            return tensor.load_index(tensor.offset(row));
    }
};

struct Run {
    u32 begin, end;

    // The share of one of the block's warps: a whole number of vectors for each lane.
    __device__ Run of_warp(u32 warp) const {
        const u32 shift = __ffs(blockDim.x) - 1;
        const u32 len = ((end - begin + blockDim.x - 1) >> shift) * kWarpSize;
        return {smaller(begin + warp * len, end), smaller(begin + (warp + 1) * len, end)};
    }
};

struct Part {
    i64 row;
    u32 rank;
    u32 lead;        // elements of the row's first vector that lie before the row
    i64 first;       // the token at the start of this part's first vector
    Run all, whole;  // its vectors, and those that are dense and inside the row
    Run own;         // this warp's vectors

    __device__ explicit Part(const Split& split) : split(split) {
        row = split.first_row + (blockIdx.x >> split.log2_parts);
        rank = blockIdx.x & ((1u << split.log2_parts) - 1);
        data = split.values.at<Element>(split.values.offset(row));
        held = reinterpret_cast<PackedRun*>(&ptx::shared_memory<u8>() + kHeaderBytes);
        const bool dense = split.values.stride[1] == 1;
        lead = dense ? u64(data) / sizeof(Element) % kVecLen : 0;
        first = i64(rank) * split.part_vecs * kVecLen - lead;
        const u64 left = clamped<i64>(split.vocab - first, 0, i64(split.part_vecs) * kVecLen);
        all = {0, u32(ceil_div<u64>(left, kVecLen))};
        whole = {first < 0, dense ? u32(left / kVecLen) : 0};
        own = all.of_warp(threadIdx.x / kWarpSize);
        source = split.held_vecs != 0 ? held : reinterpret_cast<const PackedRun*>(data + first);
        direct = split.held_vecs != 0 ? all : whole;
    }

    __device__ bool is_whole(u32 vec) const { return vec >= whole.begin && vec < whole.end; }

    __device__ i64 token(u32 vec, int position) const { return first + i64(vec) * kVecLen + position; }

    __device__ bool in_row(i64 token) const { return u64(token) < u64(split.vocab); }

    // Starts to fill shared memory with this thread's vectors.
    __device__ void start_loading() const {
        const u32 end = smaller(own.end, split.held_vecs);
        u32 vec = own.begin + lane_index();
        if (vec < end && vec < whole.begin) {
            held[vec] = fetch<kVecLen>(vec);
            vec += kWarpSize;
        }
        const PackedRun* next = reinterpret_cast<const PackedRun*>(data + first) + vec;
#pragma unroll 2
        for (; vec < smaller(end, whole.end); vec += kWarpSize, next += kWarpSize) ptx::cp_async(&held[vec], next);
        ptx::cp_async_commit();
#pragma unroll 1
        for (; vec < end; vec += kWarpSize) held[vec] = fetch<kVecLen>(vec);
    }

    // Ends the loading, and gives the maximum of this thread's vectors, or NaN if they hold one.
    __device__ float thread_maximum() const {
        ptx::cp_async_wait<0>();
        if (kCuts) return maximum_by_groups();
        float most = -infinity();
        for_each<4>(own, [&](u32, const PackedRun& vec) { most = ptx::max_or_nan(most, maximum(vec)); });
        return most;
    }

    // Calls `visit(index, vec)` for this lane's vectors of `run`.
    template <int kUnroll = 2, class Visit>
    __device__ void for_each(Run run, Visit visit) const {
        u32 vec = run.begin + lane_index();
#pragma unroll(kUnroll)
        for (; vec < smaller(run.end, split.held_vecs); vec += kWarpSize) visit(vec, copy(held[vec]));
#pragma unroll 1
        for (; vec < run.end; vec += kWarpSize) visit(vec, fetch(vec));
    }

    // Marks this thread's groups that have a value from `least` up, one bit for each.
    __device__ u32 mark_from(float least) const {
        const u32 vecs = (own.end - own.begin + kWarpSize - 1 - lane_index()) / kWarpSize;
        u32 marks = 0;
#pragma unroll 4
        for (int group = ((vecs + group_len() - 1) >> split.log2_group) - 1; group >= 0; --group)
            marks = 2 * marks + (group_maximum(group) >= least);
        return marks;
    }

    __device__ bool is_marked(u32 marks, u32 vec) const { return marks >> group_of(vec) & 1; }

    // Calls `keep(index, vec)` for the vectors of this thread's marked groups, and returns the marks of those where it
    // held. The next vector loads meanwhile. The last groups come first, since L2 is likeliest to have them still.
    template <class Keep>
    __device__ u32 filter(u32 marks, Keep keep) const {
        u32 kept = 0, index = 0, end = 0, bit = 0, earlier_index = 0, earlier_bit = 0;
        PackedRun vec = {}, earlier = {};
#pragma unroll 1
        do {
            index += kWarpSize;
            if (index >= end) {
                const u32 group = 31 - __clz(marks | 1);
                bit = marks & 1u << group, marks ^= bit;
                index = own.begin + lane_index() + group * group_len() * kWarpSize;
                end = smaller(index + group_len() * kWarpSize, own.end);
            }
            if (bit != 0) vec = get(index);
            if (earlier_bit != 0 && keep(earlier_index, earlier)) kept |= earlier_bit;
            earlier = vec, earlier_index = index, earlier_bit = bit;
        } while (bit != 0);
        return kept;
    }

    // The sum of `weigh(vec)` over this thread's vectors. It must be 0 outside `marks`. The whole warp must call it.
    template <class Weigh>
    __device__ u64 sum_marked(u32 marks, Weigh weigh) const {
        u64 sum = 0;
        // Where some lane has many groups to read from global memory, it is faster to read all.
        const u32 marked = __popc(marks) * group_len() * kWarpSize;
        if (split.held_vecs == 0 && __any_sync(kFullWarp, 3 * marked > own.end - own.begin)) {
            for_each_direct([&](const PackedRun& vec) { sum += weigh(vec); });
            for_each_indirect([&](u32, const PackedRun& vec) { sum += weigh(vec); });
            return sum;
        }
        filter(marks, [&](u32, const PackedRun& vec) {
            sum += weigh(vec);
            return false;
        });
        return sum;
    }

    // One element, which must be inside the row.
    __device__ float at(u32 vec, int position) const {
        if (vec < split.held_vecs) return ptx::to_float(reinterpret_cast<const Element*>(held + vec)[position]);
        return ptx::to_float(data[token(vec, position) * split.values.stride[1]]);
    }

    __device__ static float maximum(const PackedRun& vec) {
        float most = vec[0];
#pragma unroll
        for (int i = 1; i < kVecLen; ++i) most = ptx::max_or_nan(most, vec[i]);
        return most;
    }

private:
    const Split& split;
    const Element* data;
    PackedRun* held;
    // With `kCuts`: where the part's vectors lie, in shared or global memory, and those that one load gives.
    const PackedRun* source;
    Run direct;

    static constexpr u32 kBatch = 4;  // loads in flight; the groups have room for whole batches

    __device__ u32 group_len() const { return 1u << split.log2_group; }

    __device__ float& group_maximum(u32 group) const {
        return reinterpret_cast<float*>(held + split.held_vecs)[group * blockDim.x + threadIdx.x];
    }

    __device__ bool is_direct(u32 vec) const { return vec >= direct.begin && vec < direct.end; }

    __device__ PackedRun get(u32 vec) const { return is_direct(vec) ? copy(source[vec]) : fetch_elements(vec); }

    // `thread_maximum` with `kCuts`, which also notes the maxima of the groups.
    __device__ float maximum_by_groups() const {
        float most = -infinity(), of_group = most;
        // The shuffle hides the value from the compiler, which would otherwise recompute it between the loads.
        const u32 end = __shfl_sync(kFullWarp, smaller(own.end, direct.end), 0);
#pragma unroll 1
        for (u32 begin = own.begin, count = 0; begin < own.end; begin += kBatch * kWarpSize) {
            const u32 index = begin + lane_index();
            const PackedRun* vecs = source + index;
            PackedRun batch[kBatch];
#pragma unroll
            for (u32 i = 0; i < kBatch; ++i) {
                const bool exists = index + i * kWarpSize < end && (i > 0 || index >= direct.begin);
                batch[i] = exists ? copy(vecs[i * kWarpSize]) : PackedRun::lowest();
            }
#pragma unroll
            for (u32 i = 0; i < kBatch; ++i, ++count) {
                if ((count & (group_len() - 1)) == 0) of_group = -infinity();
                group_maximum(count >> split.log2_group) = of_group = ptx::max_or_nan(of_group, maximum(batch[i]));
                most = ptx::max_or_nan(most, of_group);
            }
        }
        for_each_indirect([&](u32 index, const PackedRun& vec) {
            float& noted = group_maximum(group_of(index));
            most = ptx::max_or_nan(most, noted = ptx::max_or_nan(noted, maximum(vec)));
        });
        return most;
    }

    // Calls `visit(index, vec)` for this lane's vectors that go element by element: a row's ends, or all of a strided
    // one.
    template <class Visit>
    __device__ void for_each_indirect(Visit visit) const {
        if (own.begin >= direct.begin && own.end <= direct.end) return;
#pragma unroll 1
        for (u32 index = own.begin + lane_index(); index < own.end; index += kWarpSize) {
            if (!is_direct(index)) visit(index, fetch_elements(index));
        }
    }

    // Calls `visit(vec)` for this lane's direct vectors in global memory. The last come first, since L2 is likeliest
    // to have them still. The next one loads meanwhile, and L2 fetches one further ahead.
    template <class Visit>
    __device__ void for_each_direct(Visit visit) const {
        constexpr int kAhead = 8;
        const u32 begin = own.begin + lane_index() + (own.begin + lane_index() < direct.begin ? kWarpSize : 0);
        const u32 end = smaller(own.end, direct.end);
        if (begin >= end) return;
        const int last = (end - 1 - begin) / kWarpSize;
        const PackedRun* place = source + begin + last * kWarpSize;
        PackedRun vec = {}, earlier = {};
#pragma unroll 1
        for (int left = last; left >= -1; --left, place -= kWarpSize) {
            if (left >= 0) vec = *place;
            if (left >= kAhead) ptx::prefetch(place - kAhead * kWarpSize);
            if (left != last) visit(earlier);
            earlier = vec;
        }
    }

    __device__ u32 group_of(u32 vec) const { return (vec - own.begin) / kWarpSize >> split.log2_group; }

    // Copying the whole vector forces one 16-byte load, even if only some elements are used.
    __device__ static PackedRun copy(const PackedRun& vec) { return vec; }

    template <int kUnroll = kCuts ? 1 : kVecLen>
    __device__ PackedRun fetch(u32 vec) const {
        if (is_whole(vec)) return *reinterpret_cast<const PackedRun*>(data + token(vec, 0));
        return fetch_elements<kUnroll>(vec);
    }

    // The search for cuts has many passes and no registers to spare, so there this rare loop is not unrolled.
    template <int kUnroll = 1>
    __device__ PackedRun fetch_elements(u32 vec) const {
        const i64 id = token(vec, 0), stride = split.values.stride[1];
        const int begin = id < 0 ? lead : 0, end = smaller<i64>(split.vocab - id, kVecLen);
        const Element* element = data + id * stride;
        PackedRun values = {};
#pragma unroll(kUnroll)
        for (int i = 0; i < kVecLen; ++i, element += stride) {
            values.shift_in(i >= begin && i < end ? *element : ptx::round_to<Element>(-infinity()));
        }
        return values;
    }
};
