//! The kernel that copies rows, and scales, sums or masks them on the way.

use chunkwise_core::attention::AttentionInputs;
use chunkwise_core::{Result, Strided};

use crate::attention::params::ProblemParam;
use crate::params::TensorParam;
use crate::{Cuda, Kernel, Launch};

const THREADS: usize = 128;

#[repr(C)]
struct Params {
    problem: ProblemParam,
    tensors: [TensorParam<5>; 3],
    positions: usize,
    part_stride: usize,
    parts: u32,
    heads: u32,
    columns: u32,
    updates: u32,
    kept_update: i32,
    scales: bool,
    aligned: bool,
    copies: bool,
}

pub(super) fn kernel() -> Kernel {
    Kernel::new::<Params>("attention_rewrite_rows", "attention/rewrite/rows.cu")
        .int("kThreads", THREADS)
}

/// A copy between tensors `[B, T, heads, columns]`, which may have an axis of updates too. A source
/// without one serves every update. Padding gets 0.
pub(in crate::attention) struct Rows {
    source: Strided,
    target: Strided,
    /// How many parts of the source are summed, and the stride between them.
    parts: [usize; 2],
    /// Whether to multiply by dt.
    pub(super) scales: bool,
    /// What is multiplied by the skip, and added.
    pub(super) addend: Option<Strided>,
    /// Whether every update but the last gets 0.
    pub(super) only_last: bool,
}

impl Rows {
    pub(super) fn copying(source: Strided, target: Strided) -> Self {
        Self { source, target, parts: [1, 0], scales: false, addend: None, only_last: false }
    }

    /// Sums over the fifth axis of `parts`.
    pub fn summing(parts: Strided, target: Strided) -> Result<Self> {
        let copy = Self::copying(parts.narrow(4, 0, 1)?, target);
        Ok(Self { parts: [parts.shape()[4], parts.strides()[4]], ..copy })
    }

    /// Writes the padding alone.
    pub fn zeroing_padding(target: Strided) -> Self {
        Self { parts: [0, 0], ..Self::copying(target, target) }
    }

    /// # Safety
    /// All tensors are alive and have the tokens of `inputs`. The target is writable, and is either the
    /// source itself or overlaps nothing.
    pub unsafe fn run(self, cuda: &Cuda<'_>, inputs: &AttentionInputs) -> Result<()> {
        let (sizes, [parts, part_stride]) = (self.target.shape(), self.parts);
        let tensors = [Some(self.source), self.addend, Some(self.target)];
        let (positions, updates) = (sizes[0] * sizes[1], sizes.get(4).map_or(1, |&n| n));
        let aligned = (sizes[3] | part_stride).is_multiple_of(8)
            && tensors.iter().flatten().all(|tensor| tensor.has_aligned_runs(3, 16));
        let is_changed = parts > 1 || self.scales || self.addend.is_some();
        let dtype = self.target.dtype();
        let params = Params {
            problem: ProblemParam::new(cuda, inputs, None),
            tensors: tensors.each_ref().map(TensorParam::new),
            positions,
            part_stride,
            parts: parts as u32,
            heads: sizes[2] as u32,
            columns: sizes[3] as u32,
            updates: updates as u32,
            kept_update: if self.only_last { updates as i32 - 1 } else { -1 },
            scales: self.scales,
            aligned,
            copies: aligned && !is_changed && dtype == self.source.dtype() && dtype.size() == 2,
        };
        let launch = Launch::new(positions, THREADS as u32, 0).early(cuda.gpu.facts());
        // SAFETY: the caller's contract, and the kernel bounds the offsets and slots.
        unsafe { cuda.launch(&kernel(), &launch, &params) }
    }
}
