//! Invalid arguments get an error that names them, never a panic, and leave the output unmodified.

use gemm_pack::{Activation, Error, Gemm, Isa, MatMut, MatRef, PackedA, PackedB, Residual, Result};
use proptest::prelude::*;
use std::assert_matches;
use std::collections::HashSet;
use test_support::reference::indices;
use test_support::{
    Guard, Guarded, assert_error_names_argument, boundary_size, boundary_stride, create_config,
    fuzz_arguments,
};

/// The arguments of a view's constructor, which may be inconsistent.
#[derive(Clone, Copy, Debug)]
struct FuzzArgs {
    /// Replacements for the sides of the required shape.
    shape: [Option<usize>; 2],
    strides: Option<[isize; 2]>,
    len: Option<usize>,
    guard: Guard,
}

impl FuzzArgs {
    fn any() -> impl Strategy<Value = Self> {
        let shape = prop::array::uniform2(prop::option::weighted(0.05, boundary_size()));
        let strides = prop::option::weighted(0.3, [boundary_stride(), boundary_stride()]);
        let (len, guard) =
            (prop::option::weighted(0.1, 0..30usize), prop::sample::select(&Guard::BOTH[..]));
        (shape, strides, len, guard).prop_map(|(shape, strides, len, guard)| Self {
            shape,
            strides,
            len,
            guard,
        })
    }

    fn shape(self, required: [usize; 2]) -> [usize; 2] {
        [0, 1].map(|axis| self.shape[axis].unwrap_or(required[axis]))
    }

    fn allocate(self, required: [usize; 2]) -> Guarded {
        let [rows, columns] = self.shape(required);
        let len = if self.strides.is_some() { 30 } else { rows.wrapping_mul(columns).min(30) };
        Guarded::new(&vec![7.0; self.len.unwrap_or(len)], self.guard)
    }

    fn view(self, data: &[f32], required: [usize; 2]) -> Result<MatRef<'_>> {
        match self.strides {
            Some(strides) => MatRef::strided(data, self.shape(required), strides),
            None => MatRef::row_major(data, self.shape(required)),
        }
    }

    fn view_mut(self, data: &mut [f32], required: [usize; 2]) -> Result<MatMut<'_>> {
        match self.strides {
            Some(strides) => MatMut::strided(data, self.shape(required), strides),
            None => MatMut::col_major(data, self.shape(required)),
        }
    }
}

#[test]
fn arbitrary_arguments_never_panic() {
    let isas = vec![Isa::Portable, Isa::Avx2, Isa::Avx512, Isa::Neon, Isa::best()];
    let strategy = (
        [boundary_size(), boundary_size(), boundary_size()],
        prop::array::uniform4(FuzzArgs::any()),
        any::<[u32; 2]>(),
        (prop::option::of(0..5usize), prop::option::weighted(0.2, 0..5usize)),
        any::<[bool; 4]>(),
        prop::sample::select(isas),
    );
    fuzz_arguments(10_000, 0.02, strategy, |([m, n, k], views, scalars, lens, flags, isa)| {
        let ([a, b, c, residual], [alpha, beta]) = (views, scalars.map(f32::from_bits));
        let ((bias_len, slope_count), [packs_a, packs_b, has_residual, is_batch]) = (lens, flags);
        let (a_data, b_data) = (a.allocate([m, k]), b.allocate([k, n]));
        let (mut c_data, residual_data) = (c.allocate([m, n]), residual.allocate([m, n]));
        let bias = bias_len.map(|len| vec![1.0; len]);
        let activation = slope_count
            .map_or(Activation::Relu, |len| Activation::Prelu { slopes: vec![0.5; len] });
        let mut run_gemm = || -> Result<bool> {
            let (a, b) = (a.view(&a_data, [m, k])?, b.view(&b_data, [k, n])?);
            let packed_a = packs_a.then(|| PackedA::new(a)).transpose()?;
            let packed_b = packs_b.then(|| PackedB::new(b, isa)).transpose()?;
            let c = c.view_mut(&mut c_data, [m, n])?;
            let mut gemm = Gemm::new().isa(isa).alpha(alpha).beta(beta);
            if let Some(bias) = &bias {
                gemm = gemm.bias(bias).activation(&activation);
            }
            if has_residual {
                gemm = gemm.residual(Residual::After(residual.view(&residual_data, [m, n])?));
            }
            // Zero strides can describe a valid reduction that would take years.
            let has_output = !c.shape().contains(&0);
            if a.shape()[1] > 30 && has_output {
                gemm = gemm.alpha(0.0);
            }
            let a = packed_a.as_ref().map_or(a, PackedA::view);
            let b = packed_b.as_ref().map_or(gemm_pack::Operand::from(b), Into::into);
            if is_batch {
                gemm.run_batch(&mut [(a, b, c)])?
            } else {
                gemm.run(a, b, c)?
            };
            Ok(has_output)
        };
        let result = run_gemm();
        assert!(result.is_ok() || c_data.iter().all(|&c| c == 7.0));
        result == Ok(true)
    });
}

proptest! {
    #![proptest_config(create_config(10_000))]

    #[test]
    fn an_output_is_rejected_exactly_when_elements_overlap(
        shape in [1..7usize, 1..7usize],
        strides in [-9..10isize, -9..10isize],
    ) {
        let offset = |[i, j]: [usize; 2]| i as isize * strides[0] + j as isize * strides[1];
        let distinct = indices(shape).map(offset).collect::<HashSet<_>>().len() == shape[0] * shape[1];
        prop_assert_eq!(MatMut::strided(&mut [0.0; 200], shape, strides).is_ok(), distinct);
    }
}

#[test]
fn errors_name_the_argument() -> Result<()> {
    let (ones, mut c) = ([1.0; 6], [7.0; 4]);
    let (wide, tall) = (MatRef::row_major(&ones, [2, 3])?, MatRef::row_major(&ones, [3, 2])?);
    let unsupported_isa = if Isa::Neon.is_available() { Isa::Avx2 } else { Isa::Neon };
    let (slopes, clamp) =
        (Activation::Prelu { slopes: vec![0.5] }, Activation::Clamp { min: 1.0, max: 0.0 });
    let invalid_calls = [
        (Gemm::new(), wide, wide, "b"),
        (Gemm::new(), tall, wide, "c"),
        (Gemm::new().bias(&ones), wide, tall, "bias"),
        (Gemm::new().row_bias(&ones), wide, tall, "row_bias"),
        (Gemm::new().residual(Residual::Before(wide)), wide, tall, "residual"),
        (Gemm::new().activation(&slopes), wide, tall, "slopes"),
        (Gemm::new().activation(&clamp), wide, tall, "activation"),
        (Gemm::new().isa(unsupported_isa), wide, tall, "isa"),
    ];
    for (gemm, a, b, argument) in invalid_calls {
        assert_error_names_argument(gemm.run(a, b, MatMut::row_major(&mut c, [2, 2])?), argument);
        assert_eq!(c, [7.0; 4]);
    }
    assert_error_names_argument("sse".parse::<Isa>(), "isa");
    Ok(())
}

#[test]
fn an_invalid_product_stops_its_whole_batch() -> Result<()> {
    let (a, mut valid, mut invalid) = (MatRef::row_major(&[1.0; 4], [2, 2])?, [7.0; 4], [7.0; 2]);
    let outputs =
        [MatMut::row_major(&mut valid, [2, 2])?, MatMut::row_major(&mut invalid, [1, 2])?];
    assert_error_names_argument(Gemm::new().run_batch(&mut outputs.map(|c| (a, a, c))), "c");
    assert_eq!(valid, [7.0; 4]);
    Ok(())
}

#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "needs 64-bit sizes")]
fn sizes_that_overflow_or_cannot_be_allocated_are_errors() -> Result<()> {
    let root = 1 << (usize::BITS / 2);
    assert_matches!(MatRef::<f32>::row_major(&[], [root, root]), Err(Error::Overflow { .. }));
    let huge = MatRef::strided(&[1.0], [root / 4, root / 4], [0, 0])?;
    assert_matches!(PackedB::new(huge, Isa::best()), Err(Error::OutOfMemory { .. }));
    assert_matches!(PackedA::new(huge), Err(Error::OutOfMemory { .. }));
    Ok(())
}
