"""A program written against the release keeps working."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.http import scrape
from tests.support.redis_server import need
from tests.support.release import ROOT, code_from
from tests.support.samples import run_samples
from tests.support.server import Server, environment


@pytest.mark.parametrize("client", ["its own client", "today's client"])
@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(f"docs/{page}.md" for page in ("api", "client", "concepts", "definitions", "http")),
        *(f"docs/{page}.md" for page in ("first-experiment", "real-traffic", "segments")),
    ],
)
def test_the_releases_samples_run_against_this_service(release, tmp_path, page, client):
    """The client includes the command line."""
    env = code_from(release if client == "its own client" else ROOT)
    with Server(None, "--data-dir", tmp_path / "data") as server:
        run_samples(release / page, server, tmp_path, env)


def test_the_proto_has_no_breaking_change(release):
    command = [need("buf"), "breaking", ROOT / "proto", "--against", release / "proto"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def surface(tree):
    command = [sys.executable, Path(__file__).with_name("surface.py")]
    printed = subprocess.check_output(command, env=environment(code_from(tree)), text=True)
    origin, *names = printed.splitlines()
    assert origin.startswith(f"from {tree}")
    return set(names)


def test_every_public_name_argument_and_flag_is_still_there(release):
    released = surface(release)
    assert {"Client create(uniform_share=)", "Policy KL_UCB = kl-ucb"} < released
    assert released - surface(ROOT) == set()


def test_every_metric_is_still_there(release):
    def series(tree):
        with Server(env=code_from(tree)) as server:
            server.api.create("shop")
            server.api.report("shop", server.api.select("shop"), 1)
            server.api.call("Batch", selects=[{"experiment": "absent"}])
            return set(scrape(server))

    assert series(release) - series(ROOT) == set()
