//! Parameters that are one number, or one for each row.

use std::fmt::Display;

use crate::{Device, Error, Result, Strided, Tensors, View, check};

/// A parameter that is one number, or one for each row.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum PerRow<'a, T> {
    /// The same for all rows. A CUDA graph freezes it.
    Number(T),
    /// `[rows]`, or a single element that serves all rows. It is floating where `T` is, else i32 or
    /// i64, whose values are taken modulo 2^64.
    Tensor(View<'a>),
}

impl From<f32> for PerRow<'_, f32> {
    fn from(number: f32) -> Self {
        Self::Number(number)
    }
}

impl From<u64> for PerRow<'_, u64> {
    fn from(number: u64) -> Self {
        Self::Number(number)
    }
}

impl<'a, T> From<View<'a>> for PerRow<'a, T> {
    fn from(tensor: View<'a>) -> Self {
        Self::Tensor(tensor)
    }
}

/// A validated [`PerRow`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct RowValues<T> {
    /// Every row's value, unless there is a tensor.
    pub number: T,
    /// Always `[rows]`: a single element has stride 0.
    pub tensor: Option<Strided>,
    /// Whether the caller gave one value for all rows.
    pub shared: bool,
}

impl<T: Default> RowValues<T> {
    fn new(name: &'static str, given: PerRow<'_, T>, rows: usize, device: Device) -> Result<Self> {
        let given = match given {
            PerRow::Number(number) => return Ok(Self { number, tensor: None, shared: true }),
            PerRow::Tensor(view) => Strided::from(view),
        };
        check::on_device(device, &[(name, Some(&given))])?;
        let shared = matches!(given.shape(), [] | [1]);
        let tensor = if shared {
            Strided::new(given.data(), given.dtype(), device, &[rows], &[0])?
        } else {
            check::shape(name, &given, "[], [1] or [rows]", &[rows])?;
            given
        };
        Ok(Self { number: T::default(), tensor: Some(tensor), shared })
    }
}

impl RowValues<f32> {
    /// Values from 0 to `most`, which `range` spells out. Those on a GPU are left to the kernel.
    pub(super) fn bounded(
        name: &'static str,
        given: PerRow<'_, f32>,
        (most, range): (f32, &str),
        rows: usize,
        device: Device,
    ) -> Result<Self> {
        let values = Self::new(name, given, rows, device)?;
        let outside = |value: f32| !(0.0..=most).contains(&value);
        let refuse = |actual: &dyn Display| Err(Error::value(name, range, actual));
        let Some(tensor) = &values.tensor else {
            return if outside(values.number) { refuse(&values.number) } else { Ok(values) };
        };
        check::float(name, tensor)?;
        if device == Device::Cpu {
            // SAFETY: the view is borrowed, in host memory, floating and `rows` long.
            let mut all = (0..rows).map(|row| (row, unsafe { values.at(row) }));
            if let Some((row, value)) = all.find(|&(_, value)| outside(value)) {
                return refuse(&format_args!("{value} in row {row}"));
            }
        }
        Ok(values)
    }

    pub(super) fn share(
        name: &'static str,
        given: PerRow<'_, f32>,
        rows: usize,
        on: Device,
    ) -> Result<Self> {
        Self::bounded(name, given, (1.0, "from 0 to 1"), rows, on)
    }

    /// One row's value.
    ///
    /// # Safety
    /// The tensor, if any, is alive in host memory, and has that row.
    pub unsafe fn at(&self, row: usize) -> f32 {
        // SAFETY: the caller's contract; validation checked the type.
        self.tensor.map_or(self.number, |tensor| unsafe { tensor.read_float(&[row]) })
    }
}

impl RowValues<u64> {
    pub(super) fn whole(
        name: &'static str,
        given: PerRow<'_, u64>,
        rows: usize,
        on: Device,
    ) -> Result<Self> {
        let values = Self::new(name, given, rows, on)?;
        values.tensor.map_or(Ok(()), |tensor| check::index(name, &tensor))?;
        Ok(values)
    }

    /// One row's value.
    ///
    /// # Safety
    /// The tensor, if any, is alive in host memory, and has that row.
    pub unsafe fn at(&self, row: usize) -> u64 {
        // SAFETY: the caller's contract; validation checked the type.
        self.tensor.map_or(self.number, |tensor| unsafe { tensor.read_index(&[row]) } as u64)
    }
}

impl<T> Tensors for RowValues<T> {
    fn visit(&mut self, name: &'static str, visit: &mut dyn FnMut(&'static str, &mut Strided)) {
        self.tensor.visit(name, visit);
    }
}
