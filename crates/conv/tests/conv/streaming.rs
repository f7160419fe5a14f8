//! Streaming 1-D layers against f64, and against themselves with other chunks.

use crate::case::Case;
use crate::problem::{Problem, Variant};
use crate::strategies::{any_case, small_sizes, subpixel_case};
use conv::kind::Dim1;
use conv::{
    Algorithm, Conv1d, ConvStream, ConvTranspose1d, Images, ImagesBuf, Isa, Layout, Padding,
    PaddingMode, Result,
};
use proptest::prelude::*;
use test_support::images::{GuardedImages, ImageStorage};
use test_support::reference::Edge;
use test_support::{
    assert_bitwise_equal, assert_close, assert_error_names_argument, count_allocations,
    create_config, random,
};

/// The frames `start..start + len` of `[n, c, total_len]` values.
fn select_frames(values: &[f32], total_len: usize, start: usize, len: usize) -> Vec<f32> {
    values.chunks(total_len).flat_map(|frames| &frames[start..start + len]).copied().collect()
}

/// Streams the problem's input in chunks whose lengths cycle through `chunk_lens`. Returns the output
/// in NCL order.
fn run_in_chunks(
    problem: &Problem,
    stream: &mut ConvStream,
    chunk_lens: &[usize],
    storages: [ImageStorage; 3],
) -> Vec<f32> {
    let ([n, c, _, _, input_len], [_, k, _, _, output_len]) =
        (problem.case.input_shape, problem.case.output_shape());
    let (mut rows, mut start) = (vec![Vec::new(); n * k], 0);
    let mut append = |values: Vec<f32>| {
        let len = values.len() / (n * k);
        rows.iter_mut()
            .enumerate()
            .for_each(|(row, frames)| frames.extend_from_slice(&values[row * len..][..len]));
        len
    };
    let mut output_count = 0;
    for &len in chunk_lens.iter().cycle() {
        let len = len.min(input_len - start);
        let chunk = GuardedImages::new(
            &select_frames(&problem.x, input_len, start, len),
            [n, c, 1, len],
            storages[0],
        );
        let shape = [n, k, 1, stream.output_shape(len).unwrap().width];
        let residual = select_frames(&problem.residual, output_len, output_count, shape[3]);
        let mut output = GuardedImages::new(
            if problem.epilogue.reads_output() { &residual } else { &[] },
            shape,
            storages[1],
        );
        let residual = GuardedImages::new(&residual, shape, storages[2]);
        match problem.epilogue.residual(residual.view()) {
            Some(residual) => {
                stream.forward_residual_into(chunk.view(), residual, output.view_mut()).unwrap()
            }
            None => stream.forward_into(chunk.view(), output.view_mut()).unwrap(),
        }
        (output_count, start) = (output_count + append(output.into_values()), start + len);
        if start == input_len {
            break;
        }
    }
    append(stream.finish().unwrap().to_layout(Layout::Nchw).unwrap().into_vec());
    rows.concat()
}

/// One sequence through a layer that is large enough to start its outputs ahead of their last frames.
fn lookahead_case() -> impl Strategy<Value = Case> {
    // Unboxed, the value trees of three strategies overflow the stack on WebAssembly.
    let any_layer = |channels| any_case((1..2usize, channels, [1..2usize, 1..2usize])).boxed();
    let dense = (any_layer([1..2usize, 50..80usize, 50..80usize]), 2..5usize, 1..3usize, 1..4usize);
    let two_k_blocks = (any_layer([1..2, 330..400, 9..20]), 3..6usize, 1..2usize, 1..3usize);
    let depthwise = (any_layer([2..140, 1..2, 1..2]), 12..34usize, 1..2usize, 1..2usize);
    prop_oneof![2 => dense, 1 => two_k_blocks, 2 => depthwise].prop_map(
        |(mut case, width, stride, dilation)| {
            let settings = &mut case.settings;
            (case.kernel[2], settings.stride[2], settings.dilation[2]) = (width, stride, dilation);
            settings.padding[5] = 0;
            if settings.output_padding.is_some() {
                case.kernel[2] = width * stride - dilation % stride;
                settings.dilation[2] = 1;
            }
            case
        },
    )
}

fn any_stream_case() -> impl Strategy<Value = Case> {
    let cases =
        prop_oneof![10 => any_case(small_sizes()), 2 => subpixel_case(), 3 => lookahead_case()];
    (cases, 1..90usize).prop_map(|(mut case, len)| {
        (case.rank, case.input_shape[4], case.settings.edge) = (1, len, Edge::Zeros);
        // `finish` takes no residual, so use one only if the layer is causal.
        if case.settings.output_padding.is_some() || case.settings.padding[5] > 0 {
            case.epilogue.residual = None;
        }
        case.make_valid()
    })
}

proptest! {
    #![proptest_config(create_config(400))]

    #[test]
    fn any_chunking_matches_f64_and_gives_identical_bits(
        case in any_stream_case(),
        mut chunk_lens in prop::collection::vec(prop_oneof![0..4usize, 0..50usize], 1..5),
    ) {
        chunk_lens.push(1);
        let problem = Problem::new(case);
        let Case { input_shape: [batch, ..], storages, .. } = problem.case;
        let expected = problem.compute_expected(&problem.compute_sums(), &vec![0.0; batch]);
        for isa in Isa::available() {
            let mut stream = problem.with_settings(Variant { isa, algorithm: None }, |settings| match settings.output_padding {
                None => settings.build_forward::<Dim1>()?.stream(batch),
                Some(_) => settings.build_transposed::<Dim1>()?.stream(batch),
            })?;
            let whole = run_in_chunks(&problem, &mut stream, &[usize::MAX], [ImageStorage::dense(Layout::Nhwc); 3]);
            assert_close(&whole, expected.iter().copied(), (isa, &problem.case));
            for chunk_lens in [&[1], &chunk_lens[..]] {
                assert_bitwise_equal(&run_in_chunks(&problem, &mut stream, chunk_lens, storages), &whole, (isa, chunk_lens));
            }
        }
    }
}

#[test]
fn named_paddings_give_the_output_of_the_whole_sequence() -> Result<()> {
    let (weights, x) = (random(4, 1), random(9, 2));
    let whole = Images::nlc(&x, [1, 9, 1])?;
    for padding in [Padding::Same, Padding::SameLower, Padding::Valid] {
        let forward = Conv1d::builder(&weights, [1, 1, 4])
            .padding(padding)
            .algorithm(Algorithm::Direct)
            .build()?;
        let mut cases = vec![(forward.stream(1)?, forward.forward(whole)?)];
        for stride in [1, 3, 6] {
            let builder =
                ConvTranspose1d::builder(&weights, [1, 1, 4]).stride(stride).padding(padding);
            let transposed = builder.algorithm(Algorithm::Direct).build()?;
            cases.push((transposed.stream(1)?, transposed.forward(whole)?));
        }
        for (mut stream, expected) in cases {
            let mut actual = Vec::new();
            for chunk in x.chunks(2) {
                actual.extend(stream.forward(Images::nlc(chunk, [1, chunk.len(), 1])?)?.into_vec());
            }
            actual.extend(stream.finish()?.into_vec());
            assert_bitwise_equal(&actual, expected.as_slice(), padding);
        }
    }
    Ok(())
}

#[test]
fn a_causal_layer_returns_one_output_for_each_frame_without_allocating() -> Result<()> {
    let (weights, x) = (random(16 * 16 * 3, 1), random(2 * 100 * 16, 2));
    let layer = Conv1d::builder(&weights, [16, 16, 3]).dilation(4).padding([8, 0]).build()?;
    let (mut stream, mut output) = (layer.stream(2)?, ImagesBuf::default());
    stream.forward_into(Images::nlc(&x, [2, 100, 16])?, output.resize_to_fit())?;
    for len in (0..=100).cycle().step_by(7).take(200) {
        let chunk = Images::nlc(&x[..2 * len * 16], [2, len, 16])?;
        let (result, allocations) =
            count_allocations(|| stream.forward_into(chunk, output.resize_to_fit()));
        assert_eq!((result, output.shape(), allocations.count), (Ok(()), chunk.shape(), 0));
    }
    assert_eq!(stream.finish_shape().width, 0);
    Ok(())
}

#[test]
fn an_invalid_argument_leaves_the_stream_unchanged() -> Result<()> {
    let builder = || Conv1d::builder(&[1.0, 10.0, 100.0], [1, 1, 3]);
    assert_error_names_argument(
        builder().padding(1).padding_mode(PaddingMode::Reflect).build()?.stream(1),
        "padding_mode",
    );
    assert_error_names_argument(
        builder().padding(Padding::Same).stride(2).build()?.stream(1),
        "padding",
    );
    assert_error_names_argument(
        builder().algorithm(Algorithm::Winograd { tile: [1, 2] }).build()?.stream(1),
        "algorithm",
    );
    assert_error_names_argument(builder().build()?.stream(usize::MAX), "stream");

    let mut stream = builder().build()?.stream(1)?;
    assert!(stream.forward(Images::nlc(&[1.0, 2.0], [1, 2, 1])?)?.as_slice().is_empty());
    let next = Images::nlc(&[3.0], [1; 3])?;
    assert_error_names_argument(stream.forward(Images::nlc(&[0.0; 2], [2, 1, 1])?), "chunk");
    assert_error_names_argument(
        stream.forward(Images::nlc(&[0.0; 2], [1, 1, 2])?),
        "input channels",
    );
    assert_error_names_argument(stream.forward_into(next, &mut [0.0; 2]), "output");
    assert_error_names_argument(stream.finish_into(&mut [0.0]), "output");
    #[cfg(target_pointer_width = "64")]
    assert_error_names_argument(stream.output_shape(usize::MAX), "length");
    assert_error_names_argument(stream.reserve(usize::MAX), "stream");
    assert_eq!(stream.clone().forward(next)?.as_slice(), [321.0]);
    stream.reset();
    assert!(stream.forward(next)?.as_slice().is_empty());
    Ok(())
}
