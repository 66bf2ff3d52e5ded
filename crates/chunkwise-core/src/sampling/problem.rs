//! The options, and the validated calls.

use super::cuts::Cuts;
use super::per_row::{PerRow, RowValues};
use crate::check::{self, Named};
use crate::layout::tensors;
use crate::{DType, Result, Strided, TensorSpec, Tensors, View, ViewMut};

const AXES: &str = "[rows, vocab]";

/// The optional arguments of min-p renormalisation.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct MinPOptions<'a> {
    /// As [`SampleOptions::top_k`].
    pub top_k: PerRow<'a, u64>,
    /// As [`SampleOptions::top_p`].
    pub top_p: PerRow<'a, f32>,
    /// Asks for programmatic dependent launch, where the GPU has it.
    pub pdl: bool,
}

impl Default for MinPOptions<'_> {
    fn default() -> Self {
        Self { top_k: 0.into(), top_p: 1.0.into(), pdl: false }
    }
}

/// The optional arguments of sampling. The default draws from the plain softmax.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct SampleOptions<'a> {
    /// Divides the logits. Finite, and 0 or more; 0 picks the first of the largest. By default 1.
    pub temperature: PerRow<'a, f32>,
    /// The first cut keeps this many of the likeliest tokens, and those that tie with the last of
    /// them. 0, the default, keeps all. A tensor's values must not be negative.
    pub top_k: PerRow<'a, u64>,
    /// The second keeps the fewest of those that hold this share of their probability, at least one,
    /// and the ties. From 0 to 1, the default, which keeps all.
    pub top_p: PerRow<'a, f32>,
    /// Tokens less likely than this share of the likeliest are left out. From 0, the default, to 1.
    pub min_p: PerRow<'a, f32>,
    /// The position in the seed's stream of random numbers, such as the decoding step.
    pub offset: PerRow<'a, u64>,
    /// Asks for programmatic dependent launch, where the GPU has it.
    pub pdl: bool,
}

impl Default for SampleOptions<'_> {
    fn default() -> Self {
        Self {
            temperature: 1.0.into(),
            top_k: 0.into(),
            top_p: 1.0.into(),
            min_p: 0.0.into(),
            offset: 0.into(),
            pdl: false,
        }
    }
}

/// Sums over a row are taken in integers, so that their order cannot matter. Each term is below 2,
/// and is rounded down to this many bits after the point: 40, or fewer if the sum could overflow.
pub fn fraction_bits(vocab: usize) -> u32 {
    (vocab as u64).leading_zeros().saturating_sub(1).min(40)
}

/// The validated inputs of min-p renormalisation.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct MinPInputs {
    /// The number of rows.
    pub rows: usize,
    /// Their length.
    pub vocab: usize,
    /// `[rows, vocab]`.
    pub probs: Strided,
    /// Top-k and top-p.
    pub cuts: Cuts,
    /// From 0 to 1, unless it lies on a GPU.
    pub min_p: RowValues<f32>,
    /// Whether programmatic dependent launch was asked for.
    pub pdl: bool,
}

/// Min-p renormalisation, validated.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct MinPProblem {
    /// What is read.
    pub inputs: MinPInputs,
    /// `[rows, vocab]`.
    pub out: Strided,
}

impl MinPInputs {
    /// Validates everything but the tensor that takes the result.
    pub fn new(probs: View<'_>, min_p: PerRow<'_, f32>, options: MinPOptions<'_>) -> Result<Self> {
        let probs = Strided::from(probs);
        check::float("probs", &probs)?;
        let [rows, vocab] = check::sizes("probs", &probs, AXES)?;
        let min_p = RowValues::share("min_p", min_p, rows, probs.device())?;
        let cuts = Cuts::new(options.top_k, options.top_p, [rows, vocab], probs.device())?;
        Ok(Self { rows, vocab, probs, cuts, min_p, pdl: options.pdl })
    }

    /// The output, where the caller has no other wish.
    pub fn output_spec(&self) -> TensorSpec {
        TensorSpec::like(&self.probs)
    }

    /// Validates the tensor that takes the result.
    pub fn with_output(self, out: ViewMut<'_>) -> Result<MinPProblem> {
        let out = Strided::from(out);
        check::shaped_float("out", &out, AXES, self.probs.shape())?;
        let written = [("out", Some(&out))];
        check::on_device(self.probs.device(), &written)?;
        let [top_k, top_p] = self.cuts.tensors();
        let read =
            [("probs", Some(&self.probs)), top_k, top_p, ("min_p", self.min_p.tensor.as_ref())];
        check::disjoint(&written, &read)?;
        Ok(MinPProblem { inputs: self, out })
    }
}

/// The validated inputs of sampling.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct SampleInputs {
    /// The number of rows.
    pub rows: usize,
    /// Their length.
    pub vocab: usize,
    /// `[rows, vocab]`.
    pub logits: Strided,
    /// Finite, and 0 or more, unless it lies on a GPU.
    pub temperature: RowValues<f32>,
    /// Top-k and top-p.
    pub cuts: Cuts,
    /// From 0 to 1, unless it lies on a GPU.
    pub min_p: RowValues<f32>,
    /// The generator's key. If rows share it, their index joins the counter.
    pub seed: RowValues<u64>,
    /// The generator's counter.
    pub offset: RowValues<u64>,
    /// Whether programmatic dependent launch was asked for.
    pub pdl: bool,
}

/// Sampling, validated.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct SampleProblem {
    /// What is read.
    pub inputs: SampleInputs,
    /// `[rows]`, of an index type that holds every token's id.
    pub out: Strided,
}

impl SampleInputs {
    /// Validates everything but the tensor that takes the result.
    pub fn new(
        logits: View<'_>,
        seed: PerRow<'_, u64>,
        options: SampleOptions<'_>,
    ) -> Result<Self> {
        let logits = Strided::from(logits);
        check::float("logits", &logits)?;
        let [rows, vocab] = check::sizes("logits", &logits, AXES)?;
        let (device, range) = (logits.device(), (f32::MAX, "finite, and 0 or more"));
        Ok(Self {
            rows,
            vocab,
            logits,
            temperature: RowValues::bounded(
                "temperature",
                options.temperature,
                range,
                rows,
                device,
            )?,
            cuts: Cuts::new(options.top_k, options.top_p, [rows, vocab], device)?,
            min_p: RowValues::share("min_p", options.min_p, rows, device)?,
            seed: RowValues::whole("seed", seed, rows, device)?,
            offset: RowValues::whole("offset", options.offset, rows, device)?,
            pdl: options.pdl,
        })
    }

    fn tensors(&self) -> [Named<'_>; 7] {
        let [top_k, top_p] = self.cuts.tensors();
        [
            ("logits", Some(&self.logits)),
            ("temperature", self.temperature.tensor.as_ref()),
            top_k,
            top_p,
            ("min_p", self.min_p.tensor.as_ref()),
            ("seed", self.seed.tensor.as_ref()),
            ("offset", self.offset.tensor.as_ref()),
        ]
    }

    /// The output, where the caller has no other wish.
    pub fn output_spec(&self) -> TensorSpec {
        TensorSpec::contiguous(&[self.rows], DType::I64, self.logits.device())
    }

    /// Validates the tensor that takes the result.
    pub fn with_output(self, out: ViewMut<'_>) -> Result<SampleProblem> {
        let out = Strided::from(out);
        if i32::try_from(self.vocab).is_ok() {
            check::index("out", &out)?;
        } else {
            check::dtype("out", &out, &[DType::I64])?;
        }
        check::shape("out", &out, "[rows]", &[self.rows])?;
        let written = [("out", Some(&out))];
        check::on_device(self.logits.device(), &written)?;
        check::disjoint(&written, &self.tensors())?;
        Ok(SampleProblem { inputs: self, out })
    }
}

tensors!(MinPInputs: probs, cuts, min_p);
tensors!(SampleInputs: logits, temperature, cuts, min_p, seed, offset);
tensors!(MinPProblem: inputs, out);

impl Tensors for SampleProblem {
    fn visit(&mut self, name: &'static str, visit: &mut dyn FnMut(&'static str, &mut Strided)) {
        self.inputs.visit(name, visit);
        visit("out", &mut self.out);
    }

    fn forget_numbers(&mut self) {
        (self.inputs.seed.number, self.inputs.offset.number) = (0, 0);
    }
}
