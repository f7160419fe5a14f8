//! What most tests do with a graph.

use std::fs;
use std::path::{Path, PathBuf};
use test_support::onnx::{FLOAT, Message, create_graph, create_node};
use tilework_onnx::{Result, Tensor, load_bytes};

pub const OPSET: i64 = 21;

/// A graph from `x`, an f32 input of `shape`, to `y`.
pub fn create_unary_graph(nodes: impl IntoIterator<Item = Message>, shape: &str) -> Message {
    create_graph(nodes, "y").with_input("x", FLOAT, shape)
}

/// A graph whose output is the initializer `w`.
pub fn create_constant_graph(tensor: Message) -> Message {
    create_graph([create_node("Identity", "w", "y")], "y").with_initializer("w", tensor)
}

/// `y = -x` inside `depth` levels of `If`, all on the condition `c`.
pub fn create_nested_branches(depth: usize) -> Message {
    (0..depth).fold(create_graph([create_node("Neg", "x", "y")], "y"), |inner, _| {
        let node = create_node("If", "c", "y").with_subgraph("then_branch", inner);
        create_graph([node.with_subgraph("else_branch", create_graph([], "x"))], "y")
    })
}

#[track_caller]
pub fn run_graph(graph: Message, opset: i64, inputs: &[Tensor]) -> Vec<Tensor> {
    let model = load_bytes(&graph.encode_model(opset)).unwrap();
    model.forward(&Vec::from_iter(inputs.iter().map(Tensor::view))).unwrap()
}

pub fn create_input(values: &[f32], shape: &[usize]) -> Tensor {
    Tensor::new(values.into(), shape).unwrap()
}

#[track_caller]
pub fn assert_floats(actual: &Tensor, values: &[f32], shape: &[usize]) {
    let actual_values: &[f32] = actual.as_slice().unwrap();
    assert_eq!((actual.shape(), actual_values.len()), (shape, values.len()));
    let is_close = actual_values.iter().zip(values).all(|(a, b)| (a - b).abs() <= 1e-5);
    assert!(is_close, "expected {values:?}, got {actual_values:?}");
}

#[track_caller]
pub fn assert_error<T>(result: Result<T>, expected: &str) {
    let Err(error) = result else { panic!("expected the error {expected:?}") };
    assert!(error.to_string().contains(expected), "expected {expected:?} in: {error}");
}

#[track_caller]
pub fn assert_load_error(graph: Message, expected: &str) {
    assert_error(load_bytes(&graph.encode_model(OPSET)), expected);
}

/// Creates an empty directory.
pub fn create_directory(name: &str) -> PathBuf {
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join("onnx").join(name);
    if directory.exists() {
        fs::remove_dir_all(&directory).unwrap();
    }
    fs::create_dir_all(&directory).unwrap();
    directory
}

/// The operators in the table of docs/models.md.
pub fn read_documented_operators() -> Vec<String> {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/models.md");
    let page = fs::read_to_string(path).unwrap();
    let table = page.lines().skip_while(|&line| line != "| group | operators |").skip(2);
    let cells = table.map_while(|row| row.split('|').nth(2));
    cells.flat_map(|cell| cell.split(',')).map(|name| name.trim().into()).collect()
}
