//! `chunkwise._native`: torch tensors in, the `chunkwise` crate's plans run, torch tensors out.
//!
//! It links against neither libtorch nor CUDA. An operation takes its arguments as one tuple, and
//! returns `None` without running where autograd must record the call. The Python layer then calls
//! it again from inside an autograd function, so a call without gradients pays for none of that.

mod allocator;
mod arguments;
mod attention;
mod call;
mod conv;
mod error;
mod fields;
mod journal;
mod norm;
mod projection;
mod sampling;
mod shortcut;
mod state;
mod step;
mod tensor;
mod threads;
mod torch;
mod trace;
mod warmup;

#[pyo3::pymodule(name = "_native")]
mod native {
    use std::collections::HashMap;
    use std::ffi::OsString;
    use std::path::PathBuf;

    use chunkwise_core::{attention, conv};
    use chunkwise_cuda::runtime::DeviceHandle;
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::attention::{
        check_linear_attention, linear_attention, linear_attention_backward, set_batch_invariant,
    };
    #[pymodule_export]
    use crate::conv::{causal_conv, causal_conv_backward, check_causal_conv};
    use crate::fields::Fields;
    #[pymodule_export]
    use crate::journal::{flush_journal, journal_layout};
    #[pymodule_export]
    use crate::norm::{gated_rms_norm, gated_rms_norm_backward};
    #[pymodule_export]
    use crate::projection::{interleaved_linear, projection_is_tuned};
    #[pymodule_export]
    use crate::sampling::{min_p_renorm, sample};
    #[pymodule_export]
    use crate::step::decode_step;
    #[pymodule_export]
    use crate::threads::note_fork;
    #[pymodule_export]
    use crate::trace::set_tracing;
    #[pymodule_export]
    use crate::warmup::warmup;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    // The adapters need the limits to decide whether a layer can run here.
    #[pymodule_export]
    const JOURNAL_LENGTHS: (usize, usize) =
        (*attention::JOURNAL_LENGTHS.start(), *attention::JOURNAL_LENGTHS.end());
    #[pymodule_export]
    const MAX_KEY_DIM: usize = attention::MAX_KEY_DIM;
    #[pymodule_export]
    const MAX_REWIND: usize = attention::MAX_REWIND;
    #[pymodule_export]
    const MAX_TAPS: usize = conv::MAX_WIDTH;
    #[pymodule_export]
    const MAX_UPDATES: usize = attention::MAX_UPDATES;
    #[pymodule_export]
    const MAX_VALUE_DIM: usize = attention::MAX_VALUE_DIM;

    /// The names of the items in each function's tuple of arguments.
    #[pyfunction]
    fn argument_names() -> HashMap<&'static str, Vec<&'static str>> {
        fn names<'py, T: Fields<'py>>() -> Vec<&'static str> {
            let mut all = Vec::new();
            T::names(&mut all);
            all
        }
        HashMap::from([
            ("linear_attention", names::<crate::attention::Arguments>()),
            ("causal_conv", names::<crate::conv::Arguments>()),
            ("gated_rms_norm", names::<crate::norm::Arguments>()),
            ("decode_step", names::<crate::step::Arguments>()),
            ("min_p_renorm", names::<crate::sampling::MinPArguments>()),
            ("sample", names::<crate::sampling::SampleArguments>()),
            ("interleaved_linear", names::<crate::projection::Arguments>()),
            ("warmup", names::<crate::warmup::Arguments>()),
        ])
    }

    /// Whether the kernels can run on this GPU: the driver and NVRTC are there, and it is new enough.
    #[pyfunction]
    fn can_use_gpu(ordinal: usize) -> bool {
        DeviceHandle::get(ordinal).is_ok()
    }

    /// Waits for the GPUs, and raises the `ValueError` for a bad index that a kernel has met.
    #[pyfunction]
    fn check(py: Python<'_>) -> crate::error::Result<()> {
        Ok(py.detach(chunkwise::check)?)
    }

    /// Runs the `chunkwise` command with the arguments that follow its name, and returns its status.
    #[pyfunction]
    fn run_command(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
        py.detach(|| chunkwise_cli::run(arguments))
    }

    /// Names folders of Python packages in which to look for NVRTC.
    #[pyfunction]
    fn add_package_folders(folders: Vec<PathBuf>) {
        chunkwise_cuda::runtime::add_package_folders(folders);
    }
}
