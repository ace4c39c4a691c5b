"""`apply`, `show --toml` and `history`."""

import json
from contextlib import suppress
from functools import partial

import pytest

from banditd import Client, Unavailable
from banditd_service.cli.commands.experiments import apply
from banditd_service.domain.errors import ConcurrentChange
from tests.support.server import Server, banditd
from tests.support.waiting import wait_for

FIRST = """
arms = ["a", { name = "b", payload = "old" }, { name = "back", payload = "x", retired = true }]
half_life = "1h"
auto_conclude = true
metrics = ["refund"]
"""
# Four calls away from the first: a new arm, one that is back, the settings, and the old control.
SECOND = """
description = "Grüße"
policy = "Top_Two"
uniform_share = 0.25
arms = [{ name = "c", prior = { pulls = 9, mean = 0.5 } }, { name = "b", payload = "new" }, "back"]
metrics = ["latency", { name = "refund", guardrail = true }]
"""
CALLS = ("add_arm", "update", "retire_arm")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "experiments"


@pytest.fixture
def save(folder, name):
    def save(text, file="first.toml", name=name):
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_text(f'name = "{name}"\n{text}', "utf-8")
        return folder / file

    return save


@pytest.fixture
def command(server):
    return partial(
        banditd, env={"BANDITD_SERVER": server.address, "BANDITD_ACTOR": "ann"}, check=False
    )


def fields_of(plan):
    return {each["name"]: (each["before"], each["after"]) for each in plan["fields"]}


def test_a_folder_is_created_checked_changed_and_then_left_alone(api, command, save, folder, name):
    def outcome(*flags):
        done = command("apply", folder, *flags)
        return done.returncode, [line for line in done.stdout.splitlines() if line[0] != " "]

    save(FIRST)
    save('arms = ["x", "y"]', "../linked/deep/other.TOML", f"{name}-2")
    (folder / "team").symlink_to("../linked")
    (folder / "team/loop").symlink_to(folder)
    for ignored in ("README.md", "._first.toml", ".git/config.toml"):
        save("rubbish", ignored)
    assert outcome("--check") == (1, [f"{name}: would be created", f"{name}-2: would be created"])
    assert outcome() == (0, [f"{name}: created", f"{name}-2: created"])
    assert outcome("--check", folder / "first.toml") == (
        0,
        [f"{name}: unchanged", f"{name}-2: unchanged"],
    )

    before = api.get(name)
    save(SECOND)
    checked = command("apply", folder, "--check")
    assert (checked.returncode, api.get(name)) == (1, before)
    assert "  arms[b].payload: 'old' -> 'new'" in checked.stdout
    assert "A new payload discards the arm's comparisons" in checked.stdout
    assert command("apply", folder).stdout == checked.stdout.replace("would be ", "")
    assert outcome("--check")[0] == 0

    now = api.get(name)
    assert (now.description, now.control, now.uniform_share) == ("Grüße", "c", 0.25)
    assert not any(map(now.HasField, ("alpha", "half_life", "auto_conclude")))
    arms = [(arm.name, arm.payload, arm.retired, arm.prior.pulls) for arm in now.arms]
    assert arms == [
        ("a", "", True, 0),
        ("b", "new", False, 0),
        ("back", "", False, 0),
        ("c", "", False, 9),
    ]
    assert [(each.name, each.guardrail) for each in now.metrics] == [
        ("refund", True),
        ("latency", False),
    ]

    changes = json.loads(command("history", name, "--json").stdout)
    assert [each["kind"] for each in changes] == [
        "created",
        "arm_added",
        "arm_added",
        "updated",
        "arm_retired",
    ]
    assert {each["actor"] for each in changes} == {"admin ann"}
    assert (
        "UTC  arm retired by admin ann\n  arms[a]: 'active' -> 'retired'\n"
        in command("history", name).stdout
    )


def test_it_undoes_a_change_by_hand_but_no_pause_or_conclusion(api, run, save, name):
    file = save('arms = ["a", "b"]')
    run("apply", file)
    api.update(name, uniform_share=1)
    api.call("ConcludeExperiment", name=name, winner="b")
    (plan,) = run("apply", file, "--json")
    assert (plan["action"], fields_of(plan)) == ("update", {"uniform_share": ("1", "0")})
    api.call("PauseExperiment", name=name)
    assert run("apply", "--check", file) == f"{name}: unchanged, and stays paused\n"
    assert api.get(name).winner == "b"


def test_it_leaves_auto_conclude_off_after_a_reopening(api, run, save, name):
    run("apply", file := save('arms = ["a", "b"]\nauto_conclude = true'))
    run("conclude", name, "b")
    run("resume", name, "--reopen")
    run("pause", name)
    assert "auto_conclude stays off" in run("apply", "--check", file)
    run("apply", save('arms = ["a", "b"]\nauto_conclude = true\nuniform_share = 1'))
    assert (api.get(name).uniform_share, api.get(name).HasField("auto_conclude")) == (1, False)

    run("update", name, "--auto-conclude")
    run("update", name, "--no-auto-conclude")
    run("apply", file)
    assert api.get(name).HasField("auto_conclude")


@pytest.mark.parametrize("arm", ["a", "b"])
def test_it_discards_comparisons_only_when_told_to(api, run, command, save, name, arm):
    text = 'arms = ["a", "b"]\nuniform_share = 1\nreward_window = "2s"'
    run("apply", save(text))
    api.report_many(name, [(each, each.round % 2) for each in api.select_many(name, 200)])
    wait_for(lambda: api.audit(name).arms[1].HasField("difference"), "a comparison")
    file = save(text.replace(f'"{arm}"', f'{{ name = "{arm}", payload = "new" }}'))
    before, refused = api.get(name), command("apply", file)
    assert (refused.returncode, api.get(name)) == (1, before)
    assert f"payload for '{arm}' would discard its comparisons" in refused.stderr
    run("apply", file, "--discard-comparisons")
    assert [each.name for each in api.get(name).arms if each.payload == "new"] == [arm]


def test_every_mistake_is_named_and_nothing_is_applied(api, command, save, folder, name):
    fixed = 'arms = ["a", "b"]\nmetrics = ["m"]\n'
    mistakes = {
        fixed
        + 'reward_window = "2h"\nclip = true': "_window cannot change from 90d to 2h, and clip",
        fixed + 'segment_by = ["plan"]': "segment_by cannot change from unset to plan",
        'arms = ["a", "b"]': "metrics[m] cannot be removed",
        'arms = ["a", "b"]\nmetrics = [{ name = "m", max = 5 }]': "max was",
        fixed.replace(
            '"a"', '{ name = "a", prior = { pulls = 1, mean = 0 } }'
        ): "arms[a].prior cannot",
        fixed.replace('"b"', '"c"'): "'b' is the winner",
        fixed + "uniform_share = 2": "uniform_share is 2.0",
        fixed + 'policy = "best"': "policy is 'best'",
        fixed + 'control = "z"': "control is 'z'",
        fixed + f'description = "{"x" * 1025}"': "description has 1,025 bytes",
        fixed + f"alpha = {'[' * 2000}": "not valid TOML",
        fixed + f"alpha = {'9' * 5001}": "not valid TOML",
        "arms = [10, 50]": "arms[0] is 10; use a name in quotes",
        'arms = ["a", { name = "b", payload = { size = 1 } }]': "payload is a table; use text",
        fixed + "polcy = 1": "did you mean 'policy'",
    }
    for number, text in enumerate(mistakes, 10):
        api.create(f"{name}-{number}", metrics=[{"name": "m"}])
        api.call("ConcludeExperiment", name=f"{name}-{number}", winner="b")
        save(text, f"{number}.toml", f"{name}-{number}")
    save(fixed, "0.toml")
    save(fixed, "twice.toml")

    done = command("apply", folder, "--json")
    *lines, twice = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (1, "")
    for number, (line, words) in enumerate(zip(lines, mistakes.values(), strict=True), 10):
        assert line.startswith(f"error: {folder}/{number}.toml")
        assert words in line
    assert "0.toml defines" in twice
    assert command("show", name).returncode == 1


def test_a_path_with_no_file_is_an_error(command, tmp_path):
    assert "has no .toml file" in command("apply", tmp_path).stderr
    assert "cannot be read" in command("apply", tmp_path / "absent").stderr


def cut_off():
    raise Unavailable("cut off")


def before_call(monkeypatch, number, act):
    """Has something happen just before one of the changes that a run makes."""
    made = []

    def wrap(method):
        def call(*arguments, **options):
            made.append(method)
            if len(made) == number:
                act()
            return method(*arguments, **options)

        return call

    for each in (*CALLS, "create"):
        monkeypatch.setattr(Client, each, wrap(getattr(Client, each)))


@pytest.mark.parametrize("number", [1, 2, 3, 4])
def test_a_run_that_is_cut_off_is_finished_by_the_next(api, run, save, name, monkeypatch, number):
    run("apply", save(FIRST))
    before_call(monkeypatch, number, cut_off)
    with pytest.raises(Unavailable):
        run("apply", file := save(SECOND))
    assert api.select(name).round == 1
    assert run("apply", file, "--json")[0]["action"] == "update"
    assert run("apply", "--check", file, "--json")[0]["action"] == "none"
    assert len(api.call("ListChanges", name=name).changes) == 5


@pytest.mark.parametrize("number", [1, 2, 3, 4])
def test_a_run_stops_when_another_gets_in_between(command, run, save, monkeypatch, number):
    run("apply", save(FIRST))
    theirs = save('arms = ["a", "z"]\nmetrics = ["refund", "latency"]', "theirs.toml")
    before_call(monkeypatch, number, partial(command, "apply", theirs))
    with pytest.raises(ConcurrentChange, match="someone else changed"):
        run("apply", save(SECOND))
    assert command("apply", "--check", theirs).returncode == 0


@pytest.mark.parametrize("number", [1, 2, 3, 4])
@pytest.mark.parametrize("their_calls", [1, 4])
def test_two_runs_at_once_with_the_same_file_both_succeed(
    api, server, run, save, name, monkeypatch, number, their_calls
):
    def other_run():
        """It gets only as far as `their_calls` before the first goes on."""
        with monkeypatch.context() as patch, Client(server.address) as client:
            before_call(patch, their_calls + 1, cut_off)
            with suppress(Unavailable):
                apply(client, [file])

    run("apply", save(FIRST))
    before_call(monkeypatch, number, other_run)
    run("apply", file := save(SECOND))
    assert run("apply", "--check", file, "--json")[0]["action"] == "none"
    assert len(api.call("ListChanges", name=name).changes) == 5


def test_a_run_stops_at_a_change_by_hand_that_hides_behind_its_own_next_call(
    api, run, save, name, monkeypatch
):
    def meddle():
        api.call("AddArm", name=name, arm={"name": "c"})
        api.update(name, uniform_share=1)

    run("apply", save('arms = ["a", "b"]'))
    before_call(monkeypatch, 1, meddle)
    with pytest.raises(ConcurrentChange, match="someone else changed"):
        run("apply", save('arms = ["a", "b", "c"]\nuniform_share = 0.5'))
    assert api.get(name).uniform_share == 1


def test_a_run_notices_a_change_to_what_it_had_left_alone(
    api, run, save, folder, name, monkeypatch
):
    run("apply", save('arms = ["a", "b"]'))
    save('arms = ["a", "b"]', "second.toml", f"{name}-2")
    before_call(monkeypatch, 1, partial(api.update, name, control="b"))
    with pytest.raises(ConcurrentChange, match=f"history {name}`"):
        run("apply", folder)


def test_a_step_on_the_way_that_the_service_would_refuse_fails_the_check(api, command, save, name):
    api.create(name, [{"name": str(n), "payload": "x" * 16_000} for n in range(131)])
    arms = [str(n) for n in range(131)]
    file = save(f'arms = [{{ name = "new", payload = "{"x" * 2000}" }}, {json.dumps(arms)[1:]}')
    assert f"{file}: arms has 2," in command("apply", "--check", file).stderr


def test_any_actor_is_made_to_fit(api, server, name):
    api.create(name)
    banditd(
        "pause", name, "--server", server.address, env={"BANDITD_ACTOR": "a\n b\x1b" + "é" * 99}
    )
    assert api.call("ListChanges", name=name).changes[-1].actor == "admin a b\\x1b" + "é" * 60


@pytest.mark.parametrize("theirs", ["another definition", "the same, changed since"])
def test_so_does_one_that_loses_the_race_to_create(api, run, save, name, monkeypatch, theirs):
    def create():
        api.create(name, "xy" if theirs == "another definition" else "ab")
        api.update(name, uniform_share=1)

    before_call(monkeypatch, 1, create)
    with pytest.raises(ConcurrentChange, match="someone else changed"):
        run("apply", save('arms = ["a", "b"]'))
    assert api.get(name).uniform_share == 1


AWKWARD = "\"\"\" ''' \\ \r\n\t\x1b\x7f\x9b\u202e\ufeff 购买 🙂"
DEFINITIONS = {
    "plain": {},
    "sigma": {"sigma": 1e-7, "default_reward": -0.1, "alpha": 2, "control": "b"},
    "sampled": {"sigma": 3, "ignore_missing": True, "auto_conclude": {}},
    "times": {
        "reward_window": {"seconds": 1, "nanos": 1_000_000},
        "unit_ttl": {"seconds": 315_359_999, "nanos": 999_000_000},
        "log_retention": {},
        "half_life": {"seconds": 5400},
    },
    "revenue": {
        "policy": "POLICY_BAYES_UCB",
        "reward_min": -5,
        "reward_max": 1e15,
        "default_reward": -5,
        "aggregation": "AGGREGATION_SUM",
        "clip": True,
        "segment_by": ["plan", "device"],
        "metrics": [{"name": "m", "min": -1, "aggregation": "AGGREGATION_SUM", "guardrail": True}],
    },
    "ramp": {
        "traffic_share": 0,
        "uniform_share": 1,
        "arms": [{"name": "a", "weight": 0.9}, {"name": "b", "weight": 1e-6}],
        "reward_min": -5,
        "reward_event": "achat réglé",
        "metrics": [{"name": "m", "event": "refund"}],
    },
    "rule": {
        "uniform_share": 1,
        "auto_conclude": {"basis": "WINNER_BASIS_ADAPTIVE", "tolerance": 0.1},
    },
    "text": {
        "description": AWKWARD,
        "arms": [{"name": "Größe", "payload": AWKWARD, "prior": {"pulls": 2}}, "b", "e\u0301"],
    },
}


@pytest.mark.parametrize("definition", DEFINITIONS.values(), ids=DEFINITIONS)
def test_a_shown_file_is_unchanged_and_makes_the_same_experiment(
    api, run, name, tmp_path, definition
):
    api.create(name, **definition)
    api.call("AddArm", name=name, arm={"name": "gone", "payload": "was"})
    api.call("RetireArm", name=name, arm="gone")
    text, file = run("show", name, "--toml"), tmp_path / "shown.toml"
    assert text.replace("\n", "").isprintable()
    file.write_text(text, "utf-8")
    assert run("apply", "--check", file) == f"{name}: unchanged\n"

    shown = run("show", name, "--json")
    run("delete", name)
    run("apply", file)
    anew = {"etag": "", "create_time": ""}
    assert run("show", name, "--json") | anew == shown | anew


def test_a_plain_experiment_shows_as_a_plain_file(api, run, name):
    api.create(name)
    lines = [line.partition(" =")[0] for line in run("show", name, "--toml").splitlines()]
    assert [line for line in lines if line.isidentifier()] == ["name", "arms", "policy"]


def test_a_viewer_may_check_but_not_apply_and_the_actor_is_the_login_name(save, name):
    file = save('arms = ["a", "b"]')
    with Server(env={"BANDITD_ADMIN_TOKEN": "a", "BANDITD_VIEWER_TOKEN": "v"}) as server:

        def run(token, *arguments):
            env = {"BANDITD_TOKEN": token, "BANDITD_SERVER": server.address, "LOGNAME": "jürgen"}
            return banditd(*arguments, env=env, check=False)

        assert "would be created" in run("v", "apply", "--check", file).stdout
        assert "use the admin token" in run("v", "apply", file).stderr
        assert "BANDITD_TOKEN" in run("wrong", "apply", file).stderr
        run("a", "apply", file)
        assert "created by admin jürgen" in run("v", "history", name).stdout
