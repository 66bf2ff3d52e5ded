//! How far a result is from the reference's.

/// Two measures of error. Both are 0 for equal values, zeros and empty ones included, and infinite
/// if a value on either side is not finite.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Deviation {
    /// The L2 norm of the difference over that of the expected values.
    pub relative: f64,
    /// The largest difference over the largest expected magnitude.
    pub worst: f64,
}

impl Deviation {
    /// Compares two runs of the same length.
    pub fn between(actual: &[f64], expected: &[f64]) -> Self {
        Self::against_terms(actual, expected, &[])
    }

    /// The same for sums. Each measure is relative to the sizes of their `terms` where those are the
    /// larger.
    pub fn against_terms(actual: &[f64], expected: &[f64], terms: &[f64]) -> Self {
        assert_eq!(actual.len(), expected.len());
        if !actual.iter().chain(expected).all(|x| x.is_finite()) {
            return Self { relative: f64::INFINITY, worst: f64::INFINITY };
        }
        let add = |(squares, most): (f64, f64), x: f64| (squares + x * x, most.max(x.abs()));
        let error = actual.iter().zip(expected).map(|(a, e)| a - e).fold((0.0, 0.0), add);
        let [sums, terms] = [expected, terms].map(|x| x.iter().copied().fold((0.0, 0.0), add));
        let size = (sums.0.max(terms.0), sums.1.max(terms.1));
        let ratio = |error: f64, size: f64| if error == 0.0 { 0.0 } else { error / size };
        Self { relative: ratio(error.0, size.0).sqrt(), worst: ratio(error.1, size.1) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn measures_are_relative_and_never_hide_a_nan() {
        let deviation = Deviation::between(&[3.0, 5.0], &[3.0, 4.0]);
        assert_eq!(deviation, Deviation { relative: 0.2, worst: 0.25 });
        assert_eq!(Deviation::against_terms(&[3.0, 5.0], &[3.0, 4.0], &[1.0, 1.0]), deviation);
        assert_eq!(Deviation::against_terms(&[1.0], &[0.0], &[8.0]).relative, 0.125);
        assert_eq!(Deviation::between(&[0.0], &[0.0]).relative, 0.0);
        assert_eq!(Deviation::between(&[1e-9], &[0.0]).relative, f64::INFINITY);
        assert_eq!(Deviation::between(&[1.0, f64::NAN], &[1.0, 1.0]).worst, f64::INFINITY);
    }
}
