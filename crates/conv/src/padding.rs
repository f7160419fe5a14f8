//! The padding arguments of 1-D and 3-D layers.

use im2col::{AxisPadding, Padding};

/// The padding of a sequence: one number for both ends, `[left, right]`, or a [`Padding`].
#[derive(Clone, Copy, Debug)]
pub struct Padding1d(Padding);

impl From<usize> for Padding1d {
    fn from(both_ends: usize) -> Self {
        [both_ends; 2].into()
    }
}

impl From<[usize; 2]> for Padding1d {
    fn from([left, right]: [usize; 2]) -> Self {
        Self(Padding::Explicit { top: 0, bottom: 0, left, right })
    }
}

impl From<Padding> for Padding1d {
    fn from(padding: Padding) -> Self {
        Self(padding)
    }
}

/// The padding of a volume: one number for all sides, `[depth, rows, columns]`, ONNX's
/// `[front, top, left, back, bottom, right]`, or a [`Padding`]. [`Padding::Explicit`] does not pad
/// the depth.
#[derive(Clone, Copy, Debug)]
pub struct Padding3d([AxisPadding; 3]);

impl Padding3d {
    /// The padding of the `[depth, height, width]` axes.
    pub(crate) fn per_axis(self) -> [AxisPadding; 3] {
        self.0
    }
}

impl From<usize> for Padding3d {
    fn from(all_sides: usize) -> Self {
        [all_sides; 6].into()
    }
}

impl From<[usize; 3]> for Padding3d {
    fn from([depth, rows, columns]: [usize; 3]) -> Self {
        [depth, rows, columns, depth, rows, columns].into()
    }
}

impl From<[usize; 6]> for Padding3d {
    fn from(sides: [usize; 6]) -> Self {
        Self(
            [0, 1, 2]
                .map(|axis| AxisPadding::Explicit { before: sides[axis], after: sides[axis + 3] }),
        )
    }
}

impl From<Padding> for Padding3d {
    fn from(padding: Padding) -> Self {
        let [height, width] = padding.per_axis();
        let is_explicit = matches!(height, AxisPadding::Explicit { .. });
        Self([if is_explicit { AxisPadding::NONE } else { height }, height, width])
    }
}

impl From<Padding1d> for Padding3d {
    fn from(Padding1d(padding): Padding1d) -> Self {
        padding.into()
    }
}
