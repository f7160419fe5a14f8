//! The loops of a conversion.

#![expect(clippy::needless_range_loop, reason = "plain loops unroll into registers")]

use super::Conversion;
use super::matrix::{Run, Storage, TypedMatrix};
use super::scaling::RunParameters;
use crate::epilogue::ClampRange;
use crate::quantized::format::{ByteQuantization, ElementFormat};
use tilework_simd::{Backend, Simd, with_simd};

/// What happens to each element.
#[derive(Clone, Copy, PartialEq)]
struct Steps {
    source: Storage,
    is_sums: bool,
    has_real_bias: bool,
    /// Whether real or quantised source values have a factor other than 1.
    scales_source: bool,
    addend: Option<Storage>,
    /// It is `U8` for both 8-bit types.
    target: Storage,
    /// Whether an 8-bit target's scale is left to divide by, or its values may be NaN.
    divides: bool,
    /// Whether an f32 target is clamped.
    clamps: bool,
}

impl Steps {
    /// Widens u8 elements.
    const ENCODE: Self = Self {
        source: Storage::U8,
        is_sums: false,
        has_real_bias: false,
        scales_source: false,
        addend: None,
        target: Storage::F32,
        divides: false,
        clamps: false,
    };
    const REQUANTIZE_SUMS: Self =
        Self { source: Storage::I32, is_sums: true, target: Storage::U8, ..Self::ENCODE };
    const REQUANTIZE_FLOAT_SUMS: Self = Self { source: Storage::F32, ..Self::REQUANTIZE_SUMS };
    const REQUANTIZE_BIASED_SUMS: Self = Self { has_real_bias: true, ..Self::REQUANTIZE_SUMS };
    const REQUANTIZE_BIASED_FLOAT_SUMS: Self =
        Self { has_real_bias: true, ..Self::REQUANTIZE_FLOAT_SUMS };
    const DEQUANTIZE_BIASED_SUMS: Self =
        Self { target: Storage::F32, ..Self::REQUANTIZE_BIASED_SUMS };
    const QUANTIZE: Self =
        Self { source: Storage::F32, target: Storage::U8, divides: true, ..Self::ENCODE };
    const REQUANTIZE: Self = Self { source: Storage::U8, scales_source: true, ..Self::QUANTIZE };
    const ADD: Self = Self { addend: Some(Storage::U8), ..Self::REQUANTIZE };
}

/// The constants of an operand, as `scale · (element − zero_point)`.
#[derive(Clone, Copy)]
struct Affine {
    scale: f32,
    zero_point: i32,
}

impl Affine {
    fn of(format: ElementFormat, f32_scale: f32) -> Self {
        match format {
            ElementFormat::Bytes(ByteQuantization { scale, zero_level, sign_bit }) => {
                Self { scale, zero_point: i32::from(zero_level) - i32::from(sign_bit) }
            }
            _ => Self { scale: f32_scale, zero_point: 0 },
        }
    }

    /// The real values of `lanes`, without the scale unless `is_scaled`.
    #[inline(always)]
    fn to_real<S: Simd>(
        self,
        simd: S,
        storage: Storage,
        is_scaled: bool,
        lanes: S::IntVector,
    ) -> S::Vector {
        let x = match storage {
            Storage::F32 => simd.cast_to_float(lanes),
            _ => simd.convert_to_float(simd.sub_int(lanes, simd.splat_int(self.zero_point))),
        };
        if is_scaled { simd.mul(x, simd.splat(self.scale)) } else { x }
    }
}

/// A [`Conversion`] apart from its addresses.
#[derive(Clone, Copy)]
pub(super) struct Converter<'a> {
    steps: Steps,
    parameters: &'a RunParameters,
    source: Affine,
    addend: Affine,
    /// For an 8-bit target, its format.
    target: ByteQuantization,
    /// The limits of the value, which for an 8-bit target is over its scale.
    limits: ClampRange,
}

impl<'a> Converter<'a> {
    #[inline]
    pub fn new(conversion: &Conversion<'_>, parameters: &'a RunParameters) -> Self {
        let Conversion { source, source_scale, scaling, addend, clamp, target } = *conversion;
        let mut converter = Self {
            steps: Steps {
                source: Storage::of(source.format),
                is_sums: scaling.is_some(),
                has_real_bias: scaling
                    .is_some_and(|scaling| !scaling.channels.real_bias.is_empty()),
                addend: addend.map(|addend| Storage::of(addend.format)),
                target: Storage::of(target.format),
                clamps: clamp.is_some(),
                ..Steps::ENCODE
            },
            parameters,
            source: Affine::of(source.format, source_scale),
            addend: Affine::of(addend.unwrap_or(source).format, 1.0),
            target: ByteQuantization { scale: 1.0, zero_level: 0, sign_bit: 0 },
            limits: clamp.unwrap_or(ClampRange::UNBOUNDED),
        };
        let steps = &mut converter.steps;
        steps.scales_source = converter.source.scale != 1.0;
        if let ElementFormat::Bytes(format) = target.format {
            let (lowest, ClampRange { min, max }) =
                (-f32::from(format.zero_level), converter.limits);
            let [min, max] = [min, max].map(|x| (x / format.scale).clamp(lowest, lowest + 255.0));
            (converter.target, converter.limits) = (format, ClampRange { min, max });
            steps.divides = format.scale != 1.0 || !steps.is_sums || addend.is_some();
            (steps.target, steps.clamps) = (Storage::U8, false);
        }
        converter
    }

    /// Converts the `[source, addend, target]` matrices, as runs of `rows_per_run` rows.
    ///
    /// # Safety
    /// As for [`Conversion::run`]. If `rows_per_run` exceeds 1, the matrices are contiguous. If the source
    /// holds sums, a run is no longer than the parameters.
    pub unsafe fn convert(self, backend: Backend, operands: [TypedMatrix; 3], rows_per_run: usize) {
        // The common conversions have loops of their own, whose constant steps remove every branch.
        macro_rules! convert {
            ($steps:expr) => {
                // SAFETY: the steps are this converter's.
                with_simd!(backend, |simd| unsafe {
                    Self { steps: $steps, ..self }.convert_rows(simd, &operands, rows_per_run)
                })
            };
        }
        match self.steps {
            Steps::ENCODE => convert!(Steps::ENCODE),
            Steps::REQUANTIZE_SUMS => convert!(Steps::REQUANTIZE_SUMS),
            Steps::REQUANTIZE_FLOAT_SUMS => convert!(Steps::REQUANTIZE_FLOAT_SUMS),
            Steps::REQUANTIZE_BIASED_SUMS => convert!(Steps::REQUANTIZE_BIASED_SUMS),
            Steps::REQUANTIZE_BIASED_FLOAT_SUMS => convert!(Steps::REQUANTIZE_BIASED_FLOAT_SUMS),
            Steps::DEQUANTIZE_BIASED_SUMS => convert!(Steps::DEQUANTIZE_BIASED_SUMS),
            Steps::REQUANTIZE => convert!(Steps::REQUANTIZE),
            Steps::QUANTIZE => convert!(Steps::QUANTIZE),
            Steps::ADD => convert!(Steps::ADD),
            steps => convert!(steps),
        }
    }

    /// # Safety
    /// As for [`Self::convert`].
    #[inline(always)]
    unsafe fn convert_rows<S: Simd>(
        self,
        simd: S,
        operands: &[TypedMatrix; 3],
        rows_per_run: usize,
    ) {
        let [row_count, column_count] = operands[2].bytes.shape();
        let [source, addend, target] = operands;
        let mut runs = [Run::new(source), Run::new(addend), Run::new(target)];
        let steps =
            operands.map(|matrix| matrix.bytes.row_stride.wrapping_mul(rows_per_run as isize));
        let is_vectorized = operands.iter().all(TypedMatrix::has_contiguous_rows);
        let (mut remaining, run_len) = (row_count * column_count, rows_per_run * column_count);
        while remaining > 0 {
            let (len, mut index) = (run_len.min(remaining), 0);
            // SAFETY: each run has `len` elements, which are contiguous in the first two loops.
            unsafe {
                while is_vectorized && index + 4 * S::LANES <= len {
                    self.convert_vectors::<S, 4>(simd, runs, index, S::LANES);
                    index += 4 * S::LANES;
                }
                if index < len {
                    if is_vectorized && index + 2 * S::LANES <= len {
                        self.convert_vectors::<S, 2>(simd, runs, index, S::LANES);
                        index += 2 * S::LANES;
                    }
                    while index < len {
                        self.convert_vectors::<S, 1>(simd, runs, index, S::LANES.min(len - index));
                        index += S::LANES;
                    }
                }
            }
            runs =
                [runs[0].advance(steps[0]), runs[1].advance(steps[1]), runs[2].advance(steps[2])];
            remaining -= len;
        }
    }

    /// Converts `N` vectors from element `index` of the `[source, addend, target]` runs on.
    ///
    /// # Safety
    /// As for [`Run::load_lanes`] and [`Run::store`]. For sums, the vectors start inside the parameters.
    #[inline(always)]
    unsafe fn convert_vectors<S: Simd, const N: usize>(
        self,
        simd: S,
        [source, addend, target]: [Run; 3],
        index: usize,
        lane_count: usize,
    ) {
        let (steps, RunParameters { offsets, factors, biases }) = (self.steps, self.parameters);
        let at = |values: *const f32, v: usize| values.wrapping_add(index + v * S::LANES);
        let mut x = [simd.zero(); N];
        // SAFETY: the runs have these elements, and the parameters are padded by a vector.
        unsafe {
            let mut lanes = source.load_lanes::<S, N>(simd, steps.source, index, lane_count);
            if steps.is_sums {
                for v in 0..if steps.source == Storage::F32 { N } else { 0 } {
                    lanes[v] = simd.convert_to_int(simd.cast_to_float(lanes[v]));
                }
                for v in 0..N {
                    let offset = simd.cast_to_int(simd.load(at(offsets.as_ptr().cast(), v)));
                    lanes[v] = simd.add_int(lanes[v], offset);
                }
                if steps.target == Storage::I32 {
                    return target.store::<S, i32, N>(
                        index,
                        lane_count,
                        bytemuck::cast_slice(&lanes),
                    );
                }
                for v in 0..N {
                    x[v] = simd
                        .mul(simd.convert_to_float(lanes[v]), simd.load(at(factors.as_ptr(), v)));
                }
                for v in 0..if steps.has_real_bias { N } else { 0 } {
                    x[v] = simd.add(x[v], simd.load(at(biases.as_ptr(), v)));
                }
            } else {
                for v in 0..N {
                    x[v] = self.source.to_real(simd, steps.source, steps.scales_source, lanes[v]);
                }
            }
            if let Some(storage) = steps.addend {
                let lanes = addend.load_lanes::<S, N>(simd, storage, index, lane_count);
                for v in 0..N {
                    x[v] = simd.add(
                        x[v],
                        self.addend.to_real(simd, storage, storage != Storage::F32, lanes[v]),
                    );
                }
            }
            if steps.target == Storage::U8 {
                let bytes = self.quantize(simd, x);
                return target.store::<S, u8, N>(index, lane_count, bytemuck::bytes_of(&bytes));
            }
            for v in 0..if steps.clamps { N } else { 0 } {
                x[v] = simd.clamp(x[v], self.limits.min, self.limits.max);
            }
            target.store::<S, f32, N>(index, lane_count, bytemuck::cast_slice(&x));
        }
    }

    /// The bytes of up to four vectors.
    #[inline(always)]
    fn quantize<S: Simd, const N: usize>(self, simd: S, mut x: [S::Vector; N]) -> S::Vector {
        let ByteQuantization { scale, zero_level, sign_bit } = self.target;
        let ClampRange { min, max } = self.limits;
        for v in 0..if self.steps.divides { N } else { 0 } {
            if self.steps.source == Storage::F32
                || self.steps.is_sums
                || self.steps.addend.is_some()
            {
                x[v] = simd.select_equal(x[v], x[v], x[v], simd.zero());
            }
            x[v] = simd.div(x[v], simd.splat(scale));
        }
        let mut levels = [simd.splat_int(0); 4];
        for v in 0..N {
            let steps = simd.convert_to_int(simd.clamp(x[v], min, max));
            levels[v] = simd.add_int(steps, simd.splat_int(zero_level.into()));
        }
        let sign_bits = simd.splat_int(i32::from_ne_bytes([sign_bit; 4]));
        simd.xor(simd.cast_to_float(simd.pack_bytes(levels)), simd.cast_to_float(sign_bits))
    }
}
