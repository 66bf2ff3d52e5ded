//! Packing by an id for each token.

use super::{ConvOptions, LeadingId};
use crate::layout::tensors;
use crate::{Error, Result, Strided, check};

/// A validated `seq_idx`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct TokenIds {
    /// `[1 or B, T - skipped]`, with stride 0 on the first axis in the former case. Never empty.
    pub values: Strided,
    /// The number of tokens in front of `values`.
    pub skipped: usize,
    /// Their id, or `None` for the first one in `values`.
    pub leading: Option<i64>,
    /// Whether a token with a negative id has output 0.
    pub negative_pads: bool,
}

impl TokenIds {
    pub(super) fn new(options: &ConvOptions<'_>, x: &Strided) -> Result<Option<Self>> {
        const NAME: &str = "seq_idx";
        let Some(values) = options.seq_idx.map(Strided::from) else { return Ok(None) };
        if options.cu_seqlens.is_some() {
            return Err(Error::value(NAME, "left out when `cu_seqlens` is given", "both"));
        }
        check::index(NAME, &values)?;
        check::on_device(x.device(), &[(NAME, Some(&values))])?;
        let (batch, tokens) = (x.shape()[0], x.shape()[1]);
        let (least, axes) = match options.leading_id {
            Some(_) => (tokens.min(1), "[1 or B, 1 to T]"),
            None => (tokens, "[1 or B, T]"),
        };
        let [rows, len] = check::sizes(NAME, &values, axes)?;
        if ![1, batch].contains(&rows) || !(least..=tokens).contains(&len) {
            let expected = format!("{axes} with B = {batch} and T = {tokens}");
            return Err(Error::shape(NAME, expected, values.shape()));
        }
        let leading = match options.leading_id {
            Some(LeadingId::Fixed(id)) => Some(id),
            _ => None,
        };
        let negative_pads = options.negative_ids_pad;
        let ids = Self { values, skipped: tokens - len, leading, negative_pads };
        Ok((!values.is_empty()).then_some(ids))
    }

    /// The id of a token.
    ///
    /// # Safety
    /// The ids are alive in host memory, `row` is below B, and `token` is below T.
    #[inline]
    pub unsafe fn at(&self, row: usize, token: usize) -> i64 {
        match self.leading {
            Some(id) if token < self.skipped => id,
            // SAFETY: the caller's contract, and `values` is not empty.
            _ => unsafe { self.values.read_index(&[row, token.saturating_sub(self.skipped)]) },
        }
    }

    /// Whether a state that is stored after that many tokens of a row keeps the input at `position`.
    /// Those of the starting state are negative. It keeps what has the id of its last token, unless
    /// that is padding.
    ///
    /// # Safety
    /// The ids are alive in host memory, `row` is below B, and `position < after <= T`.
    #[inline]
    pub unsafe fn keeps(&self, row: usize, position: isize, after: usize) -> bool {
        let Some(last) = after.checked_sub(1) else { return true };
        // SAFETY: the caller's contract.
        let [own, last] = [position.max(0) as usize, last].map(|x| unsafe { self.at(row, x) });
        own == last && !(self.negative_pads && own < 0)
    }
}

tensors!(TokenIds: values = "seq_idx");
