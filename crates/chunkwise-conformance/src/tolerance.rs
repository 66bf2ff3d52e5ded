//! The one table of tolerances, and the comparisons.

use chunkwise_core::DType;
use chunkwise_reference::Deviation;

use crate::Array;

/// The most relative L2 error of a result. One element may be off by four times that share of the
/// largest expected magnitude.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub struct Tolerance(f64);

impl Tolerance {
    /// Equal values.
    pub const EXACT: Self = Self(0.0);

    /// Attention with one key throughout, in a 16-bit type. A chunk's 64 writes then nearly cancel,
    /// and the roundings that tensor cores need of them do not.
    pub const REPEATED_KEY: Self = Self(3e-2);

    /// A result that is computed in f32 and rounded once to `dtype`.
    pub fn one_rounding(dtype: DType) -> Self {
        Self::by_type(dtype, [3e-6, 5e-4, 3e-3])
    }

    /// A gradient that is computed in f32 and rounded once to `dtype`.
    pub fn gradient(dtype: DType) -> Self {
        Self(2.0 * Self::one_rounding(dtype).0)
    }

    /// Attention's output and state, where `dtype` is the coarsest of q, k, v and the result.
    pub fn attention(dtype: DType) -> Self {
        Self::by_type(dtype, [3e-5, 1e-3, 8e-3])
    }

    /// A gradient of attention whose output gets `forward`. One that is `summed` over all tokens is a
    /// few numbers, each made of terms that mostly cancel.
    pub fn attention_gradient(forward: Self, summed: bool) -> Self {
        Self(forward.0 * if summed { 6.0 } else { 2.0 })
    }

    /// Of the gradients of k, v and beta over runs of nearly equal tokens, or of the `decay`'s. Each is
    /// then a difference of sums over the rest of the run, which tensor cores take rounded.
    pub fn over_runs(self, decay: bool) -> Self {
        Self(self.0 * if decay { 5.0 } else { 2.0 })
    }

    fn by_type(dtype: DType, [single, half, brain]: [f64; 3]) -> Self {
        Self(match dtype {
            DType::F32 => single,
            DType::F16 => half,
            DType::BF16 => brain,
            _ => 0.0,
        })
    }

    /// The wider of two.
    pub fn or(self, other: Self) -> Self {
        Self(self.0.max(other.0))
    }
}

/// Requires `actual` to be finite and within `tolerance` of `expected`.
#[track_caller]
pub fn assert_close(name: &str, actual: &Array, expected: &Array, tolerance: Tolerance) {
    assert_sums_close(name, actual, expected, None, tolerance);
}

/// The same for sums that may cancel. The tolerance is a share of the size of their `terms` where that
/// is the larger.
#[track_caller]
pub fn assert_sums_close(
    name: &str,
    actual: &Array,
    expected: &Array,
    terms: Option<&Array>,
    Tolerance(most): Tolerance,
) {
    assert_eq!(actual.shape(), expected.shape(), "shape of {name}");
    let terms = terms.map_or(&[][..], Array::values);
    let Deviation { relative, worst } =
        Deviation::against_terms(actual.values(), expected.values(), terms);
    if relative <= most && worst <= 4.0 * most {
        return;
    }
    let errors = actual.values().iter().zip(expected.values()).map(|(a, e)| (a - e).abs());
    let (position, _) = errors.enumerate().max_by(|a, b| a.1.total_cmp(&b.1)).expect("not empty");
    panic!(
        "{name}: relative error {relative:.2e} and worst element {worst:.2e}, where {most:.0e} is \
         allowed; {}",
        describe(position, actual, expected)
    );
}

/// Requires equal bits, except that any NaN equals any other.
#[track_caller]
pub fn assert_same_bits(name: &str, actual: &Array, expected: &Array) {
    assert_eq!(actual.shape(), expected.shape(), "shape of {name}");
    let differ = |(a, e): (&f64, &f64)| a.to_bits() != e.to_bits() && !(a.is_nan() && e.is_nan());
    if let Some(position) = actual.values().iter().zip(expected.values()).position(differ) {
        panic!("{name}: the bits differ; {}", describe(position, actual, expected));
    }
}

fn describe(position: usize, actual: &Array, expected: &Array) -> String {
    let (mut index, mut rest) = (actual.shape().to_vec(), position);
    for size in index.iter_mut().rev() {
        (*size, rest) = (rest % *size, rest / *size);
    }
    let (actual, expected) = (actual.values()[position], expected.values()[position]);
    format!("{index:?} is {actual:e} and should be {expected:e}")
}
