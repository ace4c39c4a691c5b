"""One round of the faults of `make chaos`."""

import pytest

from tests.faults.rig import FAULTS, Rig, drop_replies


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("rig")) as rig:
        yield rig


@pytest.mark.parametrize("fault", FAULTS)
def test_nothing_acknowledged_is_lost_or_counted_twice(rig, name, fault):
    assert len(rig.survive(fault, name).reports) > 100


def test_without_request_ids_the_ledger_catches_dropped_replies(rig, name):
    with pytest.raises(AssertionError, match="counted twice"):
        rig.survive(drop_replies, name, request_ids=False)


def test_without_event_ids_it_catches_a_track_that_is_sent_again(rig, name):
    def drop_many(*arguments):
        for _ in range(3):  # so that some of them are a track's
            drop_replies(*arguments)

    with pytest.raises(AssertionError, match="a report was doubled"):
        rig.survive(drop_many, name, event_ids=False)
