//! The room for the lists of work that `kernels/attention/backward/prepare/schedule.cuh` makes.

use chunkwise_core::ScratchLayout;
use chunkwise_core::attention::AttentionInputs;

use super::params::{CHUNK_LEN, Fusing, ListsParam, TILE_BYTES};
use super::tiled::Tiled;
use crate::Facts;
use crate::heuristics::backward::{MIN_FUSED_CHUNKS, cluster_occupancy, max_sweep_share};
use crate::heuristics::prefill::SPARE_LOAD;

/// The size of a `Work`.
const WORK_BYTES: usize = 32;

pub(super) struct Lists {
    fusing: Fusing,
    scan_count: usize,
    sweep_count: usize,
    max_hand_offs: usize,
    max_checkpoints: usize,
    sequences_at_once: f32,
    scans_at_once: f32,
    /// In the order of [`ListsParam`].
    offsets: [usize; 6],
}

impl Lists {
    /// For stretches of up to that many `slots`.
    pub fn new(
        inputs: &AttentionInputs,
        tiled: &Tiled,
        slots: usize,
        facts: Facts,
        scratch: &mut ScratchLayout,
    ) -> Self {
        // Each sequence of a stretch has a slot in it, unless no sequence has any.
        let sequences = inputs.sequences.count.min(if slots == 0 { usize::MAX } else { slots });
        let at_once = |blocks: usize| facts.sm_count as f32 / blocks as f32;
        let group = inputs.value_heads / inputs.key_heads;
        let sequences_at_once = at_once(inputs.value_heads) * cluster_occupancy(group);
        // A part of a scan may start from zeros only where no update grows the state. That changes bits.
        let splits = inputs.decay.is_some_and(|decay| !decay.per_channel)
            && (inputs.norm_eps.is_some() || !inputs.rule.is_delta())
            && !inputs.batch_invariant;
        let scans_at_once = if splits { at_once(2 * tiled.blocks_per_scan(inputs)) } else { 0.0 };
        // Each cut follows a whole share of the chunks. A sweep has four chunks, if it is cut off or cut in two.
        let room = |wanted: f32| if tiled.sweeps { (wanted as usize).min(slots / 4) } else { 0 };
        let (max_cuts, max_hand_offs) = (room(sequences_at_once), room(sequences_at_once.ceil()));
        let max_checkpoints = max_cuts + max_hand_offs;
        let forward_scans = if tiled.sweeps { max_cuts } else { sequences };
        let further_parts = (scans_at_once.ceil() as usize).saturating_sub(1).min(slots);
        let scan_count = sequences + forward_scans + 2 * further_parts;
        let sweep_count = if tiled.sweeps { sequences + max_checkpoints } else { 0 };
        let fusing = match tiled.can_fuse() && !inputs.batch_invariant {
            true => {
                let packed = inputs.sequences.offsets.map(|_| inputs.sequences.count);
                fusing_for(
                    inputs.sequences.tokens,
                    packed,
                    slots,
                    max_sweep_share(sequences_at_once),
                )
            }
            false => Fusing::Never,
        };
        // A checkpoint has four tiles of f32.
        let checkpoints = max_checkpoints * inputs.value_heads * 8 * TILE_BYTES;
        let bytes = [
            scan_count * WORK_BYTES,
            sweep_count * WORK_BYTES,
            slots * size_of::<i32>(),
            checkpoints,
            (1 + max_hand_offs * inputs.value_heads) * size_of::<u32>(),
            size_of::<bool>(),
        ];
        Self {
            fusing,
            scan_count,
            sweep_count,
            max_hand_offs,
            max_checkpoints,
            sequences_at_once,
            scans_at_once,
            offsets: bytes.map(|bytes| scratch.reserve(bytes)),
        }
    }

    /// A scan that only `marks` the end of a stretch is a list of one.
    pub fn param(&self, marks: bool, scratch: *mut u8) -> ListsParam {
        let [scans, sweeps, checkpoint_after, checkpoints, counter, is_fused] =
            self.offsets.map(|x| scratch.wrapping_add(x));
        ListsParam {
            scans,
            sweeps,
            checkpoint_after,
            checkpoints,
            counter,
            is_fused,
            fusing: if marks { Fusing::Never } else { self.fusing },
            min_fused_chunks: MIN_FUSED_CHUNKS as u32,
            max_share: max_sweep_share(self.sequences_at_once),
            scan_count: if marks { 1 } else { self.scan_count as u32 },
            sweep_count: self.sweep_count as u32,
            max_hand_offs: self.max_hand_offs as u32,
            max_checkpoints: self.max_checkpoints as u32,
            spare_sweeps: (SPARE_LOAD * self.sequences_at_once).ceil() as u32,
            sequences_at_once: self.sequences_at_once,
            scans_at_once: self.scans_at_once,
        }
    }
}

/// For stretches of that many `slots`, and rows of that many `tokens` that may be `packed` with some
/// sequences. It follows `fusing_pays` in `schedule.cuh` as far as the host knows the lengths.
fn fusing_for(tokens: usize, packed: Option<usize>, slots: usize, max_share: f32) -> Fusing {
    let chunks = tokens.div_ceil(CHUNK_LEN);
    let are_enough = |count: usize| count as f32 * max_share >= 1.0;
    match packed {
        _ if chunks < MIN_FUSED_CHUNKS => Fusing::Never,
        Some(count) if are_enough(count) => Fusing::Chosen,
        None if slots.is_multiple_of(chunks) && are_enough(slots / chunks) => Fusing::Always,
        _ => Fusing::Never,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_scan_is_fused_only_for_enough_whole_sequences() {
        let fusing = |tokens, packed, slots| fusing_for(tokens, packed, slots, 0.25);
        assert_eq!(fusing(4096, None, 8 * 64), Fusing::Always);
        assert_eq!(fusing(4096, None, 3 * 64), Fusing::Never);
        assert_eq!(fusing(4096, None, 8 * 64 - 1), Fusing::Never, "a stretch ends inside a row");
        assert_eq!(fusing(64, None, 512), Fusing::Never);
        assert_eq!(fusing(0, None, 0), Fusing::Never);
        assert_eq!(fusing(32768, Some(8), 520), Fusing::Chosen);
        assert_eq!(fusing(32768, Some(3), 515), Fusing::Never);
    }
}
