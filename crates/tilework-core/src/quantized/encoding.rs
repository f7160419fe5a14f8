//! The formats in which kernels read activations.

use super::conversion::{Conversion, TypedMatrix};
use super::format::{ByteQuantization, ElementFormat};
use crate::RawMat;
use tilework_simd::{Backend, with_simd};

/// What a word of a kernel's operands holds. None of these can saturate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    /// One f32. For a quantised layer it is an element less its zero point, and sums are exact below 2²⁴.
    Float,
    /// Two i16, each an element less its zero point. Sums are i32.
    Pairs,
    /// Four bytes, for VNNI and `sdot`. Activations keep their zero point, so padding is filled with it,
    /// and the epilogue subtracts it times the sum of the weights. Sums are i32.
    Quads,
}

impl Encoding {
    /// The number of channels in a word.
    #[inline]
    pub fn word_channels(self) -> usize {
        match self {
            Self::Float => 1,
            Self::Pairs => 2,
            Self::Quads => 4,
        }
    }

    /// The number of words that hold `channel_count` channels.
    #[inline]
    pub fn count_words(self, channel_count: usize) -> usize {
        channel_count.div_ceil(self.word_channels())
    }
}

/// Converts the activations of one call to words.
#[derive(Clone, Copy, Debug)]
pub struct InputEncoder {
    /// The instruction set of the kernel that reads the words.
    pub backend: Backend,
    /// The format of the words.
    pub encoding: Encoding,
    /// The format of the activations.
    pub quantization: ByteQuantization,
}

impl InputEncoder {
    /// The bit that maps a level to the byte in a quad.
    #[inline]
    fn quad_sign_bit(&self) -> u8 {
        if self.backend.has_signed_quads() { 0x80 } else { 0 }
    }

    /// Every byte of a word of zero points.
    #[inline]
    pub fn padding_byte(&self) -> u8 {
        match self.encoding {
            Encoding::Quads => self.quantization.zero_level ^ self.quad_sign_bit(),
            _ => 0,
        }
    }

    /// The value that a kernel reads for the zero point.
    #[inline]
    pub fn encoded_zero(&self) -> i32 {
        match self.encoding {
            Encoding::Quads => {
                i32::from(self.quantization.zero_level) - i32::from(self.quad_sign_bit())
            }
            _ => 0,
        }
    }

    /// Encodes each row of `source` into the row of words that starts at `target + row · target_stride`.
    /// The channels that only fill up a row's last word are unspecified: their weights are zero.
    ///
    /// # Safety
    /// `source` is readable, and those words are writable and do not overlap it.
    pub unsafe fn encode(&self, source: RawMat<u8>, target: *mut f32, target_stride: usize) {
        let ByteQuantization { zero_level, sign_bit, .. } = self.quantization;
        let RawMat { row_count, column_count, .. } = source;
        let stride = target_stride * self.encoding.word_channels();
        // SAFETY: each target has the shape of `source`, in channels of those words.
        unsafe {
            match self.encoding {
                Encoding::Float => Conversion::new(
                    TypedMatrix::new(
                        source,
                        ElementFormat::Bytes(self.quantization.without_scale()),
                    ),
                    TypedMatrix::new(
                        RawMat::row_major(target, row_count, column_count, stride),
                        ElementFormat::F32,
                    ),
                )
                .run(self.backend),
                Encoding::Pairs => map_elements(
                    self.backend,
                    source,
                    RawMat::row_major(target.cast(), row_count, column_count, stride),
                    #[inline(always)]
                    move |byte| i16::from(byte ^ sign_bit) - i16::from(zero_level),
                ),
                Encoding::Quads => {
                    let flipped_bit = sign_bit ^ self.quad_sign_bit();
                    map_elements(
                        self.backend,
                        source,
                        RawMat::row_major(target.cast(), row_count, column_count, stride),
                        #[inline(always)]
                        move |byte| byte ^ flipped_bit,
                    )
                }
            }
        }
    }
}

/// # Safety
/// The matrices have the same shape, and do not overlap. `source` is readable, and `target` is writable
/// and has contiguous, initialised rows, which are filled up to whole words.
#[inline(always)]
unsafe fn map_elements<T: Copy>(
    backend: Backend,
    source: RawMat<u8>,
    target: RawMat<T>,
    convert: impl Fn(u8) -> T + Copy,
) {
    /// A shorter row would not reach the vectorised loop.
    const MIN_ROW_LEN: usize = 8;
    let [mut row_count, mut row_len] = source.shape();
    if source.column_stride == 1 && [source.row_stride, target.row_stride] == [row_len as isize; 2]
    {
        (row_count, row_len) = (1, row_count * row_len);
    }
    if source.column_stride != 1 || row_len < MIN_ROW_LEN {
        if source.column_count == 3 && target.row_stride == 4 {
            // SAFETY: the preconditions are the same, and the fourth channel fills up a word.
            return unsafe { map_rgb_pixels(backend, source, target.start.cast(), convert) };
        }
        for column in 0..row_len {
            for row in 0..row_count {
                // SAFETY: the index is inside both matrices.
                unsafe { *target.at(row, column) = convert(*source.at(row, column)) };
            }
        }
        return;
    }
    with_simd!(backend, |_simd| for row in 0..row_count {
        // SAFETY: both rows have `row_len` contiguous elements.
        let (source, target) = unsafe {
            (
                std::slice::from_raw_parts(source.at(row, 0), row_len),
                std::slice::from_raw_parts_mut(target.at(row, 0), row_len),
            )
        };
        for (target, &byte) in target.iter_mut().zip(source) {
            *target = convert(byte);
        }
    })
}

/// [`map_elements`] for three channels, in loops that the compiler vectorises across the pixels.
///
/// # Safety
/// `source` is readable, and has three columns. `target` has a writable, initialised pixel for each of its
/// rows, and does not overlap it.
#[inline(always)]
unsafe fn map_rgb_pixels<T: Copy>(
    backend: Backend,
    source: RawMat<u8>,
    target: *mut [T; 4],
    convert: impl Fn(u8) -> T + Copy,
) {
    // SAFETY: every slice is elements of `source` or of `target`, as the match has checked.
    with_simd!(backend, |_simd| unsafe {
        let (pixel_count, filler) = (source.row_count, convert(0));
        let pixels = std::slice::from_raw_parts_mut(target, pixel_count).iter_mut();
        let encode = |[r, g, b]: [u8; 3]| [convert(r), convert(g), convert(b), filler];
        match (source.row_stride, source.column_stride) {
            (3, 1) => {
                let sources =
                    std::slice::from_raw_parts(source.start.cast::<[u8; 3]>(), pixel_count);
                pixels.zip(sources).for_each(|(pixel, &channels)| *pixel = encode(channels));
            }
            (1, _) => {
                let [r, g, b] = [0, 1, 2]
                    .map(|plane| std::slice::from_raw_parts(source.at(0, plane), pixel_count));
                for (i, pixel) in pixels.enumerate() {
                    *pixel = encode([r[i], g[i], b[i]]);
                }
            }
            _ => pixels
                .enumerate()
                .for_each(|(i, pixel)| *pixel = encode([0, 1, 2].map(|c| *source.at(i, c)))),
        }
    })
}
