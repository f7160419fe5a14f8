//! The keys of random layers.

use super::sampler::{FeatureMap, Sampler};

pub(super) fn draw_gemm(sampler: &mut Sampler) -> String {
    let m = sampler.draw_size(1..=2048);
    let [n, k] = [(); 2].map(|()| sampler.draw_width(4..=2048));
    let transposition = sampler.choose(&["", "", "", "tb=1", "tb=1", "ta=1"]);
    format!("m={m} n={n} k={k} {transposition}")
}

pub(super) fn draw_linear(sampler: &mut Sampler) -> String {
    let n = sampler.draw_size(1..=512);
    let (inputs, outputs) = (sampler.draw_width(32..=4096), sampler.draw_width(10..=4096));
    format!("n={n} in={inputs} out={outputs} {}", draw_epilogue(sampler))
}

pub(super) fn draw_softmax(sampler: &mut Sampler) -> String {
    format!("n={} classes={}", sampler.draw_size(1..=1024), sampler.draw_size(10..=32_000))
}

/// What a convolution does in a network.
#[derive(Clone, Copy)]
enum ConvRole {
    Stem,
    Depthwise,
    Grouped,
    Dilated,
    Pointwise,
    Dense,
}

/// Each role with its relative frequency.
const CONV_ROLES: [(ConvRole, usize); 6] = [
    (ConvRole::Stem, 1),
    (ConvRole::Depthwise, 2),
    (ConvRole::Grouped, 1),
    (ConvRole::Dilated, 1),
    (ConvRole::Pointwise, 3),
    (ConvRole::Dense, 4),
];

pub(super) fn draw_conv(sampler: &mut Sampler) -> String {
    let mut input = sampler.draw_feature_map();
    let mut k = draw_output_width(sampler, input.c);
    let stride = sampler.choose(&[1, 1, 1, 2]);
    let window = match sampler.choose_weighted(&CONV_ROLES, |&(_, weight)| weight).0 {
        ConvRole::Stem => {
            let side = sampler.draw_size(32..=640);
            input = FeatureMap { c: sampler.choose(&[1, 3, 3, 3, 4]), h: side, w: side, ..input };
            k = sampler.draw_width(16..=64);
            format_window(sampler.choose(&[3, 3, 5, 7]), sampler.choose(&[1, 2, 2]))
        }
        ConvRole::Depthwise => {
            k = input.c;
            format!("{} groups={k}", format_window(sampler.choose(&[3, 3, 5, 7]), stride))
        }
        ConvRole::Grouped => {
            let group_width = sampler.choose(&[4, 8, 16, 32]);
            input.c = input.c.next_multiple_of(group_width);
            k = input.c;
            format!("{} groups={}", format_window(3, stride), k / group_width)
        }
        ConvRole::Dilated => format!("r=3 s=3 pad={0} dilation={0}", sampler.choose(&[2, 4, 6])),
        ConvRole::Pointwise => format_window(1, 1),
        ConvRole::Dense => format_window(sampler.choose(&[3, 3, 3, 3, 5]), stride),
    };
    let (epilogue, layout) = (draw_epilogue(sampler), draw_layout(sampler));
    format!("{} k={k} {window} {epilogue} {layout}", input.format_keys())
}

pub(super) fn draw_conv1d(sampler: &mut Sampler) -> String {
    let (input, c) = draw_sequences(sampler);
    let (k, s) = (draw_output_width(sampler, c), sampler.choose(&[1, 3, 3, 5, 7, 11]));
    let stride = sampler.choose(&[1, 1, 1, 2]);
    format!("{input} k={k} s={s} stride={stride} pad={} {}", s / 2, draw_epilogue(sampler))
}

pub(super) fn draw_conv3d(sampler: &mut Sampler) -> String {
    let (side, d) = (sampler.draw_size(7..=64), sampler.draw_size(4..=32));
    let c = sampler.draw_width(500 / side..=2000 / side);
    let k = draw_output_width(sampler, c);
    let window = format_window(3, sampler.choose(&[1, 1, 1, 2]));
    format!("n=1 c={c} d={d} h={side} w={side} k={k} t=3 {window} {}", draw_epilogue(sampler))
}

/// The three common methods of doubling an image's size.
pub(super) fn draw_deconv(sampler: &mut Sampler) -> String {
    let input = sampler.draw_feature_map();
    let k = sampler.choose(&[3, input.c.div_ceil(2), input.c.div_ceil(2), input.c]);
    let window = sampler.choose(&["r=2 s=2", "r=4 s=4 pad=1", "r=3 s=3 pad=1 output_pad=1"]);
    format!("{} k={k} {window} stride=2 {}", input.format_keys(), draw_epilogue(sampler))
}

/// A vocoder's upsampling layer.
pub(super) fn draw_deconv1d(sampler: &mut Sampler) -> String {
    let ((input, c), stride) = (draw_sequences(sampler), sampler.choose(&[2, 4, 8]));
    format!("{input} k={} s={} stride={stride} pad={} bias=1", c / 2, 2 * stride, stride / 2)
}

/// The keys of pooling, `im2col` and `col2im`.
pub(super) fn draw_windows(sampler: &mut Sampler) -> String {
    let input = sampler.draw_feature_map().format_keys();
    let windows = ["r=2 s=2 stride=2".into(), format_window(3, 2), format_window(3, 1)];
    let window = sampler.choose(&windows.each_ref());
    format!("{input} {window} {}", draw_layout(sampler))
}

pub(super) fn draw_global_pool(sampler: &mut Sampler) -> String {
    format!("{} {}", sampler.draw_feature_map().format_keys(), draw_layout(sampler))
}

pub(super) fn draw_recurrent(sampler: &mut Sampler) -> String {
    let t = sampler.draw_size(10..=300);
    let n = if sampler.draw_bool(0.5) { 1 } else { sampler.draw_size(2..=64) };
    let (inputs, hidden) = (sampler.draw_width(16..=512), sampler.draw_width(32..=1024));
    let option = sampler.choose(&["", "", "", "bidirectional=1", "layers=2"]);
    format!("t={t} n={n} in={inputs} hidden={hidden} {option}")
}

pub(super) fn draw_xnor(sampler: &mut Sampler) -> String {
    let input = sampler.draw_feature_map();
    let k = draw_output_width(sampler, input.c);
    let window = format_window(sampler.choose(&[1, 3, 3, 3]), sampler.choose(&[1, 1, 1, 2]));
    format!("{} k={k} {window}", input.format_keys())
}

pub(super) fn draw_network(sampler: &mut Sampler) -> String {
    let model = sampler.choose(&["resnet18", "resnet50", "mobilenetv2"]);
    format!("model={model} n={}", sampler.draw_batch())
}

/// The keys of a batch of sequences, and its channel count.
fn draw_sequences(sampler: &mut Sampler) -> (String, usize) {
    let (n, c) = (sampler.draw_batch(), sampler.draw_width(16..=512));
    (format!("n={n} c={c} w={}", sampler.draw_size(50..=16_000)), c)
}

/// A layer keeps, reduces or expands the `input_width`.
fn draw_output_width(sampler: &mut Sampler, input_width: usize) -> usize {
    let quarters = sampler.choose(&[1, 2, 4, 4, 4, 8, 16]);
    (input_width * quarters).div_ceil(4)
}

/// A square window with "same" padding.
fn format_window(side: usize, stride: usize) -> String {
    format!("r={side} s={side} stride={stride} pad={}", side / 2)
}

fn draw_epilogue(sampler: &mut Sampler) -> String {
    let activation = sampler.choose(&["none", "none", "relu", "relu", "relu", "silu", "gelu"]);
    format!("bias=1 activation={activation}")
}

fn draw_layout(sampler: &mut Sampler) -> &'static str {
    if sampler.draw_bool(0.2) { "layout=nchw" } else { "" }
}
