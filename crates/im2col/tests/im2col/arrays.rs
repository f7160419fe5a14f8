//! Conversions from and to `ndarray`'s arrays.

use im2col::{Images, ImagesBuf, ImagesMut, Layout};
use ndarray::{Array4, s};
use test_support::assert_error_names_argument;
use test_support::images::nchw_shape;

#[test]
fn axes_keep_their_meaning_in_either_memory_order() -> im2col::Result<()> {
    for stored in [Layout::Nhwc, Layout::Nchw] {
        // With equal dimensions, the layout cannot be inferred from the shape.
        let mut images = ImagesBuf::<f32>::zeros(nchw_shape([2, 3, 3, 3]), stored)?;
        images.as_mut_slice().copy_from_slice(&test_support::random(54, 1));
        for (axes, index) in [(Layout::Nhwc, [1, 0, 1, 2]), (Layout::Nchw, [1, 2, 0, 1])] {
            let mut array = images.clone().into_array(axes);
            assert_eq!(array.get(index), images.view().get([1, 0, 1, 2]));
            let view = Images::from_array(array.view(), axes)?;
            assert_eq!((view.layout(), view.as_slice()), (stored, Some(images.as_slice())));
            assert_eq!(ImagesMut::from_array(array.view_mut(), axes)?.layout(), stored);
        }
    }
    Ok(())
}

#[test]
fn a_non_contiguous_array_is_rejected() -> im2col::Result<()> {
    let array = Array4::<f32>::zeros((2, 3, 4, 5));
    assert_eq!(
        Images::from_array(array.slice(s![1.., .., .., ..]), Layout::Nchw)?.shape(),
        nchw_shape([1, 3, 4, 5])
    );
    assert_error_names_argument(
        Images::from_array(array.slice(s![.., .., ..;2, ..]), Layout::Nchw),
        "array",
    );
    Ok(())
}
