//! The gated RMS norm, on every back end.

use chunkwise_conformance::{
    Array, Layout, Random, Target, Tensor, Tolerance, assert_close, assert_same_bits,
    on_every_target, rounded,
};
use chunkwise_core::DType::{self, BF16, F16, F32};
use chunkwise_core::norm::{
    NormActivation, NormBackwardInputs, NormGradients, NormInputs, NormOptions,
};
use chunkwise_reference::norm::Norm;

const NAMES: [&str; 4] = ["y", "d_x", "d_gate", "d_weight"];

#[derive(Clone)]
struct Case {
    norm: Norm,
    /// Axes of size 1 are repeated with stride 0.
    d_out: Array,
    /// Of the output, x, the gate and the weight, and of their gradients.
    dtypes: [DType; 4],
    layouts: [Layout; 4],
}

impl Case {
    fn new(shape: &[usize], dtype: DType) -> Self {
        let mut random = Random::new(1);
        let [x, gate, d_out] = [(); 3].map(|()| random.normal(shape));
        let weight = Some(random.normal(&shape[shape.len() - 1..]));
        let norm = Norm {
            x,
            gate: gate.map(|x| 3.0 * x),
            weight,
            silu: true,
            eps: 1e-6,
            gate_first: false,
        };
        Self { norm, d_out, dtypes: [dtype; 4], layouts: Default::default() }
    }

    fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    /// The output and the `wanted` gradients, and whether both passes were tuned.
    fn run(&self, target: &Target, wanted: [bool; 3]) -> ([Option<Array>; 4], bool) {
        let (norm, shape) = (&self.norm, self.norm.x.shape());
        let input = |i: usize, values| target.input(values, self.dtypes[i], &self.layouts[i]);
        let (d_out, x, gate) = (input(0, &self.d_out), input(1, &norm.x), input(2, &norm.gate));
        let weight = norm.weight.as_ref().map(|values| input(3, values));
        let mut options = NormOptions::default();
        (options.weight, options.eps) = (weight.as_ref().map(Tensor::view), norm.eps as f32);
        options.activation = if norm.silu { NormActivation::Silu } else { NormActivation::Sigmoid };
        options.gate_first = norm.gate_first;
        let weight_axes = norm.weight.as_ref().map_or(1, |weight| weight.shape().len());
        let mut results: [_; 4] = std::array::from_fn(|i| {
            let shape = if i == 3 { &shape[shape.len() - weight_axes..] } else { shape };
            (i == 0 || wanted[i - 1])
                .then(|| target.output(shape, self.dtypes[i], &self.layouts[i]))
        });
        let [out, gradients @ ..] = results.each_mut().map(|x| x.as_mut().map(Tensor::view_mut));
        let forward =
            NormInputs::new(x.view(), gate.view(), options).unwrap().with_output(out.unwrap());
        let backward =
            NormBackwardInputs::new(x.view(), gate.view(), options, d_out.expanded(shape))
                .and_then(|inputs| inputs.with_outputs(NormGradients::from_array(gradients)));
        // SAFETY: the problems were just validated, and their tensors are the target's.
        let tuned =
            unsafe { target.run(forward.unwrap()).tuned & target.run(backward.unwrap()).tuned };
        (results.each_ref().map(|x| x.as_ref().map(Tensor::read)), tuned)
    }

    /// Requires the reference's results, and says whether a GPU's tuned kernels gave them.
    #[track_caller]
    fn check(&self, target: &Target) -> bool {
        println!("{:?} {:?} {:?}", self.norm.x.shape(), self.dtypes, self.layouts);
        let reference = Norm {
            x: rounded(&self.norm.x, self.dtypes[1]),
            gate: rounded(&self.norm.gate, self.dtypes[2]),
            weight: self.norm.weight.as_ref().map(|weight| rounded(weight, self.dtypes[3])),
            ..self.norm.clone()
        };
        let d_out = Array::from_fn(reference.x.shape(), |index| {
            let index: Vec<_> =
                index.iter().zip(self.d_out.shape()).map(|(i, size)| i % size).collect();
            self.d_out.at(&index)[0]
        });
        let ([y, gradients @ ..], tuned) = self.run(target, [true; 3]);
        assert_close(
            "y",
            &y.unwrap(),
            &reference.forward(),
            Tolerance::one_rounding(self.dtypes[0]),
        );
        let expected = reference.backward(&rounded(&d_out, self.dtypes[0]));
        for (i, (actual, expected)) in (1..).zip(gradients.into_iter().zip(expected)) {
            assert_close(
                NAMES[i],
                &actual.unwrap(),
                &expected,
                Tolerance::gradient(self.dtypes[i]),
            );
        }
        tuned && !target.is_cpu()
    }
}

fn widths_of_whole_vectors_are_tuned(target: &Target) {
    for (shape, dtype) in [
        ([3, 45, 128], BF16),
        ([2, 11, 192], F32),
        ([1, 300, 8], F16),
        ([1, 3, 4104], F16),
        ([1, 3, 6152], BF16),
    ] {
        let case = Case::new(&shape, dtype).with(|case| case.norm.silu = dtype != F32);
        assert_eq!(case.check(target), !target.is_cpu());
    }
}

fn any_other_width(target: &Target) {
    for shape in [&[40, 3][..], &[2, 20, 100], &[4099], &[2, 8200]] {
        assert!(!Case::new(shape, BF16).check(target));
    }
}

fn no_rows_or_no_columns(target: &Target) {
    for shape in [[0, 3, 128], [3, 0, 100], [2, 3, 0]] {
        Case::new(&shape, BF16).check(target);
    }
}

fn slices_are_read_in_place(target: &Target) {
    let case = Case::new(&[2, 1, 5, 3, 128], BF16).with(|case| {
        case.layouts[1] = Layout::dense().transposed(2, 3);
        case.layouts[2] = Layout::dense().padded(2, 256).offset(128);
        (case.layouts[3], case.dtypes[3]) = (Layout::dense().padded(0, 1), F32);
    });
    assert_eq!(case.check(target), !target.is_cpu());
    assert_eq!(case.with(|case| case.norm.weight = None).check(target), !target.is_cpu());
}

fn any_types_and_strides(target: &Target) {
    let case = Case::new(&[2, 19, 128], BF16);
    for case in [
        case.clone().with(|case| case.dtypes = [F32, F16, BF16, F16]),
        case.clone().with(|case| case.layouts[1] = Layout::dense().offset(1)),
        case.clone().with(|case| case.layouts[0] = Layout::dense().transposed(1, 2)),
        case.with(|case| case.d_out = Array::full(&[1, 1, 1], 1.0)),
    ] {
        assert!(!case.check(target));
    }
}

fn zero_rows_and_saturated_gates(target: &Target) {
    for width in [128, 100] {
        let mut case = Case::new(&[4, width], BF16).with(|case| case.norm.eps = 0.01);
        case.norm.x.at_mut(&[0]).fill(0.0);
        case.norm.gate.at_mut(&[1]).fill(-200.0);
        case.norm.gate.at_mut(&[2])[0] = 100.0;
        case.check(target);
    }
}

fn a_nan_stays_in_its_row(target: &Target) {
    let case = Case::new(&[9, 128], BF16);
    let clean = case.run(target, [true; 3]).0;
    let poisoned = case.with(|case| case.norm.x[[0, 5]] = f64::NAN).run(target, [true; 3]).0;
    for (name, (actual, expected)) in NAMES[..3].iter().zip(poisoned.into_iter().zip(clean)) {
        assert_same_bits(name, &actual.unwrap().slice(0, 1..9), &expected.unwrap().slice(0, 1..9));
    }
}

fn a_gradient_has_the_same_bits_alone_and_on_any_schedule(target: &Target) {
    let rows = if target.is_emulated() { 1100 } else { 9000 };
    let case = Case::new(&[rows, 128], BF16).with(|case| case.dtypes[3] = F32);
    case.check(target);
    let together = case.run(target, [true; 3]).0;
    for (i, target) in (1..4).zip(target.rescheduled().iter().cycle()) {
        let alone = case.run(target, std::array::from_fn(|j| i == j + 1)).0;
        assert_same_bits(NAMES[i], alone[i].as_ref().unwrap(), together[i].as_ref().unwrap());
    }
}

fn the_gate_may_come_first_and_each_group_have_a_weight(target: &Target) {
    for (shape, dtype, gate_first, is_tuned) in [
        ([70, 3, 512], BF16, true, true),
        ([2, 1, 8192], BF16, true, true),
        ([37, 2, 64], F32, false, true),
        ([35, 4, 37], F16, true, false),
        ([0, 2, 64], BF16, true, true),
    ] {
        let case = Case::new(&shape, dtype).with(|case| {
            case.norm.gate_first = gate_first;
            case.norm.weight = Some(Random::new(2).normal(&shape[1..]));
        });
        assert_eq!(case.check(target), is_tuned && !target.is_cpu());
    }
}

on_every_target!(
    the_gate_may_come_first_and_each_group_have_a_weight,
    widths_of_whole_vectors_are_tuned,
    any_other_width,
    no_rows_or_no_columns,
    slices_are_read_in_place,
    any_types_and_strides,
    zero_rows_and_saturated_gates,
    a_nan_stays_in_its_row,
    a_gradient_has_the_same_bits_alone_and_on_any_schedule,
);
