//! `demo binary`: classifies CIFAR-10 images with a binary network.

use anyhow::{Context, Result};
use demos::binary::{IMAGE_SIZE, Image, LABELS, Network, Scores};
use demos::images::{crop_center, decode_image};
use serde_json::json;
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Instant;
use xnor_conv::Isa;

/// The size of a CIFAR-10 record: a label byte, then an image.
const RECORD_BYTES: usize = 1 + size_of::<Image>();

#[derive(clap::Args)]
pub struct Options {
    /// The directory bnn/params/cifar10/cnvW1A1 of github.com/Xilinx/BNN-PYNQ
    #[arg(long, value_name = "DIR")]
    params: PathBuf,
    /// Files of CIFAR-10's binary version, or JPEG, PNG, WebP or BMP files
    #[arg(required = true)]
    images: Vec<PathBuf>,
    /// Print each image's ten scores as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let network = Network::load(&options.params)?;
    let files: Vec<_> =
        options.images.iter().map(|path| read_images(path)).collect::<Result<_>>()?;
    let (images, labels): (Vec<_>, Vec<_>) = files.into_iter().flatten().unzip();

    network.compute_scores(&images[..1])?; // starts the threads, and packs the first layer
    let start = Instant::now();
    let scores = network.compute_scores(&images)?;
    let images_per_second = images.len() as f64 / start.elapsed().as_secs_f64();

    let mut out = io::stdout().lock();
    if options.json {
        return Ok(writeln!(out, "{}", json!({"scores": scores}))?);
    }
    let (mut correct_count, mut labelled_count) = (0, 0);
    for (index, (scores, label)) in scores.iter().zip(labels).enumerate() {
        let class = find_top_class(scores);
        let mismatch = label.filter(|&label| label != class);
        let suffix = mismatch.map(|label| format!(" (labelled {})", LABELS[label]));
        writeln!(out, "{index:5}  {}{}", LABELS[class], suffix.unwrap_or_default())?;
        correct_count += usize::from(label == Some(class));
        labelled_count += usize::from(label.is_some());
    }
    if labelled_count > 0 {
        let percent = 100.0 * correct_count as f64 / labelled_count as f64;
        writeln!(out, "accuracy: {correct_count} of {labelled_count} ({percent:.1}%)")?;
    }
    let (threads, isa) = (rayon::current_num_threads(), Isa::best());
    Ok(writeln!(out, "{images_per_second:.0} images a second ({isa}, threads: {threads})")?)
}

/// The first class with the highest score.
fn find_top_class(scores: &Scores) -> usize {
    (0..scores.len()).rev().max_by_key(|&class| scores[class]).unwrap_or(0)
}

/// Reads the images of a file, with their labels if it holds CIFAR records.
fn read_images(path: &Path) -> Result<Vec<(Image, Option<usize>)>> {
    let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    // No supported image format starts with a byte below 10.
    if let (records @ [_, ..], []) = bytes.as_chunks::<RECORD_BYTES>()
        && records.iter().all(|record| usize::from(record[0]) < LABELS.len())
    {
        return Ok(records
            .iter()
            .map(|&[label, image @ ..]| (image, Some(label.into())))
            .collect());
    }
    let image = decode_image(&bytes).with_context(|| {
        let records = format!(
            "complete CIFAR-10 records of {RECORD_BYTES} bytes, each with a label below 10"
        );
        format!(
            "{}, of {} bytes, is neither {records}, nor an image file",
            path.display(),
            bytes.len()
        )
    })?;
    let pixels = crop_center(&image, 1.0, IMAGE_SIZE as u32).into_raw();
    let value = |index: usize| {
        pixels[index % (IMAGE_SIZE * IMAGE_SIZE) * 3 + index / (IMAGE_SIZE * IMAGE_SIZE)]
    };
    Ok(vec![(std::array::from_fn(|index| (255.0 * value(index)).round() as u8), None)])
}
