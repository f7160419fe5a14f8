//! Operators on the sets of elements that differ only on some axes.

/// For each index of the other axes, the flat indices along `axes`. Both are in row-major order.
fn list_lines(shape: &[usize], axes: &[usize]) -> Vec<Vec<usize>> {
    let list_offsets = |is_selected: bool| {
        let selected = (0..shape.len()).filter(|axis| axes.contains(axis) == is_selected);
        selected.fold(vec![0], |offsets, axis| {
            let stride: usize = shape[axis + 1..].iter().product();
            let extend = |offset: usize| (0..shape[axis]).map(move |i| offset + i * stride);
            offsets.into_iter().flat_map(extend).collect::<Vec<_>>()
        })
    };
    let line = list_offsets(true);
    list_offsets(false)
        .iter()
        .map(|start| line.iter().map(|offset| start + offset).collect())
        .collect()
}

fn gather(x: &[f32], line: &[usize]) -> Vec<f64> {
    line.iter().map(|&index| x[index].into()).collect()
}

/// Replaces the values along `axes` with `function` of them.
fn map_lines(
    x: &[f32],
    shape: &[usize],
    axes: &[usize],
    function: impl Fn(&[f64]) -> Vec<f64>,
) -> Vec<f64> {
    let mut output = vec![0.0; x.len()];
    for line in list_lines(shape, axes) {
        for (&index, value) in line.iter().zip(function(&gather(x, &line))) {
            output[index] = value;
        }
    }
    output
}

/// `function` of the values along `axes`, for each index of the other axes.
pub fn reduce<R>(
    x: &[f32],
    shape: &[usize],
    axes: &[usize],
    function: impl Fn(&[f64]) -> R,
) -> Vec<R> {
    list_lines(shape, axes).iter().map(|line| function(&gather(x, line))).collect()
}

/// The softmax along `axis`, or its logarithm.
pub fn softmax(x: &[f32], shape: &[usize], axis: usize, is_log: bool) -> Vec<f64> {
    map_lines(x, shape, &[axis], |values| {
        let maximum = values.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let log_sum = values.iter().map(|x| (x - maximum).exp()).sum::<f64>().ln();
        let logarithms = values.iter().map(|x| x - maximum - log_sum);
        logarithms.map(|y| if is_log { y } else { y.exp() }).collect()
    })
}

/// `(x − mean) / √(variance + epsilon)`, with statistics along `axes`. The mean is taken as 0 unless
/// `is_centered`. For groups of channels, split the channel axis of `shape` in two.
pub fn normalize_groups(
    x: &[f32],
    shape: &[usize],
    axes: &[usize],
    epsilon: f64,
    is_centered: bool,
) -> Vec<f64> {
    map_lines(x, shape, axes, |values| {
        let count = values.len() as f64;
        let mean = if is_centered { values.iter().sum::<f64>() / count } else { 0.0 };
        let variance = values.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / count;
        values.iter().map(|x| (x - mean) / (variance + epsilon).sqrt()).collect()
    })
}
