//! Compiling a model's kernels ahead.

use chunkwise::{AttentionVariant, Device, Operation, WarmupOptions};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::arguments::{choice, count, element_type, optional};
use crate::conv::conv_activation;
use crate::error::{Result, wrong_class};
use crate::fields::{Fields, arguments};
use crate::torch::Object;

fn operations(name: &'static str, value: &Object<'_>) -> Result<Vec<Operation>> {
    let words: Vec<Object<'_>> =
        value.extract().map_err(|_| wrong_class(name, "a list of names", value))?;
    words.iter().map(|word| choice(name, word, &Operation::NAMED)).collect()
}

arguments! {
    /// The description of a model.
    Arguments {
        variant, key_heads, value_heads, key_dim, value_dim, updates, conv_width, conv_activation,
        conv_gated, dtype, state_dtype, journal_length, drafts, operations, training,
    }
}

/// Without a GPU's `ordinal`, it only validates.
#[pyfunction]
pub fn warmup(arguments: &Bound<'_, PyTuple>, ordinal: Option<usize>) -> Result<usize> {
    let (given, mut model) = (Arguments::unpack(arguments)?, WarmupOptions::default());
    model.variant = choice("variant", &given.variant, &AttentionVariant::NAMED)?;
    model.key_heads = count("key_heads", &given.key_heads)?;
    model.value_heads = count("value_heads", &given.value_heads)?;
    model.key_dim = count("key_dim", &given.key_dim)?;
    model.value_dim = count("value_dim", &given.value_dim)?;
    model.updates = count("updates", &given.updates)?;
    model.conv_width = count("conv_width", &given.conv_width)?;
    model.drafts = count("drafts", &given.drafts)?;
    model.journal_length = optional("journal_length", &given.journal_length, count)?;
    model.conv_activation = conv_activation("conv_activation", &given.conv_activation)?;
    model.conv_gated = given.conv_gated.is_truthy()?;
    model.dtype = element_type("dtype", &given.dtype)?;
    model.state_dtype = element_type("state_dtype", &given.state_dtype)?;
    model.operations =
        optional("operations", &given.operations, operations)?.unwrap_or(model.operations);
    model.training = given.training.is_truthy()?;
    let device = ordinal.map_or(Device::Cpu, Device::Cuda);
    Ok(arguments.py().detach(|| chunkwise::warmup(&model, device))?)
}
