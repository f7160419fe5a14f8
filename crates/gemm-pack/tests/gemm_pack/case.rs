//! One GEMM with all its options, and its f64 result.

use gemm_pack::{Gemm, Isa, Operand, PackedA, PackedB, Result};
use proptest::prelude::*;
use test_support::epilogue::{EpilogueCase, EpilogueReference};
use test_support::matrices::{GuardedMatrix, MatrixStorage};
use test_support::{assert_close, random, reference};

/// `[m, n, k]` with few rows, or with a very short side, and enough work for several threads.
pub fn thin_sizes() -> impl Strategy<Value = [usize; 3]> {
    prop_oneof![
        [1..20usize, 90..400usize, 60..300usize],
        [20..80usize, 90..200usize, 60..150usize],
        [1..4usize, 1..4usize, 1000..60_000usize],
        [1..4usize, 4..20usize, 1000..20_000usize],
        [4..20usize, 1..4usize, 1000..20_000usize],
        [200..3000usize, 1..9usize, 1..60usize],
        [1..4usize, 200..3000usize, 1..60usize],
    ]
}

#[derive(Clone, Debug)]
pub struct Case {
    /// `[m, n, k]`.
    pub sizes: [usize; 3],
    pub alpha: f32,
    pub beta: f32,
    pub epilogue: EpilogueCase,
    pub has_row_bias: bool,
    /// The layouts of A, B, C and the residual.
    pub storages: [MatrixStorage; 4],
    pub is_a_packed: bool,
    pub is_b_packed: bool,
}

impl Case {
    /// `c = a · b` on row-major matrices.
    pub fn row_major(sizes: [usize; 3]) -> Self {
        Self {
            sizes,
            alpha: 1.0,
            beta: 0.0,
            epilogue: EpilogueCase::NONE,
            has_row_bias: false,
            storages: [MatrixStorage::ROW_MAJOR; 4],
            is_a_packed: false,
            is_b_packed: false,
        }
    }

    pub fn any(sizes: impl Strategy<Value = [usize; 3]>) -> impl Strategy<Value = Self> {
        let alpha = prop_oneof![6 => Just(1.0), 1 => Just(0.0), 3 => -2.0..2.0f32];
        let beta = prop_oneof![4 => Just(0.0), 1 => Just(1.0), 1 => Just(-1.0), 2 => -2.0..2.0f32];
        let epilogue = prop_oneof![Just(EpilogueCase::NONE), EpilogueCase::any()];
        let storages = prop_oneof![
            1 => Just([MatrixStorage::ROW_MAJOR; 4]),
            3 => prop::array::uniform4(MatrixStorage::any()),
        ];
        let flags = [0.15, 0.1, 0.3].map(prop::bool::weighted);
        (sizes, alpha, beta, epilogue, storages, flags).prop_map(
            |(sizes, alpha, beta, epilogue, storages, [has_row_bias, is_a_packed, is_b_packed])| {
                Self {
                    sizes,
                    alpha,
                    beta,
                    epilogue,
                    has_row_bias,
                    storages,
                    is_a_packed,
                    is_b_packed,
                }
            },
        )
    }

    /// The same case with only alpha and beta in its epilogue.
    pub fn without_epilogue(self) -> Self {
        Self { epilogue: EpilogueCase::NONE, has_row_bias: false, ..self }
    }

    /// The same case as `sgemm` would run it.
    pub fn into_sgemm(self) -> Self {
        Self { is_a_packed: false, is_b_packed: false, ..self.without_epilogue() }
    }

    /// Generates the data. C holds NaN unless the GEMM must read it.
    pub fn generate_problem(self) -> Problem {
        let [m, n, k] = self.sizes;
        let epilogue = self.epilogue.generate_reference(n);
        let is_c_read = self.beta != 0.0 || epilogue.reads_output();
        let c = if is_c_read { random(m * n, 3) } else { vec![f32::NAN; m * n] };
        let residual = if epilogue.reads_output() { c.clone() } else { random(m * n, 4) };
        let (a, b, row_bias) = (random(m * k, 1), random(k * n, 2), random(m, 5));
        Problem { a, b, c, residual, row_bias, epilogue, case: self }
    }
}

/// A case with its row-major data.
pub struct Problem {
    pub case: Case,
    pub a: Vec<f32>,
    pub b: Vec<f32>,
    pub c: Vec<f32>,
    residual: Vec<f32>,
    row_bias: Vec<f32>,
    epilogue: EpilogueReference,
}

impl Problem {
    /// A, B, C and the residual in guarded memory.
    pub fn store_matrices(&self) -> [GuardedMatrix; 4] {
        let [m, n, k] = self.case.sizes;
        let operands =
            [(&self.a, [m, k]), (&self.b, [k, n]), (&self.c, [m, n]), (&self.residual, [m, n])];
        std::array::from_fn(|i| {
            GuardedMatrix::new(operands[i].0, operands[i].1, self.case.storages[i])
        })
    }

    /// Prepares the operands, passes the GEMM call to `caller`, and returns C.
    pub fn run_with(
        &self,
        isa: Isa,
        caller: impl FnOnce(&mut (dyn FnMut() -> Result<()> + Send)) -> Result<()>,
    ) -> Vec<f32> {
        let Case { alpha, beta, .. } = self.case;
        let [a, b, mut c, residual] = self.store_matrices();
        let packed_a = self.case.is_a_packed.then(|| PackedA::new(a.view()).unwrap());
        let packed_b = self.case.is_b_packed.then(|| PackedB::new(b.view(), isa).unwrap());
        let a = packed_a.as_ref().map_or(a.view(), PackedA::view);
        let b = packed_b.as_ref().map_or(Operand::from(b.view()), Operand::from);
        let mut gemm =
            Gemm::new().isa(isa).alpha(alpha).beta(beta).activation(&self.epilogue.activation);
        if let Some(bias) = &self.epilogue.bias {
            gemm = gemm.bias(bias);
        }
        if self.case.has_row_bias {
            gemm = gemm.row_bias(&self.row_bias);
        }
        if let Some(residual) = self.epilogue.residual(residual.view()) {
            gemm = gemm.residual(residual);
        }
        caller(&mut || gemm.run(a, b, c.view_mut())).unwrap();
        c.into_values()
    }

    pub fn run(&self, isa: Isa) -> Vec<f32> {
        self.run_with(isa, |call| call())
    }

    /// Each element of C, and its tolerance.
    pub fn compute_expected(&self) -> Vec<(f64, f64)> {
        let Case { sizes: sizes @ [_, n, _], alpha, beta, .. } = self.case;
        let sums = reference::gemm(&self.a, &self.b, sizes).into_iter().enumerate();
        sums.map(|(index, sum)| {
            let (mut sum, column) = (sum.times(alpha.into()), index % n);
            if beta != 0.0 {
                sum = sum.plus(f64::from(beta) * f64::from(self.c[index]));
            }
            if self.case.has_row_bias {
                sum = sum.plus(self.row_bias[index / n].into());
            }
            let sum = self.epilogue.add_bias(sum, column);
            self.epilogue.compute_expected(sum, 0.0, column, self.residual[index])
        })
        .collect()
    }

    /// Compares every instruction set with f64.
    pub fn assert_matches_f64(&self) {
        let expected = self.compute_expected();
        for isa in Isa::available() {
            assert_close(&self.run(isa), expected.iter().copied(), (isa, &self.case));
        }
    }
}
