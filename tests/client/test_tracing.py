"""OpenTelemetry spans. tests/packaging also runs these on its oldest and newest versions."""

import asyncio
import json
import signal
import subprocess
import sys

import pytest
from openfeature.evaluation_context import EvaluationContext
from openfeature.track import TrackingEventDetails
from opentelemetry import trace
from opentelemetry.sdk.trace import Span, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from banditd import AsyncClient, BanditError, Client, InvalidArgument, NotFound, Selection
from banditd.openfeature import BanditdProvider
from tests.client.conftest import PATIENT
from tests.client.scripted import refuse
from tests.support.waiting import free_port, wait_for

KEY, ARM, REASON = "feature_flag.key", "feature_flag.result.variant", "feature_flag.result.reason"
METRIC, EVENT, OUTCOME, ERROR = "banditd.metric", "banditd.event", "banditd.outcome", "error.type"
PERSON = "ada@example.com"

# 50 requests at once, again and again until some were merged. The token counts the gRPC calls.
REQUESTS = """
import sys
address, name, how = sys.argv[1:]
if how == "gevent":
    import gevent.monkey
    gevent.monkey.patch_all()
import asyncio, json, threading
from concurrent.futures import ThreadPoolExecutor
from banditd import AsyncClient, Client

calls = []
options = {"timeout": 20, "token": lambda: calls.append(1)}
client, async_client = Client(address, **options), AsyncClient(address, **options)

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
try:  # tests/packaging installs it
    from opentelemetry.instrumentation.grpc import GrpcInstrumentorClient
    GrpcInstrumentorClient().instrument()
except ImportError:
    pass

client.create(name, ["a", "b", "c"])
exporter, provider = InMemorySpanExporter(), TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)
tracer, together = trace.get_tracer("shop"), threading.Barrier(50)

def request(unit):
    with tracer.start_as_current_span("request") as span:
        together.wait()
        decision = client.select(name, unit=unit)
        client.report(decision, 1)
        client.track(unit, f"event-{unit % 50}")
    return span.context.span_id, decision.arm

async def async_request(unit):
    with tracer.start_as_current_span("request") as span:
        decision = await async_client.select(name, unit=unit)
        await async_client.report(decision, 1)
        await async_client.track(unit, f"event-{unit % 50}")
    return span.context.span_id, decision.arm

async def gather(units):
    return await asyncio.gather(*map(async_request, units))

for first in range(0, 5000, 50):
    calls.clear()
    exporter.clear()
    units = range(first, first + 50)
    if how == "tasks":
        requests = asyncio.run(gather(units))
    else:
        with ThreadPoolExecutor(50) as pool:
            requests = list(pool.map(request, units))
    if len(calls) < 150:
        break
else:
    sys.exit("nothing was merged")

def children(parent):
    spans = [s for s in exporter.get_finished_spans() if s.parent and s.parent.span_id == parent]
    return [(span.name, dict(span.attributes)) for span in spans]

assert len(list(client.export(name))) > 100
assert len(exporter.get_finished_spans()) == 200
print(json.dumps([(arm, children(parent)) for parent, arm in requests]))
"""

UNTRACED = """
import sys
address, name, how = sys.argv[1:]
if how == "absent":
    sys.modules["opentelemetry"] = None
elif how == "no SDK":
    import opentelemetry.trace
elif how == "broken":
    sys.modules["opentelemetry.trace"] = type(sys)("opentelemetry.trace")
from banditd import AsyncClient, Client

with Client(address, timeout=20) as client:
    client.create(name, ["a", "b"])
    assert client.report(client.select(name, unit=1), 1).outcome == "recorded"
    client.report_later(*client.select_many([name]), 1)
assert client.counters.rewards_sent == 1
assert hasattr(AsyncClient.select, "__wrapped__") == (how != "absent")
assert ("opentelemetry.trace" in sys.modules) == (how in ("no SDK", "broken"))
"""


class Traces:
    def __init__(self):
        self.provider, self._exporter = TracerProvider(), InMemorySpanExporter()
        self.provider.add_span_processor(SimpleSpanProcessor(self._exporter))
        self.tracer = self.provider.get_tracer("shop")

    @property
    def spans(self):
        return [span for span in self._exporter.get_finished_spans() if span.name != "request"]

    def told(self):
        """The name and attributes of each span since it was last asked."""
        spans = self.spans
        self._exporter.clear()
        for span in spans:
            assert span.status.is_ok == (ERROR not in span.attributes)
            assert PERSON not in span.to_json()
        return [(span.name.removeprefix("banditd."), own(span.attributes)) for span in spans]

    def events(self):
        return [dict(event.attributes) for event in self.spans[-1].events]


def own(attributes):
    others = dict(attributes)
    assert others.pop("feature_flag.provider.name") == "banditd"
    return others


@pytest.fixture
def traces(monkeypatch):
    """`set_tracer_provider` could not be undone, and all later tests would be traced."""
    traces = Traces()
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", traces.provider)
    return traces


def run(program, *arguments):
    done = subprocess.run(
        [sys.executable, "-c", program, *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("how", ["threads", "tasks", "gevent"])
def test_each_of_50_merged_requests_has_its_own_spans(server, name, how):
    requests = json.loads(run(REQUESTS, server.address, name, how))
    assert len(requests) == 50
    assert len({arm for arm, _ in requests}) > 1
    for number, (arm, spans) in enumerate(requests):
        decided = {KEY: name, ARM: arm, REASON: "policy"}
        assert [(called, own(attributes)) for called, attributes in spans] == [
            ("banditd.select", decided),
            ("banditd.report", decided | {OUTCOME: "recorded"}),
            ("banditd.track", {EVENT: f"event-{number}", "banditd.results": 0}),
        ]


@pytest.mark.parametrize("how", ["absent", "unused", "no SDK", "broken"])
def test_calls_work_with_no_tracing_and_import_none(server, name, how):
    run(UNTRACED, server.address, name, how)


def test_every_kind_of_call_is_a_child_of_its_caller(connect, server, name, traces):
    client = connect(server.address, sticky_cache="1h")
    client.create(name, ["a", "b"], reward_event=name, metrics=["click"])
    with traces.tracer.start_as_current_span("request") as request:
        decision = client.select(name, unit=PERSON, context={"email": PERSON})
        client.select(experiment=name, unit=PERSON)
        client.report(decision.id, 1, metric="click", event_id=PERSON)
        client.report_unit(name, PERSON, 1, metric="click")
        client.track(PERSON, name, event_id=PERSON)
        assert traces.events() == [{KEY: name, ARM: "a", OUTCOME: "recorded"}]
        client.report_later(decision, 1)
        client.report_unit_later(name, PERSON, 1, metric="click")
        client.track_later(PERSON, name)
        assert trace.get_current_span() is request
    assert {span.parent.span_id for span in traces.spans} == {request.context.span_id}
    assert not any(decision.id.split("~")[1] in span.to_json() for span in traces.spans)
    assert traces.told() == [
        ("select", {KEY: name, ARM: "a", REASON: "policy"}),
        ("select", {KEY: name, ARM: "a", REASON: "sticky"}),
        ("report", {KEY: name, ARM: "a", METRIC: "click", OUTCOME: "recorded"}),
        ("report_unit", {KEY: name, ARM: "a", METRIC: "click", OUTCOME: "duplicate"}),
        ("track", {EVENT: name, "banditd.results": 1}),
        ("report_later", {KEY: name, ARM: "a", REASON: "policy"}),
        ("report_unit_later", {KEY: name, METRIC: "click"}),
        ("track_later", {EVENT: name}),
    ]


def test_a_list_is_one_span_with_an_event_for_each_result(connect, server, name, traces):
    client, missing = connect(server.address), {KEY: "typo", ERROR: "EXPERIMENT_NOT_FOUND"}
    client.create(name, ["a", "b"])
    asked = [Selection(name, unit=PERSON), "typo", Selection("typo", fallback="b"), 7]
    client.select_many(iter(asked))
    assert traces.events() == [
        {KEY: name, ARM: "a", REASON: "policy"},
        missing,
        missing | {ARM: "b", REASON: "fallback"},
        {ERROR: "INVALID_FIELD"},
    ]
    client.report_many((experiment, PERSON, 1) for experiment in (name, "typo"))
    assert traces.events() == [{KEY: name, ARM: "a", OUTCOME: "recorded"}, missing]
    client.select_many([name] * 300)
    assert (len(traces.events()), traces.spans[-1].dropped_events) == (128, 0)
    assert traces.told() == [
        ("select_many", {"banditd.results": 4, ERROR: "EXPERIMENT_NOT_FOUND"}),
        ("report_many", {"banditd.results": 2, ERROR: "EXPERIMENT_NOT_FOUND"}),
        ("select_many", {"banditd.results": 300}),
    ]


def test_a_fallback_shows_as_one_and_says_why(connect, traces):
    client = connect(f"127.0.0.1:{free_port()}")
    client.report(client.select("e", unit=PERSON, fallback="b"), 1)
    fallback = {KEY: "e", ARM: "b", REASON: "fallback"}
    assert traces.told() == [
        ("select", fallback | {ERROR: "UNREACHABLE"}),
        ("report", fallback | {OUTCOME: "ignored"}),
    ]


def test_an_error_is_told_by_its_reason_and_never_its_message(
    connect, server, scripted, name, traces
):
    client = connect(server.address)
    client.create(name, ["a", "b"])
    scripted.select = refuse("INTERNAL", "DAMAGED", f"the record of {PERSON} is damaged")
    with pytest.raises(BanditError, match=PERSON):
        connect(scripted.address).select("e", unit=PERSON)
    with pytest.raises(NotFound, match=PERSON):
        client.report(PERSON, 1, experiment=name)
    with pytest.raises(InvalidArgument, match=PERSON):
        client.select(name, unit=PERSON, context={PERSON: []})
    with pytest.raises(InvalidArgument):
        client.report_later(PERSON, 1)
    with pytest.raises(InvalidArgument):
        client.track_later(PERSON, "\ud800" + "e" * 1000)
    with pytest.raises(InvalidArgument):
        client.select({"unit": PERSON})
    with pytest.raises(TypeError, match=PERSON):
        client.select(name, **{PERSON: 1})
    assert traces.told() == [
        ("select", {KEY: "e", ERROR: "DAMAGED"}),
        ("report", {KEY: name, ERROR: "DECISION_NOT_FOUND"}),
        ("select", {KEY: name, ERROR: "INVALID_FIELD"}),
        ("report_later", {ERROR: "INVALID_FIELD"}),
        ("track_later", {EVENT: "?" + "e" * 255, ERROR: "INVALID_FIELD"}),
        ("select", {ERROR: "INVALID_FIELD"}),
        ("select", {KEY: name, ERROR: "TypeError"}),
    ]


async def test_a_cancelled_task_ends_its_span(scripted, traces):
    scripted.before = scripted.hang
    async with AsyncClient(scripted.address, timeout=PATIENT) as client:
        task = asyncio.create_task(client.select("e", unit=PERSON))
        await asyncio.to_thread(wait_for, lambda: scripted.requests)
        task.cancel()
        await asyncio.wait([task])
        scripted.released.set()
    assert traces.told() == [("select", {KEY: "e", ERROR: "CancelledError"})]


async def test_openfeatures_evaluations_and_tracks_are_spans(server, name, traces):
    server.api.create(name, ["a", "b"])
    provider = BanditdProvider(server.address, timeout=PATIENT)
    user = EvaluationContext(PERSON, {"email": PERSON})
    with traces.tracer.start_as_current_span("request") as request:
        provider.resolve_string_details(name, "", user)
        await provider.resolve_string_details_async(name, "", user)
        provider.resolve_string_details("typo", "", user)
        provider.track(name, user, TrackingEventDetails(1, {"event_id": PERSON}))
        provider.track(name)
    provider.shutdown()
    assert {span.parent.span_id for span in traces.spans} == {request.context.span_id}
    assert traces.told() == [
        ("select", {KEY: name, ARM: "a", REASON: "policy"}),
        ("select", {KEY: name, ARM: "a", REASON: "sticky"}),
        ("select", {KEY: "typo", REASON: "fallback", ERROR: "EXPERIMENT_NOT_FOUND"}),
        ("track_later", {EVENT: name}),
        ("track_later", {EVENT: name, ERROR: "INVALID_FIELD"}),
    ]


@pytest.mark.parametrize("step", ["start", "end"])
def test_a_fault_in_tracing_is_forgiven_but_a_signals_exception_is_not(
    scripted, traces, monkeypatch, step
):
    def time_limit(*_):
        raise TimeoutError

    before = signal.signal(signal.SIGUSR1, time_limit)
    try:
        with Client(scripted.address, timeout=PATIENT) as client:
            monkeypatch.setattr(Span, step, lambda *_, **__: 1 / 0)
            assert client.select("e").arm == "a"
            monkeypatch.setattr(Span, step, lambda *_, **__: signal.raise_signal(signal.SIGUSR1))
            with pytest.raises(TimeoutError):
                client.select("e")
    finally:
        signal.signal(signal.SIGUSR1, before)
