//! Linear attention.

use std::marker::PhantomData;

use chunkwise_core::attention::{AttentionBackwardInputs, AttentionInputs};

use crate::{
    AttentionGradients, AttentionOptions, Call, Context, Plan, Result, Tensor, TensorSpec, View,
    ViewMut,
};

/// Runs linear attention of any kind, and returns the output and, if asked for, the final state.
///
/// `q` and `k` are `[B, T, H, K]`; `v` and the output are `[B, T, HV, V]`; the state is
/// `[N, HV, K, V]`, returned in f32. Value head `h` uses key head `h / (HV / H)`. For each token:
///
/// ```text
/// S <- diag(exp(log_decay)) S
/// S <- S + k v^T                    without beta
/// S <- S + beta k (v - S^T k)^T     with beta
/// o  = scale S^T q + skip * v
/// ```
///
/// With `k` `[B, T, n, H, K]`, `v` `[B, T, n, HV, V]` and `beta` `[B, T, n, HV]`, a token decays the
/// state once, makes n <= 4 delta updates in turn, and then gives its output.
///
/// # Errors
/// A wrong shape, type, device or value is refused by name before anything is written, and so are K
/// above 256 and V above 1024. A call on a GPU says so if the driver or NVRTC is missing.
///
/// # Example
/// The delta rule with beta 0.5 closes half of the gap to `v` with each token:
///
/// ```
/// use chunkwise::{AttentionOptions, View, linear_attention};
///
/// let ones = View::new(&[1.0f32; 4], &[1, 4, 1, 1])?;
/// let mut options = AttentionOptions::default();
/// options.beta = Some(View::new(&[0.5f32; 4], &[1, 4, 1])?);
/// let (o, _) = linear_attention(ones, ones, ones, options)?;
/// assert_eq!(o.to_vec::<f32>()?, [0.5, 0.75, 0.875, 0.9375]);
/// # Ok::<(), chunkwise::Error>(())
/// ```
pub fn linear_attention(
    q: View<'_>,
    k: View<'_>,
    v: View<'_>,
    options: AttentionOptions<'_>,
) -> Result<(Tensor, Option<Tensor>)> {
    let call = LinearAttention::new(q, k, v, options)?;
    let mut out = Tensor::allocate(call.output_spec())?;
    let mut state = call.state_spec().map(Tensor::allocate).transpose()?;
    call.plan(out.view_mut(), state.as_mut().map(Tensor::view_mut), &Context::default())?
        .run_allocating()?;
    Ok((out, state))
}

/// A call of [`linear_attention`] with validated inputs, for callers who bring their own memory.
///
/// ```
/// use chunkwise::{AttentionOptions, Context, LinearAttention, View, ViewMut};
///
/// let ones = View::new(&[1.0f32; 3], &[1, 3, 1, 1])?;
/// let call = LinearAttention::new(ones, ones, ones, AttentionOptions::default())?;
/// let mut out = [0.0f32; 3];
/// let mut plan = call.plan(ViewMut::new(&mut out, &[1, 3, 1, 1])?, None, &Context::default())?;
/// let bytes = plan.scratch_bytes();
/// plan.run(Some(ViewMut::new(&mut vec![0u8; bytes], &[bytes])?))?;
/// drop(plan);
/// assert_eq!(out, [1.0, 2.0, 3.0]);
/// # Ok::<(), chunkwise::Error>(())
/// ```
#[derive(Debug)]
pub struct LinearAttention<'a> {
    inputs: AttentionInputs,
    borrows: PhantomData<ViewMut<'a>>,
}

impl<'a> LinearAttention<'a> {
    /// Validates the inputs.
    pub fn new(
        q: View<'a>,
        k: View<'a>,
        v: View<'a>,
        options: AttentionOptions<'a>,
    ) -> Result<Self> {
        Ok(Self { inputs: AttentionInputs::new(q, k, v, options)?, borrows: PhantomData })
    }

    /// The output that [`linear_attention`] would allocate.
    pub fn output_spec(&self) -> TensorSpec {
        self.inputs.output_spec()
    }

    /// The final state that [`linear_attention`] would allocate, if `return_state` is on.
    pub fn state_spec(&self) -> Option<TensorSpec> {
        self.inputs.state_spec()
    }

    /// Validates the outputs and chooses the kernels. `final_state` is given exactly when
    /// `return_state` is on. Both may have any floating type and any strides, but must not overlap
    /// themselves, each other or an input.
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

/// Returns the gradient of every floating input that [`linear_attention`] was given.
///
/// `q`, `k`, `v` and `options` are those of the forward call; nothing that it computed is needed.
/// `d_out` is the gradient of its output, and `d_final_state` that of its returned state, if any.
/// The same call gives the same bits.
///
/// # Errors
/// As for [`linear_attention`]. A pool is refused too.
///
/// # Example
/// Without decay or the delta rule, a value counts in its own output and in every later one:
///
/// ```
/// use chunkwise::{AttentionOptions, View, linear_attention_backward};
///
/// let ones = View::new(&[1.0f32; 3], &[1, 3, 1, 1])?;
/// let options = AttentionOptions::default();
/// let gradients = linear_attention_backward(ones, ones, ones, options, ones, None)?;
/// assert_eq!(gradients.v.unwrap().to_vec::<f32>()?, [3.0, 2.0, 1.0]);
/// # Ok::<(), chunkwise::Error>(())
/// ```
pub fn linear_attention_backward(
    q: View<'_>,
    k: View<'_>,
    v: View<'_>,
    options: AttentionOptions<'_>,
    d_out: View<'_>,
    d_final_state: Option<View<'_>>,
) -> Result<AttentionGradients<Tensor>> {
    let call = LinearAttentionBackward::new(q, k, v, options, d_out, d_final_state)?;
    let mut tensors = Tensor::allocate_each(call.gradient_specs().into_array())?;
    let views = tensors.each_mut().map(|tensor| tensor.as_mut().map(Tensor::view_mut));
    call.plan(AttentionGradients::from_array(views), &Context::default())?.run_allocating()?;
    Ok(AttentionGradients::from_array(tensors))
}

/// A call of [`linear_attention_backward`] with validated inputs, for callers who bring their own
/// memory or want only some of the gradients.
#[derive(Debug)]
pub struct LinearAttentionBackward<'a> {
    inputs: AttentionBackwardInputs,
    borrows: PhantomData<ViewMut<'a>>,
}

impl<'a> LinearAttentionBackward<'a> {
    /// Validates the inputs.
    pub fn new(
        q: View<'a>,
        k: View<'a>,
        v: View<'a>,
        options: AttentionOptions<'a>,
        d_out: View<'a>,
        d_final_state: Option<View<'a>>,
    ) -> Result<Self> {
        let inputs = AttentionBackwardInputs::new(q, k, v, options, d_out, d_final_state)?;
        Ok(Self { inputs, borrows: PhantomData })
    }

    /// The gradients that [`linear_attention_backward`] would allocate.
    pub fn gradient_specs(&self) -> AttentionGradients<TensorSpec> {
        self.inputs.gradient_specs()
    }

    /// Validates the tensors that take the wanted gradients, and chooses the kernels. They may have
    /// any floating type and any strides, but must not overlap themselves, each other or an input.
    /// They are overwritten, not added to.
    pub fn plan(
        self,
        gradients: AttentionGradients<ViewMut<'a>>,
        context: &Context<'a>,
    ) -> Result<Plan<'a>> {
        self.with_outputs(gradients)?.plan(context)
    }

    /// Validates the tensors that [`Self::plan`] takes, and gives the call for a
    /// [`ReusablePlan`](crate::ReusablePlan).
    pub fn with_outputs(self, gradients: AttentionGradients<ViewMut<'a>>) -> Result<Call<'a>> {
        let problem = self.inputs.with_outputs(gradients)?;
        // SAFETY: the problem was just validated, from views that live for `'a`.
        Ok(unsafe { Call::new(problem, problem.inputs.d_out.device()) })
    }
}
