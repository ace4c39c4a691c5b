"""`banditd` as a real process."""

import json
import os
import re
import subprocess
import sys
import tempfile
from functools import cached_property
from pathlib import Path

from tests.support.api import Api
from tests.support.forked import Forked
from tests.support.waiting import free_port, wait_for

BANDITD = [sys.executable, "-m", "banditd_service"]


def environment(extra=None):
    """This process's environment, less any settings of the developer's own banditd."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("BANDITD_")}
    return kept | {"COLUMNS": "160"} | {name: str(value) for name, value in (extra or {}).items()}


def _start(arguments, env, stdout, stderr, *, under=(), fresh=False):
    """A fork, unless something may bear on how the interpreter starts or what it imports."""
    arguments, env = list(map(str, arguments)), env or {}
    is_usual = BANDITD[0] == sys.executable and all(
        re.match("BANDITD_|PATH$", name) for name in env
    )
    for file in (stdout, stderr):
        file.write_text("")
    if is_usual and not under and not fresh:
        return Forked(arguments, environment(env), stdout, stderr)
    with stdout.open("a") as out, stderr.open("a") as err:
        command = [*under, *BANDITD, *arguments]
        return subprocess.Popen(command, env=environment(env), stdout=out, stderr=err)


def banditd(*arguments, env=None, check=True):
    """Runs a command to its end."""
    with tempfile.TemporaryDirectory() as folder:
        outputs = Path(folder, "stdout"), Path(folder, "stderr")
        process = _start(arguments, env, *outputs)
        try:
            status = process.wait(120)
        finally:
            process.kill()
        done = subprocess.CompletedProcess(arguments, status, *map(Path.read_text, outputs))
    assert not check or done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


def refusal(*flags, env=None, after=None):
    """The one line with which `serve` refuses to start, perhaps `after` a warning's words."""
    defaults = ("--listen", "127.0.0.1:0", "--http", "off")
    done = banditd("serve", *defaults, *flags, env=env, check=False)
    assert done.returncode == 1
    (line,) = (each for each in done.stderr.splitlines() if not (after and after in each))
    return line


class Server:
    """`banditd serve` on ports that stay the same across restarts."""

    def __init__(self, redis_url="memory://", *flags, env=None, under=(), fresh=False):
        """`under` is a command that runs the rest of its line. `fresh` asks for an interpreter of
        its own: a fork shares memory, and exits without finalizing."""
        self.address = f"127.0.0.1:{free_port()}"
        self.http_address = f"127.0.0.1:{free_port()}"
        self.http_url = f"http://{self.http_address}"
        self._arguments = ["serve", "--listen", self.address, "--http", self.http_address]
        self._arguments += [*(["--redis", redis_url] if redis_url else []), *flags]
        self._env = {"BANDITD_SEED": 1, **(env or {})}
        self._how = {"under": under, "fresh": fresh}
        self._folder = tempfile.TemporaryDirectory()
        self._log_file = Path(self._folder.name) / "log"
        self.process = None

    @property
    def log(self):
        """What the latest start has written."""
        return self._log_file.read_text()

    @cached_property
    def api(self):
        return Api(self.address)

    def add_flags(self, *flags):
        """For those that depend on its addresses."""
        self._arguments += flags

    def launch(self):
        log = self._log_file
        self.process = _start(self._arguments, self._env, log, log, **self._how)

    def wait_until_serving(self):
        def serving():
            assert self.process.poll() is None, self.log
            return "serving gRPC" in self.log

        wait_for(serving, "banditd to start")
        return self

    def start(self):
        self.launch()
        return self.wait_until_serving()

    def stop(self):
        """SIGTERM; returns the exit status."""
        self.process.terminate()
        return self.process.wait(30)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.kill()
            raise

    def __exit__(self, *_):
        self.kill()
        if "api" in self.__dict__:
            self.api.close()
        log = self.log
        self._folder.cleanup()
        assert "Traceback" not in log, log


def in_process(server, *arguments):
    """Runs a command in this process, and gives what it printed."""
    from typer.testing import CliRunner  # not above: the client's tests also run without these

    from banditd_service.cli.main import app

    line = [*map(str, arguments), "--server", server.address]
    result = CliRunner().invoke(app, line, env={"COLUMNS": "160"}, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.stdout


def verified(server, name):
    """What `banditd verify` says of a sound log."""
    return in_process(server, "verify", name, "--json")
