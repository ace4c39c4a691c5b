"""The release runs on a Redis and stops, and then the working tree starts there."""

from types import SimpleNamespace

import pytest
from google.protobuf.json_format import MessageToDict

from banditd import Client, Conflict
from banditd.v1 import banditd_pb2 as pb
from tests.faults.record_format import dump, hold_upkeep, let_upkeep_run
from tests.support.api import refused, responses
from tests.support.redis_server import RedisServer
from tests.support.release import code_from
from tests.support.server import Server, banditd, verified

DAY = 86_400
ARMS = ["a", {"name": "b", "payload": "größer\n"}, "c"]
DEFINITIONS = {
    "plain": {},
    "sigma": {"sigma": 2, "default_reward": 0.5, "alpha": 7, "log_retention": {"seconds": 600}},
    "kl-ucb": {"policy": pb.POLICY_KL_UCB, "reward_min": -1, "reward_max": 3, "control": "b"},
    "imed": {"policy": pb.POLICY_IMED, "reward_window": {"seconds": 3600}, "uniform_share": 0.3},
    "thompson": {
        "policy": pb.POLICY_THOMPSON,
        "uniform_share": 0.2,
        "auto_conclude": {"tolerance": 0.01, "min_duration": {"seconds": DAY}},
    },
    "top-two": {"policy": pb.POLICY_TOP_TWO, "half_life": {"seconds": 3600}, "description": "Why"},
    "bayes-ucb": {"policy": pb.POLICY_BAYES_UCB, "ignore_missing": True, "clip": True},
    "segments": {"segment_by": ["device"], "unit_ttl": {"seconds": 7 * DAY}},
    "sums": {
        "aggregation": pb.AGGREGATION_SUM,
        "reward_max": 10,
        "metrics": [{"name": "refund", "lower_is_better": True, "guardrail": True}],
        "auto_conclude": {"min_duration": {"seconds": DAY}},
    },
}


def old_server(release, redis):
    return Server(redis.url, env=code_from(release))


def run_for_a_while(api, name, definition):
    """Leaves units, rewarded and open decisions, and every kind of change. Gives the decisions."""
    api.create(name, ARMS, **definition)
    selects = [{"experiment": name, "unit": f"user-{index}"} for index in range(60)]
    decisions = responses(api.call("Batch", selects=selects).selects)
    api.call("AddArm", name=name, arm={"name": "d"})
    api.call("RetireArm", name=name, arm="c")
    api.update(name, arms=[{"name": "a", "payload": "new"}])
    api.call("PauseExperiment", name=name)
    api.call("ResumeExperiment", name=name)
    decisions += api.select_many(name, 50, context={"device": "phone"})
    decisions += api.select_many(name, 10, exclude_arms=["b"])
    assert api.cancel(name, api.select(name))
    rewards = [(each, (1 + each.round % 7) / 7) for each in decisions[::2]]
    api.report_many(name, rewards, event_id="order")
    return decisions


def facts(api, name):
    """The definition, its history and the log, without what a later release has added to them."""
    experiment, log = api.get(name), api.export(name)
    experiment.ClearField("defaults_version")
    for part, field in (experiment, "traffic_share"), *((arm, "weight") for arm in experiment.arms):
        if getattr(part, field) == 1:
            part.ClearField(field)
    for metric in experiment.metrics:
        metric.ClearField("margin")
    log[-1].ClearField("time")
    for event in log:  # these are opaque
        for part in (event.change, event.checkpoint, event.totals):
            if getattr(part, "model", ""):
                part.ClearField("model")
    changes = api.call("ListChanges", name=name).changes
    return [MessageToDict(each) for each in (experiment, *changes, *log)]


@pytest.fixture(scope="module")
def upgraded(release, tmp_path_factory):
    """A new `server`, and by experiment the `decisions` and `facts` that the release gave."""
    with RedisServer(tmp_path_factory.mktemp("redis")) as redis:
        with old_server(release, redis) as old:
            decisions = {name: run_for_a_while(old.api, name, d) for name, d in DEFINITIONS.items()}
            before = {name: facts(old.api, name) for name in DEFINITIONS}
        with Server(redis.url) as server:
            yield SimpleNamespace(server=server, decisions=decisions, facts=before)


@pytest.mark.parametrize("name", DEFINITIONS)
def test_what_the_release_stored_opens_whole_and_serves_on(upgraded, name):
    api, decisions = upgraded.server.api, upgraded.decisions[name]
    assert name in [each.name for each in api.call("ListExperiments").experiments]
    assert facts(api, name) == upgraded.facts[name]

    for index, decision in enumerate(decisions[:60]):
        again = api.select(name, unit=f"user-{index}")
        assert (again.decision_id == decision.decision_id) == (decision.arm != "c")
    rewarded, still_open = decisions[::2], decisions[1::2]
    for some, outcome in (rewarded, pb.OUTCOME_DUPLICATE), (still_open, pb.OUTCOME_RECORDED):
        receipts = api.report_many(name, [(each, 1) for each in some], event_id="order")
        assert {receipt.outcome for receipt in receipts} == {outcome}
    assert sum(arm.observations for arm in api.audit(name).arms) == 120
    assert verified(upgraded.server, name)["rewards"] == 120


@pytest.mark.parametrize("name", DEFINITIONS)
def test_an_application_that_creates_its_experiments_at_start_up_still_starts(upgraded, name):
    api = upgraded.server.api
    assert api.create(name, ARMS, **DEFINITIONS[name]) == api.get(name)


def test_only_a_setting_that_is_left_out_matches_the_old_default(upgraded):
    api, day, longer = upgraded.server.api, {"seconds": DAY}, {"seconds": 90 * DAY}
    stored = api.create("plain", ARMS, reward_window=day, log_retention=day)
    assert (stored.reward_window.seconds, stored.log_retention.seconds) == (DAY, DAY)
    for setting in ("reward_window", "log_retention"):
        with refused("ALREADY_EXISTS", setting):
            api.create("plain", ARMS, **{setting: longer})
    with refused("ALREADY_EXISTS", "reward_window"):  # its hour was no default
        api.create("imed", ARMS, policy=pb.POLICY_IMED, uniform_share=0.3)

    api.create("made-today", reward_window=day)
    with refused("ALREADY_EXISTS", "reward_window"):
        api.create("made-today")


def test_files_that_the_release_applied_or_wrote_still_match(release, redis, tmp_path):
    folder = tmp_path / "experiments"
    folder.mkdir()
    (folder / "short.toml").write_text('name = "short"\narms = ["a", "b"]\n')
    with old_server(release, redis) as old:
        as_released = {"env": code_from(release) | {"BANDITD_SERVER": old.address}}
        banditd("apply", folder, **as_released)
        old.api.create("shown", ARMS, **DEFINITIONS["sums"])
        (folder / "shown.toml").write_text(banditd("show", "shown", "--toml", **as_released).stdout)

    with Server(redis.url) as new:
        today = {"env": {"BANDITD_SERVER": new.address}}
        banditd("apply", "--check", folder, **today)
        with (folder / "short.toml").open("a") as file:
            file.write("uniform_share = 0.5\n")
        banditd("apply", folder, **today)

        # Now it is stored in the newest format, and still remembers its defaults.
        short = new.api.create("short")
        assert short.uniform_share == 0.5
        assert (short.reward_window.seconds, short.log_retention.seconds) == (DAY, DAY)
        banditd("apply", "--check", folder, **today)
        (folder / "short.toml").write_text(banditd("show", "short", "--toml", **today).stdout)
        banditd("apply", "--check", folder, **today)


FIRST_WRITES = {
    "select": lambda api, name, _: api.select(name),
    "report": lambda api, name, decision: api.report(name, decision, 1),
    "report-0": lambda api, name, decision: api.report(name, decision, 0),
    "metric": lambda api, name, decision: api.report(name, decision, 1, metric="refund"),
    "cancel": lambda api, name, decision: api.cancel(name, decision),
    "update": lambda api, name, _: api.update(name, uniform_share=0.5),
    "add-arm": lambda api, name, _: api.call("AddArm", name=name, arm={"name": "c"}),
    "pause": lambda api, name, _: api.call("PauseExperiment", name=name),
}


def test_after_a_first_write_the_release_refuses_an_experiment_and_loses_nothing(release, redis):
    names, decisions = [*FIRST_WRITES, "create"], {}
    with old_server(release, redis) as old:
        for name in FIRST_WRITES:
            old.api.create(name, metrics=[{"name": "refund"}] if name == "metric" else [])
            decisions[name] = old.api.select(name, unit="ann")
    with Server(redis.url) as new:
        for name, write in FIRST_WRITES.items():
            write(new.api, name, decisions[name])
        new.api.create("create")
        before = {name: facts(new.api, name) for name in names}

    stored = dump(redis.client, "banditd:{[^@]*")
    with old_server(release, redis) as old:
        assert [each.name for each in old.api.call("ListExperiments").experiments] == sorted(names)
        api = old.api
        calls = [api.select, api.get, api.audit, api.export, api.create]
        calls += [lambda n: api.call("ReportReward", experiment=n, unit="ann", reward=1)]
        calls += [lambda n, m=m: api.call(f"{m}Experiment", name=n) for m in ("Pause", "Delete")]
        for name in names:
            for call in calls:
                with refused("FAILED_PRECONDITION", reason="FORMAT_TOO_NEW"):
                    call(name)
    assert dump(redis.client, "banditd:{[^@]*") == stored

    with Server(redis.url) as new:
        assert {name: facts(new.api, name) for name in names} == before
        assert all(verified(new, name)["ok"] for name in names)


def test_until_a_first_write_one_can_go_back_to_the_release(release, redis):
    with old_server(release, redis) as old:
        for name, definition in DEFINITIONS.items():
            run_for_a_while(old.api, name, definition)
        before = {name: facts(old.api, name) for name in DEFINITIONS}
    hold_upkeep(redis, *DEFINITIONS)
    with Server(redis.url) as new:
        let_upkeep_run(redis, list(DEFINITIONS))
        for name, definition in DEFINITIONS.items():
            new.api.create(name, ARMS, **definition)
            new.api.audit(name)
            verified(new, name)
    with old_server(release, redis) as old:
        assert {name: facts(old.api, name) for name in DEFINITIONS} == before
        assert {old.api.select(name).round for name in DEFINITIONS} == {122}


def test_what_the_release_created_is_deleted_whole(release, redis):
    with old_server(release, redis) as old:
        for name, definition in DEFINITIONS.items():
            run_for_a_while(old.api, name, definition)
    with Server(redis.url) as new:
        for name in DEFINITIONS:
            new.api.call("DeleteExperiment", name=name)
    assert dump(redis.client, "banditd:{[^@]*") == {}


def test_a_client_loses_nothing_to_replicas_that_refuse_an_experiment(release, redis):
    """The release stands in for the older replicas of a later, rolling upgrade."""
    with (
        old_server(release, redis) as old,
        Server(redis.url) as new,
        Client([old.address, new.address], timeout=20) as client,
    ):
        names = [f"shop-{number}" for number in range(4)]
        new.api.create("marked")
        for name in names:  # the release serves its part of a batch, unless it is not asked first
            old.api.create(name)
            for decision in client.select_many([name, "marked"] * 3):
                client.report_later(decision, 1)
            client.report(client.select("marked"), 1)
        assert client.flush(timeout=30)
        assert client.counters.retries > 0
        assert client.counters.rewards_dropped == 0
        for name, count in {**dict.fromkeys(names, 3), "marked": 16}.items():
            log = verified(new, name)
            assert (log["decisions"], log["rewards"]) == (count, count)


def test_an_export_from_the_release_is_refused_rather_than_empty(release, redis):
    with old_server(release, redis) as old, Client(old.address) as client:
        old.api.create("shop")
        with pytest.raises(Conflict, match="earlier release"):
            list(client.export("shop"))
        done = banditd("export", "shop", "--server", old.address, check=False)
        assert (done.returncode, done.stdout) == (1, "")
