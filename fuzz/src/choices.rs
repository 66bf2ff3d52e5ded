//! The fuzzer's bytes as choices. Zero bytes, and the end of the input, give the plainest one.

use std::cell::Cell;

pub struct Choices<'a>(Cell<&'a [u8]>);

impl<'a> Choices<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(Cell::new(bytes))
    }

    pub fn byte(&self) -> u8 {
        let (first, rest) = self.0.get().split_first().unwrap_or((&0, &[]));
        self.0.set(rest);
        *first
    }

    pub fn below(&self, count: usize) -> usize {
        usize::from(self.byte()) % count
    }

    pub fn flag(&self) -> bool {
        self.byte() % 2 == 1
    }

    /// True so seldom that most calls are valid.
    pub fn rarely(&self) -> bool {
        self.byte() >= 250
    }

    pub fn pick<T: Copy>(&self, options: &[T]) -> T {
        options[self.below(options.len())]
    }

    /// Mostly small; else beside the size of a tile, or beside any power of two.
    pub fn size(&self) -> usize {
        match self.byte() {
            0..176 => self.pick(&[1, 2, 3, 4, 8, 0, 5]),
            176..232 => {
                self.pick(&[7, 9, 15, 16, 17, 32, 33, 63, 64, 65, 100, 128, 256, 257, 1024, 1025])
            }
            _ => 1usize
                .unbounded_shl(self.below(65) as u32)
                .wrapping_add(self.below(3))
                .wrapping_sub(1),
        }
    }

    pub fn number(&self) -> f32 {
        self.pick(&[1.0, 0.0, 0.5, 1e-6, -5.0, 2.0, f32::MAX, f32::NEG_INFINITY, f32::NAN])
    }

    /// A shape that is rarely not quite `shape`.
    pub fn near(&self, shape: &[usize]) -> Vec<usize> {
        let mut shape = shape.to_vec();
        while self.rarely() {
            let axis = self.below(shape.len() + 1);
            if axis < shape.len() && self.flag() {
                shape.remove(axis);
            }
            if self.flag() {
                shape.insert(axis, self.size());
            }
        }
        shape
    }

    /// Dense in some order of the axes, with a stride padded or replaced here and there.
    pub fn strides(&self, shape: &[usize]) -> Vec<usize> {
        let mut order = Vec::from_iter((0..shape.len()).rev());
        let (mut strides, mut step) = (vec![0; shape.len()], 1usize);
        let kind = self.below(4);
        if kind % 2 == 1 && !order.is_empty() {
            order.swap(0, self.below(shape.len()));
        }
        for axis in order {
            match if kind >= 2 { self.below(6) } else { 0 } {
                4 => step = step.saturating_add(self.size()),
                5 => {
                    strides[axis] = self.size();
                    continue;
                }
                _ => {}
            }
            strides[axis] = step;
            step = step.saturating_mul(shape[axis].max(1));
        }
        strides
    }
}
