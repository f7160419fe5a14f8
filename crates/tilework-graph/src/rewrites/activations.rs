//! Recognises SiLU, hard swish and both GELUs. Each is a product of `x`, a gate and constants.

use super::matcher::{Matcher, is_close};
use crate::graph::{Node, Op, Operation, Value};
use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};
use tilework_ops::{Activation, Binary, Unary};

/// The most multiplications that a product is searched through.
const MAX_PRODUCT_DEPTH: usize = 3;

/// `coefficient` times the product of `factors`.
struct Product {
    coefficient: f32,
    factors: Vec<Value>,
}

pub(super) fn recognize_activation(matcher: &Matcher<'_>, value: Value) -> Option<Node> {
    // x may be a product itself, so the search starts shallow.
    let (activation, x) = (1..=MAX_PRODUCT_DEPTH).find_map(|depth| {
        list_factorizations(matcher, value, depth).into_iter().find_map(
            |Product { coefficient, factors }| {
                let [a, b] = factors.try_into().ok()?;
                [(a, b), (b, a)].into_iter().find_map(|(x, gate)| {
                    let (activation, expected) = match_gate(matcher, gate, x)?;
                    is_close(coefficient, expected).then_some((activation, x))
                })
            },
        )
    })?;
    let operation = Operation::Op(Op::Activation(activation));
    matcher.keeps_shape(value, x).then(|| matcher.create_node(value, operation, &[Some(x)]))
}

/// Every way to write `value` as a product, through at most `depth` levels of nodes.
fn list_factorizations(matcher: &Matcher<'_>, value: Value, depth: usize) -> Vec<Product> {
    let mut products = vec![Product { coefficient: 1.0, factors: vec![value] }];
    let Some(depth) = depth.checked_sub(1) else { return products };
    if let Some((x, factor)) = matcher.match_scaling(value) {
        let scale =
            |product: Product| Product { coefficient: product.coefficient * factor, ..product };
        products.extend(list_factorizations(matcher, x, depth).into_iter().map(scale));
    } else if let Some(operands) = matcher.match_binary(value, Binary::Mul) {
        let [left, right] = operands.map(|operand| list_factorizations(matcher, operand, depth));
        for (a, b) in left.iter().flat_map(|a| right.iter().map(move |b| (a, b))) {
            products.push(Product {
                coefficient: a.coefficient * b.coefficient,
                factors: [&a.factors[..], &b.factors].concat(),
            });
        }
    }
    products
}

/// The activation that is a multiple of `x · gate`, and that multiple.
fn match_gate(matcher: &Matcher<'_>, gate: Value, x: Value) -> Option<(Activation, f32)> {
    let argument = matcher.node(gate).input(0)?;
    match *matcher.op(gate)? {
        Op::Activation(Activation::Sigmoid) => (argument == x).then_some((Activation::Silu, 1.0)),
        Op::Activation(Activation::HardSigmoid { alpha, beta }) => {
            (argument == x && is_close(alpha, 1.0 / 6.0) && beta == 0.5)
                .then_some((Activation::HardSwish, 1.0))
        }
        Op::Clip => {
            let [_, min, max] = matcher.match_op(gate, &Op::Clip)?;
            let is_relu6 = matcher.scalar(min)? == 0.0 && matcher.scalar(max)? == 6.0;
            (is_relu6 && matcher.match_offset(argument)? == (x, 3.0))
                .then_some((Activation::HardSwish, 1.0 / 6.0))
        }
        _ => {
            let (function, _) = matcher.match_offset(gate).filter(|&(_, offset)| offset == 1.0)?;
            let (argument, factor) = matcher.match_scaling(matcher.node(function).input(0)?)?;
            let activation = match matcher.op(function)? {
                Op::Unary(Unary::Erf) if argument == x && is_close(factor, FRAC_1_SQRT_2) => {
                    Activation::Gelu
                }
                Op::Activation(Activation::Tanh)
                    if is_close(factor, FRAC_2_SQRT_PI * FRAC_1_SQRT_2)
                        && is_gelu_cubic(matcher, argument, x) =>
                {
                    Activation::GeluTanh
                }
                _ => return None,
            };
            Some((activation, 0.5))
        }
    }
}

/// Whether `value` is `x + 0.044715 · x³`.
fn is_gelu_cubic(matcher: &Matcher<'_>, value: Value, x: Value) -> bool {
    let is_power = |cube: Value| {
        matcher
            .match_binary(cube, Binary::Pow)
            .is_some_and(|[base, exponent]| base == x && matcher.scalar(exponent) == Some(3.0))
    };
    let is_cubic_term = |Product { coefficient, factors }: Product| {
        is_close(coefficient, 0.044715)
            && (factors == [x; 3] || matches!(factors[..], [cube] if is_power(cube)))
    };
    let test = |linear: Value, term: Value| {
        (linear == x
            && list_factorizations(matcher, term, MAX_PRODUCT_DEPTH).into_iter().any(is_cubic_term))
        .then_some(())
    };
    matcher.match_commutative(value, Binary::Add, test).is_some()
}
