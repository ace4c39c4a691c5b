"""The manual's samples run, and its references are whole.

A page's `python` and `sh` blocks run in order against a new service, with its `toml` block saved
as experiment.toml. `console` blocks are for what cannot run here.
"""

import os
import re
import subprocess
import sys
from itertools import groupby
from pathlib import Path

import pytest
from typer.main import get_command

from banditd_service.cli.main import app
from tests.support.redis_server import need
from tests.support.server import Server, environment

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def samples(page):
    return re.findall(
        r"^```(python|sh|toml)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE
    )


@pytest.mark.parametrize("page", list(filter(samples, PAGES)), ids=lambda page: page.name)
def test_a_pages_samples_run(page, tmp_path):
    with Server(None, "--data-dir", tmp_path / "data") as server:
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        env = environment({"PATH": path, "BANDITD_SERVER": server.address})
        for language, blocks in groupby(samples(page), key=lambda block: block[0]):
            code = "\n".join(text for _, text in blocks).replace("localhost:50051", server.address)
            if "grpcurl" in code:
                need("grpcurl")
            if language == "toml":
                (tmp_path / "experiment.toml").write_text(code)
                continue
            command = [sys.executable, "-c"] if language == "python" else ["sh", "-ec"]
            done = subprocess.run(
                [*command, code], cwd=tmp_path, env=env, input="", capture_output=True, text=True
            )
            assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_manual_names_every_command_and_every_flag_of_serve():
    manual, commands = "".join(page.read_text() for page in PAGES), get_command(app).commands
    flags = [flag for parameter in commands["serve"].params for flag in parameter.opts]
    assert [
        word for word in (*commands, *flags) if not re.search(f"`(banditd )?{word}", manual)
    ] == []
