//! A layer's sliding window, with three spatial axes whatever its rank.

use crate::kind::Rank;
use im2col::{Axis, AxisPadding, AxisSettings, AxisWindow, Dims};
use tilework_core::{Error, Result};

/// The unvalidated `[depth, height, width]` settings. A layer of rank `n` uses the last `n`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WindowSettings(pub [AxisSettings; 3]);

impl WindowSettings {
    pub const UNIT: Self = Self([AxisSettings::UNIT; 3]);

    /// Calls `set` on each axis of rank `R`, with its value in `values`.
    pub fn set_per_axis<R: Rank>(
        &mut self,
        values: &R::PerAxis,
        set: impl Fn(&mut AxisSettings, usize),
    ) {
        let axes = self.0[3 - R::AXIS_COUNT..].iter_mut();
        axes.zip(R::per_axis_values(values)).for_each(|(axis, &value)| set(axis, value));
    }

    pub fn set_padding<R: Rank>(&mut self, padding: R::Padding) {
        let paddings = R::expand_padding(padding);
        self.0.iter_mut().zip(paddings).for_each(|(axis, padding)| axis.padding = padding);
    }

    /// Makes the checks that do not depend on the input, for a layer with `axis_count` spatial axes.
    pub fn validate(self, axis_count: usize) -> Result<SpatialWindow> {
        let [depth, height, width] = self.0;
        if let AxisPadding::Explicit { before, after } = height.padding
            && axis_count == 1
            && (before, after) != (0, 0)
        {
            let reason =
                format!("a 1-D layer has no height to pad, but top = {before}, bottom = {after}");
            return Err(Error::conflict("padding", reason));
        }
        let width_name = if axis_count == 1 { "length" } else { "width" };
        let axes =
            [depth.validate("depth")?, height.validate("height")?, width.validate(width_name)?];
        Ok(SpatialWindow { axes, axis_count })
    }
}

/// A validated window.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SpatialWindow {
    /// The `[depth, height, width]` axes.
    pub axes: [AxisWindow; 3],
    /// The layer's number of spatial axes. The others have one tap and no padding.
    pub axis_count: usize,
}

impl SpatialWindow {
    /// The geometry over inputs of `[depth, height, width]`.
    #[inline]
    pub fn over(&self, [depth, height, width]: [usize; 3]) -> Result<[Axis; 3]> {
        if self.axis_count == 1 && height != 1 {
            let expected = "1 for a 1-D layer, as `Images::nlc` and `Images::ncl` give";
            return Err(Error::shape("height", expected, height));
        }
        let depth_axis = if self.axis_count < 3 { Axis::UNIT } else { self.axes[0].over(depth)? };
        let height_axis =
            if self.axis_count < 2 { Axis::UNIT } else { self.axes[1].over(height)? };
        Ok([depth_axis, height_axis, self.axes[2].over(width)?])
    }
}

/// The shape of the output of `axes`, or an error if its size overflows.
#[inline]
pub(crate) fn infer_output_shape(
    axes: &[Axis; 3],
    batch: usize,
    channels: usize,
) -> Result<Dims<usize>> {
    let [depth, height, width] = map_axes(|index| axes[index].output());
    let shape = Dims { batch, depth, height, width, channels };
    shape.count_elements("output").map(|_| shape)
}

/// `[function(0), function(1), function(2)]`. Unlike `array::map`, it is always inlined.
#[inline(always)]
pub(crate) fn map_axes<T>(function: impl Fn(usize) -> T) -> [T; 3] {
    [function(0), function(1), function(2)]
}
