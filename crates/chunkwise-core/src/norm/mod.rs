//! The gated RMS norm: its options and their validation.

mod problem;
mod rows;

pub use problem::{
    NormActivation, NormBackwardInputs, NormBackwardProblem, NormGradients, NormInputs,
    NormOptions, NormProblem,
};
pub use rows::RowAxes;
