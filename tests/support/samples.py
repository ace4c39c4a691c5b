"""Running the samples of a page of the manual.

Its `python` and `sh` blocks run in order. A block whose first line's comment names a file is saved
as that instead, and any other `toml` block as experiment.toml. `console` blocks are for what cannot
run here.
"""

import os
import re
import subprocess
import sys
from itertools import groupby
from pathlib import Path

from tests.support.redis_server import need
from tests.support.server import environment


def samples(page, languages="python|sh|toml"):
    return re.findall(rf"^```({languages})\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def aimed_at(server, text):
    return text.replace("localhost:50051", server.address).replace(
        "localhost:8080", server.http_address
    )


def run_samples(page, server, folder, env=None):
    """Gives what the last of them printed."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = environment({"PATH": path, "BANDITD_SERVER": server.address, **(env or {})})
    for language, blocks in groupby(samples(page), key=lambda block: block[0]):
        code = ""
        for text in (aimed_at(server, text) for _, text in blocks):
            named = re.match(r"# (\S+\.(toml|py))\n", text)
            if named or language == "toml":
                file = folder / (named[1] if named else "experiment.toml")
                file.parent.mkdir(exist_ok=True)
                file.write_text(text)
            else:
                code += text
        if not code:
            continue
        for program in re.findall(r"^(grpcurl|curl) ", code, re.MULTILINE):
            need(program)
        command = [sys.executable, "-c"] if language == "python" else ["sh", "-ec"]
        done = subprocess.run(
            [*command, code], cwd=folder, env=env, input="", capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
    return done.stdout
