"""Experiments that start together on the same visitors, and are told of the same orders."""

import pytest

from banditd.v1 import banditd_pb2 as pb
from tests.support.api import responses

NAMES = ["first", "second", "third", "fourth"]


@pytest.mark.parametrize("second_factor", [1, 0.9])
def test_only_the_experiment_with_a_better_arm_concludes_for_it(site, second_factor):
    for name in NAMES:
        site.create(name, auto_conclude={"basis": pb.WINNER_BASIS_ADAPTIVE})

    def visit(person, first, second, *_):
        rate = 0.05 * (1.4 if first == "b" else 1) * (second_factor if second == "b" else 1)
        if site.rng.random() < rate:
            for name in NAMES:
                site.report(name, person)

    for audits in site.run(8, 4000, visit, every_hours=6):
        assert "b" not in [audits[name].winner for name in NAMES[1:]]
    site.upkeep()
    winners = [site.api.get(name).winner for name in NAMES]
    assert (winners[0], winners[2:]) == ("b", ["", ""])
    assert winners[1] in ("", "a" if second_factor < 1 else "")


def one_at_a_time(site, names, visitors, rate_of):
    """Each visitor's outcome is known before the next one comes."""
    for _ in range(visitors):
        given = responses(
            site.api.call("Batch", selects=[{"experiment": name} for name in names]).selects
        )
        reward = site.rng.random() < rate_of(given[0].arm)
        rewards = [
            {"experiment": name, "decision_id": each.decision_id, "reward": reward}
            for name, each in zip(names, given, strict=True)
        ]
        responses(site.api.call("Batch", rewards=rewards).rewards)


def test_experiments_in_lockstep_name_no_winner_until_their_arms_are_drawn(site):
    names, rates = NAMES[:2], {"a": 0.3, "b": 0.6}
    for name in names:
        site.create(name)
    site.wait(1)
    one_at_a_time(site, names, 1, rates.get)
    site.wait(0.1)
    one_at_a_time(site, names, 1200, rates.get)
    for name, twin in zip(names, reversed(names), strict=True):
        audit = site.api.audit(name)
        (warning,) = (each for each in audit.warnings if each.holds_winner_back)
        assert (audit.winner, warning.kind) == ("", pb.WARNING_KIND_LOCKSTEP)
        assert twin in warning.message

    for name in names:
        site.api.update(name, uniform_share=1)
    one_at_a_time(site, names, 500, rates.get)
    assert [site.api.audit(name).winner for name in names] == ["b", ""]


def test_the_same_traffic_at_another_time_is_no_lockstep(site):
    for name in NAMES[:2]:
        site.create(name)
        site.rng.seed(1)
        one_at_a_time(site, [name], 1200, {"a": 0.3, "b": 0.6}.get)
        assert site.api.audit(name).winner == "b"
        site.wait(0.001)
    assert site.api.totals(NAMES[0]) == site.api.totals(NAMES[1])
