//! Four ImageNet classifiers, with the tensor names of timm's checkpoints.

mod builder;
mod models;
mod network;

pub use builder::Checkpoint;
pub use models::Model;
pub use network::Network;

/// The height and width of the images that the networks take.
pub const IMAGE_SIZE: usize = 224;

/// The element count of one image, which is interleaved RGB.
pub const IMAGE_LEN: usize = IMAGE_SIZE * IMAGE_SIZE * 3;

/// The number of logits per image.
pub const CLASS_COUNT: usize = 1000;

/// Normalises RGB pixels in `[0, 1]` with ImageNet's channel means and standard deviations.
pub fn normalize_pixels(pixels: &mut [f32]) {
    const MEAN: [f32; 3] = [0.485, 0.456, 0.406];
    const STANDARD_DEVIATION: [f32; 3] = [0.229, 0.224, 0.225];
    for (index, value) in pixels.iter_mut().enumerate() {
        *value = (*value - MEAN[index % 3]) / STANDARD_DEVIATION[index % 3];
    }
}
