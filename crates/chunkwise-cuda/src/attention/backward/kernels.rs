//! The backward pass's kernels, their compile-time options, and the choice among those.

use chunkwise_core::DType;
use chunkwise_core::attention::AttentionInputs;

use super::params::{
    CHUNK_LEN, FinishParams, KeysParams, Params, RECORD_BYTES, TILE_BYTES, TILE_COLUMNS,
};
use crate::{Arch, Facts, Kernel, Launch};

pub(super) const TUNED_NAME: &str = "attention_backward";
pub(super) const SWEEP_NAME: &str = "attention_backward_sweep";
pub(super) const PLAIN_NAME: &str = "attention_backward_plain";
/// The channels of one task of `gradients.cu`.
pub(super) const SLICE_CHANNELS: usize = 2 * TILE_COLUMNS;
/// The value columns that a plain kernel's warp has at a time.
pub(super) const PLAIN_COLUMNS: usize = 8;
/// The chunks that a warp of `finish.cu` has at a time.
pub(super) const FINISHED_CHUNKS: usize = 8;
const WARPGROUP: usize = 128;
/// The most blocks in a cluster of `sweep.cu`.
const SWEEP_HEADS: usize = 4;

/// A kernel, and the size of its blocks.
pub(super) struct Step {
    pub kernel: Kernel,
    threads: usize,
    shared_bytes: usize,
}

impl Step {
    fn new(kernel: Kernel, threads: usize, shared_bytes: usize) -> Self {
        let kernel = kernel.int("kThreads", threads).int("kChunkLen", CHUNK_LEN);
        Self { kernel, threads, shared_bytes }
    }

    pub fn on_blocks(&self, blocks: usize) -> Launch {
        Launch::new(blocks, self.threads as u32, self.shared_bytes as u32)
    }

    pub fn on_warps(&self, warps: usize) -> Launch {
        self.on_blocks(warps.div_ceil(self.threads / 32))
    }

    fn plain(kernel: Kernel) -> Self {
        Self::new(kernel.int("kColumns", PLAIN_COLUMNS).untuned(), WARPGROUP, 0)
    }

    pub fn plain_scan() -> Self {
        let name = "attention_backward_plain_scan";
        Self::plain(Kernel::new::<Params>(name, "attention/backward/plain/plain_scan.cu"))
    }

    pub fn plain_gradients() -> Self {
        Self::plain(Kernel::new::<Params>(
            PLAIN_NAME,
            "attention/backward/plain/plain_gradients.cu",
        ))
    }

    pub fn keys() -> Self {
        let name = "attention_backward_keys";
        Self::plain(Kernel::new::<KeysParams>(name, "attention/backward/finish/keys.cu"))
    }

    pub fn finish() -> Self {
        let name = "attention_backward_finish";
        let kernel = Kernel::new::<FinishParams>(name, "attention/backward/finish/finish.cu");
        Self::new(kernel, WARPGROUP, 0)
    }
}

/// The options of the kernels that use the tensor cores.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tuned {
    per_channel: bool,
    /// Whether `refine.cu` runs, for the gradient of a fixed decay.
    pub refines: bool,
    wgmma: bool,
    /// The most shared memory that a block may use.
    room: usize,
    /// What the scans pad K to, in tiles.
    key_tiles: usize,
    scan: ScanShape,
}

#[derive(Clone, Copy, Debug)]
struct ScanShape {
    /// The consumer warpgroups, each of which has one tile of value columns.
    warpgroups: usize,
    stages: usize,
    /// Whether an extra producer warpgroup does the copies.
    has_producer: bool,
}

/// The fields of each [`ScanShape`], the best first.
const SCAN_SHAPES: [(usize, usize, bool); 8] = [
    (3, 2, false),
    (2, 2, true),
    (2, 2, false),
    (2, 1, false),
    (1, 3, true),
    (1, 2, true),
    (1, 2, false),
    (1, 1, false),
];

impl ScanShape {
    fn shared_bytes(self, per_channel: bool, key_tiles: usize, wgmma: bool) -> usize {
        let stage = (2 + usize::from(per_channel)) * key_tiles + self.warpgroups + 3;
        let store_buffers = usize::from(wgmma) + usize::from(self.has_producer);
        let store_tiles = store_buffers * (4 / key_tiles) * self.warpgroups;
        (self.stages * stage + store_tiles) * TILE_BYTES + (3 << 10)
    }
}

impl Tuned {
    /// `None` where only the plain kernels will do.
    pub fn choose(inputs: &AttentionInputs, refines: bool, facts: Facts) -> Option<Self> {
        if [inputs.q, inputs.k, inputs.v].iter().any(|x| x.dtype() == DType::F32) {
            return None;
        }
        let per_channel = inputs.decay.is_some_and(|decay| decay.per_channel);
        let key_tiles = inputs.key_dim.next_multiple_of(SLICE_CHANNELS) / TILE_COLUMNS;
        let value_tiles = inputs.value_dim.div_ceil(TILE_COLUMNS);
        let tiles = inputs.sequences.count * inputs.value_heads * value_tiles;
        // A block of one warpgroup takes less time for a chunk. Any width gives the same bits.
        let has_spare = 2 * tiles <= facts.sm_count as usize;
        let widest =
            if has_spare { 1 } else { [1, 2, 3].get(value_tiles - 1).map_or(2, |&all| all) };
        Self::fitting(per_channel, refines, key_tiles, widest, facts)
    }

    /// With the best scans that fit, of up to `widest` warpgroups.
    fn fitting(
        per_channel: bool,
        refines: bool,
        key_tiles: usize,
        widest: usize,
        facts: Facts,
    ) -> Option<Self> {
        let (wgmma, room) = (facts.uses_wgmma(), facts.shared_bytes as usize);
        // Only these variants leave registers for a third warpgroup, and time for the producer's
        // stores.
        let is_light = wgmma && key_tiles == 2 && !refines;
        let scan = SCAN_SHAPES
            .into_iter()
            .map(|(warpgroups, stages, has_producer)| ScanShape {
                warpgroups,
                stages,
                has_producer,
            })
            .filter(|shape| shape.warpgroups <= widest)
            .filter(|shape| is_light || (shape.warpgroups < 3 && !shape.has_producer))
            .find(|shape| shape.shared_bytes(per_channel, key_tiles, wgmma) <= room)?;
        Some(Self { per_channel, refines, wgmma, room, key_tiles, scan })
    }

    fn step(&self, kernel: Kernel, warpgroups: usize, shared_bytes: usize) -> Step {
        let kernel = kernel.flag("kPerChannel", self.per_channel).flag("kWgmma", self.wgmma);
        let kernel = kernel.int("kRecordBytes", RECORD_BYTES).int("kSharedBytes", shared_bytes);
        Step::new(kernel, warpgroups * WARPGROUP, shared_bytes)
    }

    /// The most value heads that share a block of `prepare.cu`, and its products of q and k.
    fn prepared_heads(&self) -> usize {
        if self.per_channel { 1 } else { 4 }
    }

    pub fn prepare(&self) -> Step {
        let (tiles, resident) = if self.per_channel { (6, 3) } else { (4, 4) };
        let name = "attention_backward_prepare";
        let kernel = Kernel::new::<Params>(name, "attention/backward/prepare/prepare.cu")
            .int("kHeads", self.prepared_heads())
            .int("kResidentBlocks", resident);
        self.step(kernel, 1, tiles * TILE_BYTES + (15 << 10))
    }

    pub fn prepare_blocks(&self, inputs: &AttentionInputs, slots: usize) -> usize {
        let group = inputs.value_heads / inputs.key_heads;
        slots * inputs.key_heads * group.div_ceil(self.prepared_heads())
    }

    pub fn scan(&self) -> Step {
        let ScanShape { warpgroups, stages, has_producer } = self.scan;
        let kernel =
            Kernel::new::<Params>("attention_backward_scan", "attention/backward/scan/scan.cu")
                .int("kKeyTiles", self.key_tiles)
                .int("kGroups", warpgroups)
                .int("kStages", stages)
                .flag("kHasProducer", has_producer)
                .flag("kKeepsLowParts", self.refines);
        let shared_bytes = self.scan.shared_bytes(self.per_channel, self.key_tiles, self.wgmma);
        let copying = if has_producer { 1 } else { warpgroups.min(2) };
        let step = self.step(kernel, copying, shared_bytes);
        Step { threads: (warpgroups + usize::from(has_producer)) * WARPGROUP, ..step }
    }

    /// The value columns of one block of the scans.
    pub fn scan_columns(&self) -> usize {
        self.scan.warpgroups * TILE_COLUMNS
    }

    pub fn gradients(&self) -> Step {
        let (stage, keys) = (7, if self.per_channel { 10 } else { 6 });
        let bytes = |tiles: usize| tiles * TILE_BYTES + (4 << 10);
        let (stages, shared_bytes) = match bytes(2 * stage + keys) {
            both if both <= self.room => (2, both),
            _ => (1, bytes(stage.max(keys))),
        };
        let kernel = Kernel::new::<Params>(TUNED_NAME, "attention/backward/gradients/gradients.cu")
            .int("kStages", stages);
        self.step(kernel, 2, shared_bytes)
    }

    pub fn refine(&self) -> Step {
        let name = "attention_backward_refine";
        self.step(Kernel::new::<Params>(name, "attention/backward/gradients/refine.cu"), 1, 16)
    }

    pub fn uses_tma(&self) -> bool {
        self.wgmma
    }

    /// Whether `sweep.cu` can stand in for the forward scan and `gradients.cu`, and is the faster.
    pub fn prefers_sweep(&self, inputs: &AttentionInputs, facts: Facts) -> bool {
        let has_two_tiles = |columns: usize| columns.div_ceil(TILE_COLUMNS) == 2;
        // The sweep lasts as long as its longest sequence. Only the GPU knows packed sequences'
        // lengths, so those need more blocks to be safe.
        let unevenness = if inputs.sequences.offsets.is_some() { 3 } else { 1 };
        let blocks = inputs.sequences.count * inputs.value_heads;
        self.wgmma
            && !self.per_channel
            && has_two_tiles(inputs.key_dim)
            && has_two_tiles(inputs.value_dim)
            && inputs.value_heads <= SWEEP_HEADS.min(facts.largest_cluster()) * inputs.key_heads
            && !inputs.batch_invariant
            && 2 * blocks >= unevenness * facts.sm_count as usize
    }

    pub fn sweep(&self, heads: usize) -> Step {
        let kernel = Kernel::new::<Params>(SWEEP_NAME, "attention/backward/sweep/sweep.cu")
            .int("kKeyTiles", self.key_tiles)
            .int("kHeads", heads);
        self.step(kernel, 2, self.room)
    }
}

pub(crate) fn catalogue(arch: Arch) -> impl Iterator<Item = Kernel> {
    let mut steps = vec![Step::plain_scan(), Step::plain_gradients(), Step::keys(), Step::finish()];
    let facts = Facts::typical(arch);
    for per_channel in [false, true] {
        let fitting =
            |refines, tiles, widest| Tuned::fitting(per_channel, refines, tiles, widest, facts);
        let [narrow, wide] = [2, 4].map(|tiles| fitting(false, tiles, 2));
        steps.extend(narrow.iter().flat_map(|tuned| [tuned.prepare(), tuned.gradients()]));
        steps.extend(narrow.iter().chain(&wide).map(Tuned::scan));
        if let Some(tuned) = narrow.filter(|tuned| tuned.wgmma) {
            steps.extend(fitting(false, 2, 1).iter().map(Tuned::scan));
            if !per_channel {
                steps.extend(fitting(false, 2, 3).iter().map(Tuned::scan));
                steps.extend((1..=SWEEP_HEADS).map(|heads| tuned.sweep(heads)));
            }
        }
        if let Some(tuned) = fitting(true, 2, 2).filter(|_| !per_channel) {
            steps.extend([tuned.scan(), tuned.refine()]);
        }
    }
    steps.into_iter().map(|step| step.kernel)
}
