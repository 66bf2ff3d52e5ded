//! The address of a tensor's storage, under candle's lock.

use std::cell::RefCell;

use candle_core::{CpuStorage, InplaceOp1, Layout, Result, Storage, Tensor, bail};

/// What runs while a storage is locked. It is given the address of the storage's first element.
pub(crate) type Body<'b> = &'b mut dyn FnMut(*mut u8) -> Result<()>;

/// Equal for tensors that share a storage. candle takes several locks in the order of this number.
pub(crate) fn key(tensor: &Tensor) -> usize {
    std::ptr::from_ref::<Storage>(&tensor.storage_and_layout().0).addr()
}

/// Evaluates `$action` on the elements in `$storage`, whichever of our types they have.
macro_rules! on_elements {
    ($kind:ident, $storage:expr, $elements:ident => $action:expr) => {
        match $storage {
            $kind::F32($elements) => $action,
            $kind::BF16($elements) => $action,
            $kind::F16($elements) => $action,
            $kind::U8($elements) => $action,
            $kind::U32($elements) => $action,
            $kind::I32($elements) => $action,
            $kind::I64($elements) => $action,
            _ => bail!("chunkwise cannot use a storage of this type"),
        }
    };
}

/// Runs `body` while nothing can write the storage.
pub(crate) fn reading(tensor: &Tensor, body: Body<'_>) -> Result<()> {
    match &*tensor.storage_and_layout().0 {
        Storage::Cpu(storage) => {
            body(on_elements!(CpuStorage, storage, x => x.as_ptr().cast_mut().cast()))
        }
        #[cfg(feature = "cuda")]
        Storage::Cuda(storage) => cuda::reading(storage, body),
        _ => bail!("chunkwise cannot use a storage on {:?}", tensor.device().location()),
    }
}

/// Runs `body` while nothing else can use the storage. candle's refusals start with `name`.
pub(crate) fn writing(name: &'static str, tensor: &Tensor, body: Body<'_>) -> Result<()> {
    tensor.inplace_op1(&Writing { name, body: RefCell::new(body) })
}

/// An operation in place is the only way to candle's exclusive lock.
struct Writing<'b> {
    name: &'static str,
    body: RefCell<Body<'b>>,
}

impl InplaceOp1 for Writing<'_> {
    fn name(&self) -> &'static str {
        self.name
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> Result<()> {
        self.body.borrow_mut()(on_elements!(CpuStorage, storage, x => x.as_mut_ptr().cast()))
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(&self, storage: &mut candle_core::CudaStorage, _: &Layout) -> Result<()> {
        cuda::writing(storage, *self.body.borrow_mut())
    }
}

/// cudarc orders streams by an event that it records when a pointer's guard is dropped. So each
/// guard is kept until the body has queued its work.
#[cfg(feature = "cuda")]
mod cuda {
    use std::ptr::with_exposed_provenance_mut;

    use candle_core::cuda::CudaStorageSlice;
    use candle_core::cuda::cudarc::driver::{DevicePtr, DevicePtrMut};
    use candle_core::{CudaStorage, Result, bail};

    use super::Body;

    pub fn reading(storage: &CudaStorage, body: Body<'_>) -> Result<()> {
        let stream = storage.device.cuda_stream();
        let (address, _guard) =
            on_elements!(CudaStorageSlice, &storage.slice, x => x.device_ptr(&stream));
        body(with_exposed_provenance_mut(address as usize))
    }

    pub fn writing(storage: &mut CudaStorage, body: Body<'_>) -> Result<()> {
        let stream = storage.device.cuda_stream();
        let (address, _guard) =
            on_elements!(CudaStorageSlice, &mut storage.slice, x => x.device_ptr_mut(&stream));
        body(with_exposed_provenance_mut(address as usize))
    }
}
