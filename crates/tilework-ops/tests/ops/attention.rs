//! Attention with every kind of mask, across the ends of its tiles, blocks and bands.

use crate::harness::{assert_same_values, check_call, count_elements, run_serially};
use proptest::prelude::*;
use test_support::reference::operators::{self, AttentionShape};
use test_support::{
    Guard, Guarded, assert_error_names_argument, count_allocations, create_config, random,
    random_in,
};
use tilework_ops::{Attention, AttentionInputs, HeadOrder, Tensor};

#[derive(Clone, Copy, Debug)]
struct Case {
    shape: AttentionShape,
    order: HeadOrder,
    /// The number of cached keys, if the attention is causal.
    past_len: Option<usize>,
    /// Whether the mask is boolean, and which of its axes are not broadcast.
    mask: Option<(bool, [bool; 4])>,
    scale: Option<f32>,
}

impl Case {
    /// Converts a tensor from the reference's order to the case's.
    fn reorder<T: Copy>(&self, values: &[T], shape: [usize; 4]) -> (Vec<T>, [usize; 4]) {
        let permutation =
            if self.order == HeadOrder::HeadsFirst { [0, 1, 2, 3] } else { [0, 2, 1, 3] };
        let positions: Vec<_> = (0..values.len()).map(|index| index as f32).collect();
        let positions = operators::transpose(&positions, &shape, &permutation);
        (
            positions.iter().map(|&index| values[index as usize]).collect(),
            permutation.map(|axis| shape[axis]),
        )
    }

    fn check(&self) {
        let AttentionShape {
            batch,
            head_count,
            key_head_count,
            query_count,
            key_count,
            head_size,
            value_size,
        } = self.shape;
        let shapes = [
            [batch, head_count, query_count, head_size],
            [batch, key_head_count, key_count, head_size],
            [batch, key_head_count, key_count, value_size],
        ];
        let values = [0, 1, 2].map(|i| random(count_elements(&shapes[i]), i as u64));
        let score_shape = [batch, head_count, query_count, key_count];
        let (is_boolean, kept_axes) = self.mask.unwrap_or_default();
        let mask_shape: [usize; 4] =
            std::array::from_fn(|axis| if kept_axes[axis] { score_shape[axis] } else { 1 });
        let convert_entry = |entry: f32| match entry {
            _ if self.mask.is_none() => 0.0,
            ..-2.0 => f32::NEG_INFINITY,
            _ => entry * f32::from(!is_boolean),
        };
        let additive: Vec<_> = random_in(-4.0..4.0, count_elements(&mask_shape), 3)
            .into_iter()
            .map(convert_entry)
            .collect();
        let boolean: Vec<_> = additive.iter().map(|&entry| entry == 0.0).collect();
        let scale = self.scale.map_or((head_size as f64).sqrt().recip(), f64::from);
        let expected = operators::attention(
            values.each_ref().map(Vec::as_slice),
            self.shape,
            scale,
            |index| {
                if self.past_len.is_some_and(|past_len| index[3] > past_len + index[2]) {
                    return f64::NEG_INFINITY;
                }
                let index: [usize; 4] = std::array::from_fn(|axis| index[axis] % mask_shape[axis]);
                additive[operators::flatten_index(&index, &mask_shape)].into()
            },
        );
        // A score's error, which grows with its size, is the relative error of its weight.
        let tolerance = 1e-6 * (1.0 + scale * (head_size as f64).sqrt());
        let expected: Vec<_> = expected.into_iter().map(|y| (y, tolerance)).collect();
        let (expected, output_shape) =
            self.reorder(&expected, [batch, head_count, query_count, value_size]);

        let [query, key, value] = [0, 1, 2].map(|i| self.reorder(&values[i], shapes[i]));
        let guarded = [&key, &value].map(|(values, _)| Guarded::new(values, Guard::After));
        let (key, value) = (
            Tensor::new(&guarded[0], &key.1).unwrap(),
            Tensor::new(&guarded[1], &value.1).unwrap(),
        );
        let (additive, boolean) = (
            Tensor::new(&additive, &mask_shape).unwrap(),
            Tensor::new(&boolean, &mask_shape).unwrap(),
        );
        let mut builder =
            Attention::builder().causal(self.past_len.is_some()).head_order(self.order);
        if let Some(scale) = self.scale {
            builder = builder.scale(scale);
        }
        let outputs = check_call(&query.0, &expected, self, &|isa| {
            let attention = builder.clone().isa(isa).build().unwrap();
            Box::new(move |x, output| {
                let inputs = AttentionInputs::new(Tensor::new(x, &query.1)?, key, value);
                attention.forward_into(self.add_masks(inputs, additive, boolean), output)
            })
        });
        let inputs = AttentionInputs::new(Tensor::new(&query.0, &query.1).unwrap(), key, value);
        let output =
            builder.build().unwrap().forward(self.add_masks(inputs, additive, boolean)).unwrap();
        assert_eq!(output.shape(), output_shape);
        assert_same_values(output.as_slice(), &outputs.last().unwrap().1, self);
    }

    fn add_masks<'a>(
        &self,
        inputs: AttentionInputs<'a>,
        additive: Tensor<'a>,
        boolean: Tensor<'a, bool>,
    ) -> AttentionInputs<'a> {
        let inputs = inputs.past_len(self.past_len.unwrap_or(0));
        match self.mask {
            Some((true, _)) => inputs.boolean_mask(boolean),
            Some((false, _)) => inputs.mask(additive),
            None => inputs,
        }
    }
}

proptest! {
    #![proptest_config(create_config(120))]

    #[test]
    fn attention_matches_f64(
        (batch, key_head_count, group_size) in (1..3usize, 1..3usize, 1..3usize),
        query_count in prop_oneof![0..5usize, 5..60usize],
        key_count in prop_oneof![1 => 0..3usize, 4 => 3..70usize, 2 => 250..560usize],
        (head_size, value_size) in (1..40usize, 1..40usize),
        order in prop::sample::select(&[HeadOrder::HeadsFirst, HeadOrder::LengthFirst][..]),
        past_len in prop::option::of(prop_oneof![Just(0), 0..300usize]),
        mask: Option<(bool, [bool; 4])>,
        scale in prop::option::of(0.1..8.0f32),
    ) {
        let head_count = key_head_count * group_size;
        let shape = AttentionShape { batch, head_count, key_head_count, query_count, key_count, head_size, value_size };
        Case { shape, order, past_len, mask, scale }.check();
    }
}

#[test]
fn several_bands_and_wide_heads_match_f64() {
    for (query_count, key_count, head_size) in [(530, 530, 8), (7, 9, 1100), (1, 300, 130)] {
        let shape = AttentionShape {
            batch: 1,
            head_count: 1,
            key_head_count: 1,
            query_count,
            key_count,
            head_size,
            value_size: head_size,
        };
        for past_len in [None, Some(0)] {
            Case { shape, order: HeadOrder::HeadsFirst, past_len, mask: None, scale: None }.check();
        }
    }
}

#[test]
fn scratch_does_not_grow_with_the_sequence_length() {
    let measure_peak_bytes = |length: usize| {
        let (values, mut output) = (random(length * 4, 1), vec![0.0; length * 4]);
        let x = Tensor::new(&values, &[1, 1, length, 4]).unwrap();
        let attention = Attention::builder().build().unwrap();
        let run = || {
            run_serially(|| {
                attention.forward_into(AttentionInputs::new(x, x, x), &mut output).unwrap()
            })
        };
        test_support::run_in_pool(1, || count_allocations(run).1.peak_bytes)
    };
    // The first call also detects the CPU.
    measure_peak_bytes(1);
    assert_eq!(measure_peak_bytes(300), measure_peak_bytes(1500));
}

#[test]
fn a_nan_in_a_query_affects_only_its_row() {
    let (mut query, other) = (random(30 * 4, 1), random(300 * 4, 2));
    query[7 * 4] = f32::NAN;
    let (query, other) = (
        Tensor::new(&query, &[1, 1, 30, 4]).unwrap(),
        Tensor::new(&other, &[1, 1, 300, 4]).unwrap(),
    );
    let output = Attention::builder()
        .build()
        .unwrap()
        .forward(AttentionInputs::new(query, other, other))
        .unwrap();
    assert!(output.as_slice().iter().enumerate().all(|(index, y)| y.is_nan() == (index / 4 == 7)));
}

#[test]
fn errors_name_their_argument() {
    let view = |shape: &[usize]| Tensor::new(&[0.0; 200][..count_elements(shape)], shape).unwrap();
    let (attention, x) = (Attention::builder().build().unwrap(), view(&[1, 4, 3, 2]));
    for (inputs, argument) in [
        (AttentionInputs::new(view(&[4, 3, 2]), x, x), "query"),
        (AttentionInputs::new(view(&[1, 4, 3, 0]), x, x), "query"),
        (AttentionInputs::new(x, view(&[1, 3, 3, 2]), x), "key"),
        (AttentionInputs::new(x, view(&[1, 0, 3, 2]), x), "key"),
        (AttentionInputs::new(x, view(&[1, 4, 3, 5]), x), "key"),
        (AttentionInputs::new(x, x, view(&[1, 4, 2, 2])), "value"),
        (AttentionInputs::new(x, x, x).mask(view(&[2, 3])), "mask"),
        (AttentionInputs::new(x, x, x), "output"),
    ] {
        assert_error_names_argument(attention.forward_into(inputs, &mut [0.0; 5]), argument);
    }
    assert_error_names_argument(Attention::builder().scale(f32::NAN).build(), "scale");
}
