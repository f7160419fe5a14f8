//! The parameters that a layer prepares once, when it is built.

mod filters;
mod groups;
mod output_parameters;
mod source;

pub(crate) use filters::PackedFilters;
pub use filters::PaddingValue;
pub(crate) use groups::{EPILOGUE_CYCLES_PER_PANEL_ROW, MergedGroups};
pub(crate) use output_parameters::{ChannelScaling, OutputParameters};
pub(crate) use source::{ValidatedWeights, WeightSource};
