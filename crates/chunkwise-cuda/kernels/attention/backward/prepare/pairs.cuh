// Q K^T and K K^T of a chunk, with a decay per channel if there is one. Each of four warps computes one row of blocks,
// up to the diagonal.
#pragma once
#include "attention/backward/prepare/weights.cuh"
#include "attention/common/anchored.cuh"
#include "common/packed.cuh"

static_assert(!(kPerChannel && kScaled), "a decay per channel needs the range of bf16");

constexpr int kTilesAtOnce = kPerChannel ? 1 : 2;

template <bool kWanted>
struct ChannelTiles {
    GateTile gate;
    Tile carried;                                     // k times the decay to the end of its block of tokens
    ColumnFactors<kTileColumns> totals[kTileBlocks];  // the decay of each block of tokens
    ColumnFactors<kTileColumns> bias;
    float rate;
    // Between tiles, the blocks of K K^T below the diagonal are spilled here. That frees enough registers for a third
    // thread block on the SM.
    Vector<float, 4> spilled[kTileBlocks * (kTileBlocks - 1) / 2][2][kWarpSize];
};

template <>
struct ChannelTiles<false> {};

struct PairTiles : ChannelTiles<kPerChannel> {
    Tile q[kTilesAtOnce], k[kTilesAtOnce];  // a decay per channel from their block's start is applied in place
};

// A block of tokens, in the paired order of `Levels`.
struct PairedRows {
    Tile& tile;

    __device__ Input* at(int row, int column) const {
        return tile.at(row / kBlock * kBlock + token_at(row % kBlock), column);
    }
};

class Pairs : public PairRow {
public:
    // `warp` is the row of blocks.
    __device__ Pairs(const Params& params, const Chunk& chunk, u32 slot, int head, int warp)
        : params_(params), chunk_(chunk), place_(params.place_of(slot, head)), head_(head), warp_(warp) {}

    // Starts loading from tile `first` on.
    template <class Tiles>
    __device__ void request(Tiles& tiles, int first) const {
        const Problem& problem = params_.problem;
        const int key_head = u32(head_) / u32(problem.group);
        const Rows q(problem.q, chunk_, key_head, problem.key_dim), k(problem.k, chunk_, key_head, problem.key_dim);
#pragma unroll(kRoundsKeys ? 1 : kTilesAtOnce)
        for (int tile = 0; tile < kTilesAtOnce; ++tile) {
            if constexpr (kRoundsKeys) {
                round_keys(0, tiles.q[tile], first + tile);
                round_keys(1, tiles.k[tile], first + tile);
            } else {
                if constexpr (kUpdates == 1) q.request(tiles.q[tile], first + tile);
                k.request(tiles.k[tile], first + tile);
            }
        }
        if constexpr (kUpdates > 1)
            TokenRows(problem.q, chunk_, key_head, problem.key_dim, true).request(tiles.q, kTilesAtOnce, first);
        if constexpr (kPerChannel) {
            tiles.gate.request(params_, chunk_, head_, first);
#pragma unroll 1
            for (int later = 1; first == 0 && later < tiles_of(problem.key_dim); ++later) {
                if constexpr (!kRoundsKeys) q.prefetch(later), k.prefetch(later);
                tiles.gate.prefetch(params_, chunk_, head_, later);
            }
            const int channel = smaller<int>(kTileColumns * first + thread_index(), problem.key_dim - 1);
            if (thread_index() < kTileColumns) {
                const GateConstants constants = problem.gates.constants(head_, channel);
                tiles.bias[thread_index()] = constants.bias;
                if (thread_index() == 0) tiles.rate = constants.rate;
            }
        }
        ptx::cp_async_commit();
    }

    // The loads of the first tiles have been started. `spare` is this warp's own scratch memory for one block of f32.
    template <class Tiles>
    __device__ void find(Tiles& tiles, float* spare) {
        Anchored<true> diagonal;
#pragma unroll 1
        for (int first = 0; first < tiles_of(params_.problem.key_dim); first += kTilesAtOnce) {
            if (first > 0) {
                if constexpr (kPerChannel && kWgmma) finish_stores();
                __syncthreads();
                request(tiles, first);
            }
            ptx::cp_async_wait<0>();
            __syncthreads();
            if constexpr (kPerChannel) {
                decay_within_block(tiles, diagonal);
                __syncthreads();
                reload_kkt(tiles, first > 0);
                add_decayed(tiles, first);
                spill_kkt(tiles);
            } else {
                add_plain(tiles);
            }
        }
        if constexpr (kPerChannel) {
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                if (row_in_block(i) == column_in_block(i)) diagonal.kkt.values[i] = diagonal.k_squares(i);
            }
            own = {unpaired(diagonal.scores, spare), unpaired(diagonal.kkt, spare),
                   unpaired(diagonal.q_squares, spare)};
        }
    }

private:
    // Rounds a tile of q or k from f32. The block of a key head's first value head also stores it for the later
    // kernels. K is a multiple of 4.
    __device__ void round_keys(int is_k, Tile& tile, int index) const {
        constexpr int kAcross = kTileColumns / 4, kDown = kThreads / kAcross, kPasses = kChunkLen / kDown;
        const Problem& problem = params_.problem;
        const Tensor<4>&wide = params_.wide_keys[is_k], &narrow = is_k ? problem.k : problem.q;
        const int key_head = u32(head_) / u32(problem.group), top = thread_index() / kAcross;
        const int left = thread_index() % kAcross * 4, column = kTileColumns * index + left;
        const float* source = wide.at<f32>(wide.offset(chunk_.row, chunk_.token + top, key_head) + column);
        Input* target = narrow.at<Input>(narrow.offset(chunk_.slot, top, key_head) + column);
        const int rows = column < problem.key_dim ? chunk_.inputs - top : 0;
        Packed<f32, 4> loaded[kPasses] = {};
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
            if (kDown * pass < rows) loaded[pass] = Packed<f32, 4>::load(source + kDown * pass * wide.stride[1]);
        }
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
            float values[4];
            loaded[pass].widen(values);
            const auto rounded = Packed<Input, 4>::rounded(values);
            *reinterpret_cast<Packed<Input, 4>*>(tile.at(top + kDown * pass, left)) = rounded;
            rounded.store(target + kDown * pass * narrow.stride[1],
                          kDown * pass < rows && key_head * problem.group == head_);
        }
    }

    template <class Tiles>
    __device__ auto& spilled(Tiles& tiles, int block, int half) const {
        return tiles.spilled[warp_ * (warp_ - 1) / 2 + block][half][lane_index()];
    }

    template <class Tiles>
    __device__ void spill_kkt(Tiles& tiles) const {
#pragma unroll
        for (int quad = 0; quad < 2 * (kTileBlocks - 1); ++quad) {
            const float* four = kkt[quad / 2].values + quad % 2 * 4;
            if (quad / 2 < warp_) spilled(tiles, quad / 2, quad % 2) = {{four[0], four[1], four[2], four[3]}};
        }
    }

    template <class Tiles>
    __device__ void reload_kkt(Tiles& tiles, bool are_spilled) {
#pragma unroll
        for (int quad = 0; quad < 2 * (kTileBlocks - 1); ++quad) {
            Vector<float, 4> four = {};
            if (are_spilled && quad / 2 < warp_) four = spilled(tiles, quad / 2, quad % 2);
#pragma unroll
            for (int i = 0; i < 4; ++i) kkt[quad / 2].values[quad % 2 * 4 + i] = four.at[i];
        }
    }

    __device__ void add_plain(PairTiles& tiles) {
#pragma unroll 1
        for (int tile = 0; tile < kTilesAtOnce; ++tile) {
#pragma unroll
            for (int column = 0; column < kTileColumns; column += kBlock) {
                const Operand q = Operand::load(tiles.q[tile], kBlock * warp_, column);
                const Operand k = Operand::load(tiles.k[tile], kBlock * warp_, column);
                own.add<Input>(q, k);
#pragma unroll
                for (int block = 0; block < kTileBlocks - 1; ++block) {
                    if (block >= warp_) break;
                    const RightOperand earlier = RightOperand::of(Operand::load(tiles.k[tile], kBlock * block, column));
                    scores[block].add<Input>(q, earlier);
                    kkt[block].add<Input>(k, earlier);
                }
            }
        }
    }

    // The base-2 log-decays of a block of channels.
    template <class Tiles>
    __device__ LogDecays read_logs(Tiles& tiles, int block) const {
        // As in `LogDecays`, value `i` has one of two channels and one of four tokens.
        const int channel = kBlock * block + row_in_block(0), first = kBlock * warp_;
        const auto token = [&](int i) { return first + token_at(column_in_block(i % 2 + i / 2 % 2 * 4)); };
        float raw[8];
        if (GateTile::is_wide(params_)) {
#pragma unroll
            for (int i = 0; i < 8; ++i) raw[i] = *tiles.gate.wide_at(token(i), channel + i / 4 * 8);
        } else {
            PairedRows rows = {tiles.gate.halves[0]};
            Operand narrow;
            ptx::load_matrices<ptx::Orientation::kTransposed>(
                narrow.pairs, rows.at(first + addressed_row(), kBlock * block + addressed_column()));
#pragma unroll
            for (int i = 0; i < 8; ++i) raw[i] = narrow.at(i);
        }
        const float rate = tiles.rate, bias[] = {tiles.bias[channel], tiles.bias[channel + 8]};
        return with_gating(params_.problem.gates, [&](auto gating) {
            const float weight = gating.weight({rate, 0.0f}, kLog2E / LogDecays::kUnit);
            return LogDecays::of([&](int i) { return weight * gating.curve(raw[i], {rate, bias[i / 4]}); });
        });
    }

    // Adds a block of channels whose decay leaves the range of `Anchored`.
    __device__ DecayedBlock add_steep(const Operand& q, const Operand& k, const LogDecays& logs,
                                      Anchored<true>& diagonal) const {
        const BlockSum single =
            logs.sums(LogDecays::selection(own_tokens(), [](int i, int j) { return j == i; }), 0.0f);
        float decays[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) decays[i] = ptx::exp2(single(i));
        Levels<true> levels;
        const DecayedBlock decayed = levels.add<bf16>(q, k, decays);
        const PairProducts sums = levels.sums();
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            diagonal.scores.values[i] += sums.scores(i), diagonal.kkt.values[i] += sums.kkt(i);
            diagonal.q_squares.values[i] += sums.queries(i), diagonal.k_squares.values[i] += sums.kkt(i);
        }
        return decayed;
    }

    __device__ int own_tokens() const { return chunk_.inputs - kBlock * warp_; }

    template <class Tiles>
    __device__ void decay_within_block(Tiles& tiles, Anchored<true>& diagonal) const {
        PairedRows q_rows = {tiles.q[0]}, k_rows = {tiles.k[0]}, carried = {tiles.carried};
        const Operand prefixes = LogDecays::selection(own_tokens(), [](int i, int j) { return j <= i; });
#pragma unroll 1
        for (int block = 0; block < kTileBlocks; ++block) {
            const int row = kBlock * warp_, column = kBlock * block;
            const Operand q = Operand::load(q_rows, row, column), k = Operand::load(k_rows, row, column);
            const LogDecays logs = read_logs(tiles, block);
            const BlockSum through = logs.sums(prefixes, kLog2Lift);
            ColumnFactors<kTileColumns>::OfBlock total;
            float widest = 0.0f;
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                // The last four lanes have the last token.
                const float sum = __shfl_sync(kFullWarp, through(i % 2 + i / 2 * 4 + 2), lane_index() | 28) - kLog2Lift;
                total.four.at[i] = ptx::exp2(sum), widest = fmaxf(widest, fabsf(sum));
            }
            DecayedBlock decayed;
            if (__builtin_expect(__all_sync(kFullWarp, widest < -kMinAnchoredLog2), true)) {
                decayed = diagonal.add<bf16>(q, k, through, total);
                const Operand drop = Operand::of([](int) { return 1.0f / kLift; });
                decayed.q = times(decayed.q, drop), decayed.k = times(decayed.k, drop);
            } else {
                decayed = add_steep(q, k, logs, diagonal);
            }
            decayed.q.store(q_rows, row, column);
            decayed.k.store(k_rows, row, column);
            decayed.carried.store(carried, row, column);
            if (lane_index() < 4) tiles.totals[warp_].groups[block][lane_index()].four = decayed.total;
        }
    }

    // The decay of whole blocks of tokens, for this lane's four channels.
    struct Between {
        ColumnFactors<kTileColumns>::OfBlock decay = {{{1.0f, 1.0f, 1.0f, 1.0f}}};

        __device__ void extend(ColumnFactors<kTileColumns>::OfBlock total) {
#pragma unroll
            for (int i = 0; i < 4; ++i) decay.four.at[i] *= total.four.at[i];
        }

        __device__ Operand applied_to(const Operand& block) const {
            return Operand::of([&](int i) { return block.at(i) * decay(i); });
        }
    };

    // Adds the pairs with earlier blocks, and stores the tiles that the scans read.
    template <class Tiles>
    __device__ void add_decayed(Tiles& tiles, int tile) {
        // The results are staged in these tiles. That is safe because no other warp reads this warp's rows of them.
        const auto staged = [&](int kind) -> Tile& {
            return kind == kReadQueries ? tiles.q[0] : kind == kReadKeys ? tiles.k[0] : tiles.gate.halves[0];
        };
        const auto keep = [&](Decayed kind, int block, const Operand& values) {
            if constexpr (kWgmma) {
                values.store(staged(kind), kBlock * warp_, kBlock * block);
            } else {
                decayed_tiles(params_, place_, kind)[tile].blocks[warp_][block].store(values);
            }
        };
#pragma unroll 1
        for (int block = 0; block < kTileBlocks; ++block) {
            const int row = kBlock * warp_, column = kBlock * block;
            const Operand own_q = Operand::load(tiles.q[0], row, column),
                          own_k = Operand::load(tiles.k[0], row, column);
            Operand q = own_q, k = own_k;
            Between before, after;
#pragma unroll
            for (int other = kTileBlocks - 2; other >= 0; --other) {
                if (other >= warp_) continue;
                const RightOperand earlier = RightOperand::of(Operand::load(tiles.carried, kBlock * other, column));
                scores[other].add(q, earlier);
                kkt[other].add(k, earlier);
                before.extend(tiles.totals[other].of_block(block));
                q = before.applied_to(own_q);
                k = before.applied_to(own_k);
            }
            keep(kReadQueries, block, q);
            keep(kReadKeys, block, k);
#pragma unroll
            for (int other = kTileBlocks - 1; other > 0; --other) {
                if (other > warp_) after.extend(tiles.totals[other].of_block(block));
            }
            keep(kCarriedKeys, block, after.applied_to(Operand::load(tiles.carried, row, column)));
            if (warp_ == 0 && lane_index() < 4) {
                after.extend(tiles.totals[0].of_block(block));
                params_.records[place_].channel_decay.groups[kTileBlocks * tile + block][lane_index()].four =
                    after.decay.four;
            }
        }
        if constexpr (kWgmma) {
            start_stores([&] {
#pragma unroll
                for (int kind = 0; kind < kDecayedKinds; ++kind) {
                    decayed_tiles(params_, place_, Decayed(kind))[tile].store_row(staged(kind), warp_);
                }
            });
        }
    }

    __device__ static BlockSum unpaired(const BlockSum& paired, float* spare) {
        BlockSum sum;
#pragma unroll
        for (int i = 0; i < 8; ++i)
            spare[kBlock * token_at(row_in_block(i)) + token_at(column_in_block(i))] = paired(i);
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 8; ++i) sum.values[i] = spare[kBlock * row_in_block(i) + column_in_block(i)];
        __syncwarp();
        return sum;
    }

    const Params& params_;
    Chunk chunk_;
    u32 place_;
    int head_, warp_;
};
