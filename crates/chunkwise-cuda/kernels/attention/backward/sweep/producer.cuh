// The sweep's producer warpgroup. It passes each of the consumers' barriers with them, and then reloads the tiles that
// the barrier has freed. It also stores dq and dk, and for f16 inputs dv.
#pragma once
#include "attention/backward/sweep/layout.cuh"

struct Producer : SweepRole {
    __device__ void run() const {
        // Chunk -1 stands for the start, where only the first chunk's loads are made.
#pragma unroll 1
        for (int index = -1;; ++index) {
            if (index >= 0) wait_and_publish();  // T and the previous chunk's k are free
            request_keys(index + 1);
            if (index > 0) store_gradients(index - 1);
            if (index > 0 && has(index)) shared_.exchange.release();
            if (index >= 0) {
                if (!has(index)) return hand_off();
                if constexpr (kScaled) unscale_d_values(index);
                publish();  // W, do, dv and the state's gradient are free
            }
            request_values(index + 1);
            // The batch with do is not needed before the next barrier.
            ptx::cp_async_wait<1>();
            publish();  // q and the pairs' gradients are free
            request(shared_.queries_loaded, index + 1,
                    [&](Batch& batch) { batch.add(shared_.q, kKeyTiles, Source::kQ, key_head(), 0); });
            if (has(index + 1)) load_low_part(index + 1);
        }
    }

private:
    __device__ int key_head() const { return u32(head_) / kHeads; }

    __device__ static void wait_and_publish() {
        ptx::cp_async_wait<0>();
        publish();
    }

    // The consumers have stored their last state before the last barrier.
    __device__ void hand_off() const {
        if (shared_.task.to >= 0 && copier_index() == 0)
            ptx::flag_release(params_.hand_off_flag(shared_.task.to, head_), 1);
    }

    template <class List>
    __device__ void request(LoadBarrier& load_barrier, int index, List list) const {
        if (has(index)) Batch::request(params_, load_barrier, chunks_[index], warp_index() % kWarps, list);
    }

    __device__ void request_keys(int index) const {
        request(shared_.keys_loaded, index, [&](Batch& batch) {
            const Record& record = params_.records[place(index)];
            if (params_.delta_rule()) batch.add(shared_.t, record.t);
            batch.add(shared_.k[index % 2], kKeyTiles, Source::kK, key_head(), 0);
            batch.add_struct(shared_.factors[index % 2], record.factors);
            batch.add_struct(shared_.meta[index % 2], record.meta);
        });
    }

    __device__ void request_values(int index) const {
        request(shared_.values_loaded, index,
                [&](Batch& batch) { batch.add(shared_.values, kValueTiles, Source::kV, head_, 0); });
        request(shared_.gradients_loaded, index, [&](Batch& batch) {
            batch.pass();
            batch.add(shared_.d_out, kValueTiles, Source::kDOut, head_, 0);
            batch.add(shared_.d_v, kValueTiles, Source::kDv, head_, 0);
#pragma unroll
            for (int i = 0; i < kValueTiles; ++i)
                batch.add(shared_.d_state[i], kKeyTiles, StoredState{params_, kReverse, place(index)}, i, 0);
        });
    }

    // Where some beta is above 1, the consumers wait at one more barrier for T's low part.
    __device__ void load_low_part(int index) const {
        shared_.keys_loaded.wait(index);
        if (!shared_.factors[index % 2].beta_above_one) return;
        params_.records[place(index)].t_low.request(shared_.pairs[0]);
        ptx::cp_async_commit();
        wait_and_publish();
    }

    __device__ void store_gradients(int index) const {
        shared_.exchange.store(params_, index, chunks_[index], key_head());
    }

    __device__ void unscale_d_values(int index) const {
#pragma unroll 1
        for (int i = 0; i < kValueTiles; ++i) {
            store_d_values(params_, shared_.d_v[i], chunks_[index], head_, i, shared_.factors[index % 2].beta,
                           shared_.meta[index % 2].units[kReverse].solved);
        }
    }
};
