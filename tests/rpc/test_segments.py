"""Learning by context, and what the audit says of it."""

import pytest

from banditd.v1 import banditd_pb2 as pb
from tests.support.api import refused
from tests.support.server import Server, in_process, verified
from tests.support.visitors import Visitors
from tests.support.waiting import wait_for

INVALID = "INVALID_ARGUMENT"
BY_DEVICE = {"segment_by": ["device"]}
CONTEXTS = [{"device": d, "country": c} for d in ("phone", "desktop") for c in ("de", "fr", "uk")]
BEST = {"phone": "a", "desktop": "b"}


@pytest.fixture(scope="module")
def server(shared_redis):
    with Server(shared_redis.url, "--key-prefix", "segments") as own:  # for draws that repeat
        yield own


def suits(context, arm, rng):
    return rng.random() < (0.6 if BEST[context["device"]] == arm else 0.2)


def pulls_by_value(api, name):
    return {each.value: each.pulls for each in api.audit(name).segments}


def segment(audit, value):
    return next(each for each in audit.segments if each.value == value)


@pytest.mark.parametrize("policy", ["UCB1", "KL_UCB", "IMED", "THOMPSON", "BAYES_UCB"])
def test_each_device_gets_its_own_arm_also_in_a_country_never_seen(api, name, policy):
    api.create(name, "abc", policy=f"POLICY_{policy}", segment_by=["device", "country"])
    Visitors(api, name, CONTEXTS, suits).come(3000, at_once=50)

    abroad = [{"device": device, "country": "jp"} for device in BEST]
    given = Visitors(api, name, abroad, suits).come(400, at_once=10)
    assert sum(given[device, "jp", arm] for device, arm in BEST.items()) > 0.6 * 400
    audit = api.audit(name)
    assert {device: segment(audit, device).favourite for device in BEST} == BEST


def test_the_audit_shows_what_personalising_gained_and_advises_against_concluding(server, name):
    api = server.api
    api.create(name, policy="POLICY_BAYES_UCB", segment_by=["device", "country"], uniform_share=0.3)
    visitors = Visitors(api, name, CONTEXTS, suits)
    given = visitors.come(8000)
    audit = api.audit(name, include_timeline=True)

    decided = [e.decision for e in api.export(name) if e.HasField("decision")]
    rewards = {e.reward.round: e.reward.reward for e in api.export(name) if e.HasField("reward")}
    uniform = [each for each in decided if each.reason == pb.REASON_UNIFORM]

    def mean(arms="ab", device=None):
        own = [d for d in uniform if d.arm in arms and device in (None, d.context["device"])]
        return sum(rewards[each.round] for each in own) / len(own)

    assert audit.gain.estimate == pytest.approx(visitors.earned - 8000 * mean())
    assert audit.regret.estimate == pytest.approx(8000 * max(map(mean, "ab")) - visitors.earned)
    assert audit.timeline[-1].regret == audit.regret
    assert [arm.estimate for arm in audit.arms] == pytest.approx([mean("a"), mean("b")])
    assert audit.regret.upper < 0 < audit.gain.lower
    assert "Do not conclude: personalising has earned" in audit.verdict
    assert (audit.winner, list(audit.warnings)) == ("", [])

    control, other = segment(audit, "desktop").arms
    assert not control.HasField("lift")
    assert other.lift.estimate == pytest.approx(mean("b", "desktop") / mean("a", "desktop") - 1)
    assert 0 < other.lift.lower < 2 < other.lift.upper
    assert other.pulls == sum(
        n for (device, _, arm), n in given.items() if BEST[device] == arm == "b"
    )
    assert segment(audit, "phone").arms[1].difference.upper < 0
    assert segment(audit, "fr").arms[1].lift.lower < 0 < segment(audit, "fr").arms[1].lift.upper
    assert "b (favourite)" in in_process(server, "audit", name)


def test_with_a_share_of_1_it_is_an_ab_test_that_names_where_its_winner_trails(api, name):
    api.create(name, uniform_share=1, **BY_DEVICE)
    Visitors(api, name, [{"device": "desktop"}] * 3 + [{"device": "phone"}], suits).come(3000)
    audit = api.audit(name)
    assert (audit.winner, audit.winner_basis) == ("b", pb.WINNER_BASIS_RANDOMIZED)
    assert "But where device is 'phone', it trails the control." in audit.verdict
    assert [each.value for each in audit.segments] == ["desktop", "phone"]


@pytest.mark.parametrize("arms", ["ab", "cab"])
def test_an_ab_tests_winner_may_trail_an_arm_that_is_then_not_called_harmful(api, name, arms):
    api.create(name, arms, uniform_share=1, **BY_DEVICE)
    Visitors(api, name, [{"device": "phone"}] * 3 + [{"device": "desktop"}], suits).come(4000)
    audit = api.audit(name)
    assert (audit.winner, list(audit.warnings)) == ("a", [])
    assert "But where device is 'desktop', it trails 'b'." in audit.verdict


def test_a_level_that_moves_as_the_uniform_share_changes_is_no_gain(api, name):
    def come(count, rate):
        Visitors(api, name, CONTEXTS, lambda context, arm, rng: rng.random() < rate).come(count)

    api.create(name, policy="POLICY_BAYES_UCB", uniform_share=1, **BY_DEVICE)
    come(2000, 0.1)
    api.update(name, uniform_share=0.1)
    come(3000, 0.5)
    audit = api.audit(name, include_timeline=True)
    assert audit.gain.lower < 0 < audit.gain.upper
    assert audit.regret.lower < 0 < audit.regret.upper
    assert audit.timeline[-1].regret == audit.regret
    assert "only the 3,000 decisions since the uniform share last changed" in audit.bounds.note
    api.update(name, uniform_share=0.2)
    assert api.audit(name, include_timeline=True).gain == pb.Estimate()


def test_a_misspelt_attribute_is_named_and_luck_is_not_taken_for_personalising(api, name):
    api.create(name, policy="POLICY_BAYES_UCB", uniform_share=0.1, **BY_DEVICE)
    # Neither the first nor the uniform decisions are as lucky as the rest will be.
    for rate in 0.2, 0.8:
        decisions = api.select_many(name, 300, context={"Device": "phone"})
        luck = [0.2 if each.reason == pb.REASON_UNIFORM else rate for each in decisions]
        api.report_many(name, zip(decisions, luck, strict=True))
    audit = api.audit(name)
    assert audit.regret.estimate < 0 < audit.regret.upper
    assert "No selection has had the attribute 'device'" in audit.verdict


def test_a_handful_of_decisions_says_nothing_for_personalising(api, name):
    api.create(name, **BY_DEVICE)
    for device, arm in BEST.items():
        decisions = api.select_many(name, 10, context={"device": device})
        by_policy = [each for each in decisions if each.reason != pb.REASON_UNIFORM]
        api.report_many(name, [(each, each.arm == arm) for each in by_policy])
    assert "personalising" not in api.audit(name).verdict


def test_an_arm_that_is_worse_overall_is_not_called_harmful_while_a_segment_needs_it(api, name):
    # At this share personalising clearly earns less than 'a' alone. At 0.5 they would tie.
    api.create(name, policy="POLICY_BAYES_UCB", uniform_share=0.8, **BY_DEVICE)
    Visitors(api, name, [{"device": "phone"}] * 3 + [{"device": "desktop"}], suits).come(4000)
    audit = api.audit(name)
    assert (audit.winner, list(audit.warnings)) == ("a", [])
    assert "Keep it running: where device is 'desktop', the policy prefers 'b'" in audit.verdict


def test_a_segments_lift_waits_for_rewards_that_may_still_come(api, name):
    api.create(name, uniform_share=1, reward_window={"seconds": 1}, **BY_DEVICE)
    decisions = api.select_many(name, 600, context={"device": "phone"})
    api.report_many(name, [(each, 1) for each in decisions[::2] if each.arm == "b"])

    def difference(**options):
        return api.audit(name, **options).segments[0].arms[1].difference

    early, counted = difference(include_pending=True), difference()
    assert early.lower > 0
    assert not counted.ByteSize() or api.audit(name).arms[0].pending == 0
    wait_for(lambda: difference() == early, "the slot to settle")


def test_the_breakdown_starts_afresh_when_an_arm_is_added_but_keeps_its_pulls(api, name):
    api.create(name, uniform_share=1, **BY_DEVICE)
    Visitors(api, name, [{"device": "phone"}], suits).come(400)
    late = api.select_many(name, 200, context={"device": "phone"})
    assert api.audit(name, include_pending=True).segments[0].arms[1].HasField("difference")
    api.call("AddArm", name=name, arm={"name": "c"})
    api.report_many(name, [(each, each.round % 2) for each in late])
    (phone,) = api.audit(name, include_pending=True).segments
    assert (phone.pulls, [arm.HasField("difference") for arm in phone.arms]) == (600, [False] * 3)


def test_the_context_counts_as_it_was_at_the_decision(server, name):
    api = server.api
    api.create(name, **BY_DEVICE)
    first = api.select(name, unit="ann", context={"device": "phone", "unread": "x" * 5000})
    again = api.select(name, unit="ann", context={"device": "desktop"})
    assert (again.reason, again.decision_id) == (pb.REASON_STICKY, first.decision_id)
    api.call("ReportReward", experiment=name, unit="ann", reward=1)
    assert api.cancel(name, api.select(name, context={"device": "bot"}))
    api.select(name, context={"device": "preview"}, force_arm="a")
    api.select(name)

    assert pulls_by_value(api, name) == {"phone": 1, "": 1}
    decision, reward = (each for each in api.export(name)[2:4])
    assert decision.decision.decision_id == first.decision_id
    assert decision.decision.context == reward.reward.context == {"device": "phone"}
    assert reward.reward.decision_time == decision.time
    assert verified(server, name)["cancelled"] == 1


def test_a_request_id_goes_with_its_context(api, name):
    api.create(name, **BY_DEVICE)
    first = api.select(name, request_id="r", context={"device": "phone", "time": "1"})
    assert api.select(name, request_id="r", context={"device": "phone", "time": "2"}) == first
    with refused(INVALID, "request_id"):
        api.select(name, request_id="r", context={"device": "desktop"})
    assert api.cancel(name, request_id="r")
    assert pulls_by_value(api, name) == {}


def test_values_after_the_200th_share_one_with_a_warning(server, shared_redis, name):
    api = server.api
    api.create(name, **BY_DEVICE)

    def come(numbers):
        selects = [{"experiment": name, "context": {"device": f"id-{n}"}} for n in numbers]
        api.call("Batch", selects=selects)
        return [warning.kind for warning in api.audit(name).warnings]

    assert come(range(200)) == []
    assert come([*range(200, 500), 7]) == [pb.WARNING_KIND_TOO_MANY_VALUES]
    api.select_many(name, 3)
    shown = pulls_by_value(api, name)
    assert (len(shown), list(shown.items())[:3]) == (20, [("(other)", 300), ("", 3), ("id-7", 2)])
    assert shared_redis.client.hlen(f"segments:{{{name}}}:values") == 202
    assert verified(server, name)["decisions"] == 504


def test_an_experiment_without_segments_reads_no_context(api, name):
    api.create(name)
    assert api.select(name, context={"device": "x" * 1000}).round == 1
    assert (list(api.audit(name).segments), api.export(name)[2].decision.context) == ([], {})


def test_a_value_that_is_too_long_fails_alone(api, name):
    api.create(name, **BY_DEVICE)
    selects = [{"experiment": name, "context": {"device": "é" * n}} for n in (129, 128)]
    long, fits = api.call("Batch", selects=selects).selects
    assert "context['device'] has 258 bytes" in long.error.message
    assert api.report(name, fits.response, 1).outcome == pb.OUTCOME_RECORDED


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"segment_by": list("abcdefghi")}, "at most 8"),
        ({"segment_by": ["a", "a"]}, "twice"),
        ({"segment_by": ["device, country"]}, "segment_by[0]"),
        ({"arms": list(map(str, range(101)))}, "at most 100"),
        ({"sigma": 1, "default_reward": 0}, "needs a range"),
        ({"auto_conclude": {}, "uniform_share": 0.5}, "uniform_share to 1"),
    ],
)
def test_a_definition_that_cannot_work_is_refused(api, name, settings, words):
    with refused(INVALID, words):
        api.create(name, **BY_DEVICE | settings)


def test_a_uniform_share_of_0_is_read_as_a_twentieth(api, name):
    assert api.create(name, **BY_DEVICE).uniform_share == 0.05
    assert api.update(name, uniform_share=1, auto_conclude={}).uniform_share == 1
    assert api.update(name, uniform_share=0, auto_conclude=None).uniform_share == 0.05
    with refused(INVALID, "cannot be updated"):
        api.update(name, segment_by=["country"])
