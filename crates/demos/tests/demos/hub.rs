//! The Hub's environment variables, through `demo classify` and a mock server on loopback.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fs, thread};

const SNAPSHOT: &str = "models--timm--resnet18.a1_in1k/snapshots/abc123";

/// The mock's checkpoint is invalid, so the program ends with this once it has the file.
const INVALID_CHECKPOINT: &str = "abc123/model.safetensors is not a complete safetensors file";

#[derive(Clone, Copy, PartialEq)]
enum Stall {
    Never,
    BeforeHeaders,
    DuringBody,
}

struct MockHub {
    endpoint: String,
    connection_count: Arc<AtomicUsize>,
    home_directory: PathBuf,
}

impl MockHub {
    fn start(test_name: &str, stall: Stall) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}/", listener.local_addr().unwrap());
        let connection_count = Arc::new(AtomicUsize::new(0));
        let counter = Arc::clone(&connection_count);
        thread::spawn(move || {
            for stream in listener.incoming() {
                counter.fetch_add(1, Ordering::SeqCst);
                handle_request(&stream.unwrap(), stall);
            }
        });
        let home_directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join("hub").join(test_name);
        if home_directory.exists() {
            fs::remove_dir_all(&home_directory).unwrap();
        }
        fs::create_dir_all(&home_directory).unwrap();
        Self { endpoint, connection_count, home_directory }
    }

    /// Runs `demo classify` with only `variables` set, and asserts that it fails with `expected`.
    #[track_caller]
    fn assert_failure(&self, variables: &[(&str, &str)], expected: &str) {
        let mut demo = Command::new(env!("CARGO_BIN_EXE_demo"));
        demo.arg("classify").current_dir(&self.home_directory).env_clear();
        demo.env("HOME", &self.home_directory).env("HF_ENDPOINT", &self.endpoint);
        let output = demo.envs(variables.iter().copied()).output().unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && message.contains(expected), "{variables:?}: {message}");
    }
}

fn handle_request(mut stream: &TcpStream, stall: Stall) {
    let lines = BufReader::new(stream).lines().map(Result::unwrap);
    let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    assert!(request[0].contains(" /timm/resnet18.a1_in1k/resolve/main/model.safetensors "));
    if stall != Stall::BeforeHeaders {
        let body = match stall {
            _ if request[0].starts_with("HEAD") => "",
            Stall::DuringBody => "12",
            _ => "1234",
        };
        let headers = "X-Repo-Commit: abc123\r\nContent-Length: 4\r\nConnection: close";
        write!(stream, "HTTP/1.1 200 OK\r\n{headers}\r\n\r\n{body}").unwrap();
    }
    // Blocks until the client closes or resets the connection.
    let _ = stream.read_to_end(&mut Vec::new());
}

#[test]
#[cfg(unix)]
fn cache_variables_are_expanded() {
    let hub = MockHub::start("expansion", Stall::Never);
    for (variables, cache) in [
        (&[][..], ".cache/huggingface/hub"),
        (&[("HF_HOME", "~/a")], "a/hub"),
        (&[("HF_HOME", "~/unused"), ("HF_HUB_CACHE", "$HOME/b")], "b"),
        (&[("HF_HOME", ""), ("XDG_CACHE_HOME", "~/c")], "c/huggingface/hub"),
    ] {
        hub.assert_failure(variables, INVALID_CHECKPOINT);
        let path = hub.home_directory.join(cache).join(SNAPSHOT).join("model.safetensors");
        assert_eq!(fs::read(path).unwrap(), b"1234");
    }
}

#[test]
fn offline_mode_uses_only_the_cache() {
    let hub = MockHub::start("offline", Stall::Never);
    let offline = |value| [("HF_HOME", "cache"), ("HF_HUB_OFFLINE", value)];
    for value in ["1", "true", "ON", "Yes"] {
        hub.assert_failure(&offline(value), "HF_HUB_OFFLINE forbids");
    }
    assert_eq!(hub.connection_count.load(Ordering::SeqCst), 0);
    hub.assert_failure(&offline("0"), INVALID_CHECKPOINT);
    hub.assert_failure(&offline("1"), INVALID_CHECKPOINT);
    assert_eq!(hub.connection_count.load(Ordering::SeqCst), 2);
}

#[test]
fn a_stalled_download_times_out_and_leaves_no_file() {
    let hub = MockHub::start("stalled-body", Stall::DuringBody);
    let variables = |timeout| [("HF_HUB_CACHE", "."), ("HF_HUB_DOWNLOAD_TIMEOUT", timeout)];
    hub.assert_failure(&variables("soon"), "HF_HUB_DOWNLOAD_TIMEOUT: expected");
    hub.assert_failure(&variables("1"), "timeout");
    assert_eq!(fs::read_dir(hub.home_directory.join(SNAPSHOT)).unwrap().count(), 0);
}

#[test]
fn a_stalled_metadata_request_times_out() {
    let hub = MockHub::start("stalled-headers", Stall::BeforeHeaders);
    hub.assert_failure(&[("HF_HOME", "."), ("HF_HUB_ETAG_TIMEOUT", "1")], "timeout");
}
