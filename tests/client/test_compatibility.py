"""The client against the proto file, and against a server newer than itself."""

from dataclasses import fields

import pytest

import banditd
from banditd.v1 import banditd_pb2 as pb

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

    scripted.pages = [pb.ExportLogResponse(events=[{"cursor": "1"}, {"change": {"kind": 99}}])]
    unknown, change = client.export("e")
    assert (type(unknown), unknown.cursor) == (banditd.LogEvent, "1")
    assert change.kind is banditd.ChangeKind.UNKNOWN

    scripted.pages = [
        pb.ListExperimentsResponse(experiments=[{"policy": 99}], next_page_token="1"),
        pb.ListExperimentsResponse(experiments=[{"policy": pb.POLICY_IMED}]),
    ]
    assert [experiment.policy for experiment in client.list()] == ["unknown", "imed"]
