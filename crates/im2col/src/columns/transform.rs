//! Validation and parallelisation of `im2col` and `col2im`.

use super::index_table::IndexTable;
use super::{nchw, nhwc};
use crate::view::{Images, ImagesMut, Layout, Shape};
use crate::window::{Geometry, Window};
use bytemuck::Pod;
use tilework_core::memory::Workspace;
use tilework_core::parallel::{self, RangePartitioner};
use tilework_core::{CpuProfile, Error, Result};

/// The number of tasks for each thread, so that an idle thread can steal some.
const TASKS_PER_THREAD: usize = 4;

impl Window {
    /// The shape of [`im2col`]'s result for images of `shape`, as images in the input's layout:
    /// one pixel for each window, and one channel for each of the window's values.
    pub fn columns_shape(&self, shape: Shape) -> Result<Shape> {
        infer_columns_shape(&self.over(shape.size())?, shape)
    }
}

fn infer_columns_shape(geometry: &Geometry, shape: Shape) -> Result<Shape> {
    let tap_count = geometry.rows.kernel() * geometry.columns.kernel();
    geometry.output_shape(shape.batch, shape.channels.saturating_mul(tap_count))
}

/// The geometry of `window` over images of `shape`, if their columns have `columns_len` elements.
fn validate_arguments(window: &Window, shape: Shape, columns_len: usize) -> Result<Geometry> {
    let geometry = window.over(shape.size())?;
    match infer_columns_shape(&geometry, shape)?.elements()? {
        expected if expected == columns_len => Ok(geometry),
        expected => Err(Error::Length { argument: "columns", expected, actual: columns_len }),
    }
}

fn estimate_task_count(columns_len: usize) -> usize {
    let profile = CpuProfile::current();
    let cycles = columns_len as f64 * profile.transpose_cycles_per_element;
    match parallel::estimate_thread_count(profile, cycles) {
        1 => 1,
        thread_count => thread_count * TASKS_PER_THREAD,
    }
}

/// Copies each window of `images` into `columns`, with zeros for the padding.
///
/// | images | each sample's columns | as in |
/// | --- | --- | --- |
/// | NCHW | `[channels · kernel rows · kernel columns, windows]` | PyTorch's `unfold` |
/// | NHWC | `[windows, kernel rows · kernel columns · channels]` | TensorFlow's `extract_patches` |
///
/// Windows are in row-major order, and [`Window::columns_shape`] gives the size. Large images are
/// processed in parallel, on the caller's rayon pool.
pub fn im2col<T: Pod + Send + Sync>(
    images: Images<'_, T>,
    window: &Window,
    columns: &mut [T],
) -> Result<()> {
    let shape = images.shape();
    let geometry = &validate_arguments(window, shape, columns.len())?;
    if columns.is_empty() {
        return Ok(());
    }
    if images.layout() == Layout::Nhwc {
        for_each_part(columns, shape.batch * geometry.rows.output(), |row_index, windows| {
            // SAFETY: the images are NHWC, the geometry is theirs, and a part is an output row.
            unsafe { nhwc::gather_output_row(images, geometry, row_index, windows) }
        });
        return Ok(());
    }
    let (plane_count, kernel_height) = (shape.batch * shape.channels, geometry.rows.kernel());
    match IndexTable::new(shape, geometry) {
        Some(table) => for_each_part(columns, plane_count, |plane_index, matrix_rows| {
            table.gather_plane(nchw::get_plane(images, plane_index), matrix_rows)
        }),
        None => for_each_part(columns, plane_count * kernel_height, |index, matrix_rows| {
            let plane = nchw::get_plane(images, index / kernel_height);
            nchw::gather_kernel_row(plane, geometry, index % kernel_height, matrix_rows)
        }),
    }
    Ok(())
}

/// Splits `columns` into `part_count` equal parts, and calls `fill` with each and its index.
fn for_each_part<T: Send>(
    columns: &mut [T],
    part_count: usize,
    fill: impl Fn(usize, &mut [T]) + Sync,
) {
    let (part_len, task_count) = (columns.len() / part_count, estimate_task_count(columns.len()));
    parallel::for_each_chunk_mut(columns, part_len, task_count, |first_element, chunk| {
        let parts = (first_element / part_len..).zip(chunk.chunks_exact_mut(part_len));
        parts.for_each(|(index, part)| fill(index, part));
    });
}

/// Sets each element of `images` to the sum of its copies in `columns`. This is PyTorch's `fold`,
/// and the adjoint of [`im2col`], which defines the order of `columns`.
///
/// The copies are added in tap order, so the result is bitwise identical in both layouts and on
/// any number of threads.
pub fn col2im(columns: &[f32], window: &Window, images: ImagesMut<'_>) -> Result<()> {
    let (shape, raw) = (images.shape(), images.raw());
    let geometry = &validate_arguments(window, shape, columns.len())?;
    if columns.is_empty() {
        return Ok(());
    }
    // The parts of a channel range are not contiguous, so tasks address them through `raw`.
    let for_each_index = |part_count: usize, scatter: &(dyn Fn(usize) + Sync)| {
        let task_count = estimate_task_count(columns.len()).min(part_count);
        parallel::run_in(task_count, Workspace::default(), |task, _| {
            RangePartitioner::new(0..part_count, 1).part(task_count, task).for_each(scatter)
        })
    };
    if raw.layout == Layout::Nhwc {
        for_each_index(shape.batch * shape.height, &|row_index| {
            // SAFETY: the images are NHWC and borrowed exclusively, the geometry is theirs, and
            // each of their rows is visited once.
            unsafe { nhwc::scatter_image_row(columns, geometry, row_index, raw) }
        });
        return Ok(());
    }
    let (plane_count, table) = (shape.batch * shape.channels, IndexTable::new(shape, geometry));
    let plane_columns_len = columns.len() / plane_count;
    for_each_index(plane_count, &|plane_index| {
        // SAFETY: the images are NCHW and borrowed exclusively, and each plane is visited once.
        let plane = unsafe { &mut *nchw::plane_ptr(raw, plane_index) };
        let matrix_rows = &columns[plane_index * plane_columns_len..][..plane_columns_len];
        match &table {
            Some(table) => table.scatter_plane(matrix_rows, plane),
            None => nchw::scatter_plane(matrix_rows, geometry, plane),
        }
    });
    Ok(())
}
