//! Conversions from `ndarray`'s views.

use crate::matrix::{MatMut, MatRef, describe_strided};
use ndarray::{ArrayView2, ArrayViewMut2};
use tilework_core::{Error, RawMat, Result, check};

fn describe_array(start: *mut f32, shape: (usize, usize), strides: &[isize]) -> Result<RawMat> {
    let shape: [usize; 2] = shape.into();
    // A broadcast array can have more elements than the address space holds.
    check::size("array", &shape)?;
    Ok(describe_strided(start, shape, [strides[0], strides[1]]))
}

/// Any view converts without a copy: sliced, transposed, reversed or broadcast.
///
/// ```
/// use ndarray::{Array2, array};
///
/// let (a, mut c) = (array![[1.0, 2.0], [3.0, 4.0]], Array2::zeros((2, 2)));
/// gemm_pack::sgemm(1.0, a.view().try_into()?, a.t().try_into()?, 0.0, c.view_mut().try_into()?)?;
/// assert_eq!(c, array![[5.0, 11.0], [11.0, 25.0]]);
/// # Ok::<(), gemm_pack::Error>(())
/// ```
impl<'a> TryFrom<ArrayView2<'a, f32>> for MatRef<'a> {
    type Error = Error;

    fn try_from(array: ArrayView2<'a, f32>) -> Result<Self> {
        let raw = describe_array(array.as_ptr().cast_mut(), array.dim(), array.strides())?;
        // SAFETY: `array` borrows exactly these elements for `'a`.
        Ok(unsafe { Self::from_raw(raw) })
    }
}

impl<'a> TryFrom<ArrayViewMut2<'a, f32>> for MatMut<'a> {
    type Error = Error;

    fn try_from(mut array: ArrayViewMut2<'a, f32>) -> Result<Self> {
        let raw = describe_array(array.as_mut_ptr(), array.dim(), array.strides())?;
        // SAFETY: `array` borrows these elements exclusively for `'a`, and they are distinct.
        Ok(unsafe { Self::from_raw(raw) })
    }
}
