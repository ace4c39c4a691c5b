"""The manual's samples run, and its references are whole."""

import re

import pytest
from typer.main import get_command

from banditd_service.cli.main import app
from tests.support.release import ROOT
from tests.support.samples import run_samples, samples
from tests.support.server import Server
from tests.support.waiting import wait_for

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", list(filter(samples, PAGES)), ids=lambda page: page.name)
def test_a_pages_samples_run(page, tmp_path):
    with Server(None, "--data-dir", tmp_path / "data") as server:
        printed = run_samples(page, server, tmp_path)
        if page.name == "http.md":  # curl succeeds whatever the answer
            assert server.api.totals("signup") == {"Join": (1, 1, 1), "Try it free": (1, 0, 0)}
        if page.name == "first-experiment.md":
            assert wait_for(lambda: server.api.get("button").winner) == "friendly"
            assert "everyone gets 'friendly'" in printed
            # Rewards that were on their way at the conclusion may take the win back to a lead.
            assert re.search(r"'friendly' (wins|leads):.*% \(.*% to .*%\)", printed)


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
