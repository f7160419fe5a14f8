//! A filter packed as the right-hand side of a GEMM.

use super::shape::FilterShape;
use gemm_pack::MatRef;
use gemm_pack::kernel::RhsFormat;
use gemm_pack::pack::PackedMatrices;
use std::ops::Range;
use tilework_core::Result;
use tilework_core::memory::Buffer;

/// One matrix for each group. Row `tap · inputs + input` and column `output` hold one weight.
#[derive(Debug)]
pub(crate) struct PackedFilter {
    pub shape: FilterShape,
    pub matrices: PackedMatrices,
}

/// The weights of some `outputs` of a `group`, as rows of `width` values.
pub(super) struct Panel<'a> {
    pub group: usize,
    pub outputs: Range<usize>,
    pub values: &'a mut [f32],
    pub width: usize,
}

impl Panel<'_> {
    /// Writes `get_weight(group, output, input, tap)` to every element.
    pub fn fill(self, shape: &FilterShape, get_weight: impl Fn(usize, usize, usize, usize) -> f32) {
        for input in 0..shape.inputs {
            for tap in 0..shape.tap_count() {
                let row = &mut self.values[(tap * shape.inputs + input) * self.width..];
                for (weight, output) in row.iter_mut().zip(self.outputs.clone()) {
                    *weight = get_weight(self.group, output, input, tap);
                }
            }
        }
    }
}

impl PackedFilter {
    /// Packs the weights that `get_weight(group, output, input, tap)` returns. Panels are stored in
    /// `panel_format`; the few columns of a dot-product filter are always stored in f32.
    pub fn new(
        shape: FilterShape,
        panel_format: RhsFormat,
        get_weight: impl Fn(usize, usize, usize, usize) -> f32,
    ) -> Result<Self> {
        Self::from_panels(shape, panel_format, |panel| {
            panel.fill(&shape, &get_weight);
            Ok(())
        })
    }

    /// As [`Self::new`], with a function that writes each panel.
    pub(super) fn from_panels(
        shape: FilterShape,
        panel_format: RhsFormat,
        mut write_panel: impl FnMut(Panel<'_>) -> Result<()>,
    ) -> Result<Self> {
        let FilterShape { backend, group_count, outputs, .. } = shape;
        let format = match shape.select_format() {
            RhsFormat::Panels => panel_format,
            format => format,
        };
        let row_count = shape.reduction_len();
        let mut matrices =
            PackedMatrices::zeroed(backend, format, group_count, row_count, outputs)?;
        let (width, is_half) = (matrices.panel_width(), format.is_half_precision());
        let panel_len = row_count * width;
        let mut wide_panel = Buffer::zeroed("weights", if is_half { panel_len } else { 0 })?;
        let panel_origins = (0..group_count)
            .flat_map(|group| (0..outputs).step_by(width).map(move |output| (group, output)));
        for (index, (group, first_output)) in panel_origins.enumerate() {
            let panel = match is_half {
                true => &mut wide_panel[..],
                false => &mut matrices.as_mut_slice()[index * panel_len..][..panel_len],
            };
            let panel_outputs = first_output..outputs.min(first_output + width);
            write_panel(Panel { group, outputs: panel_outputs, values: panel, width })?;
            if is_half {
                let panel_shape = [row_count, width.min(outputs - first_output)];
                matrices.pack(
                    group,
                    first_output,
                    MatRef::strided(&wide_panel, panel_shape, [width as isize, 1])?,
                )?;
            }
        }
        Ok(Self { shape, matrices })
    }
}
