"""The entry point. It imports late, so that an early Ctrl-C is as quiet as a later one."""

import gc
import os
import signal
import sys


def prepare_interpreter() -> None:
    gc.set_threshold(20_000)  # the imports, or one batch, make far more objects than the default
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # read when gRPC is imported


def main() -> None:
    if os.getpid() == 1:  # as in a container, where a signal that has no handler is dropped
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    prepare_interpreter()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        from banditd_service.cli.main import run

        run()
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
