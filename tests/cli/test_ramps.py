"""Traffic shares, weights and events, as flags, in files and in the history."""

import json
import re
from contextlib import suppress
from itertools import groupby

import pytest

from banditd import Client, Unavailable
from banditd_service.cli.commands.experiments import apply
from banditd_service.domain.errors import InvalidField
from tests.cli.test_apply import before_call, cut_off, fields_of


@pytest.fixture
def save(tmp_path, name):
    def save(arms, traffic=1, uniform=1, more=""):
        """`arms` is as in "a=9 b"."""
        listed = re.sub(
            r"(\w)(?:=(\S+))?", lambda m: f'{{name="{m[1]}",weight={m[2] or 1}}},', arms
        )
        text = f"traffic_share={json.dumps(traffic)}\nuniform_share={uniform}\n{more}"
        (tmp_path / "a.toml").write_text(f'name="{name}"\narms=[{listed}]\n{text}')
        return tmp_path / "a.toml"

    return save


def weights(experiment):
    return [arm["weight"] for arm in experiment["arms"]]


def test_a_ramp_and_an_uneven_split_by_flags(run, name):
    flags = "--weight", "a=9", "--uniform-share", "100%", "--traffic-share", "7%"
    shown = run("create", name, "a", "b", "--payload", "b=x", *flags)
    assert "running on 7% of traffic" in shown
    assert re.search(r"b +active, weight 1 \(10% of uniform draws\)", shown)
    assert run("show", name, "--json")["traffic_share"] == 0.07
    updated = run("update", name, "--weight", "b=3", "--traffic-share", 0, "--json")
    assert (weights(updated), updated["arms"][1]["payload"]) == ([9, 3], "x")
    assert weights(run("update", name, "--payload", "b=y", "--json")) == [9, 3]
    assert re.search(rf"{name} +running, enrolment stopped", run("list"))
    assert fields_of(run("history", name, "--json")[1]) == {
        "traffic_share": ("0.07", "0"),
        "arms[b].weight": ("1", "3"),
    }

    assert "traffic share is now 100%" in run("update", name, "--traffic-share", "100%")
    assert "with weight 4 (25% of" in run("add-arm", name, "c", "--weight", 4)
    for flags, weight in ((), 4), (("--weight", 1), 1):
        run("retire-arm", name, "c")
        assert weights(run("add-arm", name, "c", *flags, "--json")) == [9, 3, weight]


def test_a_plain_experiment_meets_none_of_it(run, name):
    shown = run("create", name, "a", "b") + run("add-arm", name, "c") + run("history", name)
    shown += run("show", name, "--toml") + run("export", name, "--format", "csv")
    assert not re.search(r"traffic|weight|event|unit\n", shown.replace(name, ""))


@pytest.mark.parametrize("share", ["5", "0,05", "101%", "-1", "%", "nan"])
def test_a_share_that_is_unclear_says_what_to_write(run, save, name, share):
    for line in (
        ("create", name, "a", "b", "--traffic-share", share),
        (
            "create",
            "--file",
            save("a b", share),
        ),
    ):
        with pytest.raises(InvalidField, match=r"traffic.share is .* such as 0.05 or 5%$"):
            run(*line)


@pytest.mark.parametrize(
    ("flags", "words"),
    [("--weight a=90%", "use a number"), ("--metrics m,event", "write event=EVENT")],
)
def test_so_does_a_weight_or_an_event(run, name, flags, words):
    with pytest.raises(InvalidField, match=words):
        run("create", name, "a", "b", *flags.split())


def test_weights_that_have_no_effect_are_pointed_out(run, save, name):
    assert "no effect" in run("create", name, "a", "b", "--weight", "a=9")
    assert "no effect" in run("apply", save("a=8 b", uniform=0))
    assert "no effect" not in run("apply", save("a=8 b")) + run("show", name)
    assert "no effect" not in run("apply", save("a=8 b=8", uniform=0))


def test_what_leaves_the_file_returns_to_1(run, save, name):
    run("apply", file := save("a=9 b c=3", "5%"))
    run("retire-arm", name, "c")
    file.write_text(f'name="{name}"\narms=["a","b","c"]\nuniform_share=1')
    assert fields_of(*run("apply", file, "--json")) == {
        "traffic_share": ("0.05", "1"),
        "arms[a].weight": ("9", "1"),
        "arms[c]": ("retired", "active"),
        "arms[c].weight": ("3", "1"),
    }
    assert run("apply", file) == f"{name}: unchanged\n"


def test_what_an_event_implies_is_never_listed_as_chosen(run, save, name):
    file = save("a b", more='reward_event="paid"\nmetrics=[{name="r",event="refund"}]')
    shown = run("apply", file) + run("history", name) + run("show", name, "--toml")
    assert "metrics[r].event: unset -> 'refund'" in shown
    assert "reward_event: unset -> 'paid'" in shown
    assert not re.search("aggregation|clip", shown)
    assert run("apply", file) == f"{name}: unchanged\n"
    assert re.search(
        r"(?s)metric r +fed by the event 'refund'.*reward event +paid", run("show", name)
    )


def exposures(experiment):
    """The most of all traffic that each arm can get."""
    active = [arm for arm in experiment.arms if not arm.retired]
    uniform = experiment.uniform_share
    chances = {arm.name: arm.weight / sum(each.weight for each in active) for arm in active}
    return {
        arm: experiment.traffic_share * (uniform * chance + 1 - uniform)
        for arm, chance in chances.items()
    }


# The old file, the new one, and the traffic shares that there are in turn.
RAMPS = {
    "a new arm on less traffic": (("a b",), ("a b c", 0.05), [1, 0.05]),
    "more traffic without an arm": (("a b c", 0.05), ("a b",), [0.05, 1]),
    "more traffic and other weights": (("a b", 0.1), ("a=19 b",), [0.1, 1]),
    "an arm that is replaced": (("a=9 b",), ("a=9 c",), [1, 0, 1]),
    "even weights on another scale": (("a b",), ("a=33 b=33 c=33",), [1, 0, 1]),
    "an arm that is to be outweighed": (("a b",), ("a=98 b c",), [1, 0, 1]),
    "a light arm before a heavy one": (("a b", 0.5), ("a b c d=97", 0.2), [0.5, 0, 0.2]),
    "a light arm beside the policy": (("a b", 1, 0), ("a b c=0.01",), [1, 0, 1]),
    "weights on another scale": (("a=99 b",), ("a=0.99 c=0.01",), [1, 0, 1]),
}


@pytest.mark.parametrize(("old", "new", "shares"), RAMPS.values(), ids=RAMPS)
def test_no_step_gives_an_arm_more_than_either_file(run, save, name, monkeypatch, old, new, shares):
    def watched(method):
        def call(client, *arguments, **options):
            if not states:
                states.append(client.get(name))
            states.append(method(client, *arguments, **options))
            return states[-1]

        return call

    states = []
    run("apply", save(*old))
    for each in ("add_arm", "update", "retire_arm"):
        monkeypatch.setattr(Client, each, watched(getattr(Client, each)))
    run("apply", save(*new))
    first, *between, last = map(exposures, states)
    for state in between:
        for arm, exposure in state.items():
            assert exposure <= max(first.get(arm, 0), last.get(arm, 0)) + 1e-12
    assert [share for share, _ in groupby(each.traffic_share for each in states)] == shares


@pytest.mark.parametrize("their_calls", [1, 2, 3])
def test_two_runs_share_the_work_while_enrolment_is_stopped(
    api, server, run, save, name, monkeypatch, their_calls
):
    def other_run():
        with monkeypatch.context() as patch, Client(server.address) as client:
            before_call(patch, their_calls + 1, cut_off)
            with suppress(Unavailable):
                apply(client, [file])

    run("apply", save("a b"))
    before_call(monkeypatch, 1, other_run)
    run("apply", file := save("a=98 b c"))
    assert (api.get(name).traffic_share, api.get(name).arms[0].weight) == (1, 98)
