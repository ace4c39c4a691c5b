"""The one place that checks the audit's wording."""

import re
from dataclasses import replace

import pytest

from banditd_service.domain.audit import AuditOptions, Estimate
from banditd_service.domain.changes import Change, ChangeKind
from banditd_service.domain.experiment import Arm, ArmChange, AutoConclude, Metric, State
from banditd_service.domain.history import TimedChange
from banditd_service.stats.audit import audit
from banditd_service.stats.wording import format_for, lift_format
from tests.stats.snapshots import (
    HOUR_MS,
    Hour,
    cells_beside,
    experiment,
    snapshot,
    with_refunded_sales,
)

RUNNING = experiment(2)
SIGMA = experiment(2, sigma=1.0, default_reward=0.0)
ONE_ARM = replace(
    RUNNING, arms=(Arm("a0"), Arm("a1", retired=True)), arm_changes=(ArmChange(1, False),)
)
CLEAR = Hour([200, 800], [20, 400])
ONE_MISSING = replace(CLEAR, reported=[199, 800])

CLOSE = Hour([2500, 2500], [250, 275])
AUTOMATIC = experiment(2, auto_conclude=AutoConclude(basis=None))
LATER = replace(AUTOMATIC.auto_conclude, min_duration_ms=48 * HOUR_MS)

ON_A1 = {"state": State.CONCLUDED, "winner": "a1"}
CONCLUDED = replace(AUTOMATIC, **ON_A1)
GUARDED = experiment(2, metrics=(Metric("refund", lower_is_better=True, guardrail=True),))


def concluded(note):
    changes = (TimedChange(0, Change(ChangeKind.CONCLUDED, "a1", note)),)
    return snapshot(CONCLUDED, [CLOSE], changes=changes)


def with_refunds(refunds):
    state = snapshot(GUARDED, [Hour([2000] * 2, [200, 400])], idle_hours=24)
    return replace(state, metric_cells=(cells_beside(state, refunds),))


def with_late_rewards():
    state = snapshot(RUNNING, [Hour([5000] * 2, [500, 350], reported=[500, 350])], idle_hours=24)
    return replace(state, late_cells=cells_beside(state, [20, 120]))


# Each pattern must match from the start, where the next step is.
CASES = {
    "concluded by a rule that is no longer met": (
        concluded("automatic"),
        "There is nothing .* everyone gets 'a1', which had won by its rule when it concluded",
    ),
    "concluded by hand": (
        concluded(""),
        r"There is nothing more to do: it is concluded and everyone gets 'a1'\.",
    ),
    "empty": (snapshot(RUNNING, []), "Select arms .* No decision"),
    "all pending": (
        snapshot(RUNNING, [Hour([5, 5], [0, 0], reported=[0, 0])]),
        "Keep it running: .* after 1d. .* no reward has arrived for the 10 decisions",
    ),
    "plenty of evidence, too young": (
        snapshot(RUNNING, [Hour([900] * 2, [90, 360], reported=[90, 360])]),
        "Keep it running: .* after 1d. .* most decisions are too young to count.$",
    ),
    "too early": (
        snapshot(RUNNING, [Hour([9, 9], [3, 3])]),
        "Keep it running: there is no telling yet .* too little evidence",
    ),
    "close": (
        snapshot(RUNNING, [CLOSE]),
        r"Keep it running: a winner needs about \d+,000 more decisions \(about \d+ hours at this "
        r"pace\) .* 'a1' leads: it is at \+10% \(-\d+% to \+\d+%\) against the control.$",
    ),
    "nearly equal": (
        snapshot(RUNNING, [Hour([5000] * 2, [500, 502])]),
        "Keep it running, or give a tolerance",
    ),
    "the leader, and not the surest lift": (
        snapshot(experiment(3), [Hour([5000, 5000, 500], [500, 700, 80])]),
        "Keep it running.* 'a2' leads: it ",
    ),
    "the control wins": (
        snapshot(RUNNING, [Hour([9000, 300], [4500, 60])]),
        r"Conclude the experiment on 'a0'. The control, 'a0', wins.* 'a1' trails .* by 60%",
    ),
    "concluded on a harmful arm": (
        snapshot(replace(experiment(3), **ON_A1), [Hour([900] * 3, [450, 90, 455])]),
        "Reopen the experiment, to undo .* everyone 'a1', which is clearly worse",
    ),
    "concluded before anything counts": (
        snapshot(replace(RUNNING, **ON_A1), [Hour([900] * 2, [90, 40], reported=[90, 40])]),
        "Look again in 1d, when its decisions count: it is concluded",
    ),
    "concluded on a silent arm": (
        snapshot(replace(RUNNING, **ON_A1), [Hour([900] * 2, [90, 0], reported=[90, 0])]),
        "Check that 'a1' works: it is concluded",
    ),
    "names as they are": (
        snapshot(replace(RUNNING, arms=(Arm("a0"), Arm("don't\u200c\xa0\\"))), [CLEAR]),
        'Conclude the experiment on "don\'t\u200c\xa0\\\\"',
    ),
    "no lift": (
        snapshot(RUNNING, [CLEAR]),
        r"Conclude .* 95% confidence. It beats .* by 40 \(.*\) percentage points.$",
    ),
    "randomized": (
        snapshot(experiment(2, uniform_share=1), [replace(CLEAR, uniform=True), CLEAR]),
        "Conclude the experiment on 'a1'.* on the randomized decisions alone",
    ),
    "drifting": (
        snapshot(RUNNING, [CLEAR, Hour([200, 800], [80, 700])]),
        r"Conclude the experiment on 'a1'.* beats the control by 175% \([^)]*\).$",
    ),
    "about to conclude": (snapshot(AUTOMATIC, [CLEAR]), "Leave it: it is about to conclude"),
    "to conclude later": (
        snapshot(replace(AUTOMATIC, auto_conclude=LATER), [CLEAR]),
        "Keep it running: it will conclude by itself at 1970-01-03 00:00 UTC",
    ),
    "silent": (
        snapshot(AUTOMATIC, [Hour([200, 800], [0, 400], reported=[0, 800])], settled=True),
        "Check that 'a0' works .* 'a0' has had no report in 200 pulls.* 'a1' leads",
    ),
    "broken tracking": (
        snapshot(RUNNING, [Hour([5000] * 2, [500, 450])] * 3 + [Hour([5000] * 2, [0, 450])] * 3),
        "Check what changed for 'a0' around 1970-01-01 03:00 UTC.* The rewards of 'a0' fell",
    ),
    "catching up": (
        with_late_rewards(),
        "Keep it running until 1970-01-15 00:00 UTC .* 'a1' earns more than 'a0' after",
    ),
    "harm": (
        with_refunds([50, 400]),
        "Retire 'a1', or widen the margin .* on the guardrail 'refund': higher by ",
    ),
    "harm that sales explain": (with_refunds([100, 200]), "Judge 'refund' .* per_reward"),
    "harm, with a starved control": (with_refunded_sales([0, 5000], 660), "Retire 'a1'"),
    "harm that sales may explain, with a starved control": (
        with_refunded_sales([0, 5000], 600),
        "Set a uniform share",
    ),
    "harm that sales may explain, with more evidence to come": (
        with_refunded_sales([1000, 1000], 660),
        "Judge 'refund' for each buyer",
    ),
    "refunds to come": (
        with_refunds([0, 0]),
        "Keep it running until 1970-01-15 00:00 UTC at the latest, to give 'refund' time",
    ),
    "sampled scores": (
        snapshot(
            RUNNING, [Hour([2000] * 2, [156, 158], [200] * 2, squares=[125, 128])], settled=True
        ),
        "If only a sample is scored, use ignore_missing .* 10% of the decisions have a reward",
    ),
    "paused": (
        snapshot(replace(RUNNING, state=State.PAUSED), [CLEAR]),
        "Resume .* paused and everyone gets 'a0'",
    ),
    "concluded on the loser": (
        snapshot(replace(RUNNING, state=State.CONCLUDED, winner="a0"), [CLEAR]),
        "Conclude the experiment on 'a1' instead: .* everyone gets 'a0'",
    ),
    "one arm": (snapshot(ONE_ARM, [CLEAR]), "Add an arm.* 'a0' is the only active arm"),
    "a long name": (
        snapshot(replace(RUNNING, arms=(Arm("a0"), Arm("x" * 200 + "1"))), [CLEAR]),
        "Conclude the experiment on 'x{200}1'",
    ),
    "one decision": (snapshot(RUNNING, [Hour([1, 0], [1, 0])]), ".* after 1 decision,"),
    "starved": (
        snapshot(RUNNING, [Hour([5000, 40], [250, 1])]),
        "For a winner, set a uniform share: the policy rarely tries other arms now",
    ),
    "a large field with an edit": (
        snapshot(experiment(40), [Hour([100] * 40, [5] * 39 + [60])], edits={1: 1}),
        "For any arm but the control to win, retire all but 32",
    ),
    "a harmful arm and no winner": (
        snapshot(experiment(3), [Hour([900] * 3, [450, 90, 455])]),
        "Retire 'a1'",
    ),
    "sigma": (snapshot(SIGMA, [ONE_MISSING], settled=True), "Conclude .* in mean reward.$"),
}


@pytest.mark.parametrize(("state", "expected"), CASES.values(), ids=CASES)
def test_the_verdict_opens_with_the_next_step_and_fits_the_state(state, expected):
    verdict = audit(state, AuditOptions()).verdict
    assert re.match(expected, verdict), verdict


@pytest.mark.parametrize(
    ("values", "shown"),
    [
        ([120.7, 121.3], ["120.7", "121.3"]),
        ([0.031234, 0.04], ["0.0312", "0.04"]),
        ([999.6, 1e6 + 0.25, 1e6], ["999.6", "1,000,000.2", "1,000,000"]),
        ([0.1 + 0.2, 0.3], ["0.3", "0.3"]),
    ],
)
def test_amounts_get_the_digits_that_tell_them_apart(values, shown):
    assert list(map(format_for(values), values)) == shown


@pytest.mark.parametrize(
    ("lift", "shown"),
    [
        ((0.231, 0.09, 0.379), ["23%", "9%", "38%"]),
        ((0.005, 0.0046, 0.0054), ["0.50%", "0.46%", "0.54%"]),
        ((0.2, 0.0004, 0.4), ["20.00%", "0.04%", "40.00%"]),
        ((-1e-9, -0.1, 0.1), ["0%", "-10%", "10%"]),
    ],
)
def test_lifts_get_the_decimals_that_tell_them_apart_and_from_zero(lift, shown):
    assert list(map(lift_format(Estimate(*lift)), lift)) == shown
