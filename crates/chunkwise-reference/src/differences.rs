//! Checking gradients by finite differences.

use crate::Array;

/// Irregular values between -2 and 2.
pub fn wavy(shape: &[usize], seed: u32) -> Array {
    let mut count = f64::from(seed);
    Array::zeros(shape).map(|_| {
        count += 1.0;
        2.0 * (count * count * 0.7 + f64::from(seed)).sin()
    })
}

pub fn dot(a: &Array, b: &Array) -> f64 {
    a.values().iter().zip(b.values()).map(|(a, b)| a * b).sum()
}

/// Requires `gradient` to be that of `loss` with respect to one `input` among the `arguments`.
#[track_caller]
pub fn assert_gradient<A: Clone>(
    arguments: &A,
    input: impl Fn(&mut A) -> &mut Array,
    loss: impl Fn(&A) -> f64,
    gradient: &Array,
) {
    const STEP: f64 = 1e-5;
    assert_eq!(gradient.shape(), input(&mut arguments.clone()).shape());
    for (position, &claimed) in gradient.values().iter().enumerate() {
        let [above, below] = [STEP, -STEP].map(|step| {
            let mut moved = arguments.clone();
            input(&mut moved).values_mut()[position] += step;
            loss(&moved)
        });
        let measured = (above - below) / (2.0 * STEP);
        assert!((measured - claimed).abs() < 1e-7, "{claimed} for {measured} at {position}");
    }
}
