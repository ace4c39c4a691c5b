import re
from functools import cache

import pytest

from banditd_service.domain.errors import InvalidField
from tests.cli.simulating import plan, policies
from tests.cli.simulating import planned as _planned

planned = cache(_planned)

QUICK = "--rate 0.2 --lift 0.5 --per-day 2000"


def test_the_table_has_the_days_of_the_json_and_says_what_was_read():
    shown, answer = plan(f"{QUICK} --arms 3"), planned(f"{QUICK} --arms 3")
    assert "+50%, from 20% to 30%: 3 arms, 2,000 new units a day, ucb1" in shown
    assert 1 < answer["days_50"] < answer["days_80"]
    for row, key in ("half", "days_50"), ("80%", "days_80"):
        days = float(re.search(rf"{row} of runs +(\S+)", shown)[1])
        assert days == pytest.approx(answer[key], abs=0.05)
    assert all(words in shown for words in ("a day later", "equal the control", "within seconds"))


def test_prompt_rewards_get_their_own_figure_where_they_matter():
    flags = "--rate 25% --lift 60% --per-day 240"
    bandit, even = planned(flags), planned(f"{flags} --uniform-share 1")
    assert bandit["prompt_rewards"]["days_50"] > 1.5 * bandit["days_50"]
    assert even["prompt_rewards"].items() <= even.items()
    assert "within seconds" not in plan(f"{flags} --uniform-share 1")


def test_equal_spellings_give_the_same_answer_and_another_seed_a_close_one():
    answer = planned(QUICK)
    assert planned("--rate 20% --lift +50% --per-day 2,000 --policy UCB1 --arms 2") == answer
    other = planned(f"{QUICK} --seed 1")
    assert other["days_50"] != answer["days_50"]
    assert other["days_50"] == pytest.approx(answer["days_50"], rel=0.05)


@pytest.mark.parametrize(
    ("means", "flags", "wait"),
    [
        (".1,.13", "--uniform-share 1 --policy ucb1", 1),
        (".2,.16", "--uniform-share .3 --policy thompson", 1),
        (".2,.3,.2", "--uniform-share 1 --policy ucb1 --spend 50 --reward-max 300", 1),
        (".1,.13", "--policy top-two", 1),
        (".1,.12", "--uniform-share .3 --policy bayes-ucb --reward-max 1 --sigma .15", 0),
        ("5,5.2", "--uniform-share 1 --policy ucb1 --sigma 2 --confidence .99", 0),
        (".2,.2,.2", "--uniform-share 1 --policy ucb1 --tolerance .03", 1),
    ],
)
def test_it_agrees_with_playing_each_decision(means, flags, wait):
    """In cases where it hardly matters that `simulate` has prompt rewards and longer periods."""
    rate, lifted, *others = map(float, means.split(","))
    (played,) = policies(f"--means {means} {flags} --horizon 12000 --runs 600").values()
    arms = f"--rate {rate} --lift {lifted / rate - 1} --arms {2 + len(others)}"
    days = planned(f"{arms} {flags} --per-day 3000")["days_50"]
    assert (days - wait) * 3000 == pytest.approx(played["median_winner_round"], rel=0.15)


@pytest.mark.parametrize("policy", ["ucb1", "kl-ucb", "imed", "thompson", "top-two", "bayes-ucb"])
def test_heavy_traffic_waits_only_for_its_conversions_to_count(policy):
    flags = f"--rate 3% --lift 20% --per-day 1e9 --arms 20 --uniform-share .2 --policy {policy}"
    assert 1 < planned(flags)["days_80"] < 1.01


def test_light_traffic_needs_more_decisions_since_arms_are_compared_within_the_hour():
    flags = "--rate .3 --lift .5 --arms 5 --uniform-share 1 --per-day"
    light, heavy = ((planned(f"{flags} {n}")["days_50"] - 1) * n for n in (50, 2000))
    assert light > 1.5 * heavy


def test_runs_without_a_winner_are_never_left_out():
    flags = "--rate .3 --lift .2 --uniform-share 1 --per-day"
    some, few = planned(f"{flags} 20"), planned(f"{flags} 5")
    assert some["days_50"] < some["most_days"] == 365
    assert (some["days_80"], few["days_50"], few["days_80"]) == (None, None, None)
    assert re.search("half of runs +over 365", plan(f"{flags} 5"))


def test_a_wrong_winner_is_no_winner():
    flags = "--rate .5 --lift 0 --per-day 50 --uniform-share 1 --confidence .01"
    assert planned(flags)["days_50"] is None
    assert planned(f"{flags} --tolerance 1e-9")["days_50"] is not None


def test_each_smallest_lift_takes_about_its_days():
    flags = "--rate 5% --per-day 2000 --uniform-share 1"
    lifts = planned(flags)["smallest_lifts"]
    assert [each["days"] for each in lifts] == [7, 14, 28]
    for each, share in zip(lifts, (80, 50, 80), strict=True):
        days = planned(f"{flags} --lift {each[f'lift_{share}']}")[f"days_{share}"]
        assert days == pytest.approx(each["days"], rel=0.15)


def test_too_little_traffic_finds_no_lift():
    assert planned("--rate .5 --per-day 1")["smallest_lifts"][0]["lift_50"] is None
    assert re.search(r"1 week +over \+100% +over \+100%", plan("--rate .5 --per-day 1"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lift 10", r"would mean \+1,000%; give a percentage, such as 10%"),
        ("--lift -5", "such as -5%"),
        ("--lift -100%", "use over -100%, up to 1000%"),
        ("--lift 2000%", "up to 1000%"),
        ("--lift nan", "--lift is 'nan'"),
        ("--lift much", "use a number"),
        ("--rate .95 --lift 10%", "takes --rate to 1.045; keep it from 0 to 1"),
        ("--rate 3", "--rate has 3.0; use 0 to 1"),
        ("--rate nan", "--rate has nan"),
        ("--rate 0", "make it above 0"),
        ("--rate -2 --sigma 1", "make it above 0"),
        ("--rate .999999999", "no room for a lift"),
        ("--per-day 0", "--per-day is 0"),
        ("--per-day 1e10", "from 1 to 1000000000"),
        ("--arms 1", "from 2 to 32"),
        ("--arms 10000", "from 2 to 32"),
        ("--policy greedy", "use one of ucb1"),
        ("--policy imed --sigma 1", "only UCB1"),
        ("--spend 9", "--reward-max is missing"),
        ("--uniform-share 20", "--uniform-share is 20"),
        ("--confidence 95", "--confidence is 95"),
        ("--tolerance -1", "--tolerance is -1"),
        ("--seed -1", "--seed is -1"),
    ],
)
def test_bad_input_is_refused_with_the_fix(flags, message):
    with pytest.raises(InvalidField, match=message):
        plan(f"--rate 3% --per-day 1000 {flags}")
