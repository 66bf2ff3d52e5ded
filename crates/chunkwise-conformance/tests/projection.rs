//! The interleaved projection on every back end.

use std::ops::Range;

use chunkwise_conformance::{
    Array, FLOATS, Layout, Random, Target, Tolerance, assert_close, assert_same_bits,
    on_every_target, rounded,
};
use chunkwise_core::DType::{self, BF16, F16, F32};
use chunkwise_core::Report;
use chunkwise_core::projection::{Interleaving, ProjectionInputs, ProjectionOptions};
use chunkwise_reference::projection as reference;

on_every_target!(
    few_tokens_stream_the_weight,
    many_tokens_run_in_tiles,
    any_width_is_right,
    any_layout_is_read_in_place,
    each_tensor_has_its_own_type,
    long_sums_keep_their_precision,
    a_nan_stays_in_its_row_and_column,
    the_same_call_gives_the_same_bits,
    empty_sizes_are_legal,
);

/// `width` rows from the middle of each head, of all heads but the first and the last.
#[derive(Clone, Debug)]
struct Case {
    tokens: Vec<usize>,
    inner: usize,
    heads: usize,
    width: usize,
    /// Of x, the weight, the bias if any, and the output.
    types: (DType, DType, Option<DType>, DType),
    /// Of x, the weight and the output.
    layouts: [Layout; 3],
}

impl Case {
    fn new(dtype: DType, tokens: usize, inner: usize, heads: usize, width: usize) -> Self {
        let types = (dtype, dtype, Some(dtype), dtype);
        Self { tokens: vec![tokens], inner, heads, width, types, layouts: Default::default() }
    }

    fn interleaving(&self) -> Interleaving {
        Interleaving { offset: 3, width: self.width, period: self.width + 5 }
    }

    fn chosen(&self) -> Range<usize> {
        1..self.heads + 1
    }

    /// The rows of other projections are NaN.
    fn inputs(&self) -> [Array; 3] {
        let (mut random, Interleaving { offset, width, period }) =
            (Random::new(1), self.interleaving());
        let rows = (self.heads + 2) * period;
        let x = random.normal(&[&self.tokens[..], &[self.inner]].concat());
        let (mut weight, mut bias) = (random.normal(&[rows, self.inner]), random.normal(&[rows]));
        for row in 0..rows {
            let ours = (offset..offset + width).contains(&(row % period));
            if !ours || !self.chosen().contains(&(row / period)) {
                weight.at_mut(&[row]).fill(f64::NAN);
                bias[[row]] = f64::NAN;
            }
        }
        let (x_type, weight_type, bias_type, _) = self.types;
        [
            rounded(&x, x_type),
            rounded(&weight, weight_type),
            rounded(&bias, bias_type.unwrap_or(F32)),
        ]
    }

    fn run(&self, target: &Target, [x, weight, bias]: &[Array; 3]) -> (Array, Report) {
        let x = target.input(x, self.types.0, &self.layouts[0]);
        let weight = target.input(weight, self.types.1, &self.layouts[1]);
        let bias =
            self.types.2.map(|dtype| target.input(bias, dtype, &Layout::dense().padded(0, 1)));
        let mut options = ProjectionOptions::default();
        (options.bias, options.heads) =
            (bias.as_ref().map(|bias| bias.view()), Some(self.chosen()));
        let inputs =
            ProjectionInputs::new(x.view(), weight.view(), self.interleaving(), options).unwrap();
        let mut out = target.output(&inputs.output_spec().shape, self.types.3, &self.layouts[2]);
        // SAFETY: the problem is fresh from validation, and made of this target's live tensors.
        let report = unsafe { target.run(inputs.with_output(out.view_mut()).unwrap()) };
        (out.read(), report)
    }

    fn expected(&self, [x, weight, bias]: &[Array; 3]) -> Array {
        let Interleaving { offset, width, period } = self.interleaving();
        let bias = self.types.2.and(Some(bias));
        reference::interleaved_linear(
            x,
            weight,
            bias,
            offset..offset + width,
            period,
            self.chosen(),
        )
    }

    fn check(&self, target: &Target) -> Report {
        println!("{self:?}");
        let inputs = self.inputs();
        let (actual, report) = self.run(target, &inputs);
        assert_close("y", &actual, &self.expected(&inputs), Tolerance::one_rounding(self.types.3));
        assert!(report.copied.is_empty());
        report
    }
}

fn few_tokens_stream_the_weight(target: &Target) {
    for dtype in FLOATS {
        for (tokens, inner, heads, width) in [(1, 2056, 2, 8), (8, 72, 9, 40), (27, 520, 3, 16)] {
            let report = Case::new(dtype, tokens, inner, heads, width).check(target);
            if !target.is_cpu() && dtype != F32 {
                assert_eq!((report.kernel, report.tuned), ("projection_stream", true));
            }
        }
    }
}

fn many_tokens_run_in_tiles(target: &Target) {
    let mut sizes = vec![(33, 8, 1, 8), (130, 648, 2, 64), (256, 72, 5, 64), (500, 136, 4, 128)];
    if !target.is_emulated() && !target.is_cpu() {
        // These make an H100 choose each of its tile widths, and take several tiles a block.
        sizes.extend([
            (512, 72, 40, 128),
            (384, 72, 21, 192),
            (2000, 72, 33, 128),
            (700, 72, 90, 80),
        ]);
    }
    for ((tokens, inner, heads, width), dtype) in sizes.into_iter().zip([BF16, F16].iter().cycle())
    {
        let report = Case::new(*dtype, tokens, inner, heads, width).check(target);
        if let Some(facts) = target.facts() {
            let kernel = if facts.uses_wgmma() { "projection_wgmma" } else { "projection_mma" };
            assert_eq!((report.kernel, report.tuned), (kernel, true));
        }
    }
    Case::new(F32, 150, 77, 3, 50).check(target);
    if target.is_cpu() {
        // Enough tiles for three threads to take the taller ones.
        Case::new(F32, 300, 20, 11, 100).check(target);
    }
}

/// Each product is one wave of one kind of tile, alone or in a cluster.
#[test]
#[cfg(target_os = "linux")]
fn emulated_hopper_runs_every_tile() {
    let target = Target::emulating(chunkwise_emulator::Emulator::hopper(2));
    for columns in [64, 128, 160, 256] {
        Case::new(BF16, 100, 72, 4, columns / 2).check(&target);
        Case::new(BF16, 200, 72, columns / 32, 32).check(&target);
    }
}

fn any_width_is_right(target: &Target) {
    for (width, tokens) in
        [1, 5, 24, 100, 300].into_iter().flat_map(|width| [(width, 3), (width, 40)])
    {
        Case::new(BF16, tokens, 40, 2 + 20 / width, width).check(target);
    }
}

fn any_layout_is_read_in_place(target: &Target) {
    let dense = Layout::dense;
    for layouts in [
        [dense().padded(1, 8), dense().padded(0, 16), dense().padded(1, 8)],
        [dense().padded(0, 8), dense(), dense().transposed(0, 1)],
        [dense().offset(1), dense(), dense().offset(1)],
        [dense(), dense().padded(0, 1), dense().padded(1, 3)],
        [dense().transposed(1, 2), dense().transposed(0, 1), dense().transposed(1, 2)],
    ] {
        for (dtype, tokens) in [(BF16, [2, 3]), (F16, [3, 14]), (F32, [2, 2]), (F32, [3, 22])] {
            let layouts = layouts.clone();
            Case { tokens: tokens.into(), layouts, ..Case::new(dtype, 0, 48, 2, 16) }.check(target);
        }
    }
    Case::new(BF16, 7, 33, 3, 5).check(target);
    Case { tokens: Vec::new(), ..Case::new(BF16, 0, 48, 2, 16) }.check(target);
}

fn each_tensor_has_its_own_type(target: &Target) {
    for types in [
        (BF16, BF16, None, F32),
        (F16, F16, Some(F32), BF16),
        (F32, BF16, Some(F16), F32),
        (BF16, F16, None, F32),
        (F16, F32, Some(BF16), F16),
    ] {
        for tokens in [2, 70] {
            Case { types, ..Case::new(F32, tokens, 96, 2, 24) }.check(target);
        }
    }
}

fn long_sums_keep_their_precision(target: &Target) {
    if target.is_cpu() {
        // Several spans of pairs, read in place or copied, and the last with half a pair.
        for (tokens, inner) in [(3, 4128), (3, 4099), (11, 4099)] {
            let case =
                Case { types: (BF16, BF16, None, F32), ..Case::new(F32, tokens, inner, 1, 8) };
            let kernel = case.check(target).kernel;
            assert_eq!(kernel == "projection_dots_bf16", target.has_bf16_dots(), "{kernel}");
        }
    }
    for tokens in [2, 65] {
        Case::new(F32, tokens, if target.is_emulated() { 1100 } else { 30_000 }, 1, 8)
            .check(target);
    }
}

fn a_nan_stays_in_its_row_and_column(target: &Target) {
    for (dtype, tokens) in [(BF16, 5), (F16, 37), (F32, 5), (F32, 67)] {
        let case = Case::new(dtype, tokens, 40, 2, 8);
        let mut inputs = case.inputs();
        let Interleaving { offset, period, .. } = case.interleaving();
        (inputs[0][[2, 0]], inputs[1][[period + offset + 4, 0]]) = (f64::NAN, f64::NAN);
        let nans = case.run(target, &inputs).0.map(|y| f64::from(y.is_nan()));
        let expected = Array::from_fn(&[tokens, 16], |at| f64::from(at[0] == 2 || at[1] == 4));
        assert_same_bits("NaNs", &nans, &expected);
    }
}

fn the_same_call_gives_the_same_bits(target: &Target) {
    for tokens in [9, 140] {
        let case = Case { types: (BF16, BF16, None, F32), ..Case::new(F32, tokens, 1096, 2, 72) };
        let inputs = case.inputs();
        let (first, _) = case.run(target, &inputs);
        for other in target.rescheduled() {
            assert_same_bits("y", &case.run(&other, &inputs).0, &first);
        }
    }
}

fn empty_sizes_are_legal(target: &Target) {
    for dtype in [BF16, F32] {
        for (tokens, inner, heads) in [(0, 64, 2), (3, 64, 0), (3, 0, 2), (70, 0, 2)] {
            Case::new(dtype, tokens, inner, heads, 8).check(target);
        }
    }
}
