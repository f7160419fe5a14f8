//! `cargo xtask`: builds the project's programs in release mode and runs them.

mod cargo;
mod mpi;
mod test_mpi;

use std::env;
use std::ffi::OsString;
use std::io;
use std::process::{Command, ExitCode};

const USAGE: &str = "\
usage: cargo xtask COMMAND [ARGUMENTS]

commands (each takes --help):
  run       run an ONNX model
  bench     time the layers, check their results, and compare them with other libraries
  demo      run a trained network
  test-mpi  run the distributed tests under mpirun
";

fn main() -> ExitCode {
    let mut args = env::args_os().skip(1);
    let command = args.next().unwrap_or_default();
    let arguments: Vec<OsString> = args.collect();
    let result = match command.to_str() {
        Some(program @ ("run" | "bench" | "demo")) => launch_program(program, &arguments),
        Some("test-mpi") => test_mpi::run(&arguments).map(|()| ExitCode::SUCCESS),
        Some("help" | "--help" | "-h") => {
            print!("{USAGE}");
            Ok(ExitCode::SUCCESS)
        }
        _ => {
            eprint!("{USAGE}");
            Ok(ExitCode::from(2))
        }
    };
    result.unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::FAILURE
    })
}

/// Builds a program and runs it in the caller's directory, on MPI if it has `--ranks`.
fn launch_program(program: &str, arguments: &[OsString]) -> io::Result<ExitCode> {
    let Some(ranks) = mpi::parse_rank_count(arguments)? else {
        return run_command(Command::new(cargo::build_release(program, &[])?).args(arguments));
    };
    let launcher = mpi::Launcher::find()?;
    let program = cargo::build_release(program, &["benches/mpi", "demos/mpi", "model-runner/mpi"])
        .map_err(mpi::add_install_hint)?;
    run_command(launcher.create_command(&program, Some(ranks)).args(arguments))
}

/// Runs a command to completion, and returns its exit code.
fn run_command(command: &mut Command) -> io::Result<ExitCode> {
    let status = command.status()?;
    match status.code() {
        Some(code) => Ok(u8::try_from(code).map_or(ExitCode::FAILURE, ExitCode::from)),
        None => {
            Err(io::Error::other(format!("{:?} terminated with {status}", command.get_program())))
        }
    }
}
