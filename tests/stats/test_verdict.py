import re
from dataclasses import replace

import numpy as np
import pytest

from banditd_service.domain.audit import AuditOptions, Estimate
from banditd_service.domain.events import Change, ChangeKind
from banditd_service.domain.experiment import Arm, ArmChange, AutoConclude, Metric, State
from banditd_service.domain.history import TimedChange
from banditd_service.stats.audit.findings import audit
from banditd_service.stats.wording import format_for, lift_format
from tests.stats.snapshots import HOUR_MS, Hour, experiment, snapshot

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

CONCLUDED = replace(AUTOMATIC, state=State.CONCLUDED, winner="a1")
GUARDED = experiment(2, metrics=(Metric("refund", lower_is_better=True, guardrail=True),))


def concluded(note):
    changes = (TimedChange(0, Change(ChangeKind.CONCLUDED, "a1", note)),)
    return snapshot(CONCLUDED, [CLOSE], changes=changes)


def with_refunds(hour, refunds, of=GUARDED):
    return snapshot(of, [hour], metric_cells=(snapshot(of, [replace(hour, sums=refunds)]).cells,))


CASES = {
    "concluded by a rule that is no longer met": (
        concluded("automatic"),
        "'a1' had won by the experiment's rule when it concluded by itself, so everyone gets",
    ),
    "concluded by hand": (concluded(""), "The experiment is concluded and everyone gets 'a1'"),
    "empty": (snapshot(RUNNING, []), "No decision .* Select arms"),
    "all pending": (
        snapshot(RUNNING, [Hour([5, 5], [0, 0], reported=[0, 0])]),
        "no reward has arrived for the 10 decisions .* the 1d window",
    ),
    "too early": (
        snapshot(RUNNING, [Hour([9, 9], [3, 3])]),
        "too little evidence .* no telling yet",
    ),
    "close": (
        snapshot(RUNNING, [CLOSE]),
        r"^'a1' is at \+10% \(-\d+% to \+\d+%\) against the control. Keep it running: a winner "
        r"needs about \d+,000 more decisions \(about \d+ hours at this pace\) if these",
    ),
    "nearly equal": (snapshot(RUNNING, [Hour([5000] * 2, [500, 502])]), "Give a tolerance"),
    "above the control": (
        snapshot(experiment(3), [Hour([5000] * 3, [500, 700, 690])]),
        "^'a1' beats the control by 40% .* Another arm may still be better",
    ),
    "the control wins": (
        snapshot(RUNNING, [Hour([9000, 300], [4500, 60])]),
        r"^'a1' trails the control by 60% \(\d+% to \d+%\). The control, 'a0', wins",
    ),
    "costly": (snapshot(RUNNING, [Hour([3000, 1000], [1200, 900])]), "cost about 500 in reward"),
    "no lift": (
        snapshot(RUNNING, [CLEAR]),
        r"by 0.4 \(.*\) in mean reward. It wins.* 95% confidence. Conclude .* gained about 120",
    ),
    "a starved loser": (
        snapshot(RUNNING, [Hour([9, 900], [0, 900])]),
        "^'a1' wins: it is the best",
    ),
    "randomized": (
        snapshot(RUNNING, [replace(CLEAR, uniform=True), CLEAR]),
        "on the randomized decisions alone. Conclude the experiment on 'a1'",
    ),
    "drifting": (
        snapshot(RUNNING, [CLEAR, Hour([200, 800], [80, 700])]),
        "It wins.* Conclude the experiment on 'a1'.$",
    ),
    "about to conclude": (snapshot(AUTOMATIC, [CLEAR]), "It is about to conclude by itself"),
    "to conclude later": (
        snapshot(replace(AUTOMATIC, auto_conclude=LATER), [CLOSE]),
        "conclude by itself after about .* not before 1970-01-03 00:00 UTC",
    ),
    "a basis too weak": (
        snapshot(experiment(2, uniform_share=0.1, auto_conclude=AutoConclude()), [CLEAR]),
        "It wins.* conclude by itself once the uniform share alone shows a winner",
    ),
    "silent": (
        snapshot(RUNNING, [Hour([200, 800], [0, 400], reported=[0, 800])], settled=True),
        "Check that 'a0' reports",
    ),
    "paused": (
        snapshot(replace(RUNNING, state=State.PAUSED), [CLEAR]),
        "paused and everyone gets 'a0'",
    ),
    "concluded on the loser": (
        snapshot(replace(RUNNING, state=State.CONCLUDED, winner="a0"), [CLEAR]),
        "everyone gets 'a0': consider concluding it on 'a1'",
    ),
    "one arm": (snapshot(ONE_ARM, [CLEAR]), "'a0' is the only active arm.* Add an arm"),
    "a long name": (
        snapshot(replace(RUNNING, arms=(Arm("a0"), Arm("x" * 200 + "1"))), [CLEAR]),
        "^'x{200}1' beats",
    ),
    "one decision": (snapshot(RUNNING, [Hour([1, 0], [1, 0])]), "how long a winner will take.$"),
    "starved": (
        snapshot(RUNNING, [Hour([5000, 40], [250, 1])]),
        "rarely tries other arms now: for a winner, set a uniform share",
    ),
    "a large field with an edit": (
        snapshot(experiment(40), [Hour([100] * 40, [5] * 39 + [60])], edits={1: 1}),
        "retire all but 32 arms, or those that were edited",
    ),
    "a harmful arm and a winner": (
        snapshot(RUNNING, [Hour([900, 900], [450, 90])]),
        "Conclude the experiment on 'a0', or at least retire 'a1'",
    ),
    "a harmful arm and a rule": (
        snapshot(
            replace(AUTOMATIC, auto_conclude=LATER), [Hour([900, 900], [450, 90], uniform=True)]
        ),
        "by itself at .* retire 'a1', which is worse than the control, and conclude by hand",
    ),
    "sigma": (snapshot(SIGMA, [ONE_MISSING], settled=True), "in mean reward. It wins"),
}


@pytest.mark.parametrize(("state", "expected"), CASES.values(), ids=CASES)
def test_the_verdict_fits_the_state_in_a_few_sentences(state, expected):
    verdict = audit(state, AuditOptions()).verdict
    assert re.search(expected, verdict)
    assert len(re.findall(r"\.(?: |$)", verdict)) in (2, 3, 4)


@pytest.mark.parametrize(("lower_is_better", "refunds"), [(True, [10, 80]), (False, [30, 80])])
def test_a_leader_that_looks_worse_on_a_guardrail_is_not_yet_judged(lower_is_better, refunds):
    of = experiment(2, metrics=(Metric("refund", lower_is_better=lower_is_better, guardrail=True),))
    result = audit(with_refunds(CLEAR, refunds, of), AuditOptions())
    assert (result.winner, result.warnings) == ("a1", ())
    assert (
        "'a1' looks worse than the control on the guardrail 'refund', but that cannot be judged "
        "yet: more decisions would tell, sooner with a higher uniform share. Conclude the "
        "experiment on 'a1' only if you accept that risk."
    ) in result.verdict


def test_a_leader_that_is_equal_on_a_guardrail_seldom_looks_worse():
    draws = np.random.default_rng(1).binomial(CLEAR.pulls, 0.1, (200, 2))
    verdicts = [audit(with_refunds(CLEAR, each), AuditOptions()).verdict for each in draws]
    assert sum("looks worse" in each for each in verdicts) <= 20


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
