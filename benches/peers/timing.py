"""The median time of a call, by the runner's rules, and the CPU's features."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

# Runs one variant of a case for a budget of seconds, and returns the median call's seconds.
Timer = Callable[[float], float]

# Runs a loaded model, and returns its outputs.
ModelCall = Callable[[], list[np.ndarray]]

MIN_SAMPLE_COUNT = 4


def create_timer(call: Callable[[], object]) -> Timer:
    def measure_median_seconds(budget: float) -> float:
        times: list[float] = []
        elapsed = 0.0
        while elapsed < budget or len(times) < MIN_SAMPLE_COUNT:
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
            elapsed += times[-1]
        return statistics.median(times[len(times) // 4 :])

    return measure_median_seconds


def read_cpu_flags() -> set[str]:
    cpuinfo = Path("/proc/cpuinfo")
    return set(cpuinfo.read_text().split()) if cpuinfo.exists() else set()


def detect_vnni() -> bool:
    """Whether the processor has VNNI, or Arm's equivalent."""
    return not read_cpu_flags().isdisjoint({"avx512_vnni", "avx_vnni", "asimddp"})


def detect_vector_lanes() -> int:
    """The f32 values in this processor's widest register, which blocked layouts follow."""
    flags = read_cpu_flags()
    return 16 if "avx512f" in flags else 8 if "avx" in flags else 4
