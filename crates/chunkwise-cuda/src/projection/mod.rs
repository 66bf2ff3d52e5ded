//! The interleaved projection on the GPU. Every kernel reads its operands where they lie.

mod operands;
mod stream;
mod wgmma;

use chunkwise_core::projection::{ProjectionInputs, ProjectionProblem};
use chunkwise_core::{Backend, DType, Plan, Report, Result};

use self::operands::{Operands, is_vectorized};
use self::stream::Streaming;
use self::wgmma::Tiling;
use crate::heuristics::projection::{SCALAR_STREAM_TOKENS, STREAM_TOKENS};
use crate::{Arch, Cuda, Facts, Kernel, Launch};

const HALVES: [DType; 2] = [DType::BF16, DType::F16];
const MMA_SHARED_BYTES: usize = 99 * 1024;
const SCALAR_SHARED_BYTES: usize = 16 * (132 + 68) * size_of::<f32>();

/// Whether the projection has its best kernels for tensors of this type, all with aligned rows.
pub fn projection_is_tuned(dtype: DType, width: usize) -> bool {
    HALVES.contains(&dtype) && width > 0 && width.is_multiple_of(wgmma::MIN_STRIP_ROWS)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Method {
    Stream(Streaming),
    Wgmma(Tiling),
    Mma { aligned: bool },
    ScalarStream,
    ScalarTiles,
}

impl Method {
    /// The best one, and whether it is tuned for these inputs on this GPU.
    fn choose(inputs: &ProjectionInputs, facts: Facts) -> (Self, bool) {
        let dtype = inputs.x.dtype();
        let halves = HALVES.contains(&dtype) && inputs.weight.dtype() == dtype;
        let aligned = halves && is_vectorized(&inputs.x) && is_vectorized(&inputs.weight);
        let tiling = aligned.then(|| Tiling::new(inputs, facts)).flatten();
        let tiles_win = inputs.tokens > STREAM_TOKENS
            && tiling.is_some_and(|tiling| 2 * tiling.blocks() > facts.sm_count as usize);
        if aligned
            && !tiles_win
            && let Some(streaming) = Streaming::new(inputs.tokens)
        {
            (Self::Stream(streaming), true)
        } else if let Some(tiling) = tiling {
            (Self::Wgmma(tiling), true)
        } else if inputs.tokens <= if halves { STREAM_TOKENS } else { SCALAR_STREAM_TOKENS } {
            (Self::ScalarStream, false)
        } else if halves {
            (Self::Mma { aligned }, aligned && !facts.uses_wgmma())
        } else {
            (Self::ScalarTiles, false)
        }
    }

    fn kernel(self, dtype: DType) -> Kernel {
        let plain = Kernel::new::<Operands>;
        match self {
            Self::Stream(streaming) => streaming.kernel(dtype),
            Self::Wgmma(tiling) => tiling.tile.kernel(dtype),
            Self::Mma { aligned } => {
                let kernel = plain("projection_mma", "projection/mma.cu")
                    .alias("Element", dtype)
                    .flag("kVectorized", aligned)
                    .int("kSharedBytes", MMA_SHARED_BYTES);
                if aligned { kernel } else { kernel.untuned() }
            }
            Self::ScalarStream => {
                plain("projection_scalar_stream", "projection/scalar_stream.cu").untuned()
            }
            Self::ScalarTiles => plain("projection_scalar_tiles", "projection/scalar_tiles.cu")
                .int("kSharedBytes", SCALAR_SHARED_BYTES)
                .untuned(),
        }
    }
}

/// Every kernel that can serve an `x` of this type.
pub(crate) fn kernels(dtype: DType, arch: Arch) -> Vec<Kernel> {
    let mut kernels = [Method::ScalarStream, Method::ScalarTiles].map(|m| m.kernel(dtype)).to_vec();
    if HALVES.contains(&dtype) {
        kernels.extend([true, false].map(|aligned| Method::Mma { aligned }.kernel(dtype)));
        kernels.extend(stream::VARIANTS.map(|variant| variant.kernel(dtype)));
        if arch == Arch::HOPPER {
            kernels.extend(wgmma::TILES.map(|tile| tile.kernel(dtype)));
        }
    }
    kernels
}

pub(crate) fn catalogue(arch: Arch) -> Vec<Kernel> {
    let [mut all, mut more] = HALVES.map(|dtype| kernels(dtype, arch));
    more.retain(|kernel| !all.contains(kernel));
    all.append(&mut more);
    all
}

struct ProjectionPlan<'g> {
    cuda: Cuda<'g>,
    method: Method,
    tuned: bool,
    kernel: Kernel,
}

impl Backend<ProjectionProblem> for Cuda<'_> {
    fn plan<'s>(self, problem: &ProjectionProblem) -> Result<Box<dyn Plan<ProjectionProblem> + 's>>
    where
        Self: 's,
    {
        let (method, tuned) = Method::choose(&problem.inputs, self.gpu.facts());
        let kernel = method.kernel(problem.inputs.x.dtype());
        Ok(Box::new(ProjectionPlan { cuda: self, method, tuned, kernel }))
    }
}

impl Plan<ProjectionProblem> for ProjectionPlan<'_> {
    fn report(&self) -> Report {
        Report::new(self.kernel.name, self.tuned)
    }

    fn scratch_bytes(&self) -> usize {
        0
    }

    unsafe fn run(&self, problem: &ProjectionProblem, _: *mut u8) -> Result<()> {
        let Self { cuda, kernel, .. } = self;
        if problem.out.is_empty() {
            return Ok(());
        }
        let (tokens, columns) = (problem.inputs.tokens, problem.inputs.columns());
        let tiled = |[tile_tokens, tile_columns]: [usize; 2], threads, shared_bytes: usize| {
            let tiles = tokens.div_ceil(tile_tokens) * columns.div_ceil(tile_columns);
            let launch = Launch::new(tiles, threads, shared_bytes as u32);
            // SAFETY: validation proved the shapes, and that `out` overlaps nothing.
            unsafe { cuda.launch(kernel, &launch, &Operands::from(problem)) }
        };
        match self.method {
            // SAFETY: the caller's contract, and `choose` saw this problem.
            Method::Stream(streaming) => unsafe { streaming.run(*cuda, kernel, problem) },
            // SAFETY: as above.
            Method::Wgmma(tiling) => unsafe { tiling.run(*cuda, kernel, problem) },
            Method::Mma { .. } => tiled([128, 128], 128, MMA_SHARED_BYTES),
            Method::ScalarStream => tiled([4, 16], 128, 0),
            Method::ScalarTiles => tiled([128, 64], 256, SCALAR_SHARED_BYTES),
        }
    }
}
