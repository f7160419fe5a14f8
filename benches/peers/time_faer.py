"""faer, through faer/src/main.rs."""

from collections.abc import Iterator

from case import Case
from native import create_program_timer
from timing import Timer


def create_timers(case: Case, threads: int) -> Iterator[Timer]:
    if case.is_supported({"gemm"}, {"ta", "tb"}):
        transposed = (case.options.get(key, 0) for key in ("ta", "tb"))
        yield create_program_timer(
            "faer/target/release/faer-timer", threads, *case.get_sizes(*"mnk"), *transposed
        )
