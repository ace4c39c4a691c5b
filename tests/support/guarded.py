"""Experiments with a guardrail on refunds, in which the arm `b` sells more than the control."""

from itertools import cycle

from tests.support.waiting import wait_for

REFUND = {"name": "refund", "lower_is_better": True, "guardrail": True}


def awaiting_refunds(api, name, arms="ab", **fields):
    """`b` sells to three in four, the others to one in two. Gives the decisions."""
    api.create(name, arms, uniform_share=1, **{"metrics": [REFUND]} | fields)
    sales = {arm: cycle([1, 1, 1, 0] if arm == "b" else [1, 0]) for arm in arms}
    decisions = api.select_many(name, 2000)
    api.report_many(name, [(each, next(sales[each.arm])) for each in decisions])
    return decisions


def retired_for_refunds(api, name, arms="ab", **fields):
    """`b` also has six times the refunds, which its sales do not explain."""
    decisions = awaiting_refunds(api, name, arms, **fields)
    refunds = {arm: cycle([1, 0, 1, 0, 1] if arm == "b" else [1] + [0] * 9) for arm in arms}
    api.report_many(name, [(each, next(refunds[each.arm])) for each in decisions], metric="refund")
    wait_for(lambda: api.get(name).arms[1].retired, "the service to retire the arm")
