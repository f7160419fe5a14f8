//! Padding regions and their segments, against an enumeration of all taps.

use im2col::Window;
use im2col::regions::{Line, PixelGrid, PixelStrides, SegmentLayout, regions};
use proptest::prelude::*;
use test_support::create_config;
use test_support::reference::indices;

/// One product of a convolution.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Term {
    output: usize,
    k: usize,
    input: isize,
}

fn enumerate_terms(grid: &PixelGrid, channel_count: usize) -> impl Iterator<Item = Term> {
    let [rows, columns] = grid.axes;
    let shape = [
        grid.batch,
        rows.output(),
        columns.output(),
        rows.kernel(),
        columns.kernel(),
        channel_count,
    ];
    indices(shape).filter_map(move |[sample, y, x, i, j, channel]| {
        let position @ [row, column] = [rows.position(y, i), columns.position(x, j)];
        let is_valid = (0..rows.input() as isize).contains(&row)
            && (0..columns.input() as isize).contains(&column);
        is_valid.then(|| Term {
            output: (sample * rows.output() + y) * columns.output() + x,
            k: (i * columns.kernel() + j) * channel_count + channel,
            input: grid.input_strides.offset(sample, position) + channel as isize,
        })
    })
}

proptest! {
    #![proptest_config(create_config(1000))]

    #[test]
    fn lines_and_segments_cover_exactly_the_valid_taps(
        [kernel, stride, dilation] in prop::array::uniform3([1..4usize, 1..4usize]),
        padding in prop::array::uniform4(0..4usize),
        (batch, size) in (1..4usize, [7..10usize, 7..10usize]),
        (channel_count, margin, merges_columns) in (1..4usize, 0..2usize, any::<bool>()),
        (k_start, k_len) in (0..6usize, 1..30usize),
        output_range in prop::option::of((0..100usize, 0..100usize)),
    ) {
        let axes = Window::new(kernel).stride(stride).dilation(dilation).padding(padding).over(size)?.axes();
        let column = (channel_count + margin) as isize;
        let row = size[1] as isize * column;
        let grid = PixelGrid {
            axes,
            batch,
            input_strides: PixelStrides { sample: size[0] as isize * row, row, column },
            output_strides: PixelStrides::contiguous(axes.map(|axis| axis.output())),
        };
        let (k_range, layout) = (k_start..k_start + k_len, SegmentLayout { channel_count, merges_columns });
        let outputs = output_range.map_or(0..usize::MAX, |(start, len)| start..start + len);

        let (mut terms, mut visited_outputs) = (Vec::new(), Vec::new());
        for region in regions(&axes) {
            let mut segments = Vec::new();
            region.taps().for_each_segment(&grid, layout, k_range.clone(), |segment| segments.push(segment));
            prop_assert!(segments.len() <= region.taps().tap_count().min(k_len / channel_count + 2));
            let visit_line = |line: Line| for pixel in 0..line.len {
                let (output, window) = (line.output + pixel, line.input + pixel as isize * grid.window_stride());
                visited_outputs.push(output);
                for segment in &segments {
                    terms.extend((0..segment.len).map(|index| Term {
                        output,
                        k: k_start + segment.weight_row + index,
                        input: window + segment.input_offset + index as isize,
                    }));
                }
            };
            match output_range {
                Some(_) => region.lines(&grid).for_each_within(outputs.clone(), visit_line),
                None => region.lines(&grid).for_each(visit_line),
            }
        }
        terms.sort();
        visited_outputs.sort();
        let expected = enumerate_terms(&grid, channel_count)
            .filter(|term| outputs.contains(&term.output) && k_range.contains(&term.k));
        prop_assert_eq!(terms, expected.collect::<Vec<_>>());
        let output_count = batch * grid.output_strides.sample;
        prop_assert!(visited_outputs.into_iter().eq(outputs.start..outputs.end.min(output_count)));
    }
}
