//! Downloads files from the Hugging Face Hub into the cache that `huggingface_hub` uses.

use anyhow::{Context, Result, ensure};
use std::fs::{self, File};
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, io, process};
use ureq::Agent;
use ureq::tls::{RootCerts, TlsConfig};

/// `huggingface_hub`'s default for both of its timeouts.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

/// The variables that locate the cache, in order of precedence, each with the path below it.
const CACHE_VARIABLES: [(&str, &str); 4] = [
    ("HF_HUB_CACHE", ""),
    ("HUGGINGFACE_HUB_CACHE", ""),
    ("HF_HOME", "hub"),
    ("XDG_CACHE_HOME", "huggingface/hub"),
];

/// Returns the path of `file` on the main branch of `model`, and downloads it if it is not cached.
///
/// `HF_HUB_CACHE`, `HF_HOME`, `HF_ENDPOINT`, `HF_HUB_OFFLINE`, `HF_HUB_ETAG_TIMEOUT` and
/// `HF_HUB_DOWNLOAD_TIMEOUT` have the meanings that `huggingface_hub` documents.
pub fn fetch_file(model: &str, file: &str) -> Result<PathBuf> {
    let directory = find_cache_directory()?.join(format!("models--{}", model.replace('/', "--")));
    let snapshot_path = |commit: &str| directory.join("snapshots").join(commit).join(file);
    let ref_path = directory.join("refs/main");
    if let Ok(commit) = fs::read_to_string(&ref_path)
        && snapshot_path(&commit).exists()
    {
        return Ok(snapshot_path(&commit));
    }
    ensure!(
        !is_offline(),
        "{file} of {model} is not in {}, and HF_HUB_OFFLINE forbids downloading it",
        directory.display()
    );
    let endpoint = read_variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
    let url = format!("{}/{model}/resolve/main/{file}", endpoint.trim_end_matches('/'));
    let download = || -> Result<PathBuf> {
        let download_agent = create_agent("HF_HUB_DOWNLOAD_TIMEOUT")?;
        let commit = resolve_commit(&url)?;
        eprintln!("downloading {url}");
        let body = download_agent.get(&url).call()?.into_body();
        write_atomically(&snapshot_path(&commit), body.into_reader())?;
        write_atomically(&ref_path, commit.as_bytes())?;
        Ok(snapshot_path(&commit))
    };
    download().with_context(|| format!("cannot download {url}"))
}

/// The value of an environment variable, unless it is unset or empty.
fn read_variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_offline() -> bool {
    let value = read_variable("HF_HUB_OFFLINE").or_else(|| read_variable("TRANSFORMERS_OFFLINE"));
    value.is_some_and(|value| ["1", "ON", "YES", "TRUE"].contains(&value.to_uppercase().as_str()))
}

/// The cache directory, with `~` and `$VARIABLE` expanded.
fn find_cache_directory() -> Result<PathBuf> {
    let home_directory = || env::home_dir()?.into_os_string().into_string().ok();
    let configured = CACHE_VARIABLES.iter().find_map(|(name, subdirectory)| {
        let value = read_variable(name)?;
        let path = shellexpand::full_with_context_no_errors(&value, home_directory, read_variable);
        Some(Path::new(&*path).join(subdirectory))
    });
    configured
        .or_else(|| Some(env::home_dir()?.join(".cache/huggingface/hub")))
        .context("there is no home directory for the cache: set HF_HOME")
}

/// Creates a client whose connection attempts and reads each time out after `timeout_variable`
/// seconds. It trusts the system's root certificates, as corporate proxies and mirrors require.
fn create_agent(timeout_variable: &str) -> Result<Agent> {
    let timeout = match read_variable(timeout_variable) {
        None => DEFAULT_TIMEOUT,
        Some(value) => {
            let seconds: NonZeroU32 = value.trim().parse().ok().with_context(|| {
                format!("{timeout_variable}: expected a positive integer of seconds, got {value:?}")
            })?;
            Duration::from_secs(seconds.get().into())
        }
    };
    let config = Agent::config_builder()
        .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
        .timeout_connect(Some(timeout))
        .timeout_per_read(Some(timeout));
    Ok(config.build().into())
}

/// Returns the commit hash of `url`. The Hub sends it in the response that redirects to storage.
fn resolve_commit(url: &str) -> Result<String> {
    let request = create_agent("HF_HUB_ETAG_TIMEOUT")?.head(url);
    let response = request.config().max_redirects(0).build().call()?;
    let header = response.headers().get("x-repo-commit");
    let commit = header.context("the response has no X-Repo-Commit header")?.to_str()?;
    ensure!(
        !commit.is_empty() && commit.bytes().all(|digit| digit.is_ascii_hexdigit()),
        "X-Repo-Commit: expected a hexadecimal hash, got {commit:?}"
    );
    Ok(commit.to_owned())
}

/// Writes to a temporary file and renames it, so that the cache never has a partial file.
fn write_atomically(path: &Path, mut contents: impl io::Read) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let temporary_path = path.with_extension(format!("{}.incomplete", process::id()));
    let result = io::copy(&mut contents, &mut File::create(&temporary_path)?);
    match result {
        Ok(_) => fs::rename(temporary_path, path),
        Err(error) => fs::remove_file(temporary_path).and(Err(error)),
    }
}
