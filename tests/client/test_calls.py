"""Every call, against the real service."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from urllib.parse import quote

import grpc
import pytest

from banditd import (
    AccessDenied,
    Arm,
    AutoConclude,
    Checkpoint,
    Conflict,
    InvalidArgument,
    LoggedChange,
    LoggedDecision,
    LoggedReward,
    NotFound,
    Selection,
    Totals,
    Unavailable,
)
from banditd._protobuf import decode_event
from banditd.v1 import banditd_pb2 as pb
from tests.support.certificates import write_certificates
from tests.support.server import Server


@pytest.fixture
def client(connect, server):
    return connect(server.address)


def test_a_decision_is_rewarded_once_by_its_id_alone(client, connect, server, name):
    client.create(name, {"blue": "#00f", "green": "#0f0"})
    decision = client.select(name)
    assert (decision.experiment, decision.arm, decision.payload) == (name, "blue", "#00f")
    assert (decision.round, decision.reason, decision.propensity) == (1, "policy", 1)
    assert not decision.is_fallback
    assert quote(decision.id, safe="") == decision.id

    receipt = connect(server.address).report(decision.id, 0.5)
    assert (receipt.outcome, receipt.arm) == ("recorded", "blue")
    assert (receipt.observations, receipt.mean) == (1, 0.5)
    assert client.report(decision, 1).outcome == "duplicate"


def test_ids_pass_between_this_client_and_plain_grpc(client, api, name):
    client.create(name, ["a", "b"])
    assert client.report(api.select(name).decision_id, 1, experiment=name).outcome == "recorded"
    api.call("ReportReward", experiment=name, decision_id=client.select(name).id, reward=1)
    assert [arm.observations for arm in client.audit(name).arms] == [1, 1]


def test_units_request_ids_and_forced_arms_reach_the_service(client, name):
    client.create(name, ["a", "b"])
    first, again = client.select(name, unit=42), client.select(name, unit="42")
    assert (again.reason, again.id, again.propensity) == ("sticky", first.id, None)
    assert client.report_unit(name, 42, 1).outcome == "recorded"
    assert client.report_unit(name, 43, 1).outcome == "ignored"
    assert client.select(name, request_id="r") == client.select(name, request_id="r")
    assert client.select(name, force_arm="b").reason == "forced"
    assert client.audit(name).rounds == 2


def test_a_missing_experiment_raises_or_falls_back(client, name):
    with pytest.raises(NotFound, match=name[:20]) as caught:
        client.select(name)
    assert caught.value.reason == client.select(name, fallback="a").error == "EXPERIMENT_NOT_FOUND"


def test_many_items_are_split_to_fit_and_fail_alone(client, name):
    client.create(name, {arm: arm * 16_384 for arm in "ab"})
    *decisions, missing, fallback = client.select_many(
        [*[name] * 450, "absent", Selection("absent", fallback="a")]
    )
    assert [decision.round for decision in decisions] == list(range(1, 451))
    assert isinstance(missing, NotFound)
    assert fallback.is_fallback

    rewards = [(decisions[0], 7), *((decision, 1) for decision in decisions), (name, "stranger", 1)]
    too_high, *receipts, stranger = client.report_many(iter(rewards))
    assert isinstance(too_high, InvalidArgument)
    assert [receipt.outcome for receipt in receipts] == ["recorded"] * 450
    assert stranger.outcome == "ignored"
    assert client.select_many([]) == []


def test_threads_share_one_client(client, name):
    client.create(name, ["a", "b"])

    def visit(_):
        decision = client.select(name)
        client.report_later(decision, 1)
        return decision.round

    with ThreadPoolExecutor(16) as threads:
        assert sorted(threads.map(visit, range(300))) == list(range(1, 301))
    assert client.flush()
    assert sum(arm.observations for arm in client.audit(name).arms) == 300


def test_every_setting_arrives_and_comes_back(client, name):
    settings = {
        "control": "b",
        "alpha": 1.5,
        "reward_min": -1,
        "reward_max": 0,
        "default_reward": 0,
        "unit_ttl": timedelta(days=2),
        "log_retention": timedelta(0),
        "uniform_share": 0.25,
        "auto_conclude": AutoConclude(confidence=0.9, tolerance=0.1, min_duration=timedelta(1)),
    }
    created = client.create(name, ["a", Arm("b", "é")], reward_window=1.5, **settings)
    assert {field: getattr(created, field) for field in settings} == settings
    assert created.arms == (Arm("a"), Arm("b", "é"))
    assert (created.reward_window, created.sigma) == (timedelta(seconds=1.5), None)
    assert abs(datetime.now(UTC) - created.create_time) < timedelta(minutes=1)
    assert client.get(name) == created
    assert client.create(f"{name}-sigma", ["a", "b"], sigma=2, default_reward=0).sigma == 2
    for policy in ("ucb1", "kl-ucb", "imed", "thompson"):
        assert client.create(f"{name}-{policy}", ["a", "b"], policy=policy).policy == policy


def test_an_update_changes_only_what_is_passed(client, name):
    created = client.create(name, {"a": "1", "b": "2"}, uniform_share=0.5, auto_conclude=True)
    updated = client.update(name, payloads={"b": "3"}, etag=created.etag)
    assert updated.arms == (Arm("a", "1"), Arm("b", "3"))
    assert (updated.uniform_share, updated.auto_conclude.confidence) == (0.5, 0.95)
    with pytest.raises(Conflict) as caught:
        client.update(name, control="b", etag=created.etag)
    assert (caught.value.code, caught.value.reason) == ("ABORTED", "CONCURRENT_CHANGE")
    updated = client.update(name, auto_conclude=False, uniform_share=0)
    assert (updated.auto_conclude, updated.uniform_share, updated.control) == (None, 0, "a")


def test_an_experiment_is_steered_from_creation_to_deletion(client, name):
    client.create(name, ["a", "b"])
    assert client.add_arm(name, Arm("c", "new")).arms[-1] == Arm("c", "new")
    assert client.retire_arm(name, "b").arms[1].retired
    assert client.pause(name).state == client.select(name).reason == "paused"
    assert client.resume(name).state == "running"
    assert client.conclude(name, "c").winner == client.select(name).arm == "c"
    assert client.resume(name, reopen=True).winner == ""
    assert name in [experiment.name for experiment in client.list()]
    client.delete(name)
    with pytest.raises(NotFound):
        client.get(name)


def test_an_audit_takes_its_options(client, name):
    client.create(name, ["a", "b"])
    client.select_many([name] * 10)
    plain = client.audit(name)
    assert (plain.rounds, plain.confidence, plain.timeline) == (10, 0.95, ())
    assert plain.winner_basis is plain.true_regret is None
    full = client.audit(name, confidence=0.8, true_means={"a": 0, "b": 1}, include_timeline=True)
    assert (full.confidence, full.true_regret) == (0.8, 5)
    assert full.timeline[-1].pulls == {"a": 5, "b": 5}


def test_an_export_yields_typed_events_and_resumes(client, name):
    client.create(name, ["a", "b"])
    decision = client.select(name)
    client.report(decision, 0.5)
    events = list(client.export(name))
    kinds = [Checkpoint, LoggedChange, LoggedDecision, LoggedReward, Totals]
    assert [type(event) for event in events] == kinds
    assert events[2].decision_id == decision.id
    assert events[3].reward == events[4].arms[0].reward_sum == 0.5
    assert next(client.export(name, after=events[2].cursor)) == events[3]
    with pytest.raises(NotFound):
        next(client.export("absent"))


def test_an_export_reads_from_columns_what_the_plain_stream_holds(client, server, name):
    client.create(name, ["a", "b"], segment_by=["device"], aggregation="sum", metrics=["refund"])
    decisions = client.select_many(Selection(name, context={"device": n % 2}) for n in range(20))
    client.report_many((decision, n / 20) for n, decision in enumerate(decisions[1:]))
    client.report_many([(decisions[1], 0.25), (decisions[3], 0.5)], metric="refund")
    client.cancel(decisions[0])
    *events, _ = client.export(name)  # the totals have the export's own time
    pages = server.api.stubs["ExportLog"](pb.ExportLogRequest(name=name))
    assert events == [decode_event(name, event) for page in pages for event in page.events][:-1]
    contexts = [event.context for event in events if hasattr(event, "context")]
    assert len({*map(id, contexts)}) == len(contexts) == 40


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    folder = write_certificates(tmp_path_factory.mktemp("tls"))
    flags = ["--tls-cert", folder / "server.pem", "--tls-key", folder / "server.key"]
    flags += ["--tls-client-ca", folder / "ca.pem"]
    with Server("memory://", *flags, env={"BANDITD_ADMIN_TOKEN": "a-long-enough-token"}) as server:
        pems = [(folder / file).read_bytes() for file in ("ca.pem", "client.key", "client.pem")]
        yield server.address, grpc.ssl_channel_credentials(*pems)


def test_mutual_tls_and_a_token(connect, guarded, name):
    address, credentials = guarded
    client = connect(address, credentials=credentials, token="a-long-enough-token")
    client.create(name, ["a", "b"])
    client.report_later(client.select(name), 1)
    assert client.flush()
    assert client.counters.rewards_sent == 1
    with pytest.raises(AccessDenied):
        connect(address, credentials=credentials, token="wrong").select(name)
    with pytest.raises(Unavailable):
        connect(address, timeout=0.2).select(name)
