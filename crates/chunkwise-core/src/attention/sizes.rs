//! The sizes that an attention state may have.

use crate::{Error, Result};

/// The largest K.
pub const MAX_KEY_DIM: usize = 256;
/// The largest V.
pub const MAX_VALUE_DIM: usize = 1024;

/// The sizes of a pool of attention states that has this shape.
pub(crate) fn pool_sizes(name: &'static str, shape: &[usize]) -> Result<[usize; 4]> {
    match *shape {
        [slots, heads @ (1..), k @ 1..=MAX_KEY_DIM, v @ 1..=MAX_VALUE_DIM] => {
            Ok([slots, heads, k, v])
        }
        _ => {
            let expected = format!(
                "[slots, HV, K, V] with HV >= 1, K from 1 to {MAX_KEY_DIM} and V from 1 to \
                 {MAX_VALUE_DIM}"
            );
            Err(Error::shape(name, expected, shape))
        }
    }
}
