//! One block of a Bi-Real network: `x + batch_norm(conv(sign(x)))`, with synthetic parameters.

use xnor_conv::{BatchNorm, BinaryConv2d, Images, ImagesBuf, Layout, Residual};

const CHANNELS: usize = 64;
const IMAGE_SIZE: usize = 56;

fn generate_values(len: usize) -> Vec<f32> {
    (0..len).map(|i| (i as f32 * 0.7).sin()).collect()
}

fn main() -> Result<(), xnor_conv::Error> {
    let weights = generate_values(CHANNELS * CHANNELS * 3 * 3);
    let (zeros, ones, variance) = ([0.0; CHANNELS], [1.0; CHANNELS], [200.0; CHANNELS]);
    let norm =
        BatchNorm { scale: &ones, bias: &zeros, mean: &zeros, variance: &variance, epsilon: 1e-5 };
    let layer = BinaryConv2d::builder(&weights, [CHANNELS, CHANNELS, 3, 3])
        .padding(1)
        .mean_weight_scale()
        .batch_norm(norm)
        .build()?;

    let pixels = generate_values(IMAGE_SIZE * IMAGE_SIZE * CHANNELS);
    let x = Images::nhwc(&pixels, [1, IMAGE_SIZE, IMAGE_SIZE, CHANNELS])?;
    let mut y = ImagesBuf::zeros(layer.output_shape(x.shape())?, Layout::Nhwc)?;
    layer.forward_residual_into(x, Residual::Before(x), &mut y)?;

    println!("{} bytes of weights packed into {}", size_of_val(&*weights), layer.packed_bytes());
    println!("{} on {}, first values {:.2?}", y.shape(), layer.isa(), &y.as_slice()[..4]);
    Ok(())
}
