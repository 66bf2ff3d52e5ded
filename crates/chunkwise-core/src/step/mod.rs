//! A layer's decoding step, which is a convolution, linear attention and a gated norm in one call:
//! its options and their validation.

mod channels;
mod problem;
mod stages;

pub use channels::ChannelOrder;
pub use problem::{StepInputs, StepOptions, StepProblem};
pub use stages::Stages;
