//! The files that a kernel is compiled from on the host.

use std::fs;

use chunkwise_cuda::{Arch, Files, Kernel, include_closure, source};

/// The file to compile.
pub const MAIN: &str = "main.cpp";

const STAND_INS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/include");

/// [`MAIN`] and all that it includes, by path. Files under `ptx/` are replaced by their stand-ins.
pub fn collect(kernel: &Kernel, arch: Arch) -> Files {
    include_closure(MAIN, |path| {
        let text = if path == MAIN {
            main_file(kernel, &source(kernel, arch, kernel.path).unwrap_or_default()).into()
        } else if path.starts_with("ptx/") || path.starts_with("emulator/") {
            fs::read_to_string(format!("{STAND_INS}/{path}")).ok()?.into()
        } else {
            source(kernel, arch, path)?
        };
        Some(params_by_reference(&text).into())
    })
}

/// Turns `__grid_constant__ Params` into `Params&`, which no macro can. All threads see one copy.
fn params_by_reference(text: &str) -> String {
    let mut parts = text.split("__grid_constant__ ");
    let first = parts.next().unwrap_or_default().to_owned();
    parts.fold(first, |text, part| text + &part.replacen(' ', "& ", 1))
}

fn main_file(kernel: &Kernel, source: &str) -> String {
    let Kernel { name, path, .. } = kernel;
    let bounds = launch_bounds(source, name).unwrap_or_default();
    format!(
        r#"#define __device__
#include "emulator/threads.h"
#include "emulator/values.h"
#include "{path}"

template <class Params>
CW_INLINE void call_kernel(void (*kernel)(const Params&), const void* params) {{
    kernel(*static_cast<const Params*>(params));
}}

extern "C" {{
extern const char __ehdr_start[], _end[];
CW_EXPORT const char* kernel_image[2] = {{__ehdr_start, _end}};
CW_EXPORT emulator::LaunchBounds kernel_bounds = {{{bounds}}};
// The compiler does not check an argument or result that a call copies, so no call may be left.
CW_EXPORT __attribute__((flatten)) void kernel_entry(const void* params) {{ call_kernel({name}, params); }}
}}
"#
    )
}

/// The arguments of the `__launch_bounds__` in the declaration of the entry point `name`.
fn launch_bounds<'s>(source: &'s str, name: &str) -> Option<&'s str> {
    let declarations = source.split("__global__").skip(1).filter_map(|x| x.split('{').next());
    let call = format!("{name}(");
    let before_name = declarations.filter_map(|text| text.split_once(&call)).map(|parts| parts.0);
    let before_name = before_name.into_iter().find(|text| text.ends_with(char::is_whitespace))?;
    Some(before_name.split_once("__launch_bounds__(")?.1.rsplit_once(')')?.0)
}
