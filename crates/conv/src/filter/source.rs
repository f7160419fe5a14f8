//! The weights that algorithms pack from.

use super::descriptor::ConvDescriptor;
use super::packed::PackedFilter;
use super::shape::FilterShape;
use super::weights_view::WeightsView;
use gemm_pack::kernel::RhsFormat;
use im2col::weights::WeightLayout;
use std::cell::OnceCell;
use std::sync::Arc;
use tilework_core::Result;
use tilework_core::memory::{try_collect, try_reserve};

/// A layer's validated weights while it is being built.
pub(crate) struct WeightSource<'a> {
    pub descriptor: &'a ConvDescriptor,
    values: &'a [f32],
    layout: WeightLayout,
    scales: &'a [f64],
    /// Whether the shared filters are stored in the layer's panel format, rather than in f32.
    pub stores_half_precision: bool,
    packed: OnceCell<Arc<Vec<PackedFilter>>>,
}

impl<'a> WeightSource<'a> {
    /// `values` is a tensor in `layout`. `scales` has a factor for each output channel, or is empty.
    pub fn new(
        descriptor: &'a ConvDescriptor,
        values: &'a [f32],
        layout: WeightLayout,
        scales: &'a [f64],
    ) -> Self {
        Self {
            descriptor,
            values,
            layout,
            scales,
            stores_half_precision: false,
            packed: OnceCell::new(),
        }
    }

    /// The weights of filter `index`.
    pub fn view_filter(&self, index: usize) -> Result<WeightsView<'a>> {
        let Self { descriptor, values, layout, scales, .. } = *self;
        let (depth_tap, tap_sets) = descriptor.split_filter_index(index);
        let [rows, columns] =
            [0, 1].map(|axis| descriptor.window.axes[axis + 1].tap_set(tap_sets[axis]));
        let shape = FilterShape { kernel: [rows.len(), columns.len()], ..descriptor.filter };
        let [depth_stride, row_stride, column_stride] = layout.tap_strides;
        let tap_offsets = rows.flat_map(|row| {
            let row_offset = depth_tap * depth_stride + row * row_stride;
            columns.clone().map(move |column| row_offset + column * column_stride)
        });
        let tap_offsets = try_collect("weights", tap_offsets)?;
        Ok(WeightsView { shape, values, layout, tap_offsets, scales })
    }

    /// Collects `pack(index)` for each index below `count`.
    pub fn pack_each<T>(&self, count: usize, pack: impl Fn(usize) -> Result<T>) -> Result<Vec<T>> {
        let mut packed = Vec::new();
        try_reserve("weights", &mut packed, count)?;
        for index in 0..count {
            packed.push(pack(index)?);
        }
        Ok(packed)
    }

    /// Every filter as GEMM operands. They are packed once, and shared by the algorithms that ask.
    pub fn pack_shared_filters(&self) -> Result<Arc<Vec<PackedFilter>>> {
        if let Some(filters) = self.packed.get() {
            return Ok(Arc::clone(filters));
        }
        let panel_format = if self.stores_half_precision {
            self.descriptor.panel_format
        } else {
            RhsFormat::Panels
        };
        let filters = self.pack_each(self.descriptor.filter_count(), |index| {
            let view = self.view_filter(index)?;
            PackedFilter::from_panels(view.shape, panel_format, |panel| view.write_panel(panel))
        })?;
        Ok(Arc::clone(self.packed.get_or_init(|| Arc::new(filters))))
    }

    /// The size of the result of [`Self::pack_shared_filters`], or 0 if it was not called.
    pub fn shared_bytes(&self) -> usize {
        self.packed.get().map_or(0, |filters| filters.iter().map(|f| f.matrices.bytes()).sum())
    }
}
