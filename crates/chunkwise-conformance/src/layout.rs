//! How a test's tensor lies in memory.

/// A recipe for strides and alignment. The default is dense, with the last axis the fastest, and
/// starts on a multiple of 256 bytes.
#[derive(Clone, Debug, Default)]
pub struct Layout {
    swaps: Vec<(usize, usize)>,
    gaps: Vec<(usize, usize)>,
    pub(crate) offset: usize,
}

impl Layout {
    /// The default.
    pub fn dense() -> Self {
        Self::default()
    }

    /// Swaps the places of two axes in memory. The shape stays.
    pub fn transposed(mut self, a: usize, b: usize) -> Self {
        self.swaps.push((a, b));
        self
    }

    /// Leaves that many `elements` unused after each position of `axis`, as in a slice of a wider
    /// tensor. On the fastest axis, that makes its stride `elements + 1`.
    pub fn padded(mut self, axis: usize, elements: usize) -> Self {
        self.gaps.push((axis, elements));
        self
    }

    /// Starts that many `elements` past the aligned address.
    pub fn offset(mut self, elements: usize) -> Self {
        self.offset = elements;
        self
    }

    /// Whether `axis` has stride 1 in a tensor whose last axis it is.
    pub fn is_dense_along(&self, axis: usize) -> bool {
        let moved = self.swaps.iter().any(|&(a, b)| a == axis || b == axis);
        !moved && !self.gaps.iter().any(|&(padded, gap)| padded == axis && gap > 0)
    }

    pub(crate) fn strides(&self, shape: &[usize]) -> Vec<usize> {
        let mut slowest_first: Vec<usize> = (0..shape.len()).collect();
        self.swaps.iter().for_each(|&(a, b)| slowest_first.swap(a, b));
        let (mut strides, mut extent) = (vec![0; shape.len()], 1);
        for &axis in slowest_first.iter().rev() {
            let gap: usize = self.gaps.iter().filter(|gap| gap.0 == axis).map(|gap| gap.1).sum();
            strides[axis] = extent + gap;
            extent = strides[axis] * shape[axis].max(1);
        }
        strides
    }
}
