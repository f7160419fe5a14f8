//! `cargo xtask test-mpi`: the tests that need an MPI job.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use crate::cargo;
use crate::mpi::{Launcher, add_install_hint};

const USAGE: &str = "\
usage: cargo xtask test-mpi [--no-run]

Runs the distributed tests under mpirun on 1 to 7 ranks, each job with a timeout.
MPICC and MPIRUN select the MPI, and MPIRUN_FLAGS adds to the launcher's flags.
";

const PASS_TIMEOUT: Duration = Duration::from_secs(120);
const ABORT_TIMEOUT: Duration = Duration::from_secs(20);

/// Makes Open MPI and MPICH use TCP on the loopback interface instead of shared memory, where a
/// receiver can copy a message without the sender's progress.
const LOOPBACK_TCP_VARIABLES: [(&str, &str); 8] = [
    ("OMPI_MCA_pml", "ob1"),
    ("OMPI_MCA_btl", "self,tcp"),
    ("OMPI_MCA_btl_tcp_if_include", "lo"),
    ("MPIR_CVAR_NOLOCAL", "1"),
    ("FI_PROVIDER", "tcp"),
    ("FI_TCP_IFACE", "lo"),
    ("UCX_TLS", "self,tcp"),
    ("UCX_NET_DEVICES", "lo"),
];

#[derive(Clone, Copy, PartialEq)]
enum JobKind {
    Passes,
    PassesOverTcp,
    /// One rank terminates, which must end the whole job with an error.
    Aborts,
}

struct Job {
    /// The name of the test binary.
    target: &'static str,
    test: &'static str,
    /// A job that includes 1 also runs without the launcher.
    rank_counts: &'static [usize],
    kind: JobKind,
}

const fn define_suite(target: &'static str, test: &'static str) -> Job {
    Job { target, test, rank_counts: &[1, 2, 3, 4, 5, 7], kind: JobKind::Passes }
}

const fn define_job(test: &'static str, rank_counts: &'static [usize], kind: JobKind) -> Job {
    Job { target: "cluster", test, rank_counts, kind }
}

const JOBS: &[Job] = &[
    define_suite("cluster", "on_mpi"),
    define_suite("cluster", "convolution::on_mpi"),
    define_suite("lstm", "ranks::on_mpi"),
    define_job("mpi::join_uses_the_given_communicator", &[3], JobKind::Passes),
    define_job("mpi::join_rejects_single_threaded_mpi", &[2], JobKind::Passes),
    define_job("mpi::finalizing_mpi_leaves_the_world", &[3], JobKind::Passes),
    define_job("mpi::collectives_exceed_2_gib", &[2], JobKind::Passes),
    define_job("mpi::transfers_progress_during_compute", &[2], JobKind::PassesOverTcp),
    define_job("mpi::panic_in_a_layer_aborts", &[3], JobKind::Aborts),
    define_job("mpi::panic_between_calls_aborts", &[3], JobKind::Aborts),
    define_job("mpi::killed_rank_aborts", &[3], JobKind::Aborts),
];

pub fn run(arguments: &[OsString]) -> io::Result<()> {
    let is_build_only = match arguments {
        [] => false,
        [flag] if flag == "--no-run" => true,
        [flag] if flag == "--help" || flag == "-h" => {
            print!("{USAGE}");
            return Ok(());
        }
        _ => return Err(io::Error::other(USAGE)),
    };
    let launcher = Launcher::find()?;
    let executables = build_tests().map_err(add_install_hint)?;
    if is_build_only {
        return Ok(());
    }
    let mut failure_count = 0;
    for job in JOBS {
        let executable = find_executable(&executables, job.target)?;
        let singleton = job.rank_counts.contains(&1).then_some(None);
        for rank_count in singleton.into_iter().chain(job.rank_counts.iter().copied().map(Some)) {
            failure_count += usize::from(!run_job(job, executable, &launcher, rank_count)?);
        }
    }
    match failure_count {
        0 => Ok(()),
        _ => Err(io::Error::other(format!("{failure_count} jobs failed"))),
    }
}

/// Returns the paths of the test binaries. The packages and features are those of
/// `.ci/run tests`, so that nothing is compiled again after it.
fn build_tests() -> io::Result<Vec<PathBuf>> {
    let mut command = cargo::command("test");
    command.args(["--workspace", "--all-features"]);
    command.args(["--test=cluster", "--test=lstm", "--no-run"]);
    command.arg("--message-format=json-render-diagnostics").stderr(Stdio::inherit());
    let output = command.output()?;
    if !output.status.success() {
        return Err(io::Error::other("could not build the tests"));
    }
    let messages = String::from_utf8_lossy(&output.stdout);
    let values = messages.split(r#""executable":""#).skip(1);
    Ok(values.filter_map(|value| Some(value.split_once('"')?.0.into())).collect())
}

fn find_executable<'a>(executables: &'a [PathBuf], target: &str) -> io::Result<&'a Path> {
    let prefix = format!("{target}-");
    let is_match = |path: &&PathBuf| {
        path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(&prefix))
    };
    let executable = executables.iter().find(is_match).map(PathBuf::as_path);
    executable.ok_or_else(|| io::Error::other(format!("cargo built no test binary `{target}`")))
}

/// Runs one test, and returns whether its job ended as expected.
fn run_job(
    job: &Job,
    executable: &Path,
    launcher: &Launcher,
    rank_count: Option<usize>,
) -> io::Result<bool> {
    let timeout = if job.kind == JobKind::Aborts { ABORT_TIMEOUT } else { PASS_TIMEOUT };
    let mut command = launcher.create_command(executable, rank_count);
    command.args(["--ignored", "--nocapture", "--exact", job.test]);
    // The launchers of Open MPI and MPICH both enforce this.
    command.env("MPIEXEC_TIMEOUT", timeout.as_secs().to_string());
    command.env("EXPECTED_RANKS", rank_count.unwrap_or(1).to_string());
    if job.kind == JobKind::PassesOverTcp {
        let is_unset = |(name, _): &(&str, &str)| std::env::var_os(name).is_none();
        command.envs(LOOPBACK_TCP_VARIABLES.into_iter().filter(is_unset));
    }
    let start = Instant::now();
    let output = command.output()?;
    let (elapsed, log) = (start.elapsed(), [output.stdout, output.stderr].concat());
    let log = String::from_utf8_lossy(&log);

    let has_passed = if job.kind == JobKind::Aborts {
        let was_injected = log.contains("terminating one rank");
        let was_noticed = !output.status.success() && !log.contains("the call succeeded");
        was_injected && was_noticed && elapsed < timeout
    } else {
        output.status.success() && log.contains("running 1 test")
    };
    let launch = rank_count.map_or("without mpirun".into(), |count| format!("-n {count}"));
    let verdict = if has_passed { "ok" } else { "FAILED" };
    println!("{verdict:6} {:5.1} s  {} {}, {launch}", elapsed.as_secs_f64(), job.target, job.test);
    if !has_passed {
        println!("{log}");
    }
    Ok(has_passed)
}
