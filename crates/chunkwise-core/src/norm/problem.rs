//! The options, and the validated calls of both passes.

use crate::check::{self, Named};
use crate::layout::tensors;
use crate::{Error, Result, Strided, TensorSpec, View, ViewMut};

const AXES: &str = "of `x`";

/// What a gated norm applies to its gate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum NormActivation {
    /// `gate * sigmoid(gate)`.
    #[default]
    Silu,
    /// `sigmoid(gate)`.
    Sigmoid,
}

/// The optional arguments of a gated RMS norm.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct NormOptions<'a> {
    /// `[D]`, or `[G, D]` with a row for each group of an x `[..., G, D]`. By default ones.
    pub weight: Option<View<'a>>,
    /// By default SiLU.
    pub activation: NormActivation,
    /// Added to the mean square. By default 1e-6.
    pub eps: f32,
    /// Whether `x * activation(gate)` is normalised, as in Mamba-2. By default the gate comes last.
    pub gate_first: bool,
}

impl Default for NormOptions<'_> {
    fn default() -> Self {
        Self { weight: None, activation: NormActivation::Silu, eps: 1e-6, gate_first: false }
    }
}

/// One `T` for each input of a gated norm. `None` means that the input was not given, or that its
/// gradient is not wanted.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct NormGradients<T> {
    /// `[..., D]`.
    pub x: Option<T>,
    /// `[..., D]`.
    pub gate: Option<T>,
    /// `[D]` or `[G, D]`.
    pub weight: Option<T>,
}

impl<T> Default for NormGradients<T> {
    fn default() -> Self {
        Self { x: None, gate: None, weight: None }
    }
}

impl<T> NormGradients<T> {
    /// Every field, in the order of their declaration.
    #[doc(hidden)]
    pub fn into_array(self) -> [Option<T>; 3] {
        [self.x, self.gate, self.weight]
    }

    /// The reverse of [`NormGradients::into_array`].
    #[doc(hidden)]
    pub fn from_array([x, gate, weight]: [Option<T>; 3]) -> Self {
        Self { x, gate, weight }
    }
}

/// The validated inputs of a gated RMS norm. Every tensor has a floating type of its own.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct NormInputs {
    /// The product of all axes but the last.
    pub rows: usize,
    /// D, the last axis.
    pub width: usize,
    /// `[..., D]`.
    pub x: Strided,
    /// `[..., D]`.
    pub gate: Strided,
    /// `[D]` or `[G, D]`.
    pub weight: Option<Strided>,
    /// The weight's rows, or 1. Row `r` of x takes row `r % groups` of the weight.
    pub groups: usize,
    /// Whether the gate is applied before the norm.
    pub gate_first: bool,
    /// Whether the gate goes through SiLU, or else through the sigmoid.
    pub silu: bool,
    /// Finite, and 0 or more.
    pub eps: f32,
}

/// The forward pass of a gated RMS norm, validated.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct NormProblem {
    /// What is read.
    pub inputs: NormInputs,
    /// `[..., D]`.
    pub out: Strided,
}

/// The validated inputs of a gated norm's backward pass.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct NormBackwardInputs {
    /// The forward pass's inputs.
    pub forward: NormInputs,
    /// The gradient of the output, `[..., D]`.
    pub d_out: Strided,
}

/// The backward pass of a gated RMS norm, validated.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct NormBackwardProblem {
    /// What is read.
    pub inputs: NormBackwardInputs,
    /// What is written.
    pub gradients: NormGradients<Strided>,
}

impl NormInputs {
    /// Validates everything but the tensor that takes the result.
    pub fn new(x: View<'_>, gate: View<'_>, options: NormOptions<'_>) -> Result<Self> {
        let x = Strided::from(x);
        let Some((&width, leading)) = x.shape().split_last() else {
            return Err(Error::shape("x", "[..., D]", x.shape()));
        };
        check::not_negative("eps", options.eps)?;
        let weight = options.weight.map(Strided::from);
        let inputs = Self {
            rows: leading.iter().product(),
            width,
            x,
            gate: gate.into(),
            weight,
            groups: weight.filter(|x| x.shape().len() == 2).map_or(1, |x| x.shape()[0]),
            gate_first: options.gate_first,
            silu: options.activation == NormActivation::Silu,
            eps: options.eps,
        };
        let [x, gate, weight] = inputs.read();
        inputs.check(&[x, gate], weight)?;
        Ok(inputs)
    }

    pub(crate) fn read(&self) -> [Named<'_>; 3] {
        [("x", Some(&self.x)), ("gate", Some(&self.gate)), ("weight", self.weight.as_ref())]
    }

    /// Requires floating tensors beside x: some of its shape, and one of the weight's.
    fn check(&self, like_x: &[Named<'_>], like_weight: Named<'_>) -> Result<()> {
        let is_grouped = self.weight.is_some_and(|x| x.shape().len() == 2);
        let last_axes = self.x.shape().len().saturating_sub(1 + usize::from(is_grouped));
        let like_weight = (like_weight, "[D] or [G, D]", &self.x.shape()[last_axes..]);
        let like_x = like_x.iter().map(|&named| (named, AXES, self.x.shape()));
        for (named, axes, shape) in like_x.chain([like_weight]) {
            let (name, Some(tensor)) = named else { continue };
            check::shape(name, tensor, axes, shape)?;
            check::float(name, tensor)?;
            check::on_device(self.x.device(), &[named])?;
        }
        Ok(())
    }

    /// The output, where the caller has no other wish.
    pub fn output_spec(&self) -> TensorSpec {
        TensorSpec::like(&self.x)
    }

    /// Validates the tensor that takes the result.
    pub fn with_output(self, out: ViewMut<'_>) -> Result<NormProblem> {
        let out = Strided::from(out);
        let written = [("out", Some(&out))];
        self.check(&written, ("", None))?;
        check::disjoint(&written, &self.read())?;
        Ok(NormProblem { inputs: self, out })
    }
}

impl NormBackwardInputs {
    /// Validates everything but the tensors that take the gradients.
    pub fn new(
        x: View<'_>,
        gate: View<'_>,
        options: NormOptions<'_>,
        d_out: View<'_>,
    ) -> Result<Self> {
        let (forward, d_out) = (NormInputs::new(x, gate, options)?, Strided::from(d_out));
        forward.check(&[("d_out", Some(&d_out))], ("", None))?;
        Ok(Self { forward, d_out })
    }

    /// The gradient of each given input, with that input's type, where the caller has no other wish.
    pub fn gradient_specs(&self) -> NormGradients<TensorSpec> {
        NormGradients::from_array(
            self.forward.read().map(|(_, tensor)| tensor.map(TensorSpec::like)),
        )
    }

    /// Validates the tensors that take the gradients.
    pub fn with_outputs(
        self,
        gradients: NormGradients<ViewMut<'_>>,
    ) -> Result<NormBackwardProblem> {
        let gradients =
            NormGradients::from_array(gradients.into_array().map(|view| view.map(Strided::from)));
        let written = [
            ("d_x", gradients.x.as_ref()),
            ("d_gate", gradients.gate.as_ref()),
            ("d_weight", gradients.weight.as_ref()),
        ];
        self.forward.check(&written[..2], written[2])?;
        let [x, gate, weight] = self.forward.read();
        check::disjoint(&written, &[x, gate, weight, ("d_out", Some(&self.d_out))])?;
        Ok(NormBackwardProblem { inputs: self, gradients })
    }
}

tensors!(NormInputs: x, gate, weight);
tensors!(NormProblem: inputs, out);
tensors!(NormGradients<Strided>: x = "d_x", gate = "d_gate", weight = "d_weight");
tensors!(NormBackwardInputs: forward, d_out);
tensors!(NormBackwardProblem: inputs, gradients);
