"""The service's own conversion of JSON, against protobuf's."""

import asyncio
import json
from itertools import combinations

import pytest
from google.protobuf.json_format import MessageToDict, ParseDict
from hypothesis import given
from hypothesis import strategies as st

from banditd.v1 import banditd_pb2 as pb
from banditd_service.domain.errors import InvalidField
from banditd_service.rpc.json_bodies import read_message, write_message

ITEMS = {
    "selects": pb.SelectArmRequest,
    "rewards": pb.ReportRewardRequest,
    "cancels": pb.CancelDecisionRequest,
}
TEXT = st.sampled_from(["", "a", "1.5", "é购", "\ud800"])
SCALARS = TEXT | st.sampled_from([None, 0, 7, -2.5, 10**400])
VALUES = SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(TEXT, SCALARS, max_size=2)


def ours(kind, values):
    try:
        return asyncio.run(read_message(kind, json.dumps(values).encode()))
    except InvalidField:
        return None


def protobufs(kind, values):
    try:
        return ParseDict(values, kind())
    except Exception:
        return None


@pytest.mark.parametrize(("field", "kind"), ITEMS.items())
@given(data=st.data())
def test_it_reads_and_refuses_what_protobuf_does_alone_and_in_a_batch(field, kind, data):
    names = [data.draw(st.sampled_from([f.name, f.json_name])) for f in kind.DESCRIPTOR.fields]
    values = data.draw(st.dictionaries(st.sampled_from([*names, "other"]), VALUES, max_size=3))
    assert ours(kind, values) == protobufs(kind, values)
    batch = {field: [{"experiment": "e"}, values], "requestId": "r"}
    assert ours(pb.BatchRequest, batch) == protobufs(pb.BatchRequest, batch)


def test_it_reads_the_usual_requests_and_refuses_the_doubtful_ones():
    select = {"experiment": "e", "requestId": "r", "exclude_arms": ["a"], "context": {"k": "v"}}
    assert ours(pb.SelectArmRequest, select) == ParseDict(select, pb.SelectArmRequest())
    assert ours(pb.ReportRewardRequest, {"reward": 0}).HasField("reward")
    assert ours(pb.ReportRewardRequest, {"reward": True}) is None
    assert ours(pb.SelectArmRequest, {"requestId": "a", "request_id": "b"}) is None
    assert ours(pb.SelectArmRequest, {"excludeArms": "ab"}) is None
    assert ours(pb.BatchRequest, {"selects": select}) is None


@pytest.mark.parametrize("kind", ITEMS.values())
def test_it_reads_two_texts_together_exactly_when_protobuf_does(kind):
    texts = [f for f in kind.DESCRIPTOR.fields if f.type == f.TYPE_STRING and not f.is_repeated]
    for first, second in combinations(texts, 2):
        values = {first.name: "a", second.json_name: "b"}
        assert ours(kind, values) == protobufs(kind, values)


DECISION = pb.SelectArmResponse(arm="é", payload='"', round=2**60, reason=2, propensity=0)
RECEIPT = pb.ReportRewardResponse(outcome=1, arm="a", observations=3, mean=0.1)
CANCELLED = pb.CancelDecisionResponse(cancelled=True)
FAILED = {"error": {"code": 5, "reason": "ARM_NOT_FOUND", "message": "no"}}
TRACKED = pb.TrackResponse(reports=[{"experiment": "e", "outcome": 1, "arm": "a"}, FAILED])
LINKED = pb.LinkUnitsResponse(experiment_count=2)
BATCH = pb.BatchResponse(
    tracks=[{"response": TRACKED}, FAILED],
    selects=[{"response": DECISION}, FAILED],
    rewards=[{"response": RECEIPT}, FAILED],
    cancels=[{"response": {}}, FAILED],
)


@pytest.mark.parametrize("full", [DECISION, RECEIPT, CANCELLED, TRACKED, LINKED, BATCH])
async def test_it_writes_what_protobuf_writes(full):
    for response in (full, type(full)()):
        expected = MessageToDict(response, always_print_fields_with_no_presence=True)
        assert json.loads(await write_message(type(response), response)) == expected
