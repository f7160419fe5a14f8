//! The case format, every kind of case, and the `bench` program as a user runs it.

use anyhow::Result;
use benches::Isa;
use benches::case::{CaseFile, DEFAULT_MEMORY_GIB};
use benches::random::draw_cases;
use model_runner::npy::write_npy;
use serde_json::Value;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::{fs, slice};
use test_support::onnx::{FLOAT, create_graph, create_node};
use test_support::{CountingAllocator, count_allocations, run_in_pool};
use tilework_onnx::Tensor;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

fn parse(text: &str) -> Result<CaseFile> {
    CaseFile::parse("cases.txt", text, DEFAULT_MEMORY_GIB)
}

fn collect_texts(file: CaseFile) -> Vec<String> {
    file.cases.into_iter().map(|case| case.text).collect()
}

fn write_temporary_file(name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    fs::write(&path, contents).unwrap();
    path
}

fn run_bench(words: &str, paths: &[PathBuf]) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_bench"));
    command.args(["--budget", "0", "--rounds", "1"]).args(words.split(' ')).args(paths);
    command.output().unwrap()
}

fn parse_records(output: &Output) -> Vec<Value> {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let lines = str::from_utf8(&output.stdout).unwrap().lines();
    lines.map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn encodings_and_line_endings_parse_identically() -> Result<()> {
    let clean = "# größe\ngemm m=1 n=2 k=3 # one\n\nfc n=1 in=2 out=3\n";
    let utf16 = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let latin1 = clean.chars().map(|character| character as u8).collect();
    let variants = [("\n", "\r\n"), ("\n", "\r"), (" ", " \t\u{a0}"), ("# g", "\u{feff}# g")];
    let variants = variants.map(|(from, to)| clean.replace(from, to).into_bytes());
    for bytes in variants.into_iter().chain([utf16, latin1]) {
        let file = CaseFile::read(&write_temporary_file("saved.txt", bytes), DEFAULT_MEMORY_GIB)?;
        assert_eq!(collect_texts(file), ["gemm m=1 n=2 k=3", "fc n=1 in=2 out=3"]);
    }
    Ok(())
}

#[test]
fn alternatives_give_every_combination() -> Result<()> {
    let expected = ["m=1 n=5 k=3", "m=1 n=5 k=4", "m=2 n=5 k=3", "m=2 n=5 k=4"];
    assert_eq!(
        collect_texts(parse("gemm m=1|2 n=5 k=3|4")?),
        expected.map(|keys| format!("gemm {keys}"))
    );
    Ok(())
}

#[test]
fn errors_give_the_line_and_the_cause() {
    let huge = usize::MAX;
    for (line, cause) in [
        ("gemn m=1 n=1 k=1", "unknown kind \"gemn\""),
        ("gemm m=1 n=1", "k is missing"),
        ("gemm m=1 n=1 k=1 pad=1", "unknown key \"pad\""),
        ("gemm m=1 n=1 k=1 m=2", "m is given twice"),
        ("gemm m = 1 n=1 k=1", "expected key=value"),
        ("gemm m=1,024 n=1 k=1", "m=1,024"),
        ("gemm m=0 n=1 k=1", "m must be at least 1"),
        ("gemm m=1000000 n=1000000 k=1", "--max-memory"),
        ("fc n=1 in=1 out=1 weights=int8", "f32, f16, bf16"),
        ("conv n=1 c=1 h=2 w=2 k=1 r=3 s=3", "no output"),
        ("conv n=1 c=4 h=4 w=4 k=6 r=1 s=1 groups=4", "must divide"),
        (&format!("conv n={huge} c={huge} h=9 w=9 k=1 r=1 s=1 pad={huge}"), "--max-memory"),
        ("unary shape=8", "op is missing"),
        ("unary op=relu shape=8,8", "separated by 'x'"),
        ("binary op=add shape=2x3 rhs=2", "does not broadcast"),
        ("reduce op=sum shape=2x3 axes=2", "axes: expected"),
        ("layout op=transpose shape=2x3 perm=1,1", "perm: expected"),
        (&format!("layout op=pad shape=1x1x1x1 pad={huge}"), "--max-memory"),
        ("resize op=linear shape=2x3 oh=1 ow=1", "NxCxHxW"),
        ("net model=alexnet n=1", "resnet18"),
        ("net model=vgg16 n=1000000", "--max-memory"),
    ] {
        let error = parse(&format!("# a comment\r\n\r\n{line}")).err().expect(line);
        let message = format!("{error:#}");
        assert!(message.starts_with("cases.txt, line 3: ") && message.contains(cause), "{message}");
    }
}

#[test]
fn every_case_file_parses() -> Result<()> {
    for entry in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("cases"))? {
        assert!(!CaseFile::read(&entry?.path(), DEFAULT_MEMORY_GIB)?.cases.is_empty());
    }
    Ok(())
}

#[test]
fn every_kind_and_key_agrees_with_its_reference() -> Result<()> {
    let file = parse(
        "gemm m=5 n=19 k=7 ta=0|1 tb=0|1
         fc n=3 in=20 out=9 weights=f32|f16|bf16 bias=1 residual=none|before|after activation=tanh
         fc n=2 in=9 out=20 activation=relu|relu6|leaky_relu|sigmoid|silu|gelu|hard_swish api=forward
         conv n=2 c=4 h=7 w=9 k=6 r=3 s=2 pad=1 pad_top=2 stride_w=2 groups=1|2 layout=nhwc|nchw
         conv n=1 c=4 h=7 w=9 k=6 r=3 s=3 pad=2 dilation=2 pad_mode=reflect|replicate|circular
         conv n=1 c=4 h=7 w=9 k=6 r=3 s=3 bias=1 activation=relu residual=before|after layout=nchw
         conv1d n=2 c=4 w=19 k=6 s=3 stride=2 pad_left=2 layout=nhwc|nchw api=forward
         conv3d n=2 c=4 d=5 h=6 w=7 k=6 t=2 r=3 s=3 pad=1 pad_back=0 stride_d=1|2 layout=nhwc|nchw
         conv3d n=1 c=4 d=5 h=6 w=7 k=6 t=3 r=3 s=3 pad=1 pad_mode=reflect bias=1 residual=after
         deconv n=2 c=4 h=3 w=5 k=6 r=4 s=3 stride=2 pad=1 output_pad=1 groups=1|2 bias=1
         deconv1d n=1 c=4 w=9 k=6 s=4 stride=2 pad=1 output_pad=1 layout=nhwc|nchw
         maxpool n=2 c=5 h=7 w=9 r=3 s=3 stride=2 pad=1 layout=nhwc|nchw
         avgpool n=2 c=5 h=7 w=9 r=3 s=2 pad=1 layout=nhwc|nchw
         globalpool n=2 c=5 h=7 w=9 api=forward_into|forward
         im2col n=2 c=3 h=5 w=6 r=3 s=2 pad=1 stride=2 layout=nhwc|nchw
         col2im n=2 c=3 h=5 w=6 r=3 s=2 pad=1 stride=1|2 layout=nhwc|nchw
         lstm t=5 n=3 in=4 hidden=9 layers=2 projection=0|5 bidirectional=0|1
         gru t=5 n=3 in=4 hidden=9 linear_before_reset=1|0 stream=0|1 weights=f32|bf16
         gru t=5 n=3 in=4 hidden=9 layers=2 bidirectional=1
         softmax n=3 classes=21
         unary op=relu|hard_sigmoid|gelu_tanh|elu|softplus|mish|exp|log|sqrt|sin|erf shape=3x37
         binary op=add|sub|mul|div|max|pow shape=2x3x19 rhs=2x3x19|3x1|19
         norm op=layer|rms|instance shape=2x6x19
         norm op=group shape=2x6x3x5 groups=2
         softmax_axis op=softmax|log_softmax shape=3x5x19 axis=0|1|2
         reduce op=sum|mean|max|min|argmax shape=3x5x19 axes=1|2|0,2
         layout op=transpose shape=3x5x19 perm=2,0,1
         layout op=pad shape=2x3x5x9 pad=2 pad_mode=zeros|reflect|replicate|circular
         layout op=depth_to_space|space_to_depth shape=2x8x4x6 block=2
         resize op=nearest|linear|cubic shape=2x3x7x9 oh=4|14 ow=20
         attention n=2 heads=3 t=11 dim=8 causal=0|1",
    )?;
    for isa in Isa::available() {
        for case in &file.cases {
            let mut workload = case.problem.build(isa)?;
            workload.call()?;
            let accuracy = workload.measure_accuracy().unwrap();
            let is_accurate = accuracy.error <= accuracy.bound && accuracy.bound < 1e-3;
            assert!(is_accurate, "{} on {isa}: {accuracy:?}", case.text);
        }
    }
    Ok(())
}

/// `--max-memory` is compared with the estimate, so it must cover the f64 reference too.
#[test]
fn memory_estimates_cover_the_call_and_its_reference() -> Result<()> {
    const SCRATCH_BYTES: f64 = 2e6;
    let file = parse(
        "gemm m=1 n=1 k=2000000
         fc n=1 in=200000 out=1
         fc n=4000 in=1 out=500 api=forward
         softmax n=1 classes=1000000
         conv n=1 c=1 h=1500 w=1500 k=1 r=1 s=1 residual=after
         conv n=1 c=1 h=4 w=4 k=1 r=500 s=500 pad=250
         deconv n=1 c=1 h=2 w=2 k=1 r=1 s=1 stride=1500 api=forward
         maxpool n=1 c=1 h=4 w=4 r=1000000 s=1000000 pad=500000
         avgpool n=1 c=1 h=4 w=4 r=1000000 s=1000000 pad=500000
         globalpool n=1 c=1 h=1500 w=1500
         im2col n=1 c=1 h=1 w=1000000 r=1 s=2
         col2im n=1 c=1 h=1 w=1000000 r=1 s=2
         xnor n=1 c=32 h=200 w=200 k=32 r=1 s=1 beta=1
         lstm t=50000 n=1 in=1 hidden=1 bidirectional=1
         norm op=layer shape=1000000
         softmax_axis op=softmax shape=500000x2 axis=0
         reduce op=argmax shape=1000000x1 axes=1
         layout op=pad shape=1x1x1x1 pad=500
         lstm t=1 n=1 in=500 hidden=500",
    )?;
    for case in &file.cases {
        let run_case = || {
            let mut workload = case.problem.build(Isa::best())?;
            workload.call()?;
            anyhow::Ok(workload.measure_accuracy().unwrap())
        };
        let (accuracy, allocations) = run_in_pool(1, || count_allocations(run_case));
        let (accuracy, estimate) = (accuracy?, case.problem.estimate_bytes());
        assert!(accuracy.error <= accuracy.bound, "{}: {accuracy:?}", case.text);
        let is_covered = allocations.peak_bytes as f64 <= estimate + SCRATCH_BYTES;
        assert!(is_covered, "{}: estimated {estimate} bytes, used {allocations:?}", case.text);
    }
    Ok(())
}

/// The mock interpreter labels its result with the value of `ORT_DISABLE_TELEMETRY`.
#[test]
#[cfg(unix)]
fn peers_start_with_telemetry_disabled() -> Result<()> {
    use std::os::unix::fs::PermissionsExt;

    let peers_home = Path::new(env!("CARGO_TARGET_TMPDIR")).join("mock-peers");
    for package in ["numpy", "onnx", "onnxruntime"] {
        let metadata = format!("venv/lib/python3/site-packages/{package}-1.dist-info");
        fs::create_dir_all(peers_home.join(metadata))?;
    }
    fs::create_dir_all(peers_home.join("venv/bin"))?;
    let script = r#"#!/bin/sh
        while read -r _; do echo "[\"telemetry disabled: $ORT_DISABLE_TELEMETRY\", 1]"; done"#;
    for program in ["pip", "python"].map(|name| peers_home.join("venv/bin").join(name)) {
        fs::write(&program, script)?;
        fs::set_permissions(program, fs::Permissions::from_mode(0o755))?;
    }
    let mut command = Command::new(env!("CARGO_BIN_EXE_bench"));
    command.args("--json --budget 0 --peers=onnxruntime fc n=1 in=1 out=1 --chart".split(' '));
    command.arg(peers_home.join("chart.svg"));
    command.env("PEERS_HOME", peers_home).env_remove("ORT_DISABLE_TELEMETRY");
    let record = &parse_records(&command.output()?)[0];
    assert!(record["peers"]["telemetry disabled: 1"].is_object(), "{record}");
    Ok(())
}

#[test]
fn json_output_is_one_object_per_case() {
    let cases = write_temporary_file("json.txt", "gemm  m=4 n=4\tk=4 # tiny\nfc n=1 in=8 out=8\n");
    let records = parse_records(&run_bench("--json --threads 3 --isa portable --cases", &[cases]));
    assert_eq!(records.len(), 2);
    assert_eq!(records[0]["case"], "gemm m=4 n=4 k=4");
    for record in records {
        assert_eq!((&record["threads"], &record["isa"]), (&3.into(), &"portable".into()));
        assert!(record["seconds"].is_f64() && record["error"].as_f64().unwrap() < 1e-6);
    }
}

#[test]
fn random_cases_run_and_are_those_of_the_seed() -> Result<()> {
    let records = parse_records(&run_bench("--json --random 4 --seed 2", &[]));
    let actual = Vec::from_iter(records.iter().map(|record| record["case"].as_str().unwrap()));
    assert_eq!(actual, collect_texts(draw_cases(4, 2, DEFAULT_MEMORY_GIB)?));
    assert!(!run_bench("--random 0", &[]).status.success());
    Ok(())
}

#[test]
fn a_breakdown_accounts_for_the_whole_network() {
    let record = &parse_records(&run_bench("--json --breakdown net model=mobilenetv2 n=1", &[]))[0];
    assert_eq!(record["layers"].as_array().unwrap().len(), 54);
    // 3,504,872 parameters and 34,112 running statistics.
    assert_eq!(record["memory"]["weights"], 4 * (3_504_872 + 34_112));
}

/// Formats a `--json` record, with one peer at `ratio` times our time and another at 8.
fn format_record(case: &str, ratio: f64, error: f64) -> String {
    let comparison = |ratio: f64| serde_json::json!({"seconds": ratio, "ratio": ratio});
    let record = serde_json::json!({
        "case": case, "file": "<b>.txt", "threads": 1, "isa": "avx2", "algorithm": "direct",
        "seconds": 1, "pack_seconds": 0, "gflops": 1, "peak_gflops": 2,
        "error": error, "error_bound": 3e-5, "peers": {"near": comparison(ratio), "far": comparison(8.0)},
    });
    format!("{record}\n")
}

#[test]
fn ratios_are_summarised_and_drawn() {
    let results = write_temporary_file(
        "ratios.jsonl",
        format_record("a & b", 0.5, 0.0) + &format_record("c", 32.0, 0.0),
    );
    let chart = write_temporary_file("ratios.svg", "");
    let output = run_bench("--chart", &[chart.clone(), "--replay".into(), results]);
    let table = String::from_utf8(output.stdout).unwrap();
    assert!(table.contains("2.00x the fastest peer over 2 of 2 cases; worst 0.50x on a & b"));
    assert!(table.contains("8.00x far") && table.contains("4.00x near"), "{table}");
    let chart = fs::read_to_string(chart).unwrap();
    assert_eq!(chart.matches("<circle").count(), 2);
    assert!(chart.contains("&lt;b&gt;, 1 thread") && chart.contains("a &amp; b"), "{chart}");
}

#[test]
fn an_inaccurate_record_fails_the_run() {
    let results = write_temporary_file(
        "inaccurate.jsonl",
        format_record("inaccurate", 1.0, 1e-4) + &format_record("accurate", 1.0, 1e-6),
    );
    let output = run_bench("--replay", slice::from_ref(&results));
    assert!(!output.status.success());
    assert!(
        String::from_utf8(output.stderr)
            .unwrap()
            .ends_with("exceeds its bound in:\n  inaccurate\n")
    );
}

/// Creates a directory with the model `negate`, an input of ones, and `expected` as its output.
fn create_model_directory(name: &str, expected: f32) -> Result<PathBuf> {
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    fs::create_dir_all(&directory)?;
    let graph = create_graph([create_node("Neg", "x", "y")], "y").with_input("x", FLOAT, "batch 2");
    fs::write(directory.join("negate.onnx"), graph.encode_model(21))?;
    for (name, value) in [("negate.input.0.npy", 1.0), ("negate.expected.0.npy", expected)] {
        write_npy(&directory.join(name), &Tensor::new(vec![value; 2], &[1, 2])?)?;
    }
    Ok(directory)
}

#[test]
fn a_model_is_timed_and_checked_at_any_batch() -> Result<()> {
    let words = "--json --models=negate --batch 3 --model-directory";
    let record = &parse_records(&run_bench(words, &[create_model_directory("exact", -1.0)?]))[0];
    assert!(record["case"] == "negate" && record["file"] == "models at batch 3", "{record}");
    assert!(record["load_seconds"].is_f64() && record["memory_bytes"].is_u64(), "{record}");
    assert_eq!(record["error"], 0.0);

    let directory = [create_model_directory("inexact", -1.001)?];
    for (words, cause) in [
        (words, "exceeds its bound in:\n  negate"),
        ("--models=absent --model-directory", "expected one of resnet18, "),
        (
            "--models=negate --peers=faer --model-directory",
            "onnxruntime, onnxruntime-u8u8, openvino, rten, tract",
        ),
    ] {
        let output = run_bench(words, &directory);
        let message = String::from_utf8(output.stderr)?;
        assert!(!output.status.success() && message.contains(cause), "{message}");
    }
    Ok(())
}

#[test]
fn models_have_a_row_and_a_dot_for_each_peer() {
    let record = format_record("unet", 2.0, 0.0).replace("near", "openvino").replace("far", "rten");
    let footprint = r#""load_seconds":0.5,"memory_bytes":7000000,"seconds""#;
    let results = write_temporary_file("models.jsonl", record.replace(r#""seconds""#, footprint));
    let chart = write_temporary_file("models.svg", "");
    let output = run_bench("--chart", &[chart.clone(), "--replay".into(), results]);
    let table = String::from_utf8(output.stdout).unwrap();
    assert!(table.contains("8.000 s 500.000 ms      7 MB        -   8.00x    rten"), "{table}");
    // The model and the geometric mean each have two peers.
    assert_eq!(fs::read_to_string(chart).unwrap().matches("<circle").count(), 4);
}
