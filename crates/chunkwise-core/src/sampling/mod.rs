//! Min-p renormalisation and sampling: their options and their validation.

mod cuts;
mod per_row;
mod problem;

pub use cuts::Cuts;
pub use per_row::{PerRow, RowValues};
pub use problem::{
    MinPInputs, MinPOptions, MinPProblem, SampleInputs, SampleOptions, SampleProblem, fraction_bits,
};
