//! One tester for every f32 micro-kernel: each format of B, tile shape and instruction set.

use gemm_pack::MatRef;
use gemm_pack::kernel::{
    FloatKernel, KernelArgs, MicroKernel, RhsFormat, RowGroup, RowOffsets, Segment, ShallowKernel,
    ShallowMode,
};
use gemm_pack::pack::PackedMatrices;
use std::num::NonZero;
use test_support::reference::indices;
use test_support::{Guard, Guarded, assert_bitwise_equal, is_reduced_effort, random};
use tilework_core::RawMat;
use tilework_core::epilogue::{ClampRange, FusedEpilogue};
use tilework_simd::Backend;

/// A has gaps between the segments, and B has them in another order. One is empty, and the others
/// exercise the unrolled loop, its remainder, and a partial vector of k.
const SEGMENTS: [Segment; 3] = [
    Segment { lhs_offset: 1, rhs_row: 19, len: 3 },
    Segment { lhs_offset: 5, rhs_row: 0, len: 0 },
    Segment { lhs_offset: 6, rhs_row: 0, len: 18 },
];
const LHS_ROW_LEN: usize = 24;
const RHS_ROW_COUNT: usize = 22;
const CLAMP: ClampRange = ClampRange { min: -60.0, max: 70.0 };

/// Small integers, which every format stores and every kernel sums exactly.
fn generate_integers(len: usize, seed: u64) -> Guarded {
    let values = random(len, seed).into_iter().map(|value| (value * 5.0).round() + 0.0);
    Guarded::new(&Vec::from_iter(values), Guard::After)
}

/// `has_all_options` selects indirection and every term of the epilogue, instead of the fast path.
fn check_block(backend: Backend, format: RhsFormat, m: usize, n: usize, has_all_options: bool) {
    let (a, b) = (generate_integers(m * LHS_ROW_LEN, 1), generate_integers(RHS_ROW_COUNT * n, 2));
    let (column_bias, row_bias) = (generate_integers(n, 3), generate_integers(m, 4));
    let (mut addend, mut c) = (generate_integers(m * n, 5), generate_integers(m * n, 6));
    let packed;
    let rhs = if format == RhsFormat::Rows {
        format.describe_panels(backend, b.as_ptr(), n as isize, backend.nr() as isize)
    } else {
        let mut matrices = PackedMatrices::zeroed(backend, format, 1, RHS_ROW_COUNT, n).unwrap();
        matrices.pack(0, 0, MatRef::row_major(&b, [RHS_ROW_COUNT, n]).unwrap()).unwrap();
        packed = matrices;
        packed.panels(0)
    };
    let offsets = |i: usize| match has_all_options {
        true => RowOffsets { lhs_row: (i + 1) % m, output_row: m - 1 - i },
        false => RowOffsets { lhs_row: i, output_row: i },
    };
    let indirection = Vec::from_iter((0..m).map(offsets));
    let mut epilogue = FusedEpilogue::new(c.as_mut_ptr(), n as isize);
    let lhs = RawMat::row_major(a.as_ptr().cast_mut(), m, LHS_ROW_LEN, LHS_ROW_LEN);
    let mut rows = RowGroup::of_matrix(lhs, &SEGMENTS, epilogue);
    if has_all_options {
        (epilogue.column_bias, epilogue.row_bias) = (column_bias.as_ptr(), row_bias.as_ptr());
        (epilogue.alpha, epilogue.clamp, epilogue.exceeds_l2) = (2.0, Some(CLAMP), true);
        epilogue.set_addend(RawMat::row_major(addend.as_mut_ptr(), m, n, n), 3.0);
        rows = RowGroup { indirection: &indirection, lhs_exceeds_l2: true, epilogue, ..rows };
    }
    let prefetch_offset = NonZero::new(if has_all_options { 1 << 20 } else { 0 });
    let args = KernelArgs { rows, rhs, column_count: n, prefetch_offset };
    // SAFETY: the segments are inside A's rows and B, and every other operand covers m × n.
    unsafe { FloatKernel::new(backend, format).multiply(&args) };

    let mut expected = vec![0.0; m * n];
    for [i, j] in indices([m, n]) {
        let RowOffsets { lhs_row, output_row } = offsets(i);
        let mut sum = 0.0;
        for Segment { lhs_offset, rhs_row, len } in SEGMENTS {
            let a_row = &a[lhs_row * LHS_ROW_LEN + lhs_offset as usize..];
            (0..len).for_each(|k| sum += a_row[k] * b[(rhs_row + k) * n + j]);
        }
        if has_all_options {
            sum = 2.0 * sum
                + column_bias[j]
                + row_bias[output_row]
                + 3.0 * addend[output_row * n + j];
            sum = f32::clamp(sum, CLAMP.min, CLAMP.max);
        }
        expected[output_row * n + j] = sum;
    }
    assert_bitwise_equal(&c, &expected, (backend.isa(), format, m, n, has_all_options));
}

/// A unit test of the tiling shows that these sizes reach every kernel of the table.
#[test]
fn every_kernel_is_exact_on_integers() {
    let mut formats = vec![RhsFormat::Panels, RhsFormat::Rows, RhsFormat::Columns];
    if cfg!(feature = "half") {
        formats.extend([RhsFormat::F16Panels, RhsFormat::Bf16Panels]);
    }
    let step = if is_reduced_effort() { 11 } else { 1 };
    for backend in Backend::available() {
        let max_column_count = 8 * backend.lanes() + 2;
        for [format, m, n, options] in
            indices([formats.len(), 13, max_column_count, 2]).step_by(step)
        {
            check_block(backend, formats[format], m + 1, n + 1, options == 1);
        }
    }
}

#[test]
fn the_shallow_kernel_has_the_bits_of_the_general_one() {
    const DEPTH: usize = 12;
    let format = RhsFormat::Panels;
    for backend in Backend::available() {
        for [m, n, len] in indices([9, 7 * backend.lanes(), 2]).step_by(5) {
            let (m, n, len) = (m + 7, n + 1, len + 3);
            let (a, b) = (Guarded::new(&random(m * DEPTH, 1), Guard::After), random(DEPTH * n, 2));
            let mut matrices = PackedMatrices::zeroed(backend, format, 1, DEPTH, n).unwrap();
            matrices.pack(0, 0, MatRef::row_major(&b, [DEPTH, n]).unwrap()).unwrap();
            let segments =
                [0, DEPTH - len].map(|k| Segment { lhs_offset: k as isize, rhs_row: k, len });
            let modes = [ShallowMode::Disabled, ShallowMode::Cached, ShallowMode::Prefetching];
            let [expected, actual @ ..] = modes.map(|mode| {
                let mut c = Guarded::new(&vec![f32::NAN; m * n], Guard::After);
                let lhs = RawMat::row_major(a.as_ptr().cast_mut(), m, DEPTH, DEPTH);
                let rows = RowGroup::of_matrix(
                    lhs,
                    &segments,
                    FusedEpilogue::new(c.as_mut_ptr(), n as isize),
                );
                let args = KernelArgs {
                    rows,
                    rhs: matrices.panels(0),
                    column_count: n,
                    prefetch_offset: None,
                };
                // SAFETY: the segments are inside A's rows and B, and the output covers m × n.
                unsafe { ShallowKernel::new(backend, format, mode).multiply(&args) };
                c
            });
            for actual in actual {
                assert_bitwise_equal(&actual, &expected, (backend.isa(), m, n, len));
            }
        }
    }
}
