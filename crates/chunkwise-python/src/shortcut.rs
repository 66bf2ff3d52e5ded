//! torch's fastest way to allocate a tensor.

use chunkwise::Device;
use pyo3::prelude::*;

/// The functions with which torch's compiled code allocates. They skip the parsing of arguments and
/// the dispatcher, which are most of an allocation's time. They are private, so torch may lack them.
pub struct Shortcut {
    on_cpu: Py<PyAny>,
    on_current_gpu: Py<PyAny>,
    current_gpu: Option<Py<PyAny>>,
    /// Each says whether the dispatcher has work to do: filling new memory, or telling a mode.
    objections: [Py<PyAny>; 2],
}

impl Shortcut {
    pub fn find(py: Python<'_>) -> PyResult<Self> {
        let core = py.import("torch._C")?;
        let guards = core.getattr("_dynamo")?.getattr("guards")?;
        let item = |name| core.getattr(name).map(Bound::unbind);
        Ok(Self {
            on_cpu: guards.getattr("_empty_strided_cpu")?.unbind(),
            on_current_gpu: guards.getattr("_empty_strided_cuda")?.unbind(),
            current_gpu: item("_cuda_getDevice").ok(),
            objections: [
                item("_get_deterministic_algorithms")?,
                item("_len_torch_dispatch_stack")?,
            ],
        })
    }

    /// The function for `device`, if it would do all that `new_empty_strided` does.
    pub fn on(&self, py: Python<'_>, device: Device) -> PyResult<Option<&Py<PyAny>>> {
        for objection in &self.objections {
            if objection.bind(py).call0()?.is_truthy()? {
                return Ok(None);
            }
        }
        let ordinal = match device {
            Device::Cpu => return Ok(Some(&self.on_cpu)),
            Device::Cuda(ordinal) => ordinal,
        };
        let current = self.current_gpu.as_ref().map(|query| query.bind(py).call0()?.extract());
        Ok((current.transpose()? == Some(ordinal)).then_some(&self.on_current_gpu))
    }
}
