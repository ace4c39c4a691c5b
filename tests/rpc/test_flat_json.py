"""The quick conversion of flat messages, against protobuf's own."""

from contextlib import suppress
from itertools import combinations

import pytest
from google.protobuf.json_format import MessageToDict, ParseDict, ParseError
from hypothesis import given
from hypothesis import strategies as st

from banditd.v1 import banditd_pb2 as pb
from banditd_service.rpc.http import flat_json

TEXT = st.sampled_from(["", "a", "1.5", "é购", "\ud800"])
SCALARS = TEXT | st.sampled_from([None, True, 0, 7, -2.5, 10**400])
VALUES = SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(TEXT, SCALARS, max_size=2)


@pytest.mark.parametrize("kind", flat_json.REQUESTS)
@given(data=st.data())
def test_what_it_reads_protobuf_reads_alike(kind, data):
    names = [name for field in kind.DESCRIPTOR.fields for name in (field.name, field.json_name)]
    values = data.draw(st.dictionaries(st.sampled_from([*names, "other"]), VALUES, max_size=3))
    read = flat_json.read(kind, values)
    assert read is None or read == ParseDict(values, kind())


def test_it_reads_the_usual_requests_and_leaves_the_doubtful_ones():
    select = {"experiment": "e", "requestId": "r", "exclude_arms": ["a"], "context": {"k": "v"}}
    assert flat_json.read(pb.SelectArmRequest, select) == ParseDict(select, pb.SelectArmRequest())
    assert flat_json.read(pb.ReportRewardRequest, {"reward": 0}).HasField("reward")
    assert flat_json.read(pb.ReportRewardRequest, {"reward": True}) is None
    assert flat_json.read(pb.SelectArmRequest, {"requestId": "a", "request_id": "b"}) is None
    assert flat_json.read(pb.SelectArmRequest, {"excludeArms": "ab"}) is None


@pytest.mark.parametrize("kind", flat_json.REQUESTS)
def test_it_reads_two_texts_together_exactly_when_protobuf_does(kind):
    texts = [f for f in kind.DESCRIPTOR.fields if f.type == f.TYPE_STRING and not f.is_repeated]
    for first, second in combinations(texts, 2):
        values, expected = {first.name: "a", second.json_name: "b"}, None
        with suppress(ParseError):
            expected = ParseDict(values, kind())
        assert flat_json.read(kind, values) == expected


@pytest.mark.parametrize(
    "response",
    [
        *(kind() for kind in flat_json.RESPONSES),
        pb.SelectArmResponse(arm="é", payload='"', round=2**60, reason=2, propensity=0),
        pb.ReportRewardResponse(outcome=1, arm="a", observations=3, mean=0.1),
        pb.CancelDecisionResponse(cancelled=True),
    ],
)
def test_it_writes_what_protobuf_writes(response):
    expected = MessageToDict(response, always_print_fields_with_no_presence=True)
    assert flat_json.write(response) == expected
