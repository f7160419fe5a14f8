//! The other libraries, each timed by a long-lived process of `peers/peers.py`.

use anyhow::{Context, Result, bail, ensure};
use benches::Isa;
use std::collections::BTreeSet;
use std::env;
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};

/// It times only int8 cases and models.
pub const EXACT_INT8_PEER: &str = "onnxruntime-u8u8";

const LAYER_PEERS: [&str; 8] =
    ["onednn", "openvino", "onnxruntime", EXACT_INT8_PEER, "ncnn", "pytorch", "openblas", "faer"];

pub const MODEL_PEERS: [&str; 5] = ["onnxruntime", EXACT_INT8_PEER, "openvino", "rten", "tract"];

/// The peers whose instruction set cannot be restricted.
const UNRESTRICTABLE_PEERS: [&str; 4] = ["onnxruntime", EXACT_INT8_PEER, "ncnn", "faer"];

/// The environment variables that restrict the other peers to AVX2.
const AVX2_VARIABLES: [(&str, &str); 4] = [
    ("ONEDNN_MAX_CPU_ISA", "AVX2"),
    ("ATEN_CPU_CAPABILITY", "avx2"),
    ("MKL_ENABLE_INSTRUCTIONS", "AVX2"),
    ("OPENBLAS_CORETYPE", "Haswell"),
];

pub struct Peer {
    name: &'static str,
    python: PathBuf,
    is_restricted_to_avx2: bool,
    /// Started on first use, and again after a case has crashed it.
    worker: Option<Worker>,
}

impl Peer {
    /// Installs the layers' peers that are named, or all if none is.
    pub fn install(names: &[String], isa: Isa) -> Result<Vec<Self>> {
        let is_restricted_to_avx2 = isa == Isa::Avx2 && isa != Isa::best();
        let mut peers = Vec::new();
        for (name, python) in install_selected(&LAYER_PEERS, names)? {
            peers.push(Self { name, python, is_restricted_to_avx2, worker: None });
            if is_restricted_to_avx2 && UNRESTRICTABLE_PEERS.contains(&name) {
                eprintln!("{name} cannot be restricted to AVX2, and uses its best instruction set");
            }
        }
        Ok(peers)
    }

    /// Returns the result's label and the median seconds, if the peer supports the case.
    pub fn time_case(&mut self, case: &str, budget: f64) -> Option<(String, f64)> {
        let mut request_time = || {
            let mut worker = self.worker.take().map_or_else(|| self.start_worker(), Ok)?;
            let reply = worker.send_request(&format!("{budget} {case}"))?;
            self.worker = Some(worker);
            anyhow::Ok(serde_json::from_str(&reply)?)
        };
        request_time().unwrap_or_else(|error| {
            eprintln!("{} failed on {case}: {error:#}", self.name);
            None
        })
    }

    fn start_worker(&self) -> Result<Worker> {
        let mut command = create_timer_command(&self.python, "peers/peers.py", self.name);
        if self.is_restricted_to_avx2 {
            command.envs(AVX2_VARIABLES);
        }
        Worker::start(command)
    }
}

/// The values of `--peers`.
pub fn list_names() -> BTreeSet<&'static str> {
    LAYER_PEERS.into_iter().chain(MODEL_PEERS).collect()
}

/// Installs the `candidates` that are named, or all if none is, and returns their interpreters. One
/// that cannot be installed is skipped.
pub fn install_selected(
    candidates: &[&'static str],
    names: &[String],
) -> Result<Vec<(&'static str, PathBuf)>> {
    if let Some(name) = names.iter().find(|name| !candidates.contains(&name.as_str())) {
        bail!("--peers: expected some of {} for these cases, got {name}", candidates.join(", "));
    }
    let mut peers = Vec::new();
    for &name in candidates.iter().filter(|&c| names.is_empty() || names.iter().any(|n| n == c)) {
        match install_peer(name) {
            Ok(python) => peers.push((name, python)),
            Err(error) => eprintln!("skipping {name}: {error:#}"),
        }
    }
    Ok(peers)
}

/// The command that runs `script` for the peer `name`, on as many threads as the pool has.
pub fn create_timer_command(python: &Path, script: &str, name: &str) -> Command {
    let mut command = Command::new(python);
    let threads = rayon::current_num_threads().to_string();
    command.arg("-B").arg(get_script_path(script)).args([name, "--threads", &threads]);
    // An inherited core type would restrict OpenBLAS to older, slower kernels.
    for (key, _) in env::vars_os().filter(|(k, _)| k.to_string_lossy().starts_with("OPENBLAS_")) {
        command.env_remove(key);
    }
    command.env("OMP_NUM_THREADS", threads).env("ORT_DISABLE_TELEMETRY", "1");
    command
}

/// Resolves a path that is relative to the benchmark's package.
pub fn get_script_path(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// Installs one peer unless it is installed, and returns the Python interpreter that runs its worker.
pub fn install_peer(name: &str) -> Result<PathBuf> {
    let mut bash = Command::new("bash");
    bash.arg(get_script_path("peers/install.sh")).arg(name).stderr(Stdio::inherit());
    let output = bash.output().context("cannot start bash")?;
    ensure!(output.status.success(), "install.sh failed");
    Ok(String::from_utf8(output.stdout)?.trim_end().into())
}

/// A child process that replies to each request line with one line.
///
/// It is stopped between requests, because most peers' threads spin for a while after a call, and
/// would take cores from the library that is timed next.
struct Worker {
    child: Child,
    requests: ChildStdin,
    replies: BufReader<ChildStdout>,
}

impl Worker {
    fn start(mut command: Command) -> Result<Self> {
        // When this process dies, the kernel sends SIGHUP to the orphaned, stopped process group.
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let (requests, replies) = child
            .stdin
            .take()
            .zip(child.stdout.take())
            .context("the worker has no stdin or stdout pipe")?;
        Ok(Self { child, requests, replies: BufReader::new(replies) })
    }

    fn send_request(&mut self, request: &str) -> Result<String> {
        self.set_running(true)?;
        writeln!(self.requests, "{request}")?;
        let mut reply = String::new();
        if self.replies.read_line(&mut reply)? == 0 {
            bail!("its process exited with {}", self.child.wait()?);
        }
        self.set_running(false)?;
        Ok(reply)
    }

    #[cfg(unix)]
    fn set_running(&self, running: bool) -> io::Result<()> {
        let signal = if running { libc::SIGCONT } else { libc::SIGSTOP };
        // SAFETY: `kill` touches no memory, and the id is that of a child not yet waited for.
        match unsafe { libc::kill(self.child.id().cast_signed(), signal) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    #[cfg(not(unix))]
    fn set_running(&self, _running: bool) -> io::Result<()> {
        Err(io::Error::other("the peers are timed on Unix only"))
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // These fail only if the process has already exited.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
