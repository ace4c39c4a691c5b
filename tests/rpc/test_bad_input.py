import math
import re
from pathlib import Path

import grpc
import pytest
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message_factory import GetMessageClass
from hypothesis import given, settings
from hypothesis import strategies as st

from banditd.v1 import banditd_pb2 as pb
from banditd_service.domain.errors import BanditError
from tests.support.api import METHODS, reason_of, refused


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"arms": "a"}, "arms has 1"),
        ({"arms": map(str, range(10_001))}, "arms has 10,001"),
        ({"arms": "aa"}, "'a' twice"),
        ({"arms": ["a", " "]}, "arms[1].name"),
        ({"arms": ["a", "b\x1b[2J"]}, "'b\\x1b[2J'"),
        ({"arms": ["a", "é" * 129]}, "258 bytes"),
        ({"arms": ["a", {"name": "b", "payload": "x" * 16_385}]}, "arms[1].payload"),
        ({"arms": [{"name": str(i), "payload": "x" * 16_384} for i in range(128)]}, "2,097,152"),
        ({"arms": [{"name": "a", "retired": True}, "b"]}, "control"),
        ({"control": "z"}, "control is 'z'"),
        ({"policy": 99}, "policy is 99"),
        ({"alpha": math.nan}, "alpha is nan"),
        ({"alpha": -1}, "alpha is -1"),
        ({"alpha": 2, "policy": pb.POLICY_IMED}, "only UCB1"),
        ({"sigma": 1, "default_reward": 0, "policy": pb.POLICY_THOMPSON}, "only UCB1"),
        ({"sigma": 0, "default_reward": 0}, "sigma is 0"),
        ({"sigma": 1}, "default_reward is missing"),
        ({"sigma": 1, "reward_min": 0, "default_reward": 0}, "only one kind"),
        ({"reward_min": 1}, "greater than reward_min"),
        ({"reward_max": math.inf}, "reward_max is inf"),
        ({"default_reward": 2}, "default_reward is 2"),
        ({"default_reward": math.nan}, "default_reward is nan; use a number from 0 to 1"),
        ({"reward_window": {"nanos": 500_000_000}}, "reward_window is 0.5s; use 1s to 90d"),
        ({"reward_window": {"seconds": 91 * 86_400}}, "reward_window is 91d"),
        (
            {"unit_ttl": {"seconds": 3600}, "reward_window": {"seconds": 86_400}},
            "unit_ttl is 1h; use 1d",
        ),
        ({"log_retention": {"seconds": -1}}, "log_retention"),
        ({"uniform_share": 1.5}, "uniform_share is 1.5"),
        ({"auto_conclude": {"basis": pb.WINNER_BASIS_RANDOMIZED}}, "uniform_share is 0"),
        ({"auto_conclude": {"basis": 9}}, "basis is 9"),
        ({"auto_conclude": {"confidence": 95}, "uniform_share": 1}, "confidence is 95"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_definition_is_refused_in_a_sentence_and_creates_nothing(api, name, fields, words):
    with refused("INVALID_ARGUMENT", words, "; ", reason="INVALID_FIELD"):
        api.create(name, **fields)
    with refused("NOT_FOUND"):
        api.get(name)


@pytest.mark.parametrize("bad", ["", "a b", "{a}", "a:b", "a\n", "é", "x" * 129, "@", "!"])
def test_a_bad_name_is_refused_by_every_call(api, bad):
    for call in (api.create, api.get, api.select, api.audit, api.export):
        with refused("INVALID_ARGUMENT", "letters, digits"):
            call(bad)


def test_an_oversized_unit_or_request_id_is_refused(api, name):
    api.create(name)
    for field, most in (("unit", 1024), ("request_id", 128)):
        with refused("INVALID_ARGUMENT", field, f"{most:,}"):
            api.select(name, **{field: "x" * (most + 1)})
    assert api.select(name, unit="x" * 1024, request_id="x" * 128).round == 1


def test_ten_thousand_failed_items_fit_one_answer(api, name):
    api.create(name, ["\U0001f600" * 64, "\U0001f601" * 64])
    selects = [{"experiment": name, "force_arm": "\U0001f602" * 49}] * 10_000
    assert all(result.error.message for result in api.call("Batch", selects=selects).selects)


def test_bytes_that_are_no_request_are_an_invalid_argument(api):
    with refused("INVALID_ARGUMENT", "UTF-8"):
        api.channel.unary_unary("/banditd.v1.BanditService/SelectArm")(b"\n\x01\xff")


def test_the_proto_documents_every_reason_with_its_code():
    proto = Path("proto/banditd/v1/banditd.proto").read_text()
    documented = set(re.findall(r"^//   ([A-Z_]+) +([A-Z_]+) ", proto, re.MULTILINE))
    assert documented == {(kind.code, kind.reason) for kind in BanditError.__subclasses__()}


TEXT = st.one_of(
    st.sampled_from(
        ["", "a", "b", "{a}", "}{", "%s%n", "\0", " ", "\r\n", "\u202e", "'", "-", "x"]
    ),
    st.sampled_from(["arms", "control", "uniform_share", "auto_conclude", "log_retention"]),
    st.sampled_from(["policy", "alpha", "half_life"]),
    st.sampled_from(["A" * 48, "0-0", "00000000-1-1", "~", "\U000e0001" * 300, "é" * 20_000]),
    st.text(max_size=60),
)
NUMBERS = st.floats() | st.sampled_from([0, 0.5, 1, 1e-15, 1e15, -1e15, 5e-324, 1 - 1e-16])
SCALARS = {
    FieldDescriptor.TYPE_STRING: TEXT,
    FieldDescriptor.TYPE_DOUBLE: NUMBERS,
    FieldDescriptor.TYPE_BOOL: st.booleans(),
    FieldDescriptor.TYPE_ENUM: st.integers(-1, 5),
    FieldDescriptor.TYPE_INT32: st.integers(-(2**31), 2**31 - 1),
    FieldDescriptor.TYPE_INT64: st.integers(0, 100) | st.integers(-(2**63), 2**63 - 1),
}


def values(field, live):
    if field.message_type and field.message_type.GetOptions().map_entry:
        return st.dictionaries(TEXT, SCALARS[field.message_type.fields[1].type], max_size=3)
    one = messages(field.message_type, live) if field.message_type else SCALARS[field.type]
    return st.lists(one, max_size=3) if field.is_repeated else one


def messages(descriptor, live):
    """Any message of this type. Most name a live experiment, so as to get past the first check."""
    optional = {field.name: values(field, live) for field in descriptor.fields}
    first = descriptor.fields[0]
    names_experiment = first.name in ("name", "experiment") and descriptor.name != "Arm"
    required = {first.name: optional.pop(first.name)} if names_experiment else {}
    if names_experiment and not first.message_type:
        required[first.name] = st.sampled_from([live] * 7 + [None]).flatmap(
            lambda chosen: st.just(chosen) if chosen else TEXT
        )
    fields = st.fixed_dictionaries(required, optional=optional)
    return fields.map(lambda chosen: GetMessageClass(descriptor)(**chosen))


@pytest.mark.parametrize("method", METHODS)
def test_no_input_gets_internal_or_unknown(api, name, method):
    descriptor = METHODS[method]

    @settings(max_examples=60)
    @given(request=messages(descriptor.input_type, name))
    def call(request):
        try:
            answer = api.stubs[method](iter([request]) if descriptor.client_streaming else request)
            assert not descriptor.server_streaming or list(answer)
        except grpc.RpcError as error:
            status = error
        else:
            return
        assert status.code().name not in ("INTERNAL", "UNKNOWN", "UNAVAILABLE")
        assert reason_of(status)

    api.create(name)
    api.select_many(name, 5)
    call()


@settings(max_examples=60)
@given(
    scale=st.sampled_from([1e-15, 1, 1e15]),
    low=st.sampled_from([None, -1e15, -1, 0]),
    alpha=st.sampled_from([None, 1e-15, 1e15]),
    shares=st.lists(st.sampled_from([0, 1, 0.3, 5e-324]), min_size=8, max_size=8),
)
def test_extreme_but_valid_numbers_serve_and_audit(api, name, scale, low, alpha, shares):
    if low is None:
        fields, low, high = {"sigma": scale, "default_reward": -1e15}, -1e15, 1e15
    else:
        high = max(low + scale, math.nextafter(low, 1e15) + 1e-15)
        fields = {"reward_min": low, "reward_max": high}
    api.create(name, alpha=alpha, uniform_share=shares[0], **fields)
    rewards = [min(low + share * (high - low), high) for share in shares]
    api.report_many(name, zip(api.select_many(name, 8), rewards, strict=True))
    api.select_many(name, 2)
    audit = api.audit(name, include_timeline=True)
    api.call("DeleteExperiment", name=name)
    assert audit.rounds == 10
    assert "nan" not in re.findall(r": (\S+)$", str(audit), re.MULTILINE)
