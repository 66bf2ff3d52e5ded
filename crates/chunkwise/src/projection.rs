//! One projection out of a weight that stores several.

use std::marker::PhantomData;

use chunkwise_core::projection::ProjectionInputs;

use crate::{
    Call, Context, Interleaving, Plan, ProjectionOptions, Result, Tensor, TensorSpec, View, ViewMut,
};

/// Computes one projection of `x`, `[..., in]`, out of a weight `[heads * period, in]` that stores
/// several projections head by head.
///
/// Output column `h * width + c` uses row `h * period + offset + c` of the weight and of the bias.
/// The weight is read where it is. Sums are f32, and are rounded once, to the type of `x`.
///
/// # Errors
/// A wrong shape, type, device or range is refused by name before anything is written.
///
/// # Example
/// Two heads, each with one row of q, of k and of v. This takes k:
///
/// ```
/// use chunkwise::{Interleaving, ProjectionOptions, View, interleaved_linear};
///
/// let x = View::new(&[10.0f32], &[1, 1])?;
/// let weight = View::new(&[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0], &[6, 1])?;
/// let rows = Interleaving { offset: 1, width: 1, period: 3 };
/// let k = interleaved_linear(x, weight, rows, ProjectionOptions::default())?;
/// assert_eq!(k.to_vec::<f32>()?, [20.0, 50.0]);
/// # Ok::<(), chunkwise::Error>(())
/// ```
pub fn interleaved_linear(
    x: View<'_>,
    weight: View<'_>,
    interleaving: Interleaving,
    options: ProjectionOptions<'_>,
) -> Result<Tensor> {
    let call = InterleavedLinear::new(x, weight, interleaving, options)?;
    let mut out = Tensor::allocate(call.output_spec())?;
    call.plan(out.view_mut(), &Context::default())?.run_allocating()?;
    Ok(out)
}

/// A call of [`interleaved_linear`] with validated inputs, for callers who bring their own memory.
#[derive(Debug)]
pub struct InterleavedLinear<'a> {
    inputs: ProjectionInputs,
    borrows: PhantomData<View<'a>>,
}

impl<'a> InterleavedLinear<'a> {
    /// Validates the inputs.
    pub fn new(
        x: View<'a>,
        weight: View<'a>,
        interleaving: Interleaving,
        options: ProjectionOptions<'a>,
    ) -> Result<Self> {
        let inputs = ProjectionInputs::new(x, weight, interleaving, options)?;
        Ok(Self { inputs, borrows: PhantomData })
    }

    /// The output that [`interleaved_linear`] would allocate.
    pub fn output_spec(&self) -> TensorSpec {
        self.inputs.output_spec()
    }

    /// Validates the output and chooses the kernel. `out` may have any floating type and any strides,
    /// but must not overlap itself or an input.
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
