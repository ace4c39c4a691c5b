"""The provider, through the real SDK."""

import asyncio

import pytest
from openfeature import api as sdk
from openfeature.evaluation_context import EvaluationContext
from openfeature.provider import ProviderStatus
from openfeature.track import TrackingEventDetails

from banditd import Client
from banditd.openfeature import BanditdProvider
from tests.client.conftest import PATIENT
from tests.support.waiting import free_port, wait_for

USER = EvaluationContext("user-1")
DEFAULTS = {"boolean": False, "string": "default", "integer": -1, "float": -1.0, "object": {}}


def use(provider):
    sdk.set_provider(provider)
    flags = sdk.get_client()
    wait_for(lambda: flags.get_provider_status() is ProviderStatus.READY)
    return flags


@pytest.fixture
def flags(server):
    yield use(BanditdProvider(server.address, timeout=PATIENT))
    sdk.clear_providers()


@pytest.fixture
def bandit(server):
    with Client(server.address) as client:
        yield client


@pytest.fixture(params=["blocking", "asyncio"])
def evaluate(request, flags):
    def details(kind, flag, context=USER):
        if request.param == "blocking":
            return getattr(flags, f"get_{kind}_details")(flag, DEFAULTS[kind], context)
        method = getattr(flags, f"get_{kind}_details_async")
        return asyncio.run(method(flag, DEFAULTS[kind], context))

    return details


@pytest.mark.parametrize(
    ("kind", "payload", "value"),
    [
        ("boolean", "true", True),
        ("string", '"as it is"', '"as it is"'),
        ("integer", "12", 12),
        ("float", "0.5", 0.5),
        ("float", "3", 3.0),
        ("object", '{"sizes": [1, 2]}', {"sizes": [1, 2]}),
        ("object", "[1]", [1]),
        ("string", "", "7"),
        ("integer", "", 7),
    ],
)
def test_the_value_is_the_payload_or_else_the_arms_name(
    evaluate, bandit, name, kind, payload, value
):
    bandit.create(name, {"7": payload, "other": ""})
    details = evaluate(kind, name)
    assert (details.value, type(details.value)) == (value, type(value))
    assert (details.variant, details.reason, details.error_code) == ("7", "SPLIT", None)


@pytest.mark.parametrize(
    ("kind", "payload", "code"),
    [
        ("integer", "true", "TYPE_MISMATCH"),
        ("integer", "1.5", "TYPE_MISMATCH"),
        ("boolean", "1", "TYPE_MISMATCH"),
        ("object", "null", "TYPE_MISMATCH"),
        ("boolean", "yes", "PARSE_ERROR"),
        pytest.param("object", "[" * 16_000, "PARSE_ERROR", id="deep"),
        pytest.param("float", "9" * 400, "PARSE_ERROR", id="huge"),
    ],
)
def test_a_payload_that_does_not_fit_gives_the_default(evaluate, bandit, name, kind, payload, code):
    bandit.create(name, {"a": payload, "b": payload})
    details = evaluate(kind, name)
    assert (details.value, details.reason, details.error_code) == (DEFAULTS[kind], "ERROR", code)


def test_errors_give_the_default_and_their_code(evaluate, bandit, name):
    bandit.create(name, ["a", "b"])
    failures = [
        ("FLAG_NOT_FOUND", evaluate("string", "absent")),
        ("FLAG_NOT_FOUND", evaluate("string", "not a name")),
        ("TARGETING_KEY_MISSING", evaluate("string", name, None)),
        ("INVALID_CONTEXT", evaluate("string", name, EvaluationContext("é" * 1000))),
    ]
    use(BanditdProvider(f"127.0.0.1:{free_port()}", timeout=0.05))
    failures.append(("GENERAL", evaluate("string", name)))
    for code, details in failures:
        assert (details.value, details.reason, details.error_code) == ("default", "ERROR", code)
    assert bandit.audit(name).rounds == 0


def test_a_user_keeps_a_variant_until_a_pause_or_conclusion(evaluate, bandit, name):
    bandit.create(name, ["a", "b", "c"], control="b")
    first, again = evaluate("string", name), evaluate("string", name)
    assert first == again
    assert bandit.report(first.flag_metadata["decision_id"], 1, timeout=PATIENT).arm == "a"
    bandit.pause(name)
    paused = evaluate("string", name)
    bandit.conclude(name, "c")
    concluded = evaluate("string", name)
    assert (paused.value, paused.reason) == ("b", "DISABLED")
    assert (concluded.value, concluded.reason) == ("c", "STATIC")


def test_track_rewards_the_unit_by_its_value_or_by_one(flags, server, name, caplog):
    server.api.create(name, "abc")
    events = [None, TrackingEventDetails(0.25), TrackingEventDetails(0)]
    for number, event in enumerate(events):
        user = EvaluationContext(f"user-{number}")
        flags.get_string_value(name, "default", user)
        flags.track(name, user, event)
    flags.track(name)
    sdk.shutdown()
    assert server.api.totals(name) == {"a": (1, 1, 1), "b": (1, 1, 0.25), "c": (1, 1, 0)}
    assert "needs a targeting key" in caplog.text


def test_track_can_name_a_metric_and_an_event(flags, bandit, name):
    bandit.create(name, ["a", "b"], reward_max=9, aggregation="sum", metrics=["refund"])
    flags.get_string_value(name, "default", USER)
    for order in (7, "7", "x" * 500, None):
        flags.track(name, USER, TrackingEventDetails(2, {"event_id": order}))
    flags.track(f"{name}/refund", USER)
    sdk.shutdown()
    arm = bandit.audit(name).arms[0]
    assert (arm.mean, arm.metrics[0].mean) == (6, 1)


def test_a_provider_can_be_set_again_after_its_shutdown(evaluate, flags, bandit, name):
    bandit.create(name, ["a", "b"])
    provider, before = flags.provider, evaluate("string", name)
    sdk.clear_providers()
    use(provider)
    assert evaluate("string", name) == before
    assert sdk.get_provider_metadata().name == "banditd"


async def test_an_async_evaluation_leaves_the_loop_running(flags, scripted):
    use(BanditdProvider(scripted.address, timeout=PATIENT))
    scripted.before = scripted.hang
    evaluation = asyncio.create_task(flags.get_string_value_async("e", "default", USER))
    await asyncio.to_thread(wait_for, lambda: scripted.requests)
    scripted.released.set()
    assert await evaluation == "user-1"


def test_the_evaluation_context_is_the_context_whatever_else_it_holds(evaluate, bandit, name):
    told = {
        "plan": "pro",
        "beta": True,
        "seats": 3.0,
        "score": 0.5,
        "tags": ["x"],
        "url": "u" * 300,
    }
    clutter = {f"k{n}": "v" * 200 for n in range(200)} | {"bad name": 1, "odd": "\ud800", 7: None}
    bandit.create(name, ["a", "b"], segment_by=list(told))
    assert evaluate("string", name, EvaluationContext("user-1", clutter | told)).variant
    assert {each.attribute: each.value for each in bandit.audit(name).segments} == {
        "plan": "pro",
        "beta": "true",
        "seats": "3",
        "score": "0.5",
        "tags": "",
        "url": "",
    }
