"""What every fork of forked.py starts with."""

import gc
import os
from importlib import import_module

os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # as the entry point does

for module in (
    "banditd_service.cli.main",
    "banditd_service.cli.hosting",
    "banditd_service.cli.definitions",
    "banditd_service.stats.policies",
    "fakeredis.aioredis",
    "uvloop",
):
    import_module(module)
gc.freeze()
