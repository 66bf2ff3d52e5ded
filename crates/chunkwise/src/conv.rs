//! The causal depthwise convolution.

use std::marker::PhantomData;

use chunkwise_core::conv::{ConvBackwardInputs, ConvInputs};

use crate::{
    Call, Context, ConvGradients, ConvOptions, Plan, Result, Tensor, TensorSpec, View, ViewMut,
};

/// Convolves each channel with its own taps, and returns the output and, if asked for, the final
/// state.
///
/// `x` and the output are `[B, T, D]`, in the same type and memory order. `weight` is `[D, W]`, with
/// its last tap on the current token. The state `[N, D, L]` holds the last L values of u, newest last.
///
/// ```text
/// u[t] = x[t] * input_gate[t], rounded to the type of x
/// s[t] = sum over k of weight[k] * u[t - (W - 1 - k) * dilation] + bias
/// y[t] = activation(s[t]) * output_gate[t] + residual[t]
/// ```
///
/// Taps are summed in f32, oldest first, then the bias is added, and the result is rounded once. So
/// a sequence gives the same bits in one call as it does token by token.
///
/// # Errors
/// A wrong shape, type, device or value is refused by name before anything is written, and so is W
/// above 16. A call on a GPU says so if the driver or NVRTC is missing.
///
/// # Example
/// ```
/// use chunkwise::{ConvOptions, View, causal_conv};
///
/// let x = View::new(&[1.0f32, 2.0, 3.0, 4.0, 5.0], &[1, 5, 1])?;
/// let weight = View::new(&[1.0f32, 2.0, 3.0, 4.0], &[1, 4])?;
/// let mut options = ConvOptions::default();
/// options.return_state = true;
/// let (y, state) = causal_conv(x, weight, options)?;
/// assert_eq!(y.to_vec::<f32>()?, [4.0, 11.0, 20.0, 30.0, 40.0]);
/// assert_eq!(state.unwrap().to_vec::<f32>()?, [3.0, 4.0, 5.0]);
/// # Ok::<(), chunkwise::Error>(())
/// ```
pub fn causal_conv(
    x: View<'_>,
    weight: View<'_>,
    options: ConvOptions<'_>,
) -> Result<(Tensor, Option<Tensor>)> {
    let call = CausalConv::new(x, weight, options)?;
    let mut out = Tensor::allocate(call.output_spec())?;
    let mut state = call.state_spec().map(Tensor::allocate).transpose()?;
    call.plan(out.view_mut(), state.as_mut().map(Tensor::view_mut), &Context::default())?
        .run_allocating()?;
    Ok((out, state))
}

/// A call of [`causal_conv`] with validated inputs, for callers who bring their own memory.
///
/// One decoding step that shifts its state in place:
///
/// ```
/// use chunkwise::{CausalConv, Context, ConvOptions, Pool, State, View, ViewMut};
///
/// let (mut state, mut y) = ([1.0f32, 2.0, 3.0], [0.0f32]);
/// let mut options = ConvOptions::default();
/// options.state = Some(State::Pool(Pool::new(ViewMut::new(&mut state, &[1, 1, 3])?)));
/// let weight = View::new(&[1.0f32, 2.0, 3.0, 4.0], &[1, 4])?;
/// let call = CausalConv::new(View::new(&[5.0f32], &[1, 1, 1])?, weight, options)?;
/// let mut plan = call.plan(ViewMut::new(&mut y, &[1, 1, 1])?, None, &Context::default())?;
/// let bytes = plan.scratch_bytes();
/// plan.run(Some(ViewMut::new(&mut vec![0u8; bytes], &[bytes])?))?;
/// drop(plan);
/// assert_eq!((y, state), ([34.0], [2.0, 3.0, 5.0]));
/// # Ok::<(), chunkwise::Error>(())
/// ```
#[derive(Debug)]
pub struct CausalConv<'a> {
    inputs: ConvInputs,
    borrows: PhantomData<ViewMut<'a>>,
}

impl<'a> CausalConv<'a> {
    /// Validates the inputs.
    pub fn new(x: View<'a>, weight: View<'a>, options: ConvOptions<'a>) -> Result<Self> {
        Ok(Self { inputs: ConvInputs::new(x, weight, options)?, borrows: PhantomData })
    }

    /// The output that [`causal_conv`] would allocate.
    pub fn output_spec(&self) -> TensorSpec {
        self.inputs.output_spec()
    }

    /// The final state that [`causal_conv`] would allocate, if `return_state` is on. It has the
    /// given state's L and type, or else `(W - 1) * dilation` and the type of `x`.
    pub fn state_spec(&self) -> Option<TensorSpec> {
        self.inputs.state_spec()
    }

    /// Validates the outputs and chooses the kernels. `final_state` is given exactly when
    /// `return_state` is on. Both may have any floating type and any strides, but must not overlap
    /// themselves, each other or an input. On a GPU it needs no scratch memory.
    pub fn plan(
        self,
        out: ViewMut<'a>,
        final_state: Option<ViewMut<'a>>,
        context: &Context<'a>,
    ) -> Result<Plan<'a>> {
        self.with_outputs(out, final_state)?.plan(context)
    }

    /// Validates the tensors that [`Self::plan`] takes, and gives the call for a
    /// [`ReusablePlan`](crate::ReusablePlan).
    pub fn with_outputs(
        self,
        out: ViewMut<'a>,
        final_state: Option<ViewMut<'a>>,
    ) -> Result<Call<'a>> {
        let problem = self.inputs.with_outputs(out, final_state)?;
        // SAFETY: the problem was just validated, from views that live for `'a`.
        Ok(unsafe { Call::new(problem, problem.out.device()) })
    }
}

/// Returns the gradient of every floating input that [`causal_conv`] was given.
///
/// `x`, `weight` and `options` are those of the forward call. `d_out` is the gradient of its output,
/// and `d_final_state` that of its returned state, if any. The same call gives the same bits.
///
/// # Errors
/// As for [`causal_conv`]. A pool is refused too.
///
/// # Example
/// ```
/// use chunkwise::{ConvOptions, View, causal_conv_backward};
///
/// let x = View::new(&[1.0f32, 2.0, 3.0, 4.0, 5.0], &[1, 5, 1])?;
/// let weight = View::new(&[1.0f32, 2.0, 3.0, 4.0], &[1, 4])?;
/// let ones = View::strided(&[1.0f32], &[1, 5, 1], &[0, 0, 0])?;
/// let gradients = causal_conv_backward(x, weight, ConvOptions::default(), ones, None)?;
/// assert_eq!(gradients.x.unwrap().to_vec::<f32>()?, [10.0, 10.0, 9.0, 7.0, 4.0]);
/// assert_eq!(gradients.weight.unwrap().to_vec::<f32>()?, [3.0, 6.0, 10.0, 15.0]);
/// # Ok::<(), chunkwise::Error>(())
/// ```
pub fn causal_conv_backward(
    x: View<'_>,
    weight: View<'_>,
    options: ConvOptions<'_>,
    d_out: View<'_>,
    d_final_state: Option<View<'_>>,
) -> Result<ConvGradients<Tensor>> {
    let call = CausalConvBackward::new(x, weight, options, d_out, d_final_state)?;
    let mut tensors = Tensor::allocate_each(call.gradient_specs().into_array())?;
    let views = tensors.each_mut().map(|tensor| tensor.as_mut().map(Tensor::view_mut));
    call.plan(ConvGradients::from_array(views), &Context::default())?.run_allocating()?;
    Ok(ConvGradients::from_array(tensors))
}

/// A call of [`causal_conv_backward`] with validated inputs, for callers who bring their own memory
/// or want only some of the gradients.
#[derive(Debug)]
pub struct CausalConvBackward<'a> {
    inputs: ConvBackwardInputs,
    borrows: PhantomData<ViewMut<'a>>,
}

impl<'a> CausalConvBackward<'a> {
    /// Validates the inputs. The residual's values are not read, so `options` may leave it out.
    pub fn new(
        x: View<'a>,
        weight: View<'a>,
        options: ConvOptions<'a>,
        d_out: View<'a>,
        d_final_state: Option<View<'a>>,
    ) -> Result<Self> {
        let inputs = ConvBackwardInputs::new(x, weight, options, d_out, d_final_state)?;
        Ok(Self { inputs, borrows: PhantomData })
    }

    /// The gradients that [`causal_conv_backward`] would allocate.
    pub fn gradient_specs(&self) -> ConvGradients<TensorSpec> {
        self.inputs.gradient_specs()
    }

    /// Validates the tensors that take the wanted gradients, and chooses the kernels. They may have
    /// any floating type and any strides, but must not overlap themselves, each other or an input.
    /// They are overwritten, not added to.
    pub fn plan(
        self,
        gradients: ConvGradients<ViewMut<'a>>,
        context: &Context<'a>,
    ) -> Result<Plan<'a>> {
        self.with_outputs(gradients)?.plan(context)
    }

    /// Validates the tensors that [`Self::plan`] takes, and gives the call for a
    /// [`ReusablePlan`](crate::ReusablePlan).
    pub fn with_outputs(self, gradients: ConvGradients<ViewMut<'a>>) -> Result<Call<'a>> {
        let problem = self.inputs.with_outputs(gradients)?;
        // SAFETY: the problem was just validated, from views that live for `'a`.
        Ok(unsafe { Call::new(problem, problem.inputs.d_out.device()) })
    }
}
