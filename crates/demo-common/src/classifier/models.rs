//! The four architectures.

use super::builder::{Checkpoint, ConvSpec, NetworkBuilder, Value};
use super::{CLASS_COUNT, Network};
use anyhow::{Context, Error, Result};
use std::str::FromStr;
use tilework_graph::Activation::{self, Identity, Relu};
use tilework_graph::Isa;

const RELU6: Activation = Activation::Clamp { min: 0.0, max: 6.0 };

/// An architecture, and where its trained weights are published.
#[derive(Clone, Copy)]
pub struct Model {
    /// Its name on the command line.
    pub name: &'static str,
    /// Its checkpoint's name on Hugging Face.
    pub repository: &'static str,
    /// The fraction of an image's shorter side that the centre crop keeps.
    pub crop_fraction: f32,
    /// The floating-point operations for one image, which can be read without building the network.
    pub operations: f64,
    add_layers: fn(&mut NetworkBuilder, Value) -> Result<Value>,
}

impl Model {
    /// Every model.
    pub const ALL: [Self; 4] = [
        Self {
            name: "resnet18",
            repository: "timm/resnet18.a1_in1k",
            crop_fraction: 0.95,
            operations: 3.628e9,
            add_layers: |net, x| add_resnet(net, x, [2, 2, 2, 2], add_basic_block),
        },
        Self {
            name: "resnet50",
            repository: "timm/resnet50.a1_in1k",
            crop_fraction: 0.95,
            operations: 8.178e9,
            add_layers: |net, x| add_resnet(net, x, [3, 4, 6, 3], add_bottleneck),
        },
        Self {
            name: "mobilenetv2",
            repository: "timm/mobilenetv2_100.ra_in1k",
            crop_fraction: 0.875,
            operations: 0.6015e9,
            add_layers: add_mobilenet_v2,
        },
        Self {
            name: "vgg16",
            repository: "timm/vgg16.tv_in1k",
            crop_fraction: 0.875,
            operations: 30.94e9,
            add_layers: add_vgg16,
        },
    ];

    /// Builds the layers from a checkpoint's tensors, and packs their weights.
    pub fn build(&self, checkpoint: &mut Checkpoint, isa: Isa) -> Result<Network> {
        let (mut net, image) = NetworkBuilder::new(checkpoint, isa)?;
        let logits = (self.add_layers)(&mut net, image)?;
        net.finish(logits)
    }
}

impl FromStr for Model {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let model = Self::ALL.into_iter().find(|model| model.name == name);
        model.with_context(|| format!("expected one of {}", Self::ALL.map(|m| m.name).join(", ")))
    }
}

/// Adds a residual block, given its name, input, width and stride.
type BlockBuilder = fn(&mut NetworkBuilder, &str, Value, usize, usize) -> Result<Value>;

fn add_resnet(
    net: &mut NetworkBuilder,
    image: Value,
    depths: [usize; 4],
    block: BlockBuilder,
) -> Result<Value> {
    let x = net.add_conv(image, ConvSpec::new("conv1", 64, 7, Relu).stride(2).norm("bn1"))?;
    let mut x = net.add_max_pool(x, "maxpool", 3, 2)?;
    for (stage, depth) in depths.into_iter().enumerate() {
        for index in 0..depth {
            let stride = if stage > 0 && index == 0 { 2 } else { 1 };
            x = block(net, &format!("layer{}.{index}", stage + 1), x, 64 << stage, stride)?;
        }
    }
    let x = net.add_global_pool(x)?;
    net.add_dense(x, "fc", &[CLASS_COUNT, x.channels()], Identity)
}

/// Describes convolution `index` of a ResNet block.
fn describe_block_conv(
    block: &str,
    index: usize,
    output_channels: usize,
    kernel_size: usize,
) -> ConvSpec {
    ConvSpec::new(format!("{block}.conv{index}"), output_channels, kernel_size, Relu)
        .norm(format!("{block}.bn{index}"))
}

fn add_basic_block(
    net: &mut NetworkBuilder,
    name: &str,
    x: Value,
    width: usize,
    stride: usize,
) -> Result<Value> {
    let y = net.add_conv(x, describe_block_conv(name, 1, width, 3).stride(stride))?;
    let x = add_shortcut(net, name, x, width, stride)?;
    net.add_residual_conv(x, y, describe_block_conv(name, 2, width, 3))
}

fn add_bottleneck(
    net: &mut NetworkBuilder,
    name: &str,
    x: Value,
    width: usize,
    stride: usize,
) -> Result<Value> {
    let y = net.add_conv(x, describe_block_conv(name, 1, width, 1))?;
    let y = net.add_conv(y, describe_block_conv(name, 2, width, 3).stride(stride))?;
    let x = add_shortcut(net, name, x, 4 * width, stride)?;
    net.add_residual_conv(x, y, describe_block_conv(name, 3, 4 * width, 1))
}

/// Projects a block's input to the shape of its output, unless the shapes already match.
fn add_shortcut(
    net: &mut NetworkBuilder,
    name: &str,
    x: Value,
    output_channels: usize,
    stride: usize,
) -> Result<Value> {
    if x.channels() == output_channels {
        return Ok(x);
    }
    let spec = ConvSpec::new(format!("{name}.downsample.0"), output_channels, 1, Identity);
    net.add_conv(x, spec.stride(stride).norm(format!("{name}.downsample.1")))
}

fn add_mobilenet_v2(net: &mut NetworkBuilder, image: Value) -> Result<Value> {
    let x = net.add_conv(image, ConvSpec::new("conv_stem", 32, 3, RELU6).stride(2).norm("bn1"))?;
    let spec = |block: &str, conv: &str, norm: usize, output_channels, kernel_size, activation| {
        let spec = ConvSpec::new(
            format!("blocks.{block}.{conv}"),
            output_channels,
            kernel_size,
            activation,
        );
        spec.norm(format!("blocks.{block}.bn{norm}"))
    };
    let x = net.add_conv(x, spec("0.0", "conv_dw", 1, 32, 3, RELU6).depthwise())?;
    let mut x = net.add_conv(x, spec("0.0", "conv_pw", 2, 16, 1, Identity))?;
    let stages = [(24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)];
    for (stage, (output_channels, depth, first_stride)) in stages.into_iter().enumerate() {
        for index in 0..depth {
            let (block, expanded_channels) = (&format!("{}.{index}", stage + 1), 6 * x.channels());
            let stride = if index == 0 { first_stride } else { 1 };
            let y = net.add_conv(x, spec(block, "conv_pw", 1, expanded_channels, 1, RELU6))?;
            let depthwise = spec(block, "conv_dw", 2, expanded_channels, 3, RELU6);
            let y = net.add_conv(y, depthwise.depthwise().stride(stride))?;
            let projection = spec(block, "conv_pwl", 3, output_channels, 1, Identity);
            x = if index == 0 {
                net.add_conv(y, projection)?
            } else {
                net.add_residual_conv(x, y, projection)?
            };
        }
    }
    let x = net.add_conv(x, ConvSpec::new("conv_head", 1280, 1, RELU6).norm("bn2"))?;
    let x = net.add_global_pool(x)?;
    net.add_dense(x, "classifier", &[CLASS_COUNT, 1280], Identity)
}

fn add_vgg16(net: &mut NetworkBuilder, image: Value) -> Result<Value> {
    // The checkpoint's layer indices count activations and pooling layers too.
    let (mut x, mut index) = (image, 0);
    for (output_channels, depth) in [(64, 2), (128, 2), (256, 3), (512, 3), (512, 3)] {
        for _ in 0..depth {
            x = net.add_conv(
                x,
                ConvSpec::new(format!("features.{index}"), output_channels, 3, Relu),
            )?;
            index += 2;
        }
        x = net.add_max_pool(x, &format!("features.{index}"), 2, 2)?;
        index += 1;
    }
    let x = net.add_dense(x, "pre_logits.fc1", &[4096, 512, 7, 7], Relu)?;
    let x = net.add_dense(x, "pre_logits.fc2", &[4096, 4096, 1, 1], Relu)?;
    net.add_dense(x, "head.fc", &[CLASS_COUNT, 4096], Identity)
}
