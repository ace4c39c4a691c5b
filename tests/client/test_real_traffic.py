"""Exclusions, cancels, sums and metrics through both clients."""

import pytest

from banditd import (
    Aggregation,
    Conflict,
    InvalidArgument,
    LoggedCancel,
    LoggedMetric,
    Metric,
    Outcome,
    Reason,
    Selection,
)
from tests.support.proxy import Proxy


@pytest.fixture
def bandit(connect, server):
    return connect(server.address)


def test_settings_come_back_as_they_were_given(bandit, name):
    cost = Metric("cost", max=5, aggregation="sum", clip=True, lower_is_better=True)
    created = bandit.create(name, ["a", "b"], aggregation="sum", metrics=[cost, "refund"])
    assert (created.aggregation, created.metrics) == (Aggregation.SUM, (cost, Metric("refund")))
    assert bandit.update(name, metrics=["speed"]).metrics == (*created.metrics, Metric("speed"))


def test_naming_a_metric_again_keeps_its_settings(bandit, name):
    refund = Metric("refund", lower_is_better=True, guardrail=True)
    cost = Metric("cost", max=5)
    bandit.create(name, ["a", "b"], metrics=[refund, cost])
    updated = bandit.update(name, metrics=["refund", "cost", "speed"])
    assert updated.metrics == (refund, cost, Metric("speed"))
    assert bandit.update(name, metrics=["refund"]).metrics == updated.metrics
    assert not bandit.update(name, metrics=[Metric("refund")]).metrics[0].guardrail


def test_with_no_arm_left_it_gives_the_fallback(bandit, name):
    bandit.create(name, ["a", "b"])
    assert bandit.select(name, unit=1, exclude_arms={"a"}).arm == "b"
    assert bandit.select(name, unit=1, exclude_arms=("b",)).reason is Reason.EXCLUDED
    assert bandit.select_many([Selection(name, exclude_arms=["a"])])[0].arm == "b"
    with pytest.raises(Conflict):
        bandit.select(name, exclude_arms=["a", "b"])
    assert bandit.select(name, exclude_arms=["a", "b"], fallback="none").error == "NO_ARM_LEFT"


def test_it_cancels_by_decision_unit_or_request(bandit, name):
    bandit.create(name, ["a", "b"])
    first, second, *_ = (bandit.select(name, unit=n, request_id=f"r{n}") for n in range(4))
    assert [
        bandit.cancel(first),
        bandit.cancel(second.id),
        bandit.cancel(experiment=name, unit=2),
        bandit.cancel(experiment=name, request_id="r3"),
        bandit.cancel(bandit.select("absent", fallback="a")),
    ] == [True, True, True, True, False]
    cancels = [event.round for event in bandit.export(name) if isinstance(event, LoggedCancel)]
    assert (cancels, bandit.audit(name).arms[0].cancelled) == ([1, 2, 3, 4], 2)


def test_every_way_to_report_takes_a_metric_and_an_event_id(bandit, name):
    bandit.create(name, ["a", "b"], metrics=[Metric("spend", max=99, aggregation="sum")])
    decision = bandit.select(name, unit="ann")
    for _ in range(2):
        bandit.report(decision, 1, metric="spend", event_id=1)
        bandit.report_unit(name, "ann", 2, metric="spend", event_id="2")
        bandit.report_many([(decision, 4), (name, "ann", 4)], metric="spend", event_id=3)
        bandit.report_later(decision, 8, metric="spend", event_id=4)
        bandit.report_unit_later(name, "ann", 16, metric="spend", event_id=5)
    assert bandit.flush()
    assert bandit.audit(name).arms[0].metrics[0].mean == 31
    last = [event for event in bandit.export(name) if isinstance(event, LoggedMetric)][-1]
    assert (last.metric, last.value, last.report.value) == ("spend", 31, 16)


def test_a_report_with_no_event_id_is_added_once_though_its_answer_is_lost(connect, server, name):
    server.api.create(name, reward_max=99, aggregation="AGGREGATION_SUM")
    with Proxy(int(server.address.rpartition(":")[2])) as proxy:
        bandit = connect(proxy.host_port)
        decision = bandit.select(name)
        assert bandit.report(decision, 1).outcome is Outcome.RECORDED
        proxy.bars = lambda _: server.api.totals(name)["a"][2] == 3 and not bandit.counters.retries
        bandit.report_later(decision, 2)
        assert bandit.flush(timeout=20)
    assert (bandit.counters.retries > 0, server.api.totals(name)["a"]) == (True, (1, 1, 3))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda bandit: bandit.select("e", exclude_arms="ab"), "must be a list"),
        (lambda bandit: bandit.select("e", exclude_arms=[1]), "must be a string"),
        (lambda bandit: bandit.select("e", exclude_arms=["x" * 16_001]), "too long"),
        (lambda bandit: bandit.report("e~id", 1, event_id=1.5), "event_id must be"),
        (lambda bandit: bandit.report("e~id", 1, metric=""), "metric is empty"),
        (lambda bandit: bandit.cancel(), "one of"),
        (lambda bandit: bandit.cancel("e~id", unit="u"), "one of"),
        (lambda bandit: bandit.cancel(unit="u"), "experiment must be"),
        (lambda bandit: bandit.create("e", ["a", "b"], metrics="refund"), "must be a list"),
        (lambda bandit: bandit.create("e", ["a", "b"], metrics=[True]), "a name or a Metric"),
    ],
)
def test_an_argument_that_cannot_be_sent_is_named(bandit, call, words):
    with pytest.raises(InvalidArgument, match=words):
        call(bandit)
