//! The same numbers as a candle tensor and as a view.

use candle_core::{DType, Device, Tensor, WithDType};
use chunkwise::{Element, View, ViewMut};

pub type Outcome = Result<(), Box<dyn std::error::Error>>;

pub fn devices() -> Vec<Device> {
    let mut devices = vec![Device::Cpu];
    if cfg!(feature = "cuda") {
        devices.extend([Device::new_cuda(0), Device::new_cuda_with_stream(0)].map(Result::unwrap));
    }
    devices
}

pub struct Input<T = f32> {
    pub values: Vec<T>,
    /// With an offset, gaps, and its first and last axes swapped in memory.
    pub tensor: Tensor,
}

impl<T: Element + WithDType> Input<T> {
    pub fn new(values: Vec<T>, shape: &[usize], device: &Device) -> Self {
        let last = shape.len() - 1;
        let scattered = || {
            let dense = Tensor::from_slice(&values, shape, &Device::Cpu)?.transpose(0, last)?;
            let padded = dense.contiguous()?.pad_with_zeros(last, 1, 2)?.to_device(device)?;
            padded.narrow(last, 1, shape[0])?.transpose(0, last)
        };
        Self { tensor: scattered().unwrap(), values }
    }

    pub fn list(values: &[T], device: &Device) -> Self {
        Self::new(values.to_vec(), &[values.len()], device)
    }

    /// Numbers from 0 to 1 in no order, which differ with the `seed`.
    pub fn spread(shape: &[usize], seed: usize, device: &Device) -> Self {
        let value = |i: usize| T::from_f64(((i + 7 * seed).pow(2) % 101) as f64 / 101.0);
        Self::new((0..shape.iter().product()).map(value).collect(), shape, device)
    }

    pub fn view(&self) -> View<'_> {
        View::new(&self.values, self.tensor.dims()).unwrap()
    }

    pub fn view_mut(&mut self) -> ViewMut<'_> {
        ViewMut::new(&mut self.values, self.tensor.dims()).unwrap()
    }
}

pub fn values(tensor: &Tensor) -> Vec<f64> {
    let host = tensor.to_device(&Device::Cpu).unwrap();
    host.to_dtype(DType::F64).unwrap().flatten_all().unwrap().to_vec1().unwrap()
}

/// A GPU's results differ from the CPU's by their rounding.
#[track_caller]
pub fn assert_holds<T: WithDType>(actual: &Tensor, expected: &[T]) {
    assert_eq!((actual.dtype(), actual.elem_count()), (T::DTYPE, expected.len()));
    let largest = expected.iter().map(|x| x.to_f64().abs()).fold(0.0, f64::max);
    let tolerance = largest * if T::DTYPE.size_in_bytes() == 2 { 2e-2 } else { 1e-5 };
    for (index, (actual, expected)) in values(actual).into_iter().zip(expected).enumerate() {
        let expected = expected.to_f64();
        assert!((actual - expected).abs() <= tolerance, "{index} is {actual}, not {expected}");
    }
}

#[track_caller]
pub fn assert_same<T: Element + WithDType>(actual: &Tensor, expected: &chunkwise::Tensor) {
    assert_eq!(actual.dims(), expected.spec().shape);
    assert_holds(actual, &expected.to_vec::<T>().unwrap());
}
