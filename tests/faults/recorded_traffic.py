"""The traffic that record_format.py records. It uses all that the latest release can store."""

import random
import time
from datetime import UTC, datetime
from itertools import cycle

from banditd.v1 import banditd_pb2 as pb
from tests.support.api import responses
from tests.support.waiting import wait_for

START = int(datetime(2026, 1, 1, tzinfo=UTC).timestamp())

_MINUTE, _HOUR, _DAY, _YEAR = 60, 3600, 86_400, 365 * 86_400
# With these, no window closes and no log is due for trimming within minutes of the end.
_STEP = 50 * _MINUTE
_BRIEF = {"reward_window": {"seconds": _HOUR}, "log_retention": {"seconds": 20 * _MINUTE}}
_LONG_STEP = 70 * _MINUTE  # so that two buckets merge into one of over an hour
_STEPS_TO_FOLD = 100  # each makes a bucket, and folding starts at the 97th
_KEPT_EVENTS = 4  # while the log's bound is lowered

_random = random.Random(2)


def play(stage):
    """Returns the calls whose answers are remembered, and calls that build on what it left, each
    with what its answer must hold."""
    _play_won(stage)
    writes = _play_those_that_outgrow_their_logs(stage)
    long_lived = [each(stage) for each in (_play_shop, _play_guarded, _play_towns, _play_catalogue)]
    long_ago, patient, settler, _ = map(next, long_lived)
    for step in range(_STEPS_TO_FOLD):
        for each in long_lived:
            each.send(step)
        stage.let_pass(_LONG_STEP)
    for metric in ("", "refunds"):
        stage.api.report("shop", long_ago, 1, metric=metric)  # late
    writes += [*_play_checkout(stage), *_play_launch(stage), *_play_veteran(stage)]
    _play_feed(stage)
    stage.start_webhook()
    ann, bob = _play_shop_of_late(stage), _play_feed_of_late(stage)
    cancelled = _play_banner(stage)
    _play_scores(stage)
    buyer, looker = _play_plain(stage)
    held_up = _play_paused(stage)
    _play_catalogue_of_late(stage)
    stage.let_pass(_MINUTE)
    _play_chat_outage(stage)
    rule = {"basis": pb.WINNER_BASIS_ADAPTIVE, "min_duration": {"seconds": 10 * _YEAR}}
    stage.api.update("shop", auto_conclude=rule)
    stage.wait_until_unsent("auto_conclude")
    remembered, last_writes = _play_last_minute(stage)
    return remembered, [
        *last_writes,
        *writes,
        _select("shop", ann, unit="ann"),
        _report("shop", "DUPLICATE", decisionId=ann.decision_id, eventId="order-1"),
        _report("shop", "DUPLICATE", unit="ann", eventId="order-2", metric="wait"),
        _report("shop", "DUPLICATE", unit="ann", metric="refunds"),
        _report("shop", "RECORDED", unit="ann", eventId="order-3", metric="wait"),
        _report("shop", "IGNORED", unit="early", metric="wait"),
        _report("shop", "LATE", decisionId=long_ago.decision_id),
        _cancel("shop", False, unit="ann"),
        _select("feed", bob, unit="bob"),
        _report("feed", "RECORDED", decisionId=bob.decision_id),
        _report("feed", "DUPLICATE", unit="bob"),
        _report("banner", "IGNORED", decisionId=cancelled.decision_id),
        ("SelectArm", {"experiment": "banner", "unit": "bot"}, {}),
        _report("banner", "RECORDED", unit="bot"),
        ("SelectArm", {"experiment": "scores"}, {"arm": "b", "reason": "REASON_CONCLUDED"}),
        ("SelectArm", {"experiment": "won"}, {"arm": "b", "reason": "REASON_CONCLUDED"}),
        _select("plain", buyer, unit="buyer"),
        _select("plain", looker, unit="looker"),
        _report("plain", "DUPLICATE", unit="buyer", reward=0.5),
        _report("plain", "DUPLICATE", unit="looker", reward=0),
        _report("plain", "RECORDED", unit="looker"),
        _report("plain", "DUPLICATE", unit="returner", reward=0.5),
        _report("plain", "RECORDED", unit="undecided"),
        ("SelectArm", {"experiment": "paused"}, {"arm": "b", "reason": "REASON_PAUSED"}),
        _report("paused", "RECORDED", decisionId=held_up.decision_id),
        _select("guarded", patient, unit="patient"),
        _report("guarded", "RECORDED", unit="patient"),
        _report("guarded", "RECORDED", unit="patient", metric="refunds"),
        _select("towns", settler, unit="settler", context={"town": "another"}),
        _report("towns", "LATE", unit="settler"),
    ]


def _serve(stage, name, count, top=1, **fields):
    """So many decisions. Most get a reward of up to `top`, and the control's are lower."""
    decisions = stage.api.select_many(name, count, **fields)
    rewards = [
        (each, round(top * _random.random() * (0.5 if each.arm == "a" else 1), 2))
        for each in decisions
        if _random.random() < 0.7
    ]
    stage.api.report_many(name, rewards)
    return decisions


def _play_won(stage):
    """It concludes by itself."""
    stage.api.create("won", uniform_share=1, auto_conclude={}, **_BRIEF)
    decisions = stage.api.select_many("won", 200)
    stage.api.report_many("won", [(each, each.arm == "b") for each in decisions])


def _play_those_that_outgrow_their_logs(stage):
    """Their first traffic leaves the log while its window is open. Returns calls."""
    api = stage.api
    _play_harmed(stage)
    _play_twins(stage)
    _play_ramp(stage)
    _play_bots(stage)
    writes = _play_trimmed(stage)
    _play_slow(stage)
    stage.let_pass_with_logs_of(_KEPT_EVENTS, _DAY)  # which takes checkpoints
    for name in ("harmed", "left", "right", "ramp", "bots", "trimmed", "slow"):
        api.select_many(name, _KEPT_EVENTS)
    stage.let_pass_with_logs_of(_KEPT_EVENTS, 3 * _DAY)
    return writes


def _play_harmed(stage):
    """The service retires two arms for a guardrail, and the owner brings `c` back."""
    api = stage.api
    guardrail = {"name": "refunds", "lower_is_better": True, "guardrail": True, "margin": 0.5}
    api.create("harmed", "abc", uniform_share=1, metrics=[guardrail])
    decisions = api.select_many("harmed", 600)
    api.report_many("harmed", _at_rates(decisions, a=5, b=5, c=5))
    api.report_many("harmed", _at_rates(decisions, a=1, b=8, c=8), metric="refunds")
    wait_for(lambda: all(arm.retired for arm in api.get("harmed").arms[1:]), "the retirements")
    api.call("AddArm", name="harmed", arm={"name": "c"})


def _at_rates(decisions, **tenths):
    """Each decision with 1 or 0, so that each arm's mean is so many tenths."""
    values = {arm: cycle([1] * ones + [0] * (10 - ones)) for arm, ones in tenths.items()}
    return [(each, next(values[each.arm])) for each in decisions]


def _play_twins(stage):
    """Two in lockstep: each visitor's outcome is known to both before the next one comes."""
    api, names = stage.api, ("left", "right")
    for name in names:
        api.create(name)
    for _ in range(600):
        luck = _random.random()
        for name in names:
            decision = api.select(name)
            api.report(name, decision, luck < (0.8 if decision.arm == "b" else 0.3))


def _play_ramp(stage):
    """Two arms that are alike. The weights turn to `b` just as the rate rises, so pooling the two
    eras would favour it. Before them, a small traffic share explains many unmatched reports."""
    api = stage.api
    arms = [{"name": "a", "weight": 9}, "b"]
    api.create("ramp", arms, uniform_share=1, traffic_share=0.001)
    _report_strangers(stage, "ramp")
    api.update("ramp", traffic_share=1)
    api.report_many("ramp", _at_rates(api.select_many("ramp", 400), a=1, b=1))
    _reweigh(stage, "ramp", a=1, b=9)
    api.report_many("ramp", _at_rates(api.select_many("ramp", 400), a=9, b=9))


def _reweigh(stage, name, **weights):
    arms = [{"name": arm, "weight": weight} for arm, weight in weights.items()]
    mask = {"paths": ["arms.weight"]}
    stage.api.call("UpdateExperiment", experiment={"name": name, "arms": arms}, update_mask=mask)


def _report_strangers(stage, name):
    reports = [{"experiment": name, "unit": f"stranger {n}", "reward": 1} for n in range(30)]
    responses(stage.api.call("Batch", rewards=reports).rewards)


def _play_bots(stage):
    """All that a faulty caller does: cancels on one arm, missing ids, and unmatched reports."""
    api = stage.api
    api.create("bots", uniform_share=1)
    decisions = api.select_many("bots", 600)
    unseen = [each.decision_id for each in decisions if each.arm == "b"][::2]
    cancels = [{"experiment": "bots", "decision_id": each} for each in unseen]
    responses(api.call("Batch", cancels=cancels).cancels)
    api.select_many("bots", 100, unit="undefined")
    _report_strangers(stage, "bots")


def _play_trimmed(stage):
    """Returns calls about its decisions, of which only bits and traces will be left."""
    api = stage.api
    api.create("trimmed", "abcd")
    paid, zero, cancelled, unseen, *_, pending = api.select_many("trimmed", 100)
    patient = api.select("trimmed", unit="patient")
    api.report_many("trimmed", [(paid, 1), (zero, 0)])
    assert api.cancel("trimmed", cancelled)
    return [
        _report("trimmed", "RECORDED", decisionId=pending.decision_id),
        _report("trimmed", "DUPLICATE", decisionId=pending.decision_id),
        _report("trimmed", "DUPLICATE", decisionId=paid.decision_id),
        _report("trimmed", "RECORDED", decisionId=zero.decision_id),
        _report("trimmed", "IGNORED", decisionId=cancelled.decision_id),
        _cancel("trimmed", True, decisionId=unseen.decision_id),
        _select("trimmed", patient, unit="patient"),
        _report("trimmed", "RECORDED", unit="patient"),
    ]


def _play_slow(stage):
    """`b` leads, but all that the control earns comes after a decision's first hour."""
    api = stage.api
    api.create("slow", uniform_share=1)
    sold = [each for each, value in _at_rates(api.select_many("slow", 1500), a=4, b=7) if value]
    api.report_many("slow", [(each, 1) for each in sold if each.arm == "b"])
    stage.let_pass(2 * _HOUR)
    api.report_many("slow", [(each, 1) for each in sold if each.arm == "a"])


# The next four last for days, side by side. Each yields one of its first decisions, and is then
# sent the number of every step.


def _play_shop(stage):
    """Revenue with metrics, for so long that its log is trimmed and its periods are folded."""
    api = stage.api
    api.create(
        "shop",
        [{"name": "a"}, {"name": "grün", "prior": {"pulls": 3, "mean": 20}}],
        description="Does a green button sell more?",
        policy=pb.POLICY_BAYES_UCB,
        reward_max=100,
        aggregation=pb.AGGREGATION_SUM,
        clip=True,
        metrics=[{"name": "refunds", "lower_is_better": True, "guardrail": True}],
        uniform_share=0.5,
        **_BRIEF,
    )
    first = _serve(stage, "shop", 4, 100)[0]
    api.update("shop", arms=[{"name": "grün", "payload": '{"size": 2}'}])
    while True:
        step = yield first
        decisions = _serve(stage, "shop", 8, 110)
        if step % 4 == 0:
            api.report_many("shop", [(each, 1) for each in decisions[:2]], metric="refunds")


def _play_guarded(stage):
    """A rule with a guardrail, over arms that are alike, and a month's window that stays open."""
    api = stage.api
    api.create(
        "guarded",
        policy=pb.POLICY_IMED,
        metrics=[{"name": "refunds", "lower_is_better": True, "guardrail": True}],
        uniform_share=0.5,
        auto_conclude={"confidence": 0.99, "tolerance": 0.01, "min_duration": {"seconds": _DAY}},
        reward_window={"seconds": 30 * _DAY},
    )
    patient, earlier = api.select("guarded", unit="patient"), []
    while True:
        if (yield patient) % 10 == 0:  # rewards come hours after their decisions
            api.report_many("guarded", zip(earlier, (1, 0, 0.5), strict=False))
            api.report_many("guarded", zip(earlier, (1, 0), strict=False), metric="refunds")
            earlier = api.select_many("guarded", 4)


def _play_towns(stage):
    """Segments that never fade, with too many values, and cells both settled and open."""
    api, window = stage.api, {"reward_window": {"seconds": 2 * _DAY}}
    api.create("towns", segment_by=["town"], uniform_share=0.8, **_BRIEF | window)
    for town in range(205):
        _serve(stage, "towns", 1, context={"town": f"town {town}"})
    for town in ("town 0", "town 204"):
        _serve(stage, "towns", 1500, context={"town": town})
    settler = api.select("towns", unit="settler", context={"town": "town 0"})
    while True:
        if (step := (yield settler)) == 50:
            _reweigh(stage, "towns", a=1, b=2)
        if step % 11 == 0:
            for town in ("town 0", "town 204"):
                _serve(stage, "towns", 3, context={"town": town})


def _play_catalogue(stage):
    """So many arms and so long a window that open buckets outlast an hour, few sets of exclusions
    are told apart, and a merge takes several steps. Upkeep falls behind on it."""
    arms = [str(number) for number in range(200)]
    window = {"seconds": 90 * _DAY}
    stage.api.create("catalogue", arms, uniform_share=1, reward_window=window)
    stage.hold_upkeep("catalogue")
    for arm in arms[:32]:  # each round of this has a bucket to itself
        selects = [{"experiment": "catalogue"}] * 5
        selects.append({"experiment": "catalogue", "exclude_arms": [arm]})
        first, *_ = responses(stage.api.call("Batch", selects=selects).selects)
        stage.api.report("catalogue", first, 1)
        time.sleep(0.3)
    while True:
        yield first
        _serve(stage, "catalogue", 1)


def _play_catalogue_of_late(stage):
    """A merge is left half done, and decisions whose cells have yet to move get news."""
    api, later = stage.api, stage.die_within_a_merge("catalogue")
    events = api.export("catalogue")
    rewarded = {each.reward.round for each in events}
    bucket = [each.decision for each in events if later <= each.decision.round < later + 6]
    pending = [each for each in bucket if each.round not in rewarded]
    pending.sort(key=lambda each: -int(each.arm))  # cells move in the order of their arms
    assert api.cancel("catalogue", pending[0])
    api.report("catalogue", pending[1], 1)


def _play_shop_of_late(stage):
    """Returns a unit's decision, which has several reports."""
    api = stage.api
    api.select("shop", unit="early")
    wait = {"name": "wait", "min": -1, "max": 9, "clip": True, "ignore_missing": True}
    api.update("shop", metrics=[wait | {"aggregation": pb.AGGREGATION_SUM}])
    ann = api.select("shop", unit="ann")
    for event_id, value in (("order-1", 30), ("order-2", 150)):
        api.report("shop", ann, value, event_id=event_id)
        api.report("shop", ann, value / 10, event_id=event_id, metric="wait")
    for unit in ("ann", "nobody"):
        api.call("ReportReward", experiment="shop", unit=unit, reward=1, metric="refunds")
    _serve(stage, "shop", 2, 100, exclude_arms=["a"])
    return ann


def _play_checkout(stage):
    """Tracked events, and people with several ids. `search` is concluded, and still listens.

    Returns calls.
    """
    api = stage.api
    metrics = [
        {"name": "refunded", "event": "refund", "max": 100, "per_reward": True},
        {"name": "stars", "max": 5},
    ]
    api.create("checkout", reward_event="order", reward_max=100, metrics=metrics)
    api.create("search", reward_event="order", unit_ttl={"seconds": 30 * _DAY})
    api.select("search", unit="kim's laptop")
    units = ("kim's laptop", "lee", "lee's phone", "max", "noa's phone", "pat")
    kim, lee, lees_phone, _, noa, _ = (api.select("checkout", unit=unit) for unit in units)

    for alias in ("kim's laptop", "kim's phone", "kim's tablet"):
        api.link("kim", alias, "checkout", "search")
    api.call("ConcludeExperiment", name="search", winner="a")
    api.track("kim's phone", "order", 30, event_id="kim 1")
    api.track("kim", "refund", 10, event_id="kim 1")
    api.track("lee's phone", "order", 5, event_id="lee 1")
    api.link("lee", "lee's phone", "checkout")  # both have a decision
    api.track("max", "refund", 8)  # which counts only once he has ordered
    for unit, alias in (
        ("noa", "noa's phone"),
        ("noa at work", "noa's desk"),
        ("noa", "noa's desk"),
    ):
        api.link(unit, alias, "checkout")  # the last joins two lists
    api.link("pat", "pat's phone", "checkout")
    assert api.forget("pat's phone") == ["checkout"]
    api.link("sam", "sam's phone")  # everywhere, and before any decision
    for decision, stars in ((kim, 0), (kim, 4), (noa, 0)):
        api.report("checkout", decision, stars, metric="stars")
    stage.let_pass(2 * _HOUR)
    api.track("kim's tablet", "order", 20, event_id="kim 2")

    kims_ids = ["kim", "kim's laptop", "kim's phone", "kim's tablet"]
    buyers = 1 + (lees_phone.arm == kim.arm)  # of Kim's arm
    refund = {"experiment": "checkout", "unit": "kim", "metric": "refunded", "reward": 5}
    return [
        *(_select("checkout", kim, unit=unit) for unit in kims_ids),
        _select("checkout", lee, unit="lee's phone"),
        _select("checkout", noa, unit="noa at work"),
        ("SelectArm", {"experiment": "checkout", "unit": "sam"}, {}),
        ("SelectArm", {"experiment": "checkout", "unit": "sam's phone"}, {"round": "7"}),
        _look_up("checkout", {"pat": 0, "pat's phone": 0, "noa's desk": noa.round}),
        ("ReportReward", refund, {"observations": "1", "mean": 15 / buyers}),
        _track("kim", "order", "kim 1", checkout="DUPLICATE", search="DUPLICATE"),
        _track("kim's laptop", "order", "kim 2", checkout="DUPLICATE", search="DUPLICATE"),
        _track("kim's phone", "order", "kim 3", checkout="RECORDED", search="RECORDED"),
        _track("kim", "refund", "kim 1", checkout="DUPLICATE"),
        _track("kim", "refund", "kim 2", checkout="RECORDED"),
        _track("lee", "order", "lee 1", checkout="DUPLICATE"),
        _track("max", "order", "max 1", checkout="RECORDED"),
        _track("pat", "order", "pat 1"),
        _report("checkout", "DUPLICATE", unit="kim", metric="stars"),
        _report("checkout", "RECORDED", unit="noa", metric="stars"),
        ("LinkUnits", {"unit": "noa's desk", "alias": "noa's watch"}, {}),
        _select("checkout", noa, unit="noa's watch"),
        ("ForgetUnit", {"unit": "kim's tablet"}, {"experiments": ["checkout", "search"]}),
        _look_up("checkout", dict.fromkeys(kims_ids, 0)),
    ]


def _play_launch(stage):
    """Half of the units enter, after a time when all did. Returns calls that find the same half."""
    api = stage.api
    api.create("launch", uniform_share=1)
    entered = {unit: api.select("launch", unit=unit) for unit in map("early {}".format, range(8))}
    api.update("launch", traffic_share=0.5)
    reasons = {}
    for unit in map("visitor {}".format, range(16)):
        reasons[unit] = pb.Reason.Name(api.select("launch", unit=unit).reason)
        api.forget(unit)  # so that only its hash can let it in again
    inside, outside = (
        next(unit for unit in reasons if reasons[unit] == f"REASON_{reason}")
        for reason in ("UNIFORM", "NOT_ENROLLED")
    )
    api.link(inside, outside, "launch")
    reasons[inside] = reasons[outside]  # since the alias decides
    return [
        *(_select("launch", decision, unit=unit) for unit, decision in entered.items()),
        *(
            ("SelectArm", {"experiment": "launch", "unit": unit}, {"reason": reason})
            for unit, reason in reasons.items()
        ),
    ]


def _play_veteran(stage):
    """An earlier release made it, with that release's defaults. Returns calls."""
    stage.inherit("2.json", "plain", "veteran")
    stage.api.update("veteran", description="From before the upgrade")
    _serve(stage, "veteran", 4)
    as_first_made = {"name": "veteran", "arms": [{"name": "a"}, {"name": "b"}]}
    kept = {"rewardWindow": "86400s", "logRetention": "86400s", "defaultsVersion": 1}
    return [
        ("CreateExperiment", {"experiment": as_first_made}, {"experiment": kept}),
        ("SelectArm", {"experiment": "veteran", "unit": "buyer"}, {"reason": "REASON_STICKY"}),
    ]


def _play_feed(stage):
    """Segments, a half-life and priors, with a checkpoint that holds the model's memory."""
    api = stage.api
    api.create(
        "feed",
        [{"name": "a", "prior": {"pulls": 2.5, "mean": 0.25}}, "b"],
        policy=pb.POLICY_TOP_TWO,
        segment_by=["device", "land"],
        half_life={"seconds": 2 * _HOUR},
        ignore_missing=True,
        uniform_share=0.5,
        **_BRIEF,
    )
    _serve(stage, "feed", 4, context={"device": "phone"})
    api.call("AddArm", name="feed", arm={"name": "c", "prior": {"pulls": 1, "mean": 0.5}})
    api.update("feed", uniform_share=0.9, half_life={"seconds": _HOUR})
    stage.let_pass(_MINUTE)
    _serve(stage, "feed", 140, context={"device": "phone", "land": "Öster, reich"})
    _serve(stage, "feed", 4, context={"device": "(other)"})
    for _ in range(2):
        stage.let_pass(_STEP)


def _play_feed_of_late(stage):
    """Returns a unit's decision, which has no report."""
    api = stage.api
    api.update("feed", uniform_share=0.25)
    _serve(stage, "feed", 16, context={"device": "tablet"})
    _serve(stage, "feed", 3, context={"device": "phone"}, exclude_arms=["b"])
    assert api.cancel("feed", api.select("feed", context={"device": "phone"}))
    return api.select("feed", unit="bob", context={"device": "tablet", "land": "de"})


def _play_banner(stage):
    """It is steered through every kind of model.

    Returns a decision that was cancelled.
    """
    api = stage.api
    api.create("banner", "abc", uniform_share=0.25)
    _serve(stage, "banner", 4)
    cancelled = api.select("banner")
    assert api.cancel("banner", cancelled)
    api.select("banner", unit="bot")
    assert api.cancel("banner", unit="bot")
    for settings in (
        {"alpha": 0.5, "half_life": {"seconds": _HOUR}},
        {"policy": pb.POLICY_TOP_TWO},
        {"policy": pb.POLICY_THOMPSON, "half_life": None},
    ):
        api.update("banner", **settings)
        _serve(stage, "banner", 12)
        stage.let_pass(_MINUTE)
    api.call("RetireArm", name="banner", arm="c")
    api.call("PauseExperiment", name="banner")
    api.call("ResumeExperiment", name="banner")
    return cancelled


def _play_scores(stage):
    """Unbounded rewards with no default, concluded."""
    stage.api.create("scores", sigma=2, ignore_missing=True)
    _serve(stage, "scores", 4, 10)
    stage.api.call("ConcludeExperiment", name="scores", winner="b")


def _play_plain(stage):
    """Every setting at its default. Returns the decisions of units that reported 1 and 0."""
    api = stage.api
    api.create("plain")
    _serve(stage, "plain", 6)
    buyer, looker, _ = (api.select("plain", unit=u) for u in ("buyer", "looker", "undecided"))
    returner = api.select("plain", unit="returner")
    api.report_many("plain", [(buyer, 1), (looker, 0), (returner, 0), (returner, 1)])
    return buyer, looker


def _play_paused(stage):
    """Concluded, reopened, with an arm brought back, and paused. Returns a pending decision."""
    api = stage.api
    rewards = {"reward_min": -1, "reward_max": 3, "default_reward": 0.5}
    api.create("paused", "abc", policy=pb.POLICY_KL_UCB, control="b", **rewards)
    _serve(stage, "paused", 5)
    api.call("RetireArm", name="paused", arm="c")
    api.call("ConcludeExperiment", name="paused", winner="a")
    api.call("ResumeExperiment", name="paused", reopen=True)
    api.call("AddArm", name="paused", arm={"name": "c"})
    pending = api.select("paused")
    api.call("PauseExperiment", name="paused")
    return pending


def _play_chat_outage(stage):
    """The chat has been told of changes, warnings and a winner. It takes no more, so messages wait,
    some of them about an experiment that is gone."""
    api = stage.api
    api.create("told", uniform_share=1)
    api.report_many("told", _at_rates(api.select_many("told", 60), a=0, b=10))
    api.create("gone")
    stage.chat.wait_for("has a winner", "told")
    stage.chat.wait_for("created", "gone")
    stage.break_webhook()
    api.call("PauseExperiment", name="gone")
    api.call("DeleteExperiment", name="gone")
    stage.wait_until_unsent("gone was deleted")


def _play_last_minute(stage):
    """Leaves each kind of entry in `requests`. Returns calls that were answered, and later ones."""
    api, selects = stage.api, [{"experiment": "feed", "context": {"land": "de"}}] * 2
    requests = [
        ("SelectArm", {"experiment": "banner", "requestId": "unseen"}),
        ("SelectArm", {"experiment": "banner", "requestId": "once", "unit": "eve"}),
        ("SelectArm", {"experiment": "feed", "requestId": "once", "excludeArms": ["a"]}),
        ("Batch", {"requestId": "batch", "selects": selects}),
    ]
    answers = [stage.call(*request) for request in requests]
    out_of_range = [{"experiment": "feed", "unit": "bob", "reward": 7}]
    api.call("Batch", request_id="first item refused", rewards=out_of_range, selects=selects)
    held_twice, unseen = api.select("banner", unit="eve"), answers[0]["decisionId"]
    assert api.cancel("banner", request_id="unseen")
    assert not api.cancel("banner", request_id="on its way")
    answered = [(*request, answer) for request, answer in zip(requests, answers, strict=True)]
    return answered, [
        ("SelectArm", {"experiment": "banner", "unit": "dan", "requestId": "on its way"}, {}),
        _report("banner", "IGNORED", unit="dan"),
        _report("banner", "IGNORED", decisionId=unseen),
        _select("banner", held_twice, unit="eve"),
    ]


def _select(name, decision, **fields):
    sticky = {"decisionId": decision.decision_id, "reason": "REASON_STICKY"}
    return "SelectArm", {"experiment": name, **fields}, sticky


def _report(name, outcome, **fields):
    request = {"experiment": name, "reward": 1, **fields}
    return "ReportReward", request, {"outcome": f"OUTCOME_{outcome}"}


def _track(unit, event, event_id, **outcomes):
    reports = [
        {"experiment": name, "outcome": f"OUTCOME_{each}"} for name, each in outcomes.items()
    ]
    request = {"unit": unit, "event": event, "eventId": event_id}
    return "Track", request, {"reports": reports or None}


def _look_up(name, rounds):
    request = {"name": name, "units": list(rounds)}
    return "LookUpUnits", request, {"rounds": list(map(str, rounds.values()))}


def _cancel(name, is_cancelled, **fields):
    return "CancelDecision", {"experiment": name, **fields}, {"cancelled": is_cancelled or None}
