//! The `run` program, as a user runs it.

use model_runner::npy::{read_npy, write_npy};
use serde_json::{Value, json};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use test_support::onnx::*;
use tilework_onnx::Tensor;

/// A directory with `model.onnx`, in which the program runs.
struct Fixture(PathBuf);

impl Fixture {
    /// The model returns `y = a - b` and `mask = a < b`, for inputs of shape `[batch, 2]`.
    fn new(name: &str) -> Self {
        let nodes = [create_node("Sub", "a b", "y"), create_node("Less", "a b", "mask")];
        Self::with_graph(name, create_graph(nodes, "y mask"))
    }

    fn with_graph(name: &str, graph: Message) -> Self {
        let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join("run").join(name);
        fs::create_dir_all(&directory).unwrap();
        let graph = graph.with_input("a", FLOAT, "batch 2").with_input("b", FLOAT, "batch 2");
        fs::write(directory.join("model.onnx"), graph.encode_model(21)).unwrap();
        for (name, value) in [("ones.npy", 1.0_f32), ("fives.npy", 5.0)] {
            write_npy(&directory.join(name), &create_matrix([value; 6])).unwrap();
        }
        Self(directory)
    }

    fn run(&self, words: &str) -> Output {
        let mut command = Command::new(env!("CARGO_BIN_EXE_run"));
        command.current_dir(&self.0).args(["model.onnx", "--output-directory", "out"]);
        command.args(words.split_whitespace()).output().unwrap()
    }

    /// Returns the printed object, and the first output.
    fn run_json(&self, words: &str) -> (Value, Tensor) {
        let output = self.run(&format!("--json {words}"));
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let tensor = read_npy(&self.0.join("out/output.0.npy"), None).unwrap();
        (serde_json::from_slice(&output.stdout).unwrap(), tensor)
    }

    /// Writes a file as NumPy does.
    fn write_array(&self, name: &str, header: &str, data: &[u8]) {
        let header = format!("{header:117}\n");
        let bytes = [b"\x93NUMPY\x01\x00\x76\x00", header.as_bytes(), data].concat();
        fs::write(self.0.join(name), bytes).unwrap();
    }
}

fn create_matrix(values: [f32; 6]) -> Tensor {
    Tensor::new(values.into(), &[3, 2]).unwrap()
}

#[test]
fn inputs_are_named_or_positional() {
    let fixture = Fixture::new("binding");
    for words in [
        "--input fives.npy --input ones.npy",
        "--input b=ones.npy --input a=fives.npy",
        "--input ones.npy --input a=fives.npy",
    ] {
        assert_eq!(fixture.run_json(words).1, create_matrix([4.0; 6]), "{words}");
    }
    let mask = read_npy(&fixture.0.join("out/output.1.npy"), None).unwrap();
    assert_eq!(mask, Tensor::new(vec![false; 6], &[3, 2]).unwrap());
}

#[test]
fn random_inputs_are_seeded_and_follow_the_other_sizes() {
    let fixture = Fixture::new("random");
    for (words, batch) in
        [("", 1), ("--dim batch=7", 7), ("--dim batch=0", 0), ("--input ones.npy", 3)]
    {
        let (object, output) = fixture.run_json(words);
        let expected = json!([
            {"name": "y", "shape": [batch, 2], "dtype": "float32"},
            {"name": "mask", "shape": [batch, 2], "dtype": "bool"},
        ]);
        assert_eq!(object["outputs"], expected);
        assert!(object["seconds"].is_f64() && object["load_seconds"].is_f64());
        assert_eq!(object["peak_rss_bytes"].is_u64(), cfg!(target_os = "linux"));
        assert_eq!(fixture.run_json(&format!("{words} --threads 3 --repeat 1")).1, output);
    }
}

#[test]
fn arrays_may_be_column_major_big_endian_or_half_precision() {
    let fixture = Fixture::new("orders");
    let floats = [1.0, 3.0, 5.0, 2.0, 4.0, 6.0].map(f32::to_be_bytes).concat();
    fixture.write_array(
        "a.npy",
        "{'descr': '>f4', 'fortran_order': True, 'shape': (3, 2), }",
        &floats,
    );
    let header = "{'descr': '<f2', 'fortran_order': False, 'shape': (3, 2), }";
    fixture.write_array("b.npy", header, &[0x00, 0x3c].repeat(6));
    let expected = create_matrix([0.0, 1.0, 2.0, 3.0, 4.0, 5.0]);
    assert_eq!(fixture.run_json("--input a.npy --input b.npy").1, expected);
}

#[test]
fn errors_name_their_cause() {
    let fixture = Fixture::new("errors");
    for (name, dtype, shape, len) in [
        ("doubles.npy", "<f8", "1, 2", 16),
        ("wide.npy", "<f4", "1, 3", 12),
        ("truncated.npy", "<f4", "1000000000000, 2", 8),
    ] {
        let header =
            format!("{{'descr': '{dtype}', 'fortran_order': False, 'shape': ({shape}), }}");
        fixture.write_array(name, &header, &vec![0; len]);
    }
    for (words, expected) in [
        ("--input doubles.npy", "input `a`: doubles.npy: type: expected float32, got float64"),
        ("--input b=wide.npy", "input `b`: shape: expected [batch, 2], got [1, 3]"),
        ("--input truncated.npy", "expected 8000000000000 bytes"),
        ("--input model.onnx", "model.onnx: expected a .npy file"),
        ("--input c=ones.npy", "expected the name of an input (a, b), got `c`"),
        ("--input a=ones.npy --input a=ones.npy", "`a` is given twice"),
        ("--input ones.npy --input ones.npy --input ones.npy", "at most 2 files (a, b), got 3"),
        ("--dim length=2", "one of [\"batch\"], got \"length\""),
        ("--dim batch=2 --input ones.npy", "`batch` is 2, but is already 3"),
        ("--dim batch=1000000000000", "bytes of random values"),
    ] {
        let output = fixture.run(words);
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(1) && message.contains(expected), "{message}");
    }
}

#[test]
fn a_profile_names_each_node() {
    let fixture = Fixture::new("profile");
    let profile = &fixture.run_json("--profile").0["profile"];
    assert!(profile[0]["name"] == "y" && profile[0]["seconds"].is_f64(), "{profile}");
    let table = String::from_utf8(fixture.run("--profile").stdout).unwrap();
    assert!(table.lines().any(|line| line.contains("Sub") && line.ends_with(" y")), "{table}");
}

/// With the `mpi` feature only `mpirun` starts several ranks, so `.ci/run mpi` compares those.
#[test]
fn ranks_give_the_same_bits() {
    let rank_count = if cfg!(feature = "mpi") { 1 } else { 3 };
    let across_samples = create_node("Softmax", "a", "y").with_attribute("axis", 0);
    let dependent = Fixture::with_graph("dependent", create_graph([across_samples], "y"));
    for (fixture, batch) in [(Fixture::new("ranks"), 2), (Fixture::new("ranks"), 7), (dependent, 7)]
    {
        let expected = fixture.run_json(&format!("--dim batch={batch}")).1;
        assert_eq!(
            fixture.run_json(&format!("--dim batch={batch} --ranks {rank_count}")).1,
            expected
        );
    }
}
