//! Borrowed tensors.

use std::marker::PhantomData;

use crate::{DType, Device, Element, Error, Result, Strided, TensorSpec};

/// A borrowed tensor with any strides, which a call reads.
#[derive(Clone, Copy, Debug)]
pub struct View<'a>(Strided, PhantomData<&'a [u8]>);

/// A borrowed tensor with any strides, which a call writes.
#[derive(Debug)]
pub struct ViewMut<'a>(Strided, PhantomData<&'a mut [u8]>);

fn over_slice<T: Element>(data: *mut [T], shape: &[usize], strides: &[usize]) -> Result<Strided> {
    let tensor = Strided::new(data.cast(), T::DTYPE, Device::Cpu, shape, strides)?;
    let needed = tensor.span_bytes() / size_of::<T>();
    if needed > data.len() {
        let expected = format!("{needed} elements or more for {tensor:?}");
        return Err(Error::value("data", expected, data.len()));
    }
    Ok(tensor)
}

fn over_whole_slice<T: Element>(data: *mut [T], shape: &[usize]) -> Result<Strided> {
    let tensor = TensorSpec::contiguous(shape, T::DTYPE, Device::Cpu).at(data.cast())?;
    if tensor.len() != data.len() {
        let expected = format!("{} elements for shape {shape:?}", tensor.len());
        return Err(Error::value("data", expected, data.len()));
    }
    Ok(tensor)
}

impl<'a> View<'a> {
    /// Views a whole slice as a tensor whose last axis is the fastest.
    pub fn new<T: Element>(data: &'a [T], shape: &[usize]) -> Result<Self> {
        Ok(Self(over_whole_slice(std::ptr::from_ref(data).cast_mut(), shape)?, PhantomData))
    }

    /// Views part of a slice. Strides count elements, and may be 0.
    pub fn strided<T: Element>(data: &'a [T], shape: &[usize], strides: &[usize]) -> Result<Self> {
        Ok(Self(over_slice(std::ptr::from_ref(data).cast_mut(), shape, strides)?, PhantomData))
    }

    /// Views memory that someone else owns, on any device. Strides count elements.
    ///
    /// # Safety
    /// Every element is initialised memory of `device`. It stays so, and nobody writes it, for
    /// `'a` and until the GPU has finished the calls that were given this view.
    pub unsafe fn from_raw_parts(
        data: *const u8,
        dtype: DType,
        device: Device,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        Ok(Self(Strided::new(data.cast_mut(), dtype, device, shape, strides)?, PhantomData))
    }
}

impl<'a> ViewMut<'a> {
    /// Views a whole slice as a tensor whose last axis is the fastest.
    pub fn new<T: Element>(data: &'a mut [T], shape: &[usize]) -> Result<Self> {
        Ok(Self(over_whole_slice(data, shape)?, PhantomData))
    }

    /// Views part of a slice. Strides count elements.
    pub fn strided<T: Element>(
        data: &'a mut [T],
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        Ok(Self(over_slice(data, shape, strides)?, PhantomData))
    }

    /// Views memory that someone else owns, on any device. Strides count elements.
    ///
    /// # Safety
    /// Every element is writable memory of `device`. It stays so, and nobody else reads or writes
    /// it, for `'a` and until the GPU has finished the call that was given this view. Other
    /// arguments of that call may overlap it: the call is then refused.
    pub unsafe fn from_raw_parts(
        data: *mut u8,
        dtype: DType,
        device: Device,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        Ok(Self(Strided::new(data, dtype, device, shape, strides)?, PhantomData))
    }
}

macro_rules! shared_methods {
    ($view:ident) => {
        impl $view<'_> {
            /// The size of each axis.
            pub fn shape(&self) -> &[usize] {
                self.0.shape()
            }

            /// The step along each axis, in elements.
            pub fn strides(&self) -> &[usize] {
                self.0.strides()
            }

            /// The elements' type.
            pub fn dtype(&self) -> DType {
                self.0.dtype()
            }

            /// Where the elements are.
            pub fn device(&self) -> Device {
                self.0.device()
            }

            /// The same elements with two axes swapped.
            pub fn transpose(self, a: usize, b: usize) -> Result<Self> {
                Ok(Self(self.0.transpose(a, b)?, PhantomData))
            }

            /// The `len` positions from `start` along `axis`.
            pub fn narrow(self, axis: usize, start: usize, len: usize) -> Result<Self> {
                Ok(Self(self.0.narrow(axis, start, len)?, PhantomData))
            }

            /// The same elements with `axis` split in two, the slower one first.
            pub fn unflatten(self, axis: usize, sizes: [usize; 2]) -> Result<Self> {
                Ok(Self(self.0.unflatten(axis, sizes)?, PhantomData))
            }
        }

        impl From<$view<'_>> for Strided {
            fn from(view: $view<'_>) -> Self {
                view.0
            }
        }
    };
}

shared_methods!(View);
shared_methods!(ViewMut);
