"""A throwaway service, for the tests of an application."""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from banditd._clients import Client

__all__ = ["service"]

# In seconds, and long enough for a busy CI machine.
_START_TIMEOUT, _CALL_TIMEOUT = 120.0, 30.0
_START_POLL = 0.01
_SERVING = re.compile(r"serving gRPC on ([\d.:]+)\s")

# Only what Python needs to run. Any other variable may be the developer's Redis, token or proxy.
_INHERITED = re.compile(r"PATH|HOME|TMPDIR|LANG|(PYTHON|LC_|LD_|DYLD_).*")
# It watches its parent rather than a pipe, which the parent's forks would hold open. The parent's
# path comes last, so that no module of the application's hides one that the service needs.
_PROGRAM = """
import os, sys, threading, time

def end_with_parent():
    while os.getppid() == {parent}:
        time.sleep(0.1)
    os._exit(1)

threading.Thread(target=end_with_parent, daemon=True).start()
sys.path += {path!r}
from banditd_service.__main__ import main
main()
"""


@contextmanager
def service(*, seed: int = 1) -> Iterator[Client]:
    """Starts an empty service that needs no Redis, and gives a patient client of it.

    The client's `target` is the address, for other clients and processes. The service keeps its
    state in memory, and ends with the block or with this process. With the same `seed`, the same
    calls in the same order get the same arms, except that a `traffic_share` enrols other units.
    """
    if find_spec("banditd_service") is None:
        raise ModuleNotFoundError(
            "banditd.testing.service() needs the service. In place of `banditd-client`, install "
            "`banditd`, which includes the client.",
            name="banditd_service",
        )
    program = _PROGRAM.format(parent=os.getpid(), path=list(map(str, sys.path)))
    flags = ["--listen=127.0.0.1:0", "--http=off", "--redis=memory://", f"--seed={seed}"]
    with (
        tempfile.TemporaryFile() as log,  # a pipe that nobody reads would fill and block
        subprocess.Popen(
            [sys.executable, "-P", "-c", program, "serve", *flags],
            env={name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            process_group=0,  # out of reach of a Ctrl-C that is meant for a debugger
        ) as process,
    ):
        try:
            with Client(_await_address(process, log.fileno()), timeout=_CALL_TIMEOUT) as client:
                yield client
        finally:
            process.kill()


def _await_address(process: subprocess.Popen[bytes], log: int) -> str:
    deadline = time.monotonic() + _START_TIMEOUT
    while True:
        status = process.poll()
        # Not `read`, which would move the position at which the service writes.
        output = os.pread(log, os.fstat(log).st_size, 0).decode(errors="replace")
        if status is not None or time.monotonic() > deadline:
            how = "did not start in time" if status is None else f"ended with status {status}"
            raise RuntimeError(f"banditd {how}. It wrote:\n{output}")
        if serving := _SERVING.search(output):
            return serving[1]
        time.sleep(_START_POLL)
