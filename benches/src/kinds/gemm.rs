//! `gemm m= n= k=`: a GEMM with unpacked operands.

use super::{Problem, Workload};
use crate::accuracy::{Accuracy, Reference};
use crate::data::{copy_aligned, create_nan_output, product, random, unravel};
use crate::keys::Keys;
use anyhow::Result;
use gemm_pack::{Gemm, Isa, MatMut, MatRef};
use test_support::reference::Sum;
use tilework_core::memory::Buffer;

#[derive(Clone, Copy)]
struct GemmCase {
    m: usize,
    n: usize,
    k: usize,
    /// Whether A is column-major.
    ta: bool,
    /// Whether B is column-major.
    tb: bool,
}

pub(super) fn parse(keys: &mut Keys) -> Result<Box<dyn Problem>> {
    let (m, n, k) = (keys.parse_size("m")?, keys.parse_size("n")?, keys.parse_size("k")?);
    Ok(Box::new(GemmCase { m, n, k, ta: keys.parse_flag("ta")?, tb: keys.parse_flag("tb")? }))
}

impl Problem for GemmCase {
    fn estimate_bytes(&self) -> f64 {
        let Self { m, n, k, .. } = *self;
        8.0 * (product(&[m, k]) + product(&[k, n]) + product(&[m, n]))
    }

    fn count_operations(&self) -> f64 {
        product(&[2, self.m, self.n, self.k])
    }

    fn build(&self, isa: Isa) -> Result<Box<dyn Workload>> {
        let Self { m, n, k, .. } = *self;
        let [a, b, c] =
            [random(m * k, 1), random(k * n, 2), create_nan_output(m * n)].map(copy_aligned);
        Ok(Box::new(Operands { case: *self, isa, a: a?, b: b?, c: c? }))
    }
}

struct Operands {
    case: GemmCase,
    isa: Isa,
    a: Buffer,
    b: Buffer,
    c: Buffer,
}

impl Workload for Operands {
    fn call(&mut self) -> Result<()> {
        let GemmCase { m, n, k, ta, tb } = self.case;
        let view = |values, shape, is_col_major| match is_col_major {
            false => MatRef::row_major(values, shape),
            true => MatRef::col_major(values, shape),
        };
        let (a, b) = (view(&self.a, [m, k], ta)?, view(&self.b, [k, n], tb)?);
        Ok(Gemm::new().isa(self.isa).run(a, b, MatMut::row_major(&mut self.c, [m, n])?)?)
    }

    fn algorithm(&self) -> String {
        "sgemm".into()
    }

    fn measure_accuracy(&self) -> Option<Accuracy> {
        let GemmCase { m, n, k, ta, tb } = self.case;
        Some(Accuracy::from_samples(&self.c, |index| {
            let [i, j] = unravel(index, [m, n]);
            let a = (0..k).map(|p| self.a[if ta { p * m + i } else { i * k + p }]);
            let b = (0..k).map(|p| self.b[if tb { j * k + p } else { p * n + j }]);
            Reference::from_sum(Sum::of(a.zip(b)))
        }))
    }
}
