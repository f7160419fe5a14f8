//! Reference conversions between layouts and to bits. Every shape is `[n, c, h, w]`.

use proptest::prelude::*;
use test_support::reference::{Tensor, indices};
use xnor_conv::{BitImages, Images, Isa, Layout};

pub const LAYOUTS: [Layout; 2] = [Layout::Nhwc, Layout::Nchw];

pub fn binarize(x: f32) -> f32 {
    if x < 0.0 { -1.0 } else { 1.0 }
}

pub fn binarize_all(values: &[f32]) -> Vec<f32> {
    values.iter().copied().map(binarize).collect()
}

pub fn convert_to_f32(dots: &[i32]) -> Vec<f32> {
    dots.iter().map(|&dot| dot as f32).collect()
}

/// Permutes NCHW `values` to `layout`.
pub fn convert_layout(values: &[f32], shape: [usize; 4], layout: Layout) -> Vec<f32> {
    match layout {
        Layout::Nchw => values.to_vec(),
        Layout::Nhwc => Tensor::nchw(values, shape).permute([0, 2, 3, 1]).to_vec(),
    }
}

/// Views `data`, which is stored in `layout`.
pub fn view_images(data: &[f32], [n, c, h, w]: [usize; 4], layout: Layout) -> Images<'_> {
    match layout {
        Layout::Nchw => Images::nchw(data, [n, c, h, w]).unwrap(),
        Layout::Nhwc => Images::nhwc(data, [n, h, w, c]).unwrap(),
    }
}

pub fn view_bits(words: &[u32], [n, c, h, w]: [usize; 4]) -> BitImages<'_> {
    BitImages::new(words, [n, h, w, c]).unwrap()
}

/// Copies the elements of `images` in NCHW order.
pub fn collect_nchw<T: Copy>(images: Images<'_, T>) -> Vec<T> {
    let shape = images.shape();
    let all = indices([shape.batch, shape.channels, shape.height, shape.width]);
    all.map(|[n, c, y, x]| *images.get([n, y, x, c]).unwrap()).collect()
}

/// Packs the signs of NCHW `values` in the documented bit order, with the unused bits clear.
pub fn pack_signs(values: &[f32], shape: [usize; 4]) -> Vec<u32> {
    pack_with_unused_bit(values, shape, false)
}

/// As [`pack_signs`], with the unused bits set. A layer must ignore them.
pub fn pack_signs_dirty(values: &[f32], shape: [usize; 4]) -> Vec<u32> {
    pack_with_unused_bit(values, shape, true)
}

fn pack_with_unused_bit(values: &[f32], shape: [usize; 4], unused_bit: bool) -> Vec<u32> {
    let ([n, c, h, w], tensor) = (shape, Tensor::nchw(values, shape));
    let pack_word = |[n, y, x, word]: [usize; 4]| {
        let is_set =
            |channel| if channel < c { tensor.at([n, channel, y, x]) < 0.0 } else { unused_bit };
        (0..32).map(|bit| u32::from(is_set(32 * word + bit)) << bit).sum::<u32>()
    };
    indices([n, h, w, c.div_ceil(32)]).map(pack_word).collect()
}

pub fn list_isas_and_layouts() -> impl Iterator<Item = (Isa, Layout)> {
    Isa::available().flat_map(|isa| LAYOUTS.map(|layout| (isa, layout)))
}

pub fn any_layout() -> impl Strategy<Value = Layout> {
    prop::sample::select(&LAYOUTS[..])
}

/// Channel counts, with extra weight on the vector and word boundaries.
pub fn any_channel_count() -> impl Strategy<Value = usize> {
    prop_oneof![1..6usize, 1..70usize, prop::sample::select(vec![16, 31, 32, 33, 64, 65, 100])]
}
