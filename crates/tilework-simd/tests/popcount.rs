//! `Popcount` against `u32::count_ones`, on every instruction set that implements it.

use bytemuck::{Zeroable, bytes_of, cast_slice, pod_read_unaligned};
use proptest::prelude::*;
use test_support::create_config;
use tilework_simd::{Backend, CountVector, MAX_LANES, Popcount};

type Lanes = [u32; MAX_LANES];

/// Accumulates `a ^ b` as many times as the counters allow, and widens them onto `total`.
fn check_popcount<P: Popcount>(token: P, [a, b, total]: [Lanes; 3]) {
    let load = |lanes: Lanes| pod_read_unaligned(&bytes_of(&lanes)[..size_of::<CountVector<P>>()]);
    let step_count = P::MAX_STEPS.unwrap_or(1000);
    let actual = token.with_popcount_features(|| {
        let counters = (0..step_count).fold(Zeroable::zeroed(), |counters, _| {
            token.accumulate_popcount(counters, load(a), load(b))
        });
        token.widen_counters(load(total), counters)
    });
    for (lane, &actual) in cast_slice::<_, u32>(&[actual]).iter().enumerate() {
        let distance = (a[lane] ^ b[lane]).count_ones();
        assert_eq!(actual, total[lane].wrapping_add(step_count as u32 * distance), "lane {lane}");
    }
}

proptest! {
    #![proptest_config(create_config(200))]

    #[test]
    fn counters_sum_hamming_distances_without_overflow(
        operands in prop::array::uniform(prop::array::uniform(prop_oneof![Just(0), Just(u32::MAX), any::<u32>()])),
    ) {
        for backend in Backend::available() {
            match backend {
                Backend::Portable(token) => check_popcount(token, operands),
                #[cfg(target_arch = "wasm32")]
                Backend::Simd128(token) => check_popcount(token, operands),
                #[cfg(target_arch = "aarch64")]
                Backend::Neon(token) => check_popcount(token, operands),
                #[cfg(target_arch = "x86_64")]
                Backend::Avx2(_) => {}
                #[cfg(target_arch = "x86_64")]
                Backend::Avx512(_) => {
                    if let Some(token) = tilework_simd::Avx512Popcount::try_new() {
                        check_popcount(token, operands);
                    }
                }
            }
        }
    }
}
