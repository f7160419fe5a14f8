"""Times one ONNX model on one peer, for `cargo xtask bench --models --peers`.

It reads DIRECTORY/input.N.npy, writes DIRECTORY/output.N.npy, and prints one line of JSON:

  seconds       the median warm call
  load_seconds  from the start of loading to the end of the first call
  memory_bytes  the peak resident set size, less that of the interpreter, library and inputs
"""

import argparse
import importlib
import json
import os
import time
from itertools import count, takewhile
from pathlib import Path

import numpy as np

from native import PEERS_HOME
from timing import create_timer


def read_status_bytes(key: str) -> int:
    """A memory counter of this process, or 0 on systems without Linux's /proc."""
    status = Path("/proc/self/status")
    lines = status.read_text().splitlines() if status.exists() else []
    return next((int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{key}:")), 0)


def measure_model(peer: str, model: Path, directory: Path, threads: int, budget: float) -> None:
    library = importlib.import_module(f"time_{peer.replace('-', '_')}")
    paths = takewhile(Path.exists, (directory / f"input.{index}.npy" for index in count()))
    inputs = [np.load(path) for path in paths]
    baseline_bytes = read_status_bytes("VmRSS")
    start = time.perf_counter()
    call = library.load_model(model, inputs, threads)
    call()
    load_seconds = time.perf_counter() - start
    seconds = create_timer(call)(budget)
    memory_bytes = read_status_bytes("VmHWM") - baseline_bytes
    for index, output in enumerate(call()):
        np.save(directory / f"output.{index}.npy", output)
    result = {"seconds": seconds, "load_seconds": load_seconds, "memory_bytes": memory_bytes}
    print(json.dumps(result))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer")
    parser.add_argument("model", type=Path)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--budget", type=float, default=1)
    args = parser.parse_args()
    arguments = args.model, args.directory, args.threads, args.budget
    if args.peer == "rten":
        program = PEERS_HOME / "rten/target/release/rten-timer"
        os.execv(program, [str(word) for word in (program, *arguments)])
    measure_model(args.peer, *arguments)


if __name__ == "__main__":
    main()
