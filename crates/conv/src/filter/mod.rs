//! A layer as a list of two-dimensional forward filters.
//!
//! Every convolution decomposes into such filters: one for each depth tap, and, if the layer is
//! transposed, for each pair of a height and a width tap set. An ordinary 2-D layer has one.

mod descriptor;
mod packed;
mod shape;
mod source;
mod weights_view;

pub(crate) use descriptor::ConvDescriptor;
pub(crate) use packed::PackedFilter;
pub(crate) use shape::FilterShape;
pub(crate) use source::WeightSource;
pub(crate) use weights_view::WeightsView;
