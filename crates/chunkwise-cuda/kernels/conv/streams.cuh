// How a warp reads and writes a strip of a [B, T, D] tensor. Each lane sees kVector neighbouring channels.
//
// A reader starts loading a group of steps in `request`, and `get` returns them once `next_group` has returned. A
// writer receives a group step by step in `put`, and stores it in `flush`. It drops the steps that the strip does not
// own.
#pragma once
#include "conv/strip.cuh"
#include "ptx/cp_async.cuh"

using Lane = float[kVector];

// Reads T with dense, aligned channels, through a ring that is filled kStages - 1 groups ahead.
class VectorReader {
    static constexpr int kVecs = kStripChannels / kVecLen<T>;  // of a step
    static constexpr int kStepsAtOnce = kWarpSize / kVecs;

public:
    struct alignas(16) Storage {
        Packed<T, kVector> steps[kStages][kGroup][kWarpSize];
    };

    __device__ VectorReader(const Tensor<3>& tensor, const Strip& strip, Storage& storage)
        : strip_(strip), storage_(storage), origin_(tensor.at<T>(strip.origin(tensor))), pitch_(strip.pitch(tensor)) {}

    __device__ void request(u32 group) const {
        if (int(group) * kGroup >= strip_.visited) return;
        const int step = Strip::lane() / kVecs, channel = Strip::lane() % kVecs * kVecLen<T>;
        const int first = group * kGroup + step;
        const int count = channel < strip_.channels ? strip_.readable - first : 0;
        const T* source = origin_ + first * pitch_ + channel;
        T* target = reinterpret_cast<T*>(storage_.steps[group % kStages][step]) + channel;
#pragma unroll
        for (int i = 0; i < kGroup; i += kStepsAtOnce, source += kStepsAtOnce * pitch_) {
            ptx::cp_async(target + i * kStripChannels, source, i < count ? 16 : 0);
        }
    }

    __device__ void get(u32 group, int step, Lane& values) const {
        const auto packed = storage_.steps[group % kStages][step][Strip::lane()];
        packed.widen(values);
    }

    // A step in front of the strip, straight from global memory.
    __device__ void get_earlier(int back, Lane& values) const {
        Packed<T, kVector> packed = {};
        if (back <= strip_.earlier && strip_.has_lane()) {
            packed = packed.load(origin_ - back * pitch_ + Strip::lane() * kVector);
        }
        packed.widen(values);
    }

private:
    const Strip& strip_;
    Storage& storage_;
    const T* origin_;
    i64 pitch_;
};

// Writes T with dense, aligned channels, from registers.
class VectorWriter {
public:
    struct Storage {};

    __device__ VectorWriter(const Tensor<3>& tensor, const Strip& strip, Storage&)
        : origin_(tensor.at<T>(strip.origin(tensor) + Strip::lane() * kVector)),
          pitch_(strip.pitch(tensor)),
          steps_(tensor.present() && strip.has_lane() ? strip.owned : 0) {}

    __device__ void put(int first, int step, const Lane& values) const {
        Packed<T, kVector>::rounded(values).store(origin_ + first * pitch_ + step * pitch_, u32(first + step) < steps_);
    }

    __device__ void flush(int) const {}

private:
    T* origin_;
    i64 pitch_;
    u32 steps_;
};

// Writes T with dense tokens and no dilation, for kGroup = kWarpSize. Loops over steps must be unrolled by kRun.
//
// A store that covers only part of a 32-byte sector makes L2 fetch the rest. So where channels do not start on a sector
// boundary (kRagged), each channel's stores are delayed by as many steps as aligns them, and the strip computes that
// many steps beyond its own.
template <int kRun = kVecLen<T>>
class TransposingWriter {
    using PackedRun = Packed<T, kRun>;
    static constexpr int kSteps = kRagged ? 2 * kGroup : kGroup;

public:
    struct Storage {
        PackedRun channels[kVector][kWarpSize][kSteps / kRun + 1];  // the spare vector spreads lanes over banks
    };

    __device__ TransposingWriter(const Tensor<3>& tensor, const Strip& strip, Storage& storage)
        : strip_(strip), storage_(storage), origin_(tensor.at<T>(strip.origin(tensor))), pitch_(tensor.stride[2]) {}

    __device__ void put(int first, int step, const Lane& values) {
#pragma unroll
        for (int c = 0; c < kVector; ++c) {
            run_[c][step % kRun] = values[c];
            if (step % kRun == kRun - 1) {
                storage_.channels[c][Strip::lane()][u32(first) % kSteps / kRun + step / kRun] =
                    PackedRun::rounded(run_[c]);
            }
        }
    }

    __device__ void flush(int first) const {
        __syncwarp();
        if constexpr (kRagged) {
            flush_elements(first);
        } else {
            flush_vecs(first);
        }
    }

private:
    __device__ const PackedRun* vecs_of(u32 channel) const {
        return storage_.channels[channel % kVector][channel / kVector];
    }

    __device__ void flush_vecs(int first) const {
        constexpr int kLanes = kGroup / kRun, kChannelsAtOnce = kWarpSize / kLanes;
        const int vec = Strip::lane() % kLanes, channel = Strip::lane() / kLanes;
        const int channels = first + vec * kRun < strip_.owned ? strip_.channels : 0;
        T* target = origin_ + channel * pitch_ + first + vec * kRun;
#pragma unroll
        for (int i = 0; i < kStripChannels; i += kChannelsAtOnce, target += kChannelsAtOnce * pitch_) {
            const PackedRun values = vecs_of(channel + i)[vec];
            values.store(target, channel + i < channels);
        }
    }

    // The lag repeats every kLookahead channels, so all that depends on it is worked out once for those.
    __device__ void flush_elements(int first) const {
#pragma unroll 2
        for (int channel = 0; channel < kLookahead; ++channel) {
            T* start = origin_ + channel * pitch_;
            const int lag = reinterpret_cast<u64>(start) / sizeof(T) % kLookahead, step = first + Strip::lane() - lag;
            const int begin = strip_.token == 0 ? 0 : kLookahead - lag,
                      end = smaller(strip_.visited - lag, strip_.readable);
            const int channels = step >= begin && step < end ? strip_.channels - channel : 0;
            const T* source = reinterpret_cast<const T*>(vecs_of(channel)) + u32(step) % kSteps;
            constexpr int kSourcePitch = sizeof(storage_.channels[0][0]) / sizeof(T) / kVector;
#pragma unroll
            for (int i = 0; i < kStripChannels; i += kLookahead) {
                if (i < channels) start[i * pitch_ + step] = source[i * kSourcePitch];
            }
        }
    }

    const Strip& strip_;
    Storage& storage_;
    T* origin_;
    i64 pitch_;
    float run_[kVector][kRun];
};

// Reads or writes any type with any strides, an element at a time, through a square tile. On the side of global
// memory, lanes lie along whichever axis is the faster. It needs kVector = kStages = 1 and kGroup = kWarpSize.
class ElementStream {
public:
    struct Storage {
        float steps[kWarpSize][kWarpSize + 1];
    };

    __device__ ElementStream(const Tensor<3>& tensor, const Strip& strip, Storage& storage)
        : tensor_(tensor), strip_(strip), storage_(storage) {}

    __device__ void request(u32 group) const {
        for_each(kFirstStep + int(group) * kGroup, strip_.readable,
                 [](bool exists, float& cell, const auto* element) { cell = exists ? ptx::to_float(*element) : 0.0f; });
    }

    __device__ void get(u32, int step, Lane& values) const { values[0] = storage_.steps[step][Strip::lane()]; }

    __device__ void get_earlier(int back, Lane& values) const {
        const bool exists = back <= strip_.earlier && strip_.has_lane();
        values[0] =
            exists ? tensor_.load(tensor_.offset(strip_.row, strip_.token_at(-back), strip_.lane_channel())) : 0;
    }

    __device__ void put(int, int step, const Lane& values) const { storage_.steps[step][Strip::lane()] = values[0]; }

    __device__ void flush(int first) const {
        if (!tensor_.present()) return;
        __syncwarp();
        for_each(first, strip_.owned, [](bool exists, const float& cell, auto* element) {
            if (exists) store_rounded(element, cell);
        });
    }

private:
    // Visits this lane's share of the tile at step `first`. Steps from 0 up to `steps` exist.
    template <class Visit>
    __device__ void for_each(int first, int steps, Visit visit) const {
        const int lane = Strip::lane();
        const i64 pitch = strip_.pitch(tensor_), across = tensor_.stride[2];
        const bool along_time = pitch > 0 && pitch < across;
        const bool has_lane = along_time ? u32(first + lane) < u32(steps) : lane < strip_.channels;
        const u32 start = along_time ? 0 : first, count = !has_lane ? 0 : along_time ? strip_.channels : steps;
        const i64 stride = along_time ? across : pitch;
        float* cell = along_time ? storage_.steps[lane] : &storage_.steps[0][lane];
        const int cell_stride = along_time ? 1 : kWarpSize + 1;
        const i64 offset = strip_.origin(tensor_) + first * pitch + lane * (along_time ? pitch : across);
        tensor_.visit(offset, [&](auto* element) {
#pragma unroll
            for (int i = 0; i < kWarpSize; ++i, element += stride)
                visit(start + i < count, cell[i * cell_stride], element);
        });
    }

    const Tensor<3>& tensor_;
    const Strip& strip_;
    Storage& storage_;
};

template <bool kFirst, class First, class Second>
struct Either {
    using Type = First;
};
template <class First, class Second>
struct Either<false, First, Second> {
    using Type = Second;
};

// A reader or writer that does nothing, for a tensor that the variant does not have.
struct NoStream {
    struct Storage {};
    __device__ NoStream(const Tensor<3>&, const Strip&, Storage&) {}
    __device__ void request(u32) const {}
    __device__ void get(u32, int, Lane&) const {}
    __device__ void get_earlier(int, Lane&) const {}
    __device__ void put(int, int, const Lane&) const {}
    __device__ void flush(int) const {}
};

using Reader = Either<kGeneral, ElementStream, VectorReader>::Type;
using Writer = Either<kGeneral, ElementStream, Either<kTransposes, TransposingWriter<>, VectorWriter>::Type>::Type;

template <bool kWanted>
using ReaderIf = typename Either<kWanted, Reader, NoStream>::Type;
template <bool kWanted>
using WriterIf = typename Either<kWanted, Writer, NoStream>::Type;

// Reads the convolution's input: x, or with an input gate the rounded product of the two.
class InputReader {
    using InputGate = ReaderIf<kInputGate>;

public:
    struct Storage {
        Reader::Storage x;
        InputGate::Storage gate;
    };

    __device__ InputReader(const Inputs& inputs, const Strip& strip, Storage& storage)
        : inputs_(inputs), x_(inputs.x, strip, storage.x), gate_(inputs.input_gate, strip, storage.gate) {}

    __device__ void request(u32 group) const { x_.request(group), gate_.request(group); }

    // Also gives the two factors.
    __device__ void get(u32 group, int step, Lane& values, Lane& x, Lane& gate) const {
        x_.get(group, step, x);
        gate_.get(group, step, gate);
        combine(x, gate, values);
    }

    __device__ void get(u32 group, int step, Lane& values) const {
        Lane x, gate;
        get(group, step, values, x, gate);
    }

    __device__ void get_earlier(int back, Lane& values) const {
        Lane x, gate;
        x_.get_earlier(back, x);
        gate_.get_earlier(back, gate);
        combine(x, gate, values);
    }

private:
    __device__ void combine(const Lane& x, const Lane& gate, Lane& values) const {
        if constexpr (kInputGate && !kGeneral) {
            gated<T>(x, gate).widen(values);
        } else {
#pragma unroll
            for (int c = 0; c < kVector; ++c) values[c] = kInputGate ? inputs_.gated(x[c], gate[c]) : x[c];
        }
    }

    const Inputs& inputs_;
    Reader x_;
    InputGate gate_;
};

// Requests the groups that come before the first call of `next_group`.
template <class... Readers>
__device__ inline void start_reading(const Readers&... readers) {
    __syncwarp();
#pragma unroll
    for (int group = 0; group < kStages - 1; ++group) {
        (readers.request(group), ...);
        ptx::cp_async_commit();
    }
}

// Reuses the buffer of the previous group for a new load, and waits until `group` has arrived.
template <class... Readers>
__device__ inline void next_group(u32 group, const Readers&... readers) {
    __syncwarp();
    (readers.request(group + kStages - 1), ...);
    ptx::cp_async_commit();
    ptx::cp_async_wait<kStages - 1>();
    __syncwarp();
}
