"""Runs luacheck on every script as Redis gets it, with its pieces joined."""

import subprocess
import sys
import tempfile
from pathlib import Path

from banditd_service.domain.experiment import Policy
from banditd_service.store import scripts

LUA = Path(scripts.__file__).with_name("lua")

with tempfile.TemporaryDirectory() as folder:
    for path in [*LUA.glob("*.lua"), *LUA.glob("registry/*.lua")]:
        name = str(path.relative_to(LUA).with_suffix(""))
        for policy in Policy if name == "serve" else [None]:
            joined = Path(folder, f"{name.replace('/', '-')}-{policy or ''}.lua")
            joined.write_text(scripts.lua_source(name, policy))
    flags = ["--quiet", "--no-color", "--std", "lua51", "--max-line-length", "100"]
    provided = ["--read-globals", "redis", "cjson", "KEYS", "ARGV"]
    sys.exit(subprocess.call(["luacheck", folder, *flags, *provided]))
