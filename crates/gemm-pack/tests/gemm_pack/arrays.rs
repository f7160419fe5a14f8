//! Products of `ndarray`'s views.

use gemm_pack::{Error, MatRef, sgemm};
use ndarray::{Array2, ArrayView2, aview0, s};

#[test]
fn sliced_reversed_and_broadcast_views_multiply_as_in_ndarray() -> gemm_pack::Result<()> {
    // Small whole numbers make every sum exact.
    let whole = Array2::from_shape_fn((40, 50), |(i, j)| ((i * 7 + j * 3) % 11) as f32 - 5.0);
    let row = whole.slice(s![3, ..20]);
    let operands: [ArrayView2<f32>; 6] = [
        whole.slice(s![..20, ..20]),
        whole.slice(s![..;2, 5..45;-2]),
        whole.slice(s![9..29;-1, ..20]).reversed_axes(),
        whole.slice(s![7..8, ..20]),
        whole.slice(s![..0, ..20]),
        row.broadcast((9, 20)).unwrap(),
    ];
    for (a, b) in operands.iter().flat_map(|a| operands.iter().map(move |b| (a.view(), b.t()))) {
        let mut actual = Array2::from_elem((2 * a.nrows(), b.ncols()), 0.5);
        let mut expected = actual.clone();
        expected.slice_mut(s![..;-2, ..]).assign(&a.dot(&b));
        sgemm(1.0, a.try_into()?, b.try_into()?, 0.0, actual.slice_mut(s![..;-2, ..]).try_into()?)?;
        assert_eq!(actual, expected);
    }
    Ok(())
}

#[test]
fn a_broadcast_beyond_the_address_space_is_an_error() {
    let one = aview0(&1.0f32);
    assert!(matches!(
        MatRef::try_from(one.broadcast((1 << 31, 1 << 31)).unwrap()),
        Err(Error::Overflow { .. })
    ));
}
