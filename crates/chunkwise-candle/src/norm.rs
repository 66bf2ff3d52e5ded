//! The gated RMS norm.

use candle_core::{Result, Tensor};
use chunkwise::GatedRmsNorm;

use crate::NormActivation;
use crate::arguments::Arguments;
use crate::borrowed::Borrowed;

/// [`chunkwise::NormOptions`], with the same defaults.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct NormOptions<'a> {
    /// `[D]`, or `[G, D]` with a row for each group. By default ones.
    pub weight: Option<&'a Tensor>,
    /// Applied to the gate.
    pub activation: NormActivation,
    /// Added to the mean square.
    pub eps: f32,
    /// Whether `x * activation(gate)` is normalised, as in Mamba-2.
    pub gate_first: bool,
}

impl Default for NormOptions<'_> {
    fn default() -> Self {
        let chunkwise::NormOptions { activation, eps, gate_first, .. } = Default::default();
        Self { weight: None, activation, eps, gate_first }
    }
}

impl NormOptions<'_> {
    pub(crate) fn views<'b>(
        &self,
        of: &'b Borrowed<'_>,
    ) -> chunkwise::Result<chunkwise::NormOptions<'b>> {
        let mut options = chunkwise::NormOptions::default();
        options.weight = of.optional(self.weight)?;
        options.activation = self.activation;
        options.eps = self.eps;
        options.gate_first = self.gate_first;
        Ok(options)
    }
}

/// [`chunkwise::gated_rms_norm`]. `x`, `gate` and the output are `[..., D]`.
pub fn gated_rms_norm(x: &Tensor, gate: &Tensor, options: NormOptions<'_>) -> Result<Tensor> {
    let arguments = Arguments::default().read("x", x).read("gate", gate);
    arguments.read("weight", options.weight).borrow(|of| {
        let call = GatedRmsNorm::new(of.view(x)?, of.view(gate)?, options.views(of)?)?;
        of.run(call.output_spec(), |out, context| call.plan(out, context))
    })
}
