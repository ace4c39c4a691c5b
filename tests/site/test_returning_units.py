"""A visitor who comes back after the first minute."""

import pytest

from banditd.v1 import banditd_pb2 as pb


@pytest.fixture
def first(site):
    """Ann's and Bob's decisions, an hour ago."""
    site.create("shop")
    decisions = site.select("shop", ["ann", "bob"])
    site.wait(1)
    return decisions


def test_they_get_their_decision_for_any_request_id_and_it_costs_no_write(site, first):
    writes = site.redis.hlen("banditd:{shop}:requests")
    for request_id in ("one", "one", "two"):
        again = site.api.select("shop", unit="ann", request_id=request_id)
        assert (again.decision_id, again.reason) == (first[0].decision_id, pb.REASON_STICKY)
    assert site.redis.hlen("banditd:{shop}:requests") == writes
    assert not site.api.cancel("shop", request_id="one")
    assert site.api.audit("shop").rounds == 2


def test_a_batch_of_them_and_of_newcomers_is_safe_to_send_again(site, first):
    units = ["ann"] * 250 + ["", "bob", "cat"]
    batch = {"selects": [{"experiment": "shop", "unit": each} for each in units], "request_id": "r"}
    answer = site.api.call("Batch", **batch)
    assert site.api.call("Batch", **batch) == answer
    assert [each.response.round for each in answer.selects[249:]] == [1, 3, 2, 4]


def test_withdrawing_such_a_batch_cancels_only_the_newcomers_decisions(site, first):
    selects = [{"experiment": "shop", "unit": each} for each in ("ann", "cat", "bob")]
    site.api.call("Batch", selects=selects, request_id="r")
    site.api.cancel("shop", request_id="r")
    assert site.api.totals("shop") == {"a": (1, 0, 0), "b": (1, 0, 0)}


def test_one_whose_decision_was_cancelled_or_whose_arm_was_retired_gets_a_new_one(site, first):
    assert site.api.cancel("shop", first[0])
    assert [each.round for each in site.select("shop", ["ann", "bob", "ann"])] == [3, 2, 3]
    site.api.call("AddArm", name="shop", arm={"name": "c"})
    site.api.call("RetireArm", name="shop", arm="b")
    assert [each.round for each in site.select("shop", ["ann", "bob", "bob"])] == [3, 4, 4]
