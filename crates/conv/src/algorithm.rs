//! The names of the convolution algorithms.

use std::{fmt, str::FromStr};
use tilework_core::{Error, Result};

/// A convolution algorithm. Its text form is `direct`, `lanewise`, `pixelwise`, `subpixel`,
/// `pointwise-nchw`, or for example `winograd4x4`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Algorithm {
    /// An implicit GEMM that reads windows in place and skips padded taps. It applies to any layer.
    ///
    /// Forcing it selects plain dot products. That includes its two specialisations,
    /// [`Subpixel`](Self::Subpixel) and [`PointwiseNchw`](Self::PointwiseNchw), where they are faster.
    Direct,
    /// Several groups in each vector, for depthwise layers and groups of at most half a vector.
    Lanewise,
    /// Several pixels in each vector, for groups with few outputs and a short reduction, without
    /// dilation.
    Pixelwise,
    /// For a transposed layer with few output channels, whose kernel size is a multiple of its stride:
    /// one direct convolution with an output channel for each phase, followed by depth-to-space.
    Subpixel,
    /// For a 1 × 1 layer: the weight matrix times the planes, with no transposition. It needs NCHW
    /// for the input, the output and any residual; other calls fall back to `Direct`.
    PointwiseNchw,
    /// Fewer multiplications, by transforming tiles of the image.
    ///
    /// On each axis, `tile + ⌈kernel / stride⌉ − 1` is at most 9, and less where rounding errors would
    /// be too large; `algorithms` lists a layer's tiles. A stride above 1 must be at most 4 and at most
    /// the kernel size, without dilation. An axis with one tap per stride has a tile size of 1.
    /// Without a stride, a kernel of 7 or more columns may be split into up to four narrower ones.
    ///
    /// If a forced tile would exceed the error bound on the layer's weights, the largest accurate tile
    /// within it runs instead.
    Winograd {
        /// The `[rows, columns]` of outputs that one transform computes.
        tile: [usize; 2],
    },
}

impl Algorithm {
    /// The algorithms that have no parameters.
    pub(crate) const UNTILED: [Self; 5] =
        [Self::Direct, Self::Lanewise, Self::Pixelwise, Self::Subpixel, Self::PointwiseNchw];
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Direct => f.pad("direct"),
            Self::Lanewise => f.pad("lanewise"),
            Self::Pixelwise => f.pad("pixelwise"),
            Self::Subpixel => f.pad("subpixel"),
            Self::PointwiseNchw => f.pad("pointwise-nchw"),
            Self::Winograd { tile: [rows, columns] } => f.pad(&format!("winograd{rows}x{columns}")),
        }
    }
}

impl FromStr for Algorithm {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let parse_winograd = || {
            let (rows, columns) = name.strip_prefix("winograd")?.split_once('x')?;
            Some(Self::Winograd { tile: [rows.parse().ok()?, columns.parse().ok()?] })
        };
        let untiled = Self::UNTILED.into_iter().find(|algorithm| algorithm.to_string() == name);
        untiled.or_else(parse_winograd).ok_or_else(|| {
            let names = Self::UNTILED.map(|algorithm| algorithm.to_string()).join(", ");
            Error::invalid("algorithm", format_args!("{names}, or for example winograd4x4"), name)
        })
    }
}
