//! Decodes and crops image files, including EXIF-rotated, greyscale, transparent and 16-bit ones.

use anyhow::{Context, Result};
use image::imageops::{self, FilterType};
use image::{ColorType, DynamicImage, ImageDecoder, ImageReader, Limits, Rgb, Rgb32FImage};
use std::fs;
use std::io::Cursor;
use std::path::Path;

/// Reads and [decodes](decode_image) a file. The format is detected from its contents.
pub fn read_image(path: &Path) -> Result<Rgb32FImage> {
    let read = || decode_image(&fs::read(path)?);
    read().with_context(|| format!("cannot read the image {}", path.display()))
}

/// Decodes an image to RGB in `[0, 1]`, applies its EXIF orientation, and composites it on white.
pub fn decode_image(bytes: &[u8]) -> Result<Rgb32FImage> {
    let mut decoder = ImageReader::new(Cursor::new(bytes)).with_guessed_format()?.into_decoder()?;
    // `from_decoder` allocates whatever the header declares. Greyscale is expanded to RGB below.
    let (width, height) = decoder.dimensions();
    for color_type in [decoder.color_type(), ColorType::Rgb8] {
        Limits::default()
            .reserve_buffer(width, height, color_type)
            .with_context(|| format!("its header declares {width}×{height} pixels"))?;
    }
    let orientation = decoder.orientation()?;
    let mut image = DynamicImage::from_decoder(decoder)?;
    image.apply_orientation(orientation);
    let image = image.into_rgba16();
    Ok(Rgb32FImage::from_fn(image.width(), image.height(), |x, y| {
        let [red, green, blue, alpha] =
            image.get_pixel(x, y).0.map(|value| f32::from(value) / f32::from(u16::MAX));
        Rgb([red, green, blue].map(|value| value * alpha + (1.0 - alpha)))
    }))
}

/// Crops the centre square that spans `crop_fraction` of the shorter side, and resizes it to
/// `size` × `size` pixels. An image that already has that size is returned unchanged.
pub fn crop_center(image: &Rgb32FImage, crop_fraction: f32, size: u32) -> Rgb32FImage {
    let (width, height) = image.dimensions();
    if (width, height) == (size, size) {
        return image.clone();
    }
    let crop_size = (width.min(height) as f32 * crop_fraction).ceil() as u32;
    let (left, top) = ((width - crop_size) / 2, (height - crop_size) / 2);
    let square = imageops::crop_imm(image, left, top, crop_size, crop_size);
    imageops::resize(&*square, size, size, FilterType::CatmullRom)
}
