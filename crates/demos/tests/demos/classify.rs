use conv::Isa;
use demo_common::classifier::{CLASS_COUNT, IMAGE_LEN, Model};
use serde_json::Value;
use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::{Command, Output};
use std::{env, fs};
use test_support::{assert_bitwise_equal, random, random_in};

const COFFEE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/photos/coffee.png");

fn run_classify(arguments: &[&dyn AsRef<OsStr>]) -> Output {
    Command::new(env!("CARGO_BIN_EXE_demo")).arg("classify").args(arguments).output().unwrap()
}

fn parse_json(output: Output) -> Value {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
fn logits_do_not_depend_on_the_batch() -> anyhow::Result<()> {
    let mut checkpoint = |_: &str, shape: &[usize]| {
        let range = if shape.len() == 1 { 0.5..1.0 } else { -0.1..0.1 };
        Ok(random_in(range, shape.iter().product(), 1))
    };
    let model: Model = "mobilenetv2".parse()?;
    let network = model.build(&mut checkpoint, Isa::best())?;
    let (images, mut outputs) = (random(3 * IMAGE_LEN, 2), Vec::new());
    let (mut single_logits, mut batch_logits) =
        (vec![0.0; CLASS_COUNT], vec![0.0; 3 * CLASS_COUNT]);
    network.forward(&images[2 * IMAGE_LEN..], &mut outputs, &mut single_logits)?;
    network.forward(&images, &mut outputs, &mut batch_logits)?;
    assert_bitwise_equal(&single_logits, &batch_logits[2 * CLASS_COUNT..], "the last image");
    assert_ne!(single_logits, batch_logits[..CLASS_COUNT]);
    Ok(())
}

#[test]
fn errors_name_the_invalid_file() {
    let missing = run_classify(&[&"no such photo.jpg"]);
    let photo_as_weights = run_classify(&[&"--weights", &COFFEE]);
    for (output, cause) in [
        (missing, "cannot read the image no such photo.jpg"),
        (photo_as_weights, "coffee.png is not a complete safetensors file"),
    ] {
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && message.contains(cause), "{message}");
    }
}

#[test]
#[ignore = "downloads the checkpoints"]
fn the_sample_images_are_classified_correctly() {
    let cat = parse_json(run_classify(&[&"--json"]));
    let coffee = parse_json(run_classify(&[&COFFEE, &"--json", &"--model", &"resnet50"]));
    for (result, class, label) in [(cat, 285, "Egyptian cat"), (coffee, 967, "espresso")] {
        let top = result["top"].as_array().unwrap();
        assert_eq!(
            (top.len(), &top[0]["class"], &top[0]["label"]),
            (5, &class.into(), &label.into())
        );
    }
}

/// `TILEWORK_IMAGENET` is a directory with `chelsea-224.png` and timm's f64 logits for it, by model.
#[test]
#[ignore = "downloads the checkpoints, and needs TILEWORK_IMAGENET"]
fn logits_match_timm() -> anyhow::Result<()> {
    let directory = PathBuf::from(env::var("TILEWORK_IMAGENET")?);
    let reference = fs::read(directory.join("chelsea-224.logits.json"))?;
    let reference: Value = serde_json::from_slice(&reference)?;
    let parse_numbers = |list: &Value| serde_json::from_value::<Vec<f64>>(list.clone());
    for model in Model::ALL {
        let photo = directory.join("chelsea-224.png");
        let result =
            parse_json(run_classify(&[&photo, &"--model", &model.name, &"--json", &"--logits"]));
        let (actual, expected) =
            (parse_numbers(&result["logits"])?, parse_numbers(&reference[model.repository])?);
        assert_eq!([actual.len(), expected.len()], [CLASS_COUNT; 2]);
        let error = actual.iter().zip(expected).map(|(a, b)| (a - b).abs()).fold(0.0, f64::max);
        println!("{}: {error:.1e}", model.name);
        assert!(error < 1e-3, "{}: the largest error is {error}", model.name);
    }
    Ok(())
}
