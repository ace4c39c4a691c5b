"""The provider, through the real SDK."""

import asyncio

import pytest
from openfeature import api as sdk
from openfeature.evaluation_context import EvaluationContext
from openfeature.track import TrackingEventDetails

from banditd import Client, Metric
from banditd.openfeature import BanditdProvider
from tests.client.conftest import PATIENT
from tests.support.flags import DEFAULTS, check_case, every_case, use
from tests.support.waiting import free_port, wait_for

USER = EvaluationContext("user-1")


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


@every_case
def test_flags_map_to_experiments(evaluate, bandit, name, case):
    check_case(case, "banditd", evaluate, bandit, name)


@pytest.mark.parametrize("payload", ["9" * 400, "1e999", "NaN"], ids=["long", "large", "none"])
def test_a_number_past_any_float_gives_the_default(evaluate, bandit, name, payload):
    bandit.create(name, {"a": payload, "b": ""})
    details = evaluate("float", name)
    assert (details.value, details.reason, details.error_code) == (-1.0, "ERROR", "PARSE_ERROR")


def test_no_context_and_an_outage_give_the_default_and_their_code(evaluate, name):
    failures = {"TARGETING_KEY_MISSING": evaluate("string", name, None)}
    use(BanditdProvider(f"127.0.0.1:{free_port()}", timeout=0.05))
    failures["GENERAL"] = evaluate("string", name)
    for code, details in failures.items():
        assert (details.value, details.reason, details.error_code) == ("default", "ERROR", code)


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
    wait_for(lambda: "needs a targeting key" in caplog.text)


def test_track_can_name_a_metric_and_an_event(flags, bandit, name):
    bandit.create(name, ["a", "b"], reward_max=9, aggregation="sum", metrics=["refund"])
    flags.get_string_value(name, "default", USER)
    for order in (7, "7", "x" * 500, None):
        flags.track(name, USER, TrackingEventDetails(2, {"event_id": order}))
    flags.track(f"{name}/refund", USER)
    sdk.shutdown()
    arm = bandit.audit(name).arms[0]
    assert (arm.mean, arm.metrics[0].mean) == (6, 1)


def test_track_takes_an_events_name_and_warns_of_nobody(flags, bandit, name, caplog):
    events = f"{name}.sale", f"{name}/refund", f"{name} signed up"
    metrics = [Metric(f"m{n}", event=event, max=9) for n, event in enumerate(events)]
    bandit.create(f"{name}-test", ["a", "b"], metrics=metrics)
    flags.get_string_value(f"{name}-test", "default", USER)
    for event in (*events, "nothing-listens"):
        for user in (USER, EvaluationContext("stranger")):
            flags.track(event, user, TrackingEventDetails(2))
    assert flags.provider.flush(timeout=PATIENT)
    assert [metric.mean for metric in bandit.audit(f"{name}-test").arms[0].metrics] == [2, 2, 2]
    assert caplog.messages == []


@pytest.mark.parametrize("attributes", [{}, {"event_id": 7}], ids=str)
def test_a_name_that_is_an_experiments_and_an_events_counts_once_in_each(
    flags, server, bandit, name, attributes, caplog
):
    both = name, f"{name}-other"
    for each in both:
        bandit.create(each, ["a", "b"], reward_event=name, reward_max=9)
        flags.get_string_value(each, "default", USER)
    for user in (USER, EvaluationContext("stranger")):
        flags.track(name, user, TrackingEventDetails(2, attributes))
    assert flags.provider.flush(timeout=PATIENT)
    assert [server.api.totals(each)["a"] for each in both] == [(1, 1, 2)] * 2
    assert caplog.messages == []


def test_an_event_that_has_an_experiments_name_is_not_its_reward(flags, bandit, name):
    bandit.create(name, ["a", "b"], reward_event="paid", metrics=[Metric("reached", event=name)])
    flags.get_string_value(name, "default", USER)
    flags.track(name, USER)
    assert flags.provider.flush(timeout=PATIENT)
    arm = bandit.audit(name).arms[0]
    assert (arm.observations, arm.metrics[0].mean) == (0, 1)


def test_an_event_counts_for_no_later_evaluation(flags, evaluate, bandit, name):
    bandit.create(name, ["a", "b"], reward_event=f"{name} paid")
    flags.track(f"{name} paid", USER)
    assert evaluate("string", name).reason == "SPLIT"
    assert flags.provider.flush(timeout=PATIENT)
    assert bandit.audit(name).arms[0].observations == 0


def test_a_second_reward_by_name_is_logged_as_wasted(flags, bandit, name, caplog):
    bandit.create(name, ["a", "b"])
    flags.get_string_value(name, "default", USER)
    for _ in range(2):
        flags.track(name, USER)
    wait_for(lambda: "rewards_duplicate=1" in caplog.text)


def test_a_reward_that_its_experiment_refuses_is_logged(flags, bandit, name, caplog):
    bandit.create(name, ["a", "b"])
    flags.track(name, USER, TrackingEventDetails(2))
    assert flags.provider.flush(timeout=PATIENT)
    (line,) = wait_for(lambda: caplog.messages)
    assert "rewards_dropped=1" in line


def test_a_user_who_is_not_enrolled_gets_the_control(evaluate, bandit, name):
    bandit.create(name, {"a": "A", "b": "B"}, control="b", traffic_share=0)
    details = evaluate("string", name)
    assert (details.value, details.variant, details.reason) == ("B", "b", "DEFAULT")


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
