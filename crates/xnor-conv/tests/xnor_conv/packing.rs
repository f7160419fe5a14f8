//! Packing f32 images into bits, and unpacking them.

use crate::tensors::*;
use proptest::prelude::*;
use test_support::reference::indices;
use test_support::{Guard, Guarded, create_config, random, run_in_pool};
use xnor_conv::*;

#[test]
fn channel_zero_is_the_lowest_bit_and_a_set_bit_is_minus_one() {
    let mut values = [1.0; 34];
    [values[0], values[33]] = [-1.0; 2];
    let bits = Sign::new().forward(Images::nhwc(&values, [1, 1, 1, 34]).unwrap()).unwrap();
    assert_eq!(bits.words(), [0b1, 0b10]);
    let actual = [0, 1, 33, 34].map(|channel| bits.view().get([0, 0, 0, channel]));
    assert_eq!(actual, [Some(-1), Some(1), Some(-1), None]);
}

/// Packs and unpacks on every instruction set, with each buffer next to a guard page.
fn check_round_trip(shape: [usize; 4], layout: Layout, guard: Guard, seed: u64) {
    let (input, thresholds) = (random(shape.iter().product(), seed), random(shape[1], seed + 1));
    let shifted: Vec<_> =
        indices(shape).zip(&input).map(|([_, c, ..], x)| x - thresholds[c]).collect();
    let data = Guarded::new(&convert_layout(&input, shape, layout), guard);
    let thresholds = Guarded::new(&thresholds, guard);
    let images = view_images(&data, shape, layout);
    let dirty_words = Guarded::new(&pack_signs_dirty(&input, shape), guard);
    for isa in Isa::available() {
        let sign = Sign::new().isa(isa);
        for (sign, expected) in [(sign, &input), (sign.thresholds(&thresholds), &shifted)] {
            let mut words = Guarded::new(&dirty_words, guard);
            sign.forward_into(images, &mut *words).unwrap();
            assert_eq!(*words, pack_signs(expected, shape), "{sign:?}");
        }
        let mut values = Guarded::new(&input, guard);
        let output = ImagesMut::new(&mut values, images.shape(), layout).unwrap();
        view_bits(&dirty_words, shape).unpack_into_with_isa(output, isa).unwrap();
        assert_eq!(
            collect_nchw(view_images(&values, shape, layout)),
            binarize_all(&input),
            "{isa}"
        );
    }
}

proptest! {
    #![proptest_config(create_config(150))]

    #[test]
    fn both_layouts_round_trip(
        shape in (0..3usize, any_channel_count(), 1..14usize, 1..24usize),
        layout in any_layout(),
        guard in prop::sample::select(Guard::BOTH.to_vec()),
        seed in 0..u64::MAX,
    ) {
        check_round_trip(shape.into(), layout, guard, seed);
    }
}

#[test]
fn large_batch_round_trips_on_several_threads() {
    for layout in LAYOUTS {
        run_in_pool(3, || check_round_trip([2, 70, 71, 67], layout, Guard::After, 1));
    }
}
