import re
import subprocess
import sys

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from banditd_service.cli.main import app
from banditd_service.domain.errors import InvalidField
from tests.support.server import banditd
from tests.support.waiting import free_port

MARKUP = "[bold]:smile:[/x]"


def test_an_experiment_runs_from_creation_to_deletion(run, name):
    flags = ["--policy", "kl-ucb", "--reward-min", -5, "--reward-window", "1.5h"]
    created = run("create", name, "a=1", MARKUP, "--payload", "a=1=x=y", *flags, "--json")
    assert (created["policy"], created["reward_window"]) == ("kl-ucb", 5400)
    assert created["arms"][0] == {
        "name": "a=1",
        "payload": "x=y",
        "retired": False,
        "prior": None,
        "retired_for": "",
        "weight": 1,
    }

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
    assert "and 30 less-pulled arms; --json has all" in run("audit", name)


def test_a_terminal_gets_some_of_many_arms_and_files_get_all(run, api, name, tmp_path):
    api.create(name, [f"arm{number}" for number in range(300)], control="arm299")
    shown = run("show", name)
    assert len(re.findall(r"^arm\d", shown, re.MULTILINE)) == 50
    assert re.search(r"arm299 +control", shown)
    assert shown.endswith("… and 250 more arms; --json has all.\n")
    assert len(run("show", name, "--json")["arms"]) == 300

    (file := tmp_path / "many.toml").write_text(run("show", name, "--toml"))
    run("delete", name)
    applied = run("apply", file).splitlines()
    assert (len(applied), applied[-1]) == (54, "… and 250 more arm changes; --json has all.")


def test_an_update_warns_of_a_payload_that_it_changes(run, server, name):
    run("create", name, "a", "b", "--payload", "a=old")

    def warning(payload):
        line = ["update", name, "--payload", payload, "--json", "--server", server.address]
        return CliRunner().invoke(app, line).stderr

    assert warning("a=old") == ""
    assert "discards the arm's comparisons so far, and any win" in warning("a=new")


@pytest.mark.parametrize(("share", "is_written"), [(0, False), (0.2, True)])
def test_a_file_has_the_adaptive_basis_only_where_it_is_a_choice(
    run, name, tmp_path, share, is_written
):
    run("create", name, "a", "b", "--basis", "adaptive", "--uniform-share", share)
    (file := tmp_path / "shown.toml").write_text(run("show", name, "--toml"))
    assert ("basis =" in file.read_text()) is is_written
    assert "unchanged" in run("apply", "--check", file)


def test_rewards_that_cancel_are_shown_as_zero(run, name):
    run(
        "create", name, "a", "b", "--reward-min", -1, "--default-reward", 0, "--metrics", "m,min=-1"
    )
    for unit, value in enumerate([0.1, 0.1, 0.2, 0.2, -0.3, -0.3]):
        run("select", name, "--unit", unit)
        run("reward", name, value, "--unit", unit, "--metric", "m")
        receipt = run("reward", name, value, "--unit", unit)
    assert re.search("mean +0$", receipt)
    assert 0 < run("audit", name, "--json")["arms"][0]["mean"] < 1e-15
    shown = run("audit", name, "--include-pending")
    assert not re.search(r"\de-\d", shown), shown


def test_help_explains_every_flag_and_names_no_python_type():
    for name, command in {"": get_command(app), **get_command(app).commands}.items():
        shown = CliRunner().invoke(app, [*name.split(), "--help"], catch_exceptions=False).stdout
        assert not re.search(r"[<{]|\b(bool|int|str|float|None)\b", shown), shown
        flags = [flag for each in command.params for flag in each.opts if flag.startswith("-")]
        assert all(flag in shown for flag in flags)
        assert all(each.help for each in command.params)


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


@pytest.mark.parametrize("huge", ["999999999.99999999d", "999999999d"])
@pytest.mark.parametrize(
    "line",
    [
        "create huge a b --reward-window {huge}",
        "create --file {file}",
        "load --duration {huge}",
        "serve --redis memory:// --max-connection-age {huge}",
    ],
)
def test_a_huge_duration_is_one_clear_line(server, tmp_path, line, huge):
    (file := tmp_path / "a.toml").write_text(f'name="a"\narms=["a","b"]\nreward_window="{huge}"')
    arguments = [each.format(huge=huge, file=file) for each in line.split()]
    done = banditd(*arguments, env={"BANDITD_SERVER": server.address}, check=False)
    assert done.returncode == 1
    assert re.fullmatch(
        r"error: .*(reward.window|--duration|--max-connection-age).*\n", done.stderr
    )


def test_commands_start_without_the_heavy_libraries():
    code = "import sys, banditd_service.cli.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"typer", "numpy", "plotly", "redis", "aiohttp", "uvloop"} & set(loaded) == {"typer"}


def test_a_narrow_latin_1_terminal_gets_whole_figures_and_escaped_names(server, name):
    server.api.create(name, ["日本語", "b"])
    server.api.select_many(name, 4000)
    env = {"PYTHONIOENCODING": "latin-1", "COLUMNS": 30}
    shown = banditd("audit", name, "--server", server.address, env=env).stdout
    assert all(text in shown for text in ("\\u65e5", "2,000", "0 to 1"))
