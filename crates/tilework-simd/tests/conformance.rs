//! Every `Simd` operation against its scalar definition, on every instruction set.

use bytemuck::cast;
use proptest::prelude::*;
use test_support::{Guard, Guarded, create_config};
use tilework_simd::{
    Backend, Isa, MAX_LANES, Rounding, Simd, fence_streaming_stores, lanes_mut, match_backend,
};

type Lanes = [f32; MAX_LANES];

/// Values of every class: normal, subnormal, zero, infinite and NaN, of both signs.
fn any_lanes() -> impl Strategy<Value = Lanes> {
    prop::array::uniform(prop_oneof![-4.0..4.0f32, prop::num::f32::ANY])
}

/// Asserts that each lane has the bits of `expected(lane)`, or that both are NaN.
#[track_caller]
fn assert_lanes<V: bytemuck::Pod>(name: &str, mut actual: V, expected: impl Fn(usize) -> f32) {
    let lanes = lanes_mut(&mut actual);
    for (lane, &actual) in lanes.iter().enumerate() {
        let expected = expected(lane);
        assert!(
            actual.to_bits() == expected.to_bits() || (actual.is_nan() && expected.is_nan()),
            "{name}: lane {lane} of {} is {actual:e}, expected {expected:e}",
            lanes.len(),
        );
    }
}

/// Asserts that each lane has exactly the bits `expected(lane)`.
#[track_caller]
fn assert_bits<V: bytemuck::Pod>(name: &str, mut actual: V, expected: impl Fn(usize) -> u32) {
    let actual: Vec<_> = lanes_mut(&mut actual).iter().map(|lane| lane.to_bits()).collect();
    assert_eq!(actual, Vec::from_iter((0..actual.len()).map(expected)), "{name}");
}

fn check_arithmetic<S: Simd>(simd: S, is_fused: bool, [a, b, c]: [Lanes; 3]) {
    let (x, y, z) = (simd.read(&a), simd.read(&b), simd.read(&c));
    let mul_add = |i: usize| if is_fused { a[i].mul_add(b[i], c[i]) } else { a[i] * b[i] + c[i] };
    assert_lanes("zero", simd.zero(), |_| 0.0);
    assert_lanes("splat", simd.splat(a[0]), |_| a[0]);
    assert_lanes("add", simd.add(x, y), |i| a[i] + b[i]);
    assert_lanes("sub", simd.sub(x, y), |i| a[i] - b[i]);
    assert_lanes("mul", simd.mul(x, y), |i| a[i] * b[i]);
    assert_lanes("div", simd.div(x, y), |i| a[i] / b[i]);
    assert_lanes("mul_add", simd.mul_add(x, y, z), mul_add);
    assert_lanes("accumulate", simd.accumulate(z, x, y), mul_add);
    assert_lanes("abs", simd.abs(x), |i| a[i].abs());
    assert_lanes("clamp", simd.clamp(x, -0.5, 1.5), |i| a[i].clamp(-0.5, 1.5));
    assert_lanes("select_less", simd.select_less(x, y, z, x), |i| {
        if a[i] < b[i] { c[i] } else { a[i] }
    });
    assert_lanes("select_equal", simd.select_equal(x, simd.abs(x), y, z), |i| {
        if a[i] == a[i].abs() { b[i] } else { c[i] }
    });
    assert_lanes("sqrt", simd.sqrt(x), |i| a[i].sqrt());
    // Multiples of one half include the ties.
    for values in [a, a.map(|value| (2.0 * value).trunc() / 2.0)] {
        let round = |rounding| simd.round(simd.read(&values), rounding);
        assert_lanes("nearest", round(Rounding::NearestEven), |i| values[i].round_ties_even());
        assert_lanes("down", round(Rounding::Down), |i| values[i].floor());
        assert_lanes("up", round(Rounding::Up), |i| values[i].ceil());
        assert_lanes("toward zero", round(Rounding::TowardZero), |i| values[i].trunc());
    }
    for count in (0..=MAX_LANES).chain([usize::MAX]) {
        let expected = |i: usize| if i < count { a[i] } else { b[i] };
        assert_lanes("select_first", simd.select_first(count, x, y), expected);
    }
    let or_nan = |i: usize, result: f32| {
        if a[i].is_nan() || b[i].is_nan() { f32::NAN } else { result + 0.0 }
    };
    let [min, max] = [simd.min_or_nan(x, y), simd.max_or_nan(x, y)];
    assert_lanes("min_or_nan", simd.add(min, simd.zero()), |i| or_nan(i, a[i].min(b[i])));
    assert_lanes("max_or_nan", simd.add(max, simd.zero()), |i| or_nan(i, a[i].max(b[i])));

    // A NaN in the first operand, and the sign of a zero result, are unspecified.
    let a = a.map(|value| if value.is_nan() { 1.0 } else { value });
    let (x, zero) = (simd.read(&a), simd.zero());
    let propagate = |i: usize, result: f32| if b[i].is_nan() { b[i] } else { result + 0.0 };
    assert_lanes("min", simd.add(simd.min(x, y), zero), |i| propagate(i, a[i].min(b[i])));
    assert_lanes("max", simd.add(simd.max(x, y), zero), |i| propagate(i, a[i].max(b[i])));
}

fn check_integers<S: Simd>(simd: S, [a, b]: [[u32; MAX_LANES]; 2], shift: u32) {
    let (x, y) = (simd.read(&a.map(f32::from_bits)), simd.read(&b.map(f32::from_bits)));
    assert_bits("and", simd.and(x, y), |i| a[i] & b[i]);
    assert_bits("or", simd.or(x, y), |i| a[i] | b[i]);
    assert_bits("xor", simd.xor(x, y), |i| a[i] ^ b[i]);
    assert_bits("shift_left", simd.shift_left(x, shift), |i| a[i] << shift);
    assert_bits("max_bits", simd.max_bits(x, y), |i| a[i].max(b[i]));
    assert_eq!(simd.sign_mask(x), (0..S::LANES).map(|i| a[i] >> 31 << i).sum::<u32>());

    let (x, y) = (simd.cast_to_int(x), simd.cast_to_int(y));
    assert_bits("cast_to_float", simd.cast_to_float(x), |i| a[i]);
    assert_bits("splat_int", simd.splat_int(a[0].cast_signed()), |_| a[0]);
    assert_bits("add_int", simd.add_int(x, y), |i| a[i].wrapping_add(b[i]));
    assert_bits("sub_int", simd.sub_int(x, y), |i| a[i].wrapping_sub(b[i]));
    assert_bits("mul_int", simd.mul_int(x, y), |i| a[i].wrapping_mul(b[i]));
    assert_bits("shift_right_int", simd.shift_right_int(x, shift), |i| {
        (a[i] as i32 >> shift) as u32
    });
    assert_lanes("convert_to_float", simd.convert_to_float(x), |i| a[i].cast_signed() as f32);
    // Multiples of one half include the ties.
    let halves = a.map(|bits| f32::from(bits as i16) / 2.0);
    let rounded = simd.convert_to_int(simd.read(&halves));
    assert_bits("convert_to_int", rounded, |i| halves[i].round_ties_even() as i32 as u32);
}

fn check_narrow_integers<S: Simd>(simd: S, [a, b]: [[u32; MAX_LANES]; 2]) {
    let read = |lanes: [u32; MAX_LANES]| simd.cast_to_int(simd.read(&lanes.map(f32::from_bits)));
    let (x, y, first) = (read(a), read(b), read([a[0]; MAX_LANES]));
    let to_pair = cast::<u32, [i16; 2]>;
    let zip_pairs = |i: usize, f: fn(i16, i16) -> i16| {
        cast([0, 1].map(|half| f(to_pair(a[i])[half], to_pair(b[i])[half])))
    };
    assert_bits("add_pairs", simd.add_pairs(x, y), |i| zip_pairs(i, i16::wrapping_add));
    assert_bits("sub_pairs", simd.sub_pairs(x, y), |i| zip_pairs(i, i16::wrapping_sub));
    assert_bits("mul_pairs", simd.mul_pairs(x, y), |i| zip_pairs(i, i16::wrapping_mul));
    let dot_pairs = |i: usize| {
        let terms = to_pair(a[0]).into_iter().zip(to_pair(b[i]));
        terms.fold(a[i], |sum, (a, b)| sum.wrapping_add_signed(i32::from(a) * i32::from(b)))
    };
    assert_bits("accumulate_pairs", simd.accumulate_pairs([y, x], first, [x, y])[1], dot_pairs);
    if simd.has_dot_product() {
        // SAFETY: the CPU has the instructions.
        let (pairs, quads) = unsafe { (simd.dot_pairs(x, first, y), simd.dot_quads(y, x, y)) };
        assert_bits("dot_pairs", pairs, dot_pairs);
        let widen =
            |byte: u8| if S::HAS_SIGNED_QUADS { i32::from(byte as i8) } else { byte.into() };
        assert_bits("dot_quads", quads, |i| {
            let terms = a[i].to_ne_bytes().into_iter().zip(b[i].to_ne_bytes());
            terms.fold(b[i], |sum, (a, b)| sum.wrapping_add_signed(widen(a) * i32::from(b as i8)))
        });
    }

    let bytes: [u8; 4 * MAX_LANES] = cast(a);
    let vectors = [0, 1, 2, 3]
        .map(|v| read(std::array::from_fn(|i| bytes[(v * S::LANES + i) % bytes.len()].into())));
    assert_bits("pack_bytes", simd.pack_bytes(vectors), |i| a[i]);
    let [one, two] = [1, 2].map(|count| Guarded::new(&bytes[..count * S::LANES], Guard::After));
    // SAFETY: each buffer has the bytes that its loads read.
    unsafe {
        assert_bits("load_u8", simd.load_u8(one.as_ptr()), |i| bytes[i].into());
        assert_bits("load_i8", simd.load_i8(one.as_ptr().cast()), |i| bytes[i] as i8 as u32);
        let pairs = simd.load_i8_pairs(two.as_ptr().cast());
        assert_bits("load_i8_pairs", pairs, |i| {
            cast([0, 1].map(|half| i16::from(bytes[2 * i + half] as i8)))
        });
    }
}

fn check_shuffles<S: Simd>(simd: S, rows: [Lanes; 4], indices: [u32; MAX_LANES]) {
    let (a, vectors) = (rows[0], rows.map(|row| simd.read(&row)));
    let indices = indices.map(|index| index % S::LANES as u32);
    assert_lanes("permute", simd.permute(vectors[0], &indices), |i| a[indices[i] as usize]);
    for mask in 0..=MAX_LANES {
        let expected = |i: usize| a[if mask < S::LANES { i ^ mask } else { i }];
        assert_lanes("swap_lanes", simd.swap_lanes(vectors[0], mask), expected);
    }
    for (row, vector) in simd.transpose_quads(vectors).into_iter().enumerate() {
        assert_lanes("transpose_quads", vector, |i| rows[i % 4][i / 4 * 4 + row]);
    }
    assert_lanes("first_lane", simd.first_lane(vectors[0]), |_| a[0]);

    // Sums of small integers are exact in any order.
    let integers = indices.map(|index| index as f32);
    assert_eq!(simd.reduce_sum(simd.read(&integers)), integers[..S::LANES].iter().sum::<f32>());
}

/// Runs the loads and stores beside guard pages. `read` and `write` cover the pointer forms.
fn check_memory_access<S: Simd>(simd: S, values: Lanes) {
    for guard in Guard::BOTH {
        for len in 0..=MAX_LANES {
            let source = Guarded::new(&values[..len], guard);
            assert_lanes("read", simd.read(&source), |i| if i < len { values[i] } else { 0.0 });
            let mut target = Guarded::new(&vec![7.0f32; len], guard);
            simd.write(&mut target, simd.read(&values));
            for (i, &actual) in target.iter().enumerate() {
                assert_lanes("write", actual, |_| if i < S::LANES { values[i] } else { 7.0 });
            }
        }
        let mut target = Guarded::new(&vec![7.0f32; S::LANES], guard);
        if target.as_ptr().addr().is_multiple_of(size_of::<S::Vector>()) {
            // SAFETY: `target` is one aligned vector, and the fence follows.
            unsafe { simd.store_streaming(target.as_mut_ptr(), simd.read(&values)) };
            fence_streaming_stores();
            assert_lanes("store_streaming", simd.read(&target), |i| values[i]);
        }
        const STRIDE: usize = 7;
        let len = (S::LANES / 4 - 1) * STRIDE + 4;
        let source = Guarded::new(&Vec::from_iter((0..len).map(|i| i as f32)), guard);
        // SAFETY: `source` ends with the last quad.
        let quads = unsafe { simd.load_quads(source.as_ptr(), STRIDE as isize) };
        assert_lanes("load_quads", quads, |i| (i / 4 * STRIDE + i % 4) as f32);
    }
}

fn check_f16_loads<S: Simd>(simd: S) {
    let all_values = Guarded::new(&Vec::from_iter(0..=u16::MAX), Guard::After);
    for chunk in all_values.chunks_exact(S::LANES) {
        // SAFETY: `chunk` has `LANES` elements.
        let widened = unsafe { simd.load_f16(chunk.as_ptr()) };
        assert_lanes("load_f16", widened, |i| half::f16::from_bits(chunk[i]).to_f32_const());
    }
}

proptest! {
    #![proptest_config(create_config(500))]

    #[test]
    fn float_operations_match_scalar_code(operands in prop::array::uniform3(any_lanes())) {
        for backend in Backend::available() {
            let is_fused = !matches!(backend.isa(), Isa::Portable | Isa::Simd128);
            match_backend!(backend, |simd| check_arithmetic(simd, is_fused, operands));
        }
    }

    #[test]
    fn integer_operations_match_scalar_code(operands: [[u32; MAX_LANES]; 2], shift in 0..32u32) {
        for backend in Backend::available() {
            match_backend!(backend, |simd| check_integers(simd, operands, shift));
            match_backend!(backend, |simd| check_narrow_integers(simd, operands));
        }
    }

    #[test]
    fn shuffles_match_scalar_code(
        rows in prop::array::uniform4(any_lanes()),
        indices: [u32; MAX_LANES],
    ) {
        for backend in Backend::available() {
            match_backend!(backend, |simd| check_shuffles(simd, rows, indices));
        }
    }
}

#[test]
fn loads_and_stores_access_only_their_elements() {
    let values = std::array::from_fn(|i| i as f32 + 0.5);
    for backend in Backend::available() {
        match_backend!(backend, |simd| check_memory_access(simd, values));
    }
}

#[test]
fn every_f16_value_widens_exactly() {
    for backend in Backend::available() {
        match_backend!(backend, |simd| check_f16_loads(simd));
    }
}

#[test]
fn names_round_trip_and_the_best_backend_is_the_last() {
    for isa in Isa::available() {
        assert_eq!(isa.to_string().to_uppercase().parse(), Ok(isa));
        assert_eq!(Backend::new(isa).map(Backend::isa), Ok(isa));
    }
    assert_eq!(Isa::available().last(), Some(Isa::best()));
    assert_eq!("sse".parse::<Isa>().unwrap_err().actual, "sse");
}
