from collections import deque
from dataclasses import replace

import numpy as np
import pytest

from banditd.v1 import banditd_pb2 as pb
from banditd_service.cli.replay import Verified
from banditd_service.domain.errors import FormatTooNew
from banditd_service.domain.history import Tallies
from banditd_service.domain.memory import PRIOR
from banditd_service.stats import handover, policies
from banditd_service.stats.model import Model, Occasion
from banditd_service.stats.policies import POLICIES
from banditd_service.stats.verification import Mismatch
from tests.stats.replaying import ArmCounts, counts, replayed
from tests.stats.snapshots import experiment

REWARDS = {"reward_min": -1, "reward_max": 3, "default_reward": 0.25}
DEFAULT_SQUARE = (1.25 / 4) ** 2
INDEX_POLICIES = [policy for policy in POLICIES.values() if not policy.is_random]


class Log:
    """A bandit that decides one round at a time, with rewards seven rounds late.

    Unless it `draws` among near ties it gives the best arm, as in a log of storage format 1 or 2.
    """

    def __init__(self, policy, arms=3, draws=False, **settings):
        self.draws = draws
        self.experiment = experiment(arms + 1, policy=policy, **REWARDS, **settings)
        self.rng = np.random.default_rng(1)
        self.arms = [ArmCounts(f"a{arm}") for arm in range(arms)]
        self.rounds, self.waiting = 0, deque()
        self.squares = 0.0  # of the scaled rewards
        self.trim()

    @property
    def counts(self):
        model = handover.steering_of(self.experiment) | handover.packed(self.model.memory, [])
        return self.rounds, list(self.arms), handover.write(model)

    @property
    def model(self):
        counts = np.array([(arm.pulls, arm.observations, arm.reward_sum) for arm in self.arms]).T
        model = Model(self.experiment, Tallies(*counts[:, None]))
        model.memory.squares[:] = self.squares
        if self.experiment.fades:  # no time passes here
            model.memory.arms[0, :PRIOR, : len(self.arms)] = counts
        return model

    def trim(self):
        self.checkpoint, self.events = self.counts, []

    def play(self, rounds, uniform_share=0.0):
        for _ in range(rounds):
            uniform = self.rng.random() < uniform_share
            index, lot = self.choose_next(uniform), ()
            if self.draws and not uniform:
                ties = self.near_ties()
                index, lot = self.rng.choice(ties), (1 / len(ties),)
            self.rounds += 1
            self.squares += DEFAULT_SQUARE
            arm = self.arms[index]
            self.arms[index] = replace(arm, pulls=arm.pulls + 1)
            self.events.append(("uniform" if uniform else "policy", self.rounds, arm.name, *lot))
            self.waiting.append((self.rounds, index))
            if len(self.waiting) > 7:
                self.reward(*self.waiting.popleft())
        return self

    def choose_next(self, uniform=False):
        active = np.array([not arm.retired for arm in self.arms])
        if uniform:
            return self.rng.choice(np.flatnonzero(active))
        of, view = self.experiment, self.model.view(self.rounds + 1, active, Occasion(0))
        return int(policies.choose(of.policy, view, of.parameters, self.rng)[0])

    def near_ties(self):
        """The best first."""
        active, best = np.array([not arm.retired for arm in self.arms]), self.choose_next()
        of, view = self.experiment, self.model.view(self.rounds + 1, active, Occasion(0))
        (scores,) = policies.score(of.policy, view, of.parameters)
        bar = policies.bars(of.policy, view, of.parameters, np.array([[best]])).score.item()
        near = [arm for arm in np.argsort(-scores, kind="stable") if scores[arm] > bar]
        return [best] if np.isinf(scores[best]) else list(dict.fromkeys([best, *near]))[:16]

    def play_until_a_lot_is_due(self):
        while not 1 < len(ties := self.near_ties()) < len(self.arms):
            self.play(1)
            assert self.rounds < 2000
        return ties

    def reward(self, round, index):
        arm, value = self.arms[index], self.rng.uniform(-1, 3 - index % 4 / 2)
        self.arms[index] = replace(
            arm, observations=arm.observations + 1, reward_sum=arm.reward_sum + value
        )
        self.squares += ((value + 1) / 4) ** 2 - DEFAULT_SQUARE
        self.events.append(("reward", round, arm.name, value))

    def set_retired(self, index, retired):
        if index == len(self.arms):
            self.arms.append(ArmCounts(f"a{index}"))
        self.arms[index] = replace(self.arms[index], retired=retired)
        self.events.append(("arm_retired" if retired else "arm_added", f"a{index}"))

    def find(self, kind, round):
        return next(i for i, event in enumerate(self.events) if event[:2] == (kind, round))

    def verify(self):
        start, end = counts("checkpoint", *self.checkpoint), counts("totals", *self.counts)
        return replayed(self.experiment, [start, *(message(*each) for each in self.events), end])

    def assert_fails(self, round, problem):
        with pytest.raises(Mismatch, match=problem) as caught:
            self.verify()
        assert caught.value.round == round


def message(kind, *values):
    if kind in ("policy", "uniform"):
        fields = dict(zip(("round", "arm", "propensity"), [*values, 1], strict=False))
        return pb.LogEvent(decision=fields | {"reason": f"REASON_{kind.upper()}"})
    if kind == "reward":
        return pb.LogEvent(reward=dict(zip(("round", "arm", "reward"), values, strict=True)))
    return pb.LogEvent(change={"kind": f"CHANGE_KIND_{kind.upper()}", "arm": "".join(values)})


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr("banditd_service.stats.verification._CHUNK_CELLS", 100)
    monkeypatch.setattr("banditd_service.stats.verification._LEAST_CHUNK", 8)


@pytest.fixture
def log():
    return Log(POLICIES["ucb1"]).play(120)


@pytest.mark.parametrize("policy", POLICIES.values(), ids=str)
def test_a_trimmed_log_with_arm_changes_and_a_pause_passes(policy):
    log = Log(policy).play(50)
    log.trim()
    log.play(100, uniform_share=0.2)
    log.set_retired(3, False)
    log.set_retired(0, True)
    log.play(100)
    log.events += [("paused",), ("resumed",)]
    log.set_retired(0, False)
    log.play(50).events.append(("concluded",))

    by_policy = sum(event[0] == "policy" for event in log.events)
    recomputed = 1 if policy is POLICIES["thompson"] else by_policy
    assert log.verify() == Verified(51, 300, 250, recomputed, 250)


def test_an_empty_log_passes():
    assert Log(POLICIES["imed"]).verify() == Verified(1, 0, 0, 0, 0)


@pytest.mark.parametrize("policy", [POLICIES["ucb1"], POLICIES["kl_ucb"], POLICIES["imed"]])
def test_an_altered_decision_is_named_before_what_follows_from_it(policy):
    log = Log(policy).play(120)
    place = log.find("policy", 80)
    due = log.events[place][2]
    log.events[place] = ("policy", 80, "a1" if due == "a0" else "a0")
    log.assert_fails(80, f"the policy chooses '{due}', whose score is better")


@pytest.mark.parametrize("arms", [4, 40])
@pytest.mark.parametrize("policy", INDEX_POLICIES, ids=str)
def test_a_draw_may_give_any_near_tie_and_no_other_arm(policy, arms):
    log = Log(policy, arms, draws=True).play(150)
    assert log.verify().recomputed == 150
    ties = log.play_until_a_lot_is_due()
    log.trim()
    before, log.rounds = list(log.arms), log.rounds + 1
    log.squares += DEFAULT_SQUARE
    for index, arm in enumerate(before):
        log.arms = [replace(each, pulls=each.pulls + (each is arm)) for each in before]
        log.events = [("policy", log.rounds, arm.name, 1 / len(ties))]
        if index in ties:
            assert log.verify().recomputed == 1
        else:
            log.assert_fails(log.rounds, "the near ties")


@pytest.mark.parametrize("error", ["one more", "certain", "no lot's"])
@pytest.mark.parametrize("policy", INDEX_POLICIES, ids=str)
def test_a_draws_propensity_must_be_one_over_the_near_ties(policy, error):
    log = Log(policy, 4, draws=True).play(150)
    ties = log.play_until_a_lot_is_due()
    stated = {"one more": 1 / (len(ties) + 1), "certain": 1, "no lot's": 1.1 / len(ties)}[error]
    log.events.append(("policy", log.rounds + 1, f"a{ties[0]}", stated))
    log.assert_fails(log.rounds + 1, f"a propensity of {1 / len(ties):.6g}, not {stated:.6g}")


@pytest.mark.parametrize("policy", INDEX_POLICIES, ids=str)
def test_a_log_that_began_before_there_were_draws_passes(policy):
    log = Log(policy, 4).play(100)
    log.play_until_a_lot_is_due()
    log.play(1).draws = True
    assert log.play(100).verify().recomputed == log.rounds


def test_no_draw_passes_once_every_reward_is_in():
    log = Log(POLICIES["ucb1"])
    log.checkpoint = 20, [ArmCounts(name, False, 10, 10, 5) for name in "ab"]
    log.events = [("policy", 21, "a", 0.5)]
    log.assert_fails(21, "a propensity of 1, not 0.5")


def test_top_two_may_give_the_leader_or_the_challenger_and_no_other_arm():
    log = Log(POLICIES["top_two"], arms=40).play(300)
    log.trim()
    two = {f"a{log.choose_next()}" for _ in range(30)}
    log.play(1)
    assert (len(two), log.verify().recomputed) == (2, 1)
    for other in {arm.name for arm in log.arms} - two:
        log.events[0] = ("policy", 301, other)
        log.assert_fails(301, r"chooses 'a\d+' or 'a\d+', the leader or the challenger")


@pytest.mark.parametrize(
    ("half_life_ms", "lead", "allowed"),
    [(1000, 1e-12, "a0 a1 a2"), (1000, 1e-3, "a1 a2"), (None, 1e-12, "a1 a2")],
)
def test_top_two_may_take_either_leader_if_fading_rounds_them_apart(half_life_ms, lead, allowed):
    log = Log(POLICIES["top_two"], arms=4, half_life_ms=half_life_ms)
    counts = (100, 30.0), (100, 30.0 + lead), (10, 2.9), (100, -50.0)
    start = [
        ArmCounts(f"a{arm}", pulls=n, observations=n, reward_sum=total)
        for arm, (n, total) in enumerate(counts)
    ]
    log.arms, log.rounds, log.squares = start, 310, 60.0
    log.trim()
    log.rounds, log.squares = 311, 60.0 + DEFAULT_SQUARE
    for arm in start:
        log.arms = [replace(each, pulls=each.pulls + (each is arm)) for each in start]
        log.events = [("policy", 311, arm.name)]
        if arm.name in allowed.split():
            assert log.verify().recomputed == 1
        else:
            log.assert_fails(311, "the leader or the challenger")


def test_a_model_that_the_log_does_not_lead_to_is_caught():
    log = Log(POLICIES["top_two"]).play(50)
    log.squares += 1e-3
    log.assert_fails(50, "another model")


@pytest.mark.parametrize("policy", [POLICIES["ucb1"], POLICIES["kl_ucb"], POLICIES["imed"]])
def test_the_runner_up_is_caught_among_many_arms_that_stand_idle(policy):
    log = Log(policy, arms=60).play(200)
    for _ in range(15):
        log.trim()
        log.play(20)
        due = log.choose_next()
        log.arms[due] = replace(log.arms[due], retired=True)
        runner_up = log.choose_next()
        log.arms[due] = replace(log.arms[due], retired=False)
        assert log.verify().recomputed == 20
        log.events.append(("policy", log.rounds + 1, f"a{runner_up}"))
        log.assert_fails(log.rounds + 1, f"chooses 'a{due}'")


@pytest.mark.parametrize("policy", POLICIES.values(), ids=str)
@pytest.mark.parametrize(("given", "problem"), [("a0", "untried"), ("a2", "comes first")])
def test_the_earliest_untried_arm_must_go_first(policy, given, problem):
    log = Log(policy).play(3)
    log.events[1] = ("policy", 2, given)
    log.assert_fails(2, f"chooses 'a1', which .*{'untried' if policy.needs_spread else problem}")


@pytest.mark.parametrize(("lead", "passes"), [(0, False), (1e-9, True), (1e-6, False)])
def test_a_near_tie_may_go_either_way_but_an_exact_one_may_not(lead, passes):
    log = Log(POLICIES["ucb1"])
    log.checkpoint = 20, [ArmCounts("a", False, 10, 10, 5 + lead), ArmCounts("b", False, 10, 10, 5)]
    log.events = [("policy", 21, "b")]
    log.rounds, log.arms = 21, [log.checkpoint[1][0], ArmCounts("b", False, 11, 10, 5)]
    if passes:
        assert log.verify().recomputed == 1
    else:
        log.assert_fails(21, "chooses 'a'")


def test_a_gap_is_found(log):
    del log.events[log.find("policy", 60)]
    log.assert_fails(60, "missing")


@pytest.mark.parametrize(
    ("event", "round", "problem"),
    [
        (("uniform", 59, "a0"), 60, "round 59 in its place"),
        (("uniform", 60, "ghost"), 60, "not an active arm"),
        (("paused",), 60, "while the experiment was paused"),
        (("concluded",), 60, "while the experiment was concluded"),
        (("reward", 1, "a0", 1.0), 1, "rewarded twice"),
        (("reward", 59, "ghost", 1.0), 59, "its reward went to 'ghost'"),
        (("reward", 60, "a0", 1.0), 60, "no decision"),
        (("reward", 59, "a0", float("nan")), 59, "outside the range"),
        (("arm_retired", "ghost"), 59, "no arm"),
    ],
)
def test_an_impossible_event_is_found(log, event, round, problem):
    log.events.insert(log.find("policy", 60), event)
    log.assert_fails(round, problem)


def test_a_decision_on_a_retired_arm_is_found(log):
    place = log.find("policy", 60)
    log.events.insert(place, ("arm_retired", log.events[place][2]))
    log.assert_fails(60, "not an active arm")


def test_a_decision_before_the_checkpoint_takes_one_reward(log):
    log.trim()
    log.play(3)
    log.events.append(log.events[log.find("reward", 114)])
    log.assert_fails(114, "rewarded twice")


def test_an_arm_takes_no_more_early_rewards_than_it_had_pending():
    log = Log(POLICIES["ucb1"]).play(2)
    log.trim()
    log.events.append(("reward", 1, "a2", 1.0))
    log.assert_fails(1, "no pull awaiting")


def test_totals_that_differ_by_one_bit_are_found(log):
    log.arms[1] = replace(log.arms[1], reward_sum=np.nextafter(log.arms[1].reward_sum, np.inf))
    log.assert_fails(120, "'a1' reward_sum")


def test_a_log_that_ends_early_is_found(log):
    del log.events[log.find("policy", 119) :]
    log.assert_fails(119, "118 rounds, the totals 120")


def test_an_arm_that_the_log_never_added_is_found(log):
    log.arms.append(ArmCounts("new"))
    log.assert_fails(120, "3 arms, the totals 4")


def test_an_arm_that_the_experiment_never_had_is_found(log):
    log.events += [("arm_added", "a3"), ("arm_added", "ghost")]
    log.assert_fails(120, "'ghost' was added, which is no arm")


def test_an_event_of_a_later_release_is_not_passed_over(log):
    start, end = (counts(kind, *log.checkpoint) for kind in ("checkpoint", "totals"))
    with pytest.raises(FormatTooNew):
        replayed(log.experiment, [start, pb.LogEvent(change={"kind": 99}), end])


def test_a_checkpoint_must_add_up(log):
    log.checkpoint = 5, log.checkpoint[1]
    log.assert_fails(5, "add up to 0")
