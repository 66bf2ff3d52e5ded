//! The steps that every operation shares: borrow tensors, allocate results, run a plan.

use std::cell::{Cell, OnceCell, RefCell};

use chunkwise::{Context, DType, Device, Error, Plan, TensorSpec, View, ViewMut};
use pyo3::exceptions::PyNotImplementedError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyBool;

use crate::allocator::Allocator;
use crate::arguments::optional;
use crate::error::{Result, wrong_class};
use crate::tensor::Layout;
use crate::threads::Threads;
use crate::torch::{Object, Torch};
use crate::trace;

/// One call from Python.
pub struct Call<'py> {
    pub torch: &'static Torch,
    py: Python<'py>,
    op: &'static str,
    like: Object<'py>,
    allocator: OnceCell<Allocator<'py>>,
    threads: Threads,
    records_gradients: bool,
    records_tangents: bool,
    /// The first argument that needs a gradient.
    first_with_gradient: Cell<Option<&'static str>>,
    /// The caller's tensors that the call writes.
    written: RefCell<Vec<(&'static str, Object<'py>)>>,
}

impl<'py> Call<'py> {
    /// Begins a call of the function that `trace` knows as `op`. It allocates on the device of the
    /// argument `like`.
    pub fn new(op: &'static str, like: &Object<'py>) -> Result<Self> {
        let py = like.py();
        let torch = Torch::get(py)?;
        let dual_level = torch.forward_ad.bind(py).getattr(intern!(py, "_current_level"));
        Ok(Self {
            torch,
            py,
            op,
            like: like.clone(),
            allocator: OnceCell::new(),
            threads: Threads(torch.pool),
            records_gradients: torch.is_grad_enabled.bind(py).call0()?.is_truthy()?,
            records_tangents: dual_level.and_then(|level| level.extract::<i64>()).unwrap_or(0) >= 0,
            first_with_gradient: Cell::new(None),
            written: RefCell::default(),
        })
    }

    /// Borrows a tensor that the call reads.
    pub fn input<'a>(&self, name: &'static str, value: &'a Object<'py>) -> Result<View<'a>> {
        let view = Layout::of_argument(self.torch, name, value)?.view()?;
        self.note_derivatives(name, value)?;
        Ok(view)
    }

    /// Borrows a tensor that the call reads, unless it is `None`.
    pub fn optional<'a>(
        &self,
        name: &'static str,
        value: &'a Object<'py>,
    ) -> Result<Option<View<'a>>> {
        optional(name, value, |name, value| self.input(name, value))
    }

    /// Borrows a caller's tensor that the call writes, unless it is `None`.
    pub fn in_place<'a>(
        &self,
        name: &'static str,
        value: &'a Object<'py>,
    ) -> Result<Option<ViewMut<'a>>> {
        optional(name, value, |name, value| {
            let view = Layout::of_argument(self.torch, name, value)?.view_mut()?;
            self.note_derivatives(name, value)?;
            self.written.borrow_mut().push((name, value.clone()));
            Ok(view)
        })
    }

    /// As [`Call::in_place`], for a tensor that must be given.
    pub fn written<'a>(&self, name: &'static str, value: &'a Object<'py>) -> Result<ViewMut<'a>> {
        self.in_place(name, value)?.ok_or_else(|| wrong_class(name, "a torch.Tensor", value))
    }

    fn note_derivatives(&self, name: &'static str, tensor: &Object<'py>) -> Result<()> {
        if self.records_gradients
            && self.first_with_gradient.get().is_none()
            && tensor.getattr(intern!(self.py, "requires_grad"))?.is_truthy()?
        {
            self.first_with_gradient.set(Some(name));
        }
        if self.records_tangents {
            let dual =
                self.torch.forward_ad.bind(self.py).call_method1("unpack_dual", (tensor,))?;
            if !dual.getattr("tangent")?.is_none() {
                let op = self.op;
                let message = format!("`{name}` has a tangent, but {op} has no forward-mode AD");
                return Err(PyNotImplementedError::new_err(message).into());
            }
        }
        Ok(())
    }

    /// Whether this one argument shows that autograd must record a call that writes nothing in
    /// place. That spares reading the others twice. Tangents and `torch.func` need that first
    /// reading, for its errors.
    pub fn is_surely_recorded(&self, value: &Object<'py>) -> Result<bool> {
        Ok(self.records_gradients
            && !self.records_tangents
            && self.torch.is_plain(value)
            && value.getattr(intern!(self.py, "requires_grad"))?.is_truthy()?
            && !self.torch.has_transforms.bind(self.py).call0()?.is_truthy()?)
    }

    /// Whether a tensor borrowed so far needs a gradient.
    pub fn needs_gradient(&self) -> bool {
        self.first_with_gradient.get().is_some()
    }

    /// Whether autograd must record the call, given the tensors borrowed so far. It cannot record
    /// one that writes in place.
    pub fn needs_autograd(&self) -> Result<bool> {
        let Some(cause) = self.first_with_gradient.get() else { return Ok(false) };
        let Some(&(name, _)) = self.written.borrow().first() else { return Ok(true) };
        let expected = "written in place only where no gradient is needed (see `torch.no_grad`)";
        Err(Error::value(name, expected, format!("`{cause}` that requires one")).into())
    }

    /// Allocates a result, once the arguments have been borrowed.
    fn allocate(&self, spec: &TensorSpec) -> Result<Object<'py>> {
        if let Some(allocator) = self.allocator.get() {
            return allocator.allocate(spec);
        }
        let allocator = Allocator::new(self.torch, &self.like)?;
        self.allocator.get_or_init(|| allocator).allocate(spec)
    }

    /// Allocates a result that the call may not have.
    pub fn allocate_optional(&self, spec: Option<TensorSpec>) -> Result<Option<Object<'py>>> {
        spec.map(|spec| self.allocate(&spec)).transpose()
    }

    /// Allocates the gradients that exist and are wanted. Each wish is a `bool`, or the tensor
    /// that takes the gradient.
    pub fn allocate_wanted<const N: usize>(
        &self,
        specs: [Option<TensorSpec>; N],
        wanted: [Object<'py>; N],
    ) -> Result<[Option<Object<'py>>; N]> {
        let mut tensors = [const { None }; N];
        for ((tensor, spec), wanted) in tensors.iter_mut().zip(specs).zip(wanted) {
            *tensor = match wanted.cast::<PyBool>().map(|wish| wish.is_true()) {
                Ok(wanted) => self.allocate_optional(spec.filter(|_| wanted))?,
                Err(_) => Some(wanted.clone()),
            };
        }
        Ok(tensors)
    }

    /// The caller's `out`, or a new tensor if that is `None`.
    pub fn out_or_new(
        &self,
        out: &Object<'py>,
        spec: impl FnOnce() -> TensorSpec,
    ) -> Result<Object<'py>> {
        if out.is_none() { self.allocate(&spec()) } else { Ok(out.clone()) }
    }

    /// Borrows a tensor from [`Call::allocate`], or one that [`Call::in_place`] has accepted.
    pub fn result<'a>(&self, tensor: &'a Object<'py>) -> Result<ViewMut<'a>> {
        Layout::of(self.torch, "out", tensor)?.view_mut()
    }

    /// Borrows a tensor from [`Call::allocate_optional`].
    pub fn optional_result<'a>(
        &self,
        tensor: &'a Option<Object<'py>>,
    ) -> Result<Option<ViewMut<'a>>> {
        tensor.as_ref().map(|tensor| self.result(tensor)).transpose()
    }

    /// Borrows the tensors from [`Call::allocate_wanted`].
    pub fn results<'a, const N: usize>(
        &self,
        tensors: &'a [Option<Object<'py>>; N],
    ) -> Result<[Option<ViewMut<'a>>; N]> {
        let mut views = [const { None }; N];
        for (view, tensor) in views.iter_mut().zip(tensors) {
            *view = self.optional_result(tensor)?;
        }
        Ok(views)
    }

    /// torch's threads, and its current stream on `device`.
    pub fn context(&self, device: Device) -> Result<Context<'_>> {
        let mut context = Context::default();
        context.executor = &self.threads;
        context.stream = self.torch.stream(self.py, device)?;
        Ok(context)
    }

    /// Runs a plan without the GIL, with scratch memory from torch.
    pub fn run(&self, mut plan: Plan<'_>) -> Result<()> {
        let bytes = plan.scratch_bytes();
        let spec = (bytes > 0).then(|| TensorSpec::contiguous(&[bytes], DType::U8, Device::Cpu));
        let scratch = self.allocate_optional(spec)?;
        let scratch = self.optional_result(&scratch)?;
        for (_, tensor) in self.written.borrow().iter() {
            self.torch.increment_version.bind(self.py).call1(((tensor,),))?;
        }
        self.py.detach(|| plan.run(scratch))?;
        Ok(trace::record(self.op, &plan, &self.like)?)
    }
}
