//! One projection out of a weight that stores several.

use std::ops::Range;

use candle_core::{Result, Tensor};
use chunkwise::InterleavedLinear;

use crate::Interleaving;
use crate::arguments::Arguments;

/// [`chunkwise::ProjectionOptions`], with the same defaults.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ProjectionOptions<'a> {
    /// `[heads * period]`, interleaved like the weight.
    pub bias: Option<&'a Tensor>,
    /// The heads to compute. By default all.
    pub heads: Option<Range<usize>>,
}

/// [`chunkwise::interleaved_linear`]. `x` is `[..., in]`, `weight` is `[heads * period, in]`, and the
/// output is `[..., chosen heads * width]`.
pub fn interleaved_linear(
    x: &Tensor,
    weight: &Tensor,
    interleaving: Interleaving,
    options: ProjectionOptions<'_>,
) -> Result<Tensor> {
    let ProjectionOptions { bias, heads } = options;
    Arguments::default().read("x", x).read("weight", weight).read("bias", bias).borrow(|of| {
        let mut options = chunkwise::ProjectionOptions::default();
        options.bias = of.optional(bias)?;
        options.heads = heads;
        let call = InterleavedLinear::new(of.view(x)?, of.view(weight)?, interleaving, options)?;
        of.run(call.output_spec(), |out, context| call.plan(out, context))
    })
}
