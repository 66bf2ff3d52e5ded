//! The kernels that work on tiles of 16-bit values: their compile-time options, and the choice among those.

use chunkwise_core::attention::{AttentionBackwardProblem, AttentionInputs, MAX_VALUE_DIM};
use chunkwise_core::{DType, Strided};

use super::kernels::Step;
use super::params::{Params, RECORD_BYTES, TILE_BYTES, TILE_COLUMNS};
use crate::heuristics::backward::widest_scan;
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
    input: DType,
    per_channel: bool,
    /// Whether q and k are f32, and `prepare.cu` rounds them.
    pub rounds_keys: bool,
    /// Whether `refine.cu` runs, for the gradient of a fixed decay.
    pub refines: bool,
    /// Whether `keys.cu` finishes dq and dk, since no block sees all of a key head or can write them.
    pub splits_keys: bool,
    /// Whether `sweep.cu` stands in for the forward scan and `gradients.cu`.
    pub sweeps: bool,
    /// The rows of k that share a row of q, of its gradient and of the output's gradient.
    pub updates: usize,
    wgmma: bool,
    /// The most shared memory that a block may use.
    room: usize,
    /// What the scans pad K to, in tiles.
    key_tiles: usize,
    value_tiles: usize,
    scan: ScanShape,
}

#[derive(Clone, Copy, Debug)]
struct ScanShape {
    /// The consumer warpgroups, each of which has one tile of value columns.
    warpgroups: usize,
    stages: usize,
    /// Whether the warps of an extra warpgroup do the copies.
    has_producers: bool,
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

impl Tiled {
    /// `None` where these kernels are too coarse, or do not fit the GPU.
    pub fn choose(problem: &AttentionBackwardProblem, facts: Facts) -> Option<Self> {
        let (inputs, gradients) = (&problem.inputs.forward, &problem.gradients);
        let (input, keys) = (inputs.v.dtype(), [&inputs.q, &inputs.k]);
        let per_channel = inputs.decay.is_some_and(|decay| decay.per_channel);
        // A decay per channel needs the range of bf16 in its operands, and bf16 keys may have it.
        let needs_range = per_channel || keys.iter().any(|x| x.dtype() == DType::BF16);
        if input == DType::F32 || (input == DType::F16 && needs_range) {
            return None;
        }
        let rounds_keys =
            keys.iter().all(|x| is_readable(x, DType::F32)) && inputs.key_dim % 8 == 0;
        let is_writable =
            |x: Option<Strided>| !is_unfit(x, input) || (rounds_keys && !is_unfit(x, DType::F32));
        let tiled = Self {
            input,
            rounds_keys,
            refines: gradients.log_decay.is_some_and(|x| x.shape().len() == 1),
            splits_keys: inputs.key_dim > SLICE_CHANNELS
                || (per_channel && inputs.value_heads > inputs.key_heads)
                || !is_writable(gradients.q)
                || !is_writable(gradients.k),
            key_tiles: inputs.key_dim.next_multiple_of(SLICE_CHANNELS) / TILE_COLUMNS,
            ..Self::usual(per_channel, facts)
        };
        let value_tiles = inputs.value_dim.div_ceil(TILE_COLUMNS);
        let sweeps = tiled.wgmma
            && !(per_channel || tiled.splits_keys || tiled.refines)
            && inputs.key_dim > TILE_COLUMNS
            && value_tiles <= 2
            && inputs.value_heads <= SWEEP_HEADS.min(facts.largest_cluster()) * inputs.key_heads;
        let tiled = Self { sweeps, value_tiles, ..tiled };
        tiled.with_scans(widest_scan(inputs, value_tiles, tiled.can_fuse(), facts))
    }

    /// For bf16 and K up to 128, with the smallest scans.
    fn usual(per_channel: bool, facts: Facts) -> Self {
        Self {
            input: DType::BF16,
            per_channel,
            rounds_keys: false,
            refines: false,
            splits_keys: false,
            sweeps: false,
            updates: 1,
            wgmma: facts.uses_wgmma(),
            room: facts.shared_bytes as usize,
            key_tiles: 2,
            value_tiles: 2,
            scan: ScanShape { warpgroups: 1, stages: 1, has_producers: false },
        }
    }

    /// With the best scans that fit, of up to `widest` warpgroups.
    fn with_scans(self, widest: usize) -> Option<Self> {
        let allows = |shape: &ScanShape| match shape {
            ScanShape { has_producers: true, warpgroups, .. } => {
                self.wgmma && !self.refines && self.key_tiles * warpgroups <= 4
            }
            // Only this variant leaves registers for a third warpgroup.
            ScanShape { warpgroups: 3, .. } => self.wgmma && self.key_tiles == 2 && !self.refines,
            _ => true,
        };
        (SCAN_SHAPES.into_iter())
            .map(|(warpgroups, stages, has_producers)| ScanShape {
                warpgroups,
                stages,
                has_producers,
            })
            .filter(|shape| shape.warpgroups <= widest && allows(shape))
            .map(|scan| Self { scan, ..self })
            .find(|tiled| tiled.scan_bytes() <= self.room)
    }

    /// The size of the scans' `Shared`.
    fn scan_bytes(&self) -> usize {
        let ScanShape { warpgroups, stages, .. } = self.scan;
        let stage = (2 + usize::from(self.per_channel)) * self.key_tiles + warpgroups + 3;
        let store_tiles = usize::from(self.wgmma) * (4 / self.key_tiles) * warpgroups;
        let factors = 1152 + if self.per_channel { 256 * self.key_tiles } else { 0 };
        (stages * stage + store_tiles) * TILE_BYTES
            + (stages * factors + 256).next_multiple_of(1024)
    }

    /// Whether `updates` may be above 1.
    pub fn takes_updates(&self) -> bool {
        self.sweeps && !self.rounds_keys && !self.is_scaled()
    }

    pub fn with_updates(self, updates: usize) -> Self {
        assert!(updates == 1 || self.takes_updates());
        Self { updates, ..self }
    }

    /// Whether operands are kept in units, which `units.cu` chooses.
    pub fn is_scaled(&self) -> bool {
        self.input == DType::F16
    }

    fn step(&self, kernel: Kernel, threads: usize, shared_bytes: usize) -> Step {
        let kernel = kernel.alias("Input", self.input).flag("kPerChannel", self.per_channel);
        let kernel = kernel.flag("kWgmma", self.wgmma).int("kRecordBytes", RECORD_BYTES);
        let kernel = kernel.int("kUpdates", self.updates).int("kSharedBytes", shared_bytes);
        Step::new(kernel, threads, shared_bytes)
    }

    /// The most value heads that share a block of `prepare.cu`, and its products of q and k.
    fn prepared_heads(&self) -> usize {
        if self.per_channel { 1 } else { 4 }
    }

    pub fn prepare(&self) -> Step {
        let bytes = if self.per_channel { 7 } else { 4 } * TILE_BYTES + (15 << 10);
        // A decay per channel needs more registers, and still more for the operands of `mma.sync`.
        let resident = match (self.per_channel, self.wgmma) {
            (true, false) => 2,
            (true, true) => 3,
            (false, true) if !self.rounds_keys => 4,
            // With four blocks it spills for sm_100.
            (false, _) => 3,
        };
        let name = "attention_backward_prepare";
        let kernel = Kernel::new::<Params>(name, "attention/backward/prepare/prepare.cu")
            .flag("kRoundsKeys", self.rounds_keys)
            .int("kHeads", self.prepared_heads())
            .int("kResidentBlocks", (self.room / bytes).min(resident));
        self.step(kernel, WARPGROUP, bytes)
    }

    pub fn prepare_blocks(&self, inputs: &AttentionInputs, slots: usize) -> usize {
        let group = inputs.value_heads / inputs.key_heads;
        slots * inputs.key_heads * group.div_ceil(self.prepared_heads())
    }

    pub fn units(&self) -> Step {
        let name = "attention_backward_units";
        self.step(
            Kernel::new::<Params>(name, "attention/backward/prepare/units.cu"),
            2 * WARPGROUP,
            32,
        )
    }

    pub fn scan(&self) -> Step {
        let ScanShape { warpgroups, stages, has_producers } = self.scan;
        let kernel =
            Kernel::new::<Params>("attention_backward_scan", "attention/backward/scan/scan.cu")
                .int("kKeyTiles", self.key_tiles)
                .int("kGroups", warpgroups)
                .int("kStages", stages)
                .flag("kHasProducers", has_producers)
                .flag("kKeepsLowParts", self.refines);
        let copying = if has_producers { 32 } else { warpgroups.min(2) * WARPGROUP };
        let step = self.step(kernel, copying, self.scan_bytes());
        // Narrow blocks are bound by their SMs' bandwidth. They are slower if they start on whichever SMs
        // become free first: by a quarter on an H100, for 32 heads and 32768 tokens.
        let follows = warpgroups > 1;
        Step { threads: (warpgroups + usize::from(has_producers)) * WARPGROUP, follows, ..step }
    }

    /// Whether `fused_scan.cu` can stand in for `prepare.cu` and the reverse scan.
    pub fn can_fuse(&self) -> bool {
        self.sweeps && self.value_tiles == 2 && self.updates == 1
    }

    pub fn fused_scan(&self) -> Step {
        let name = "attention_backward_fused_scan";
        let kernel = Kernel::new::<Params>(name, "attention/backward/fused_scan/fused_scan.cu")
            .int("kKeyTiles", self.key_tiles);
        Step { threads: 4 * WARPGROUP, ..self.step(kernel, 32, self.room) }
    }

    /// The blocks of one scan of one sequence.
    pub fn blocks_per_scan(&self, inputs: &AttentionInputs) -> usize {
        inputs.value_heads * inputs.value_dim.div_ceil(self.scan.warpgroups * TILE_COLUMNS)
    }

    pub fn gradients(&self) -> Step {
        let (stage, keys) = (7, if self.per_channel { 10 } else { 6 });
        let bytes = |tiles: usize| tiles * TILE_BYTES + (8 << 10);
        let (stages, shared_bytes) = match bytes(2 * stage + keys) {
            both if both <= self.room => (2, both),
            _ => (1, bytes(stage.max(keys))),
        };
        let kernel =
            Kernel::new::<Params>(GRADIENTS_NAME, "attention/backward/gradients/gradients.cu")
                .flag("kRoundsKeys", self.rounds_keys)
                .int("kMaxValueDim", MAX_VALUE_DIM)
                .int("kStages", stages);
        self.step(kernel, 2 * WARPGROUP, shared_bytes)
    }

    pub fn refine(&self) -> Step {
        let name = "attention_backward_refine";
        self.step(
            Kernel::new::<Params>(name, "attention/backward/gradients/refine.cu"),
            WARPGROUP,
            16,
        )
    }

    /// The rows and columns of a stored state, as in `StoredState` of `common/record.cuh`.
    pub fn state_shape(&self, inputs: &AttentionInputs) -> [usize; 2] {
        let [rows, columns] = if self.wgmma { [1, 8] } else { [TILE_COLUMNS; 2] };
        [inputs.value_dim.next_multiple_of(rows), inputs.key_dim.next_multiple_of(columns)]
    }

    pub fn uses_tma(&self) -> bool {
        self.wgmma
    }

    pub fn sweep(&self, heads: usize) -> Step {
        let kernel = Kernel::new::<Params>(SWEEP_NAME, "attention/backward/sweep/sweep.cu")
            .int("kKeyTiles", self.key_tiles)
            .int("kValueTiles", self.value_tiles)
            .flag("kRoundsKeys", self.rounds_keys)
            .int("kHeads", heads);
        Step { threads: 3 * WARPGROUP, ..self.step(kernel, WARPGROUP, self.room) }
    }
}

pub(super) fn samples(arch: Arch) -> Vec<Step> {
    let [heads, channels] = [false, true].map(|x| Tiled::usual(x, Facts::typical(arch)));
    let f16 = Tiled { input: DType::F16, rounds_keys: true, ..heads };
    let mut steps = vec![f16.units(), heads.refine()];
    steps.extend([heads, channels, f16].iter().flat_map(|x| [x.prepare(), x.gradients()]));
    let mut scans =
        vec![(heads, 2), (channels, 2), (f16, 2), (Tiled { refines: true, ..heads }, 2)];
    scans.extend([heads, channels].map(|x| (Tiled { key_tiles: 4, ..x }, 2)));
    if heads.wgmma {
        scans.extend([(heads, 1), (channels, 1), (heads, 3)]);
        steps.extend((1..=SWEEP_HEADS).map(|group| heads.sweep(group)).chain([f16.sweep(2)]));
        steps.extend([heads.fused_scan(), f16.fused_scan()]);
        let product = Tiled { value_tiles: 1, updates: 3, ..heads };
        steps.extend([product.prepare(), product.sweep(1), Tiled { updates: 2, ..heads }.sweep(2)]);
        scans.push((product, 1));
    }
    steps.extend(scans.into_iter().filter_map(|(x, widest)| Some(x.with_scans(widest)?.scan())));
    steps
}
