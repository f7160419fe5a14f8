//! The geometry of a sliding window along one spatial axis.

mod linear;
mod phases;

pub use linear::{Axis, Run};
pub use phases::Phase;
pub(crate) use phases::phase_tap_step;
