import math
import pickle
import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from banditd.v1 import banditd_pb2 as pb
from banditd_service.domain.audit import AuditOptions, WarningKind
from banditd_service.domain.experiment import ArmChange
from banditd_service.rpc.messages import read_audit_options, write
from banditd_service.stats.audit import audit
from banditd_service.stats.policies import POLICIES
from tests.stats.snapshots import HOUR_MS, Hour, experiment, snapshot

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

RANGES = [(0, 1), (-1e15, 1e15), (0, 1e-15), (1e15 - 1, 1e15), (-0.1, 0.2)]
SHARES = st.sampled_from([0, 5e-324, 1e-200, 1e-9, 0.03, 0.5, 1 - 1e-16, 1])


@st.composite
def audits(draw):
    def one_of(*values):
        return draw(st.sampled_from(values))

    arms, sigma = draw(st.integers(2, 3)), one_of(None, None, 1e-15, 1, 1e15)
    low, high = one_of(*RANGES)

    def reward():
        return min(low + (high - low) * draw(SHARES), high)

    if sigma is None:
        kind = {"reward_min": low, "reward_max": high, "policy": one_of(*POLICIES.values())}
    else:
        kind = {"sigma": sigma, "alpha": one_of(1e-15, 6, 1e15)}
    of = experiment(arms, default_reward=reward(), reward_window_ms=HOUR_MS, **kind)
    retired = one_of(False, True)
    if retired:
        last = replace(of.arms[-1], retired=True)
        of = replace(of, arms=(*of.arms[:-1], last), arm_changes=(ArmChange(arms - 1, False),))
    hours = []
    for hour in range(draw(st.integers(0, 3))):
        stretch = int(retired and hour > 0)
        pulls = [one_of(1, 10**12), *(one_of(0, 1, 50, 10**9) for _ in range(arms - 1))]
        pulls[-1] *= 1 - stretch
        reported = [int(n * draw(SHARES)) for n in pulls]
        sums = [n * reward() for n in reported]
        hours.append(Hour(pulls, sums, reported, one_of(False, True), stretch))
    truth = {arm.name: reward() for arm in of.arms} if one_of(False, True) else {}
    options = AuditOptions(
        one_of(1e-300, 0.95, 1 - 1e-16), one_of(0, 1e15), truth, True, one_of(False, True)
    )
    return snapshot(of, hours, settled=one_of(False, True), late=one_of(0, 7)), options


@settings(derandomize=True, deadline=None, max_examples=300)
@given(audits())
def test_any_valid_input_gives_ordered_figures_and_no_nan(case):
    state, options = case
    result = audit(state, options)
    text = str(write(pb.AuditRegretResponse, result))
    assert not re.search(r"\bnan\b", text)
    assert not re.search(r"\binf\b", result.verdict)
    assert state.experiment.sigma or not re.search(r"\binf\b", text)
    compared = filter(None, (each for arm in result.arms for each in (arm.difference, arm.lift)))
    regrets = (point.regret for point in result.timeline)
    for figure in result.regret, result.gain, *result.arms, *compared, *regrets:
        assert figure.lower <= figure.estimate <= figure.upper
        assert math.isfinite(figure.estimate)


def test_ten_thousand_steady_arms_get_a_winner_and_no_false_warning():
    rng = np.random.default_rng(0)
    rates = np.append(rng.uniform(0.1, 0.3, 9999), 0.95)
    pulls = rng.integers(1, 40, (30, 10_000))
    hours = [Hour(row, rng.binomial(row, rates)) for row in pulls]
    state = snapshot(experiment(10_000, policy=POLICIES["kl_ucb"]), hours)
    result = audit(state, AuditOptions(include_timeline=True))
    assert result.winner == "a9999"
    for warning in result.warnings:
        assert warning.kind is WarningKind.HARMFUL_ARM
        assert rates[state.experiment.arm_index[warning.arm]] < rates[0]
    assert write(pb.AuditRegretResponse, result).ByteSize() < 2 * 1024 * 1024


@pytest.mark.parametrize("policy", POLICIES.values(), ids=str)
def test_an_audit_is_the_same_in_another_process(policy):
    def sent(value):
        return pickle.loads(pickle.dumps(value))

    state = snapshot(experiment(2, policy=policy), [Hour([1000, 1000], [10, 90])])
    options = AuditOptions(true_means={"a0": 0.01, "a1": 0.09}, include_timeline=True)
    assert sent(state.experiment) == state.experiment
    assert sent(audit(sent(state), sent(options))) == audit(state, options)


def test_messages_tell_unset_from_zero():
    assert read_audit_options(pb.AuditRegretRequest()) == AuditOptions()
    state = snapshot(experiment(2), [Hour([1000, 1000], [10, 90])])
    plain = write(pb.AuditRegretResponse, audit(state, AuditOptions()))
    request = pb.AuditRegretRequest(true_means={"a0": 0.5, "a1": 0.5}, include_timeline=True)
    full = write(pb.AuditRegretResponse, audit(state, read_audit_options(request)))
    assert (plain.HasField("true_regret"), full.HasField("true_regret")) == (False, True)
    assert plain.winner_basis == pb.WINNER_BASIS_ADAPTIVE
    assert plain.warnings[0].kind == pb.WARNING_KIND_POLICY_ADVICE
    assert full.timeline[0].time.ToMilliseconds() == HOUR_MS
