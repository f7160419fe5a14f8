use std::path::PathBuf;
use std::process::Command;

#[test]
fn short_silences_are_merged_and_short_segments_dropped() {
    let runs =
        [(0.4, 2), (0.9, 5), (0.1, 3), (0.6, 1), (0.4, 2), (0.0, 4), (0.9, 7), (0.2, 4), (0.5, 8)];
    let probabilities: Vec<f32> =
        runs.iter().flat_map(|&(value, count)| vec![value; count]).collect();
    assert_eq!(demos::vad::find_segments(&probabilities), [2..13, 28..36]);
}

#[test]
#[ignore = "needs TILEWORK_SILERO: a directory with Silero's weights, test.wav and its probabilities"]
fn probabilities_match_onnx_runtime() {
    let directory =
        PathBuf::from(std::env::var_os("TILEWORK_SILERO").expect("TILEWORK_SILERO is set"));
    let mut demo = Command::new(env!("CARGO_BIN_EXE_demo"));
    demo.args(["vad", "--json", "--weights"]);
    demo.args(["silero_vad_16k.safetensors", "test.wav"].map(|name| directory.join(name)));
    let printed: serde_json::Value =
        serde_json::from_slice(&demo.output().unwrap().stdout).unwrap();
    let actual = printed["probabilities"].as_array().unwrap();

    let bytes = std::fs::read(directory.join("test.probabilities.f32")).unwrap();
    let expected = bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes);
    assert_eq!((actual.len(), expected.len()), (1875, 1875));
    for (frame, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        let error = (actual.as_f64().unwrap() - f64::from(expected)).abs();
        assert!(error <= 1e-4, "frame {frame} is {actual}, not {expected}");
    }
}
