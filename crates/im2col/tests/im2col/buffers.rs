//! Owned batches: alignment, reuse, and layout conversion.

use im2col::{Destination, Images, ImagesBuf, Layout, Result, Volumes};
use proptest::prelude::*;
use test_support::images::{GuardedImages, ImageStorage, nchw_shape};
use test_support::reference::indices;
use test_support::{assert_bitwise_equal, create_config, random, run_in_pool};

#[test]
fn buffers_and_their_clones_start_on_a_cache_line() -> Result<()> {
    // The clones stay allocated, so that each has a different address.
    let mut clones = Vec::new();
    for width in 1..40 {
        let mut buffer = ImagesBuf::<f32>::zeros(nchw_shape([1, 3, 1, width]), Layout::Nhwc)?;
        buffer.as_mut_slice().copy_from_slice(&random(3 * width, 1));
        let clone = buffer.clone();
        assert_eq!(clone.as_slice(), buffer.as_slice());
        assert_eq!([&buffer, &clone].map(|images| images.as_slice().as_ptr().addr() % 64), [0, 0]);
        assert_eq!(buffer.into_vec(), clone.as_slice());
        clones.push(clone);
    }
    Ok(())
}

#[test]
fn resize_to_fit_keeps_the_layout_and_reuses_the_allocation() -> Result<()> {
    let mut buffer = ImagesBuf::<f32>::zeros(nchw_shape([1, 2, 3, 4]), Layout::Nchw)?;
    let address = buffer.as_slice().as_ptr();
    for shape in [[1, 2, 1, 2], [2, 3, 2, 2], [0, 9, 9, 9]].map(nchw_shape) {
        let view = buffer.resize_to_fit().images(shape, Layout::Nhwc)?;
        assert_eq!((view.shape(), view.layout()), (shape, Layout::Nchw));
        assert_eq!(buffer.as_slice().as_ptr(), address);
    }
    Images::nhwc(&[1.0; 30], [1, 2, 3, 5])?.copy_into(buffer.resize_to_fit())?;
    assert_eq!(buffer.into_vec(), [1.0; 30]);
    Ok(())
}

#[test]
fn reshape_keeps_the_values_if_their_number_is_unchanged() -> Result<()> {
    let values = random(24, 1);
    let mut buffer = Images::nchw(&values, [1, 2, 3, 4])?.to_layout(Layout::Nchw)?;
    buffer.reshape(nchw_shape([4, 6, 1, 1]), Layout::Nchw)?;
    assert_eq!(buffer.as_slice(), values);
    Ok(())
}

proptest! {
    #![proptest_config(create_config(200))]

    #[test]
    fn copy_into_converts_between_all_storages(
        shape in prop_oneof![
            9 => [0..3usize, 0..40usize, 1..6usize, 1..30usize],
            1 => [1..3usize, 30..70usize, 50..70usize, 50..70usize],
        ],
        storages in [ImageStorage::any(), ImageStorage::any()],
    ) {
        let values = random(shape.iter().product(), 1);
        let source = GuardedImages::new(&values, shape, storages[0]);
        let mut output = GuardedImages::new(&[], shape, storages[1]);
        run_in_pool(3, || source.view().copy_into(output.view_mut()))?;
        assert_bitwise_equal(&output.into_values(), &values, storages);
    }
}

#[test]
fn volumes_convert_between_layouts() -> Result<()> {
    let shape @ [_, channels, depth, height, width] = [2, 9, 3, 4, 5];
    let values = random(shape.iter().product(), 1);
    let channels_last = Volumes::ncdhw(&values, shape)?.to_layout(Layout::Nhwc)?;
    let expected = Volumes::ndhwc(channels_last.as_slice(), [2, depth, height, width, channels])?;
    for ([n, c, z, y, x], value) in indices(shape).zip(&values) {
        assert_eq!(expected.get_voxel([n, z, y, x, c]), Some(value));
    }
    assert_eq!(
        expected.into_images()?.get([depth + 1, 2, 3, 4]),
        expected.get_voxel([1, 1, 2, 3, 4])
    );
    assert!(Volumes::ncdhw(&values, shape)?.into_images().is_err());
    assert_eq!(expected.get_voxel([0, depth, 0, 0, 0]), None);
    assert_eq!(channels_last.to_layout(Layout::Nchw)?.as_slice(), values);
    Ok(())
}
