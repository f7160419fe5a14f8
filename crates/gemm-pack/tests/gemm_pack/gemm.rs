//! Every option of a GEMM, on every instruction set, with each operand beside a guard page.

use crate::case::{Case, thin_sizes};
use gemm_pack::{Gemm, Isa, MatMut, MatRef, PackedB, Result, sgemm};
use proptest::prelude::*;
use test_support::matrices::{large_sizes, small_sizes};
use test_support::{assert_close, create_config, random};

proptest! {
    #![proptest_config(create_config(2000))]

    #[test]
    fn small_gemms_match_f64(case in Case::any(small_sizes())) {
        case.generate_problem().assert_matches_f64();
    }

    #[test]
    fn tiny_gemms_and_short_reductions_match_f64(
        case in Case::any(prop_oneof![
            [1..10usize, 1..20usize, 1..20usize],
            [1..10usize, 1..5usize, 16..400usize],
            [1..60usize, 1..60usize, 1..10usize],
        ]),
    ) {
        case.into_sgemm().generate_problem().assert_matches_f64();
    }
}

proptest! {
    #![proptest_config(create_config(100))]

    #[test]
    fn thin_gemms_match_f64(case in Case::any(thin_sizes())) {
        case.clone().into_sgemm().generate_problem().assert_matches_f64();
        case.generate_problem().assert_matches_f64();
    }

    #[test]
    fn large_gemms_match_f64(case in Case::any(large_sizes())) {
        case.generate_problem().assert_matches_f64();
    }
}

#[test]
fn every_edge_size_matches_f64() {
    let step = if test_support::is_reduced_effort() { 7 } else { 1 };
    for [m, n] in test_support::reference::indices([13, 130]).step_by(step) {
        for is_b_packed in [false, true] {
            let case = Case { is_b_packed, ..Case::row_major([m + 1, n + 1, 5]) };
            case.generate_problem().assert_matches_f64();
        }
    }
}

#[test]
fn sgemm_computes_a_known_product() -> Result<()> {
    let a = MatRef::row_major(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0], [2, 3])?;
    let mut c = [1.0, 0.0, 2.0, 0.0];
    sgemm(2.0, a, a.t(), -1.0, MatMut::col_major(&mut c, [2, 2])?)?;
    assert_eq!(c, [27.0, 64.0, 62.0, 154.0]);
    Ok(())
}

#[test]
fn a_zero_stride_broadcasts_a_row_or_a_column() -> Result<()> {
    let sizes @ [m, n, k] = [19, 70, 45];
    let (row, column) = (random(k, 1), random(k, 2));
    let mut problem = Case::row_major(sizes).generate_problem();
    (problem.a, problem.b) = (row.repeat(m), column.iter().flat_map(|&x| vec![x; n]).collect());
    let a = MatRef::strided(&row, [m, k], [0, 1])?;
    let b = MatRef::strided(&column, [k, n], [1, 0])?;
    for isa in Isa::available() {
        let (mut unpacked, mut packed) = (vec![0.0; m * n], vec![0.0; m * n]);
        Gemm::new().isa(isa).run(a, b, MatMut::row_major(&mut unpacked, [m, n])?)?;
        Gemm::new().run(a, &PackedB::new(b, isa)?, MatMut::row_major(&mut packed, [m, n])?)?;
        assert_close(&unpacked, problem.compute_expected(), isa);
        assert_close(&packed, problem.compute_expected(), isa);
    }
    Ok(())
}
