//! The product of a few tokens, as one pass over the weight.

use chunkwise_core::projection::ProjectionProblem;
use chunkwise_core::{DType, Result};

use super::operands::Operands;
use crate::{Cuda, Kernel, Launch};

const STRIP_COLUMNS: usize = 8;
const MAX_STRIPS: usize = 5;

/// A variant of the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Streaming {
    tokens: usize,
    threads: usize,
    /// The vectors of each row that a lane has in flight.
    depth: usize,
}

pub(super) const VARIANTS: [Streaming; 2] = [
    Streaming { tokens: 16, threads: 512, depth: 2 },
    Streaming { tokens: 32, threads: 256, depth: 4 },
];

#[repr(C)]
struct Params {
    operands: Operands,
    strips: i32,
}

impl Streaming {
    /// The smallest variant that takes that many tokens.
    pub fn new(tokens: usize) -> Option<Self> {
        VARIANTS.into_iter().find(|variant| tokens <= variant.tokens)
    }

    fn shared_bytes(self) -> usize {
        self.threads / 32 * self.tokens * MAX_STRIPS * STRIP_COLUMNS * size_of::<f32>()
    }

    pub fn kernel(self, dtype: DType) -> Kernel {
        Kernel::new::<Params>("projection_stream", "projection/stream.cu")
            .alias("Element", dtype)
            .int("kTokens", self.tokens)
            .int("kThreads", self.threads)
            .int("kDepth", self.depth)
            .int("kMaxStrips", MAX_STRIPS)
            .int("kSharedBytes", self.shared_bytes())
    }

    /// # Safety
    /// As for [`chunkwise_core::Plan::run`]. The variant and the kernel were made for this problem,
    /// whose output is not empty and whose operands are in vectors.
    pub unsafe fn run(
        self,
        cuda: Cuda<'_>,
        kernel: &Kernel,
        problem: &ProjectionProblem,
    ) -> Result<()> {
        // The fewest waves of blocks, each as full as can be.
        let all = problem.inputs.columns().div_ceil(STRIP_COLUMNS);
        let each = all.div_ceil(cuda.gpu.facts().sm_count as usize);
        let strips = each.div_ceil(each.div_ceil(MAX_STRIPS));
        let launch =
            Launch::new(all.div_ceil(strips), self.threads as u32, self.shared_bytes() as u32);
        let params = Params { operands: problem.into(), strips: strips as i32 };
        // SAFETY: the caller's contract.
        unsafe { cuda.launch(kernel, &launch.early(cuda.gpu.facts()), &params) }
    }
}
