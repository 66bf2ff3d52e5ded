//! What the fuzz targets share: the fuzzer's bytes as choices, and tensors that are nearly right.

mod choices;
mod gpu;
mod tensors;

pub use choices::Choices;
pub use tensors::Tensors;
