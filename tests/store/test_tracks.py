"""Track. Each test's experiment lends its name to the event, so that no other listens."""

from itertools import count

import pytest

from banditd.v1 import banditd_pb2 as pb
from tests.support.api import refused, responses

RECORDED, DUPLICATE, IGNORED = pb.OUTCOME_RECORDED, pb.OUTCOME_DUPLICATE, pb.OUTCOME_IGNORED


def outcomes(reports):
    return {key: each.outcome for key, each in reports.items()}


def earned(api, name):
    return sum(total for _, _, total in api.totals(name).values())


def test_an_event_feeds_each_measure_that_names_it_within_that_ones_range(api, name):
    revenue, bought, other, unseen = (f"{name}-{each}" for each in "abcd")
    api.create(revenue, reward_event=name, reward_max=100)
    api.create(bought, reward_event=name, metrics=[{"name": "spent", "event": name, "max": 500}])
    api.create(other, reward_event=f"{name} too")
    api.create(unseen, reward_event=name)
    for each in (revenue, bought, other):
        api.select(each, unit="ann")

    first = api.track("ann", name, 83.2, event_id="order-1")
    assert list(first) == [(revenue, ""), (bought, ""), (bought, "spent")]
    assert {(each.outcome, each.arm) for each in first.values()} == {(RECORDED, "a")}
    assert set(outcomes(api.track("ann", name, 83.2, event_id="order-1")).values()) == {DUPLICATE}
    api.track("ann", name, 30, event_id="order-2")
    assert [earned(api, each) for each in (revenue, bought, other, unseen)] == [100, 1, 0, 0]
    assert api.audit(bought).arms[0].metrics[0].mean == 113.2


def test_the_value_is_1_unless_given_and_without_an_id_is_always_added(api, name):
    created = api.create(name, reward_event=name, reward_min=-5, reward_max=10)
    assert (created.aggregation, created.clip) == (pb.AGGREGATION_SUM, True)
    api.select(name, unit="ann")
    for value in (None, None, 0, -0.5):
        assert outcomes(api.track("ann", name, value)) == {(name, ""): RECORDED}
    assert earned(api, name) == 1.5


def test_a_unit_in_no_experiment_and_an_event_that_none_names_are_normal(api, name):
    api.create(name, reward_event=name)
    api.select(name, unit="ann")
    assert api.track("ann", f"{name} of nobody") == {}
    for unit in ("undefined", *map(str, range(30))):
        assert api.track(unit, name) == {}
    audit = api.audit(name)
    assert (audit.unmatched_reports, list(audit.warnings)) == (0, [])


@pytest.mark.parametrize("in_a_batch", [False, True])
def test_by_name_it_is_a_report_by_unit_to_what_no_event_feeds(api, name, in_a_batch):
    ids = map(str, count())

    def fed(event, unit="ann", value=1, also_by_name=True):
        track = {"unit": unit, "event": event, "value": value, "also_by_name": also_by_name}
        if in_a_batch:
            (answer,) = responses(api.call("Batch", tracks=[track], request_id=next(ids)).tracks)
        else:
            answer = api.call("Track", **track)
        return [(r.experiment, r.metric, r.outcome or r.error.reason) for r in answer.reports]

    api.create(name, metrics=[{"name": "plain"}, {"name": "fed", "event": name}])
    api.select(name, unit="ann")
    assert fed(name, also_by_name=False) == [(name, "fed", RECORDED)]
    assert fed(name) == [(name, "fed", RECORDED), (name, "", RECORDED)]
    assert fed(f"{name}/plain", value=2) == [(name, "plain", "INVALID_FIELD")]
    assert fed(f"{name}/plain") == [(name, "plain", RECORDED)]
    for event in (f"{name}/fed", f"{name}/typo", f"{name}/", f"{name}-typo", f"{{{name}}}"):
        assert fed(event) == []
    assert fed(name, "bob") == []
    assert api.audit(name).unmatched_reports == 1


@pytest.mark.parametrize("event", ["Order Completed", "购买 {1}", "a\\nb", "!", "[-"])
def test_an_event_is_any_printable_text_and_matches_only_itself(api, name, event):
    api.create(name, reward_event=f"{event}{name}")
    api.select(name, unit="ann")
    assert api.track("ann", f"{event}{name[:-1]}") == api.track("ann", f"{event}{name}.") == {}
    assert outcomes(api.track("ann", f"{event}{name}")) == {(name, ""): RECORDED}


def test_a_listener_is_reached_as_soon_as_it_exists_and_a_deleted_one_is_passed_over(api, name):
    assert api.track("ann", name) == {}
    api.create(name)
    api.select(name, unit="earlier")
    api.update(name, metrics=[{"name": "m", "event": name}])
    api.select(name, unit="ann")
    assert outcomes(api.track("ann", name)) == {(name, "m"): RECORDED}
    assert outcomes(api.track("earlier", name)) == {(name, "m"): IGNORED}

    api.call("DeleteExperiment", name=name)
    assert api.track("ann", name) == {}
    api.create(name, metrics=[{"name": "m"}])
    api.select(name, unit="ann")
    assert api.track("ann", name) == {}


def test_events_count_during_a_pause_and_after_a_conclusion(api, name):
    api.create(name, reward_event=name, reward_max=9)
    api.select(name, unit="ann")
    api.call("PauseExperiment", name=name)
    api.track("ann", name)
    api.call("ConcludeExperiment", name=name, winner="b")
    api.track("ann", name)
    assert earned(api, name) == 2


def test_an_event_that_comes_again_does_not_reach_the_persons_next_decision(api, name):
    api.create(name, "abc", control="c", reward_event=name, reward_max=99)
    for unit in ("cookie", "ann"):
        api.select(name, unit=unit)
    assert api.track("ann", name, 5, event_id="order")[name, ""].arm == "b"

    api.link("ann", "cookie", name)
    again = api.track("ann", name, 5, event_id="order")[name, ""]
    assert (again.outcome, again.arm) == (DUPLICATE, "a")
    api.call("RetireArm", name=name, arm="a")
    third = api.select(name, unit="ann")
    assert outcomes(api.track("ann", name, 5, event_id="order")) == {(name, ""): DUPLICATE}
    assert earned(api, name) == 5
    assert api.cancel(name, third)  # it has had no report of its own


def test_an_event_from_before_the_decision_does_not_count(api, name):
    api.create(name, reward_event=name)
    api.select(name, unit="ann")
    assert api.track("ann", name, age={"seconds": 600}) == {}
    assert earned(api, name) == 0


def test_a_batch_tracks_before_it_selects_and_is_safe_to_send_again(api, name):
    api.create(name, reward_event=name, reward_max=99)
    api.select(name, unit="ann")
    tracks = [{"unit": unit, "event": name} for unit in ("ann", "", "bob", "ann")]
    batch = {"tracks": tracks, "request_id": "once"}
    first = api.call("Batch", **batch, selects=[{"experiment": name, "unit": "bob"}])
    assert [[r.outcome for r in each.response.reports] for each in first.tracks] == [
        [RECORDED],
        [],
        [],
        [RECORDED],
    ]
    assert [each.WhichOneof("result") for each in first.tracks][1:3] == ["error", "response"]
    assert first.tracks[1].error.reason == "INVALID_FIELD"

    api.update(name, metrics=[{"name": "new", "event": name}])
    again = api.call("Batch", **batch, selects=[{"experiment": name, "unit": "bob"}])
    assert again.selects == first.selects
    assert [each.response.reports[0].outcome for each in again.tracks[::3]] == [RECORDED] * 2
    assert earned(api, name) == 2


def test_a_common_event_leaves_room_for_a_rare_one(redis_server, name):
    api, views = redis_server.api, f"{name} viewed"
    metrics = [{"name": "seen", "event": views}, {"name": "views", "event": views, "max": 5000}]
    api.create(name, reward_event=name, metrics=metrics)
    api.select(name, unit="ann")
    tracks = [{"unit": "ann", "event": views, "event_id": str(each)} for each in range(1001)]
    *_, last, beyond = responses(api.call("Batch", tracks=tracks).tracks)
    assert [each.outcome for each in last.reports] == [RECORDED, RECORDED]
    seen, counted = beyond.reports
    assert (seen.outcome, counted.error.reason) == (DUPLICATE, "TOO_MANY_REPORTS")
    assert outcomes(api.track("ann", name)) == {(name, ""): RECORDED}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"unit": ""}, "unit is empty"),
        ({"unit": "u" * 1025}, "unit has 1,025 bytes"),
        ({"event": ""}, "event is empty"),
        ({"event": "e" * 129}, "event has 129 bytes"),
        ({"event": "buy\n"}, "unprintable"),
        ({"event": "buy "}, "space"),
        ({"value": float("nan")}, "value is nan"),
        ({"value": 1e16}, "value is 1e+16"),
        ({"event_id": "i" * 129}, "event_id has 129 bytes"),
        ({"age": {"seconds": -1}}, "age is out of range"),
    ],
)
def test_a_bad_track_is_refused_though_nothing_listens(redis_server, fields, words):
    with refused("INVALID_ARGUMENT", words):
        redis_server.api.call("Track", **{"unit": "ann", "event": "unheard"} | fields)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"reward_event": "e" * 129}, "reward_event has 129 bytes"),
        ({"reward_event": "e", "sigma": 1, "default_reward": 0}, "reward_event needs a range"),
        ({"reward_event": "e", "reward_min": 1, "reward_max": 5}, "reward_event makes it a sum"),
        ({"metrics": [{"name": "m", "event": "e", "min": 1, "max": 5}]}, "metrics[0].event makes"),
    ],
)
def test_a_measure_that_no_event_could_feed_is_refused(redis_server, name, fields, words):
    with refused("INVALID_ARGUMENT", words):
        redis_server.api.create(name, **fields)
