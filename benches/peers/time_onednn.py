"""oneDNN, through onednn.cpp. OMP_NUM_THREADS sets its thread count."""

import os
from collections.abc import Iterator

from case import CONVOLUTIONS, EPILOGUE, OPERATORS, POOLS, RECURRENT, Case
from native import create_program_timer
from timing import Timer, detect_vector_lanes

KINDS = {"gemm", "fc", "xnor", "softmax"} | CONVOLUTIONS | POOLS | RECURRENT
UNSUPPORTED_OPERATORS = {
    "sin",
    "erf",
    "pow",
    "argmax",
    "cubic",
    "pad",
    "depth_to_space",
    "space_to_depth",
}


def create_timers(case: Case, _threads: int) -> Iterator[Timer]:
    if case.is_supported(
        KINDS, {"cold", "dtype", "layout", "linear_before_reset", "ta", "tb"} | EPILOGUE
    ):
        keys = [f"{key}={value}" for key, value in (case.sizes | case.options).items()]
        for format_name in list_formats(case):
            yield create_program_timer("onednn-timer", case.kind, *keys, f"format={format_name}")
    elif case.kind in OPERATORS - {"attention"} and case.name not in UNSUPPORTED_OPERATORS:
        keys = [f"{key}={value}" for key, value in case.sizes.items()]
        keys += [f"{key}={','.join(map(str, values))}" for key, values in case.lists.items()]
        yield create_program_timer("onednn-timer", case.kind, *keys, f"op={case.name}")


def list_formats(case: Case) -> list[str]:
    """The layouts to compute in. An NCHW case's time includes its reorders."""
    if case.kind in POOLS:  # pooling does not accept format `any`
        uses_avx512 = detect_vector_lanes() == 16 and "ONEDNN_MAX_CPU_ISA" not in os.environ
        return ["nchw" if case.is_nchw else "nhwc", "nChw16c" if uses_avx512 else "nChw8c"]
    return ["any", "nchw"] if case.is_nchw else ["any"]
