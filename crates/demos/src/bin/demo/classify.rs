//! `demo classify`: runs an ImageNet classifier on an image.

use anyhow::{Context, Result, ensure};
use conv::Isa;
use demo_common::classifier::{CLASS_COUNT, IMAGE_SIZE, Model, normalize_pixels};
use demos::hub;
use demos::images::{crop_center, decode_image, read_image};
use demos::tensors::TensorFile;
use serde_json::{Value, json};
use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Instant;

/// A cat, photographed by Stefan van der Walt (CC0).
const DEFAULT_IMAGE: &[u8] = include_bytes!("../../../photos/chelsea.png");

/// timm's checkpoints have no class labels. This model's configuration has them, in the same order.
const LABELS_REPOSITORY: &str = "microsoft/resnet-50";

const TOP_K: usize = 5;

#[derive(clap::Args)]
pub struct Options {
    /// A JPEG, PNG, WebP or BMP file [default: a photo of a cat]
    image: Option<PathBuf>,
    /// resnet18, resnet50, mobilenetv2 or vgg16
    #[arg(long, default_value = "resnet18")]
    model: Model,
    /// The model's checkpoint, in safetensors format [default: timm's, from Hugging Face]
    #[arg(long, value_name = "FILE")]
    weights: Option<PathBuf>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    /// Put all the logits into the JSON
    #[arg(long, requires = "json")]
    logits: bool,
}

struct Prediction {
    class: usize,
    label: String,
    probability: f32,
}

pub fn run(options: Options) -> Result<()> {
    let Options { model, .. } = options;
    let decoded = match &options.image {
        Some(path) => read_image(path)?,
        None => decode_image(DEFAULT_IMAGE)?,
    };
    let mut image = crop_center(&decoded, model.crop_fraction, IMAGE_SIZE as u32).into_raw();
    normalize_pixels(&mut image);

    let download = || hub::fetch_file(model.repository, "model.safetensors");
    let file = TensorFile::open(&options.weights.map_or_else(download, Ok)?)?;
    let network = model.build(&mut |name, shape| file.read_tensor(name, shape), Isa::best())?;
    drop(file);

    // Running inside the pool avoids waking a worker for each layer.
    let (mut outputs, mut logits) = (Vec::new(), vec![0.0; CLASS_COUNT]);
    let seconds = rayon::scope(|_| {
        network.forward(&image, &mut outputs, &mut logits)?; // plans the graph
        let start = Instant::now();
        network.forward(&image, &mut outputs, &mut logits).map(|()| start.elapsed().as_secs_f64())
    })?;
    ensure!(
        logits.iter().all(|logit| logit.is_finite()),
        "the logits are not finite: the weights overflow f32"
    );

    let mut out = io::stdout().lock();
    let top = find_top_classes(&logits)?;
    if options.json {
        let entry = |Prediction { class, label, probability }| -> Value {
            json!({"class": class, "label": label, "probability": probability})
        };
        let top: Vec<Value> = top.into_iter().map(entry).collect();
        let mut result = json!({"model": model.name, "top": top, "seconds": seconds});
        if options.logits {
            result["logits"] = logits.into();
        }
        return Ok(writeln!(out, "{result}")?);
    }
    for Prediction { class, label, probability } in top {
        writeln!(out, "{:5.1}%  {class:3}  {label}", 100.0 * probability)?;
    }
    let (threads, isa) = (rayon::current_num_threads(), Isa::best());
    Ok(writeln!(out, "{} took {:.1} ms ({isa}, threads: {threads})", model.name, 1e3 * seconds)?)
}

/// Returns the `TOP_K` most probable classes, in descending order.
fn find_top_classes(logits: &[f32]) -> Result<Vec<Prediction>> {
    let mut probabilities = logits.to_vec();
    fc::softmax(&mut probabilities, CLASS_COUNT)?;
    let mut classes: Vec<usize> = (0..CLASS_COUNT).collect();
    classes.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    let labels = fetch_labels().unwrap_or_else(|error| {
        eprintln!("warning: cannot load the class labels: {error:#}");
        Value::Null
    });
    let entry = |&class: &usize| {
        let label = labels[class.to_string()].as_str();
        let label = label.map_or_else(|| format!("class {class}"), str::to_owned);
        Prediction { class, label, probability: probabilities[class] }
    };
    Ok(classes[..TOP_K].iter().map(entry).collect())
}

fn fetch_labels() -> Result<Value> {
    let config: Value =
        serde_json::from_slice(&fs::read(hub::fetch_file(LABELS_REPOSITORY, "config.json")?)?)?;
    config.get("id2label").cloned().with_context(|| format!("{LABELS_REPOSITORY} has no id2label"))
}
