"""The client's own threads, and the processes that cannot start one or will not wait for it."""

import dis
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator
from multiprocessing import current_process, util
from types import FrameType


class Background:
    """Keeps one thread at some work for as long as there is any.

    The thread claims the work itself. So a caller that is interrupted while starting it leaves no
    false record of a thread, and the next caller starts one.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._claim = threading.Lock()

    def start(self, has_work: Callable[[], bool], work: Callable[[], None]) -> bool:
        """Returns whether there now is a thread."""
        if self._claim.locked():
            return True
        main = threading.main_thread()
        if threading.current_thread() is main and not main.is_alive():  # in an exit handler
            return False
        try:
            threading.Thread(None, self._run, self._name, (has_work, work), daemon=True).start()
        except RuntimeError:
            return False
        return True

    def _run(self, has_work: Callable[[], bool], work: Callable[[], None]) -> None:
        # It looks again after letting go, for work that came as it was about to end.
        while has_work() and self._claim.acquire(blocking=False):
            try:
                work()
            finally:
                self._claim.release()


def at_exit(handler: Callable[[], None]) -> Callable[[], None]:
    """Runs the handler when this process ends, and returns a function that unregisters it.

    Unlike `atexit`, this also works in a child of `multiprocessing`, which ends by `os._exit`,
    and a forked child does not run its parent's handler.
    """
    return util.Finalize(None, handler, exitpriority=0).cancel


def will_end_unannounced() -> bool:
    """Whether this is a child that will end without running `at_exit`'s handlers.

    Nothing announces `os._exit`, but the function that will call it is already running, beneath
    the work that the child was forked for. A web server's worker has no such function.
    """
    for frame in _running() if os.getpid() != _FIRST_PID else ():
        names = frame.f_code.co_names
        if "_exit" in names and ("os" in names or "_exit" in frame.f_globals):
            return True
    return "PoolWorker" in current_process().name  # which its pool kills


def _running() -> Iterator[FrameType]:
    """The main thread's stack, down to `multiprocessing`, which runs the handlers as it ends."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0, inspect.currentframe())
    while frame and not str(frame.f_globals.get("__name__")).startswith("multiprocessing."):
        yield frame
        frame = frame.f_back


def _has_forked(frame: FrameType) -> bool:
    steps = dis.get_instructions(frame.f_code) if "fork" in frame.f_code.co_names else ()
    return any(step.argval == "fork" and step.offset < frame.f_lasti for step in steps)


# Any other process is a child. So is this one, if it is a job that imports after its fork.
_FIRST_PID = None if any(map(_has_forked, _running())) else os.getpid()
