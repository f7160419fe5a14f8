"""OpenBLAS, through NumPy. OMP_NUM_THREADS sets its thread count."""

from collections.abc import Iterator

import numpy as np

from case import Case, random
from timing import Timer, create_timer


def create_timers(case: Case, _threads: int) -> Iterator[Timer]:
    if case.is_supported({"gemm", "fc"}, {"ta", "tb"}):
        if case.kind == "gemm":
            a, b, c = case.generate_operands()
        else:
            n, inputs, outputs = case.get_sizes("n", "in", "out")
            a, b, c = random(n, inputs), random(outputs, inputs).T, random(n, outputs)
        yield create_timer(lambda: np.matmul(a, b, out=c))
