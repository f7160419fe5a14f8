//! Every bit micro-kernel, and bit packing, on every instruction set.

use gemm_pack::bits::{
    BitBackend, BitEpilogue, BitOutput, BitPanels, MAX_DEPTH_BITS, NR, Threshold, WORD_BITS,
    pack_signs, unpack_signs,
};
use gemm_pack::kernel::{RowGroup, RowOffsets, Segment};
use gemm_pack::{MatMut, MatRef};
use proptest::prelude::*;
use std::ptr;
use test_support::reference::indices;
use test_support::{
    Guard, Guarded, assert_error_names_argument, boundary_size, create_config, fuzz_arguments,
    random,
};
use tilework_core::epilogue::FusedEpilogue;
use tilework_core::memory::Scratch;
use tilework_core::{CpuProfile, RawMat};
use tilework_simd::{Backend, Isa};

/// With it, the macro-kernel makes N blocks of two panels.
static PROFILE_WITHOUT_L2: CpuProfile = CpuProfile { l2_bytes: 0, ..CpuProfile::ZEN3 };

/// The bits of each word that a column compares. `mask_bits` is a power of two.
fn select_mask(mask_bits: Option<usize>, column: usize) -> u32 {
    mask_bits
        .map_or(u32::MAX, |bits| (u32::MAX >> (WORD_BITS - bits)) << (column * bits % WORD_BITS))
}

fn generate_words(len: usize, seed: u64) -> Vec<u32> {
    let halves = random(2 * len, seed).into_iter().map(|value| ((value + 1.0) * 32768.0) as u32);
    let halves: Vec<_> = halves.collect();
    halves.chunks(2).map(|pair| pair[0] << 16 | pair[1] & 0xffff).collect()
}

/// One call of a micro-kernel.
#[derive(Clone, Debug)]
struct KernelCase {
    row_count: usize,
    skipped_panels: usize,
    column_count: usize,
    /// For each segment, the words of B that are skipped before it, and its length.
    segment_shapes: Vec<(usize, usize)>,
    /// Whether an indirection buffer reverses the rows of A.
    is_indirect: bool,
    doubles_distance: bool,
    /// Whether every bit of A differs from every bit of B, which maximizes the accumulators.
    is_saturated: bool,
    profile: &'static CpuProfile,
    guard: Guard,
}

impl KernelCase {
    fn any() -> impl Strategy<Value = Self> {
        let shape = (1..20usize, 0..2usize, 1..170usize);
        let segment_shapes =
            prop::collection::vec((0..2usize, prop_oneof![4 => 1..5usize, 1 => 1..40usize]), 0..4);
        let profile = prop::sample::select(vec![&CpuProfile::ZEN3, &PROFILE_WITHOUT_L2]);
        (shape, segment_shapes, any::<[bool; 3]>(), profile, prop::sample::select(&Guard::BOTH[..]))
            .prop_map(
                |(
                    (row_count, skipped_panels, column_count),
                    segment_shapes,
                    flags,
                    profile,
                    guard,
                )| {
                    let [is_indirect, doubles_distance, is_saturated] = flags;
                    Self {
                        row_count,
                        skipped_panels,
                        column_count,
                        segment_shapes,
                        is_indirect,
                        doubles_distance,
                        is_saturated,
                        profile,
                        guard,
                    }
                },
            )
    }

    /// The segments are contiguous in A, in reverse order.
    fn list_segments(&self) -> Vec<Segment> {
        let (mut lhs_end, mut rhs_end) =
            (self.segment_shapes.iter().map(|shape| shape.1).sum::<usize>(), 0);
        let to_segment = |&(gap, len): &(usize, usize)| {
            (lhs_end, rhs_end) = (lhs_end - len, rhs_end + gap + len);
            Segment { lhs_offset: lhs_end as isize, rhs_row: rhs_end - len, len }
        };
        self.segment_shapes.iter().map(to_segment).collect()
    }

    fn depth(&self) -> usize {
        self.segment_shapes.iter().map(|(gap, len)| gap + len).sum::<usize>().max(1)
    }

    /// Checks every kernel that supports the case, and returns the number of masked ones.
    fn check_all_kernels(&self) -> usize {
        let mut masked_count = 0;
        for backend in Backend::available().map(BitBackend::new) {
            self.check_kernel(backend, None);
            for mask_bits in [1, 2, 4, 8, 16, 32]
                .into_iter()
                .filter(|&bits| backend.can_mask(bits, self.depth()))
            {
                self.check_kernel(backend, Some(mask_bits));
                masked_count += 1;
            }
        }
        masked_count
    }

    /// Checks the three kinds of output against scalar arithmetic.
    fn check_kernel(&self, backend: BitBackend, mask_bits: Option<usize>) {
        let Self { row_count, column_count, guard, .. } = *self;
        let (segments, depth) = (self.list_segments(), self.depth());
        let row_len: usize = segments.iter().map(|segment| segment.len).sum();
        let columns = self.skipped_panels * NR..self.skipped_panels * NR + column_count;
        let (mut lhs, mut rhs) =
            (generate_words(row_count * row_len, 1), generate_words(columns.end * depth, 2));
        if self.is_saturated {
            lhs.fill(0);
            rhs.fill(u32::MAX);
        }
        let lhs = Guarded::new(&lhs, guard);
        let panels = BitPanels::pack(backend, depth, columns.end, mask_bits, |column, words| {
            words.copy_from_slice(&rhs[column * depth..][..depth]);
            select_mask(mask_bits, column)
        });
        let panels = panels.unwrap();

        let (panel_count, padded_count) =
            (column_count.div_ceil(NR), column_count.next_multiple_of(NR));
        let compensation: Vec<_> =
            (0..padded_count).map(|j| (row_len * WORD_BITS + j % 7) as i32).collect();
        let lhs_row_of = |row: usize| if self.is_indirect { row_count - 1 - row } else { row };
        let compute_dot = |[row, j]: [usize; 2]| {
            let (column, mut distance) = (columns.start + j, 0);
            for segment in &segments {
                for k in 0..segment.len {
                    let a = lhs[lhs_row_of(row) * row_len + segment.lhs_offset as usize + k];
                    let b = rhs[column * depth + segment.rhs_row + k];
                    distance += ((a ^ b) & select_mask(mask_bits, column)).count_ones() as i32;
                }
            }
            compensation[j] - if self.doubles_distance { 2 * distance } else { distance }
        };
        let expected_dots: Vec<_> = indices([row_count, column_count]).map(compute_dot).collect();

        let indirection: Vec<_> = (0..if self.is_indirect { row_count } else { 0 })
            .map(|output_row| RowOffsets { lhs_row: lhs_row_of(output_row), output_row })
            .collect();
        let multiply = |output: BitOutput<'_>| {
            let epilogue = BitEpilogue {
                compensation: &compensation,
                doubles_distance: self.doubles_distance,
                output,
            };
            let matrix = RawMat::row_major(lhs.as_ptr().cast_mut(), row_count, row_len, row_len);
            let rows = RowGroup {
                indirection: &indirection,
                ..RowGroup::of_matrix(matrix, &segments, epilogue)
            };
            let mut scratch = Scratch::acquire(panels.workspace_size()).unwrap();
            let prefetch = ptr::null()..ptr::without_provenance(1000);
            // SAFETY: the segments tile a row of `lhs` and are disjoint parts of `depth`. Each use
            // passes an output of `row_count` rows, and slices that are padded to whole panels.
            unsafe {
                panels.multiply(
                    self.profile,
                    std::iter::once(rows),
                    columns.clone(),
                    prefetch,
                    scratch.workspace(),
                )
            };
        };
        let context = format!("{backend:?} with mask_bits = {mask_bits:?}");

        let mut dots = Guarded::new(&vec![i32::MIN; expected_dots.len()], guard);
        multiply(BitOutput::Dots(RawMat::row_major(
            dots.as_mut_ptr(),
            row_count,
            column_count,
            column_count,
        )));
        assert_eq!(*dots, expected_dots, "{context}");

        // These values make every f32 result exact. The output is its own residual, so a row that
        // is stored twice is detected.
        let scale: Vec<_> = (0..padded_count).map(|j| [0.5, -2.0, 0.0][j % 3]).collect();
        let bias: Vec<_> = (0..padded_count).map(|j| (j % 11) as f32 - 5.0).collect();
        let expected_values: Vec<_> = (expected_dots.iter().zip((0..column_count).cycle()))
            .map(|(&dot, j)| dot as f32 * scale[j] + bias[j])
            .collect();
        let mut values = Guarded::new(&vec![3.0; expected_dots.len()], guard);
        let output = RawMat::row_major(values.as_mut_ptr(), row_count, column_count, column_count);
        let mut fused = FusedEpilogue::new(output.start, output.row_stride);
        fused.set_addend(output, 1.0);
        multiply(BitOutput::Floats { scale: &scale, bias: &bias, fused });
        assert_eq!(
            *values,
            Vec::from_iter(expected_values.iter().map(|value| value + 3.0)),
            "{context}"
        );

        let (mut limits, mut inversions) =
            (vec![Threshold::ALWAYS_CLEAR.limit; padded_count], vec![0; panel_count]);
        for j in 0..column_count {
            let threshold = Threshold::new(backend.float_backend(), scale[j], bias[j]);
            limits[j] = threshold.limit;
            inversions[j / NR] |= u32::from(threshold.is_inverted) << (j % NR);
        }
        let mut expected_signs = vec![0; row_count * panel_count];
        for ([row, j], &value) in indices([row_count, column_count]).zip(&expected_values) {
            expected_signs[row * panel_count + j / NR] |= u32::from(value < 0.0) << (j % NR);
        }
        let mut signs = Guarded::new(&vec![u32::MAX; expected_signs.len()], guard);
        let words = RawMat::row_major(signs.as_mut_ptr(), row_count, panel_count, panel_count);
        multiply(BitOutput::Signs { limits: &limits, inversions: &inversions, words });
        assert_eq!(*signs, expected_signs, "{context}");
    }
}

/// The depths are on both sides of each limit of an accumulator, and of the lookup kernel's scratch.
#[test]
fn accumulators_do_not_overflow() {
    let mut masked_count = 0;
    for depth in [7, 8, 31, 32, 63, 64, 255, 256, 2047, 2048, 16_384] {
        let case = KernelCase {
            row_count: 5,
            skipped_panels: 0,
            column_count: 3,
            segment_shapes: vec![(0, depth)],
            is_indirect: false,
            doubles_distance: true,
            is_saturated: true,
            profile: &CpuProfile::ZEN3,
            guard: Guard::After,
        };
        masked_count += case.check_all_kernels();
    }
    assert_eq!(masked_count > 0, Isa::Avx2.is_available());
}

proptest! {
    #![proptest_config(create_config(150))]

    #[test]
    fn micro_kernels_match_scalar_arithmetic(case in KernelCase::any()) {
        let masked_count = case.check_all_kernels();
        prop_assert_eq!(masked_count > 0, Isa::Avx2.is_available());
    }

    #[test]
    fn unpacking_inverts_packing(
        shape in [1..150usize, 1..70],
        storage_index in 0..3usize,
        guard in prop::sample::select(&Guard::BOTH[..]),
    ) {
        let [row_count, column_count] = shape;
        let strides = [[column_count, 1], [1, row_count], [2 * column_count, 2]][storage_index];
        let offset_of = |[row, column]: [usize; 2]| row * strides[0] + column * strides[1];
        let values = Guarded::new(&random(offset_of([row_count - 1, column_count - 1]) + 1, 1), guard);
        let strides = strides.map(usize::cast_signed);
        for backend in Backend::available() {
            let mut words = Guarded::new(&vec![u32::MAX; row_count * column_count.div_ceil(WORD_BITS)], guard);
            let mut signs = Guarded::new(&values, guard);
            pack_signs(backend, MatRef::strided(&values, shape, strides)?, None, &mut words);
            unpack_signs(backend, &words, MatMut::strided(&mut signs, shape, strides)?);
            for offset in indices(shape).map(offset_of) {
                prop_assert_eq!(signs[offset], if values[offset] < 0.0 { -1.0 } else { 1.0 });
            }
        }
    }
}

#[test]
fn packing_accepts_exactly_the_supported_sizes() {
    let arguments = (
        boundary_size(),
        boundary_size().prop_filter("slow", |&len| !(100..=usize::MAX / 8).contains(&len)),
    );
    fuzz_arguments(200, 0.4, arguments, |(depth, column_count)| {
        let is_valid = (1..=MAX_DEPTH_BITS / WORD_BITS).contains(&depth) && column_count < 100;
        for backend in Backend::available().map(BitBackend::new) {
            let pack =
                |mask_bits| BitPanels::pack(backend, depth, column_count, mask_bits, |_, _| 0xf0);
            assert_eq!(pack(None).is_ok(), is_valid);
            assert_eq!(pack(Some(4)).is_ok(), is_valid && backend.can_mask(4, depth));
        }
        is_valid && column_count > 0
    });
}

#[test]
fn invalid_masks_are_named() {
    for backend in Backend::available().map(BitBackend::new) {
        let argument = if backend.can_mask(2, 1) { "mask" } else { "mask_bits" };
        assert_error_names_argument(BitPanels::pack(backend, 1, 1, Some(2), |_, _| 0x18), argument);
    }
}

#[test]
#[should_panic(expected = "whole words for each row")]
fn packing_checks_the_word_count() {
    pack_signs(Backend::best(), MatRef::row_major(&[0.0; 33], [1, 33]).unwrap(), None, &mut [0]);
}
