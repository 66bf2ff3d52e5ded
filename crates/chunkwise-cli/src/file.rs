//! Reading and writing safetensors files.

use std::collections::BTreeMap;
use std::fs;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytemuck::pod_collect_to_vec;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::host::{HostTensor, Values};

/// The tensors of a file that are yet to be taken.
pub struct Contents<'f>(BTreeMap<String, TensorView<'f>>);

impl<'f> Contents<'f> {
    pub fn parse(bytes: &'f [u8]) -> Result<Self> {
        let file = SafeTensors::deserialize(bytes)
            .map_err(|error| anyhow!("it is damaged, or not a safetensors file ({error})"))?;
        Ok(Self(file.tensors().into_iter().collect()))
    }

    /// A tensor of f32, bf16 or f16 that must be there.
    pub fn required(&mut self, name: &str) -> Result<HostTensor> {
        self.floats(name)?.with_context(|| format!("the tensor `{name}` is missing"))
    }

    /// A tensor of f32, bf16 or f16.
    pub fn floats(&mut self, name: &str) -> Result<Option<HostTensor>> {
        let Some(tensor) = self.0.remove(name) else { return Ok(None) };
        let values = match tensor.dtype() {
            Dtype::F32 => Values::F32(pod_collect_to_vec(tensor.data())),
            Dtype::BF16 => Values::BF16(pod_collect_to_vec(tensor.data())),
            Dtype::F16 => Values::F16(pod_collect_to_vec(tensor.data())),
            other => bail!("`{name}` must have type F32, BF16 or F16, got {other}"),
        };
        Ok(Some(HostTensor { shape: tensor.shape().to_vec(), values }))
    }

    /// A tensor of i32 or i64.
    pub fn integers(&mut self, name: &str) -> Result<Option<HostTensor>> {
        let Some(tensor) = self.0.remove(name) else { return Ok(None) };
        let values = match tensor.dtype() {
            Dtype::I32 => Values::I32(pod_collect_to_vec(tensor.data())),
            Dtype::I64 => Values::I64(pod_collect_to_vec(tensor.data())),
            other => bail!("`{name}` must have type I32 or I64, got {other}"),
        };
        Ok(Some(HostTensor { shape: tensor.shape().to_vec(), values }))
    }

    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.0.keys()
    }
}

/// A file that is replaced whole or not at all.
pub struct Destination {
    path: PathBuf,
    permissions: Option<fs::Permissions>,
}

impl Destination {
    /// Refuses, before any work is done, a `path` that cannot take the results or is the `input`.
    pub fn new(path: &Path, input: Option<&Path>) -> Result<Self> {
        let destination = match fs::canonicalize(path) {
            Ok(path) => {
                let is_input =
                    input.and_then(|x| fs::canonicalize(x).ok()).is_some_and(|x| x == path);
                ensure!(!is_input, "it is the input file");
                let metadata = fs::metadata(&path)?;
                ensure!(metadata.is_file(), "it is not a regular file");
                ensure!(!metadata.permissions().readonly(), "it is read-only");
                Self { path, permissions: Some(metadata.permissions()) }
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {
                ensure!(!path.is_symlink(), "it is a link to nothing");
                Self { path: std::path::absolute(path)?, permissions: None }
            }
            Err(error) => return Err(error.into()),
        };
        destination.draft()?;
        Ok(destination)
    }

    /// An empty file beside it, which goes away unless it is persisted.
    fn draft(&self) -> Result<tempfile::NamedTempFile> {
        let folder = self.path.parent().context("it has no folder")?;
        ensure!(folder.is_dir(), "there is no folder {}", folder.display());
        // tempfile's own way of opening would make the result private.
        Ok(tempfile::Builder::new()
            .prefix(".chunkwise-")
            .make_in(folder, |x| fs::File::create_new(x))?)
    }

    /// Writes floating tensors.
    pub fn write(self, tensors: &[(&str, &HostTensor)]) -> Result<()> {
        let views = tensors.iter().map(|&(name, tensor)| {
            let dtype = match tensor.values {
                Values::BF16(_) => Dtype::BF16,
                Values::F16(_) => Dtype::F16,
                _ => Dtype::F32,
            };
            Ok((name, TensorView::new(dtype, tensor.shape.clone(), tensor.bytes())?))
        });
        let bytes = safetensors::serialize(views.collect::<Result<Vec<_>>>()?, None)?;
        let mut draft = self.draft()?;
        if let Some(permissions) = self.permissions {
            draft.as_file().set_permissions(permissions)?;
        }
        draft.write_all(&bytes)?;
        draft.as_file().sync_all()?;
        draft.persist(&self.path).map_err(|error| error.error)?;
        Ok(())
    }
}
