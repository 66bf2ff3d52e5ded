//! The tensors of one call: what candle's side must check of them, and their locks.
//!
//! All are listed before any is locked. A storage that several of them share is then locked once,
//! and all are locked in one order, so neither a call nor two of them can wait for ever.

use candle_core::{DType, Device, Error, Result, Tensor, bail};

use crate::borrowed::{Borrowed, Place};
use crate::storage;

/// An error of either library, so that `?` takes both.
pub(crate) struct Failure(Error);

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl From<chunkwise::Error> for Failure {
    fn from(error: chunkwise::Error) -> Self {
        Self(Error::wrap(error))
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Role {
    /// It sorts first, so that it decides how a shared storage is locked.
    Written,
    Read,
    Indices,
}

struct Argument<'t> {
    name: &'static str,
    tensor: &'t Tensor,
    role: Role,
    storage: usize,
}

/// The first tensor chooses the device. One that is `None` is left out.
#[derive(Default)]
pub(crate) struct Arguments<'t>(Vec<Argument<'t>>);

impl<'t> Arguments<'t> {
    pub fn read(self, name: &'static str, tensor: impl Into<Option<&'t Tensor>>) -> Self {
        self.add(name, tensor.into(), Role::Read)
    }

    /// As [`Arguments::read`], but candle's usual u32 is taken too, and read as i32.
    pub fn indices(self, name: &'static str, tensor: Option<&'t Tensor>) -> Self {
        self.add(name, tensor, Role::Indices)
    }

    pub fn written(self, name: &'static str, tensor: impl Into<Option<&'t Tensor>>) -> Self {
        self.add(name, tensor.into(), Role::Written)
    }

    fn add(mut self, name: &'static str, tensor: Option<&'t Tensor>, role: Role) -> Self {
        self.0.extend(tensor.map(|x| Argument { name, tensor: x, role, storage: storage::key(x) }));
        self
    }

    /// Runs `body` with every tensor locked.
    pub fn borrow<T>(
        mut self,
        body: impl FnOnce(&Borrowed<'t>) -> std::result::Result<T, Failure>,
    ) -> Result<T> {
        let first = self.0.first().expect("every call has a tensor");
        let device = first.tensor.device();
        let mut borrowed = Borrowed::new(device, location(first.name, device)?);
        self.0.sort_by_key(|argument| (argument.storage, argument.role));
        let (mut body, mut result) = (Some(body), None);
        lock(&self.0, &mut borrowed, &mut |borrowed| {
            result = body.take().map(|body| body(borrowed));
            Ok(())
        })?;
        result.expect("`lock` runs the body or fails").map_err(|Failure(error)| error)
    }
}

/// Locks the sorted `arguments`, a storage to each level of the recursion.
fn lock<'t>(
    arguments: &[Argument<'t>],
    borrowed: &mut Borrowed<'t>,
    body: &mut dyn FnMut(&Borrowed<'t>) -> Result<()>,
) -> Result<()> {
    let Some(first) = arguments.first() else { return body(borrowed) };
    let (sharing, rest) =
        arguments.split_at(arguments.partition_point(|x| x.storage == first.storage));
    let mut dtype = chunkwise::DType::U8;
    for argument in sharing {
        dtype = argument.check(borrowed.device())?;
    }
    let written = first.role == Role::Written;
    let mut go_on = |storage| {
        sharing.iter().for_each(|x| borrowed.add(x.tensor, Place { storage, dtype, written }));
        lock(rest, borrowed, body)
    };
    if written {
        storage::writing(first.name, first.tensor, &mut go_on)
    } else {
        storage::reading(first.tensor, &mut go_on)
    }
}

impl Argument<'_> {
    /// Returns the type that its elements are read as.
    fn check(&self, device: &Device) -> Result<chunkwise::DType> {
        let Self { name, tensor, role, .. } = *self;
        if !tensor.device().same_device(device) {
            let actual = tensor.device();
            bail!("`{name}` must be on device {device:?} like the other tensors, got {actual:?}")
        }
        if tensor.track_op() {
            bail!("`{name}` tracks gradients, which this call cannot give: pass its `detach()`")
        }
        Ok(match tensor.dtype() {
            DType::F32 => chunkwise::DType::F32,
            DType::BF16 => chunkwise::DType::BF16,
            DType::F16 => chunkwise::DType::F16,
            DType::I64 => chunkwise::DType::I64,
            DType::I32 => chunkwise::DType::I32,
            DType::U32 if role == Role::Indices => chunkwise::DType::I32,
            DType::U8 => chunkwise::DType::U8,
            other => {
                let expected = match role {
                    Role::Indices => "u32, i32 or i64",
                    _ => "f32, bf16 or f16 (for a seed or an offset, i32 or i64)",
                };
                bail!("`{name}` must have type {expected}, got {}", other.as_str())
            }
        })
    }
}

fn location(name: &str, device: &Device) -> Result<chunkwise::Device> {
    use candle_core::DeviceLocation::{Cpu, Cuda};
    match device.location() {
        Cpu => Ok(chunkwise::Device::Cpu),
        Cuda { gpu_id } if cfg!(feature = "cuda") => Ok(chunkwise::Device::Cuda(gpu_id)),
        Cuda { .. } => bail!("`{name}` is on a GPU, which needs chunkwise-candle's feature `cuda`"),
        other => bail!("`{name}` must be on the CPU or an NVIDIA GPU, got {other:?}"),
    }
}
