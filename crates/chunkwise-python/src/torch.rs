//! What this module uses of torch and of its own package, looked up once.

use std::path::PathBuf;

use chunkwise::{DType, Device, Stream};
use dlpark::ffi::{DLDeviceType, DLPACK_MAJOR_VERSION, DLPackExchangeAPI, DLTensor};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyCapsule;

use crate::shortcut::Shortcut;
use crate::threads::TorchPool;

pub type Object<'py> = Bound<'py, PyAny>;

pub struct Torch {
    exchange: Exchange,
    dtypes: Vec<(DType, Py<PyAny>)>,
    pub pool: Option<TorchPool>,
    pub shortcut: Option<Shortcut>,
    pub tensor_class: Py<PyAny>,
    parameter_class: Py<PyAny>,
    pub pool_class: Py<PyAny>,
    pub journal_class: Py<PyAny>,
    pub forward_ad: Py<PyAny>,
    pub is_grad_enabled: Py<PyAny>,
    pub has_transforms: Py<PyAny>,
    pub is_neg: Py<PyAny>,
    pub increment_version: Py<PyAny>,
}

/// The table behind `torch.Tensor.__dlpack_c_exchange_api__`.
struct Exchange(DLPackExchangeAPI);

// SAFETY: it holds function pointers, and one pointer to an older table that is never followed.
unsafe impl Send for Exchange {}
// SAFETY: as for `Send`.
unsafe impl Sync for Exchange {}

impl Torch {
    pub fn get(py: Python<'_>) -> PyResult<&'static Self> {
        static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
        TORCH.get_or_try_init(py, || Self::find(py))
    }

    fn find(py: Python<'_>) -> PyResult<Self> {
        let item = |module: &str, name: &str| py.import(module)?.getattr(name).map(Bound::unbind);
        let tensor_class = item("torch", "Tensor")?;
        let dtypes = [
            (DType::F32, "float32"),
            (DType::BF16, "bfloat16"),
            (DType::F16, "float16"),
            (DType::I32, "int32"),
            (DType::I64, "int64"),
            (DType::U8, "uint8"),
        ];
        let dtypes = dtypes.into_iter().map(|(dtype, name)| Ok((dtype, item("torch", name)?)));
        Ok(Self {
            exchange: Exchange::of(tensor_class.bind(py))?,
            dtypes: dtypes.collect::<PyResult<_>>()?,
            pool: TorchPool::find(&item("torch._C", "__file__")?.extract::<PathBuf>(py)?),
            shortcut: Shortcut::find(py).ok(),
            parameter_class: item("torch.nn", "Parameter")?,
            pool_class: item("chunkwise._arguments", "Pool")?,
            journal_class: item("chunkwise._journal", "Journal")?,
            forward_ad: item("torch.autograd", "forward_ad")?,
            is_grad_enabled: item("torch", "is_grad_enabled")?,
            has_transforms: item("chunkwise._tracers", "has_transforms")?,
            is_neg: tensor_class.getattr(py, "is_neg")?,
            // The public function only wraps the private one, at twice the cost.
            increment_version: item("torch._C", "_increment_version")
                .or_else(|_| item("torch.autograd.graph", "increment_version"))?,
            tensor_class,
        })
    }

    /// Whether `value` is a `Tensor` or a `Parameter`, and of no subclass.
    pub fn is_plain(&self, value: &Object<'_>) -> bool {
        let class = value.get_type_ptr().cast();
        class == self.tensor_class.as_ptr() || class == self.parameter_class.as_ptr()
    }

    pub fn dtype(&self, dtype: DType) -> PyResult<&Py<PyAny>> {
        let found = self.dtypes.iter().find(|(known, _)| *known == dtype);
        found.map(|(_, object)| object).ok_or_else(|| missing("element type for the result"))
    }

    /// The meaning of a `torch.dtype`, if it is a supported one.
    pub fn element_type(&self, dtype: &Object<'_>) -> Option<DType> {
        self.dtypes.iter().find(|(_, object)| object.is(dtype)).map(|&(known, _)| known)
    }

    /// Describes a `torch.Tensor`. The shape and strides point into it, so copy them at once.
    pub fn describe(&self, tensor: &Object<'_>) -> PyResult<DLTensor> {
        let describe = self.exchange.0.dltensor_from_py_object_no_sync;
        let describe = describe.ok_or_else(|| missing("DLPack view"))?;
        let mut described = DLTensor::default();
        // SAFETY: the thread is attached, the object is alive, and torch checks its class.
        match unsafe { describe(tensor.as_ptr().cast(), &raw mut described) } {
            0 => Ok(described),
            _ => Err(PyErr::fetch(tensor.py())),
        }
    }

    /// This thread's current stream on `device`.
    pub fn stream(&self, py: Python<'_>, device: Device) -> PyResult<Stream> {
        let ordinal = match device {
            Device::Cpu => return Ok(Stream::default()),
            Device::Cuda(ordinal) => ordinal,
        };
        let query = self.exchange.0.current_work_stream.ok_or_else(|| missing("stream query"))?;
        let mut stream = std::ptr::null_mut();
        // SAFETY: the thread is attached, and the ordinal came from a tensor.
        if unsafe { query(DLDeviceType::CUDA, ordinal as i32, &raw mut stream) } != 0 {
            return Err(PyErr::fetch(py));
        }
        // SAFETY: the stream is one of that device, and torch's allocator reuses freed
        // memory only in the order of the stream, as it does for torch's own kernels.
        Ok(unsafe { Stream::from_raw(stream) })
    }
}

impl Exchange {
    fn of(tensor_class: &Object<'_>) -> PyResult<Self> {
        let capsule = tensor_class.getattr_opt("__dlpack_c_exchange_api__")?;
        let capsule = capsule.and_then(|capsule| capsule.cast_into::<PyCapsule>().ok());
        let capsule = capsule.ok_or_else(|| missing("`__dlpack_c_exchange_api__`"))?;
        let table = capsule.pointer_checked(Some(c"dlpack_exchange_api"))?;
        let table = table.cast::<DLPackExchangeAPI>().as_ptr();
        // SAFETY: a capsule of that name holds a static table whose header never changes. The
        // rest is read only in the version that we know.
        unsafe {
            if (*table).header.version.major != DLPACK_MAJOR_VERSION {
                return Err(missing("DLPack 1"));
            }
            Ok(Self(*table))
        }
    }
}

#[cold]
fn missing(what: &str) -> PyErr {
    PyRuntimeError::new_err(format!("chunkwise needs torch 2.10 or newer: this one has no {what}"))
}
