//! Random cases of every kind, with the shapes of real networks.

mod layers;
mod operators;
mod sampler;

use crate::case::{Case, CaseFile};
use anyhow::{Context, Result, bail};
use sampler::Sampler;

/// The most operations of a case, which one core computes in about 0.1 s.
const MAX_OPERATION_COUNT: f64 = 1e10;
/// The most memory of a case, its f64 reference included.
const MAX_BYTES: f64 = (4u64 << 30) as f64;
/// Most draws are within those limits, so a kind that exceeds them this often always would.
const MAX_DRAW_COUNT: usize = 1000;

/// Draws the keys of a case.
type KeyGenerator = fn(&mut Sampler) -> String;

/// Each kind's name, its relative frequency, and the generator of its keys.
const GENERATORS: &[(&str, usize, KeyGenerator)] = &[
    ("gemm", 8, layers::draw_gemm),
    ("fc", 6, layers::draw_linear),
    ("softmax", 2, layers::draw_softmax),
    ("conv", 30, layers::draw_conv),
    ("conv1d", 5, layers::draw_conv1d),
    ("conv3d", 2, layers::draw_conv3d),
    ("deconv", 4, layers::draw_deconv),
    ("deconv1d", 2, layers::draw_deconv1d),
    ("maxpool", 3, layers::draw_windows),
    ("avgpool", 2, layers::draw_windows),
    ("globalpool", 2, layers::draw_global_pool),
    ("im2col", 1, layers::draw_windows),
    ("col2im", 1, layers::draw_windows),
    ("lstm", 4, layers::draw_recurrent),
    ("gru", 3, layers::draw_recurrent),
    ("xnor", 4, layers::draw_xnor),
    ("net", 1, layers::draw_network),
    ("unary", 3, operators::draw_unary),
    ("binary", 3, operators::draw_binary),
    ("norm", 3, operators::draw_norm),
    ("softmax_axis", 2, operators::draw_softmax),
    ("reduce", 3, operators::draw_reduce),
    ("layout", 2, operators::draw_layout),
    ("resize", 2, operators::draw_resize),
    ("attention", 2, operators::draw_attention),
];

/// Draws `count` cases. They depend only on `seed`, and a larger `count` appends to them.
pub fn draw_cases(count: usize, seed: u64, max_memory_gib: f64) -> Result<CaseFile> {
    let mut sampler = Sampler::new(seed);
    let lines = (0..count).map(|_| draw_line(&mut sampler)).collect::<Result<Vec<_>>>()?;
    CaseFile::parse(&format!("random, seed {seed}"), &lines.join("\n"), max_memory_gib)
}

/// Draws a kind, and then its keys until the case is within the limits.
fn draw_line(sampler: &mut Sampler) -> Result<String> {
    let &(kind, _, draw_keys) = sampler.choose_weighted(GENERATORS, |&(_, weight, _)| weight);
    for _ in 0..MAX_DRAW_COUNT {
        let line = format!("{kind} {}", draw_keys(sampler));
        let Case { problem, .. } = Case::parse(&line).with_context(|| line.clone())?;
        if problem.count_operations() <= MAX_OPERATION_COUNT
            && problem.estimate_bytes() <= MAX_BYTES
        {
            return Ok(line);
        }
    }
    bail!(
        "{kind}: none of {MAX_DRAW_COUNT} cases is within {MAX_OPERATION_COUNT} operations and {MAX_BYTES} bytes"
    )
}

#[cfg(test)]
mod tests {
    use super::draw_cases;
    use crate::case::DEFAULT_MEMORY_GIB;
    use crate::kinds::KINDS;
    use std::collections::BTreeSet;

    fn draw_texts(count: usize, seed: u64) -> Vec<String> {
        let file = draw_cases(count, seed, DEFAULT_MEMORY_GIB).unwrap();
        file.cases.into_iter().map(|case| case.text).collect()
    }

    #[test]
    fn every_kind_is_drawn_and_every_case_parses() {
        let file = draw_cases(5000, 1, DEFAULT_MEMORY_GIB).unwrap();
        assert_eq!(file.cases.len(), 5000);
        let kinds = BTreeSet::from_iter(file.cases.iter().map(|case| case.kind));
        assert_eq!(kinds, KINDS.iter().map(|&(name, _)| name).collect());
    }

    #[test]
    fn the_seed_determines_the_cases() {
        assert_eq!(draw_texts(20, 7), draw_texts(50, 7)[..20]);
        assert_ne!(draw_texts(20, 7), draw_texts(20, 8));
    }
}
