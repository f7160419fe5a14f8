//! Starting programs under `mpirun`.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, io};

const INSTALL_HINT: &str = "\
This needs Open MPI or MPICH, and libclang to build against it:
  Debian, Ubuntu  sudo apt-get install openmpi-bin libopenmpi-dev libclang-dev
  Fedora          sudo dnf install openmpi-devel clang-devel && module load mpi
  macOS           brew install open-mpi
For an MPI that is not on the PATH, set MPICC and MPIRUN to its mpicc and mpirun.";

/// Returns the value of `--ranks` among a program's arguments.
pub fn parse_rank_count(arguments: &[OsString]) -> io::Result<Option<usize>> {
    let mut arguments = arguments.iter().map(|argument| argument.to_string_lossy());
    let is_option = |argument: &str| argument == "--ranks" || argument.starts_with("--ranks=");
    let Some(option) = arguments.find(|argument| is_option(argument)) else {
        return Ok(None);
    };
    let value = option.strip_prefix("--ranks=").map(|value| value.to_owned().into());
    let value = value.or_else(|| arguments.next()).unwrap_or_default();
    match value.parse() {
        Ok(rank_count @ 1..) => Ok(Some(rank_count)),
        _ => Err(io::Error::other(format!("--ranks: expected a positive integer, got {value:?}"))),
    }
}

/// Appends the packages to install to the error of a build with the `mpi` feature.
pub fn add_install_hint(error: io::Error) -> io::Error {
    io::Error::other(format!("{error}\n{INSTALL_HINT}"))
}

/// `mpirun`, with the flags and the environment that its MPI implementation needs.
pub struct Launcher {
    program: String,
    flags: Vec<String>,
    environment: Vec<(&'static str, OsString)>,
}

impl Launcher {
    /// Uses `MPIRUN` or the launcher on the `PATH`, and appends the flags in `MPIRUN_FLAGS`.
    pub fn find() -> io::Result<Self> {
        let names = env::var("MPIRUN").map_or(vec!["mpirun".into(), "mpiexec".into()], |n| vec![n]);
        let (program, version) = (names.iter())
            .find_map(|name| Some((name.clone(), read_stdout(name, "--version")?)))
            .ok_or_else(|| {
                add_install_hint(io::Error::other(format!("cannot run {}", names[0])))
            })?;

        let (mut flags, mut environment) = (Vec::new(), Vec::new());
        if version.contains("Open MPI") || version.contains("OpenRTE") {
            // By default it binds each rank to one core, and rejects more ranks than cores.
            flags.extend(["--bind-to", "none", "--oversubscribe"]);
            if read_stdout("id", "-u").is_some_and(|id| id.trim() == "0") {
                flags.push("--allow-run-as-root");
            }
            // Open MPI 4's `--quiet`. Version 5 rejects the flag, and ignores the variable.
            environment.push(("OMPI_MCA_orte_execute_quiet", "1".into()));
        }
        if let Some(directory) = find_library_directory(&program) {
            let inherited = env::var_os("LD_LIBRARY_PATH");
            let paths = [directory].into_iter().chain(inherited.iter().flat_map(env::split_paths));
            environment
                .push(("LD_LIBRARY_PATH", env::join_paths(paths).map_err(io::Error::other)?));
        }
        let user_flags = env::var("MPIRUN_FLAGS").unwrap_or_default();
        flags.extend(user_flags.split_whitespace());
        Ok(Self { program, flags: flags.into_iter().map(String::from).collect(), environment })
    }

    /// Returns a command that runs `program` on `rank_count` ranks, or as an MPI singleton.
    pub fn create_command(&self, program: &Path, rank_count: Option<usize>) -> Command {
        let mut command = Command::new(rank_count.map_or(program, |_| Path::new(&self.program)));
        if let Some(rank_count) = rank_count {
            command.args(&self.flags).args(["-n", &rank_count.to_string()]).arg(program);
        }
        command.envs(self.environment.iter().cloned());
        command
    }
}

/// Returns `PREFIX/lib` if the launcher is in `PREFIX/bin` and its library is there. Programs are
/// linked without an rpath, and would otherwise load the system's MPI.
fn find_library_directory(launcher: &str) -> Option<PathBuf> {
    let search_path = env::var_os("PATH").unwrap_or_default();
    let mut candidates = env::split_paths(&search_path).map(|directory| directory.join(launcher));
    let directory = candidates.find(|path| path.is_file())?.parent()?.with_file_name("lib");
    directory.join("libmpi.so").exists().then_some(directory)
}

fn read_stdout(program: &str, argument: &str) -> Option<String> {
    let output = Command::new(program).arg(argument).output().ok()?;
    Some(String::from_utf8_lossy(&output.stdout).into_owned())
}
