use demos::images::{crop_center, decode_image};
use image::codecs::jpeg::JpegEncoder;
use image::{DynamicImage, ImageEncoder, ImageFormat, Rgb, Rgb32FImage, RgbImage, Rgba, RgbaImage};
use std::io::Cursor;

fn encode_png(image: DynamicImage) -> Vec<u8> {
    let mut file = Cursor::new(Vec::new());
    image.write_to(&mut file, ImageFormat::Png).unwrap();
    file.into_inner()
}

fn assert_pixel(image: &Rgb32FImage, [x, y]: [u32; 2], expected: [f32; 3]) {
    let actual = image.get_pixel(x, y).0;
    assert!((0..3).all(|i| (actual[i] - expected[i]).abs() < 0.02), "{actual:?} at {x}, {y}");
}

#[test]
fn greyscale_and_16_bit_images_give_the_same_pixels() {
    let grey = DynamicImage::from(RgbImage::from_pixel(2, 2, Rgb([51; 3])));
    let (luma, rgb16) = (grey.to_luma8().into(), grey.to_rgb16().into());
    for image in [luma, rgb16, grey.to_luma_alpha16().into(), grey] {
        assert_pixel(&decode_image(&encode_png(image)).unwrap(), [1, 1], [0.2; 3]);
    }
}

#[test]
fn transparent_pixels_are_composited_on_white() {
    let image = RgbaImage::from_fn(2, 1, |x, _| Rgba([255, 0, 0, 255 * x as u8]));
    let image = decode_image(&encode_png(image.into())).unwrap();
    assert_pixel(&image, [0, 0], [1.0; 3]);
    assert_pixel(&image, [1, 0], [1.0, 0.0, 0.0]);
}

#[test]
fn exif_orientation_is_applied() {
    // A little-endian TIFF directory with one entry: orientation 6, a rotation by 90° clockwise.
    let exif = b"II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0\x06\0\0\0\0\0\0\0";
    let left_is_white = RgbImage::from_fn(32, 16, |x, _| Rgb([if x < 16 { 255 } else { 0 }; 3]));
    let mut file = Vec::new();
    let mut encoder = JpegEncoder::new(&mut file);
    encoder.set_exif_metadata(exif.to_vec()).unwrap();
    left_is_white.write_with_encoder(encoder).unwrap();
    let image = decode_image(&file).unwrap();
    assert_eq!(image.dimensions(), (16, 32));
    assert_pixel(&image, [8, 4], [1.0; 3]);
    assert_pixel(&image, [8, 28], [0.0; 3]);
}

#[test]
fn the_crop_is_centred_for_any_size() {
    for (width, height) in [(1, 1), (3, 1), (90, 30), (900, 300)] {
        let middle = |x| f32::from(x * 3 / width == 1 || width == 1);
        let image = Rgb32FImage::from_fn(width, height, |x, _| Rgb([middle(x); 3]));
        let square = crop_center(&image, 0.875, 8);
        assert_pixel(&square, [0, 0], [1.0; 3]);
        assert_pixel(&square, [7, 7], [1.0; 3]);
    }
}

#[test]
fn a_truncated_file_is_an_error() {
    let file = encode_png(RgbImage::new(64, 64).into());
    assert!(
        decode_image(&file[..file.len() / 2]).is_err() && decode_image(b"not an image").is_err()
    );
}

/// Encodes a 1×1 image, and overwrites its dimensions at `offset` from the first `marker`.
fn encode_with_dimensions(
    image: &DynamicImage,
    format: ImageFormat,
    (marker, offset): (&[u8], usize),
    dimensions: &[u8],
) -> Vec<u8> {
    let mut file = Vec::new();
    image.write_to(Cursor::new(&mut file), format).unwrap();
    let start = file.windows(marker.len()).position(|window| window == marker).unwrap();
    file[start + offset..][..dimensions.len()].copy_from_slice(dimensions);
    if format == ImageFormat::Png {
        let checksum = crc32fast::hash(&file[12..29]);
        file[29..33].copy_from_slice(&checksum.to_be_bytes());
    }
    file
}

#[test]
fn huge_declared_dimensions_are_rejected_before_allocation() {
    let (grey, rgba) = (DynamicImage::new_luma8(1, 1), DynamicImage::new_rgba8(1, 1));
    let size = 16_000_u32;
    let png_size = [size.to_be_bytes(); 2].concat();
    let bmp_size = [size.to_le_bytes(); 2].concat();
    let jpeg_size = [(size as u16).to_be_bytes(); 2].concat();
    // VP8L stores width − 1 and height − 1 in 14 bits each, followed by the alpha flag.
    let webp_size = ((size - 1) | (size - 1) << 14 | 1 << 28).to_le_bytes();
    for file in [
        encode_with_dimensions(&rgba, ImageFormat::Png, (b"IHDR", 4), &png_size),
        encode_with_dimensions(&grey, ImageFormat::Png, (b"IHDR", 4), &png_size),
        encode_with_dimensions(&rgba, ImageFormat::Bmp, (b"BM", 18), &bmp_size),
        encode_with_dimensions(&grey, ImageFormat::Jpeg, (b"\xff\xc0", 5), &jpeg_size),
        encode_with_dimensions(&rgba, ImageFormat::WebP, (b"VP8L", 9), &webp_size),
    ] {
        let message = format!("{:#}", decode_image(&file).unwrap_err());
        assert!(message.contains("declares 16000×16000 pixels"), "{message}");
    }
}
