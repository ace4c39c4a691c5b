"""Contexts, priors and changes of policy through both clients."""

import asyncio
from datetime import timedelta

import pytest

from banditd import Arm, AsyncClient, Client, InvalidArgument, LoggedDecision, Prior, Selection
from tests.client.conftest import PATIENT


@pytest.fixture
def bandit(server):
    with Client(server.address, timeout=PATIENT) as client:
        yield client


def test_settings_come_back_as_they_were_given_and_can_be_changed(bandit, name):
    arms = Arm("a", prior=Prior(pulls=10, mean=0.5)), Arm("b")
    made = bandit.create(name, arms, policy="bayes-ucb", segment_by={"b", "a"}, half_life=90)
    assert (made.arms, made.segment_by, made.half_life) == (arms, ("a", "b"), timedelta(seconds=90))
    assert bandit.update(name, policy="imed").half_life == made.half_life
    changed = bandit.update(name, half_life=False)
    assert (changed.policy, changed.half_life) == ("imed", None)


def test_every_way_to_select_takes_a_context(bandit, server, name):
    async def merged():
        async with AsyncClient(server.address, timeout=PATIENT) as client:
            await asyncio.gather(*(client.select(name, context={"x": x}) for x in (True, None)))

    bandit.create(name, ["a", "b"], segment_by=["x"])
    decision = bandit.select(name, context={"x": "grün"})
    assert bandit.report(decision.id, 1).outcome == "recorded"
    bandit.select_many([Selection(name, context={"x": 42})])
    asyncio.run(merged())

    logged = {each for each in bandit.export(name) if isinstance(each, LoggedDecision)}
    assert {each.context["x"] for each in logged} == {"grün", "42", "true", ""}


@pytest.mark.parametrize(
    ("context", "words"),
    [
        ("phone", "a mapping"),
        ({"age": [41]}, r"context\['age'\] must be"),
        ({1: "x"}, "attribute must be a string"),
        ({"x": "\ud800"}, "surrogate"),
        ({"x": "v" * 16_000}, "too long"),
    ],
)
def test_a_context_that_cannot_be_sent_is_refused_even_with_a_fallback(bandit, context, words):
    with pytest.raises(InvalidArgument, match=words):
        bandit.select("any", context=context, fallback="a")


def test_one_name_is_no_list_of_names(bandit, name):
    with pytest.raises(InvalidArgument, match="segment_by must be a list"):
        bandit.create(name, ["a", "b"], segment_by="device")
