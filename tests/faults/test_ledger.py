"""One round of `make chaos`."""

import pytest

from tests.faults.failover import fail_over
from tests.faults.rig import FAULTS, Rig, drop_replies


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("rig")) as rig:
        yield rig


@pytest.mark.parametrize("fault", FAULTS)
def test_nothing_acknowledged_is_lost_or_counted_twice(rig, name, fault):
    assert len(rig.survive(fault, name).rewards) > 100


def test_without_request_ids_the_ledger_catches_dropped_replies(rig, name):
    with pytest.raises(AssertionError, match="counted twice"):
        rig.survive(drop_replies, name, request_ids=False)


def test_a_failover_loses_what_the_replica_lacked_and_credits_it_to_nobody_else(tmp_path):
    _, (decisions, _), _ = fail_over(tmp_path, wait_replicas=0, lagging=True)
    assert decisions > 0


def test_waiting_for_the_replica_makes_a_failover_lose_nothing(tmp_path):
    _, losses, _ = fail_over(tmp_path, wait_replicas=1, lagging=True)
    assert losses == (0, 0)
