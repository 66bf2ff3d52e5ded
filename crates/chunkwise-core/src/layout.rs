//! What a plan depends on: a problem without its tensors' addresses.

use crate::{Error, PLANNED_ALIGNMENT, Result, Strided};

/// A problem, or a part of one.
pub trait Tensors {
    /// Calls `visit` with each tensor and its argument's name, which is `name` for a lone tensor.
    fn visit(&mut self, name: &'static str, visit: &mut dyn FnMut(&'static str, &mut Strided));

    /// Resets the numbers that change from call to call, and that no plan depends on.
    fn forget_numbers(&mut self) {}
}

impl Tensors for Strided {
    fn visit(&mut self, name: &'static str, visit: &mut dyn FnMut(&'static str, &mut Strided)) {
        visit(name, self);
    }
}

impl<T: Tensors> Tensors for Option<T> {
    fn visit(&mut self, name: &'static str, visit: &mut dyn FnMut(&'static str, &mut Strided)) {
        self.iter_mut().for_each(|part| part.visit(name, visit));
    }
}

/// Implements [`Tensors`] for a struct, given the fields that hold tensors. `field = "name"` is for
/// an argument with another name than its field.
macro_rules! tensors {
    ($owner:ty: $($field:ident $(= $name:literal)?),+) => {
        impl $crate::Tensors for $owner {
            fn visit(
                &mut self,
                _: &'static str,
                visit: &mut dyn FnMut(&'static str, &mut $crate::Strided),
            ) {
                $($crate::Tensors::visit(&mut self.$field, [$($name,)? stringify!($field)][0], visit);)+
            }
        }
    };
}
pub(crate) use tensors;

/// The options of a problem, and each tensor's device, type, shape, strides and alignment.
#[derive(Clone, Copy, Debug)]
pub struct Layout<P>(P);

impl<P: Tensors + Copy + PartialEq> Layout<P> {
    /// That of `problem`.
    pub fn of(problem: &P) -> Self {
        let mut bare = *problem;
        bare.visit("", &mut |_, tensor| tensor.forget_address());
        bare.forget_numbers();
        Self(bare)
    }

    /// Requires `problem` to have this layout.
    pub fn check(&self, problem: &P) -> Result<()> {
        let other = Self::of(problem);
        if self.0 == other.0 { Ok(()) } else { Err(self.difference(other)) }
    }

    fn tensors(mut self) -> Vec<(&'static str, Strided)> {
        let mut all = Vec::new();
        self.0.visit("", &mut |name, tensor| all.push((name, *tensor)));
        all
    }

    #[cold]
    fn difference(self, other: Self) -> Error {
        let (planned, given) = (self.tensors(), other.tensors());
        let named = |all: &[(&str, Strided)], name| {
            Vec::from_iter(all.iter().filter(|x| x.0 == name).map(|x| x.1))
        };
        let describe = |tensor: Option<&Strided>| {
            tensor.map_or("none".to_owned(), |x| {
                format!("{x:?}, {} bytes past a multiple of {PLANNED_ALIGNMENT}", x.data().addr())
            })
        };
        for &(name, _) in planned.iter().chain(&given) {
            let (planned, given) = (named(&planned, name), named(&given, name));
            let mut positions = 0..planned.len().max(given.len());
            if let Some(i) = positions.find(|&i| planned.get(i) != given.get(i)) {
                let expected = format!("as in the planned call ({})", describe(planned.get(i)));
                return Error::value(name, expected, describe(given.get(i)));
            }
        }
        Error::value("options", "those of the planned call", "others")
    }
}
