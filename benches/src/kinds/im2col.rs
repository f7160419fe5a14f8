//! `im2col` and `col2im`: the explicit column matrix, and its adjoint.

use super::window::{ImageBatch, SlidingWindow, SpatialRank};
use super::{Problem, Workload};
use crate::accuracy::{Accuracy, Reference};
use crate::data::{create_nan_output, product, random};
use crate::keys::Keys;
use anyhow::Result;
use gemm_pack::Isa;
use im2col::{ImagesMut, Window};
use test_support::reference::{Convolution, Sum, TransposedConvolution, indices};

#[derive(Clone, Copy)]
struct Im2colCase {
    window: SlidingWindow,
    /// The element count of the column matrix.
    column_len: f64,
    /// Whether the case is `col2im`.
    is_col2im: bool,
}

pub(super) fn parse(keys: &mut Keys, is_col2im: bool) -> Result<Box<dyn Problem>> {
    let window = SlidingWindow::parse(keys, SpatialRank::Two)?;
    let column_len =
        window.count_windows()? * window.input.shape[1] as f64 * product(&window.kernel);
    Ok(Box::new(Im2colCase { window, column_len, is_col2im }))
}

impl Problem for Im2colCase {
    fn estimate_bytes(&self) -> f64 {
        4.0 * (self.column_len + product(&self.window.input.shape))
    }

    fn count_operations(&self) -> f64 {
        self.column_len
    }

    fn build(&self, _isa: Isa) -> Result<Box<dyn Workload>> {
        let SlidingWindow { input, kernel, settings, .. } = self.window;
        let Convolution { stride, dilation, padding, .. } = settings;
        let window = Window::new(kernel).stride(stride).dilation(dilation).padding(padding);
        let matrix = input.with_shape(window.columns_shape(input.to_shape())?);
        let (images, columns) = match self.is_col2im {
            false => (random(input.element_count(), 1), create_nan_output(matrix.element_count())),
            true => (create_nan_output(input.element_count()), random(matrix.element_count(), 1)),
        };
        Ok(Box::new(Operands { case: *self, window, matrix, images, columns }))
    }
}

struct Operands {
    case: Im2colCase,
    window: Window,
    /// The columns as images: a pixel for each window, and a channel for each of its elements.
    matrix: ImageBatch,
    images: Vec<f32>,
    columns: Vec<f32>,
}

impl Operands {
    /// Maps an element of the column matrix to its image element, or to `None` in the padding.
    fn find_source(&self, [n, channel, y, x]: [usize; 4]) -> Option<[usize; 4]> {
        let SlidingWindow { input, kernel: [r, s], settings, .. } = self.case.window;
        let [_, channels, h, w] = input.shape;
        let [_, c, i, j] = ImageBatch { shape: [1, channels, r, s], ..input }.position(channel);
        Some([n, c, settings.source(0, h, y, i)?, settings.source(1, w, x, j)?])
    }

    fn compute_im2col_reference(&self, index: usize) -> Reference {
        let images = self.case.window.input.tensor(&self.images);
        let source = self.find_source(self.matrix.position(index));
        Reference::exact(source.map_or(0.0, |position| images.at(position).into()))
    }

    fn compute_col2im_reference(&self, index: usize) -> Reference {
        let SlidingWindow { input, kernel, settings, .. } = self.case.window;
        let ([n, c, y, x], taps) = (input.position(index), kernel[0] * kernel[1]);
        let transposed = TransposedConvolution { forward: settings, output_padding: [0; 2] };
        let find_window = |axis: usize, pixel, tap| {
            transposed.source(axis, self.matrix.shape[2 + axis], pixel, tap)
        };
        let copies = indices(kernel).enumerate().filter_map(|(tap, [i, j])| {
            let channel = if input.is_nchw { c * taps + tap } else { tap * input.shape[1] + c };
            Some([n, channel, find_window(0, y, i)?, find_window(1, x, j)?])
        });
        let columns = self.matrix.tensor(&self.columns);
        Reference::from_sum(Sum::of(copies.map(|position| (1.0, columns.at(position)))))
    }
}

impl Workload for Operands {
    fn call(&mut self) -> Result<()> {
        let input = self.case.window.input;
        if self.case.is_col2im {
            let images = ImagesMut::new(&mut self.images, input.to_shape(), input.layout())?;
            Ok(im2col::col2im(&self.columns, &self.window, images)?)
        } else {
            Ok(im2col::im2col(input.view(&self.images)?, &self.window, &mut self.columns)?)
        }
    }

    fn algorithm(&self) -> String {
        if self.case.is_col2im { "scatter" } else { "gather" }.into()
    }

    fn measure_accuracy(&self) -> Option<Accuracy> {
        Some(match self.case.is_col2im {
            false => {
                Accuracy::from_samples(&self.columns, |index| self.compute_im2col_reference(index))
            }
            true => {
                Accuracy::from_samples(&self.images, |index| self.compute_col2im_reference(index))
            }
        })
    }
}
