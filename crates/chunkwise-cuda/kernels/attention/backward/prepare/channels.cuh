// The products of `pairs.cuh` under a decay per channel, one tile of channels at a time. It also stores the decayed
// tiles that the scans read.
#pragma once
#include "attention/backward/prepare/weights.cuh"
#include "attention/common/anchored.cuh"

struct ChannelTiles {
    GateTile gate;                                    // two tiles of bf16, or one of f32
    Tile carried;                                     // k times the decay to the end of its block of tokens
    ColumnFactors<kTileColumns> totals[kTileBlocks];  // the decay of each block of tokens
    float bias[kMaxKeyDim];
    float rate;
};

// Addresses the blocks of one row of any tile. Each costs one XOR.
class BlockRow {
public:
    // This lane gives the address of the 16 bytes at that `row` of the tile, in that `half` of a block.
    __device__ BlockRow(u32 row, u32 half) : offset_(ptx::opaque(128 * row + 16 * (half ^ row % 8))) {}

    // `down` counts rows of blocks.
    template <ptx::Orientation kOrientation = ptx::Orientation::kAsStored>
    __device__ Operand load(Tile& tile, int block, int down = 0) const {
        Operand values;
        ptx::load_matrices<kOrientation>(values.pairs, at(tile, block, down));
        return values;
    }

    __device__ void store(const Operand& values, Tile& tile, int block) const {
        store_quarters<ptx::Orientation::kAsStored>(at(tile, block, 0), values.pairs);
    }

private:
    __device__ u8* at(Tile& tile, int block, int down) const {
        return reinterpret_cast<u8*>(&tile) + (offset_ ^ 2 * kBlock * block) + 128 * kBlock * down;
    }

    u32 offset_;
};

class ChannelPairs {
public:
    // `warp` is the row of blocks.
    __device__ ChannelPairs(const Params& params, ChannelTiles& tiles, WeightScratch& scratch, Tile* q, Tile* k,
                            int inputs, u32 place, int warp)
        : params_(params),
          tiles_(tiles),
          scratch_(scratch),
          q_(q),
          k_(k),
          tokens_(inputs - kBlock * warp),
          place_(place),
          warp_(warp) {}

    // Adds a tile that has been loaded. The whole block calls this.
    __device__ void add(int tile, PairRow& row) {
        decay_within_block(tile);
        __syncthreads();
        reload_kkt(row, tile > 0);
        if (warp_ < 2) {
            warp_ == 0 ? add_earlier_blocks<0>(tile, row) : add_earlier_blocks<1>(tile, row);
        } else {
            warp_ == 2 ? add_earlier_blocks<2>(tile, row) : add_earlier_blocks<3>(tile, row);
        }
        if constexpr (kWgmma) {
            start_stores([&] {
#pragma unroll
                for (int kind = 0; kind < kDecayedKinds; ++kind)
                    decayed_tiles(params_, place_, Decayed(kind))[tile].store_row(staged(Decayed(kind), tile), warp_);
            });
        }
        spill_kkt(row);
    }

    // The block on the diagonal, after the last tile.
    __device__ PairProducts diagonal() const {
        float* spare = reinterpret_cast<float*>(&scratch_.diagonal[warp_]);
        BlockSum kkt = diagonal_.kkt;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            if (row_in_block(i) == column_in_block(i)) kkt.values[i] = diagonal_.k_squares(i);
        }
        return {unpaired(diagonal_.scores, spare), unpaired(kkt, spare), unpaired(diagonal_.q_squares, spare)};
    }

private:
    using Totals = ColumnFactors<kTileColumns>::OfBlock;

    // The warp's tokens, in the paired order of `Levels`.
    __device__ BlockRow paired_rows() const {
        return {u32(kBlock * warp_ + token_at(addressed_row())), u32(lane_index() / 16)};
    }

    // The base-2 log-decays of a block of channels.
    template <class Gating>
    __device__ LogDecays logs_of(const Gating& gating, const float (&raw)[8], int first_channel) const {
        const float *bias = tiles_.bias + first_channel + row_in_block(0), rate = tiles_.rate;
        const float weight = gating.weight({rate, 0.0f}, kLog2E / LogDecays::kUnit);
        return LogDecays::of([&](int i) { return weight * gating.curve(raw[i], {rate, bias[i / 4 * 8]}); });
    }

    __device__ void find_logs(int tile, const BlockRow& rows, LogDecays (&logs)[kTileBlocks]) const {
        // As in `LogDecays`, value `i` has one of two channels and one of four tokens.
        float raw[kTileBlocks][8];
        if (GateTile::is_wide(params_)) {
            const int first = kBlock * warp_ + token_at(column_in_block(0)), channel = row_in_block(0);
#pragma unroll
            for (int n = 0; n < 8 * kTileBlocks; ++n)
                raw[n / 8][n % 8] = *tiles_.gate.wide_at(first + token_at(n % 2 + n / 2 % 2 * 8), channel + n / 4 * 8);
        } else {
#pragma unroll
            for (int block = 0; block < kTileBlocks; ++block) {
                const Operand narrow = rows.load<ptx::Orientation::kTransposed>(tiles_.gate.halves[tile & 1], block);
#pragma unroll
                for (int i = 0; i < 8; ++i) raw[block][i] = narrow.at(i);
            }
        }
        with_gating(params_.problem.gates, [&](auto gating) {
#pragma unroll
            for (int block = 0; block < kTileBlocks; ++block)
                logs[block] = logs_of(gating, raw[block], kTileColumns * tile + kBlock * block);
        });
    }

    // Stores the decay of the warp's tokens. Returns whether it is within the range of `Anchored`.
    __device__ bool store_totals(const LogDecays (&logs)[kTileBlocks]) const {
        const Operand all = LogDecays::selection(tokens_, [](int, int) { return true; });
        const int lane = lane_index();
        float* own = &tiles_.totals[warp_][lane / 4 + lane % 2 * 8];
        float widest = 0.0f;
#pragma unroll
        for (int block = 0; block < kTileBlocks; ++block) {
            const float sum = logs[block].total(all);
            widest = fmaxf(widest, fabsf(sum));
            if (lane % 4 < 2) own[kBlock * block] = ptx::exp2(sum);
        }
        __syncwarp();
        return __all_sync(kFullWarp, widest < -kMinAnchoredLog2);
    }

    // Adds the pairs within the warp's block of tokens, and applies the decay within that block to q and k.
    __device__ void decay_within_block(int tile) {
        const BlockRow rows = paired_rows();
        Tile &q_tile = q_[tile & 1], &k_tile = k_[tile & 1];
        const auto store = [&](int block, const Operand& q, const Operand& k, const Operand& carried) {
            rows.store(q, q_tile, block), rows.store(k, k_tile, block), rows.store(carried, tiles_.carried, block);
        };
        LogDecays logs[kTileBlocks];
        find_logs(tile, rows, logs);
        if (store_totals(logs)) {
            const Operand prefixes = LogDecays::selection(tokens_, [](int i, int j) { return j <= i; });
            const Operand drop = Operand::of([](int) { return 1.0f / kLift; });
            const Totals* totals = &tiles_.totals[warp_].groups[0][lane_index() % 4];
#pragma unroll
            for (int block = 0; block < kTileBlocks; ++block) {
                const DecayedBlock decayed =
                    diagonal_.add<bf16>(rows.load(q_tile, block), rows.load(k_tile, block),
                                        logs[block].sums(prefixes, kLog2Lift), totals[4 * block]);
                store(block, times(decayed.q, drop), times(decayed.k, drop), decayed.carried);
            }
            return;
        }
        // Registers cannot be indexed at run time, so each iteration shifts the array.
#pragma unroll 1
        for (int block = 0; block < kTileBlocks; ++block) {
            const DecayedBlock decayed = add_steep(rows.load(q_tile, block), rows.load(k_tile, block), logs[0]);
            store(block, decayed.q, decayed.k, decayed.carried);
#pragma unroll
            for (int i = 1; i < kTileBlocks; ++i) logs[i - 1] = logs[i];
        }
    }

    // Adds a block of channels whose decay may have any strength.
    __device__ DecayedBlock add_steep(const Operand& q, const Operand& k, const LogDecays& logs) {
        const BlockSum single = logs.sums(LogDecays::selection(tokens_, [](int i, int j) { return j == i; }), 0.0f);
        float decays[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) decays[i] = ptx::exp2(single(i));
        Levels<true> levels;
        const DecayedBlock decayed = levels.add<bf16>(q, k, decays);
        const PairProducts sums = levels.sums();
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            diagonal_.scores.values[i] += sums.scores(i), diagonal_.kkt.values[i] += sums.kkt(i);
            diagonal_.q_squares.values[i] += sums.queries(i), diagonal_.k_squares.values[i] += sums.kkt(i);
        }
        return decayed;
    }

    __device__ static Totals product(Totals a, Totals b) {
#pragma unroll
        for (int i = 0; i < 4; ++i) a.four.at[i] *= b.four.at[i];
        return a;
    }

    __device__ static Operand decayed(const Operand& block, Totals decay) {
        return Operand::of([&](int i) { return block.at(i) * decay(i); });
    }

    // The results are staged in these tiles. That is safe because no other warp reads this warp's rows of them.
    __device__ Tile& staged(Decayed kind, u32 tile) const {
        Tile* both = kind == kReadQueries ? q_ : kind == kReadKeys ? k_ : tiles_.gate.halves;
        return both[tile % 2];
    }

    // Adds the pairs with earlier blocks of tokens, and makes the tiles that the scans read. kRow is `warp_`.
    template <int kRow>
    __device__ void add_earlier_blocks(int tile, PairRow& row) const {
        const u32 lane = lane_index();
        Tile &q_tile = q_[tile & 1], &k_tile = k_[tile & 1];
        // The second has a `RightOperand`'s order of quarters.
        const BlockRow own(kBlock * kRow + lane % 16, lane / 16), right(lane % 8 + lane / 16 * 8, lane / 8 % 2);
        const auto keep = [&](Decayed kind, int block, const Operand& values) {
            if constexpr (kWgmma) {
                if (kRow > 0 || kind == kCarriedKeys) own.store(values, staged(kind, tile), block);
            } else {
                decayed_tiles(params_, place_, kind)[tile].blocks[kRow][block].store(values);
            }
        };
#pragma unroll 1
        for (int block = 0; block < kTileBlocks; ++block) {
            const auto total = [&](int other) { return tiles_.totals[other].of_block(block, lane); };
            if constexpr (kRow > 0) {
                const Operand q = own.load(q_tile, block), k = own.load(k_tile, block);
                Totals before = total(kRow - 1);
#pragma unroll
                for (int other = kRow - 1; other >= 0; --other) {
                    Operand earlier = right.load(tiles_.carried, block, other);
                    if (other < kRow - 1) {
                        earlier = Operand::of([&](int i) { return earlier.at(i) * before.four.at[i % 4]; });
                        before = product(before, total(other));
                    }
                    row.scores[other].add(q, earlier), row.kkt[other].add(k, earlier);
                }
                keep(kReadQueries, block, decayed(q, before)), keep(kReadKeys, block, decayed(k, before));
            } else if constexpr (!kWgmma) {
                keep(kReadQueries, block, own.load(q_tile, block)), keep(kReadKeys, block, own.load(k_tile, block));
            }
            Totals after = total(kTileBlocks - 1);
#pragma unroll
            for (int other = kRow + 1; other < kTileBlocks - 1; ++other) after = product(after, total(other));
            const Operand carried = own.load(tiles_.carried, block);
            keep(kCarriedKeys, block, kRow < kTileBlocks - 1 ? decayed(carried, after) : carried);
            if (kRow == 0 && lane < 4)
                params_.records[place_].channel_decay.groups[kTileBlocks * tile + block][lane].four =
                    product(after, total(0)).four;
        }
    }

    // Between tiles, the blocks of K K^T below the diagonal are spilled to where N will be. That frees enough registers
    // for a third thread block on the SM.
    __device__ Vector<float, 4>& spilled(int block, int half) const {
        StoredBlock& place = scratch_.below.blocks[warp_ * (warp_ - 1) / 2 + block];
        return reinterpret_cast<Vector<float, 4>*>(&place)[kWarpSize * half + lane_index()];
    }

    __device__ void spill_kkt(const PairRow& row) const {
#pragma unroll
        for (int quad = 0; quad < 2 * (kTileBlocks - 1); ++quad) {
            const float* four = row.kkt[quad / 2].values + quad % 2 * 4;
            if (quad / 2 < warp_) spilled(quad / 2, quad % 2) = {{four[0], four[1], four[2], four[3]}};
        }
    }

    __device__ void reload_kkt(PairRow& row, bool are_spilled) const {
#pragma unroll
        for (int quad = 0; quad < 2 * (kTileBlocks - 1); ++quad) {
            Vector<float, 4> four = {};
            if (are_spilled && quad / 2 < warp_) four = spilled(quad / 2, quad % 2);
#pragma unroll
            for (int i = 0; i < 4; ++i) row.kkt[quad / 2].values[quad % 2 * 4 + i] = four.at[i];
        }
    }

    // From the paired order of tokens to the plain one.
    __device__ static BlockSum unpaired(const BlockSum& paired, float* spare) {
        const int top = row_in_block(0), left = column_in_block(0);
        float *from = spare + kBlock * token_at(top) + token_at(left), *to = spare + kBlock * top + left;
        BlockSum sum;
#pragma unroll
        for (int i = 0; i < 8; ++i) from[kBlock * (i / 2 % 2) + token_at(i % 2 + i / 4 * 8)] = paired(i);
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 8; ++i) sum.values[i] = to[kBlock * 8 * (i / 2 % 2) + i % 2 + i / 4 * 8];
        __syncwarp();
        return sum;
    }

    const Params& params_;
    ChannelTiles& tiles_;
    WeightScratch& scratch_;
    Tile *q_, *k_;  // for the even and the odd tiles
    int tokens_;    // from the warp's first on
    u32 place_;
    int warp_;
    Anchored<true> diagonal_;
};
