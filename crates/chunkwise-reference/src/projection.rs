//! The interleaved projection.

use std::ops::Range;

use crate::Array;

/// Multiplies `x`, `[..., in]`, by the `rows` of each of the `heads` of `weight`, which are `period`
/// rows long, and adds the same rows of `bias`.
pub fn interleaved_linear(
    x: &Array,
    weight: &Array,
    bias: Option<&Array>,
    rows: Range<usize>,
    period: usize,
    heads: Range<usize>,
) -> Array {
    let chosen: Vec<_> =
        heads.flat_map(|h| rows.clone().map(move |row| h * period + row)).collect();
    let leading = x.shape().len() - 1;
    Array::from_fn(&[&x.shape()[..leading], &[chosen.len()]].concat(), |index| {
        let row = chosen[index[leading]];
        let products = x.at(&index[..leading]).iter().zip(weight.at(&[row])).map(|(x, w)| x * w);
        products.sum::<f64>() + bias.map_or(0.0, |bias| bias[[row]])
    })
}
