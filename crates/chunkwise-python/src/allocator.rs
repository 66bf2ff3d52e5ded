//! New tensors from torch's allocator.

use chunkwise::{Device, TensorSpec};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::error::Result;
use crate::tensor::Layout;
use crate::torch::{Object, Torch};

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
    fn on(&self, py: Python<'_>, device: Device) -> PyResult<Option<&Py<PyAny>>> {
        for objection in &self.objections {
            if objection.bind(py).call0()?.is_truthy()? {
                return Ok(None);
            }
        }
        let Device::Cuda(ordinal) = device else { return Ok(Some(&self.on_cpu)) };
        let current = self.current_gpu.as_ref().map(|query| query.bind(py).call0()?.extract());
        Ok((current.transpose()? == Some(ordinal)).then_some(&self.on_current_gpu))
    }
}

/// Allocates during one call, on the device of one of its arguments.
pub struct Allocator<'py> {
    torch: &'static Torch,
    like: Object<'py>,
    shortcut: Option<&'static Py<PyAny>>,
}

impl<'py> Allocator<'py> {
    pub fn new(torch: &'static Torch, like: &Object<'py>) -> Result<Self> {
        // A subclass has its say in the class of the results.
        let shortcut = match torch.shortcut.as_ref().filter(|_| torch.is_plain(like)) {
            Some(shortcut) => shortcut.on(like.py(), Layout::of(torch, "like", like)?.device())?,
            None => None,
        };
        Ok(Self { torch, like: like.clone(), shortcut })
    }

    /// An uninitialised tensor. The device of `spec` is not used.
    pub fn allocate(&self, spec: &TensorSpec) -> Result<Object<'py>> {
        let (py, dtype) = (self.like.py(), self.torch.dtype(spec.dtype)?);
        let (shape, strides) = (PyTuple::new(py, &spec.shape)?, PyTuple::new(py, &spec.strides)?);
        if let Some(shortcut) = self.shortcut {
            return Ok(shortcut.bind(py).call1((shape, strides, dtype))?);
        }
        let (method, keywords) = (intern!(py, "new_empty_strided"), PyDict::new(py));
        keywords.set_item(intern!(py, "dtype"), dtype)?;
        Ok(self.like.call_method(method, (shape, strides), Some(&keywords))?)
    }
}
