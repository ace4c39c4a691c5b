"""Exclusions, cancels, sums and metrics from the command line."""

import re

import pytest

from banditd_service.domain.errors import InvalidField
from tests.support.guarded import awaiting_refunds, retired_for_refunds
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
margin = 0.1
per_reward = true

[[metrics]]
name = "cost"
max = 5
aggregation = "sum"
"""
FLAGS = [
    *("--reward-max", 499, "--aggregation", "sum", "--clip"),
    *("--metrics", "refund, lower-is-better,guardrail,margin=0.1,per-reward"),
    *("--metrics", "cost,max=5,aggregation=sum"),
]


def test_flags_and_a_file_give_the_same_experiment(run, name, tmp_path):
    (file := tmp_path / "experiment.toml").write_text(FILE.format(name=name))
    assert run("create", name, "a", "b", *FLAGS, "--json") == run(
        "create", "--file", file, "--json"
    )
    shown = run("update", name, "--metrics", "speed,ignore_missing", "--metrics", "refund")
    assert "0 to 499, by default 0, summed, clipped" in shown
    assert re.search(r"metric refund +0 to 1, over the decisions that earned a reward, low", shown)
    assert re.search(r"metric speed +0 to 1, missing ones ignored", shown)


def test_create_and_apply_say_which_way_a_guardrail_guards(run, name, tmp_path):
    created = run("create", name, "a", "b", "--metrics", "refund,guardrail")
    assert "an arm that lowers it by over 5% is retired" in created
    (file := tmp_path / "experiment.toml").write_text(FILE.format(name=f"{name}-2"))
    assert "an arm that raises it by over 10% is retired" in run("apply", file)
    assert "is retired" not in run("apply", file)
    file.write_text(file.read_text().replace("lower_is_better = true", ""))
    assert "an arm that lowers it by over 10% is retired" in run("apply", file)


def test_the_log_retention_is_shown_only_while_it_is_set(run, name):
    assert "log retention" not in run("create", name, "a", "b")
    assert re.search("log retention +3d", run("update", name, "--log-retention", "3d"))
    assert "log retention" not in run("update", name, "--log-retention", "off")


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
    assert "b (favourite, has a guardrail warning)" in run("audit", name)

    done = banditd("conclude", name, "b", "--server", server.address)
    assert "everyone gets b" in done.stdout
    assert "'b' is clearly worse than the control on the guardrail 'refund'" in done.stderr
    assert f"banditd resume {name} --reopen" in done.stderr
    assert banditd("conclude", name, "a", "--server", server.address).stderr == ""


def test_concluding_warns_of_what_holds_that_winner_back(run, server, name):
    def warnings(name, winner):
        return banditd("conclude", name, winner, "--server", server.address).stderr

    awaiting_refunds(server.api, name)
    assert "GUARDRAIL, which holds a winner back: Reports of" in run("audit", name)
    assert "Reports of the guardrail 'refund' may still come" in warnings(name, "b")
    assert warnings(name, "a") == ""

    run("create", silent := f"{name}-2", "a", "b")
    decisions = server.api.select_many(silent, 200)
    server.api.report_many(silent, [(each, 1) for each in decisions if each.arm == "b"])
    assert "SILENT_ARM, which holds a winner back" in warnings(silent, "b")


def test_an_arm_that_the_service_retired_says_why_and_no_file_brings_it_back(
    run, server, name, tmp_path
):
    retired_for_refunds(server.api, name)
    assert re.search(r"\nb +retired for harming refund", run("show", name))
    assert "b (retired for harming refund)" in run("audit", name)
    text = run("show", name, "--toml")
    (file := tmp_path / "experiment.toml").write_text(text.replace(", retired = true", ""))
    assert "b stays retired, since it harmed refund" in run("apply", file)
    assert server.api.get(name).arms[1].retired
