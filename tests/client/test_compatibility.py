"""The client against the proto file, a server newer than itself, and replicas in mid-upgrade."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields

import pytest

import banditd
from banditd.v1 import banditd_pb2 as pb
from tests.client.scripted import Refusal, Scripted, log_page, refuse
from tests.support.waiting import wait_for

MESSAGES = {"Audit": "AuditRegretResponse", "Receipt": "ReportRewardResponse"}
MESSAGES |= {"Checkpoint": "Counts", "Totals": "Counts"}
MESSAGES |= {
    name: name
    for name in banditd.__all__
    if name in pb.DESCRIPTOR.message_types_by_name and name != "LogEvent"
}


@pytest.mark.parametrize(("name", "message"), MESSAGES.items())
def test_a_result_has_the_fields_of_its_message(name, message):
    kind = getattr(banditd, name)
    inherited = {"cursor", "time"} if issubclass(kind, banditd.LogEvent) else set()
    expected = set(getattr(pb, message).DESCRIPTOR.fields_by_name) | inherited
    assert {field.name for field in fields(kind)} == expected


@pytest.mark.parametrize("name", list(pb.DESCRIPTOR.enum_types_by_name))
def test_an_enum_has_every_value_of_the_proto(name):
    unspecified, *values = getattr(pb, name).keys()
    prefix = unspecified.removesuffix("UNSPECIFIED")
    members = set(getattr(banditd, name).__members__) - {"UNKNOWN", "FALLBACK"}
    assert members == {value.removeprefix(prefix) for value in values}


def test_values_from_a_newer_server_read_as_unknown(connect, scripted):
    client = connect(scripted.address)
    scripted.select = lambda _: pb.SelectArmResponse(arm="a", reason=99)
    scripted.reward = lambda _: pb.ReportRewardResponse(outcome=99)
    assert client.select("e").reason is banditd.Reason.UNKNOWN
    assert client.report("e~id", 1).outcome is banditd.Outcome.UNKNOWN

    scripted.pages = [log_page({"cursor": "1"}, {"change": {"kind": 99}})]
    unknown, change = client.export("e")
    assert (type(unknown), unknown.cursor) == (banditd.LogEvent, "1")
    assert change.kind is banditd.ChangeKind.UNKNOWN

    scripted.pages = [
        pb.ListExperimentsResponse(experiments=[{"policy": 99}], next_page_token="1"),
        pb.ListExperimentsResponse(experiments=[{"policy": pb.POLICY_IMED}]),
    ]
    assert [experiment.policy for experiment in client.list()] == ["unknown", "imed"]


def fall_behind(replica):
    """From now on it refuses the experiment "marked". Returns a function that upgrades it."""
    answers = {call: getattr(replica, call) for call in ("select", "reward", "cancel")}

    def unless_marked(answer):
        refusal = refuse("FAILED_PRECONDITION", "FORMAT_TOO_NEW")
        return lambda request: (refusal if request.experiment == "marked" else answer)(request)

    vars(replica).update({call: unless_marked(answer) for call, answer in answers.items()})
    return lambda: vars(replica).update(answers)


@pytest.fixture
def old():
    replica = Scripted()
    fall_behind(replica)
    yield replica
    replica.stop()


@pytest.fixture
def rolling(connect, old, scripted):
    """A client of an old replica and a new one, which it calls in turn."""
    return connect([old.address, scripted.address])


def test_a_single_call_goes_on_to_a_newer_replica(rolling, old, scripted):
    scripted.cancel = lambda _: pb.CancelDecisionResponse(cancelled=True)
    for _ in range(2):
        assert not rolling.select("marked", fallback="a").is_fallback
    for _ in range(2):
        assert rolling.report("marked~id", 1).outcome == "recorded"
    for _ in range(2):
        assert rolling.cancel("marked~id")
    rolling.flush()  # a plain refusal leaves nothing to cancel
    assert (len(old.requests), len(scripted.requests), rolling.counters.retries) == (3, 6, 3)
    assert all(request in scripted.requests for request in old.requests)

    for _ in range(2):
        rolling.select("other")
    assert len(old.requests) == 4


def test_a_stream_goes_on_to_a_newer_replica(rolling, old, scripted):
    old.before = refuse("FAILED_PRECONDITION", "FORMAT_TOO_NEW")
    old.pages = scripted.pages = [log_page({"cursor": "1"})]
    assert [event.cursor for _ in range(2) for event in rolling.export("marked")] == ["1", "1"]
    assert len(old.requests) == 1


def test_a_batch_keeps_an_old_replicas_answers_and_takes_the_rest_from_a_newer(
    rolling, old, scripted
):
    answer = scripted.select

    def select(request):
        if request.experiment == "other" and scripted.requests[-1] in old.requests:
            raise Refusal("INVALID_ARGUMENT", "REQUEST_ID_REUSED")
        return answer(request)

    scripted.select = select
    for _ in range(2):
        decisions = rolling.select_many(["other", "marked", "other"])
        assert [each.experiment for each in decisions] == ["other", "marked", "other"]
    for _ in range(2):
        receipts = rolling.report_many([("other~id", 1), ("marked", "ann", 1)])
        assert [each.outcome for each in receipts] == ["recorded"] * 2
    assert len(old.requests) == 2
    assert all(request in scripted.requests for request in old.requests)


def test_merged_calls_go_on_to_a_newer_replica(rolling, old):
    def visit(unit):
        return rolling.select(("marked", "other")[unit % 2], unit=unit, fallback="none").arm

    def was_merged():
        units = range(64)
        assert list(threads.map(visit, units)) == list(map(str, units))
        batches = [each for each in old.requests if isinstance(each, pb.BatchRequest)]
        return any(item.experiment == "marked" for each in batches for item in each.selects)

    with ThreadPoolExecutor(32) as threads:
        wait_for(was_merged)


def test_one_name_for_all_replicas_is_asked_again(connect, scripted):
    upgrade = fall_behind(scripted)
    scripted.before = lambda _: len(scripted.requests) == 3 and upgrade()
    assert connect(scripted.address).select("marked").round == 1


def test_with_only_old_replicas_the_refusal_stands_and_fallbacks_come_at_once(connect, old):
    client = connect(old.address)
    with pytest.raises(banditd.Conflict) as caught:
        client.select("marked")
    assert caught.value.reason == "FORMAT_TOO_NEW"
    other, marked = client.select_many(["other", "marked"])
    assert (other.arm, type(marked), marked.reason) == ("a", banditd.Conflict, "FORMAT_TOO_NEW")

    assert {client.select("marked", fallback="a").error for _ in range(100)} == {"FORMAT_TOO_NEW"}
    assert len(old.requests) < 100
    assert not client.select("other", fallback="a").is_fallback


def test_buffered_rewards_wait_for_a_newer_replica(connect, scripted, caplog):
    upgrade, client = fall_behind(scripted), connect(scripted.address)
    client.report_later("marked~id", 1)
    client.report_later("other~id", 1)
    wait_for(lambda: "FORMAT_TOO_NEW" in caplog.text and client.counters.rewards_sent)
    assert client.counters.rewards_waiting == 1

    upgrade()
    assert client.flush(timeout=30)
    assert (client.counters.rewards_sent, client.counters.rewards_dropped) == (2, 0)


def test_an_answer_that_only_another_release_can_read_is_an_outage(connect, scripted):
    scripted.select = scripted.reward = refuse("INVALID_ARGUMENT", "REQUEST_ID_REUSED")
    client = connect(scripted.address)
    assert client.select("e", fallback="a").error == "REQUEST_ID_REUSED"
    assert client.select_many([banditd.Selection("e", fallback="a")])[0].is_fallback
    with pytest.raises(banditd.Unavailable):
        client.report_unit("e", "ann", 1)
