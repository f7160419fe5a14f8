//! Images in either layout, optionally a channel slice, adjacent to a guard page.

use crate::guard::{Guard, Guarded, POISON_BITS};
use crate::reference::indices;
use im2col::{Images, ImagesMut, Layout, Shape, VolumeShape, Volumes, VolumesMut};
use proptest::prelude::*;
use std::ops::Range;

/// The memory layout of [`GuardedImages`].
#[derive(Clone, Copy, Debug)]
pub struct ImageStorage {
    /// NHWC or NCHW.
    pub layout: Layout,
    /// The numbers of unused channels before and after those of the view.
    pub margins: [usize; 2],
    /// The position of the guard page.
    pub guard: Guard,
}

impl ImageStorage {
    /// No unused channels.
    pub const fn dense(layout: Layout) -> Self {
        Self { layout, margins: [0; 2], guard: Guard::After }
    }

    /// A strategy for all layouts, biased towards dense NHWC.
    pub fn any() -> impl Strategy<Value = Self> {
        let layout = prop_oneof![2 => Just(Layout::Nhwc), 1 => Just(Layout::Nchw)];
        let margins = prop_oneof![2 => Just([0; 2]), 1 => [0..4usize, 0..4usize]];
        (layout, margins, prop::sample::select(&Guard::BOTH[..]))
            .prop_map(|(layout, margins, guard)| Self { layout, margins, guard })
    }
}

/// Converts `[n, c, h, w]` to a `Shape`.
pub fn nchw_shape([batch, channels, height, width]: [usize; 4]) -> Shape {
    Shape { batch, height, width, channels }
}

/// A channel slice of a tensor whose other channels hold a poison value.
pub struct GuardedImages {
    data: Guarded,
    /// The shape including the unused channels.
    shape: Shape,
    layout: Layout,
    channels: Range<usize>,
    /// The offset of each element, in NCHW order.
    offsets: Vec<usize>,
}

impl GuardedImages {
    /// Stores `values`, which are in NCHW order.
    pub fn new(values: &[f32], [n, c, h, w]: [usize; 4], storage: ImageStorage) -> Self {
        let ImageStorage { layout, margins: [before, after], guard } = storage;
        let total_channels = before + c + after;
        let offset = |[sample, channel, y, x]: [usize; 4]| match layout {
            Layout::Nhwc => ((sample * h + y) * w + x) * total_channels + before + channel,
            Layout::Nchw => ((sample * total_channels + before + channel) * h + y) * w + x,
        };
        let offsets: Vec<_> = indices([n, c, h, w]).map(offset).collect();
        let mut data =
            Guarded::new(&vec![f32::from_bits(POISON_BITS); n * total_channels * h * w], guard);
        let elements = &mut *data;
        offsets.iter().zip(values).for_each(|(&offset, &value)| elements[offset] = value);
        Self {
            data,
            shape: nchw_shape([n, total_channels, h, w]),
            layout,
            channels: before..before + c,
            offsets,
        }
    }

    /// Stores volumes whose `values` are in NCDHW order, for [`Self::volumes`].
    pub fn stack_slices(
        values: &[f32],
        [n, c, d, h, w]: [usize; 5],
        storage: ImageStorage,
    ) -> Self {
        Self::new(values, [n, c, d * h, w], storage)
    }

    /// A shared view.
    pub fn view(&self) -> Images<'_> {
        let tensor = Images::new(&self.data, self.shape, self.layout).unwrap();
        tensor.channels(self.channels.clone()).unwrap()
    }

    /// A mutable view.
    pub fn view_mut(&mut self) -> ImagesMut<'_> {
        let tensor = ImagesMut::new(&mut self.data, self.shape, self.layout).unwrap();
        tensor.channels(self.channels.clone()).unwrap()
    }

    /// A shared view as volumes, whose `depth` slices are stacked along the height of these images.
    pub fn volumes(&self, depth: usize) -> Volumes<'_> {
        let tensor = Volumes::new(&self.data, self.volume_shape(depth), self.layout).unwrap();
        tensor.channels(self.channels.clone()).unwrap()
    }

    /// As [`Self::volumes`], but mutable.
    pub fn volumes_mut(&mut self, depth: usize) -> VolumesMut<'_> {
        let shape = self.volume_shape(depth);
        let tensor = VolumesMut::new(&mut self.data, shape, self.layout).unwrap();
        tensor.channels(self.channels.clone()).unwrap()
    }

    fn volume_shape(&self, depth: usize) -> VolumeShape {
        let Shape { batch, height, width, channels } = self.shape;
        VolumeShape { batch, depth, height: height / depth, width, channels }
    }

    /// Returns the elements in NCHW order, and asserts that no unused channel was written.
    pub fn into_values(mut self) -> Vec<f32> {
        let data = &mut *self.data;
        let take =
            |&offset: &usize| std::mem::replace(&mut data[offset], f32::from_bits(POISON_BITS));
        let values = self.offsets.iter().map(take).collect();
        assert!(
            data.iter().all(|x| x.to_bits() == POISON_BITS),
            "a channel outside the view was written"
        );
        values
    }
}
