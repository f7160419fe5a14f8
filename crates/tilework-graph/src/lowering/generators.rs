//! Operators that create values: ranges, triangular masks and random numbers.

use super::emit::Lowering;
use super::view::View;
use crate::program::Kernel;
use crate::tensor::DataType;
use tilework_core::{Error, Result};
use tilework_ops::{Binary, MAX_RANK};

impl Lowering {
    pub(super) fn generate_range(&mut self, [start, limit, delta]: [View; 3]) -> Result<View> {
        let zero_delta_error = || Error::invalid("delta", "a finite, non-zero step", "0 or NaN");
        if start.data_type != DataType::F32 {
            let first: i64 = self.read_scalar("start", start)?;
            let distance = i128::from(self.read_scalar::<i64>("limit", limit)?) - i128::from(first);
            let step: i64 = Some(self.read_scalar("delta", delta)?)
                .filter(|&step| step != 0)
                .ok_or_else(zero_delta_error)?;
            let distance = (distance * i128::from(step.signum())).max(0) as u64;
            let len = usize::try_from(distance.div_ceil(step.unsigned_abs())).unwrap_or(usize::MAX);
            let range = self.generate_integers(first, step, len)?;
            return self.cast(range, start.data_type);
        }
        let (first, end): (f32, f32) =
            (self.read_scalar("start", start)?, self.read_scalar("limit", limit)?);
        let step: f32 = Some(self.read_scalar("delta", delta)?)
            .filter(|step: &f32| step.abs() > 0.0)
            .ok_or_else(zero_delta_error)?;
        let len = ((f64::from(end) - f64::from(first)) / f64::from(step)).ceil() as usize;
        let kernel = Kernel::other("Range", move |operands| {
            let elements = operands.output::<f32>(0).iter_mut().enumerate();
            elements.for_each(|(index, element)| *element = first + index as f32 * step);
            Ok(())
        });
        let output = self.declare_output(DataType::F32, &[len], &[])?;
        self.emit(kernel, &[], output)
    }

    pub(super) fn generate_integers(&mut self, first: i64, step: i64, len: usize) -> Result<View> {
        let kernel = Kernel::other("Range", move |operands| {
            for (index, element) in (0_i64..).zip(operands.output::<i64>(0)) {
                *element = first.wrapping_add(index.wrapping_mul(step));
            }
            Ok(())
        });
        let output = self.declare_output(DataType::I64, &[len], &[])?;
        self.emit(kernel, &[], output)
    }

    pub(super) fn keep_triangle(
        &mut self,
        x: View,
        diagonal: Option<View>,
        is_upper: bool,
    ) -> Result<View> {
        x.check_rank("input", 2..=MAX_RANK)?;
        let (row_count, column_count) = (x.shape[x.rank() - 2], x.shape[x.rank() - 1]);
        let diagonal = diagonal.map_or(Ok(0_i64), |diagonal| self.read_scalar("k", diagonal))?;
        let rows = self.generate_integers(
            diagonal.clamp(-(row_count as i64), column_count as i64),
            1,
            row_count,
        )?;
        let (rows, columns) =
            (self.reshape(rows, &[row_count, 1])?, self.generate_integers(0, 1, column_count)?);
        let comparison = if is_upper { Binary::GreaterOrEqual } else { Binary::LessOrEqual };
        let (is_kept, zero) =
            (self.binary(comparison, columns, rows)?, self.declare_scalar(0_i64)?);
        let zero = self.cast(zero, x.data_type)?;
        self.select(is_kept, x, zero)
    }

    pub(super) fn generate_normal(
        &mut self,
        shape: &[usize],
        mean: f32,
        scale: f32,
        seed: Option<u64>,
    ) -> Result<View> {
        // The Box-Muller transform gives two values for each pair of uniform ones.
        let kernel = Kernel::other("RandomNormal", move |operands| {
            let mut generator = seed.map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed);
            for pair in operands.output::<f32>(0).chunks_mut(2) {
                let radius = scale * (-2.0 * (1.0 - generator.f32()).ln()).sqrt();
                let (sine, cosine) = (std::f32::consts::TAU * generator.f32()).sin_cos();
                pair.iter_mut()
                    .zip([sine, cosine])
                    .for_each(|(value, factor)| *value = mean + radius * factor);
            }
            Ok(())
        });
        let output = self.declare_output(DataType::F32, shape, &[])?;
        self.push_step(kernel, Vec::new(), vec![output.access()], output.shape);
        Ok(output)
    }
}
