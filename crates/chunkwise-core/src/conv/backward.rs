//! The validation of the convolution's backward pass.

use super::problem::{AXES, STATE_AXES, spec_like};
use super::{ConvInputs, ConvOptions};
use crate::layout::tensors;
use crate::{Error, Result, State, Strided, TensorSpec, View, ViewMut, check};

/// One `T` for each input of a convolution that has a gradient. `None` means that the input was not
/// given, or that its gradient is not wanted.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct ConvGradients<T> {
    /// `[B, T, D]`.
    pub x: Option<T>,
    /// `[D, W]`.
    pub weight: Option<T>,
    /// `[D]`.
    pub bias: Option<T>,
    /// `[B, T, D]`. It equals the output's gradient, except on padding, where it is 0.
    pub residual: Option<T>,
    /// `[N, D, L]`.
    pub state: Option<T>,
    /// `[B, T, D]`.
    pub input_gate: Option<T>,
    /// `[B, T, D]`.
    pub output_gate: Option<T>,
}

impl<T> Default for ConvGradients<T> {
    fn default() -> Self {
        Self::from_array([const { None }; 7])
    }
}

impl<T> ConvGradients<T> {
    /// Every field, in the order of their declaration.
    #[doc(hidden)]
    pub fn into_array(self) -> [Option<T>; 7] {
        [
            self.x,
            self.weight,
            self.bias,
            self.residual,
            self.state,
            self.input_gate,
            self.output_gate,
        ]
    }

    /// The reverse of [`ConvGradients::into_array`].
    #[doc(hidden)]
    pub fn from_array(fields: [Option<T>; 7]) -> Self {
        let [x, weight, bias, residual, state, input_gate, output_gate] = fields;
        Self { x, weight, bias, residual, state, input_gate, output_gate }
    }
}

/// The validated inputs of a convolution's backward pass.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct ConvBackwardInputs {
    /// The forward pass's inputs. They hold no pool, and store no state.
    pub forward: ConvInputs,
    /// The gradient of the output, `[B, T, D]`.
    pub d_out: Strided,
    /// The gradient of the returned state, `[N, D, L]`.
    pub d_final_state: Option<Strided>,
}

/// The backward pass of a causal convolution, validated.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct ConvBackwardProblem {
    /// What is read.
    pub inputs: ConvBackwardInputs,
    /// What is written. Those of the state and the gates come only with those inputs.
    pub gradients: ConvGradients<Strided>,
}

impl ConvBackwardInputs {
    /// Validates everything but the tensors that take the gradients.
    pub fn new(
        x: View<'_>,
        weight: View<'_>,
        options: ConvOptions<'_>,
        d_out: View<'_>,
        d_final_state: Option<View<'_>>,
    ) -> Result<Self> {
        if let Some(State::Pool(_)) = options.state {
            return Err(Error::value("state", "a tensor where a gradient is needed", "a pool"));
        }
        let forward = ConvInputs::new(x, weight, options)?;
        let (d_out, d_final_state) = (Strided::from(d_out), d_final_state.map(Strided::from));
        check::shaped_float("d_out", &d_out, AXES, forward.x.shape())?;
        if let Some(gradient) = &d_final_state {
            check::shaped_float("d_final_state", gradient, STATE_AXES, &forward.state_shape())?;
        }
        let inputs = Self { forward, d_out, d_final_state };
        check::on_device(forward.x.device(), &inputs.upstream())?;
        Ok(inputs)
    }

    fn upstream(&self) -> [check::Named<'_>; 2] {
        [("d_out", Some(&self.d_out)), ("d_final_state", self.d_final_state.as_ref())]
    }

    /// The gradient of each given input, with that input's type, where the caller has no other wish.
    pub fn gradient_specs(&self) -> ConvGradients<TensorSpec> {
        let forward = &self.forward;
        ConvGradients {
            x: Some(spec_like(&forward.x)),
            weight: Some(TensorSpec::like(&forward.weight)),
            bias: forward.bias.as_ref().map(TensorSpec::like),
            residual: forward.residual.as_ref().map(spec_like),
            state: forward.states.source.as_ref().map(TensorSpec::like),
            input_gate: forward.input_gate.as_ref().map(spec_like),
            output_gate: forward.output_gate.as_ref().map(spec_like),
        }
    }

    /// Validates the tensors that take the gradients.
    pub fn with_outputs(
        self,
        gradients: ConvGradients<ViewMut<'_>>,
    ) -> Result<ConvBackwardProblem> {
        let forward = &self.forward;
        let tensors = gradients.into_array().map(|view| view.map(Strided::from));
        let expected: [(_, _, &[usize]); 7] = [
            ("d_x", AXES, forward.x.shape()),
            ("d_weight", "[D, W]", forward.weight.shape()),
            ("d_bias", "[D]", &[forward.channels]),
            ("d_residual", AXES, forward.x.shape()),
            ("d_state", STATE_AXES, &forward.state_shape()),
            ("d_input_gate", AXES, forward.x.shape()),
            ("d_output_gate", AXES, forward.x.shape()),
        ];
        let written: [_; 7] = std::array::from_fn(|i| (expected[i].0, tensors[i].as_ref()));
        for (tensor, (name, axes, shape)) in tensors.iter().zip(expected) {
            let Some(tensor) = tensor else { continue };
            check::shaped_float(name, tensor, axes, shape)?;
        }
        let gradients = ConvGradients::from_array(tensors);
        for (name, gradient, input_name, input) in [
            ("d_state", &gradients.state, "state", &forward.states.source),
            ("d_input_gate", &gradients.input_gate, "input_gate", &forward.input_gate),
            ("d_output_gate", &gradients.output_gate, "output_gate", &forward.output_gate),
        ] {
            if gradient.is_some() && input.is_none() {
                let expected = format!("given only with `{input_name}`");
                return Err(Error::value(name, expected, "one without it"));
            }
        }
        check::on_device(forward.x.device(), &written)?;
        check::disjoint(&written, &[&forward.read()[..], &self.upstream()].concat())?;
        Ok(ConvBackwardProblem { inputs: self, gradients })
    }
}

tensors!(ConvGradients<Strided>: x = "d_x", weight = "d_weight", bias = "d_bias",
    residual = "d_residual", state = "d_state", input_gate = "d_input_gate",
    output_gate = "d_output_gate");
tensors!(ConvBackwardInputs: forward, d_out, d_final_state);
tensors!(ConvBackwardProblem: inputs, gradients);
