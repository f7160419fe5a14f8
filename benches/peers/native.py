"""Timers that are compiled programs, which avoids Python's call overhead."""

import os
import subprocess
from pathlib import Path

from timing import Timer

PEERS_HOME = Path(os.environ.get("PEERS_HOME") or Path.home() / ".cache/kernel-peers")


def create_program_timer(path: str, *arguments: object) -> Timer:
    """A program under PEERS_HOME that takes the budget first, and prints the median seconds."""
    words = [str(argument) for argument in arguments]
    return lambda budget: float(subprocess.check_output([PEERS_HOME / path, str(budget), *words]))
