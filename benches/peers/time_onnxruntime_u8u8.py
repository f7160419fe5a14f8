"""ONNX Runtime's exact int8 mode, which stores the weights as u8 so that no sum saturates."""

from collections.abc import Iterator
from functools import partial

import time_onnxruntime
from case import Case
from timing import Timer

load_model = partial(time_onnxruntime.load_model, is_exact=True)


def create_timers(case: Case, threads: int) -> Iterator[Timer]:
    return time_onnxruntime.create_int8_timers(case, threads, is_exact=True)
