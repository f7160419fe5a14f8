//! The thread partitions of real layers on a fixed profile, against exhaustive search.

use super::blocked::BlockKernel;
use super::depthwise::Depthwise;
use super::direct::Direct;
use super::interface::{ConvProblem, FamilyWeights};
use super::pixelwise::Pixelwise;
use super::winograd::Winograd;
use crate::filter::WeightSource;
use crate::{Conv2d, Isa};
use im2col::weights::WeightLayout;
use im2col::{Dims, WeightOrder};
use tilework_core::CpuProfile;

/// A square layer that has the padding `kernel / 2`.
struct Case {
    batch: usize,
    side: usize,
    inputs: usize,
    outputs: usize,
    kernel: usize,
    stride: usize,
    groups: usize,
}

#[test]
fn partitions_are_as_fast_as_those_of_an_exhaustive_search() -> crate::Result<()> {
    let dense = |side, inputs, outputs, kernel| Case {
        batch: 1,
        side,
        inputs,
        outputs,
        kernel,
        stride: 1,
        groups: 1,
    };
    let cases = [
        dense(56, 64, 64, 3),
        dense(224, 64, 64, 3),
        dense(56, 256, 256, 3),
        dense(28, 512, 512, 3),
        Case { batch: 8, ..dense(14, 256, 256, 3) },
        dense(160, 32, 32, 3),
        Case { stride: 2, ..dense(224, 3, 64, 7) },
        Case { batch: 2, ..dense(320, 3, 16, 3) },
        dense(256, 3, 3, 3),
        dense(56, 64, 256, 1),
        dense(14, 1024, 256, 1),
        dense(27, 96, 256, 5),
        Case { groups: 32, ..dense(56, 128, 128, 3) },
        Case { stride: 2, groups: 96, ..dense(112, 96, 96, 3) },
    ];
    for Case { batch, side, inputs, outputs, kernel, stride, groups } in cases {
        let shape = [outputs, inputs / groups, kernel, kernel];
        let weights = test_support::random(shape.iter().product(), 1);
        for isa in Isa::available() {
            let builder = Conv2d::builder(&weights, shape).stride(stride).padding(kernel / 2);
            let layer = builder.groups(groups).isa(isa).build()?;
            let descriptor = &layer.core.descriptor;
            let axes @ [_, plane_axes @ ..] = descriptor.infer_axes([1, side, side])?;
            let problem = ConvProblem {
                descriptor,
                profile: &CpuProfile::ZEN3,
                axes,
                is_nchw: false,
                is_stream: false,
            };
            let layout = WeightLayout::new(WeightOrder::Oihw, &shape, Some(groups), false)?;
            let source = WeightSource::new(descriptor, &weights, layout, &[]);
            let cost = match layer.algorithm([side; 2])? {
                crate::Algorithm::Direct => {
                    Direct::pack_weights(&source)?.cost_model(&problem, &plane_axes)
                }
                crate::Algorithm::Lanewise => {
                    Depthwise::pack_weights(&source)?.cost_model(&problem, &plane_axes)
                }
                crate::Algorithm::Pixelwise => {
                    Pixelwise::pack_weights(&source)?.cost_model(&problem, &plane_axes)
                }
                algorithm => Winograd::pack_weights(&source)?
                    .create_kernel(&problem, algorithm)
                    .unwrap()
                    .cost_model(&problem, &plane_axes),
            };
            let output_shape = Dims { batch, channels: outputs, ..Dims::default() };
            let output_shape = output_shape.with_spatial(axes.map(|axis| axis.output()));
            cost.assert_partitions_are_optimal(
                problem.profile,
                output_shape,
                (inputs * stride * stride) as f64,
            );
        }
    }
    Ok(())
}
