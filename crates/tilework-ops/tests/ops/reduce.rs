//! Reductions and their indices over every subset of the axes.

use crate::harness::{
    any_shape, any_special_indices, assert_same_values, check_operator, count_elements,
    insert_special_values, run_eagerly,
};
use proptest::prelude::*;
use test_support::reference::operators::reduce;
use test_support::{Guard, Guarded, create_config, random, random_in};
use tilework_ops::{ArgReduce, Extremum, Isa, Reduce, Reduction, Tensor};

const REDUCTIONS: [Reduction; 5] =
    [Reduction::Sum, Reduction::Mean, Reduction::Max, Reduction::Min, Reduction::L2];

fn compute_expected(reduction: Reduction, values: &[f64]) -> (f64, f64) {
    let (count, sum) = (values.len() as f64, values.iter().sum::<f64>());
    let sum_tolerance = 2e-6 * values.iter().map(|x| x.abs()).sum::<f64>();
    let find_extreme =
        |initial, select: fn(f64, f64) -> f64| match values.iter().any(|x| x.is_nan()) {
            true => (f64::NAN, 0.0),
            false => (values.iter().copied().fold(initial, select), 0.0),
        };
    match reduction {
        Reduction::Sum => (sum, sum_tolerance),
        Reduction::Mean => (sum / count, sum_tolerance / count),
        Reduction::Max => find_extreme(f64::NEG_INFINITY, f64::max),
        Reduction::Min => find_extreme(f64::INFINITY, f64::min),
        Reduction::Product => {
            let product: f64 = values.iter().product();
            (product, 6e-8 * count * product.abs())
        }
        Reduction::L2 => {
            let norm = values.iter().map(|x| x * x).sum::<f64>().sqrt();
            (norm, 1e-6 * norm)
        }
        _ => panic!("{reduction:?} has no reference"),
    }
}

/// Every other axis counts from the end.
fn encode_axes(axes: &[usize], rank: usize) -> Vec<isize> {
    axes.iter().rev().map(|&axis| axis as isize - (axis % 2 * rank) as isize).collect()
}

fn check_values(reduction: Reduction, x: &[f32], shape: &[usize], axes: &[usize], keep_dims: bool) {
    let expected = reduce(x, shape, axes, |values| compute_expected(reduction, values));
    let find_len =
        |axis| if axes.contains(&axis) { keep_dims.then_some(1) } else { Some(shape[axis]) };
    let output_shape: Vec<_> = (0..shape.len()).filter_map(find_len).collect();
    let builder =
        Reduce::builder(reduction).axes(&encode_axes(axes, shape.len())).keep_dims(keep_dims);
    check_operator!(builder.clone(), x, shape, &expected, &output_shape);
}

fn check_indices(x: &[f32], shape: &[usize], axes: &[usize]) {
    let guarded = Guarded::new(x, Guard::After);
    let input = Tensor::new(&guarded, shape).unwrap();
    for (extremum, reduction) in [(Extremum::Max, Reduction::Max), (Extremum::Min, Reduction::Min)]
    {
        for selects_last in [false, true] {
            let expected = reduce(x, shape, axes, |values| {
                let (extreme, _) = compute_expected(reduction, values);
                let mut matches =
                    (0..values.len()).filter(|&i| values[i] == extreme || values[i].is_nan());
                (if selects_last { matches.next_back() } else { matches.next() }).unwrap() as i64
            });
            for isa in Isa::available() {
                let builder = ArgReduce::builder(extremum).axes(&encode_axes(axes, shape.len()));
                let operator = builder.select_last_index(selects_last).isa(isa).build().unwrap();
                assert_eq!(operator.forward(input).unwrap().as_slice(), expected, "{operator:?}");
                let mut output = vec![-1; expected.len()];
                run_eagerly(|| operator.forward_into(input, &mut output)).unwrap();
                assert_eq!(output, expected, "{operator:?}");
            }
        }
    }
}

fn select_axes(mask: u8, rank: usize) -> Vec<usize> {
    (0..rank).filter(|axis| mask >> axis & 1 == 1).collect()
}

proptest! {
    #![proptest_config(create_config(100))]

    #[test]
    fn values_match_f64(
        shape in any_shape(0..=6, 8000),
        mask: u8,
        keep_dims: bool,
        special_indices in any_special_indices(),
    ) {
        let (mut x, axes) = (random(count_elements(&shape), 1), select_axes(mask, shape.len()));
        insert_special_values(&mut x, &special_indices);
        for reduction in REDUCTIONS {
            check_values(reduction, &x, &shape, &axes, keep_dims);
        }
        let factors: Vec<_> = x.iter().map(|x| x.signum() + x / 1000.0).collect();
        check_values(Reduction::Product, &factors, &shape, &axes, keep_dims);
    }

    #[test]
    fn indices_match_a_linear_search(
        shape in any_shape(0..=5, 8000),
        mask: u8,
        range in prop::sample::select(&[0.0, 3.0, 1000.0f32][..]),
        special_indices in any_special_indices(),
    ) {
        let mut x: Vec<_> = random(count_elements(&shape), 1).iter().map(|x| (x * range).round()).collect();
        insert_special_values(&mut x, &special_indices);
        check_indices(&x, &shape, &select_axes(mask, shape.len()));
    }
}

#[test]
fn reductions_that_threads_share_match_f64() {
    let x = random_in(0.0..1.0, 3 * 5 * 14_001, 1);
    let cases: [(&[usize], &[usize]); 5] = [
        (&[210_015], &[0]),
        (&[70_005, 3], &[0]),
        (&[15, 14_001], &[0]),
        (&[14_001, 1, 3, 5], &[0, 3]),
        (&[70_005, 3], &[1]),
    ];
    for (shape, axes) in cases {
        for reduction in [Reduction::Sum, Reduction::Max] {
            check_values(reduction, &x, shape, axes, false);
        }
        check_indices(&x, shape, axes);
    }
}

#[test]
fn a_sample_does_not_depend_on_its_batch() {
    let (x, sum) =
        (random(4 * 3000 * 19, 1), Reduce::builder(Reduction::Sum).axes(&[1]).build().unwrap());
    for [len, width] in [[3000, 19], [57_000, 1]] {
        let whole = sum.forward(Tensor::new(&x, &[4, len, width]).unwrap()).unwrap();
        let first = sum.forward(Tensor::new(&x[..len * width], &[1, len, width]).unwrap()).unwrap();
        assert_same_values(first.as_slice(), &whole.as_slice()[..width], &len);
    }
}

#[test]
fn empty_reductions_give_their_identities() {
    for reduction in REDUCTIONS.into_iter().chain([Reduction::Product]) {
        check_values(reduction, &[], &[3, 0], &[1], true);
        check_values(reduction, &[], &[3, 0], &[0], false);
    }
}

#[test]
fn all_axes_are_reduced_by_default() {
    let x = Tensor::new(&[1.0, 5.0, 7.0, 3.0], &[2, 2]).unwrap();
    let mean = Reduce::builder(Reduction::Mean).build().unwrap().forward(x).unwrap();
    assert_eq!((mean.shape(), mean.as_slice()), (&[][..], &[4.0][..]));
    assert_eq!(
        ArgReduce::builder(Extremum::Max).build().unwrap().forward(x).unwrap().into_vec(),
        [2]
    );
}
