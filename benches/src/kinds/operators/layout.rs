//! `layout op= shape=`: transposition, padding, depth-to-space and space-to-depth.

use super::case::{Forward, Input, OperatorCase, Output, wrap_operator};
use crate::accuracy::{Accuracy, Reference};
use crate::keys::Keys;
use crate::kinds::Problem;
use crate::kinds::window::PADDING_MODES;
use anyhow::{Context, Result, ensure};
use test_support::reference::operators::unflatten_index;
use test_support::reference::{Convolution, Edge};
use tilework_ops::{DepthToSpace, Isa, Pad, PaddingMode, SpaceToDepth, Transpose};

#[derive(Clone)]
enum LayoutCase {
    Transpose {
        shape: Vec<usize>,
        permutation: Vec<usize>,
    },
    /// Pads all four sides of NCHW images.
    Pad {
        shape: [usize; 4],
        pad: usize,
        mode: PaddingMode,
        edge: Edge,
    },
    /// PyTorch's `pixel_shuffle`.
    DepthToSpace {
        shape: [usize; 4],
        block: usize,
    },
    /// PyTorch's `pixel_unshuffle`.
    SpaceToDepth {
        shape: [usize; 4],
        block: usize,
    },
}

type Parser = fn(&mut Keys) -> Result<LayoutCase>;

pub(in crate::kinds) fn parse_layout(keys: &mut Keys) -> Result<Box<dyn Problem>> {
    let parsers: [(&str, Parser); _] = [
        ("transpose", parse_transpose),
        ("pad", parse_pad),
        ("depth_to_space", parse_depth_to_space),
        ("space_to_depth", parse_space_to_depth),
    ];
    Ok(keys.parse_required_choice("op", &parsers)?(keys)?.into_problem())
}

fn parse_transpose(keys: &mut Keys) -> Result<LayoutCase> {
    let shape = keys.parse_shape("shape")?;
    let permutation = keys.parse_list("perm", ',')?.context("the key perm is missing")?;
    ensure!(
        permutation.len() == shape.len()
            && (0..shape.len()).all(|axis| permutation.contains(&axis)),
        "perm: expected a permutation of the axes of shape {shape:?}, got {permutation:?}"
    );
    Ok(LayoutCase::Transpose { shape, permutation })
}

fn parse_pad(keys: &mut Keys) -> Result<LayoutCase> {
    let (mode, edge) = keys.parse_choice("pad_mode", PADDING_MODES)?;
    Ok(LayoutCase::Pad {
        shape: keys.parse_nchw_shape("shape")?,
        pad: keys.parse_size("pad")?,
        mode,
        edge,
    })
}

fn parse_depth_to_space(keys: &mut Keys) -> Result<LayoutCase> {
    let (shape @ [_, c, _, _], block) =
        (keys.parse_nchw_shape("shape")?, keys.parse_size("block")?);
    ensure!(
        c % block == 0 && c / block % block == 0,
        "the square of block={block} must divide the {c} channels"
    );
    Ok(LayoutCase::DepthToSpace { shape, block })
}

fn parse_space_to_depth(keys: &mut Keys) -> Result<LayoutCase> {
    let (shape @ [_, _, h, w], block) =
        (keys.parse_nchw_shape("shape")?, keys.parse_size("block")?);
    ensure!(h % block == 0 && w % block == 0, "block={block} must divide the size {h}×{w}");
    Ok(LayoutCase::SpaceToDepth { shape, block })
}

impl LayoutCase {
    /// The position in the input that the output at `position` copies, or `None` in zero padding.
    fn find_source(&self, position: &[usize]) -> Option<Vec<usize>> {
        match (self, position) {
            (Self::Transpose { permutation, .. }, _) => {
                let mut source = vec![0; position.len()];
                permutation.iter().zip(position).for_each(|(&axis, &index)| source[axis] = index);
                Some(source)
            }
            (&Self::Pad { shape: [_, _, h, w], pad, edge, .. }, &[n, c, y, x]) => {
                let window = Convolution { padding: [pad; 4], edge, ..Convolution::default() };
                Some(vec![n, c, window.source(0, h, y, 0)?, window.source(1, w, x, 0)?])
            }
            (&Self::DepthToSpace { block, .. }, &[n, c, y, x]) => {
                Some(vec![n, (c * block + y % block) * block + x % block, y / block, x / block])
            }
            (&Self::SpaceToDepth { block, .. }, &[n, c, y, x]) => Some(vec![
                n,
                c / block / block,
                y * block + c / block % block,
                x * block + c % block,
            ]),
            _ => unreachable!("only a transposition has a rank other than 4"),
        }
    }
}

impl OperatorCase for LayoutCase {
    fn input_shapes(&self) -> Vec<Vec<usize>> {
        match self {
            Self::Transpose { shape, .. } => vec![shape.clone()],
            Self::Pad { shape, .. }
            | Self::DepthToSpace { shape, .. }
            | Self::SpaceToDepth { shape, .. } => vec![shape.to_vec()],
        }
    }

    /// The arithmetic saturates, since `--max-memory` is checked against its result.
    fn output_shape(&self) -> Vec<usize> {
        match *self {
            Self::Transpose { ref shape, ref permutation } => {
                permutation.iter().map(|&axis| shape[axis]).collect()
            }
            Self::Pad { shape: [n, c, h, w], pad, .. } => {
                let [h, w] = [h, w].map(|len| len.saturating_add(pad.saturating_mul(2)));
                vec![n, c, h, w]
            }
            Self::DepthToSpace { shape: [n, c, h, w], block } => {
                vec![n, c / block / block, h.saturating_mul(block), w.saturating_mul(block)]
            }
            Self::SpaceToDepth { shape: [n, c, h, w], block } => {
                vec![n, c.saturating_mul(block).saturating_mul(block), h / block, w / block]
            }
        }
    }

    fn build(&self, isa: Isa) -> Result<Forward> {
        Ok(match *self {
            Self::Transpose { ref permutation, .. } => {
                wrap_operator!(Transpose::builder(permutation).isa(isa).build()?)
            }
            Self::Pad { pad, mode, .. } => {
                let amounts = [0, 0, pad, pad].map(|amount| [amount.cast_signed(); 2]);
                wrap_operator!(Pad::builder(&amounts).mode(mode).isa(isa).build()?)
            }
            Self::DepthToSpace { block, .. } => {
                wrap_operator!(DepthToSpace::builder(block).isa(isa).build()?)
            }
            Self::SpaceToDepth { block, .. } => {
                wrap_operator!(SpaceToDepth::builder(block).isa(isa).build()?)
            }
        })
    }

    fn measure_accuracy(&self, inputs: &[Input], output: &Output) -> Accuracy {
        Accuracy::from_samples(&output.values, |index| {
            let source = self.find_source(&unflatten_index(index, &self.output_shape()));
            Reference::exact(source.map_or(0.0, |position| inputs[0].get(&position)))
        })
    }
}
