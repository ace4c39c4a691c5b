"""The traffic that record_format.py records. It uses all that the newest format can store."""

import random
from datetime import UTC, datetime

from banditd.v1 import banditd_pb2 as pb

NAMES = ("shop", "feed", "banner", "scores")
START = int(datetime(2026, 1, 1, tzinfo=UTC).timestamp())

_MINUTE, _HOUR, _YEAR = 60, 3600, 365 * 86_400
# With these, no window closes and no log is due for trimming within minutes of the end.
_STEP = 50 * _MINUTE
_BRIEF = {"reward_window": {"seconds": _HOUR}, "log_retention": {"seconds": 20 * _MINUTE}}
_STEPS_TO_FOLD = 100  # each makes a bucket, and folding starts at the 97th

_random = random.Random(2)


def play(stage):
    """Returns calls that build on what it left, each with what its answer must hold."""
    long_ago = _play_shop(stage)
    _play_feed(stage)
    ann, bob = _play_shop_of_late(stage), _play_feed_of_late(stage)
    cancelled = _play_banner(stage)
    _play_scores(stage)
    stage.let_pass(_MINUTE)
    rule = {"basis": pb.WINNER_BASIS_ADAPTIVE, "min_duration": {"seconds": 10 * _YEAR}}
    stage.api.update("shop", auto_conclude=rule)
    return [
        *_play_last_minute(stage),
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


def _play_shop(stage):
    """Revenue with metrics, for so long that its log is trimmed and its periods are folded.

    Returns its first decision.
    """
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
    for step in range(_STEPS_TO_FOLD):
        decisions = _serve(stage, "shop", 8, 110)
        if step % 4 == 0:
            api.report_many("shop", [(each, 1) for each in decisions[:2]], metric="refunds")
        stage.let_pass(_STEP)
    for metric in ("", "refunds"):
        api.report("shop", first, 1, metric=metric)  # late
    return first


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
    _serve(stage, "feed", 4, context={"device": "tablet"})
    _serve(stage, "feed", 3, context={"device": "phone"}, exclude_arms=["b"])
    assert api.cancel("feed", api.select("feed", context={"device": "phone"}))
    return api.select("feed", unit="bob", context={"device": "tablet", "land": "de"})


def _play_banner(stage):
    """It starts in format 1, and is then steered through every kind of model.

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
        _serve(stage, "banner", 3)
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


def _play_last_minute(stage):
    """Leaves each kind of entry in `requests`. Returns the calls that show them to be there."""
    api, selects = stage.api, [{"experiment": "feed", "context": {"land": "de"}}] * 2
    requests = [
        ("SelectArm", {"experiment": "banner", "requestId": "unseen"}),
        ("SelectArm", {"experiment": "banner", "requestId": "once", "unit": "eve"}),
        ("SelectArm", {"experiment": "feed", "requestId": "once", "excludeArms": ["a"]}),
        ("Batch", {"requestId": "batch", "selects": selects}),
    ]
    repeats = [(method, asked, stage.call(method, asked)) for method, asked in requests]
    out_of_range = [{"experiment": "feed", "unit": "bob", "reward": 7}]
    api.call("Batch", request_id="first item refused", rewards=out_of_range, selects=selects)
    held_twice, unseen = api.select("banner", unit="eve"), repeats[0][2]["decisionId"]
    assert api.cancel("banner", request_id="unseen")
    assert not api.cancel("banner", request_id="on its way")
    return [
        *repeats,
        ("SelectArm", {"experiment": "banner", "unit": "dan", "requestId": "on its way"}, {}),
        _report("banner", "IGNORED", unit="dan"),
        _report("banner", "IGNORED", decisionId=unseen),
        _cancel("banner", False, requestId="once"),
        _select("banner", held_twice, unit="eve"),
        _cancel("feed", True, requestId="batch"),
        _cancel("feed", True, requestId="first item refused"),
    ]


def _select(name, decision, **fields):
    sticky = {"decisionId": decision.decision_id, "reason": "REASON_STICKY"}
    return "SelectArm", {"experiment": name, **fields}, sticky


def _report(name, outcome, **fields):
    request = {"experiment": name, "reward": 1, **fields}
    return "ReportReward", request, {"outcome": f"OUTCOME_{outcome}"}


def _cancel(name, is_cancelled, **fields):
    return "CancelDecision", {"experiment": name, **fields}, {"cancelled": is_cancelled or None}
