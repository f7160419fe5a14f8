//! `maxpool`, `avgpool` and `globalpool`.

use super::epilogue::ForwardApi;
use super::window::{ImageBatch, SlidingWindow, SpatialRank, WindowAxis};
use super::{Problem, Workload};
use crate::accuracy::{Accuracy, Reference};
use crate::data::{copy_aligned, create_nan_output, product, random};
use crate::keys::Keys;
use anyhow::{Result, ensure};
use conv::{AvgPool2d, GlobalAvgPool, ImagesBuf, Isa, MaxPool2d};
use test_support::reference::{self, Convolution};
use tilework_core::memory::Buffer;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum PoolingKind {
    Max,
    Average,
    Global,
}

#[derive(Clone, Copy)]
struct PoolingCase {
    kind: PoolingKind,
    window: SlidingWindow,
    /// The element count of the output.
    outputs: f64,
    api: ForwardApi,
}

pub(super) fn parse(keys: &mut Keys, kind: PoolingKind) -> Result<Box<dyn Problem>> {
    let window = if kind == PoolingKind::Global {
        let input @ ImageBatch { shape: [_, _, h, w], .. } =
            ImageBatch::parse(keys, SpatialRank::Two)?;
        SlidingWindow {
            input,
            kernel: [h, w],
            settings: Convolution::default(),
            depth: WindowAxis::UNIT,
        }
    } else {
        SlidingWindow::parse(keys, SpatialRank::Two)?
    };
    ensure!(
        kind == PoolingKind::Max || window.settings.dilation == [1; 2],
        "dilation applies only to maxpool"
    );
    let outputs = window.count_windows()? * window.input.shape[1] as f64;
    Ok(Box::new(PoolingCase { kind, window, outputs, api: ForwardApi::parse(keys)? }))
}

impl Problem for PoolingCase {
    fn estimate_bytes(&self) -> f64 {
        8.0 * product(&self.window.input.shape) + 8.0 * self.outputs
    }

    fn count_operations(&self) -> f64 {
        self.outputs * product(&self.window.kernel)
    }

    fn build(&self, isa: Isa) -> Result<Box<dyn Workload>> {
        let SlidingWindow { input, kernel, settings, .. } = self.window;
        let Convolution { stride, dilation, padding, .. } = settings;
        let (output, layer) = match self.kind {
            PoolingKind::Max => {
                let builder = MaxPool2d::builder(kernel).stride(stride).padding(padding);
                let layer = builder.dilation(dilation).isa(isa).build()?;
                (layer.output_shape(input.to_shape())?, Layer::Max(layer))
            }
            PoolingKind::Average => {
                let builder = AvgPool2d::builder(kernel).stride(stride).padding(padding);
                let layer = builder.isa(isa).build()?;
                (layer.output_shape(input.to_shape())?, Layer::Average(layer))
            }
            PoolingKind::Global => {
                let layer = GlobalAvgPool::with_isa(isa)?;
                (layer.output_shape(input.to_shape())?, Layer::Global(layer))
            }
        };
        let reference =
            reference::Pooling { stride, dilation, padding, ..reference::Pooling::new(kernel) };
        let output = input.with_shape(output);
        Ok(Box::new(Operands {
            case: *self,
            layer,
            reference,
            output,
            x: copy_aligned(random(input.element_count(), 1))?,
            y: copy_aligned(create_nan_output(output.element_count()))?,
            allocated: None,
        }))
    }
}

enum Layer {
    Max(MaxPool2d),
    Average(AvgPool2d),
    Global(GlobalAvgPool),
}

struct Operands {
    case: PoolingCase,
    layer: Layer,
    reference: reference::Pooling,
    output: ImageBatch,
    x: Buffer,
    y: Buffer,
    /// The last result of `forward`.
    allocated: Option<ImagesBuf>,
}

impl Workload for Operands {
    fn call(&mut self) -> Result<()> {
        let (x, y) = (self.case.window.input.view(&self.x)?, &mut self.y[..]);
        if self.case.api == ForwardApi::Allocating {
            self.allocated = None; // frees the previous result first, as an application would
            self.allocated = Some(match &self.layer {
                Layer::Max(layer) => layer.forward(x)?,
                Layer::Average(layer) => layer.forward(x)?,
                Layer::Global(layer) => layer.forward(x)?,
            });
        } else {
            match &self.layer {
                Layer::Max(layer) => layer.forward_into(x, y)?,
                Layer::Average(layer) => layer.forward_into(x, y)?,
                Layer::Global(layer) => layer.forward_into(x, y)?,
            }
        }
        Ok(())
    }

    fn algorithm(&self) -> String {
        "pooling".into()
    }

    fn measure_accuracy(&self) -> Option<Accuracy> {
        let x = self.case.window.input.tensor(&self.x);
        let output = self.allocated.as_ref().map_or(&self.y[..], ImagesBuf::as_slice);
        Some(Accuracy::from_samples(output, |index| {
            let position = self.output.position(index);
            match self.layer {
                Layer::Max(_) => Reference::exact(self.reference.max_at(x, position).into()),
                _ => Reference::from_sum(self.reference.average_at(x, position)),
            }
        }))
    }
}
