//! `chunkwise warmup`.

use std::collections::BTreeSet;
use std::io::Write;
use std::sync::mpsc;
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result};
use chunkwise::{AttentionVariant, ConvActivation, DType, Operation, WarmupOptions};
use chunkwise_cuda::runtime::{Description, Nvrtc, cache_folder, device_count, fill_cache};
use chunkwise_cuda::{Arch, Facts, Kernel, kernels_of};
use clap::builder::{PossibleValuesParser, TypedValueParser};

use crate::console::printable;

const FLOATS: [(&str, DType); 3] =
    [("bf16", DType::BF16), ("f16", DType::F16), ("f32", DType::F32)];
const ACTIVATIONS: [(&str, ConvActivation); 2] =
    [("silu", ConvActivation::Silu), ("none", ConvActivation::Identity)];

/// From a slice of a GPU to more than the largest has. Some plans depend on the number.
const SM_COUNTS: [u32; 4] = [14, 58, 132, 256];

#[derive(clap::Args)]
pub struct Arguments {
    /// The member of the linear-attention family
    #[arg(long, default_value = "gated_delta_rule", value_parser = one_of(AttentionVariant::NAMED))]
    variant: AttentionVariant,
    /// Query and key heads on one GPU
    #[arg(long, value_name = "H", default_value_t = WarmupOptions::default().key_heads)]
    key_heads: usize,
    /// Value heads on one GPU
    #[arg(long, value_name = "HV", default_value_t = WarmupOptions::default().value_heads)]
    value_heads: usize,
    /// The size of a query or key head
    #[arg(long, value_name = "K", default_value_t = WarmupOptions::default().key_dim)]
    key_dim: usize,
    /// The size of a value head
    #[arg(long, value_name = "V", default_value_t = WarmupOptions::default().value_dim)]
    value_dim: usize,
    /// The convolution's taps
    #[arg(long, value_name = "W", default_value_t = WarmupOptions::default().conv_width)]
    conv_width: usize,
    /// The length of the pools' journals, if they have any
    #[arg(long, value_name = "N")]
    journal_length: Option<usize>,
    /// The updates of a token, for gated_delta_product
    #[arg(long, default_value_t = WarmupOptions::default().updates)]
    updates: usize,
    /// The drafts that a convolution's state has room to forget
    #[arg(long, value_name = "N", default_value_t = WarmupOptions::default().drafts)]
    drafts: usize,
    /// What follows the convolution
    #[arg(long, default_value = "silu", value_parser = one_of(ACTIVATIONS))]
    conv_activation: ConvActivation,
    /// The convolution has both gates, as in LFM
    #[arg(long)]
    conv_gated: bool,
    /// The type of activations, weights and the convolution's states
    #[arg(long, default_value = "bf16", value_parser = one_of(FLOATS))]
    dtype: DType,
    /// The type of the attention's states
    #[arg(long, default_value = "f32", value_parser = one_of(FLOATS))]
    state_dtype: DType,
    /// The functions that the model calls, between commas [default: all but interleaved_linear]
    #[arg(long, value_delimiter = ',', value_parser = one_of(Operation::NAMED))]
    operations: Option<Vec<Operation>>,
    /// Compile their backward passes too
    #[arg(long)]
    training: bool,
    /// Compile for these compute capabilities, such as 80,90, which needs no GPU [default: for
    /// this machine's GPUs]
    #[arg(long, value_delimiter = ',', value_parser = clap::value_parser!(u32).range(80..1000))]
    arch: Vec<u32>,
    /// List the kernels, and compile nothing
    #[arg(long)]
    list: bool,
}

fn one_of<T: Copy + Send + Sync + 'static, const N: usize>(
    named: [(&'static str, T); N],
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(named.map(|(name, _)| name)).map(move |given| {
        named.iter().find(|(name, _)| *name == given).expect("clap has checked the word").1
    })
}

impl Arguments {
    fn model(&self) -> WarmupOptions {
        let mut model = WarmupOptions::default();
        (model.variant, model.training) = (self.variant, self.training);
        (model.key_heads, model.value_heads) = (self.key_heads, self.value_heads);
        (model.key_dim, model.value_dim) = (self.key_dim, self.value_dim);
        (model.conv_width, model.conv_activation) = (self.conv_width, self.conv_activation);
        model.conv_gated = self.conv_gated;
        (model.dtype, model.state_dtype) = (self.dtype, self.state_dtype);
        model.updates = self.updates;
        (model.journal_length, model.drafts) = (self.journal_length, self.drafts);
        model.operations = self.operations.clone().unwrap_or(model.operations);
        model
    }

    /// The GPUs to compile for.
    fn targets(&self) -> Result<Vec<Facts>> {
        if self.arch.is_empty() {
            return present_gpus().context("there is no GPU to compile for; `--arch` can name one");
        }
        let sizes =
            |&arch| SM_COUNTS.map(|sm_count| Facts { sm_count, ..Facts::typical(Arch(arch)) });
        Ok(self.arch.iter().flat_map(sizes).collect())
    }
}

fn present_gpus() -> Result<Vec<Facts>> {
    let described = (0..device_count()?).map(|ordinal| Ok(Description::of(ordinal)?.facts));
    let mut gpus = described.collect::<Result<Vec<_>>>()?;
    gpus.retain(|facts| facts.arch >= Arch::AMPERE);
    anyhow::ensure!(!gpus.is_empty(), "the driver sees none that is {} or later", Arch::AMPERE);
    Ok(gpus)
}

pub fn run(arguments: Arguments, console: &mut dyn Write) -> Result<()> {
    let model = arguments.model();
    chunkwise_core::warmup::validate(&model)?;
    let targets = arguments.targets()?;
    for arch in BTreeSet::from_iter(targets.iter().map(|facts| facts.arch)) {
        let mut kernels = Vec::new();
        for &facts in targets.iter().filter(|facts| facts.arch == arch) {
            kernels.extend(kernels_of(&model, facts)?);
        }
        kernels.sort_by_cached_key(Kernel::to_string);
        kernels.dedup();
        if arguments.list {
            kernels.iter().try_for_each(|kernel| writeln!(console, "{arch} {kernel}"))?;
        } else {
            compile(&kernels, arch, console)?;
        }
    }
    Ok(())
}

fn compile(kernels: &[Kernel], arch: Arch, console: &mut dyn Write) -> Result<()> {
    let folder = cache_folder().context(
        "there is no home folder for the kernel cache; CHUNKWISE_CACHE_DIR can name one",
    )?;
    writeln!(console, "compiler  {}", printable(Nvrtc::get()?))?;
    writeln!(console, "cache     {}", printable(folder.display()))?;
    let (start, total, mut compiled) = (Instant::now(), kernels.len(), 0);
    let (sender, finished) = mpsc::channel();
    thread::scope(|scope| -> Result<()> {
        let filling = scope.spawn(move || {
            fill_cache(&folder, kernels, arch, |kernel, fresh| {
                _ = sender.send((kernel.name, fresh))
            })
        });
        for (count, (name, _)) in (1..).zip(finished).filter(|(_, (_, fresh))| *fresh) {
            writeln!(console, "{:10}{name}", format!("{count}/{total}"))?;
            compiled += 1;
        }
        Ok(filling.join().expect("a compile panicked")?)
    })?;
    let (kept, seconds) = (total - compiled, start.elapsed().as_secs_f64());
    writeln!(
        console,
        "{arch}: {compiled} compiled in {seconds:.1} s, {kept} already in the cache"
    )?;
    Ok(())
}
