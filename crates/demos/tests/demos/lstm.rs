use demos::classic_lstm::LstmProblem;
use std::process::Command;

const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/inputs/lstm.txt");
const TEXT: &str = include_str!("../../inputs/lstm.txt");

/// Computes each step's h in f64 from the sample file, which has 2 steps and n = 3.
fn compute_expected() -> Vec<f64> {
    let numbers: Vec<f64> = TEXT.split_whitespace().map(|word| word.parse().unwrap()).collect();
    let (inputs, weights) = numbers[2..].as_chunks::<9>().0.split_at(2);
    let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
    let (mut h, mut c) = ([0.0; 9], [0.0; 9]);
    let step = |x: &[f64; 9]| {
        let product = |w: &[f64; 9], v: &[f64; 9], index: usize| -> f64 {
            (0..3).map(|k| w[index / 3 * 3 + k] * v[k * 3 + index % 3]).sum()
        };
        h = std::array::from_fn(|index| {
            let [i, f, g, o] = [0, 2, 4, 6]
                .map(|w| product(&weights[w], x, index) + product(&weights[w + 1], &h, index));
            c[index] = sigmoid(f) * c[index] + sigmoid(i) * g.tanh();
            sigmoid(o) * c[index].tanh()
        });
        h
    };
    inputs.iter().flat_map(step).collect()
}

#[test]
fn the_program_prints_each_steps_h() {
    let mut runs = vec![vec![]];
    if !cfg!(feature = "mpi") {
        runs.extend(["units", "batch", "gates"].map(|split| vec!["--ranks=4", "--split", split]));
    }
    for options in runs {
        let output =
            Command::new(env!("CARGO_BIN_EXE_demo")).args(["lstm", PATH]).args(&options).output();
        let text = String::from_utf8(output.unwrap().stdout).unwrap();
        let rows = text.lines().filter(|line| !line.starts_with("step"));
        let h: Vec<f64> =
            rows.flat_map(str::split_whitespace).map(|word| word.parse().unwrap()).collect();
        assert_eq!(h.len(), 18, "{options:?}");
        assert!(
            h.iter().zip(compute_expected()).all(|(h, expected)| (h - expected).abs() < 1e-6),
            "{text}"
        );
    }
}

#[test]
fn encodings_and_line_endings_parse_identically() {
    let clean = LstmProblem::parse(TEXT.as_bytes()).unwrap();
    let windows = format!("\u{feff}{}", TEXT.replace('\n', "\r\n").replace(' ', "\t"));
    let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [windows.into_bytes(), utf16, TEXT.replace('\n', " ").into_bytes()] {
        assert_eq!(LstmProblem::parse(&bytes).unwrap(), clean);
    }
}

#[test]
fn errors_give_the_line_and_the_expected_token() {
    for (text, message) in [
        ("", "the file ends after line 1, before the number of steps"),
        ("1\r\n0", "line 2: n must be a positive integer"),
        ("1 1\n\n0,5", "line 3: row 1, column 1 of the input of step 1 must be a finite number"),
        ("1 1\n1\n2 3\nNaN", "line 4: row 1, column 1 of W_x of gate f must be a finite number"),
        ("1 1\n1\n2 3 4 5 6 7 8\n", "ends after line 3, before row 1, column 1 of W_h of gate o"),
        ("1 1\n1\n2 3 4 5 6 7 8 9\n10", "line 4: \"10\" is an extra token"),
        ("9999999999 9999999999 1", "before row 1, column 2 of the input of step 1"),
    ] {
        let error = LstmProblem::parse(text.as_bytes()).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}
