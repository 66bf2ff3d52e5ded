//! The harness that runs one set of cases on every back end. The cases are under `tests/`, one
//! program per operation, and each is a function of a [`Target`]:
//!
//! ```text
//! fn matches_the_reference(target: &Target) {
//!     let x = rounded(&Random::new(1).normal(&[3, 100]), DType::BF16);
//!     let input = target.input(&x, DType::BF16, &Layout::dense().offset(1));
//!     let mut out = target.output(x.shape(), DType::BF16, &Layout::dense());
//!     let problem = SomeInputs::new(input.view())?.with_outputs(out.view_mut())?;
//!     unsafe { target.run(problem) };
//!     assert_close("out", &out.read(), &reference(&x), Tolerance::one_rounding(DType::BF16));
//! }
//!
//! on_every_target!(matches_the_reference);
//! ```
//!
//! Outputs, scratch memory and the gaps around every view start as NaN. A [`Tensor`] checks, when
//! it is dropped, that nothing was written but the elements of a `view_mut`.
//!
//! `cargo test -p chunkwise-conformance --test attention cpu::` chooses an operation and a kind of
//! target. Without a GPU the `gpu::` tests say that they skip; with `CHUNKWISE_REQUIRE_GPU` set they
//! fail instead.

mod form;
mod kind;
mod layout;
mod memory;
mod random;
mod target;
mod tensor;
mod tolerance;

pub use chunkwise_reference::Array;
pub use form::Form;
pub use layout::Layout;
pub use random::Random;
pub use target::Target;
pub use tensor::{FLOATS, Tensor, rounded};
pub use tolerance::{Tolerance, assert_close, assert_same_bits, assert_sums_close};

/// Makes the tests `cpu::CASE`, `gpu::CASE` and `emulated::CASE` of each `fn CASE(&Target)`.
#[macro_export]
macro_rules! on_every_target {
    ($($case:ident),* $(,)?) => {
        $crate::on_every_target!(@kind cpu: $($case)*);
        $crate::on_every_target!(@kind gpu: $($case)*);
        $crate::on_every_target!(@kind emulated: $($case)*);
    };
    (@kind $kind:ident: $($case:ident)*) => {
        mod $kind {$(
            #[test]
            fn $case() {
                for target in $crate::Target::$kind() {
                    println!("on {target}");
                    super::$case(&target);
                }
            }
        )*}
    };
}
