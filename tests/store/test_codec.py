"""Definitions to and from their stored JSON, with no server."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from banditd_service.domain import errors, lifecycle
from banditd_service.domain.definition import define
from banditd_service.domain.experiment import Arm, AutoConclude, Metric, Prior
from banditd_service.stats.policies import POLICIES
from banditd_service.store import codec

RECORDED = json.loads((Path(__file__).parents[1] / "faults/formats/1.json").read_text())
META = RECORDED["keys"]["banditd:{shop}:meta"]["hash"]
SETTINGS = json.loads(META["settings"])


def decoded(settings=SETTINGS, arms=META["arms"]):
    return codec.decode("shop", "etag", "1", json.dumps(settings), arms)


NEWEST = json.loads(codec.encode(decoded()).settings)


def test_what_a_release_stored_means_the_same_once_it_is_written_again():
    assert codec.decode("shop", "etag", "1", *codec.encode(decoded())) == decoded()
    assert decoded().defaults_version == 1


@st.composite
def experiments(draw):
    names = draw(
        st.lists(st.text("aü绿\"\\ '", min_size=1).filter(str.strip), min_size=2, unique=True)
    )
    number = st.floats(-1e15, 1e15)
    if draw(st.booleans()):
        rewards = {"sigma": draw(st.floats(1e-15, 1e15)), "default_reward": draw(number)}
        rewards |= {"policy": POLICIES["ucb1"]}
    else:
        rewards = {"reward_min": draw(st.floats(-1e9, 0)), "reward_max": draw(st.floats(1, 1e9))}
        rewards |= {"policy": draw(st.sampled_from(list(POLICIES.values())))}
    priors = st.none() | st.just(Prior(5, 0))
    rule = st.builds(AutoConclude, st.floats(0.01, 0.99), st.floats(0, 9), st.integers(0, 10**9))
    experiment = define(
        name="shop",
        arms=tuple(Arm(name, draw(st.text(max_size=20)), prior=draw(priors)) for name in names),
        uniform_share=draw(st.floats(0.01, 1)),
        auto_conclude=draw(st.none() | rule),
        log_retention_ms=draw(st.none() | st.integers(0, 10**9)),
        metrics=(
            Metric("refunds", -1, draw(st.sampled_from([0, 1])), margin=draw(st.floats(0, 1))),
        ),
        **rewards,
    )
    if draw(st.booleans()):
        experiment, _ = lifecycle.retire_arm(experiment, names[1], "latency")
        experiment, _ = lifecycle.add_arm(experiment, Arm(names[1]))
        experiment, _ = lifecycle.retire_arm(experiment, names[1], "refunds")
        experiment, _ = lifecycle.conclude(experiment, names[0])
    return replace(experiment, etag="etag", create_time_ms=7)


@given(experiments())
def test_a_definition_reads_back_equal(experiment):
    settings, arms = codec.encode(experiment)
    assert "\n" not in settings + arms  # the origin has one between them
    assert codec.decode("shop", "etag", "7", settings, arms) == experiment


@pytest.mark.parametrize("key", NEWEST)
def test_a_missing_setting_of_the_newest_format_is_damage(key):
    with pytest.raises(errors.StateDamaged):
        decoded({name: value for name, value in NEWEST.items() if name != key})


@pytest.mark.parametrize("key", SETTINGS)
def test_a_missing_setting_is_damage_and_is_named(key):
    with pytest.raises(errors.StateDamaged, match=key):
        decoded({name: value for name, value in SETTINGS.items() if name != key})


@pytest.mark.parametrize(
    "wrong",
    [
        {"reward_window_ms": "1d"},
        {"reward_window_ms": None},
        {"policy": 1},
        {"state": 1},
        {"rewards": [0, 1]},
        {"rewards": [0, "1", 0, None]},
        {"auto_conclude": [0.95]},
        {"auto_conclude": [0.95, "0", 0]},
        {"auto_conclude": {}},
    ],
    ids=str,
)
def test_a_setting_of_the_wrong_shape_is_damage(wrong):
    with pytest.raises(errors.StateDamaged, match="restore a backup"):
        decoded(SETTINGS | wrong)


@pytest.mark.parametrize("arms", [None, "", "[]", "{}", '{"arms":[["a"]],"changes":[]}'])
def test_unreadable_arms_are_damage(arms):
    with pytest.raises(errors.StateDamaged):
        decoded(arms=arms)


@pytest.mark.parametrize(
    "later",
    [
        {"policy": "exp3"},
        {"state": "ramping"},
        {"ramp": 0.5},
        {"auto_conclude": [0.95, 0, 0, {"quorum": 2}]},
    ],
    ids=str,
)
def test_what_only_a_later_release_knows_is_refused_rather_than_dropped(later):
    with pytest.raises(errors.FormatTooNew):
        decoded(SETTINGS | later)
