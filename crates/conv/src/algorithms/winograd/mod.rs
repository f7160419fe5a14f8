//! Winograd convolution. A batch of tiles goes through all stages while it is in cache:
//!
//! ```text
//!                       ┌───────────── for each row of points ──────────────┐
//! pixels ── vertical ──▶ horizontal ──▶ a product for each point ──▶ horizontal ── vertical ──▶ pixels
//!           └──── input ─────────┘                                  └──────── output ───────┘
//! ```
//!
//! The products read transformed filters. A small layer [caches](cache) them. Any other computes each
//! block [on the fly](on_the_fly) from the direct form, and so runs all rows of points on one block.
//!
//! Two checks keep the error bounded. [`accuracy`] limits the tile size and the K blocks by the
//! weights, and [`range_check`] sends tiles with extreme inputs to direct convolution.
//!
//! A quantised layer runs the same stages in integer [`arithmetic`], with no error at all. Its weights
//! limit the tile size in [`exactness`], and it needs no range check.

mod accuracy;
mod algorithm;
mod arithmetic;
mod axis_transform;
mod cache;
mod cost;
mod exactness;
mod fallback;
mod filter_transform;
mod fused_product;
mod input;
mod on_the_fly;
mod output;
mod pipeline;
mod plan;
mod points;
mod products;
mod range_check;
mod strip;
mod tile;

pub(super) use algorithm::{Winograd, list_algorithms};
