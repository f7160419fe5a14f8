use demos::binary::{IMAGE_SIZE, LAYERS};
use serde_json::Value;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};
use test_support::random_in;

/// Runs `demo binary`, and returns its stdout on success or its stderr on failure.
fn run_binary(params: &Path, images: &Path, json: bool) -> Result<String, String> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_demo"));
    command.args(["binary", "--params"]).args([params, images]).args(json.then_some("--json"));
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

fn compute_scores(params: &Path, images: &Path) -> Vec<Vec<i32>> {
    let result: Value = serde_json::from_str(&run_binary(params, images, true).unwrap()).unwrap();
    serde_json::from_value(result["scores"].clone()).unwrap()
}

fn generate_bytes(len: usize, seed: usize) -> Vec<u8> {
    random_in(0.0..256.0, len, seed as u64).iter().map(|&value| value as u8).collect()
}

/// Writes a directory of random weights, and thresholds that split each layer's outputs evenly.
fn write_random_parameters(name: &str) -> PathBuf {
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    fs::create_dir_all(&directory).unwrap();
    for (index, layer) in LAYERS.iter().enumerate() {
        let (outputs, threshold) =
            (layer.outputs / layer.file_count, index.min(1) * layer.depth / 2);
        for file in 0..layer.file_count {
            let write = |kind, bytes| {
                fs::write(directory.join(format!("{index}-{file}-{kind}.bin")), bytes).unwrap()
            };
            write(
                "weights",
                generate_bytes(8 * outputs * layer.depth / layer.bits_per_word, 32 * index + file),
            );
            write("thres", (threshold as i64).to_le_bytes().repeat(outputs));
        }
    }
    directory
}

#[test]
fn a_png_gives_the_same_scores_as_its_cifar_record() {
    let directory = write_random_parameters("binary-photo");
    let (planes, other) = (
        generate_bytes(3 * IMAGE_SIZE * IMAGE_SIZE, 1),
        generate_bytes(3 * IMAGE_SIZE * IMAGE_SIZE, 2),
    );
    let pixel = |x, y| {
        image::Rgb(
            [0, 1, 2].map(|c| planes[(c * IMAGE_SIZE + y as usize) * IMAGE_SIZE + x as usize]),
        )
    };
    image::RgbImage::from_fn(32, 32, pixel).save(directory.join("photo.png")).unwrap();
    fs::write(directory.join("records"), [&[3], &*other, &[4], &*planes].concat()).unwrap();

    let records = compute_scores(&directory, &directory.join("records"));
    assert_ne!(records[0], records[1]);
    assert_eq!(compute_scores(&directory, &directory.join("photo.png")), records[1..]);
}

#[test]
fn errors_name_a_missing_or_truncated_file() {
    let directory = write_random_parameters("binary-broken");
    let images = directory.join("records");
    let assert_fails_with = |cause: &str| {
        let message = run_binary(&directory, &images, false).unwrap_err();
        assert!(message.contains(cause), "{message}");
    };
    for len in [0, 3072] {
        fs::write(&images, vec![1; len]).unwrap();
        assert_fails_with(&format!("records, of {len} bytes, is neither"));
    }
    fs::write(directory.join("5-0-weights.bin"), [0; 8]).unwrap();
    assert_fails_with("5-0-weights.bin: expected 147456 bytes, got 8");
    fs::remove_file(directory.join("2-7-thres.bin")).unwrap();
    assert_fails_with("2-7-thres.bin");
}

/// `TILEWORK_BNN_PYNQ` is a directory with `cnvW1A1`, the deer of Xilinx's notebook, and 100 test
/// images with their scores.
#[test]
#[ignore = "needs TILEWORK_BNN_PYNQ"]
fn every_score_is_exact() -> anyhow::Result<()> {
    let directory = PathBuf::from(env::var("TILEWORK_BNN_PYNQ")?);
    let (params, images) = (directory.join("cnvW1A1"), directory.join("cifar10-100.bin"));
    let deer = compute_scores(&params, &directory.join("deer-32x32.bin"));
    assert_eq!(deer, [[234, 231, 265, 248, 410, 257, 224, 262, 226, 233]]);

    let table = fs::read_to_string(directory.join("cifar10-100.scores.csv"))?;
    let rows = table.lines().map(|line| line.split(',').map(str::parse).collect());
    assert_eq!(compute_scores(&params, &images), rows.collect::<Result<Vec<Vec<i32>>, _>>()?);
    assert!(run_binary(&params, &images, false).unwrap().contains("accuracy: 83 of 100"));
    Ok(())
}
