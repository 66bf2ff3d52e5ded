//! An owned tensor, for callers who bring no tensor library.

use std::fmt;

use chunkwise_cuda::runtime::{DeviceBuffer, DeviceHandle};

use crate::{DType, Device, Element, Error, Result, TensorSpec, View, ViewMut};

/// A dense tensor on the CPU or a GPU. On a GPU, its copies are ordered with the default stream.
///
/// ```
/// use chunkwise::{Device, Tensor};
///
/// let x = Tensor::from_slice(&[1.0f32, 2.0, 3.0, 4.0], &[2, 2], Device::Cpu)?;
/// assert_eq!(x.view().shape(), [2, 2]);
/// assert_eq!(x.to_vec::<f32>()?, [1.0, 2.0, 3.0, 4.0]);
/// # Ok::<(), chunkwise::Error>(())
/// ```
pub struct Tensor {
    spec: TensorSpec,
    storage: Storage,
}

enum Storage {
    /// Words, so that every element type is aligned.
    Host(Vec<u64>),
    Cuda(DeviceBuffer),
}

impl Tensor {
    /// A tensor of zeros whose last axis is the fastest.
    pub fn zeros(shape: &[usize], dtype: DType, device: Device) -> Result<Self> {
        Self::allocate(TensorSpec::contiguous(shape, dtype, device))
    }

    /// A copy of `data` on `device`, with the last axis the fastest.
    pub fn from_slice<T: Element>(data: &[T], shape: &[usize], device: Device) -> Result<Self> {
        View::new(data, shape)?;
        let (mut tensor, bytes) =
            (Self::zeros(shape, T::DTYPE, device)?, bytemuck::cast_slice(data));
        match &mut tensor.storage {
            Storage::Host(words) => {
                bytemuck::cast_slice_mut(words)[..bytes.len()].copy_from_slice(bytes)
            }
            Storage::Cuda(buffer) => buffer.write(bytes)?,
        }
        Ok(tensor)
    }

    pub(crate) fn allocate(spec: TensorSpec) -> Result<Self> {
        spec.at(std::ptr::dangling_mut::<u64>().cast())?;
        let bytes = spec.bytes();
        let storage = match spec.device {
            Device::Cuda(ordinal) => {
                Storage::Cuda(DeviceBuffer::zeros(DeviceHandle::get(ordinal)?, bytes)?)
            }
            Device::Cpu => Storage::Host(
                bytemuck::allocation::try_zeroed_vec(bytes.div_ceil(size_of::<u64>()))
                    .map_err(|()| Error::Runtime(format!("cannot allocate {bytes} bytes")))?,
            ),
        };
        Ok(Self { spec, storage })
    }

    pub(crate) fn allocate_each<const N: usize>(
        specs: [Option<TensorSpec>; N],
    ) -> Result<[Option<Self>; N]> {
        let mut tensors = [const { None }; N];
        for (tensor, spec) in tensors.iter_mut().zip(specs) {
            *tensor = spec.map(Self::allocate).transpose()?;
        }
        Ok(tensors)
    }

    /// Its shape, strides, type and device.
    pub fn spec(&self) -> &TensorSpec {
        &self.spec
    }

    /// Its elements in the order in which they lie in memory. On a GPU this waits for the default
    /// stream.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        if T::DTYPE != self.spec.dtype {
            let expected = self.spec.dtype.to_string();
            return Err(Error::Type { name: "T", expected, actual: T::DTYPE });
        }
        let count = self.spec.bytes() / size_of::<T>();
        match &self.storage {
            Storage::Host(words) => Ok(bytemuck::cast_slice(words)[..count].to_vec()),
            Storage::Cuda(buffer) => {
                let mut values = vec![T::zeroed(); count];
                buffer.read(bytemuck::cast_slice_mut(&mut values))?;
                Ok(values)
            }
        }
    }

    /// All of it, to be read.
    pub fn view(&self) -> View<'_> {
        let data = match &self.storage {
            Storage::Host(words) => words.as_ptr().cast(),
            Storage::Cuda(buffer) => buffer.data().cast_const(),
        };
        let TensorSpec { shape, strides, dtype, device, .. } = &self.spec;
        // SAFETY: the storage holds the whole dense tensor and is borrowed. A GPU's buffer waits
        // for queued work before it is freed.
        unsafe { View::from_raw_parts(data, *dtype, *device, shape, strides) }
            .expect("`allocate` checked the layout")
    }

    /// All of it, to be written.
    pub fn view_mut(&mut self) -> ViewMut<'_> {
        let data = match &mut self.storage {
            Storage::Host(words) => words.as_mut_ptr().cast(),
            Storage::Cuda(buffer) => buffer.data(),
        };
        let TensorSpec { shape, strides, dtype, device, .. } = &self.spec;
        // SAFETY: as in `view`, and the borrow is exclusive.
        unsafe { ViewMut::from_raw_parts(data, *dtype, *device, shape, strides) }
            .expect("`allocate` checked the layout")
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Tensor").field(&self.spec).finish()
    }
}
