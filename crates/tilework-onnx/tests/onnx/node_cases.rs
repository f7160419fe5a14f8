//! ONNX's backend node cases. `TILEWORK_ONNX_CASES` is `onnx/backend/test/data/node` of its wheel.

use crate::mutation::exercise_mutants;
use crate::support::read_documented_operators;
use prost::bytes::Buf;
use prost::encoding::{WireType, decode_key, decode_varint};
use std::error::Error;
use std::path::{Path, PathBuf};
use std::{env, fs, panic};
use test_support::onnx::{Field, Message};
use tilework_onnx::{DataType, Tensor, decode_tensor, load};

/// The cases of onnx 1.22.0 that are selected.
const MIN_CASE_COUNT: usize = 935;

/// The codes of f32, u8, i8, i32, i64 and bool.
const ELEMENT_TYPES: [i64; 6] = [1, 2, 3, 6, 7, 9];

/// The expected masks of these cases come from NumPy's generator, which ONNX does not specify.
const RANDOM_CASES: [&str; 4] = [
    "test_training_dropout",
    "test_training_dropout_default",
    "test_training_dropout_default_mask",
    "test_training_dropout_mask",
];

/// The tolerances of ONNX's own runner.
const RELATIVE_TOLERANCE: f32 = 1e-3;
const ABSOLUTE_TOLERANCE: f32 = 1e-7;

/// Parses a message of the given `kind` without the loader, so that selection is independent of it.
fn parse_message(mut bytes: &[u8], kind: &str) -> Message {
    let mut message = Message::default();
    while !bytes.is_empty() {
        let (tag, wire_type) = decode_key(&mut bytes).unwrap();
        if wire_type == WireType::ThirtyTwoBit {
            message = message.with(tag, bytes.get_f32_le());
            continue;
        }
        let value = decode_varint(&mut bytes).unwrap();
        if wire_type == WireType::Varint {
            message = message.with(tag, value.cast_signed());
            continue;
        }
        let payload = bytes.split_off(..value as usize).unwrap();
        message = match get_field_kind(kind, tag) {
            Some(kind) => message.with(tag, parse_message(payload, kind)),
            None => message.with(tag, payload.to_vec()),
        };
    }
    message
}

fn get_field_kind(kind: &str, tag: u32) -> Option<&'static str> {
    Some(match (kind, tag) {
        ("model", 7) | ("attribute", 6) => "graph",
        ("graph", 1) => "node",
        ("node", 5) => "attribute",
        ("graph", 11 | 12) => "value",
        ("value", 2) => "type",
        ("type", 1) => "tensor type",
        ("tensor type", 2) => "shape",
        ("model", 8) | ("graph" | "attribute", 5) | ("shape", 1) => "leaf",
        _ => return None,
    })
}

/// The fields at the end of a `path` of tags.
fn find_fields<'a>(message: &'a Message, path: &[u32]) -> Vec<&'a Field> {
    let fields = message.0.iter().filter(|(tag, _)| *tag == path[0]);
    let descend = |(_, field): &'a (u32, Field)| match field {
        Field::Message(inner) if path.len() > 1 => find_fields(inner, &path[1..]),
        _ => vec![field],
    };
    fields.flat_map(descend).collect()
}

/// Whether the graph's operators and the types of its inputs and outputs are all supported.
fn is_selected(graph: &Field, operators: &[String]) -> bool {
    let Field::Message(graph) = graph else { return false };
    let is_known = |name: &[u8]| operators.iter().any(|known| known.as_bytes() == name);
    let is_operator = |field: &Field| matches!(field, Field::Bytes(name) if is_known(name));
    let has_supported_types = |tag| {
        let types = find_fields(graph, &[tag, 2, 1, 1]);
        types.len() == find_fields(graph, &[tag]).len()
            && types
                .iter()
                .all(|code| matches!(code, Field::Varint(code) if ELEMENT_TYPES.contains(code)))
    };
    find_fields(graph, &[1, 4]).into_iter().all(is_operator)
        && [11, 12].into_iter().all(has_supported_types)
        && find_fields(graph, &[1, 5, 6]).into_iter().all(|graph| is_selected(graph, operators))
}

fn get_root() -> PathBuf {
    env::var_os("TILEWORK_ONNX_CASES").expect("TILEWORK_ONNX_CASES is not set").into()
}

/// The name and the model of each selected case.
fn select_cases() -> Vec<(String, Message)> {
    let operators = read_documented_operators();
    let mut cases = Vec::new();
    for entry in fs::read_dir(get_root()).unwrap().map(Result::unwrap) {
        let model = parse_message(&fs::read(entry.path().join("model.onnx")).unwrap(), "model");
        if is_selected(find_fields(&model, &[7])[0], &operators) {
            cases.push((entry.file_name().into_string().unwrap(), model));
        }
    }
    cases.sort_by(|a, b| a.0.cmp(&b.0));
    assert!(cases.len() >= MIN_CASE_COUNT, "only {} cases are selected", cases.len());
    cases
}

fn read_tensors(directory: &Path, role: &str) -> tilework_onnx::Result<Vec<Tensor>> {
    let paths = (0..).map(|index| directory.join(format!("test_data_set_0/{role}_{index}.pb")));
    paths.map_while(|path| fs::read(path).ok()).map(|bytes| decode_tensor(&bytes)).collect()
}

fn compare_tensors(actual: &Tensor, expected: &Tensor) -> Result<(), Box<dyn Error>> {
    if (actual.data_type(), actual.shape()) != (expected.data_type(), expected.shape()) {
        return Err(format!("expected {expected:?}, got {actual:?}").into());
    }
    if expected.data_type() != DataType::F32 {
        return if actual == expected { Ok(()) } else { Err("the integers differ".into()) };
    }
    let pairs = actual.as_slice::<f32>()?.iter().zip(expected.as_slice::<f32>()?);
    for (index, (&actual, &expected)) in pairs.enumerate() {
        let tolerance = ABSOLUTE_TOLERANCE + RELATIVE_TOLERANCE * expected.abs();
        let is_close = expected.is_finite() && (actual - expected).abs() <= tolerance;
        if !(is_close || actual == expected || actual.is_nan() && expected.is_nan()) {
            return Err(format!("element {index}: expected {expected}, got {actual}").into());
        }
    }
    Ok(())
}

fn run_case(directory: &Path) -> Result<(), Box<dyn Error>> {
    let model = load(directory.join("model.onnx"))?;
    let (inputs, expected) =
        (read_tensors(directory, "input")?, read_tensors(directory, "output")?);
    // The second call runs on the cached plan and on a used arena.
    for _ in 0..2 {
        let outputs = model.forward(&Vec::from_iter(inputs.iter().map(Tensor::view)))?;
        assert_eq!(outputs.len(), expected.len());
        outputs.iter().zip(&expected).try_for_each(|(a, b)| compare_tensors(a, b))?;
    }
    Ok(())
}

#[test]
#[ignore = "needs TILEWORK_ONNX_CASES"]
fn every_selected_case_passes() {
    let (cases, mut failures) = (select_cases(), Vec::new());
    for (name, _) in cases.iter().filter(|(name, _)| !RANDOM_CASES.contains(&name.as_str())) {
        let result = panic::catch_unwind(|| run_case(&get_root().join(name)));
        if let Err(error) = result.unwrap_or_else(|_| Err("a panic".into())) {
            failures.push(format!("{name}: {error}"));
        }
    }
    println!("{} cases are selected", cases.len());
    assert!(failures.is_empty(), "{} cases fail:\n{}", failures.len(), failures.join("\n"));
}

#[test]
#[ignore = "needs TILEWORK_ONNX_CASES"]
fn mutated_cases_never_panic() {
    let success_rate = exercise_mutants(&select_cases(), 40);
    assert!((0.01..0.9).contains(&success_rate), "{success_rate}");
}
