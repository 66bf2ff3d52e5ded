//! `chunkwise._native`: torch tensors in, the `chunkwise` crate's plans run, torch tensors out.
//!
//! It links against neither libtorch nor CUDA. Every function takes its arguments by position, and
//! returns `None` without running where autograd must record the call. The Python layer then calls
//! it again from inside an autograd function, so a call without gradients pays for none of that.

mod arguments;
mod attention;
mod call;
mod conv;
mod error;
mod norm;
mod state;
mod tensor;
mod threads;
mod torch;
mod trace;

#[pyo3::pymodule(name = "_native")]
mod native {
    use std::path::PathBuf;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::attention::linear_attention;
    #[pymodule_export]
    use crate::conv::{ConvStyle, causal_conv, causal_conv_backward};
    #[pymodule_export]
    use crate::norm::{gated_rms_norm, gated_rms_norm_backward};
    #[pymodule_export]
    use crate::threads::note_fork;
    #[pymodule_export]
    use crate::trace::set_tracing;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// Names folders of Python packages in which to look for NVRTC.
    #[pyfunction]
    fn add_package_folders(folders: Vec<PathBuf>) {
        chunkwise_cuda::runtime::add_package_folders(folders);
    }
}
