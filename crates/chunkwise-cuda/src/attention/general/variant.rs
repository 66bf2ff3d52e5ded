//! The compile-time options of the general kernel, and the choice among them.

use chunkwise_core::DType;

use crate::Kernel;
use crate::attention::params::ProblemParam;
use crate::attention::schedule::ScheduleParam;
use crate::heuristics::general::{MANY_PREPARE_WARPS, PREPARE_WARPS};

pub(super) const NAME: &str = "attention_general";
pub(super) const CHUNK_LEN: usize = 16;
const STATE_WARPS: usize = 4;
/// The most that `Scheduler` takes.
const SCHEDULER_BYTES: usize = 192;

/// What K is padded to, and the widest slice of the state that then fits the state warps'
/// registers.
const SIZES: [(usize, usize); 4] = [(64, 128), (96, 192), (128, 128), (256, 64)];
/// Slices are multiples of this: one block of columns for each state warp.
const NARROWEST_SLICE: usize = 16 * STATE_WARPS;

/// The host mirror of `Params` in `kernels/attention/sm80/layout.cuh`.
#[repr(C)]
pub(super) struct Params {
    pub problem: ProblemParam,
    pub schedule: ScheduleParam,
    pub out_is_vectorized: bool,
}

/// The padded size of one block's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Slice {
    pub key_dim: usize,
    pub columns: usize,
}

impl Slice {
    /// Each slice repeats the prepare warps' work, so there are as few slices as possible. But if
    /// the narrowest slices of all `states` fit the GPU in one wave, those finish sooner.
    pub fn new(key_dim: usize, columns: usize, states: usize, sm_count: usize) -> Self {
        let fits = SIZES.into_iter().find(|size| key_dim <= size.0);
        let (key_dim, widest) = fits.expect("validation bounds K");
        let most = columns.div_ceil(NARROWEST_SLICE);
        let spread = states.saturating_mul(most) <= sm_count;
        let slices = if spread { most } else { columns.div_ceil(widest) };
        Self { key_dim, columns: columns.div_ceil(slices).next_multiple_of(NARROWEST_SLICE) }
    }
}

/// One compiled form of the kernel.
#[derive(Clone, Copy, Debug)]
pub(super) struct Variant {
    pub input: DType,
    /// The type of q and k, which is that or f32.
    pub keys: DType,
    /// The type of the decay, if that is per channel.
    pub channel_decay: Option<DType>,
    pub delta_rule: bool,
    /// Whether it applies Mamba-2's options.
    pub mamba: bool,
    pub updates: usize,
    pub slice: Slice,
    /// The most shared memory that it may use.
    pub room: usize,
}

impl Variant {
    /// The size of `Stage`.
    fn stage_bytes(&self) -> usize {
        let tile = |columns: usize, dtype: DType| CHUNK_LEN * (columns * dtype.size() + 16);
        let Slice { key_dim, columns } = self.slice;
        let channels = self.channel_decay.map_or(0, |dtype| tile(key_dim, dtype) + 4 * key_dim);
        let (matrices, factors) = (2 * 4 * CHUNK_LEN * CHUNK_LEN, 256);
        2 * tile(key_dim, self.keys) + tile(columns, self.input) + channels + matrices + factors
    }

    /// The shared memory of one prepare warp: its stages and its `WarpMeta`.
    fn prepare_warp_bytes(&self, depth: usize) -> usize {
        depth * self.stage_bytes() + 4 * (4 * CHUNK_LEN + self.slice.key_dim) + 16
    }

    fn prepare_warps(&self) -> usize {
        let fitting = |depth| (self.room - SCHEDULER_BYTES) / self.prepare_warp_bytes(depth);
        // Only this small a state leaves registers for more warps.
        let is_narrow = self.slice.columns == NARROWEST_SLICE && self.slice.key_dim <= 128;
        if is_narrow
            && self.delta_rule
            && self.channel_decay.is_none()
            && fitting(2) >= MANY_PREPARE_WARPS
        {
            return MANY_PREPARE_WARPS;
        }
        fitting(1).clamp(1, PREPARE_WARPS)
    }

    /// With a second stage, a prepare warp loads its next chunk while it works on one.
    fn depth(&self) -> usize {
        if self.prepare_warps() * self.prepare_warp_bytes(2) + SCHEDULER_BYTES <= self.room {
            2
        } else {
            1
        }
    }

    pub fn shared_bytes(&self) -> usize {
        self.prepare_warps() * self.prepare_warp_bytes(self.depth()) + SCHEDULER_BYTES
    }

    pub fn threads(&self) -> usize {
        32 * (STATE_WARPS + self.prepare_warps())
    }

    pub fn kernel(&self) -> Kernel {
        Kernel::new::<Params>(NAME, "attention/sm80/forward.cu")
            .alias("Input", self.input)
            .alias("Key", self.keys)
            .flag("kWgmma", false)
            .flag("kDeltaRule", self.delta_rule)
            .flag("kMamba", self.mamba)
            .int("kUpdates", self.updates)
            .flag("kPerChannel", self.channel_decay.is_some())
            .alias("Decay", self.channel_decay.unwrap_or(DType::F32))
            .int("kKeyDim", self.slice.key_dim)
            .int("kSliceColumns", self.slice.columns)
            .int("kChunkLen", CHUNK_LEN)
            .int("kStateWarps", STATE_WARPS)
            .int("kPrepareWarps", self.prepare_warps())
            .int("kDepth", self.depth())
            .int("kSharedBytes", self.shared_bytes())
    }

    /// A few of the variants, with every option and the largest of each size among them.
    pub fn samples(room: usize) -> impl Iterator<Item = Self> {
        use DType::{BF16, F16, F32};
        let plain = [
            ([BF16, F32], Some(F32), false, SIZES[0]),
            ([BF16; 2], None, true, SIZES[1]),
            ([BF16; 2], Some(BF16), true, SIZES[2]),
            ([BF16; 2], Some(F16), true, SIZES[3]),
            ([F16, F32], None, true, SIZES[2]),
        ]
        .map(|([input, keys], channel_decay, delta_rule, (key_dim, columns))| Self {
            input,
            keys,
            channel_decay,
            delta_rule,
            mamba: false,
            updates: 1,
            slice: Slice { key_dim, columns },
            room,
        });
        let narrow = Self { slice: Slice { key_dim: 128, columns: NARROWEST_SLICE }, ..plain[1] };
        let mamba = Self { delta_rule: false, mamba: true, ..narrow };
        plain.into_iter().chain([mamba, Self { updates: 3, ..narrow }])
    }
}
