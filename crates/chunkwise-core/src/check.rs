//! The checks that every operation's validation is made of.

use std::ops::RangeInclusive;

use crate::overlap::{byte_range, intersect, overlap, overlaps_itself};
use crate::{DType, Device, Error, Result, Strided};

/// A tensor argument and its name, or `None` where the caller left it out.
pub type Named<'t> = (&'static str, Option<&'t Strided>);

/// The sizes of a tensor that must have `N` axes, which `axes` spells out as in `[B, T, D]`.
pub fn sizes<const N: usize>(
    name: &'static str,
    tensor: &Strided,
    axes: &str,
) -> Result<[usize; N]> {
    tensor.shape().try_into().map_err(|_| Error::shape(name, axes, tensor.shape()))
}

/// Requires exactly the shape `expected`, which `axes` spells out as in `[B, T, D]`.
pub fn shape(name: &'static str, tensor: &Strided, axes: &str, expected: &[usize]) -> Result<()> {
    if tensor.shape() == expected {
        return Ok(());
    }
    Err(Error::shape(name, format!("{axes} = {expected:?}"), tensor.shape()))
}

/// Requires one of the `allowed` types.
pub fn dtype(name: &'static str, tensor: &Strided, allowed: &[DType]) -> Result<()> {
    one_of(name, tensor.dtype(), allowed)
}

fn one_of(name: &'static str, actual: DType, allowed: &[DType]) -> Result<()> {
    if allowed.contains(&actual) {
        return Ok(());
    }
    let expected = allowed.iter().map(DType::to_string).collect::<Vec<_>>().join(" or ");
    Err(Error::Type { name, expected, actual })
}

/// Requires f32, bf16 or f16.
pub(crate) fn float(name: &'static str, tensor: &Strided) -> Result<()> {
    float_type(name, tensor.dtype())
}

/// As [`float`], for an argument that is a type.
pub(crate) fn float_type(name: &'static str, dtype: DType) -> Result<()> {
    one_of(name, dtype, &[DType::F32, DType::BF16, DType::F16])
}

/// Requires i32 or i64.
pub(crate) fn index(name: &'static str, tensor: &Strided) -> Result<()> {
    dtype(name, tensor, &[DType::I32, DType::I64])
}

/// Requires every given tensor to be on `expected`.
pub fn on_device(expected: Device, tensors: &[Named<'_>]) -> Result<()> {
    given(tensors).try_for_each(|(name, tensor)| match tensor.device() {
        actual if actual == expected => Ok(()),
        actual => Err(Error::Device { name, expected, actual }),
    })
}

/// Requires every given tensor to be floating, and on `device`.
pub(crate) fn floats_on(device: Device, tensors: &[Named<'_>]) -> Result<()> {
    given(tensors).try_for_each(|(name, tensor)| float(name, tensor))?;
    on_device(device, tensors)
}

/// Requires a floating tensor of the shape `expected`, which `axes` spells out.
pub(crate) fn shaped_float(
    name: &'static str,
    tensor: &Strided,
    axes: &str,
    expected: &[usize],
) -> Result<()> {
    float(name, tensor)?;
    shape(name, tensor, axes, expected)
}

/// Requires a size in `range`.
pub(crate) fn within(name: &'static str, size: usize, range: RangeInclusive<usize>) -> Result<()> {
    if range.contains(&size) {
        return Ok(());
    }
    Err(Error::value(name, format!("from {} to {}", range.start(), range.end()), size))
}

/// Requires a number that is neither infinite nor NaN.
pub(crate) fn finite(name: &'static str, value: f32) -> Result<()> {
    if value.is_finite() { Ok(()) } else { Err(Error::value(name, "finite", value)) }
}

/// Requires a finite number that is 0 or more.
pub(crate) fn not_negative(name: &'static str, value: f32) -> Result<()> {
    finite(name, value)?;
    if value >= 0.0 { Ok(()) } else { Err(Error::value(name, "0 or more", value)) }
}

/// Requires that no `written` tensor overlaps itself, another written one, or one that is `read`.
pub fn disjoint(written: &[Named<'_>], read: &[Named<'_>]) -> Result<()> {
    // Most pairs are told apart by their ranges, so each is found once.
    let all = given(written).chain(given(read));
    let mut ranged = Vec::with_capacity(written.len() + read.len());
    ranged.extend(all.map(|(name, tensor)| (name, tensor, byte_range(tensor))));
    for (position, (name, tensor)) in given(written).enumerate() {
        if overlaps_itself(tensor) {
            return Err(Error::Overlap { name, other: "itself".to_owned() });
        }
        let range = &ranged[position].2;
        let mut near = ranged[position + 1..].iter().filter(|other| intersect(range, &other.2));
        if let Some((other, ..)) = near.find(|other| overlap(tensor, other.1)) {
            return Err(Error::Overlap { name, other: format!("`{other}`") });
        }
    }
    Ok(())
}

fn given<'t>(tensors: &[Named<'t>]) -> impl Iterator<Item = (&'static str, &'t Strided)> {
    tensors.iter().filter_map(|&(name, tensor)| Some((name, tensor?)))
}
