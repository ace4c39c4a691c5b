"""How experiments map to flags: one set of cases for banditd's provider and for OFREP's."""

from dataclasses import dataclass, field

import pytest
from openfeature import api as sdk
from openfeature.evaluation_context import EvaluationContext
from openfeature.provider import ProviderStatus

from tests.support.waiting import wait_for

DEFAULTS = {"boolean": False, "string": "default", "integer": -1, "float": -1.0, "object": {}}
OFREP = ("ofrep-python", "ofrep-node")


@dataclass
class Fails:
    code: str


@dataclass
class Case:
    """The first arm is "7", with this payload. The second, "other", is the control."""

    kind: str
    payload: str
    value: object
    but: dict = field(default_factory=dict)  # the value for providers that cannot give that one
    key: object = "user-1"
    attributes: dict = field(default_factory=dict)
    segments: dict = field(default_factory=dict)  # what the attributes must count as
    flag: str = ""
    steer: tuple = ()
    variant: str = "7"
    reason: str = "SPLIT"
    pulls: int = 1


MISMATCH = Fails("TYPE_MISMATCH")
NO_TYPE = dict.fromkeys(OFREP, MISMATCH)  # an OFREP request names none
_TOLD = {"plan": "pro", "beta": True, "seats": 3.0, "score": 0.5, "tags": ["x"], "url": "u" * 300}
_CLUTTER = {f"k{n}": "v" * 200 for n in range(200)} | {"bad name": 1, "odd": "\ud800", 7: None}

CASES = {
    "boolean": Case("boolean", "true", True),
    "text": Case("string", "Größe <b>", "Größe <b>"),
    "quoted text": Case("string", '"as it is"', '"as it is"'),
    "text that JSON lacks": Case("string", "NaN", "NaN"),
    "text past any float": Case("string", "1e999", "1e999"),
    "null as text": Case("string", "null", "null"),
    "integer": Case("integer", "12", 12),
    "float": Case("float", "0.5", 0.5),
    "whole float": Case("float", "3.0", 3.0),
    "integer as float": Case("float", "3", 3.0, {"ofrep-python": MISMATCH}),
    "object": Case("object", '{"sizes": [1, 2]}', {"sizes": [1, 2]}),
    "list": Case("object", "[1]", [1]),
    "name as integer": Case("integer", "", 7),
    "name as text": Case("string", "", "7", NO_TYPE),
    "boolean as integer": Case("integer", "true", MISMATCH),
    "float as integer": Case("integer", "1.5", MISMATCH, {"ofrep-node": 1.5}),
    "integer as boolean": Case("boolean", "1", MISMATCH),
    "null as object": Case("object", "null", MISMATCH),
    "text as boolean": Case("boolean", "yes", Fails("PARSE_ERROR"), NO_TYPE),
    "too deep": Case("object", "[" * 16_000, Fails("PARSE_ERROR"), NO_TYPE),
    "no such flag": Case("string", "a", Fails("FLAG_NOT_FOUND"), flag="absent", pulls=0),
    "no such name": Case("string", "a", Fails("FLAG_NOT_FOUND"), flag="not a/name", pulls=0),
    "no key": Case("string", "a", Fails("TARGETING_KEY_MISSING"), key=None, pulls=0),
    "long key": Case("string", "a", Fails("INVALID_CONTEXT"), key="é" * 1000, pulls=0),
    "key as number": Case("string", "a", "a", key=42),
    "paused": Case(
        "string", "a", "other", steer=("pause",), variant="other", reason="DISABLED", pulls=0
    ),
    "concluded": Case("string", "a", "a", steer=("conclude", "7"), reason="STATIC", pulls=0),
    "attributes": Case(
        "string",
        "a",
        "a",
        attributes=_CLUTTER | _TOLD,
        segments={
            "plan": "pro",
            "beta": "true",
            "seats": "3",
            "score": "0.5",
            "tags": "",
            "url": "",
        },
    ),
}
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def use(provider):
    sdk.set_provider(provider)
    flags = sdk.get_client()
    wait_for(lambda: flags.get_provider_status() is ProviderStatus.READY)
    return flags


def check_case(case, provider, evaluate, bandit, name):
    """`evaluate(kind, flag, context)` gives the SDK's details."""
    # With segments a share is drawn uniformly, so there either arm may come.
    arms = {"7": case.payload, "other": case.payload if case.segments else ""}
    bandit.create(name, arms, control="other", segment_by=list(case.segments))
    if case.steer:
        getattr(bandit, case.steer[0])(name, *case.steer[1:])
    context = EvaluationContext(case.key, case.attributes)
    details, again = (evaluate(case.kind, case.flag or name, context) for _ in range(2))

    audit, value = bandit.audit(name), case.but.get(provider, case.value)
    assert audit.rounds == case.pulls
    assert {each.attribute: each.value for each in audit.segments} == case.segments
    if isinstance(value, Fails):
        assert (details.reason, details.error_code) == ("ERROR", value.code)
        assert details.value == DEFAULTS[case.kind]
        return
    assert (details.value, details.reason, details.error_code) == (value, case.reason, None)
    assert type(details.value) is type(value) or (provider, value) == ("ofrep-node", 3)
    assert details.variant == case.variant or case.segments
    assert details.flag_metadata["round"] == case.pulls
    if case.pulls:
        assert again == details
        receipt = bandit.report(details.flag_metadata["decision_id"], 1, timeout=30)
        assert (receipt.outcome, receipt.arm) == ("recorded", details.variant)
        assert bandit.report_unit(name, case.key, 1, timeout=30).outcome == "duplicate"
