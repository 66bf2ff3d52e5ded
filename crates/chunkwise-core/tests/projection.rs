//! What the projection refuses, and how it counts tokens.

use std::ops::Range;

use chunkwise_core::projection::{Interleaving, ProjectionInputs, ProjectionOptions, TokenAxes};
use chunkwise_core::{DType, Device, Result, View, ViewMut};

fn zeros(shape: &[usize]) -> View<'static> {
    View::strided(&[0.0f32], shape, &vec![0; shape.len()]).unwrap()
}

fn validate(
    [x, weight, bias]: [&[usize]; 3],
    [offset, width, period]: [usize; 3],
    heads: Option<Range<usize>>,
) -> Result<ProjectionInputs> {
    let mut options = ProjectionOptions::default();
    (options.bias, options.heads) = (Some(zeros(bias)), heads);
    ProjectionInputs::new(zeros(x), zeros(weight), Interleaving { offset, width, period }, options)
}

const SHAPES: [&[usize]; 3] = [&[5, 7, 4], &[12, 4], &[12]];

#[test]
fn shapes_that_do_not_fit_are_named() {
    let [x, weight, bias] = SHAPES;
    let cases: [([&[usize]; 3], &str); 5] = [
        ([&[5, 3], weight, bias], "`x` must have shape [..., in] with in = 4, got [5, 3]"),
        ([&[], weight, bias], "`x` must have shape [..., in] with in = 4, got []"),
        ([x, &[2, 6, 4], bias], "`weight` must have shape [heads * period, in], got [2, 6, 4]"),
        (
            [x, &[13, 4], bias],
            "`weight` must have shape [heads * period, in] with period = 6, got [13, 4]",
        ),
        ([x, weight, &[4]], "`bias` must have shape [heads * period] = [12], got [4]"),
    ];
    for (shapes, message) in cases {
        assert_eq!(validate(shapes, [2, 2, 6], None).unwrap_err().to_string(), message);
    }
}

#[test]
fn rows_outside_the_weight_are_refused() {
    let backwards = Range { start: 2, end: 1 };
    for (interleaving, heads, message) in [
        ([0, 0, 6], None, "`width` must be 1 or more, got 0"),
        ([0, 1, 0], None, "`period` must be at least `offset` + `width` = 0 + 1, got 0"),
        ([5, 2, 6], None, "`period` must be at least `offset` + `width` = 5 + 2, got 6"),
        ([2, 2, 6], Some(1..3), "`heads` must be a range within the weight's 2 heads, got 1..3"),
        (
            [2, 2, 6],
            Some(backwards),
            "`heads` must be a range within the weight's 2 heads, got 2..1",
        ),
    ] {
        assert_eq!(validate(SHAPES, interleaving, heads).unwrap_err().to_string(), message);
    }
    assert!(validate(SHAPES, [usize::MAX, 2, 6], None).is_err());
}

#[test]
fn the_output_keeps_the_leading_axes() {
    let inputs = validate(SHAPES, [2, 3, 6], Some(1..2)).unwrap();
    assert_eq!(inputs.output_spec().shape, [5, 7, 3]);
    let error =
        inputs.with_output(ViewMut::new(&mut [0.0f32; 105], &[35, 3]).unwrap()).unwrap_err();
    assert_eq!(
        error.to_string(),
        "`out` must have shape [..., heads * width] = [5, 7, 3], got [35, 3]"
    );
}

#[test]
fn the_output_may_not_lie_in_another_projections_rows() {
    let mut values = [0.0f32; 4];
    let data = values.as_mut_ptr().cast::<u8>();
    // SAFETY: both views are inside `values`, and the call that gets them is refused.
    let (weight, out) = unsafe {
        (
            View::from_raw_parts(data, DType::F32, Device::Cpu, &[4, 1], &[1, 1]).unwrap(),
            ViewMut::from_raw_parts(data, DType::F32, Device::Cpu, &[1], &[1]).unwrap(),
        )
    };
    let last = Interleaving { offset: 3, width: 1, period: 4 };
    let inputs = ProjectionInputs::new(zeros(&[1]), weight, last, ProjectionOptions::default());
    let error = inputs.unwrap().with_output(out).unwrap_err();
    assert_eq!(error.to_string(), "`out` is written, so it must not overlap `weight`");
}

#[test]
fn leading_axes_merge_where_their_strides_allow() {
    let values = [0.0f32; 200];
    let axes = |shape: &[usize], strides: &[usize]| {
        TokenAxes::of(&View::strided(&values, shape, strides).unwrap().into())
    };
    assert_eq!(axes(&[4], &[1]).axes(), []);
    assert_eq!(axes(&[2, 1, 3, 4], &[15, 99, 5, 1]).axes(), [(6, 5)]);
    let sliced = axes(&[2, 3, 4], &[20, 5, 1]);
    assert_eq!([0, 2, 3, 5].map(|token| sliced.offset(token)), [0, 10, 20, 30]);
}
