//! Min-p renormalisation, and sampling from logits.

use std::marker::PhantomData;

use chunkwise_core::sampling::{MinPInputs, SampleInputs};

use crate::{
    Call, Context, MinPOptions, PerRow, Plan, Result, SampleOptions, Tensor, TensorSpec, View,
    ViewMut,
};

/// Keeps each `p >= min_p * max(p)` of every row of `probs`, `[rows, vocab]`, zeroes the rest, and
/// divides by `max(kept sum, 1e-20)`. The comparison is made in f32. A row with a NaN becomes zeros.
/// The options' top-k and top-p cut the row first.
///
/// # Errors
/// A wrong shape, type or device, or a parameter out of its range, is refused by name before anything
/// is written. Values in GPU memory cannot be: there a negative `min_p` counts as 0, and any other
/// bad value keeps nothing of its row.
///
/// # Example
/// ```
/// use chunkwise::{MinPOptions, View, min_p_renorm};
///
/// let probs = View::new(&[0.6f32, 0.2, 0.1, 0.1], &[1, 4])?;
/// let kept = min_p_renorm(probs, 0.25.into(), MinPOptions::default())?;
/// assert_eq!(kept.to_vec::<f32>()?, [0.75, 0.25, 0.0, 0.0]);
/// # Ok::<(), chunkwise::Error>(())
/// ```
pub fn min_p_renorm(
    probs: View<'_>,
    min_p: PerRow<'_, f32>,
    options: MinPOptions<'_>,
) -> Result<Tensor> {
    let call = MinPRenorm::new(probs, min_p, options)?;
    let mut out = Tensor::allocate(call.output_spec())?;
    call.plan(out.view_mut(), &Context::default())?.run_allocating()?;
    Ok(out)
}

/// A call of [`min_p_renorm`] with validated inputs, for callers who bring their own memory.
#[derive(Debug)]
pub struct MinPRenorm<'a> {
    inputs: MinPInputs,
    borrows: PhantomData<View<'a>>,
}

impl<'a> MinPRenorm<'a> {
    /// Validates the inputs.
    pub fn new(probs: View<'a>, min_p: PerRow<'a, f32>, options: MinPOptions<'a>) -> Result<Self> {
        Ok(Self { inputs: MinPInputs::new(probs, min_p, options)?, borrows: PhantomData })
    }

    /// The output that [`min_p_renorm`] would allocate.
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

/// Draws one token from each row of `logits`, `[rows, vocab]`, after temperature, softmax, top-k,
/// top-p and min-p. Returns their ids, `[rows]` in i64.
///
/// A draw depends on its own row, seed and offset alone, and is the same on every device. Where one
/// number is the seed of all rows, the row's index joins the generator's counter; row 0 then draws as
/// it would with a seed of its own. A token of probability 0 is never drawn. A row with a NaN or
/// `+inf`, or with no finite logit, gives -1.
///
/// # Errors
/// A wrong shape, type, device or value is refused by name before anything is written. A value in
/// GPU memory cannot be: out of range, it makes its row give -1.
///
/// # Example
/// ```
/// use chunkwise::{SampleOptions, View, sample};
///
/// let logits = View::new(&[0.0f32, 9.0, 1.0, 2.0, f32::NAN, 0.0], &[2, 3])?;
/// let mut options = SampleOptions::default();
/// (options.top_k, options.top_p) = (20.into(), 0.95.into());
/// assert_eq!(sample(logits, 7.into(), options)?.to_vec::<i64>()?, [1, -1]);
/// # Ok::<(), chunkwise::Error>(())
/// ```
pub fn sample(
    logits: View<'_>,
    seed: PerRow<'_, u64>,
    options: SampleOptions<'_>,
) -> Result<Tensor> {
    let call = Sample::new(logits, seed, options)?;
    let mut out = Tensor::allocate(call.output_spec())?;
    call.plan(out.view_mut(), &Context::default())?.run_allocating()?;
    Ok(out)
}

/// A call of [`sample`] with validated inputs, for callers who bring their own memory.
#[derive(Debug)]
pub struct Sample<'a> {
    inputs: SampleInputs,
    borrows: PhantomData<View<'a>>,
}

impl<'a> Sample<'a> {
    /// Validates the inputs.
    pub fn new(
        logits: View<'a>,
        seed: PerRow<'a, u64>,
        options: SampleOptions<'a>,
    ) -> Result<Self> {
        Ok(Self { inputs: SampleInputs::new(logits, seed, options)?, borrows: PhantomData })
    }

    /// The output that [`sample`] would allocate.
    pub fn output_spec(&self) -> TensorSpec {
        self.inputs.output_spec()
    }

    /// Validates the output and chooses the kernel. `out` is i64 or i32 with any stride, and must not
    /// overlap itself or an input.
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
