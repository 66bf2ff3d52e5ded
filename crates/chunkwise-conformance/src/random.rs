//! Seeded inputs.

use crate::Array;

/// A generator that gives the same numbers for the same seed.
pub struct Random(fastrand::Rng);

impl Random {
    /// Starts from `seed`.
    pub fn new(seed: u64) -> Self {
        Self(fastrand::Rng::with_seed(seed))
    }

    /// A number from 0 to just under 1.
    pub fn unit(&mut self) -> f64 {
        self.0.f64()
    }

    /// A whole number below `end`.
    pub fn below(&mut self, end: usize) -> usize {
        self.0.u64(..end as u64) as usize
    }

    /// One of `choices`.
    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    /// An array drawn evenly from `low` to `high`.
    pub fn uniform(&mut self, shape: &[usize], low: f64, high: f64) -> Array {
        Array::zeros(shape).map(|_| low + (high - low) * self.unit())
    }

    /// An array drawn from the standard normal distribution.
    pub fn normal(&mut self, shape: &[usize]) -> Array {
        Array::zeros(shape).map(|_| {
            let radius = (-2.0 * (1.0 - self.unit()).ln()).sqrt();
            radius * (std::f64::consts::TAU * self.unit()).cos()
        })
    }
}
