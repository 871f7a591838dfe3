"""Waiting for what must happen. Tests never sleep in the hope that it has."""

import time
from collections.abc import Callable
from typing import TypeVar

DEADLINE = 30.0  # Seconds. Generous, since a test shares its cores with many others.

T = TypeVar("T")


def wait_for(probe: Callable[[], T | None], what: str, seconds: float = DEADLINE) -> T:
    """Polls until `probe()` is true, and returns its value."""
    deadline = time.monotonic() + seconds
    while not (value := probe()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.02)
    return value
