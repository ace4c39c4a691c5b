"""The manual's samples run, and its references are whole."""

import re

import pytest
from typer.main import get_command

from banditd_service.cli.main import app
from tests.support.release import ROOT
from tests.support.samples import run_samples, samples
from tests.support.server import Server

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", list(filter(samples, PAGES)), ids=lambda page: page.name)
def test_a_pages_samples_run(page, tmp_path):
    with Server(None, "--data-dir", tmp_path / "data") as server:
        printed = run_samples(page, server, tmp_path)
        if page.name == "http.md":  # curl succeeds whatever the answer
            assert server.api.totals("signup") == {"Join": (1, 1, 1), "Try it free": (1, 0, 0)}
        if page.name == "shop.md":
            assert server.api.get("checkout").winner == "one-page"
            # Rewards that were on their way at the win may take it back to a lead.
            assert re.search(r"'one-page' (wins|leads):.*% \(.*% to .*%\)", printed)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_source_points_only_to_pages_that_exist():
    folders = ("client", "deploy", "examples", "proto", "service")
    kinds = (".lua", ".proto", ".py", ".yml")
    files = (file for each in folders for file in (ROOT / each).rglob("*") if file.suffix in kinds)
    named = {page for file in files for page in re.findall(r"docs/[\w-]+\.md", file.read_text())}
    assert "docs/formulas.md" in named
    assert [page for page in named if not (ROOT / page).exists()] == []


def test_help_explains_every_command_and_flag_since_the_manual_does_not():
    commands = get_command(app).commands.values()
    parameters = [each for command in commands for each in command.params]
    assert [each.name for each in (*commands, *parameters) if not each.help] == []
