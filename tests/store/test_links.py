"""LinkUnits, ForgetUnit and LookUpUnits."""

from itertools import permutations

import pytest

from banditd.v1 import banditd_pb2 as pb
from tests.support.api import refused


@pytest.mark.parametrize("first", ["cookie", "account", None])
def test_two_ids_share_the_decision_that_either_has_or_gets(api, name, first):
    api.create(name)
    before = first and api.select(name, unit=first)
    for _ in range(2):
        assert api.link("account", "cookie", name) == 1
    decision = before or api.select(name, unit="account")
    for unit in ("cookie", "account"):
        again = api.select(name, unit=unit)
        assert (again.decision_id, again.reason) == (decision.decision_id, pb.REASON_STICKY)
    receipts = [
        api.call("ReportReward", experiment=name, unit=unit, reward=1).outcome
        for unit in ("account", "cookie")
    ]
    assert receipts == [pb.OUTCOME_RECORDED, pb.OUTCOME_DUPLICATE]
    assert api.audit(name).rounds == 1


@pytest.mark.parametrize("ids", [("early", "late"), ("late", "early")])
def test_the_earlier_decision_goes_on_and_the_later_keeps_its_pull_and_reward(api, name, ids):
    api.create(name)
    api.select(name, unit="early")
    api.report(name, api.select(name, unit="late"), 1)
    api.link(*ids, name)
    assert api.select(name, unit="late").round == 1
    api.call("ReportReward", experiment=name, unit="late", reward=0.5)
    assert api.totals(name) == {"a": (1, 1, 0.5), "b": (1, 1, 1)}


def test_a_decision_that_cannot_be_served_gives_way_to_a_later_one(api, name):
    api.create(name, "abc", control="c")
    for unit in ("retired", "cancelled", "sound"):
        api.select(name, unit=unit)
    api.call("RetireArm", name=name, arm="a")
    api.cancel(name, unit="cancelled")
    api.link("retired", "cancelled", name)
    assert api.rounds(name, "cancelled") == [1]
    api.link("sound", "cancelled", name)
    assert api.rounds(name, "retired", "cancelled", "sound") == [3, 3, 3]


def test_many_ids_become_one_person_in_any_order(api, name):
    api.create(name)
    for number, links in enumerate(permutations(["ab", "cd", "ec", "db"])):
        ids = {letter: f"{letter}{number}" for letter in "abcde"}
        earliest = api.select(name, unit=ids["e"]).round
        api.select(name, unit=ids["a"])
        for unit, alias in links:
            api.link(ids[unit], ids[alias], name)
        assert api.rounds(name, *ids.values()) == [earliest] * 5


def test_a_persons_next_decision_is_that_of_all_their_ids(api, name):
    api.create(name, control="b")
    api.link("account", "cookie", name)
    api.select(name, unit="cookie")
    api.call("RetireArm", name=name, arm="a")
    assert api.select(name, unit="account").round == api.select(name, unit="cookie").round == 2
    assert api.cancel(name, unit="cookie")
    assert api.rounds(name, "account", "cookie") == [0, 0]
    assert api.select(name, unit="cookie").round == api.select(name, unit="account").round == 3


def test_a_link_reaches_all_that_are_not_concluded_or_else_those_named(api, name):
    names = running, paused, concluded, deleted = [f"{name}-{each}" for each in "abcd"]
    for each in names:
        api.create(each)
        api.select(each, unit=name)
    api.call("PauseExperiment", name=paused)
    api.call("ConcludeExperiment", name=concluded, winner="a")
    api.call("DeleteExperiment", name=deleted)
    api.link(f"{name} 1", name)
    assert api.link(f"{name} 2", name, concluded, concluded) == 1
    for each in (running, paused):
        assert api.rounds(each, f"{name} 1", f"{name} 2") == [1, 0]
    assert api.rounds(concluded, f"{name} 1", f"{name} 2") == [0, 1]

    api.call("ResumeExperiment", name=concluded, reopen=True)
    api.link(f"{name} 1", name)
    assert api.rounds(concluded, f"{name} 1") == [1]
    with refused("NOT_FOUND", "no experiment"):
        api.link(f"{name} 3", name, deleted, running)
    assert api.rounds(running, f"{name} 3") == [1]


def test_forgetting_any_id_erases_the_person_everywhere_and_leaves_the_totals(api, name):
    names, ids = [f"{name}-{each}" for each in "ab"], [f"{name} {each}" for each in range(4)]
    for each in names:
        api.create(each)
        api.report(each, api.select(each, unit=ids[0]), 1)
        api.select(each, unit="bystander")
    for one, other in (0, 1), (2, 3), (1, 2):
        api.link(ids[one], ids[other], *names)
    api.call("ConcludeExperiment", name=names[1], winner="a")

    assert api.forget(ids[2]) == names
    assert [api.forget(each) for each in ids] == [[]] * 4
    for each in names:
        assert api.rounds(each, *ids, "bystander") == [0, 0, 0, 0, 2]
        assert api.totals(each) == {"a": (1, 1, 1), "b": (1, 0, 0)}
    assert [api.select(names[0], unit=each).round for each in ids[:2]] == [3, 4]


def test_a_person_has_up_to_a_thousand_ids(redis_server, name):
    api = redis_server.api
    api.create(name)
    api.select(name, unit=name)
    for alias in range(999):
        api.link(name, str(alias), name)
    with refused("FAILED_PRECONDITION", "1,000 ids", reason="TOO_MANY_ALIASES"):
        api.link(name, "one more", name)
    api.link("0", "998", name)
    assert api.rounds(name, "0", "998", "one more") == [1, 1, 0]
    assert api.forget(name) == [name]
    assert api.rounds(name, *map(str, range(999))) == [0] * 999


@pytest.mark.parametrize(
    ("method", "fields", "words"),
    [
        ("LinkUnits", {"alias": "c"}, "unit is empty"),
        ("LinkUnits", {"unit": "u"}, "alias is empty"),
        ("LinkUnits", {"unit": "u", "alias": "c" * 1025}, "alias has 1,025 bytes"),
        ("LinkUnits", {"unit": "u", "alias": "undefined"}, "means no id"),
        ("LinkUnits", {"unit": "None", "alias": "c"}, "means no id"),
        ("LinkUnits", {"unit": "u", "alias": "c", "experiments": ["a b"]}, "experiments[0]"),
        ("LinkUnits", {"unit": "u", "alias": "c", "experiments": ["a"] * 1001}, "at most 1,000"),
        ("ForgetUnit", {}, "unit is empty"),
        ("ForgetUnit", {"unit": "u" * 1025}, "unit has 1,025 bytes"),
        ("LookUpUnits", {"name": "a", "units": ["u"] * 10_001}, "at most 10,000"),
        ("LookUpUnits", {"name": "a", "units": ["u", "u" * 1025]}, "units[1] has 1,025 bytes"),
    ],
)
def test_bad_input_is_refused(redis_server, method, fields, words):
    with refused("INVALID_ARGUMENT", words):
        redis_server.api.call(method, **fields)
