"""The client's own threads, and the processes that cannot start one or will not wait for it."""

import sys
import threading
from collections.abc import Callable
from multiprocessing import current_process, util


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
    """Runs the handler when this process ends, and returns a function that calls that off.

    Unlike `atexit`, this also works in a child of `multiprocessing`, which ends by `os._exit`,
    and a forked child does not run its parent's handler.
    """
    return util.Finalize(None, handler, exitpriority=0).cancel


def will_end_unannounced() -> bool:
    """Whether `at_exit` is of no use in this process.

    It is not if its handlers have run; in a pool of `multiprocessing` or Celery, whose processes
    are killed or end by `os._exit`; or in a job of RQ, which has a fork that ends in that way too.
    """
    if util.is_exiting() or "PoolWorker" in current_process().name:
        return True
    current_job = getattr(sys.modules.get("rq"), "get_current_job", None)
    return bool(current_job and current_job())
