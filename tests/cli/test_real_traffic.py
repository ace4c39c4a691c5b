"""Exclusions, cancels, sums and metrics from the command line."""

import re

import pytest

from banditd_service.domain.errors import InvalidField
from tests.support.server import banditd

FILE = """\
name = "{name}"
arms = ["a", "b"]
reward_max = 499
aggregation = "sum"
clip = true

[[metrics]]
name = "refund"
lower_is_better = true
guardrail = true

[[metrics]]
name = "cost"
max = 5
aggregation = "sum"
"""
FLAGS = [
    *("--reward-max", 499, "--aggregation", "sum", "--clip"),
    *("--metrics", "refund, lower-is-better,guardrail", "--metrics", "cost,max=5,aggregation=sum"),
]


def test_flags_and_a_file_give_the_same_experiment(run, name, tmp_path):
    (file := tmp_path / "experiment.toml").write_text(FILE.format(name=name))
    assert run("create", name, "a", "b", *FLAGS, "--json") == run(
        "create", "--file", file, "--json"
    )
    shown = run("update", name, "--metrics", "speed,ignore_missing", "--metrics", "refund")
    assert "0 to 499, by default 0, summed, clipped" in shown
    assert re.search(r"metric refund +0 to 1, lower is better, a guardrail", shown)
    assert re.search(r"metric speed +0 to 1, missing ones ignored", shown)


@pytest.mark.parametrize(
    ("text", "words"),
    [("m,gaurdrail", "use min, max"), ("m,max", "write max=NUMBER"), ("m,clip=2", "write clip")],
)
def test_a_mistake_in_a_metric_is_named(run, name, text, words):
    with pytest.raises(InvalidField, match=words):
        run("create", name, "a", "b", "--metrics", text)


def test_excluded_arms_may_have_commas_between_them_or_in_them(run, name):
    run("create", name, "1,000", "1", "000", "2")
    assert run("select", name, "--exclude-arms", "1,000", "--json")["arm"] == "1"
    assert (
        run("select", name, "--exclude-arms", "1,000", "--exclude-arms", "2, 000", "--json")["arm"]
        == "1"
    )


def test_one_visit_from_selection_to_audit(run, name):
    run("create", name, "a", "b", *FLAGS)
    assert run("select", name, "--unit", "ann", "--exclude-arms", "a", "--json")["arm"] == "b"
    orders = [
        run("reward", name, 620, "--unit", "ann", "--event-id", 1, "--json") for _ in range(2)
    ]
    assert [(each["outcome"], each["mean"]) for each in orders] == [
        ("recorded", 499),
        ("duplicate", 499),
    ]
    run("reward", name, 2.5, "--unit", "ann", "--metric", "cost")
    bot = run("select", name, "--json")["decision_id"]
    assert run("cancel", name, "--decision-id", bot, "--json") == {"cancelled": True}
    assert "Nothing is cancelled" in run("cancel", name, "--unit", "ann")
    with pytest.raises(InvalidField, match="one of --decision-id"):
        run("cancel", name)

    audit = run("audit", name)
    assert re.search(r"metric cost.*\n.*\na .*\nb +1 +2.5 ", audit)
    assert (
        "Cancelled and left out: 1 decision. Clipped to the range: 1 report of the reward." in audit
    )
    assert "1 cancel and 2 rewards add up" in run("verify", name)


def test_an_arm_that_harms_a_guardrail_is_marked_and_concluded_with_a_warning(run, server, name):
    api, flags = server.api, ["--metrics", "refund,lower_is_better,guardrail"]
    run("create", name, "a", "b", "--segment-by", "device", "--uniform-share", 1, *flags)
    decisions = api.select_many(name, 600, context={"device": "phone"})
    for metric in "", "refund":
        api.report_many(name, [(each, each.arm == "b") for each in decisions], metric=metric)
    assert "b (favourite, harms a guardrail)" in run("audit", name)

    done = banditd("conclude", name, "b", "--server", server.address)
    assert "everyone gets b" in done.stdout
    assert "b harms a guardrail" in done.stderr
    assert banditd("conclude", name, "a", "--server", server.address).stderr == ""
