//! The identity of a kernel: its source file and compile-time options.

use std::fmt::{self, Write};
use std::hash::{Hash, Hasher};

use chunkwise_core::DType;

use crate::Arch;

/// The name under which a kernel includes its [`Kernel::config`].
pub const CONFIG_HEADER: &str = "config.cuh";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Constant {
    Int(i64),
    Flag(bool),
    Type(DType),
}

/// One variant of a kernel, whose entry point is
/// `extern "C" __global__ void NAME(const __grid_constant__ Params params)`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Kernel {
    /// The entry point.
    pub name: &'static str,
    /// Its file under `kernels/`.
    pub path: &'static str,
    /// The size of its parameter struct.
    pub param_bytes: usize,
    /// Whether it is tuned, and so must compile without spilling registers.
    pub tuned: bool,
    constants: Vec<(&'static str, Constant)>,
    own_source: Option<&'static str>,
}

impl Kernel {
    /// A tuned kernel whose parameter struct is the `#[repr(C)]` type `P`.
    pub fn new<P>(name: &'static str, path: &'static str) -> Self {
        let constants = Vec::with_capacity(12);
        Self { name, path, param_bytes: size_of::<P>(), tuned: true, constants, own_source: None }
    }

    /// Marks it as simple and merely correct.
    pub fn untuned(self) -> Self {
        Self { tuned: false, ..self }
    }

    /// Gives the text of its file, for a test's kernel that is not under `kernels/`.
    pub fn with_source(self, text: &'static str) -> Self {
        Self { own_source: Some(text), ..self }
    }

    /// The path and text given by [`Kernel::with_source`].
    pub fn own_source(&self) -> Option<(&'static str, &'static str)> {
        self.own_source.map(|text| (self.path, text))
    }

    /// Adds `constexpr int name = value;`.
    pub fn int(self, name: &'static str, value: usize) -> Self {
        self.with(name, Constant::Int(value as i64))
    }

    /// Adds `constexpr bool name = value;`.
    pub fn flag(self, name: &'static str, value: bool) -> Self {
        self.with(name, Constant::Flag(value))
    }

    /// Adds `using name = dtype;`.
    pub fn alias(self, name: &'static str, dtype: DType) -> Self {
        self.with(name, Constant::Type(dtype))
    }

    fn with(mut self, name: &'static str, constant: Constant) -> Self {
        self.constants.push((name, constant));
        self
    }

    /// The header that holds its options, `kArch` and `kParamBytes`.
    pub fn config(&self, arch: Arch) -> String {
        let always = [
            ("kArch", Constant::Int(arch.0.into())),
            ("kParamBytes", Constant::Int(self.param_bytes as i64)),
        ];
        let mut text = String::from("#pragma once\n#include \"common/types.cuh\"\n");
        for (name, constant) in always.iter().chain(&self.constants) {
            match constant {
                Constant::Int(value) => writeln!(text, "constexpr int {name} = {value};"),
                Constant::Flag(value) => writeln!(text, "constexpr bool {name} = {value};"),
                Constant::Type(dtype) => writeln!(text, "using {name} = {dtype};"),
            }
            .expect("writing to a string cannot fail");
        }
        text
    }
}

/// Every launch looks its kernel up, so this leaves out the options' names and hashes their values as one.
impl Hash for Kernel {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let values = self.constants.iter().map(|&(_, constant)| match constant {
            Constant::Int(value) => value,
            Constant::Flag(value) => value.into(),
            Constant::Type(dtype) => dtype as i64,
        });
        let folded =
            values.fold(0i64, |folded, value| folded.wrapping_mul(1021).wrapping_add(value));
        (self.name, folded).hash(state);
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)?;
        self.constants.iter().try_for_each(|(name, constant)| match constant {
            Constant::Int(value) => write!(f, " {name}={value}"),
            Constant::Flag(value) => write!(f, " {name}={value}"),
            Constant::Type(dtype) => write!(f, " {name}={dtype}"),
        })
    }
}
