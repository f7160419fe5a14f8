//! What `cluster` needs to build the same layer on every rank.

use super::conv_builder::ConvBuilder;
use crate::kind::{Direction, Rank};
use im2col::AxisSettings;
use tilework_core::Result;
use tilework_core::memory::Buffer;

/// The name and the value of every setting apart from the tensors' contents.
pub fn list_settings<R: Rank, D: Direction>(
    builder: &ConvBuilder<'_, R, D>,
) -> Vec<(&'static str, String)> {
    let settings = &builder.settings;
    let axes = &settings.window.0[3 - R::AXIS_COUNT..];
    let format_axes = |format: fn(&AxisSettings) -> String| {
        format!("[{}]", axes.iter().map(format).collect::<Vec<_>>().join(", "))
    };
    vec![
        ("shape", format!("{:?}", builder.weight_shape)),
        ("weight_order", format!("{:?}", settings.order)),
        #[cfg(feature = "half")]
        ("precision", format!("{:?}", settings.half.source_precision)),
        #[cfg(feature = "half")]
        ("round_to", format!("{:?}", settings.half.round_to)),
        ("stride", format_axes(|axis| axis.stride.to_string())),
        ("dilation", format_axes(|axis| axis.dilation.to_string())),
        ("padding", format_axes(|axis| format!("{:?}", axis.padding))),
        ("padding_mode", format!("{:?}", settings.padding_mode)),
        ("output_padding", format_axes(|axis| format!("{:?}", axis.output_padding))),
        ("groups", format!("{:?}", settings.groups)),
        ("bias", settings.bias.is_some().to_string()),
        ("batch_norm", format!("{:?}", settings.batch_norm.map(|norm| norm.epsilon))),
        ("output_scale", settings.output_scale.is_some().to_string()),
        ("activation", format!("{:?}", settings.activation)),
        ("isa", settings.isa.to_string()),
        ("batch_hint", settings.batch_hint.to_string()),
        ("cold_weights", settings.has_cold_weights.to_string()),
        ("algorithm", format!("{:?}", settings.algorithm)),
    ]
}

/// Replaces half-precision weights with an f32 copy in `storage`. The layer is unchanged.
pub fn widen_weights<'a, R: Rank, D: Direction>(
    builder: &mut ConvBuilder<'a, R, D>,
    storage: &'a mut Buffer,
) -> Result<()> {
    cfg_select! {
        feature = "half" => {
            if let Some(widened) = builder.settings.half.take_widened()? {
                *storage = widened;
                builder.settings.weights = storage;
            }
        }
        _ => {
            let _ = (builder, storage);
        }
    }
    Ok(())
}

/// The builder's f32 tensors, in an order that depends only on [`list_settings`].
pub fn list_tensors_mut<'a, 'b, R: Rank, D: Direction>(
    builder: &'b mut ConvBuilder<'a, R, D>,
) -> Vec<&'b mut &'a [f32]> {
    let settings = &mut builder.settings;
    let batch_norm = settings.batch_norm.iter_mut();
    let batch_norm = batch_norm
        .flat_map(|norm| [&mut norm.scale, &mut norm.bias, &mut norm.mean, &mut norm.variance]);
    let optional = settings.bias.iter_mut().chain(batch_norm).chain(&mut settings.output_scale);
    [&mut settings.weights].into_iter().chain(optional).collect()
}
