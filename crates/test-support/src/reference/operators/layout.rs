//! Operators that only move elements.

/// Every index of `shape`, in row-major order.
pub fn list_indices(shape: &[usize]) -> impl Iterator<Item = Vec<usize>> {
    (0..shape.iter().product()).map(move |flat_index| unflatten_index(flat_index, shape))
}

/// The index at the row-major position `flat_index` of `shape`.
pub fn unflatten_index(mut flat_index: usize, shape: &[usize]) -> Vec<usize> {
    let mut index = vec![0; shape.len()];
    for (position, len) in index.iter_mut().zip(shape).rev() {
        (*position, flat_index) = (flat_index % len, flat_index / len);
    }
    index
}

/// The row-major position of `index` in `shape`.
pub fn flatten_index(index: &[usize], shape: &[usize]) -> usize {
    index.iter().zip(shape).fold(0, |flat_index, (position, len)| flat_index * len + position)
}

/// `x` broadcast to `output_shape`, as in NumPy.
pub fn broadcast(x: &[f32], shape: &[usize], output_shape: &[usize]) -> Vec<f64> {
    let read = |index: Vec<usize>| {
        let aligned = index[index.len() - shape.len()..].iter().zip(shape);
        let index: Vec<_> = aligned.map(|(position, len)| position % len).collect();
        f64::from(x[flatten_index(&index, shape)])
    };
    list_indices(output_shape).map(read).collect()
}

/// The tensor whose axis `i` is the axis `permutation[i]` of `x`.
pub fn transpose(x: &[f32], shape: &[usize], permutation: &[usize]) -> Vec<f64> {
    let output_shape: Vec<_> = permutation.iter().map(|&axis| shape[axis]).collect();
    let mut output = vec![0.0; x.len()];
    for (index, &value) in list_indices(shape).zip(x) {
        let index: Vec<_> = permutation.iter().map(|&axis| index[axis]).collect();
        output[flatten_index(&index, &output_shape)] = value.into();
    }
    output
}

/// `x` with `[before, after]` elements added to each axis, after negative amounts have cropped it.
///
/// `find_source(position, len)` gives the index for a position outside `0..len`, or `None` for `value`.
pub fn pad(
    x: &[f32],
    shape: &[usize],
    amounts: &[[isize; 2]],
    value: f32,
    find_source: impl Fn(isize, isize) -> Option<isize>,
) -> Vec<f64> {
    let list_sources = |(&len, &[before, after]): (&usize, &[isize; 2])| -> Vec<Option<usize>> {
        let kept_len = len as isize + before.min(0) + after.min(0);
        let resolve = |position| match (0..kept_len).contains(&position) {
            true => Some(position),
            false => find_source(position, kept_len),
        };
        let positions = -before.max(0)..kept_len + after.max(0);
        positions.map(|position| Some((resolve(position)? - before.min(0)) as usize)).collect()
    };
    let sources: Vec<_> = shape.iter().zip(amounts).map(list_sources).collect();
    let output_shape: Vec<_> = sources.iter().map(Vec::len).collect();
    let read = |index: Vec<usize>| {
        let index: Option<Vec<_>> = index.iter().zip(&sources).map(|(&i, axis)| axis[i]).collect();
        f64::from(index.map_or(value, |index| x[flatten_index(&index, shape)]))
    };
    list_indices(&output_shape).map(read).collect()
}
