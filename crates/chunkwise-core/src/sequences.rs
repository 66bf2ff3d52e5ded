//! How a `[B, T, ...]` tensor divides into sequences.

use std::ops::Range;

use crate::layout::tensors;
use crate::{BadIndex, Device, Error, Result, Strided, View, check};

/// The sequences of a call: one per batch row, or packed into a single row by offsets.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sequences {
    /// B.
    pub batch: usize,
    /// T.
    pub tokens: usize,
    /// N.
    pub count: usize,
    /// `cu_seqlens`, `[N + 1]`. In host memory they start at 0, never fall, and end at T or
    /// before. In GPU memory kernels clamp them, and report those that break this rule.
    pub offsets: Option<Strided>,
}

/// Where one sequence lies.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Span {
    /// Its batch row.
    pub row: usize,
    /// Its tokens in that row.
    pub tokens: Range<usize>,
}

impl Sequences {
    /// Validates the packing of a `[batch, tokens, ...]` tensor on `device`.
    pub fn new(
        batch: usize,
        tokens: usize,
        cu_seqlens: Option<View<'_>>,
        device: Device,
    ) -> Result<Self> {
        const NAME: &str = "cu_seqlens";
        let Some(offsets) = cu_seqlens.map(Strided::from) else {
            return Ok(Self { batch, tokens, count: batch, offsets: None });
        };
        check::index(NAME, &offsets)?;
        check::on_device(device, &[(NAME, Some(&offsets))])?;
        let [entries] = check::sizes(NAME, &offsets, "[N + 1]")?;
        if entries == 0 {
            return Err(Error::shape(NAME, "[N + 1]", offsets.shape()));
        }
        if batch != 1 {
            return Err(Error::value(NAME, "used with one batch row", format!("B = {batch}")));
        }
        if device == Device::Cpu {
            let mut allowed = 0..=0;
            for position in 0..entries {
                // SAFETY: the view is borrowed, on the host, of an index type and `entries` long.
                let offset = unsafe { offsets.read_index(&[position]) };
                if !allowed.contains(&offset) {
                    return Err(BadIndex::Offset { position, offset, tokens }.into());
                }
                allowed = offset..=tokens as i64;
            }
        }
        Ok(Self { batch, tokens, count: entries - 1, offsets: Some(offsets) })
    }

    /// Where `sequence` lies.
    ///
    /// # Safety
    /// The offsets, if any, are alive in host memory, and `sequence` is below the count.
    pub unsafe fn span(&self, sequence: usize) -> Span {
        let Some(offsets) = &self.offsets else {
            return Span { row: sequence, tokens: 0..self.tokens };
        };
        // SAFETY: the caller's contract, and there is one more offset than there are sequences.
        let [start, end] = [0, 1].map(|i| unsafe { offsets.read_index(&[sequence + i]) } as usize);
        Span { row: 0, tokens: start..end }
    }

    /// The tokens of row 0 that follow the last sequence. Their outputs are 0.
    ///
    /// # Safety
    /// The offsets, if any, are alive in host memory.
    pub unsafe fn padding(&self) -> Range<usize> {
        // SAFETY: the caller's contract, and there is one more offset than there are sequences.
        let last = |offsets: Strided| unsafe { offsets.read_index(&[self.count]) } as usize;
        self.offsets.map_or(self.tokens, last)..self.tokens
    }
}

tensors!(Sequences: offsets = "cu_seqlens");
