//! Copies of arguments whose layout a kernel cannot read in place.

use chunkwise_core::{Result, ScratchLayout, Strided, TensorSpec};

use crate::params::TensorParam;
use crate::{Cuda, Kernel, Launch};

const THREADS: u32 = 256;
const ALIGNMENT_BYTES: usize = 16;

#[repr(C)]
struct Params {
    source: TensorParam<4>,
    target: TensorParam<4>,
    size: [i64; 4],
}

pub(crate) fn kernel() -> Kernel {
    Kernel::new::<Params>("copy_strided", "common/copy.cu").untuned()
}

/// Where a kernel reads an argument.
pub(crate) enum Source {
    InPlace(Strided),
    Copied(AlignedCopy),
}

impl Source {
    /// The tensor itself if it is `usable`, and else a copy.
    pub fn new(tensor: Strided, usable: bool, scratch: &mut ScratchLayout) -> Self {
        if usable { Self::InPlace(tensor) } else { Self::Copied(AlignedCopy::new(tensor, scratch)) }
    }

    pub fn is_copied(&self) -> bool {
        matches!(self, Self::Copied(_))
    }

    /// Queues the copy, if there is one, and returns what to read.
    ///
    /// # Safety
    /// As for [`AlignedCopy::make`].
    pub unsafe fn get(&self, cuda: &Cuda<'_>, scratch: *mut u8) -> Result<Strided> {
        match self {
            Self::InPlace(tensor) => Ok(*tensor),
            // SAFETY: the caller's contract.
            Self::Copied(copy) => unsafe { copy.make(cuda, scratch) },
        }
    }
}

/// A copy in scratch memory of a 4-axis tensor of floats, in which every run along the last
/// axis is dense and starts on 16 bytes.
pub(crate) struct AlignedCopy {
    source: Strided,
    padded: TensorSpec,
    offset: usize,
}

impl AlignedCopy {
    pub fn new(source: Strided, scratch: &mut ScratchLayout) -> Self {
        let mut shape = source.shape().to_vec();
        shape[3] = shape[3].next_multiple_of(ALIGNMENT_BYTES / source.dtype().size());
        let padded = TensorSpec::contiguous(&shape, source.dtype(), source.device());
        Self { source, offset: scratch.reserve(padded.bytes()), padded }
    }

    /// Queues the copy, and returns where it will be.
    ///
    /// # Safety
    /// The source is alive, and `scratch` is the memory of the layout that `new` was given.
    pub unsafe fn make(&self, cuda: &Cuda<'_>, scratch: *mut u8) -> Result<Strided> {
        let size: [usize; 4] = std::array::from_fn(|axis| self.source.shape()[axis]);
        let target = self.padded.at(scratch.wrapping_add(self.offset))?.narrow(3, 0, size[3])?;
        let params = Params {
            source: TensorParam::new(&self.source),
            target: TensorParam::new(&target),
            size: size.map(|size| size as i64),
        };
        let runs = size[0] * size[1] * size[2];
        let launch = Launch::new(runs.div_ceil(THREADS as usize / 32), THREADS, 0);
        // SAFETY: the caller's contract, and both tensors have the shape `size`.
        unsafe { cuda.launch(&kernel(), &launch, &params)? };
        Ok(target)
    }
}
