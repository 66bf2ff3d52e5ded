//! The causal depthwise convolution: its options and their validation.

mod backward;
mod columns;
mod ids;
mod options;
mod problem;

pub use backward::{ConvBackwardInputs, ConvBackwardProblem, ConvGradients};
pub use columns::Columns;
pub use ids::TokenIds;
pub use options::{ConvActivation, ConvOptions, LeadingId};
pub use problem::{ConvInputs, ConvProblem, MAX_WIDTH, is_time_fastest};
