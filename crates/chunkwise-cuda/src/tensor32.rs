//! Parts of the parameter structs of kernels that count in 32 bits. The device side is in
//! `kernels/common/tensor32.cuh` and `slots.cuh`. A constructor gives `None` for what does not fit.

use chunkwise_core::{DType, States, Strided};

use crate::params::dtype_code;

/// A warp holds a sequence's stores, one in each lane.
const MAX_STORES: usize = 32;

/// A count or a coordinate, which is below 2^31.
pub(crate) fn narrow(value: usize) -> Option<u32> {
    i32::try_from(value).ok().map(i32::cast_unsigned)
}

/// `Tensor32<RANK>`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Tensor32<const RANK: usize> {
    address: usize,
    stride_bytes: [u32; RANK],
    upper_half: u32,
    dtype: i32,
}

impl<const RANK: usize> Tensor32<RANK> {
    /// Describes the first `RANK` axes of `tensor`, or an absent tensor.
    pub fn new<'t>(tensor: impl Into<Option<&'t Strided>>) -> Option<Self> {
        let mut stride_bytes = [0; RANK];
        let Some(tensor) = tensor.into() else {
            return Some(Self { address: 0, stride_bytes, upper_half: 0, dtype: 0 });
        };
        let dtype = tensor.dtype();
        for (bytes, stride) in stride_bytes.iter_mut().zip(tensor.strides()) {
            *bytes = stride.checked_mul(dtype.size())?.try_into().ok()?;
        }
        let halved = matches!(dtype, DType::F32 | DType::I64);
        Some(Self {
            address: tensor.data().expose_provenance(),
            stride_bytes,
            upper_half: if halved { dtype.size() as u32 / 2 } else { 0 },
            dtype: dtype_code(dtype),
        })
    }
}

/// `Divisor`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Divisor {
    value: u32,
    multiplier: u32,
    shift: u32,
}

impl Divisor {
    pub fn new(value: usize) -> Option<Self> {
        let value = narrow(value).filter(|&value| value > 0)?;
        // Rounding up adds less than `n / 2^shift < 1 / value` to the quotient of any n below 2^31.
        let shift = 31 + value.next_power_of_two().ilog2();
        Some(Self { value, multiplier: (1u64 << shift).div_ceil(value.into()) as u32, shift })
    }
}

/// `SlotTables`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct SlotTables {
    read: Tensor32<1>,
    write: Tensor32<2>,
    after: Tensor32<2>,
    readable: u32,
    writable: u32,
    null_slot: u32,
    stores: u32,
    pooled: bool,
}

impl SlotTables {
    pub fn new(states: &States) -> Option<Self> {
        let slots = states.slots.as_ref();
        let count = |tensor: &Option<Strided>| narrow(tensor.as_ref().map_or(0, |x| x.shape()[0]));
        let stores = slots.map_or(1, |slots| slots.stores);
        Some(Self {
            read: Tensor32::new(slots.and_then(|slots| slots.read.as_ref()))?,
            write: Tensor32::new(slots.and_then(|slots| slots.write.as_ref()))?,
            after: Tensor32::new(slots.and_then(|slots| slots.after.as_ref()))?,
            readable: count(&states.source)?,
            writable: count(&states.target)?,
            null_slot: slots.and_then(|slots| slots.null_slot.try_into().ok()).unwrap_or(u32::MAX),
            stores: (1..=MAX_STORES).contains(&stores).then_some(stores as u32)?,
            pooled: slots.is_some(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_divisor_is_exact_up_to_the_largest_number() {
        let most = i32::MAX as u64;
        for value in (1..700).chain([65_535, 65_537, (1 << 30) + 1, most]) {
            let Divisor { multiplier, shift, .. } = Divisor::new(value as usize).unwrap();
            let last_multiple = most / value * value;
            for n in [0, value - 1, value, last_multiple - 1, last_multiple, most] {
                assert_eq!((n * u64::from(multiplier)) >> shift, n / value, "{n} / {value}");
            }
        }
    }
}
