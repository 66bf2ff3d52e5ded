//! The gated RMS norm.

use std::marker::PhantomData;

use chunkwise_core::norm::{NormBackwardInputs, NormInputs};

use crate::{
    Call, Context, NormGradients, NormOptions, Plan, Result, Tensor, TensorSpec, View, ViewMut,
};

/// Normalises the last axis of `x`, and gates it.
///
/// `x`, `gate` and the output are `[..., D]`, and the output has the type of `x`. The arithmetic is
/// f32, and the result is rounded once:
///
/// ```text
/// y = x / sqrt(mean(x^2) + eps) * weight * activation(gate)
/// ```
///
/// # Errors
/// A wrong shape, type, device or value is refused by name before anything is written. A call on a
/// GPU says so if the driver or NVRTC is missing.
///
/// # Example
/// ```
/// use chunkwise::{NormActivation, NormOptions, View, gated_rms_norm};
///
/// let x = View::new(&[2.0f32, -2.0], &[1, 2])?;
/// let mut options = NormOptions::default();
/// (options.activation, options.eps) = (NormActivation::Sigmoid, 0.0);
/// let y = gated_rms_norm(x, View::new(&[0.0f32; 2], &[1, 2])?, options)?;
/// assert_eq!(y.to_vec::<f32>()?, [0.5, -0.5]);
/// # Ok::<(), chunkwise::Error>(())
/// ```
pub fn gated_rms_norm(x: View<'_>, gate: View<'_>, options: NormOptions<'_>) -> Result<Tensor> {
    let call = GatedRmsNorm::new(x, gate, options)?;
    let mut out = Tensor::allocate(call.output_spec())?;
    call.plan(out.view_mut(), &Context::default())?.run_allocating()?;
    Ok(out)
}

/// A call of [`gated_rms_norm`] with validated inputs, for callers who bring their own memory.
#[derive(Debug)]
pub struct GatedRmsNorm<'a> {
    inputs: NormInputs,
    borrows: PhantomData<ViewMut<'a>>,
}

impl<'a> GatedRmsNorm<'a> {
    /// Validates the inputs.
    pub fn new(x: View<'a>, gate: View<'a>, options: NormOptions<'a>) -> Result<Self> {
        Ok(Self { inputs: NormInputs::new(x, gate, options)?, borrows: PhantomData })
    }

    /// The output that [`gated_rms_norm`] would allocate.
    pub fn output_spec(&self) -> TensorSpec {
        self.inputs.output_spec()
    }

    /// Validates the output and chooses the kernel. `out` may have any floating type and any
    /// strides, but must not overlap itself or an input. On a GPU it needs no scratch memory.
    pub fn plan(self, out: ViewMut<'a>, context: &Context<'a>) -> Result<Plan<'a>> {
        self.with_output(out)?.plan(context)
    }

    /// Validates the tensors that [`Self::plan`] takes, and gives the call for a
    /// [`ReusablePlan`](crate::ReusablePlan).
    pub fn with_output(self, out: ViewMut<'a>) -> Result<Call<'a>> {
        let problem = self.inputs.with_output(out)?;
        // SAFETY: the problem was just validated, from views that live for `'a`.
        Ok(unsafe { Call::new(problem, problem.out.device()) })
    }
}

/// Returns the gradient of every input that [`gated_rms_norm`] was given.
///
/// `x`, `gate` and `options` are those of the forward call, and `d_out` is the gradient of its
/// output. The same call gives the same bits.
///
/// # Errors
/// As for [`gated_rms_norm`].
///
/// # Example
/// ```
/// use chunkwise::{NormActivation, NormOptions, View, gated_rms_norm_backward};
///
/// let x = View::new(&[2.0f32, -2.0], &[1, 2])?;
/// let (gate, d_out) = (View::new(&[0.0f32; 2], &[1, 2])?, View::new(&[1.0f32; 2], &[1, 2])?);
/// let mut options = NormOptions::default();
/// (options.activation, options.eps) = (NormActivation::Sigmoid, 0.0);
/// let gradients = gated_rms_norm_backward(x, gate, options, d_out)?;
/// assert_eq!(gradients.x.unwrap().to_vec::<f32>()?, [0.25, 0.25]);
/// assert_eq!(gradients.gate.unwrap().to_vec::<f32>()?, [0.25, -0.25]);
/// # Ok::<(), chunkwise::Error>(())
/// ```
pub fn gated_rms_norm_backward(
    x: View<'_>,
    gate: View<'_>,
    options: NormOptions<'_>,
    d_out: View<'_>,
) -> Result<NormGradients<Tensor>> {
    let call = GatedRmsNormBackward::new(x, gate, options, d_out)?;
    let mut tensors = Tensor::allocate_each(call.gradient_specs().into_array())?;
    let views = tensors.each_mut().map(|tensor| tensor.as_mut().map(Tensor::view_mut));
    call.plan(NormGradients::from_array(views), &Context::default())?.run_allocating()?;
    Ok(NormGradients::from_array(tensors))
}

/// A call of [`gated_rms_norm_backward`] with validated inputs, for callers who bring their own
/// memory or want only some of the gradients.
#[derive(Debug)]
pub struct GatedRmsNormBackward<'a> {
    inputs: NormBackwardInputs,
    borrows: PhantomData<ViewMut<'a>>,
}

impl<'a> GatedRmsNormBackward<'a> {
    /// Validates the inputs.
    pub fn new(
        x: View<'a>,
        gate: View<'a>,
        options: NormOptions<'a>,
        d_out: View<'a>,
    ) -> Result<Self> {
        Ok(Self { inputs: NormBackwardInputs::new(x, gate, options, d_out)?, borrows: PhantomData })
    }

    /// The gradients that [`gated_rms_norm_backward`] would allocate.
    pub fn gradient_specs(&self) -> NormGradients<TensorSpec> {
        self.inputs.gradient_specs()
    }

    /// Validates the tensors that take the wanted gradients, and chooses the kernels. They may have
    /// any floating type and any strides, but must not overlap themselves, each other or an input.
    /// They are overwritten, not added to.
    pub fn plan(
        self,
        gradients: NormGradients<ViewMut<'a>>,
        context: &Context<'a>,
    ) -> Result<Plan<'a>> {
        self.with_outputs(gradients)?.plan(context)
    }

    /// Validates the tensors that [`Self::plan`] takes, and gives the call for a
    /// [`ReusablePlan`](crate::ReusablePlan).
    pub fn with_outputs(self, gradients: NormGradients<ViewMut<'a>>) -> Result<Call<'a>> {
        let problem = self.inputs.with_outputs(gradients)?;
        // SAFETY: the problem was just validated, from views that live for `'a`.
        Ok(unsafe { Call::new(problem, problem.inputs.d_out.device()) })
    }
}
