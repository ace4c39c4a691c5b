"""What an owner is told of live traffic: the lift, the winner, and what to do."""

import json
import random
import re

import pytest

from banditd import Arm, AutoConclude, Client, InvalidArgument, Outcome, Selection, WarningKind
from tests.support.server import banditd
from tests.support.waiting import wait_for


@pytest.fixture
def bandit(server):
    with Client(server.address, timeout=30) as client:
        yield client


@pytest.fixture
def play(bandit, name):
    chance = random.Random(1)

    def play(decisions, **rates):
        """A rate may also be a function from the source of chance to a reward."""
        for _ in range(decisions // 100):
            given = bandit.select_many([Selection(name)] * 100)
            bandit.report_many([(each, draw(rates[each.arm])) for each in given])

    def draw(rate):
        return rate(chance) if callable(rate) else float(chance.random() < rate)

    return play


def warned(audit):
    return {warning.kind: warning for warning in audit.warnings}


def settle(bandit, name):
    wait_for(lambda: not any(arm.pending for arm in bandit.audit(name).arms), "settling")


def test_a_plain_ab_test_is_told_its_lift_and_nothing_of_gain_or_cost(server, bandit, name, play):
    bandit.create(name, ["plain", "friendly"], uniform_share=1)
    play(4000, plain=0.3, friendly=0.45)
    audit = bandit.audit(name)
    lift = audit.arms[1].lift
    assert lift.lower < 0.5 < lift.upper
    assert (audit.winner, audit.winner_basis) == ("friendly", "randomized")
    assert audit.verdict == (
        "Conclude the experiment on 'friendly'. 'friendly' wins: it is the best arm with 95% "
        f"confidence. It beats the control by {lift.estimate:.0%} ({lift.lower:.0%} to "
        f"{lift.upper:.0%})."
    )
    printed = banditd("audit", name, "--server", server.address).stdout
    assert printed.index(f"+{lift.lower:.0%} to +{lift.upper:.0%}") < printed.index("regret")


@pytest.mark.parametrize(("policy", "share"), [("thompson", 0.2), ("thompson", 0), ("imed", 0)])
def test_a_leader_that_breaks_does_not_win(bandit, name, play, policy, share):
    bandit.create(name, ["a", "b"], policy=policy, uniform_share=share)
    if not share:  # or the loser is starved before anything is proven
        bandit.update(name, uniform_share=1)
        play(1000, a=0.5, b=0.3)
        bandit.update(name, uniform_share=0)
    play(20_000, a=0.5, b=0.3)
    assert bandit.audit(name).winner == "a"
    play(4000, a=0, b=0.3)
    audit = bandit.audit(name)
    assert (audit.winner, warned(audit)[WarningKind.REVERSAL].arm) == ("", "a")
    assert audit.verdict.startswith("Check what changed for 'a'")
    assert not re.search("conclude|retire", audit.verdict, re.IGNORECASE)


def test_a_winner_whose_payload_changes_must_win_again(bandit, name, play):
    bandit.create(name, {"a": "Buy", "b": "Get yours"}, uniform_share=1)
    bandit.update(name, payloads={"a": "Buy now"})  # before any traffic
    play(1000, a=0.1, b=0.5)
    assert (bandit.audit(name).winner, bandit.audit(name).warnings) == ("b", ())

    bandit.update(name, payloads={"a": "Buy now", "b": "Go away"})
    audit = bandit.audit(name)
    assert (audit.winner, audit.arms[1].difference) == ("", None)
    assert [(each.kind, each.arm) for each in audit.warnings] == [(WarningKind.ARM_EDITED, "b")]
    play(300, a=0.1, b=0.1)
    assert bandit.audit(name).winner == ""
    play(2000, a=0.1, b=0.5)
    assert bandit.audit(name).winner == "b"


def test_an_arm_that_comes_back_with_another_payload_was_edited(bandit, name, play):
    bandit.create(name, ["a", "b"])
    play(100, a=0.5, b=0.5)
    bandit.retire_arm(name, "b")
    bandit.add_arm(name, Arm("b", "new"))
    assert warned(bandit.audit(name))[WarningKind.ARM_EDITED].arm == "b"


def test_a_harmful_arm_is_named_until_it_is_retired(bandit, name, play):
    bandit.create(name, ["a", "b", "c", "bad"], uniform_share=1)
    play(4000, a=0.2, b=0.2, c=0.2, bad=0.05)
    audit = bandit.audit(name)
    assert [(each.kind, each.arm) for each in audit.warnings] == [(WarningKind.HARMFUL_ARM, "bad")]
    assert "Retire 'bad'" in audit.verdict
    bandit.retire_arm(name, "bad")
    assert bandit.audit(name).warnings == ()


def test_settled_decisions_without_any_report_warn(bandit, name):
    bandit.create(name, ["a", "b"], reward_window=1)
    bandit.select_many([Selection(name)] * 2000)
    settle(bandit, name)
    audit = bandit.audit(name)
    assert WarningKind.NO_REWARDS in warned(audit)
    assert "Check that your application reports" in audit.verdict


def test_reports_under_other_ids_than_the_selections_warn_unless_it_is_paused(bandit, name):
    def report(units):
        return {bandit.report_unit(name, unit, 1).outcome for unit in units}

    bandit.create(name, ["a", "b"])
    bandit.select_many([Selection(name, unit=f"cookie-{n}") for n in range(200)])
    bandit.pause(name)
    report(f"account-{n}" for n in range(30))
    bandit.resume(name)
    assert bandit.audit(name).warnings == ()

    assert report(f"account-{n}" for n in range(200)) == {Outcome.IGNORED}
    audit = bandit.audit(name)
    assert "200 of 200" in warned(audit)[WarningKind.UNKNOWN_UNITS].message
    assert "the same ids" in audit.verdict
    report(f"cookie-{n}" for n in range(25))
    assert WarningKind.UNKNOWN_UNITS not in warned(bandit.audit(name))


def test_units_that_come_back_are_late_only_if_they_had_no_reward(bandit, name):
    bandit.create(name, ["a", "b"], reward_window=2, log_retention=0)
    decisions = bandit.select_many([Selection(name, unit=n) for n in range(110)])
    bandit.report_many([(decision, 1) for decision in decisions[:100]])
    wait_for(lambda: next(bandit.export(name)).rounds == 110, "the log to go")

    assert {bandit.report_unit(name, n, 1).outcome for n in range(15)} == {Outcome.LATE}
    assert bandit.audit(name).warnings == ()
    for unit in range(100, 110):
        bandit.report(bandit.select(name, unit=unit), 1)
    message = warned(bandit.audit(name))[WarningKind.LATE_REWARDS].message
    assert re.match("10 of 110 reports .* a longer window", message)


def test_an_experiment_that_is_too_young_to_conclude_says_when_it_will(bandit, name, play):
    rule = AutoConclude(confidence=0.99, min_duration=7 * 86_400)
    created = bandit.create(name, ["a", "b"], uniform_share=1, auto_conclude=rule)
    play(1000, a=0.1, b=0.5)
    audit = bandit.audit(name)
    date = f"{created.create_time + created.auto_conclude.min_duration:%Y-%m-%d %H:%M} UTC"
    assert (audit.winner, audit.confidence) == ("b", 0.99)
    assert f"it will conclude by itself at {date}, in about 7 days" in audit.verdict
    assert "Conclude" not in audit.verdict


def test_the_audit_uses_the_experiments_own_rule_unless_told_otherwise(server, bandit, name, play):
    def audited(*flags):
        return json.loads(
            banditd("audit", name, "--server", server.address, "--json", *flags).stdout
        )

    bandit.create(name, ["a", "b"], uniform_share=1)
    play(3000, a=0.5, b=0.5)
    bandit.update(name, auto_conclude=AutoConclude(confidence=0.9, tolerance=0.1))
    winner = wait_for(lambda: bandit.get(name).winner, "the conclusion")
    own, strict = audited(), audited("--tolerance", 0)
    assert (own["winner"], own["confidence"]) == (winner, 0.9)
    assert "within 0.1 of the best" in own["verdict"]
    assert (strict["winner"], strict["confidence"]) == ("", 0.95)
    assert bandit.audit(name, confidence=0.9).winner == ""


def test_close_means_are_shown_with_digits_that_tell_them_apart(server, bandit, name, play):
    bandit.create(name, ["a", "b"], sigma=0.5, default_reward=121, uniform_share=1)
    play(4000, a=lambda chance: chance.gauss(120.7, 0.5), b=lambda chance: chance.gauss(121.3, 0.5))
    printed = banditd("audit", name, "--server", server.address).stdout
    assert re.search(r"beats the control by 0\.\d+% \(0\.\d+% to 0\.\d+%\)", printed)
    figures = printed.partition("gain over")[0]  # which is exactly 0 if the split is exactly even
    assert all(lower != upper for lower, upper in re.findall(r"([\d.]+)%? to \+?([\d.]+)", figures))
    assert re.search(r"\b120\.\d+ +120\.\d+ to 120\.\d+.*\b121\.\d+ +121\.\d+ to", printed, re.S)


def test_without_a_winner_it_says_how_much_more_is_needed(bandit, name, play):
    bandit.create(name, ["a", "b"], uniform_share=1)
    play(1000, a=0.3, b=0.33)
    audit = bandit.audit(name)
    assert audit.decisions_needed > 0
    assert re.match(r"Keep it running: .* more decisions \(.* against the control", audit.verdict)


def test_an_early_look_shows_conversions_before_they_are_a_day_old(server, bandit, name):
    bandit.create(name, ["a", "b"], uniform_share=1)
    decisions = bandit.select_many([Selection(name)] * 4000)
    bandit.report_many([(d, 1) for d in decisions if d.round % (5 if d.arm == "a" else 2) == 0])
    usual, early = bandit.audit(name), bandit.audit(name, include_pending=True)
    assert (usual.arms[1].lift, early.winner) == (None, "")
    assert early.arms[1].lift.lower < 1.5 < early.arms[1].lift.upper
    assert "or after 1d" in usual.verdict
    printed = banditd("audit", name, "--include-pending", "--server", server.address).stdout
    assert "An early look" in printed


def test_top_two_concludes_by_itself_without_a_uniform_share(bandit, name, play):
    created = bandit.create(name, ["a", "b", "c"], policy="top-two", auto_conclude=True)
    assert created.auto_conclude.basis == "adaptive"
    play(2000, a=0.1, b=0.15, c=0.4)
    assert wait_for(lambda: bandit.get(name).winner, "the conclusion") == "c"


def test_the_basis_defaults_by_the_uniform_share_and_never_weakens_unasked(server, bandit, name):
    created = bandit.create(name, ["a", "b"], uniform_share=0.2, auto_conclude=True)
    assert created.auto_conclude.basis == "randomized"
    with pytest.raises(InvalidArgument, match="make the basis adaptive"):
        bandit.update(name, uniform_share=0)
    with pytest.raises(InvalidArgument, match="randomized, adaptive"):
        bandit.update(name, auto_conclude=AutoConclude(basis="lucky"))
    flags = ("--uniform-share", 0, "--basis", "adaptive", "--server", server.address)
    assert "basis adaptive" in banditd("update", name, *flags).stdout
