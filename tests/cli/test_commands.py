import subprocess
import sys

import pytest

from banditd_service.domain.errors import InvalidField
from tests.support.server import banditd
from tests.support.waiting import free_port

MARKUP = "[bold]:smile:[/x]"


def test_an_experiment_runs_from_creation_to_deletion(run, name):
    flags = ["--policy", "kl-ucb", "--reward-min", -5, "--reward-window", "1.5h"]
    created = run("create", name, "a=1", MARKUP, "--payload", "a=1=x=y", *flags, "--json")
    assert (created["policy"], created["reward_window"]) == ("kl-ucb", 5400)
    assert created["arms"][0] == {"name": "a=1", "payload": "x=y", "retired": False, "prior": None}

    decision = run("select", name, "--unit", "ann", "--json")
    receipt = run("reward", name, -2.5, "--decision-id", decision["decision_id"], "--json")
    assert receipt == {"outcome": "recorded", "arm": "a=1", "observations": 1, "mean": -2.5}
    assert "duplicate" in run("reward", name, 1, "--unit", "ann")
    assert "forced" in run("select", name, "--force-arm", MARKUP)

    assert "c is active" in run("add-arm", name, "c", "--payload", "\x1b[2J")
    assert run("retire-arm", name, MARKUP) == f"{MARKUP} is retired from {name}.\n"
    assert "everyone gets a=1" in run("pause", name)
    assert run("resume", name, "--json")["state"] == "running"
    assert "everyone gets c" in run("conclude", name, "c")
    shown = run("show", name)
    assert all(text in shown for text in (MARKUP, "\\x1b[2J", "concluded on c", "90m"))
    assert "running" in run("resume", name, "--reopen")
    assert name in run("list")
    assert run("delete", name, "--json") == {"deleted": name}
    assert name not in [each["name"] for each in run("list", "--json")]


def test_an_update_keeps_the_parts_of_auto_conclude_that_it_leaves_out(run, name):
    run("create", name, "a", "b", "--uniform-share", 0.2, "--confidence", 0.99)
    rule = run("update", name, "--min-duration", "7d", "--json")["auto_conclude"]
    assert rule == {
        "confidence": 0.99,
        "tolerance": 0,
        "min_duration": 7 * 86_400,
        "basis": "randomized",
    }
    updated = run("update", name, "--no-auto-conclude", "--payload", "b=new", "--json")
    assert (updated["auto_conclude"], updated["arms"][1]["payload"]) == (None, "new")


def test_an_audit_opens_with_its_verdict_and_its_json_is_strict(run, api, name):
    api.create(name, sigma=1, default_reward=0)
    api.select_many(name, 4)
    result = run("audit", name, "--true-mean", "a=1", "--true-mean", "b=-2", "--json")
    assert (result["true_regret"], result["arms"][0]["upper"]) == (6, None)
    assert run("audit", name, "--timeline").startswith(result["verdict"])


def test_an_audit_of_many_arms_shows_the_most_pulled(run, api, name):
    api.create(name, map(str, range(50)))
    assert "30 arms with fewer pulls are left out" in run("audit", name)


def test_a_failure_is_one_line_and_a_failing_status(server):
    missing = banditd("show", "absent", "--server", server.address, check=False)
    assert (missing.returncode, missing.stdout) == (1, "")
    assert (
        missing.stderr == "error: there is no experiment 'absent'; check the name, or create it\n"
    )
    down = banditd("list", "--server", f"127.0.0.1:{free_port()}", check=False)
    assert (down.returncode, len(down.stderr.splitlines())) == (1, 1)
    assert "banditd serve" in down.stderr


def test_a_duration_needs_its_unit(run, name):
    with pytest.raises(InvalidField, match="--reward-window is '60'; use a duration such as 30s"):
        run("create", name, "a", "b", "--reward-window", 60)


def test_commands_start_without_the_heavy_libraries():
    code = "import sys, banditd_service.cli.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"typer", "numpy", "plotly", "redis", "aiohttp"} & set(loaded) == {"typer"}


def test_a_narrow_latin_1_terminal_gets_whole_figures_and_escaped_names(server, name):
    server.api.create(name, ["日本語", "b"])
    server.api.select_many(name, 4000)
    env = {"PYTHONIOENCODING": "latin-1", "COLUMNS": 30}
    shown = banditd("audit", name, "--server", server.address, env=env).stdout
    assert all(text in shown for text in ("\\u65e5", "2,000", "0 to 1"))
