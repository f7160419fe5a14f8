//! Multi-dimensional indexing that hides the layout.

/// Every index of `shape`, the last axis fastest.
pub fn indices<const N: usize>(shape: [usize; N]) -> impl Iterator<Item = [usize; N]> {
    (0..shape.iter().product()).map(move |mut flat: usize| {
        let mut index = [0; N];
        for axis in (0..N).rev() {
            (flat, index[axis]) = (flat / shape[axis], flat % shape[axis]);
        }
        index
    })
}

/// Images or weights, indexed `[n, c, y, x]` whatever their order in memory. Volumes have `N` = 5,
/// and are indexed `[n, c, z, y, x]`.
#[derive(Clone, Copy)]
pub struct Tensor<'a, const N: usize = 4> {
    data: &'a [f32],
    shape: [usize; N],
    strides: [usize; N],
}

impl<'a> Tensor<'a> {
    /// Planar images, or weights in PyTorch's order.
    pub fn nchw(data: &'a [f32], shape: [usize; 4]) -> Self {
        Self::row_major(data, shape)
    }

    /// Images with their channels last.
    pub fn nhwc(data: &'a [f32], shape: [usize; 4]) -> Self {
        Self::row_major(data, shape).permute([0, 3, 1, 2])
    }
}

impl<'a> Tensor<'a, 5> {
    /// Planar volumes, or weights in PyTorch's order.
    pub fn ncdhw(data: &'a [f32], shape: [usize; 5]) -> Self {
        Self::row_major(data, shape)
    }

    /// Volumes with their channels last.
    pub fn ndhwc(data: &'a [f32], shape: [usize; 5]) -> Self {
        Self::row_major(data, shape).permute([0, 4, 1, 2, 3])
    }

    /// The images at depth `z`.
    pub fn slice(&self, z: usize) -> Tensor<'a> {
        let drop_depth = |[n, c, _, h, w]: [usize; 5]| [n, c, h, w];
        let data = &self.data[z * self.strides[2]..];
        Tensor { data, shape: drop_depth(self.shape), strides: drop_depth(self.strides) }
    }
}

impl<'a, const N: usize> Tensor<'a, N> {
    fn row_major(data: &'a [f32], shape: [usize; N]) -> Self {
        assert_eq!(data.len(), shape.iter().product());
        Self {
            data,
            shape,
            strides: std::array::from_fn(|axis| shape[axis + 1..].iter().product()),
        }
    }

    /// The same values with the axes in another order, as in PyTorch's `permute`.
    pub fn permute(self, axes: [usize; N]) -> Self {
        let permute = |values: [usize; N]| axes.map(|axis| values[axis]);
        Self { data: self.data, shape: permute(self.shape), strides: permute(self.strides) }
    }

    /// The length of each axis, in index order.
    pub fn shape(&self) -> [usize; N] {
        self.shape
    }

    /// The value at `index`.
    #[inline]
    pub fn at(&self, index: [usize; N]) -> f32 {
        let (mut offset, mut axis) = (0, 0);
        while axis < N {
            (offset, axis) = (offset + index[axis] * self.strides[axis], axis + 1);
        }
        self.data[offset]
    }

    /// The values in index order, the last axis fastest.
    pub fn to_vec(self) -> Vec<f32> {
        indices(self.shape).map(|index| self.at(index)).collect()
    }
}
