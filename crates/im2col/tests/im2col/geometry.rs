//! Output sizes, runs and phases, against an enumeration of all taps.

use im2col::{Axis, AxisSettings, Padding, PaddingMode, Window};
use proptest::prelude::*;
use test_support::create_config;
use test_support::reference::{Convolution, Edge, indices};

/// A window along the width, and an input length.
fn any_window() -> impl Strategy<Value = (Window, usize)> {
    (1..7usize, 1..6usize, 1..6usize, [0..9usize, 0..9usize], 1..25usize).prop_map(
        |(kernel, stride, dilation, [left, right], len)| {
            let window = Window::new([1, kernel]).stride([1, stride]).dilation([1, dilation]);
            (window.padding([0, left, 0, right]), len)
        },
    )
}

/// `[output, tap, input]` for every valid tap, according to the runs of `axis`.
fn list_valid_taps(axis: Axis) -> Vec<[usize; 3]> {
    let runs = axis.runs().flat_map(|run| {
        indices([run.outputs.len(), run.taps.len()]).map(move |[output, tap]| {
            let input = run.input + output * axis.stride() + tap * axis.dilation();
            [run.outputs.start + output, run.taps.start + tap, input]
        })
    });
    runs.collect()
}

proptest! {
    #![proptest_config(create_config(2000))]

    #[test]
    fn runs_contain_exactly_the_valid_taps((window, len) in any_window()) {
        let Ok(geometry) = window.over([1, len]) else { return Ok(()) };
        let axis = geometry.columns;
        let expected = indices([axis.output(), axis.kernel()]).filter_map(|[output, tap]| {
            let input = (output * axis.stride() + tap * axis.dilation()).checked_sub(axis.pad()[0] as usize)?;
            (input < len).then_some([output, tap, input])
        });
        prop_assert_eq!(list_valid_taps(axis), expected.collect::<Vec<_>>());
        prop_assert!(axis.runs().flat_map(|run| run.outputs).eq(0..axis.output()));
        prop_assert!(axis.runs().all(|run| run.outputs.clone().all(|output| axis.taps(output) == run.taps)));
    }

    #[test]
    fn phases_partition_the_transposed_axis((window, len) in any_window(), extra in 0..5usize) {
        let Ok(geometry) = window.transposed_over([1, len], [0, extra]) else { return Ok(()) };
        let axis = geometry.columns;
        let (kernel, stride, dilation) = (axis.kernel(), axis.stride(), axis.dilation());
        let settings = AxisSettings { kernel, stride, dilation, output_padding: Some(extra), ..AxisSettings::UNIT };
        let axis_window = settings.validate("width")?;
        let tap_sets: Vec<Vec<_>> = (0..axis_window.tap_set_count()).map(|set| axis_window.tap_set(set).collect()).collect();
        let expected = indices([len, axis.kernel()]).filter_map(|[input, tap]| {
            let output = (input * axis.stride() + tap * axis.dilation()).checked_sub(axis.pad()[0] as usize)?;
            (output < axis.output()).then_some([output, tap, input])
        });
        let (tap_sets, bound) = (&tap_sets, axis.phase_upper_bound());
        prop_assert!(axis.phases().all(|phase| phase.axis.kernel() <= bound.kernel() && phase.axis.output() <= bound.output()));
        let actual = axis.phases().flat_map(|phase| {
            list_valid_taps(phase.axis).into_iter().map(move |[output, tap, input]| {
                [phase.first_output + output * phase.output_step, tap_sets[phase.tap_set][tap], input]
            })
        });
        let (mut actual, mut expected): (Vec<_>, Vec<_>) = (actual.collect(), expected.collect());
        actual.sort();
        expected.sort();
        prop_assert_eq!(actual, expected);
    }

    #[test]
    fn same_padding_is_the_minimum_that_covers_the_input((window, len) in any_window()) {
        let (outputs, span) = (len.div_ceil(window.stride[1]), (window.kernel[1] - 1) * window.dilation[1] + 1);
        let total = ((outputs - 1) * window.stride[1] + span).saturating_sub(len) as isize;
        let [floor_half, ceil_half] = [total / 2, total - total / 2];
        for (padding, pad) in [(Padding::Same, [floor_half, ceil_half]), (Padding::SameLower, [ceil_half, floor_half])] {
            let axis = window.padding(padding).over([1, len])?.columns;
            prop_assert_eq!((axis.output(), axis.pad()), (outputs, pad));
            let transposed = window.padding(padding).transposed_over([1, len], [0; 2])?.columns;
            prop_assert_eq!(transposed.output(), len * window.stride[1]);
        }
    }
}

#[test]
fn padding_modes_match_the_reference() {
    let modes = [
        (PaddingMode::Zeros, Edge::Zeros),
        (PaddingMode::Reflect, Edge::Reflect),
        (PaddingMode::Replicate, Edge::Replicate),
        (PaddingMode::Circular, Edge::Circular),
    ];
    for (mode, edge) in modes {
        let settings = Convolution { padding: [4; 4], edge, ..Convolution::default() };
        for padded in 0..13 {
            assert_eq!(
                mode.source(padded as isize - 4, 5),
                settings.source(0, 5, padded, 0),
                "{mode:?}"
            );
        }
    }
}
