"""What a release stored must open in every later one. Never edit a file in formats/; add one."""

import json
import shutil
import subprocess
from contextlib import contextmanager

import grpc
import pytest
from google.protobuf.json_format import MessageToDict

from banditd.v1 import banditd_pb2 as pb
from banditd_service.domain.experiment import Arm, AutoConclude, Experiment, Metric, Prior
from banditd_service.domain.history import LONGEST_PERIOD_MS, UNMATCHED
from banditd_service.domain.limits import MAX_VALUES
from banditd_service.domain.settings import settings_of
from banditd_service.stats.policies import POLICIES
from banditd_service.store.codec import NEWEST_FORMAT
from banditd_service.store.keys import KeySpace
from banditd_service.store.records import KINDS, LATE_PART, TAKEN_BACK
from tests.faults.record_format import (
    FORMATS,
    answer_to,
    delivered_to,
    dump,
    held,
    hold_upkeep,
    let_upkeep_run,
    load,
    set_time,
)
from tests.support.api import reason_of, refused
from tests.support.receiver import Receiver
from tests.support.redis_server import RedisServer, need
from tests.support.server import Server, verified
from tests.support.waiting import wait_for

# The first holds one experiment. The later ones are as record_format.py describes.
FIRST, *LATER = sorted(FORMATS.glob("*.json"))
HOUR, YEAR = 3600, 365 * 86_400
# Fields that the newest recording must have in some experiment's `meta`.
OPTIONAL_META = {
    *("steering", "steered_at", "cells_since", "reshared_at", "edits", "metric_starts"),
    *("unmeasured", "changes", "folded", "folded_before", "known_units", "unknown_units"),
    *("cancelled", "withdrawn", "late", "extras", "group", "recorded", "merging"),
    *("era_ends", "lowest_share", "missing_ids", "replaced", "earners", "counts"),
}


def test_a_definition_of_the_first_format_opens_unchanged(redis):
    recorded = json.loads(FIRST.read_text())
    load(redis.client, recorded["keys"])
    with Server(redis.url) as server:
        opened = server.api.get("shop")
        assert held(MessageToDict(opened), recorded["experiment"]) == recorded["experiment"]


def load_as_if_just_recorded(client, keys, years_from_now):
    """Ids are signed with their time, so the recording cannot be moved to the present. Instead its
    window and its units' lifetime grow by its age, which keeps all open that was open then."""
    load(client, keys)
    meta = client.hgetall("banditd:{shop}:meta")
    now_ms = max((client.time()[0] + years_from_now * YEAR) * 1000, int(meta["clock"]))
    settings = json.loads(meta["settings"])
    for duration in ("reward_window_ms", "unit_ttl_ms"):
        settings[duration] += now_ms - int(meta["clock"])
    # An experiment's time never runs behind its `clock`.
    client.hset("banditd:{shop}:meta", mapping={"settings": json.dumps(settings), "clock": now_ms})


@pytest.mark.parametrize("years_from_now", [0, 30])
def test_the_first_format_opens_whole_on_any_date(redis, years_from_now):
    recorded = json.loads(FIRST.read_text())
    load_as_if_just_recorded(redis.client, recorded["keys"], years_from_now)
    with Server(redis.url) as server:
        api = server.api
        assert [MessageToDict(event) for event in api.export("shop")[:-1]] == recorded["log"]
        audit = api.audit("shop", include_timeline=True)
        assert [[arm.pulls, arm.observations, arm.mean] for arm in audit.arms] == recorded["arms"]
        assert len(audit.timeline) > 1
        assert api.select("shop", unit="ann").decision_id == recorded["ann"]

        outcomes = [
            api.call("ReportReward", experiment="shop", decision_id=id_, reward=1).outcome
            for id_ in (recorded["ann"], recorded["unrewarded"])
        ]
        assert outcomes == [pb.OUTCOME_DUPLICATE, pb.OUTCOME_RECORDED]
        assert api.select("shop").round == audit.rounds + 1
        assert verified(server, "shop")["decisions"] == audit.rounds + 1


def read(path):
    return json.loads(path.read_text("utf-8"))


@pytest.fixture(params=LATER, ids=lambda path: path.stem)
def recording(request):
    return read(request.param)


@pytest.fixture(scope="module")
def newest():
    """Its keys. What it lacks goes in recorded_traffic.py, and in the next release's recording."""
    return read(LATER[-1])["keys"]


def contents(keys, part):
    found = (typed for key, typed in keys.items() if key.endswith(f":{part}"))
    return [content for typed in found for content in typed.values()]


def test_the_newest_recording_has_every_key(newest):
    assert {meta["format"] for meta in contents(newest, "meta")} == {str(NEWEST_FORMAT)}
    space = KeySpace("banditd")
    for keys in (space.possible("any"), space.registry, space.outbox):
        for key in keys.names:
            assert contents(newest, key.decode().rpartition(":")[2]), key


def test_the_newest_recording_has_every_setting_at_two_values(newest):
    experiments = [
        {"name": meta["etag"], **json.loads(meta["settings"]), **json.loads(meta["arms"])}
        for meta in contents(newest, "meta")
    ]
    arms = [arm for each in experiments for arm in each["arms"]]
    groups = {
        Experiment: experiments,
        Arm: arms,
        Prior: [arm["prior"] for arm in arms if "prior" in arm],
        Metric: [metric for each in experiments for metric in each["metrics"]],
        AutoConclude: [each["auto_conclude"] for each in experiments if each["auto_conclude"]],
    }
    state = {
        Experiment: ["state", "winner", "had_half_life", "defaults_version"],
        Arm: ["retired_for", "pardoned"],
    }
    for group, stored in groups.items():
        for name in [each.attribute for each in settings_of(group)] + state.get(group, []):
            assert len({repr(each.get(name)) for each in stored}) > 1, (group, name)
    assert {each["policy"] for each in experiments} == set(POLICIES)


def test_the_newest_recording_has_every_kind_of_record(newest):
    def fields(part):
        return [field for each in contents(newest, part) for field in each.items()]

    assert not OPTIONAL_META - {name.partition(":")[0] for name, _ in fields("meta")}
    assert {name[0] for name, _ in fields("rewarded")} >= set("cdt")
    assert any(value.startswith(">") for _, value in fields("units"))
    assert any(name.endswith("*") and len(value.split()) > 2 for name, value in fields("units"))
    assert ("1", str(MAX_VALUES)) in fields("values")
    assert any(len(name.split()) == 3 for name, _ in fields("value_cells"))  # of a later era

    entries = [entry["e"].split() for _, entry in fields("log")]
    assert {entry[0] for entry in entries} == set("cdrx")
    pulls = [pull for entry in entries if entry[0] == "d" for pull in entry[3:]]
    assert {pull[0] for pull in pulls} == set("pbutTPU")  # each way in which an arm is chosen
    assert set("".join(pulls)) >= set("*~:/")  # a lot's size, a weight, exclusions, a context

    kinds = {int(name.split()[-1]) for name, _ in fields("cells")}
    assert any(kind // 2 == UNMATCHED for kind in kinds)
    assert {kind // KINDS for kind in kinds} >= {0, 1, LATE_PART, TAKEN_BACK}
    assert any(cell.startswith("-") for _, cell in fields("cells"))  # a cancel within a merge
    for name in ("shop", "catalogue"):  # by merging what is folded, and while still open
        buckets = (each.split() for each in newest[f"banditd:{{{name}}}:buckets"]["zset"])
        assert any(int(end) - int(start) > LONGEST_PERIOD_MS for _, start, end, _ in buckets)


def names_in(recording):
    return sorted({request["name"] for _, request, _ in recording["reads"]})


@contextmanager
def opened(recording, folder, *flags, seconds_later=0, holds_upkeep=True):
    """A Redis with the recorded keys, and a replica whose upkeep has yet to touch them.

    That Redis goes by the recording's time, not by the date.
    """
    with RedisServer(folder).with_own_clock() as redis:
        load(redis.client, recording["keys"])
        if holds_upkeep:
            hold_upkeep(redis, *names_in(recording))
        set_time(redis, recording["time"] + seconds_later)
        with Server(redis.url, *flags) as server:
            yield redis, server


def check_answers(api, calls):
    for method, request, expected in calls:
        assert held(answer_to(api, method, request), expected) == expected, (method, request)


def check_all_but_the_logs(api, recording):
    check_answers(api, [call for call in recording["reads"] if call[0] != "ExportLog"])


def let_upkeep_finish(redis, names):
    """An experiment's turn begins only when its last has ended, with any audit and news."""
    for _ in range(2):
        let_upkeep_run(redis, names)


def check_that_each_serves_on(server):
    for experiment in server.api.call("ListExperiments").experiments:
        api, name = server.api, experiment.name
        if experiment.state != pb.STATE_RUNNING:
            api.call("ResumeExperiment", name=name, reopen=True)
        if experiment.traffic_share < 1:
            api.update(name, traffic_share=1)
        last_round = verified(server, name)["last_round"]
        decisions = api.select_many(name, 10, context={"device": "phone", "town": "new"})
        reports = api.report_many(name, [(each, 1) for each in decisions])
        assert [each.outcome for each in reports] == [pb.OUTCOME_RECORDED] * 10
        assert verified(server, name)["last_round"] == decisions[-1].round == last_round + 10


def check_that_the_buckets_add_up(api, name):
    """The timeline is drawn from the buckets' cells, and the arms' pulls are counted apart."""
    audit = api.audit(name, include_timeline=True)
    last, pulls = audit.timeline[-1], {arm.name: arm.pulls for arm in audit.arms}
    assert last.rounds == audit.rounds
    assert dict(last.pulls).items() <= pulls.items()


def test_a_later_format_opens_whole(recording, tmp_path):
    with opened(recording, tmp_path) as (_, server):
        listed = server.api.call("ListExperiments").experiments
        assert [each.name for each in listed] == names_in(recording)
        check_answers(server.api, recording["reads"])
        for name in names_in(recording):
            check_that_the_buckets_add_up(server.api, name)


def test_each_feature_of_a_later_format_carries_on(recording, tmp_path):
    """recorded_traffic.py has these calls, beside the traffic that each builds on."""
    with opened(recording, tmp_path) as (_, server):
        check_answers(server.api, recording["writes"])
        check_that_each_serves_on(server)


def test_upkeep_takes_over_a_later_format_and_changes_no_fact(recording, tmp_path):
    with opened(recording, tmp_path) as (redis, server):
        let_upkeep_finish(redis, names_in(recording))
        check_answers(server.api, recording["reads"])
        for name in names_in(recording):
            check_that_the_buckets_add_up(server.api, name)
        check_that_each_serves_on(server)


def test_upkeep_comes_to_each_experiment_by_its_stored_schedule(recording, tmp_path):
    with opened(recording, tmp_path, seconds_later=7 * HOUR, holds_upkeep=False) as (redis, server):
        for name in names_in(recording):
            key = f"banditd:{{{name}}}:meta"
            before = recording["keys"][key]["hash"].get("tidied")
            wait_for(lambda k=key, b=before: redis.client.hget(k, "tidied") != b, name)
        check_all_but_the_logs(server.api, recording)


@pytest.mark.parametrize("path", LATER[1:], ids=lambda path: path.stem)
def test_unsent_messages_are_delivered_and_nothing_is_told_again(path, tmp_path):
    recording = read(path)
    with (
        Receiver() as chat,
        opened(recording, tmp_path, "--webhook", chat.url, seconds_later=600) as (redis, server),
    ):
        let_upkeep_finish(redis, names_in(recording))
        for name in names_in(recording):  # an experiment's messages come in order
            server.api.update(name, description="The last")
        for name in names_in(recording):
            chat.wait_for("The last", name)
        chat.wait_for("was deleted", "gone")
        delivered = [list(each) for each in delivered_to(chat) if "The last" not in each[1]["text"]]

    def by_experiment(messages):
        return sorted(messages, key=lambda each: each[1]["experiment"])

    def findings(messages):
        return {(body["experiment"], body["type"]) for _, body in messages}

    changes = [each for each in delivered if each[1]["type"] == "change"]
    assert by_experiment(changes) == by_experiment(recording["unsent"])
    told = findings(each for each in recording["delivered"] if each[1]["type"] != "change")
    assert {kind for _, kind in told} == {"winner", "warning"}
    assert not told & findings(delivered)


def test_every_logged_decision_of_a_later_format_takes_a_report_as_its_past_demands(
    recording, tmp_path
):
    met = set()
    with opened(recording, tmp_path) as (_, server):
        for name in names_in(recording):
            api, experiment = server.api, server.api.get(name)
            events, expected = api.export(name), api.totals(name)
            cancelled = {each.cancel.round for each in events}
            earned = {each.reward.round: each.reward.reward for each in events}
            is_summed = experiment.aggregation == pb.AGGREGATION_SUM
            closed_until = recording["time"] - experiment.reward_window.seconds
            for event in (each for each in events if each.HasField("decision")):
                decision, before = event.decision, earned.get(event.decision.round)
                outcome = api.report(name, decision, 0.75).outcome
                if decision.round in cancelled:
                    assert outcome == pb.OUTCOME_IGNORED
                elif event.time.seconds < closed_until:
                    assert outcome == pb.OUTCOME_LATE
                elif before is None or is_summed:
                    assert outcome == pb.OUTCOME_RECORDED
                elif before != experiment.default_reward:  # which a later report may replace
                    assert outcome == pb.OUTCOME_DUPLICATE
                met.add(outcome)
                if outcome == pb.OUTCOME_RECORDED:
                    pulls, observations, total = expected[decision.arm]
                    worth = 0.75
                    if is_summed and before:
                        worth = min(before + worth, experiment.reward_max)
                    total += worth - (before or 0)
                    expected[decision.arm] = pulls, observations + (before is None), total
            assert api.totals(name) == {arm: pytest.approx(each) for arm, each in expected.items()}
            assert verified(server, name)["ok"]
    assert met >= {pb.OUTCOME_RECORDED, pb.OUTCOME_DUPLICATE, pb.OUTCOME_IGNORED}


def test_a_request_that_an_earlier_release_answered_counts_once(recording, tmp_path):
    """It gets its first answer or, once answers are remembered in another form, is refused."""
    with opened(recording, tmp_path) as (_, server):
        for method, request, *first_answer in recording["remembered"]:
            try:
                answer = answer_to(server.api, method, request)
                reasons = {
                    each.get("error", {}).get("reason") for each in answer.get("selects", ())
                }
            except grpc.RpcError as error:
                answer, reasons = None, {reason_of(error)}
            if reasons != {"REQUEST_ID_REUSED"}:
                assert held([answer], first_answer) == first_answer, (method, request)
        check_answers(server.api, recording["reads"])


def test_what_the_second_format_folded_or_split_by_segment_is_still_evidence(tmp_path):
    """There the control earns about half as much as the other arm, and the log has lost nearly
    all of that traffic."""
    with opened(read(LATER[0]), tmp_path) as (_, server):
        control, other = server.api.audit("shop").arms
        assert 0 < other.difference.lower < other.mean - control.mean < other.difference.upper

        towns = server.api.audit("towns")
        assert pb.WARNING_KIND_TOO_MANY_VALUES in {each.kind for each in towns.warnings}
        commonest = towns.segments[:2]
        assert {each.value for each in commonest} == {"town 0", "(other)"}
        assert all(each.arms[1].difference.lower > 0 for each in commonest)


def test_what_the_third_format_counted_outside_the_log_is_still_evidence(tmp_path):
    with opened(read(LATER[1]), tmp_path) as (_, server):
        api = server.api

        def warnings(name):
            kinds = (pb.WarningKind.Name(each.kind) for each in api.audit(name).warnings)
            return {kind.removeprefix("WARNING_KIND_") for kind in kinds}

        assert "LOCKSTEP" in warnings("left") & warnings("right")
        assert "CATCHING_UP" in warnings("slow")
        assert {"UNEVEN_CANCELS", "MISSING_IDS", "UNKNOWN_UNITS"} <= warnings("bots")
        assert "UNKNOWN_UNITS" not in warnings("ramp")  # its share was once tiny

        control, other = api.audit("ramp").arms  # alike within each era of its weights
        assert other.difference.lower < 0 < other.difference.upper < other.mean - control.mean
        chances = {each.arm: each.propensity for each in api.select_many("ramp", 500)}
        assert chances == pytest.approx({"a": 0.1, "b": 0.9})

        assert api.audit("shop").arms[1].difference.lower > 0  # from periods that are folded
        commonest = api.audit("towns").segments[:2]  # from cells of an earlier era
        assert all(each.arms[1].difference.lower > 0 for each in commonest)


def test_a_later_format_keeps_its_history_and_totals_once_all_else_has_expired(recording, tmp_path):
    with opened(recording, tmp_path, seconds_later=5 * YEAR) as (redis, server):
        api = server.api
        let_upkeep_finish(redis, names_in(recording))
        check_all_but_the_logs(api, recording)
        for method, request, answer in recording["reads"]:
            if method == "ExportLog":
                events = answer["events"]
                if api.get(request["name"]).HasField("log_retention"):  # or else the log stays
                    wait_until_trimmed(api, request["name"])
                    events = [{}, {"totals": events[-1]["totals"]}]
                check_answers(api, [(method, request, {"events": events})])
                check_that_the_buckets_add_up(api, request["name"])
        check_that_each_serves_on(server)


def wait_until_trimmed(api, name):
    wait_for(lambda: len(api.export(name)) == 2, "trimming", ignoring=[grpc.RpcError])


def test_a_newer_format_is_refused_and_never_rewritten(redis):
    load(redis.client, json.loads(FIRST.read_text())["keys"])
    redis.client.hset("banditd:{shop}:meta", "format", NEWEST_FORMAT + 1)
    before = dump(redis.client, "banditd:{shop}:*")
    with Server(redis.url) as server:
        api = server.api
        managing = ("PauseExperiment", "DeleteExperiment")
        calls = [api.select, api.get, api.audit, api.export, api.create]
        for call in (*calls, *(lambda n, m=m: api.call(m, name=n) for m in managing)):
            with refused("FAILED_PRECONDITION", "upgrade", reason="FORMAT_TOO_NEW"):
                call("shop")
    assert dump(redis.client, "banditd:{shop}:*") == before


@pytest.mark.parametrize("later", [{"policy": "exp3"}, {"segments": ["mobile"]}])
def test_a_later_releases_feature_is_refused_and_spoils_no_listing(shared_redis, api, name, later):
    api.create(name)
    key = f"banditd:{{{name}}}:meta"
    settings = json.loads(shared_redis.client.hget(key, "settings")) | later
    shared_redis.client.hset(key, mapping={"settings": json.dumps(settings), "etag": "later"})
    with refused("FAILED_PRECONDITION", reason="FORMAT_TOO_NEW"):
        api.call("PauseExperiment", name=name)
    assert pb.Experiment(name=name) in api.call("ListExperiments", page_token=name[:-1]).experiments


def test_a_backup_restores_as_the_manual_says(redis, tmp_path):
    backup, folder = tmp_path / "backup.rdb", tmp_path / "restored"
    with Server(redis.url) as server:
        server.api.create("shop")
        rewarded, pending = server.api.select_many("shop", 2)
        server.api.report("shop", rewarded, 1)
        redis.client.config_set("repl-diskless-sync-delay", 0)
        subprocess.run([need("redis-cli"), "-u", redis.url, "--rdb", backup], check=True)

    restored = RedisServer(folder, appendonly="no")
    shutil.copy(backup, folder / "dump.rdb")
    with restored:
        restored.client.config_set("appendonly", "yes")
        wait_for(lambda: not is_rewriting(restored), "the append-only file")
        restored.client.shutdown(nosave=True)
    (folder / "dump.rdb").unlink()
    with RedisServer(folder, appendonly="yes") as restarted, Server(restarted.url) as server:
        assert server.api.report("shop", pending, 0.5).outcome == pb.OUTCOME_RECORDED
        assert server.api.totals("shop") == {"a": (1, 1, 1), "b": (1, 1, 0.5)}
        assert verified(server, "shop")["ok"]


def is_rewriting(redis):
    info = redis.client.info("persistence")
    return info["aof_rewrite_in_progress"] or info["aof_rewrite_scheduled"]
