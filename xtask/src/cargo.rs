//! Runs the Cargo that started this program.

use std::env;
use std::io;
use std::path::PathBuf;
use std::process::Command;

/// Creates the command for a Cargo subcommand on this workspace.
pub fn command(subcommand: &str) -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.arg(subcommand).arg("--manifest-path");
    cargo.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../Cargo.toml"));
    cargo
}

/// Builds one program in release mode, and returns its path.
///
/// `--workspace` resolves the same features for every program, so they share their dependencies.
pub fn build_release(program: &str, features: &[&str]) -> io::Result<PathBuf> {
    let mut cargo = command("build");
    cargo.args(["--release", "--workspace", "--bin", program]);
    if !cargo.args(["--features", &features.join(",")]).status()?.success() {
        return Err(io::Error::other(format!("could not build {program}")));
    }
    // This program is <target>/<profile>/xtask, whatever the target directory is.
    let mut path = env::current_exe()?;
    path.pop();
    path.set_file_name("release");
    Ok(path.join(program).with_extension(env::consts::EXE_EXTENSION))
}
