//! The kernels that work on tiles of 16-bit values: their compile-time options, and the choice among those.

use chunkwise_core::attention::{AttentionBackwardProblem, AttentionInputs};
use chunkwise_core::{DType, Strided};

use super::kernels::Step;
use super::params::{Params, RECORD_BYTES, TILE_BYTES, TILE_COLUMNS};
use crate::heuristics::backward::{sweep_pays, widest_scan};
use crate::{Arch, Facts, Kernel};

pub(super) const GRADIENTS_NAME: &str = "attention_backward";
pub(super) const SWEEP_NAME: &str = "attention_backward_sweep";
/// The channels of one task of `gradients.cu`.
pub(super) const SLICE_CHANNELS: usize = 2 * TILE_COLUMNS;
const WARPGROUP: usize = 128;
/// The most blocks in a cluster of `sweep.cu`.
const SWEEP_HEADS: usize = 4;

/// Whether these kernels can read a `[B, T, heads, dim]` tensor as `dtype`.
pub(super) fn is_readable(tensor: &Strided, dtype: DType) -> bool {
    tensor.dtype() == dtype && tensor.has_aligned_runs(3, 16)
}

/// Whether a gradient is wanted in a tensor that they cannot write. They write whole 16-byte vectors.
pub(super) fn is_unfit(tensor: Option<Strided>, dtype: DType) -> bool {
    let has_whole_vectors = |x: &Strided| (x.shape()[3] * dtype.size()).is_multiple_of(16);
    tensor.is_some_and(|x| !is_readable(&x, dtype) || !has_whole_vectors(&x))
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Tiled {
    per_channel: bool,
    /// Whether `refine.cu` runs, for the gradient of a fixed decay.
    pub refines: bool,
    /// Whether `keys.cu` finishes dq and dk, since no block sees all of a key head or can write them.
    pub splits_keys: bool,
    /// Whether `sweep.cu` stands in for the forward scan and `gradients.cu`.
    pub sweeps: bool,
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

impl Tiled {
    /// `None` where these kernels are too coarse, or do not fit the GPU.
    pub fn choose(problem: &AttentionBackwardProblem, facts: Facts) -> Option<Self> {
        let (inputs, gradients) = (&problem.inputs.forward, &problem.gradients);
        let refines = gradients.log_decay.is_some_and(|x| x.shape().len() == 1);
        if inputs.v.dtype() != DType::BF16 {
            return None;
        }
        let per_channel = inputs.decay.is_some_and(|decay| decay.per_channel);
        let key_tiles = inputs.key_dim.next_multiple_of(SLICE_CHANNELS) / TILE_COLUMNS;
        let widest = widest_scan(inputs, inputs.value_dim.div_ceil(TILE_COLUMNS), facts);
        let tiled = Self::fitting(per_channel, refines, key_tiles, widest, facts)?;
        let splits_keys = inputs.key_dim > SLICE_CHANNELS
            || (per_channel && inputs.value_heads > inputs.key_heads)
            || [gradients.q, gradients.k].iter().any(|&x| is_unfit(x, inputs.v.dtype()));
        let sweeps = !splits_keys && !refines && tiled.prefers_sweep(inputs, facts);
        Some(Self { splits_keys, sweeps, ..tiled })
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
        Some(Self {
            per_channel,
            refines,
            splits_keys: false,
            sweeps: false,
            wgmma,
            room,
            key_tiles,
            scan,
        })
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
        let kernel =
            Kernel::new::<Params>(GRADIENTS_NAME, "attention/backward/gradients/gradients.cu")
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
    fn prefers_sweep(&self, inputs: &AttentionInputs, facts: Facts) -> bool {
        let has_two_tiles = |columns: usize| columns.div_ceil(TILE_COLUMNS) == 2;
        self.wgmma
            && !self.per_channel
            && has_two_tiles(inputs.key_dim)
            && has_two_tiles(inputs.value_dim)
            && inputs.value_heads <= SWEEP_HEADS.min(facts.largest_cluster()) * inputs.key_heads
            && sweep_pays(inputs, facts)
    }

    pub fn sweep(&self, heads: usize) -> Step {
        let kernel = Kernel::new::<Params>(SWEEP_NAME, "attention/backward/sweep/sweep.cu")
            .int("kKeyTiles", self.key_tiles)
            .int("kHeads", heads);
        self.step(kernel, 2, self.room)
    }
}

pub(super) fn samples(arch: Arch) -> Vec<Step> {
    let mut steps = Vec::new();
    let facts = Facts::typical(arch);
    for per_channel in [false, true] {
        let fitting =
            |refines, tiles, widest| Tiled::fitting(per_channel, refines, tiles, widest, facts);
        let [narrow, wide] = [2, 4].map(|tiles| fitting(false, tiles, 2));
        steps.extend(narrow.iter().flat_map(|tuned| [tuned.prepare(), tuned.gradients()]));
        steps.extend(narrow.iter().chain(&wide).map(Tiled::scan));
        if let Some(tuned) = narrow.filter(|tuned| tuned.wgmma) {
            steps.extend(fitting(false, 2, 1).iter().map(Tiled::scan));
            if !per_channel {
                steps.extend(fitting(false, 2, 3).iter().map(Tiled::scan));
                steps.extend((1..=SWEEP_HEADS).map(|heads| tuned.sweep(heads)));
            }
        }
        if let Some(tuned) = fitting(true, 2, 2).filter(|_| !per_channel) {
            steps.extend([tuned.scan(), tuned.refine()]);
        }
    }
    steps
}
