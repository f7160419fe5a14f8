//! The keys of random `tilework-ops` operators.

use super::sampler::{FeatureMap, Sampler};

pub(super) fn draw_unary(sampler: &mut Sampler) -> String {
    let op = sampler.choose(&["relu", "leaky_relu", "sigmoid", "tanh", "silu", "gelu", "exp"]);
    format!("op={op} shape={}", sampler.draw_feature_map().format_nchw())
}

/// The right operand has the same shape, or one value for each channel, column or row.
pub(super) fn draw_binary(sampler: &mut Sampler) -> String {
    let op = sampler.choose(&["add", "add", "mul", "mul", "sub", "div", "max"]);
    let (map, [rows, columns]) = (sampler.draw_feature_map(), sampler.draw_tokens());
    let shapes = [
        map.format_nchw(),
        format!("{} rhs=1x{}x1x1", map.format_nchw(), map.c),
        format!("{rows}x{columns} rhs={columns}"),
        format!("{rows}x{columns} rhs={rows}x1"),
    ];
    format!("op={op} shape={}", sampler.choose(&shapes.each_ref()))
}

pub(super) fn draw_norm(sampler: &mut Sampler) -> String {
    let (map, [rows, columns]) = (sampler.draw_feature_map(), sampler.draw_tokens());
    match sampler.choose(&["layer", "layer", "rms", "group", "instance"]) {
        "group" => {
            let groups = sampler.choose(&[8, 32]);
            let map = FeatureMap { c: map.c.next_multiple_of(groups), ..map };
            format!("op=group shape={} groups={groups}", map.format_nchw())
        }
        "instance" => format!("op=instance shape={}", map.format_nchw()),
        op => format!("op={op} shape={rows}x{columns}"),
    }
}

/// Over attention scores, or over the classes of each pixel.
pub(super) fn draw_softmax(sampler: &mut Sampler) -> String {
    let op = sampler.choose(&["softmax", "softmax", "log_softmax"]);
    if sampler.draw_bool(0.7) {
        let (heads, t) = (sampler.draw_size(1..=16), sampler.draw_size(16..=1024));
        return format!("op={op} shape={heads}x{t}x{t} axis=2");
    }
    let map = FeatureMap { c: sampler.draw_size(2..=150), ..sampler.draw_feature_map() };
    format!("op={op} shape={} axis=1", map.format_nchw())
}

pub(super) fn draw_reduce(sampler: &mut Sampler) -> String {
    let op = sampler.choose(&["sum", "mean", "mean", "max", "min", "argmax"]);
    if sampler.draw_bool(0.5) {
        let [rows, columns] = sampler.draw_tokens();
        return format!("op={op} shape={rows}x{columns} axes={}", sampler.choose(&[0, 1, 1]));
    }
    let axes = if op == "argmax" { "1" } else { sampler.choose(&["1", "2,3", "2,3"]) };
    format!("op={op} shape={} axes={axes}", sampler.draw_feature_map().format_nchw())
}

pub(super) fn draw_layout(sampler: &mut Sampler) -> String {
    let mut map = sampler.draw_feature_map();
    let op = sampler.choose(&["transpose", "transpose", "pad", "depth_to_space", "space_to_depth"]);
    let keys = match op {
        "transpose" => sampler.choose(&["perm=0,2,3,1", "perm=0,3,1,2", "perm=0,2,1,3"]),
        "pad" => sampler.choose(&["pad=1", "pad=1 pad_mode=reflect", "pad=3 pad_mode=replicate"]),
        _ => {
            let [h, w] = [map.h, map.w].map(|side| side.next_multiple_of(2));
            map = FeatureMap { c: map.c.next_multiple_of(4), h, w, ..map };
            "block=2"
        }
    };
    format!("op={op} shape={} {keys}", map.format_nchw())
}

pub(super) fn draw_resize(sampler: &mut Sampler) -> String {
    let op = sampler.choose(&["nearest", "nearest", "linear", "linear", "cubic"]);
    let (map, halves) = (sampler.draw_feature_map(), sampler.choose(&[1, 3, 4, 4, 4, 8]));
    let [oh, ow] = [map.h, map.w].map(|side| side * halves / 2);
    format!("op={op} shape={} oh={oh} ow={ow}", map.format_nchw())
}

pub(super) fn draw_attention(sampler: &mut Sampler) -> String {
    let (n, heads) = (sampler.draw_batch(), sampler.choose(&[2, 4, 6, 8, 12, 16]));
    let (t, dim) = (sampler.draw_size(16..=1500), sampler.choose(&[32, 64, 64, 128]));
    format!("n={n} heads={heads} t={t} dim={dim} {}", sampler.choose(&["", "", "causal=1"]))
}
