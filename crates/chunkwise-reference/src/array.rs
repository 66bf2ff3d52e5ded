//! A dense array of f64.

use std::ops::{Index, IndexMut, Range};

/// A dense array whose last axis is the fastest. It is indexed as in `x[[b, t, d]]`.
#[derive(Clone, Debug, PartialEq)]
pub struct Array {
    shape: Vec<usize>,
    values: Vec<f64>,
}

impl Array {
    /// An array of these `values`, of which there is one per element.
    pub fn new(shape: &[usize], values: Vec<f64>) -> Self {
        assert_eq!(values.len(), shape.iter().product::<usize>(), "values for shape {shape:?}");
        Self { shape: shape.to_vec(), values }
    }

    /// An array with `value` everywhere.
    pub fn full(shape: &[usize], value: f64) -> Self {
        Self::new(shape, vec![value; shape.iter().product()])
    }

    /// An array of zeros.
    pub fn zeros(shape: &[usize]) -> Self {
        Self::full(shape, 0.0)
    }

    /// An array of `value(index)`, which is called in memory order.
    pub fn from_fn(shape: &[usize], mut value: impl FnMut(&[usize]) -> f64) -> Self {
        let mut index = vec![0; shape.len()];
        let values = (0..shape.iter().product()).map(|_| {
            let element = value(&index);
            for (position, &size) in index.iter_mut().zip(shape).rev() {
                *position += 1;
                if *position < size {
                    break;
                }
                *position = 0;
            }
            element
        });
        Self::new(shape, values.collect())
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The sizes of an array that has `N` axes.
    pub fn sizes<const N: usize>(&self) -> [usize; N] {
        self.shape().try_into().unwrap_or_else(|_| panic!("{:?} has not {N} axes", self.shape))
    }

    /// Every element.
    pub fn values(&self) -> &[f64] {
        &self.values
    }

    /// Every element, to be written.
    pub fn values_mut(&mut self) -> &mut [f64] {
        &mut self.values
    }

    /// The elements whose index starts with `prefix`.
    pub fn at(&self, prefix: &[usize]) -> &[f64] {
        &self.values[self.range(prefix)]
    }

    /// The elements whose index starts with `prefix`, to be written.
    pub fn at_mut(&mut self, prefix: &[usize]) -> &mut [f64] {
        let range = self.range(prefix);
        &mut self.values[range]
    }

    /// An array of `f(element)`.
    pub fn map(&self, f: impl FnMut(f64) -> f64) -> Self {
        Self::new(&self.shape, self.values.iter().copied().map(f).collect())
    }

    /// The same elements in another shape.
    pub fn reshape(self, shape: &[usize]) -> Self {
        Self::new(shape, self.values)
    }

    /// A copy of the positions in `range` along `axis`.
    pub fn slice(&self, axis: usize, range: Range<usize>) -> Self {
        assert!(range.end <= self.shape[axis], "{range:?} along axis {axis} of {:?}", self.shape);
        let inner: usize = self.shape[axis + 1..].iter().product();
        let blocks = self.values.chunks((self.shape[axis] * inner).max(1));
        let values = blocks.flat_map(|block| &block[range.start * inner..range.end * inner]);
        let mut shape = self.shape.clone();
        shape[axis] = range.len();
        Self::new(&shape, values.copied().collect())
    }

    fn range(&self, prefix: &[usize]) -> Range<usize> {
        let (outer, inner) = self.shape.split_at(prefix.len());
        let block = prefix.iter().zip(outer).fold(0, |block, (&position, &size)| {
            assert!(position < size, "{prefix:?} is outside {:?}", self.shape);
            block * size + position
        });
        let len: usize = inner.iter().product();
        block * len..(block + 1) * len
    }
}

impl<const N: usize> Index<[usize; N]> for Array {
    type Output = f64;

    fn index(&self, index: [usize; N]) -> &f64 {
        assert_eq!(N, self.shape.len(), "axes of {:?}", self.shape);
        &self.at(&index)[0]
    }
}

impl<const N: usize> IndexMut<[usize; N]> for Array {
    fn index_mut(&mut self, index: [usize; N]) -> &mut f64 {
        assert_eq!(N, self.shape.len(), "axes of {:?}", self.shape);
        &mut self.at_mut(&index)[0]
    }
}
