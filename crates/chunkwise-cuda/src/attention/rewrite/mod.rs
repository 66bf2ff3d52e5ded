//! The backward pass of a call with Mamba-2's options or several updates a token, as that of a plain one.
//!
//! This serves every such call that no backward kernel takes as it is. It is reported as tuned only if no tensor
//! but the decay passes through scratch memory, which takes the sweep.
//!
//! - The gate is applied beforehand, and v is multiplied by dt. The skip is added afterwards.
//! - Each update becomes a token. The first of a token has its decay, and the last its query and output.

mod backward;
mod gates;
mod place;
mod plain;
mod rows;

use chunkwise_core::attention::AttentionInputs;

pub(super) use self::backward::backward;
pub(super) use self::gates::GateGradients;
pub(super) use self::place::{Place, by_update};
pub(super) use self::rows::Rows;
use crate::Kernel;

/// Whether a call has options that the kernels for plain calls do not know.
pub(super) fn has_options(inputs: &AttentionInputs) -> bool {
    inputs.has_mamba_options() || inputs.updates > 1
}

pub(super) fn catalogue() -> [Kernel; 4] {
    [rows::kernel(), gates::kernel(), gates::gradient_kernel(), backward::value_kernel()]
}
