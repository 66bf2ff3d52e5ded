//! Parts of kernel parameter structs that several operations share. The device side is in
//! `kernels/common/`.

use chunkwise_core::{DType, Sequences, States, Strided};

/// A type as the kernels' `DType`.
pub(crate) fn dtype_code(dtype: DType) -> i32 {
    match dtype {
        DType::F32 => 1,
        DType::BF16 => 2,
        DType::F16 => 3,
        DType::I32 => 4,
        DType::I64 => 5,
        other => unreachable!("validation lets no {other} tensor reach a kernel"),
    }
}

/// `Tensor<RANK>`: a tensor whose type and strides are known at run time only.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct TensorParam<const RANK: usize> {
    data: *mut u8,
    strides: [i64; RANK],
    dtype: i32,
}

impl<const RANK: usize> TensorParam<RANK> {
    /// Describes the first `RANK` axes of `tensor`, or an absent tensor. Axes that it lacks have
    /// stride 0.
    pub fn new<'t>(tensor: impl Into<Option<&'t Strided>>) -> Self {
        let Some(tensor) = tensor.into() else {
            return Self { data: std::ptr::null_mut(), strides: [0; RANK], dtype: 0 };
        };
        let dtype = dtype_code(tensor.dtype());
        let strides =
            std::array::from_fn(|axis| tensor.strides().get(axis).map_or(0, |&x| x as i64));
        Self { data: tensor.data(), strides, dtype }
    }
}

/// `Sequences`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct SequencesParam {
    offsets: TensorParam<1>,
    count: i64,
    tokens: i64,
    pub unit: i32,
}

impl From<&Sequences> for SequencesParam {
    fn from(sequences: &Sequences) -> Self {
        Self {
            offsets: TensorParam::new(&sequences.offsets),
            count: sequences.count as i64,
            tokens: sequences.tokens as i64,
            unit: 1,
        }
    }
}

/// `States<RANK>`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct StatesParam<const RANK: usize> {
    source: TensorParam<RANK>,
    target: TensorParam<RANK>,
    read: TensorParam<1>,
    write: TensorParam<2>,
    after: TensorParam<2>,
    slots: i64,
    null_slot: i64,
    stores: i64,
    pooled: bool,
    pub unit: u8,
}

impl<const RANK: usize> From<&States> for StatesParam<RANK> {
    fn from(states: &States) -> Self {
        let slots = states.slots.as_ref();
        Self {
            source: TensorParam::new(&states.source),
            target: TensorParam::new(&states.target),
            read: TensorParam::new(slots.and_then(|slots| slots.read.as_ref())),
            write: TensorParam::new(slots.and_then(|slots| slots.write.as_ref())),
            after: TensorParam::new(slots.and_then(|slots| slots.after.as_ref())),
            slots: slots.map_or(i64::MAX, |slots| slots.count as i64),
            null_slot: slots.map_or(-1, |slots| slots.null_slot),
            stores: slots.map_or(states.target.is_some().into(), |slots| slots.stores as i64),
            pooled: slots.is_some(),
            unit: 1,
        }
    }
}
