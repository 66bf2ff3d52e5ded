//! Copies of arguments whose layout a kernel cannot read in place.

use chunkwise_core::{DType, Device, Result, ScratchLayout, Strided, TensorSpec};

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
    InPlace,
    Copied(AlignedCopy),
}

impl Source {
    /// The tensor itself if it is `usable`, and else a copy.
    pub fn new(tensor: Strided, usable: bool, scratch: &mut ScratchLayout) -> Self {
        if usable { Self::InPlace } else { Self::Copied(AlignedCopy::new(tensor, scratch)) }
    }

    pub fn is_copied(&self) -> bool {
        matches!(self, Self::Copied(_))
    }

    /// Queues the copy, if there is one, and returns what to read in place of `tensor`.
    ///
    /// # Safety
    /// As for [`AlignedCopy::make`].
    pub unsafe fn get(
        &self,
        cuda: &Cuda<'_>,
        tensor: &Strided,
        scratch: *mut u8,
    ) -> Result<Strided> {
        match self {
            Self::InPlace => Ok(*tensor),
            // SAFETY: the caller's contract.
            Self::Copied(copy) => unsafe { copy.make(cuda, tensor, scratch) },
        }
    }
}

/// Queues a copy between two 4-axis tensors of floats that have one shape.
///
/// # Safety
/// Both are alive, and `target` is writable and overlaps nothing.
pub(crate) unsafe fn copy(cuda: &Cuda<'_>, source: &Strided, target: &Strided) -> Result<()> {
    let size: [usize; 4] = std::array::from_fn(|axis| source.shape()[axis]);
    let params = Params {
        source: TensorParam::new(source),
        target: TensorParam::new(target),
        size: size.map(|size| size as i64),
    };
    let runs = size[0] * size[1] * size[2];
    let launch = Launch::new(runs.div_ceil(THREADS as usize / 32), THREADS, 0);
    // SAFETY: the caller's contract.
    unsafe { cuda.launch(&kernel(), &launch, &params) }
}

/// A 4-axis tensor in scratch memory, in which every run along the last axis is dense, starts on
/// 16 bytes and is padded to a multiple of them.
pub(crate) struct AlignedTensor {
    padded: TensorSpec,
    columns: usize,
    offset: usize,
}

impl AlignedTensor {
    pub fn new(shape: &[usize], dtype: DType, device: Device, scratch: &mut ScratchLayout) -> Self {
        let (mut shape, columns) = (shape.to_vec(), shape[3]);
        shape[3] = columns.next_multiple_of(ALIGNMENT_BYTES / dtype.size());
        let padded = TensorSpec::contiguous(&shape, dtype, device);
        Self { offset: scratch.reserve(padded.bytes()), padded, columns }
    }

    /// Where it lies, given the memory of the layout that `new` was given.
    pub fn at(&self, scratch: *mut u8) -> Result<Strided> {
        self.padded.at(scratch.wrapping_add(self.offset))?.narrow(3, 0, self.columns)
    }
}

/// A copy of a tensor of floats as an [`AlignedTensor`].
pub(crate) struct AlignedCopy {
    target: AlignedTensor,
}

impl AlignedCopy {
    pub fn new(source: Strided, scratch: &mut ScratchLayout) -> Self {
        Self::converted(source, source.dtype(), scratch)
    }

    pub fn converted(source: Strided, dtype: DType, scratch: &mut ScratchLayout) -> Self {
        Self { target: AlignedTensor::new(source.shape(), dtype, source.device(), scratch) }
    }

    /// Queues the copy, and returns where it will be.
    ///
    /// # Safety
    /// `source` is alive and has the layout of the tensor that `new` was given, and `scratch` is
    /// the memory of its scratch layout.
    pub unsafe fn make(
        &self,
        cuda: &Cuda<'_>,
        source: &Strided,
        scratch: *mut u8,
    ) -> Result<Strided> {
        let target = self.target.at(scratch)?;
        // SAFETY: the caller's contract.
        unsafe { copy(cuda, source, &target)? };
        Ok(target)
    }
}
