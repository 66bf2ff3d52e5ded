// Where sequences start from, and where their states go. Its host mirror is in `src/params.rs`.
//
// A slot that is out of range counts as null here, and `common/faults.cuh` reports it. An empty sequence does not store
// to the slot that it starts from, and reads that slot only if it stores elsewhere. So spare rows may name any slot.
#pragma once
#include "common/tensor.cuh"

constexpr i64 kNoSlot = -1;

template <int kRank>
struct States {
    Tensor<kRank> source;  // in a pool, the same tensor as `target`
    Tensor<kRank> target;
    Tensor<1> read;   // absent: each sequence's own number
    Tensor<2> write;  // [N, stores]; absent: each sequence's own number
    Tensor<2> after;  // [N, stores]; absent: the end of each sequence
    i64 slots;
    i64 null_slot;
    i64 stores;  // per sequence
    bool pooled;
    u8 unit;  // as in `Sequences`

    // The index into `source` that a sequence of `len` tokens starts from, or kNoSlot for zeros.
    __device__ i64 start_slot(i64 sequence, i64 len) const {
        return is_unchanged(sequence, len) && !stores_anything(sequence, len) ? kNoSlot : named_start(sequence);
    }

    // The index into `target` of one of a sequence's stores, or kNoSlot.
    __device__ i64 store_slot(i64 sequence, i64 store, i64 len) const {
        const i64 slot = checked(write.present() ? write.load_index(write.offset(sequence, store)) : sequence);
        return is_unchanged(sequence, len) && slot == named_start(sequence) ? kNoSlot : slot;
    }

    // After how many of its `len` tokens that store is made.
    __device__ i64 store_after(i64 sequence, i64 store, i64 len) const {
        if (!after.present()) return len;
        return smaller(clamped(after.load_index(after.offset(sequence, store)), i64(0), len) * unit, len);
    }

    // Whether a sequence is a pool's padding, whose output is 0.
    __device__ bool is_padding(i64 sequence) const {
        return pooled && named_start(sequence) == kNoSlot && !stores_anything(sequence, 1);
    }

    // Whether a sequence in a pool ends with the very state that its slot holds.
    __device__ bool is_unchanged(i64 sequence, i64 len) const { return len == 0 && pooled; }

    __device__ i64 named_start(i64 sequence) const {
        if (!source.present()) return kNoSlot;
        return checked(read.present() ? read.load_index(read.offset(sequence)) : sequence);
    }

    __device__ bool stores_anything(i64 sequence, i64 len) const {
#pragma unroll 1
        for (i64 store = 0; store < stores; ++store) {
            if (store_slot(sequence, store, len) != kNoSlot) return true;
        }
        return false;
    }

    __device__ i64 checked(i64 slot) const { return slot >= 0 && slot < slots && slot != null_slot ? slot : kNoSlot; }
};
