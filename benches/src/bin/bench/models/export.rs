//! Finds the models, and exports those that are absent.

use crate::peers::{get_script_path, install_peer};
use anyhow::{Context, Result, bail, ensure};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, io};

/// The models that `models/export_models.py` defines.
const MODEL_NAMES: [&str; 14] = [
    "resnet18",
    "resnet50",
    "mobilenetv2",
    "mobilenetv3",
    "efficientnet_b0",
    "convnext",
    "unet",
    "yolov8n",
    "edsr",
    "crnn",
    "gru_denoiser",
    "r3d_18",
    "hifigan",
    "minilm",
];

/// The quantised models, which it writes with `--quantize`. The name `int8` selects them all.
const INT8_NAMES: [&str; 4] = ["resnet18.int8", "resnet50.int8", "mobilenetv2.int8", "unet.int8"];

/// Returns the paths of the models that are named, or of all f32 models if none is. A name may also be
/// that of any other model in the directory.
pub fn export_absent_models(names: &[String], directory: Option<&Path>) -> Result<Vec<PathBuf>> {
    let directory = directory.map_or_else(get_default_directory, |path| Ok(path.into()))?;
    let names = match names {
        [] => MODEL_NAMES.to_vec(),
        _ => names
            .iter()
            .flat_map(|name| if name == "int8" { INT8_NAMES.to_vec() } else { vec![&**name] })
            .collect(),
    };
    let get_path = |name: &&str| directory.join(format!("{name}.onnx"));
    let absent_names = Vec::from_iter(names.iter().filter(|name| !get_path(name).exists()));
    let known_names = [&MODEL_NAMES[..], &INT8_NAMES].concat();
    if let Some(name) = absent_names.iter().find(|name| !known_names.contains(name)) {
        let (known, directory) = (known_names.join(", "), directory.display());
        bail!("--models: expected one of {known}, or a model in {directory}, got {name}");
    }
    if !absent_names.is_empty() {
        let mut command = Command::new(install_peer("exporter")?);
        eprintln!("exporting {absent_names:?} to {}", directory.display());
        command.arg("-B").arg(get_script_path("models/export_models.py"));
        command.args(absent_names.iter().map(|name| name.trim_end_matches(".int8")));
        command.args(
            absent_names.iter().any(|name| INT8_NAMES.contains(name)).then_some("--quantize"),
        );
        command.arg("--output-directory").arg(&directory).stdout(io::stderr());
        ensure!(command.status()?.success(), "export_models.py failed");
    }
    Ok(names.iter().map(get_path).collect())
}

fn get_default_directory() -> Result<PathBuf> {
    let default_home = || env::home_dir().map(|home| home.join(".cache/kernel-models"));
    let home = env::var_os("MODELS_HOME").map(PathBuf::from).or_else(default_home);
    Ok(home.context("there is no home directory: pass --model-directory")?.join("models"))
}
