"""Keeps gRPC, which waits in C, from stopping every greenlet of a gevent process.

Making whole calls in real threads would not do: gRPC's locks are then gevent's, and deadlock there.
"""

import os
import sys
from functools import cache

from grpc.experimental.gevent import init_gevent

# gRPC takes one for each call in flight, from the pool of ten in which gevent also looks up names.
# They start only as needed.
_THREADS = 1024


def cooperate_with_gevent() -> None:
    """For each new channel, since a server may patch its workers after loading the application."""
    monkey = sys.modules.get("gevent.monkey")
    if monkey is None or not monkey.is_module_patched("socket"):
        return
    hub = sys.modules["gevent"].get_hub()
    # gRPC serves one hub. A call from any other real thread blocks just that thread.
    if hub.main_hub:
        hub.threadpool.maxsize = max(hub.threadpool.maxsize, _THREADS)
        init_gevent()
        _let_forked_children_exit()


def lock_stalls_greenlets() -> bool:
    """Whether gevent runs with real locks. A greenlet that waits for one stops all the others."""
    monkey = sys.modules.get("gevent.monkey")
    if monkey is None:
        return False
    return bool(monkey.is_module_patched("socket") and not monkey.is_module_patched("threading"))


@cache
def _let_forked_children_exit() -> None:
    """Has them skip the destructors of C libraries, once Python has shut down as usual.

    Under gevent a thread of gRPC's always waits on a condition variable. A child lacks the thread,
    and glibc would wait for it for ever to destroy the variable.
    """
    import ctypes

    libc = ctypes.CDLL(None) if sys.platform == "linux" else None
    if libc and hasattr(libc, "on_exit"):
        os.register_at_fork(after_in_child=lambda: libc.on_exit(libc._exit, None))
