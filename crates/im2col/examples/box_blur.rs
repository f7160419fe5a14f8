//! Blurs an image by averaging each row of its column matrix.

use im2col::{Images, Padding, Window, im2col};

fn main() -> im2col::Result<()> {
    let mut pixels = [0.0f32; 5 * 7];
    pixels[2 * 7 + 3] = 9.0;
    let image = Images::nhwc(&pixels, [1, 5, 7, 1])?;
    let window = Window::new(3).padding(Padding::Same);

    let shape = window.columns_shape(image.shape())?;
    let mut columns = vec![0.0; shape.elements()?];
    im2col(image, &window, &mut columns)?;

    let mean = |taps: &[f32]| taps.iter().sum::<f32>() / taps.len() as f32;
    let blurred: Vec<_> = columns.chunks(shape.channels).map(mean).collect();
    for row in blurred.chunks(shape.width) {
        println!("{row:?}");
    }
    Ok(())
}
