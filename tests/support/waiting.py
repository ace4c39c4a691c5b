"""Waiting for conditions, and free ports."""

import random
import socket
import time
from contextlib import suppress


def wait_for(condition, what="the condition", timeout=30.0, ignoring=()):
    """Polls until `condition` gives something true, and returns that."""
    deadline = time.monotonic() + timeout
    while True:
        with suppress(*ignoring):
            if result := condition():
                return result
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout:g} s for {what}")
        time.sleep(0.02)


def free_port():
    """Below the range that the system hands out, so that it stays free across a restart."""
    while True:
        port = random.SystemRandom().randrange(12_000, 32_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
