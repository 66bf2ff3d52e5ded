//! The product on Hopper: its tile shapes, and its tensor maps.

use chunkwise_core::projection::{ProjectionInputs, ProjectionProblem, TokenAxes};
use chunkwise_core::{DType, Result};

use super::operands::{Operands, is_vectorized};
use crate::heuristics::projection::step_cost;
use crate::{Cuda, Facts, Kernel, Launch, Swizzle, TensorMap, TensorMapAxis, TensorMapSpec};

const TILE_TOKENS: usize = 128;
const STEP_LEN: usize = 64;
const ROW_BYTES: usize = 2 * STEP_LEN;
const THREADS: u32 = 384;
/// Strips of the weight are whole repeats of the swizzle.
pub(super) const MIN_STRIP_ROWS: usize = 8;

/// The columns of a tile, and the stages of it that fit shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Tile {
    columns: usize,
    stages: usize,
}

pub(super) const TILES: [Tile; 4] = [
    Tile { columns: 256, stages: 4 },
    Tile { columns: 160, stages: 6 },
    Tile { columns: 128, stages: 6 },
    Tile { columns: 64, stages: 8 },
];

#[repr(C)]
struct Params {
    x_map: TensorMap,
    weight_map: TensorMap,
    operands: Operands,
    cluster: u32,
    strip_rows: u32,
    box_tokens: u32,
    heads: u32,
    tiles_down: u32,
    tiles_across: u32,
}

impl Tile {
    fn shared_bytes(self) -> usize {
        let stage = (TILE_TOKENS + self.columns) * ROW_BYTES + 2 * size_of::<u64>();
        (self.stages * stage + 2 * self.columns * size_of::<f32>()).next_multiple_of(1024)
    }

    pub fn kernel(self, dtype: DType) -> Kernel {
        Kernel::new::<Params>("projection_wgmma", "projection/wgmma.cu")
            .alias("Element", dtype)
            .flag("kWgmma", true)
            .int("kTileColumns", self.columns)
            .int("kStages", self.stages)
            .int("kSharedBytes", self.shared_bytes())
    }
}

/// How one product is cut up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Tiling {
    pub tile: Tile,
    cluster: usize,
    /// A cluster's tiles, along tokens and along columns.
    down: usize,
    across: usize,
    clusters: usize,
}

impl Tiling {
    /// The quickest tiling of 16-bit operands, unless the GPU or TMA cannot serve them.
    pub fn new(inputs: &ProjectionInputs, facts: Facts) -> Option<Self> {
        let (x, weight) = (&inputs.x, &inputs.weight);
        let addressable = is_vectorized(x)
            && is_vectorized(weight)
            && inputs.width.is_multiple_of(MIN_STRIP_ROWS)
            && matches!(TokenAxes::of(x).axes(), [(_, 1..)])
            && weight.strides()[1] > 0
            && inputs.tokens.max(inputs.columns()).max(inputs.inner) < 1 << 30
            && inputs.tokens * inputs.columns() < 1 << 40
            && x.span_bytes().max(weight.span_bytes()) < 1 << 40;
        let able = facts.uses_wgmma() && facts.largest_cluster() >= 2 && addressable;
        able.then(|| Self::quickest(inputs.tokens, inputs.columns(), facts.sm_count as usize))
    }

    fn quickest(tokens: usize, columns: usize, sm_count: usize) -> Self {
        let with = |cluster: usize, tile: Tile| {
            let (down, across) =
                (tokens.div_ceil(cluster * TILE_TOKENS), columns.div_ceil(tile.columns));
            let clusters = (down * across).min((sm_count / cluster).max(1));
            Self { tile, cluster, down, across, clusters }
        };
        let sizes = 1..=tokens.div_ceil(TILE_TOKENS).clamp(1, 2);
        let all = sizes.flat_map(|cluster| TILES.map(|tile| with(cluster, tile)));
        all.min_by_key(Self::cost).expect("there are tiles")
    }

    pub fn blocks(&self) -> usize {
        self.clusters * self.cluster
    }

    /// Waves times the cost of a step.
    fn cost(&self) -> usize {
        let rows = TILE_TOKENS + self.tile.columns / self.cluster;
        (self.down * self.across).div_ceil(self.clusters.max(1))
            * step_cost(self.tile.columns, rows)
    }

    /// # Safety
    /// As for [`chunkwise_core::Plan::run`], and the tiling and the kernel were made for this problem.
    pub unsafe fn run(
        &self,
        cuda: Cuda<'_>,
        kernel: &Kernel,
        problem: &ProjectionProblem,
    ) -> Result<()> {
        let ProjectionInputs { x, weight, tokens, inner, heads, width, .. } = problem.inputs;
        // A strip lies in one head and in one tile, and each block of a cluster has one to load.
        let twos = (width | self.tile.columns).trailing_zeros();
        let strip_rows = (1 << twos).min(self.tile.columns / self.cluster);
        let axis = |size, stride: usize, box_size| TensorMapAxis {
            size,
            stride_bytes: 2 * stride,
            box_size,
        };
        let map = |data, axes: &[TensorMapAxis]| {
            cuda.gpu.tensor_map(&TensorMapSpec {
                data,
                dtype: x.dtype(),
                axes,
                swizzle: Swizzle::Bytes128,
            })
        };
        let summed = axis(inner, 1, STEP_LEN);
        let token_axis = axis(tokens, TokenAxes::of(&x).offset(1), tokens.min(TILE_TOKENS));
        let head_stride = if heads > 1 { weight.strides()[0] } else { weight.strides()[1] };
        let weight_axes =
            [summed, axis(width, weight.strides()[1], strip_rows), axis(heads, head_stride, 1)];
        let params = Params {
            x_map: map(x.data(), &[summed, token_axis])?,
            weight_map: map(weight.data(), &weight_axes)?,
            operands: problem.into(),
            cluster: self.cluster as u32,
            strip_rows: strip_rows as u32,
            box_tokens: token_axis.box_size as u32,
            heads: heads as u32,
            tiles_down: self.down as u32,
            tiles_across: self.across as u32,
        };
        let launch = Launch::new(self.blocks(), THREADS, self.tile.shared_bytes() as u32);
        // SAFETY: the caller's contract; the maps describe the problem's own tensors.
        unsafe { cuda.launch(kernel, &Launch { cluster: self.cluster as u32, ..launch }, &params) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choice(tokens: usize, columns: usize, sm_count: usize) -> (usize, usize) {
        let tiling = Tiling::quickest(tokens, columns, sm_count);
        (tiling.tile.columns, tiling.cluster)
    }

    #[test]
    fn tiles_grow_with_the_tokens_as_measured_on_an_h100() {
        let choices = [128, 256, 512, 1024, 16384].map(|tokens| choice(tokens, 5120, 132));
        assert_eq!(choices, [(64, 1), (128, 2), (160, 2), (160, 2), (256, 2)]);
    }

    /// The emulated cases count on these to reach every variant.
    #[test]
    fn a_tile_that_makes_one_full_wave_is_chosen() {
        for Tile { columns, .. } in TILES {
            assert_eq!(choice(100, 2 * columns, 2), (columns, 1));
            assert_eq!(choice(200, columns, 2), (columns, 2));
        }
    }
}
