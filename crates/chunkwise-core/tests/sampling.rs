//! What min-p and sampling refuse, and in which words.

use chunkwise_core::sampling::{
    MinPInputs, MinPOptions, PerRow, SampleInputs, SampleOptions, fraction_bits,
};
use chunkwise_core::{DType, Device, View, ViewMut};

const VALUES: [f32; 6] = [0.5; 6];

fn view<'a, T: chunkwise_core::Element>(data: &'a [T], shape: &[usize]) -> View<'a> {
    View::new(data, shape).unwrap()
}

fn on_gpu(shape: &[usize], strides: &[usize]) -> View<'static> {
    let nowhere = std::ptr::without_provenance(1 << 12);
    // SAFETY: validation never reads GPU memory.
    unsafe { View::from_raw_parts(nowhere, DType::F32, Device::Cuda(0), shape, strides) }.unwrap()
}

#[test]
fn min_p_names_what_is_wrong() {
    let refusal = |probs, min_p: PerRow<'_, f32>| {
        MinPInputs::new(probs, min_p, MinPOptions::default()).unwrap_err().to_string()
    };
    let probs = view(&VALUES, &[2, 3]);
    for (probs, min_p, message) in [
        (view(&VALUES, &[6]), 0.1.into(), "`probs` must have shape [rows, vocab], got [6]"),
        (view(&[1i32], &[1, 1]), 0.1.into(), "`probs` must have type f32 or bf16 or f16, got i32"),
        (probs, 1.5.into(), "`min_p` must be from 0 to 1, got 1.5"),
        (probs, f32::NAN.into(), "`min_p` must be from 0 to 1, got NaN"),
        (
            probs,
            view(&[0.0f32, -0.5], &[2]).into(),
            "`min_p` must be from 0 to 1, got -0.5 in row 1",
        ),
        (
            probs,
            view(&[0i64; 2], &[2]).into(),
            "`min_p` must have type f32 or bf16 or f16, got i64",
        ),
        (
            probs,
            view(&[0.0f32; 3], &[3]).into(),
            "`min_p` must have shape [], [1] or [rows] = [2], got [3]",
        ),
        (
            probs,
            on_gpu(&[2], &[1]).into(),
            "`min_p` must be on device cpu like the other tensors, got cuda:0",
        ),
    ] {
        assert_eq!(refusal(probs, min_p), message);
    }
}

#[test]
fn min_p_does_not_work_in_place() {
    let mut values = VALUES;
    let (data, shape, strides) = (values.as_mut_ptr().cast::<u8>(), [2, 3], [3, 1]);
    // SAFETY: both views are inside `values`, and the call that gets them is refused.
    let (probs, out) = unsafe {
        (
            View::from_raw_parts(data, DType::F32, Device::Cpu, &shape, &strides).unwrap(),
            ViewMut::from_raw_parts(data, DType::F32, Device::Cpu, &shape, &strides).unwrap(),
        )
    };
    let inputs = MinPInputs::new(probs, 0.1.into(), MinPOptions::default()).unwrap();
    let error = inputs.with_output(out).unwrap_err();
    assert_eq!(error.to_string(), "`out` is written, so it must not overlap `probs`");
}

#[test]
fn sampling_names_what_is_wrong() {
    let logits = view(&VALUES, &[2, 3]);
    let refusal = |seed, change: &dyn Fn(&mut SampleOptions<'_>)| {
        let mut options = SampleOptions::default();
        change(&mut options);
        SampleInputs::new(logits, seed, options).unwrap_err().to_string()
    };
    for temperature in [-1.0, f32::INFINITY, f32::NAN] {
        assert_eq!(
            refusal(0.into(), &|options| options.temperature = temperature.into()),
            format!("`temperature` must be finite, and 0 or more, got {temperature}")
        );
    }
    assert_eq!(
        refusal(view(&[1.0f32], &[]).into(), &|_| ()),
        "`seed` must have type i32 or i64, got f32"
    );
    assert_eq!(
        refusal(0.into(), &|options| options.offset = view(&[0i64; 2], &[2, 1]).into()),
        "`offset` must have shape [], [1] or [rows] = [2], got [2, 1]"
    );
}

#[test]
fn the_ids_must_fit_their_tensor() {
    let refusal = |vocab: usize, out: ViewMut<'_>| {
        let logits = View::strided(&VALUES, &[2, vocab], &[1, 0]).unwrap();
        let inputs = SampleInputs::new(logits, 0.into(), SampleOptions::default()).unwrap();
        inputs.with_output(out).unwrap_err().to_string()
    };
    assert_eq!(
        refusal(1 << 31, ViewMut::new(&mut [0i32; 2], &[2]).unwrap()),
        "`out` must have type i64, got i32"
    );
    assert_eq!(
        refusal(3, ViewMut::new(&mut [0i64; 3], &[3]).unwrap()),
        "`out` must have shape [rows] = [2], got [3]"
    );
    assert_eq!(
        refusal(3, ViewMut::strided(&mut [0i64], &[2], &[0]).unwrap()),
        "`out` is written, so it must not overlap itself"
    );
}

#[test]
fn no_row_can_overflow_its_sum() {
    assert_eq!([0, 151_936, (1 << 23) - 1, 1 << 23].map(fraction_bits), [40, 40, 40, 39]);
    for vocab in (0..62).flat_map(|bits| [(1usize << bits) - 1, 1 << bits]) {
        assert!((vocab as u128) << (fraction_bits(vocab) + 1) <= u64::MAX.into());
    }
}
