//! A tensor's address, type, shape and strides, with no claim on its memory.

use std::fmt;

use half::{bf16, f16};

use crate::{DType, Device, Error, Result};

/// A plan may depend on a tensor's address only modulo this many bytes.
pub const PLANNED_ALIGNMENT: usize = 16;

/// The most axes that a tensor can have.
pub const MAX_RANK: usize = 8;

/// The description of a tensor that problems and plans pass around. It borrows nothing, so
/// touching its memory is `unsafe`; a [`View`](crate::View) is the same with a lifetime.
///
/// Its element count and the byte offset of every element fit an `isize`. An axis of size 1 has
/// stride 0, whatever it was given.
#[derive(Clone, Copy, PartialEq)]
pub struct Strided {
    data: *mut u8,
    dtype: DType,
    device: Device,
    rank: usize,
    shape: [usize; MAX_RANK],
    strides: [usize; MAX_RANK],
}

// SAFETY: it is only a description; every access through it is `unsafe` and has its own contract.
unsafe impl Send for Strided {}
// SAFETY: as for `Send`.
unsafe impl Sync for Strided {}

impl Strided {
    /// Describes a tensor. Strides count elements.
    pub fn new(
        data: *mut u8,
        dtype: DType,
        device: Device,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        let rank = shape.len();
        if rank > MAX_RANK {
            return Err(Error::value("shape", format!("at most {MAX_RANK} axes long"), rank));
        }
        if strides.len() != rank {
            let expected = format!("one per axis of {shape:?}");
            return Err(Error::value("strides", expected, format!("{strides:?}")));
        }
        let mut tensor =
            Self { data, dtype, device, rank, shape: [1; MAX_RANK], strides: [0; MAX_RANK] };
        for (axis, (&size, &stride)) in shape.iter().zip(strides).enumerate() {
            tensor.shape[axis] = size;
            tensor.strides[axis] = if size > 1 { stride } else { 0 };
        }
        if !tensor.is_addressable() {
            let actual = format!("{shape:?} with strides {strides:?}");
            return Err(Error::value("shape", "small enough to address", actual));
        }
        if !tensor.is_empty() && (data.is_null() || !data.addr().is_multiple_of(dtype.size())) {
            let expected = format!("the address of a whole {dtype} element");
            return Err(Error::value("data", expected, format!("{data:p}")));
        }
        Ok(tensor)
    }

    fn is_addressable(&self) -> bool {
        let (mut count, mut span) = (1usize, 1usize);
        for (&size, &stride) in self.shape().iter().zip(self.strides()) {
            count = count.saturating_mul(size.max(1));
            span = span.saturating_add(size.saturating_sub(1).saturating_mul(stride));
        }
        count.max(span) <= isize::MAX as usize / self.dtype.size()
    }

    /// The address of the first element.
    #[inline]
    pub fn data(&self) -> *mut u8 {
        self.data
    }

    /// Keeps only as much of the address as a plan may depend on.
    pub(crate) fn forget_address(&mut self) {
        self.data = std::ptr::without_provenance_mut(self.data.addr() % PLANNED_ALIGNMENT);
    }

    /// The elements' type.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Where the elements are.
    #[inline]
    pub fn device(&self) -> Device {
        self.device
    }

    /// The size of each axis.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.shape[..self.rank]
    }

    /// The step along each axis, in elements.
    #[inline]
    pub fn strides(&self) -> &[usize] {
        &self.strides[..self.rank]
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.shape().iter().product()
    }

    /// Whether there are no elements.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.shape().contains(&0)
    }

    /// Whether neighbours along `axis` are neighbours in memory.
    #[inline]
    pub fn is_dense_along(&self, axis: usize) -> bool {
        self.shape[axis] <= 1 || self.strides[axis] == 1
    }

    /// Whether every run along `axis` is dense and starts on a multiple of `bytes`.
    pub fn has_aligned_runs(&self, axis: usize, bytes: usize) -> bool {
        let steps_well = |a: usize| (self.strides[a] * self.dtype.size()).is_multiple_of(bytes);
        self.is_dense_along(axis)
            && self.data.addr().is_multiple_of(bytes)
            && (0..self.rank).all(|a| a == axis || steps_well(a))
    }

    /// Bytes from the start of the first element to the end of the last.
    pub fn span_bytes(&self) -> usize {
        if self.is_empty() {
            return 0;
        }
        let axes = self.shape().iter().zip(self.strides());
        (1 + axes.map(|(size, stride)| (size - 1) * stride).sum::<usize>()) * self.dtype.size()
    }

    /// The address of the element at `index`. Missing trailing coordinates are 0.
    #[inline]
    pub fn address(&self, index: &[usize]) -> *mut u8 {
        let offset: usize = index.iter().zip(&self.strides).map(|(i, stride)| i * stride).sum();
        self.data.wrapping_add(offset * self.dtype.size())
    }

    /// Reads one element of an index tensor.
    ///
    /// # Safety
    /// The tensor is alive in host memory, holds i32 or i64, and `index` is inside it.
    #[inline]
    pub unsafe fn read_index(&self, index: &[usize]) -> i64 {
        let address = self.address(index);
        // SAFETY: the caller's contract; `new` checked the alignment.
        unsafe {
            match self.dtype {
                DType::I32 => address.cast::<i32>().read().into(),
                _ => address.cast::<i64>().read(),
            }
        }
    }

    /// Reads one element of a floating tensor.
    ///
    /// # Safety
    /// The tensor is alive in host memory, holds f32, bf16 or f16, and `index` is inside it.
    #[inline]
    pub unsafe fn read_float(&self, index: &[usize]) -> f32 {
        let address = self.address(index);
        // SAFETY: the caller's contract; `new` checked the alignment.
        unsafe {
            match self.dtype {
                DType::BF16 => address.cast::<bf16>().read().to_f32(),
                DType::F16 => address.cast::<f16>().read().to_f32(),
                _ => address.cast::<f32>().read(),
            }
        }
    }

    fn axis_size(&self, axis: usize) -> Result<usize> {
        let size = self.shape().get(axis).copied();
        size.ok_or_else(|| Error::value("axis", format!("below {}", self.rank), axis))
    }

    /// The same elements with two axes swapped.
    pub fn transpose(mut self, a: usize, b: usize) -> Result<Self> {
        self.axis_size(a.max(b))?;
        self.shape.swap(a, b);
        self.strides.swap(a, b);
        Ok(self)
    }

    /// The `len` positions from `start` along `axis`.
    pub fn narrow(mut self, axis: usize, start: usize, len: usize) -> Result<Self> {
        let size = self.axis_size(axis)?;
        if start > size || len > size - start {
            let expected = format!("a range inside the {size} positions of axis {axis}");
            return Err(Error::value("len", expected, format!("{len} from {start}")));
        }
        if len > 0 {
            self.data = self.data.wrapping_add(start * self.strides[axis] * self.dtype.size());
        }
        self.shape[axis] = len;
        if len <= 1 {
            self.strides[axis] = 0;
        }
        Ok(self)
    }

    /// The same elements with `axis` split in two, the slower one first.
    pub fn unflatten(self, axis: usize, [outer, inner]: [usize; 2]) -> Result<Self> {
        let size = self.axis_size(axis)?;
        if outer.checked_mul(inner) != Some(size) {
            let actual = format!("{outer} x {inner}");
            return Err(Error::value("sizes", format!("factors of {size}"), actual));
        }
        let stride = self.strides[axis];
        let (mut shape, mut strides) = (self.shape().to_vec(), self.strides().to_vec());
        shape.splice(axis..=axis, [outer, inner]);
        strides.splice(axis..=axis, [stride.saturating_mul(inner), stride]);
        Self::new(self.data, self.dtype, self.device, &shape, &strides)
    }

    /// The same elements with `axis` moved behind all others, or left out if its size is 1.
    pub(crate) fn move_to_end(mut self, axis: usize) -> Self {
        self.shape[axis..self.rank].rotate_left(1);
        self.strides[axis..self.rank].rotate_left(1);
        self.rank -= usize::from(self.shape[self.rank - 1] == 1);
        self
    }

    /// The same elements repeated `size` times along a new `axis`.
    ///
    /// # Panics
    /// If the tensor has [`MAX_RANK`] axes already, or fewer than `axis`.
    pub fn repeat_along_new_axis(mut self, axis: usize, size: usize) -> Self {
        self.shape.copy_within(axis..self.rank, axis + 1);
        self.strides.copy_within(axis..self.rank, axis + 1);
        (self.shape[axis], self.strides[axis]) = (size, 0);
        self.rank += 1;
        self
    }
}

impl fmt::Debug for Strided {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (shape, strides) = (self.shape(), self.strides());
        write!(f, "{}{shape:?} with strides {strides:?} on {}", self.dtype, self.device)
    }
}
