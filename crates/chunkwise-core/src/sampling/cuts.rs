//! Top-k and top-p, which both operations share.

use super::{PerRow, RowValues};
use crate::check::Named;
use crate::layout::tensors;
use crate::{Device, Error, Result};

/// The validated top-k and top-p. A kernel checks the values that lie on a GPU.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Cuts {
    /// Below 2^63. It is off at 0, and from the length of a row on.
    pub top_k: RowValues<u64>,
    /// From 0 to 1, where it is off.
    pub top_p: RowValues<f32>,
}

impl Cuts {
    pub(super) fn new(
        top_k: PerRow<'_, u64>,
        top_p: PerRow<'_, f32>,
        [rows, vocab]: [usize; 2],
        device: Device,
    ) -> Result<Self> {
        let mut top_k = RowValues::whole("top_k", top_k, rows, device)?;
        if top_k.number >= vocab as u64 {
            top_k.number = 0;
        }
        if top_k.tensor.is_some() && device == Device::Cpu {
            // SAFETY: the view is borrowed, in host memory, of an index type and `rows` long.
            let mut all = (0..rows).map(|row| (row, unsafe { top_k.at(row) } as i64));
            if let Some((row, value)) = all.find(|&(_, value)| value < 0) {
                return Err(Error::value("top_k", "0 or more", format!("{value} in row {row}")));
            }
        }
        Ok(Self { top_k, top_p: RowValues::share("top_p", top_p, rows, device)? })
    }

    /// Whether the call alone shows that neither cuts any row.
    pub fn are_off(&self) -> bool {
        let Self { top_k, top_p } = self;
        top_k.tensor.is_none() && top_k.number == 0 && top_p.tensor.is_none() && top_p.number == 1.0
    }

    pub(super) fn tensors(&self) -> [Named<'_>; 2] {
        [("top_k", self.top_k.tensor.as_ref()), ("top_p", self.top_p.tensor.as_ref())]
    }
}

tensors!(Cuts: top_k, top_p);
