//! Resampling, one axis at a time.

/// An input index and its weight.
pub type Tap = (usize, f64);

/// The triangle function.
pub fn linear_kernel(distance: f64) -> f64 {
    (1.0 - distance.abs()).max(0.0)
}

/// Keys' cubic convolution kernel with the parameter `a`.
pub fn cubic_kernel(distance: f64, a: f64) -> f64 {
    match distance.abs() {
        d if d <= 1.0 => (a + 2.0) * d.powi(3) - (a + 3.0) * d.powi(2) + 1.0,
        d if d < 2.0 => a * d.powi(3) - 5.0 * a * d.powi(2) + 8.0 * a * d - 4.0 * a,
        _ => 0.0,
    }
}

/// The normalised taps of `kernel`, stretched by `width`, at `position` on an axis of `len`. Those
/// outside the axis are dropped if `excludes_outside`, and otherwise repeat the edge.
pub fn list_filter_taps(
    position: f64,
    len: usize,
    width: f64,
    excludes_outside: bool,
    kernel: impl Fn(f64) -> f64,
) -> Vec<Tap> {
    let indices =
        (position - 2.0 * width).floor() as isize..=(position + 2.0 * width).ceil() as isize;
    let taps: Vec<_> = indices
        .filter(|&index| !excludes_outside || (0..len as isize).contains(&index))
        .map(|index| {
            (index.clamp(0, len as isize - 1) as usize, kernel((index as f64 - position) / width))
        })
        .collect();
    let total: f64 = taps.iter().map(|(_, weight)| weight).sum();
    taps.into_iter().map(|(index, weight)| (index, weight / total)).collect()
}

/// Resamples `x` to `output_shape`. `list_taps(axis, index)` gives the taps of an output index.
pub fn resize(
    x: &[f32],
    shape: &[usize],
    output_shape: &[usize],
    list_taps: impl Fn(usize, usize) -> Vec<Tap>,
) -> Vec<f64> {
    let mut values: Vec<f64> = x.iter().map(|&x| x.into()).collect();
    for axis in 0..shape.len() {
        let stride: usize = shape[axis + 1..].iter().product();
        let taps: Vec<_> = (0..output_shape[axis]).map(|index| list_taps(axis, index)).collect();
        let mut resized = Vec::new();
        for slab in values.chunks(shape[axis] * stride) {
            for taps in &taps {
                let sum_taps =
                    |i| taps.iter().map(|(index, w)| w * slab[index * stride + i]).sum::<f64>();
                resized.extend((0..stride).map(sum_taps));
            }
        }
        values = resized;
    }
    values
}
