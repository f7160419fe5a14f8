//! A small U-Net. Each skip connection is written directly into the tensor that the decoder reads,
//! so concatenating costs no copy.

use conv::{
    Activation, Conv2d, ConvTranspose2d, Images, ImagesBuf, ImagesMut, Layout, MaxPool2d, Result,
    Shape,
};

/// Generates a substitute for a checkpoint's tensor.
fn generate_weights(shape: [usize; 4]) -> Vec<f32> {
    let scale = (4.0 / (shape[1] * shape[2] * shape[3]) as f32).sqrt();
    (0..shape.iter().product()).map(|i: usize| ((i * i % 1009) as f32).sin() * scale).collect()
}

/// Two 3×3 convolutions with ReLU.
struct Block([Conv2d; 2]);

impl Block {
    fn new(inputs: usize, outputs: usize) -> Result<Self> {
        let layer = |inputs| {
            let shape = [outputs, inputs, 3, 3];
            Conv2d::builder(&generate_weights(shape), shape)
                .padding(1)
                .activation(Activation::Relu)
                .build()
        };
        Ok(Self([layer(inputs)?, layer(outputs)?]))
    }

    fn forward(&self, x: &ImagesBuf) -> Result<ImagesBuf> {
        self.0[1].forward(&self.0[0].forward(x)?)
    }

    fn forward_into(&self, x: Images<'_>, out: ImagesMut<'_>) -> Result<()> {
        self.0[1].forward_into(&self.0[0].forward(x)?, out)
    }
}

/// One resolution: its encoder block, and its decoder layers.
struct Level {
    channels: usize,
    down: Block,
    upsample: ConvTranspose2d,
    up: Block,
}

impl Level {
    fn new(inputs: usize, channels: usize) -> Result<Self> {
        let shape = [2 * channels, channels, 2, 2];
        let upsample =
            ConvTranspose2d::builder(&generate_weights(shape), shape).stride(2).build()?;
        Ok(Self {
            channels,
            down: Block::new(inputs, channels)?,
            upsample,
            up: Block::new(2 * channels, channels)?,
        })
    }
}

/// Runs `levels`, outermost first, around the `bottom` block.
fn forward(levels: &[Level], bottom: &Block, x: &ImagesBuf) -> Result<ImagesBuf> {
    let [level, inner @ ..] = levels else { return bottom.forward(x) };
    let mut concatenated =
        ImagesBuf::zeros(Shape { channels: 2 * level.channels, ..x.shape() }, x.layout())?;
    let (mut skip, upsampled) = concatenated.view_mut().split_channels(level.channels)?;
    level.down.forward_into(x.view(), skip.reborrow())?;
    let pooled = MaxPool2d::builder(2).build()?.forward(skip.view())?;
    level.upsample.forward_into(&forward(inner, bottom, &pooled)?, upsampled)?;
    level.up.forward(&concatenated)
}

fn main() -> Result<()> {
    let (levels, bottom) = ([Level::new(3, 16)?, Level::new(16, 32)?], Block::new(32, 64)?);
    let shape = [1, 16, 1, 1];
    let head =
        Conv2d::builder(&generate_weights(shape), shape).activation(Activation::Sigmoid).build()?;

    let mut image =
        ImagesBuf::zeros(Shape { batch: 1, height: 96, width: 128, channels: 3 }, Layout::Nhwc)?;
    image.as_mut_slice().fill(0.5);
    let mask = head.forward(&forward(&levels, &bottom, &image)?)?;

    let mean = mask.as_slice().iter().sum::<f32>() / mask.as_slice().len() as f32;
    println!("mask: {}, mean {mean:.3}", mask.shape());
    Ok(())
}
