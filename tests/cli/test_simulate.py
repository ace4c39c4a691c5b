import math
import os
import re
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from banditd_service.cli.main import app
from banditd_service.domain.errors import InvalidField
from banditd_service.stats.simulation.runs import Runs
from tests.cli.simulating import document, policies, run

SMALL = "--horizon 200 --runs 5"


@pytest.fixture
def counts(tmp_path):
    path = tmp_path / "counts.csv"
    path.write_text(
        "test,arm,impressions,clicks\n"
        "[red]<b>:smile:,a,100,50\n[red]<b>:smile:,b,100,10\n"
        "2,a,100,90\n2,b,100,30\n2,c,100,30\n"
        "3,a,30,30\n3,b,20,0\n"
    )
    return path


def slow(*cases):
    """They run only under `make peeking`."""
    return cases if "PEEKING_RUNS" in os.environ else ()


@pytest.mark.parametrize(
    ("policy", "reference", "reference_error"),
    [
        ("thompson", 91.1, 0.7),
        *slow(("ucb1", 842.3, 1.5), ("kl-ucb", 131.8, 0.9), ("imed", 79.6, 0.9)),
    ],
)
def test_regret_matches_an_independent_implementation(policy, reference, reference_error):
    means = ".1,.05,.05,.05,.02,.02,.02,.01,.01,.01"
    result = policies(f"--means {means} --horizon 20000 --runs 20 --policy {policy}")[policy]
    regret, realized = result["pseudo_regret"], result["realized_regret"]
    combined = math.hypot(regret["standard_error"], reference_error)
    assert regret["mean"] == pytest.approx(reference, abs=3 * combined)
    assert realized["mean"] == pytest.approx(regret["mean"], abs=3 * realized["standard_error"])
    assert result["gain"]["mean"] == pytest.approx(1320 - regret["mean"])
    assert result["relative_gain"] == pytest.approx(result["gain"]["mean"] / 680)


def test_the_seed_alone_decides_a_policys_result():
    together = policies(f"--means .5,.6 {SMALL}")
    assert list(together) == ["ucb1", "kl-ucb", "imed", "thompson", "top-two", "bayes-ucb"]
    assert policies(f"--means .5,.6 {SMALL} --policy IMED")["imed"] == together["imed"]
    assert policies(f"--means .5,.6 {SMALL} --policy imed --seed 1")["imed"] != together["imed"]


def test_a_reward_arrives_after_exactly_the_delay():
    # Rounds 1 and 2 try both arms. Round 3 takes the second only if it has seen that one's reward.
    def regret(delay):
        flags = f"--means 0,1 --horizon 3 --runs 1 --policy ucb1 --delay {delay}"
        return policies(flags)["ucb1"]["pseudo_regret"]

    assert regret(0) == {"mean": 1, "standard_error": None}
    assert regret(1)["mean"] == regret(1000)["mean"] == 2


def test_regret_is_against_the_best_arm_of_the_moment():
    # UCB1 tries each arm in turn. The first is worst in round 1, and the second best in round 2.
    flags = "--means 0,1,1 --means-after 2=.5,0,.25 --means-after 1=0,1,0 --horizon 3 --policy ucb1"
    whole = document(flags)
    assert whole["even_split_regret"] == pytest.approx(1 / 3 + 2 / 3 + 1 / 4)
    (result,) = whole["policies"]
    assert result["pseudo_regret"] == {"mean": 1 + 0 + 0.25, "standard_error": 0}
    assert result["bounds"]["lai_robbins"] is None


def test_a_half_life_follows_a_best_arm_that_changes():
    flags = "--means .9,.5 --means-after 1000=.1,.5 --horizon 2000 --runs 10 --policy thompson"
    steadfast, forgetful = document(flags), document(f"{flags} --half-life 50")
    assert (steadfast["half_life"], forgetful["half_life"]) == (None, 50)
    slow, quick = (whole["policies"][0] for whole in (steadfast, forgetful))
    assert quick["pseudo_regret"]["mean"] < slow["pseudo_regret"]["mean"] / 3
    realized = quick["realized_regret"]
    assert realized["mean"] == pytest.approx(
        quick["pseudo_regret"]["mean"], abs=3 * realized["standard_error"]
    )


def test_winners_are_looked_for_only_until_the_means_change(tmp_path):
    flags = "--means .5,.5 --means-after 10=0,1 --horizon 500 --uniform-share 1 --policy ucb1"
    shown = run(flags, "--plot", tmp_path / "regret.html")
    assert re.search(r"runs with a winner +0\.0%", shown)
    assert "The best arm of the moment would gain 245" in shown
    assert (tmp_path / "regret.html").exists()


def test_a_full_uniform_share_gains_nothing_and_has_no_bounds():
    result = policies("--means .9,.1 --horizon 400 --uniform-share 1 --delay 20 --policy ucb1")
    ucb1 = result["ucb1"]
    assert abs(ucb1["gain"]["mean"]) < 3 * ucb1["gain"]["standard_error"]
    assert ucb1["bounds"]["problem_dependent"] is None
    assert (ucb1["winner_share"], ucb1["wrong_winner_share"]) == (1, 0)
    assert 20 < ucb1["median_winner_round"] < 100


def test_the_median_counts_the_runs_that_have_no_winner():
    def at(horizon):
        return f"--means .2,.3 --uniform-share 1 --policy ucb1 --runs 1000 --horizon {horizon}"

    few, most, every = (policies(at(horizon))["ucb1"] for horizon in (500, 1200, 5000))
    assert 0 < few["winner_share"] < 0.5 < most["winner_share"] < 0.8 < every["winner_share"]
    assert few["median_winner_round"] is None
    assert most["median_winner_round"] == pytest.approx(every["median_winner_round"], rel=0.15)
    assert re.search(r"median decisions to one +over 500", run(at(500)))


def test_any_winner_among_equal_arms_is_wrong_unless_tolerated():
    flags = "--means .5,.5 --horizon 1000 --policy ucb1 --confidence 0.01"
    strict, tolerant = policies(flags)["ucb1"], policies(f"{flags} --tolerance 0.3")["ucb1"]
    assert 0 < strict["wrong_winner_share"] == strict["winner_share"] < 1
    assert (tolerant["winner_share"], tolerant["wrong_winner_share"]) == (1, 0)


def test_gaussian_rewards_run_ucb1_below_its_bound():
    (result,) = policies("--means -20,30 --sigma 25 --horizon 1000 --runs 20").values()
    assert (result["alpha"], result["relative_gain"]) == (6, None)
    assert 50 < result["pseudo_regret"]["mean"] < result["bounds"]["problem_dependent"]
    assert result["realized_regret"]["standard_error"] == pytest.approx(25 * 50**0.5, rel=0.5)


@pytest.mark.parametrize(
    ("flags", "reference"),
    [
        *slow(("--means .04,.05 --uniform-share 1 --horizon 25000 --policy ucb1", 14_300)),
        ("--means .78,.84,.86 --sigma .08 --reward-max 1 --horizon 3000 --policy top-two", 1050),
    ],
)
def test_a_winner_comes_about_as_soon_as_in_an_independent_implementation(flags, reference):
    (result,) = policies(f"{flags} --runs 200").values()
    assert (result["winner_share"] > 0.7, result["wrong_winner_share"]) == (True, 0)
    assert result["median_winner_round"] < 1.2 * reference


@pytest.mark.parametrize(
    "flags",
    [
        "--means .2,.4 --spend 100 --sigma 150 --reward-max 200",
        "--means 2,4.9 --sigma 1.5 --reward-min 1 --reward-max 5",
        "--means -1,2 --reward-min -2 --reward-max 3",
    ],
    ids=["revenue", "scores", "two values"],
)
def test_rewards_of_each_kind_have_the_means_that_regret_is_counted_from(flags):
    size = "--horizon 1000 --runs 200"
    (result,) = policies(f"{flags} {size} --uniform-share .5 --policy top-two").values()
    pseudo, realized = result["pseudo_regret"], result["realized_regret"]
    assert pseudo["mean"] > 20 * realized["standard_error"]
    assert realized["mean"] == pytest.approx(pseudo["mean"], abs=4 * realized["standard_error"])


def test_every_test_of_a_file_runs_at_its_own_traffic(counts):
    whole = document("--runs 200 --uniform-share 1 --policy imed", "--counts", counts)
    assert (whole["tests"], whole["rounds"]) == (3, 550)
    assert whole["even_split_regret"] == pytest.approx(200 * 0.2 + 300 * 0.4 + 50 * 0.5)
    for figure in "pseudo_regret", "realized_regret":
        regret = whole["policies"][0][figure]
        assert regret["mean"] == pytest.approx(185, abs=3 * regret["standard_error"])


def test_a_tests_name_stays_text_in_the_table_and_the_plot(counts, tmp_path):
    name, plot = "[red]<b>:smile:", tmp_path / "regret.html"
    output = run(SMALL, "--counts", counts, "--test", name, "--plot", plot)
    assert name in output
    assert all(row in output for row in ("pseudo-regret", "independent bound", "thompson"))
    page = plot.read_text(encoding="utf-8")
    assert "[red]&lt;b&gt;:smile:" in page
    assert "problem-dependent bound" in page
    assert "<script src" not in page


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "give --means"),
        ("--means .5", "give 2 to 10,000 numbers"),
        ("--means 3%;4%", "such as 0.03,0.04"),
        ("--means .5,2", "use 0 to 1, or give --reward-min"),
        ("--means .5,2 --spend 9 --reward-max 99", "the share who buy"),
        ("--means .5,.6 --spend 9", "--reward-max is missing"),
        ("--means .5,.6 --spend 0 --reward-max 9", "--spend is 0"),
        ("--means .5,.6 --spend 9 --reward-min 1 --reward-max 99", "revenue starts at 0"),
        ("--means .5,.6 --reward-max 0", "--reward-max is 0"),
        ("--means .5,nan --sigma 1", "is nan"),
        ("--means .5,.6 --counts x.csv", "only one"),
        ("--means .5,.6 --test 1", "without --counts"),
        ("--means .5,.6 --segment-column device", "--segment-column is set without --counts"),
        ("--counts x.csv --arm-column Clicks", "--arm-column and --reward-column are both"),
        ("--counts x.csv --arm-column=", "--arm-column is empty"),
        ("--counts x.csv" + " --segment-column a" * 9, "give at most 8"),
        ("--counts x.csv --sigma 1", "clicks are Bernoulli"),
        ("--means .5,.6 --policy greedy", "use one of ucb1, kl-ucb"),
        ("--means .5,.6 --policy imed --sigma 1", "only UCB1"),
        ("--means .5,.6 --horizon 0", "--horizon is 0"),
        ("--means .5,.6 --half-life 0", "--half-life is 0"),
        ("--means .5,.6 --means-after .6,.5", "use DECISIONS=MEANS"),
        ("--means .5,.6 --means-after 9=.6,.5,.4", "give 2 means"),
        ("--means .5,.6 --means-after 9=.6,2", "--means-after has 2"),
        ("--means .5,.6 --means-after 10000=.6,.5", "below --horizon, which is 10,000"),
        ("--means .5,.6 --means-after 9=.6,.5 --means-after 9=0,1", "its own number"),
        ("--counts x.csv --means-after 9=.6,.5", "--means-after is set beside --counts"),
        ("--means .5,.6 --runs 0", "--runs is 0"),
        ("--means .5,.6 --delay -1", "--delay is -1"),
        ("--means .5,.6 --seed -1", "--seed is -1"),
        ("--means .5,.6 --uniform-share 2", "--uniform-share is 2"),
        ("--means .5,.6 --confidence 95", "confidence is 95"),
        ("--means .5,.6 --plot counts.csv", "ends in .html"),
        ("--means .5,.6 --plot absent/plot.html", "a folder that exists"),
    ],
)
def test_bad_input_is_refused_with_the_fix(flags, message):
    with pytest.raises(InvalidField, match=message):
        run(flags)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--half-life 7d", "no clock; give the number of decisions that you make in 7d"),
        ("--delay 90m", "no clock"),
        ("--horizon 10.000", "'10.000' is no number of decisions"),
        ("--horizon 1,5", "'1,5' is no number of decisions"),
        ("--horizon inf", "'inf' is no number of decisions"),
    ],
)
def test_time_is_counted_in_decisions(flags, words):
    result = CliRunner().invoke(app, ["simulate", "--means", ".1,.2", *flags.split()])
    assert result.exit_code == 2
    assert words in result.stderr


def test_numbers_and_lists_are_taken_as_people_write_them():
    result = document("--means .1,.2 --horizon 1,000 --delay 1e1 --runs 1 --policy imed,ucb1")
    assert (result["rounds"], result["delay"]) == (1000, 10)
    assert [each["policy"] for each in result["policies"]] == ["imed", "ucb1"]


def test_what_only_rounding_leaves_is_shown_as_zero():
    shown = run("--means .7,.1,.3,.9 --horizon 4 --runs 3 --policy ucb1")
    assert re.search(r"realized regret .*\n gain over even split +0 ± 0 *\n.* \+0.0%", shown)
    assert "e-1" not in shown


def test_importing_the_command_loads_neither_numpy_nor_plotly():
    code = "import sys, banditd_service.cli.commands.simulate;"
    code += "print({'numpy', 'plotly'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    "flags",
    [
        "--policy top-two",
        "--policy thompson --uniform-share .1",
        "--policy imed --delay 200",
        "--policy bayes-ucb --half-life 2000 --means-after 2500=.5,.45,.1,.3",
        "--policy bayes-ucb --spend 40 --reward-max 200",
    ],
)
def test_blocks_lose_as_much_as_single_decisions(flags, monkeypatch):
    flags += " --means .1,.3,.45,.5 --horizon 5000 --runs 100"
    (in_blocks,) = policies(flags).values()
    monkeypatch.setattr(Runs, "block", lambda _: 1)
    (singly,) = policies(flags).values()
    for figure in "pseudo_regret", "realized_regret":
        one, other = in_blocks[figure], singly[figure]
        error = math.hypot(one["standard_error"], other["standard_error"])
        assert one["mean"] == pytest.approx(other["mean"], abs=3 * error)
        assert one["standard_error"] == pytest.approx(other["standard_error"], rel=0.4)


def test_blocks_retry_a_starved_arm_as_soon_as_single_decisions(monkeypatch):
    flags = "--means .1,.9 --means-after 7300=.9,.1 --half-life 2000 --horizon 8800 --policy imed"
    in_blocks = policies(f"{flags} --runs 800")["imed"]["pseudo_regret"]
    monkeypatch.setattr(Runs, "block", lambda _: 1)
    singly = policies(f"{flags} --runs 800")["imed"]["pseudo_regret"]
    assert in_blocks["mean"] == pytest.approx(singly["mean"], rel=0.12)


def test_blocks_give_thompson_a_winner_as_often_as_single_decisions(monkeypatch):
    flags = "--means .1,.9 --policy thompson --runs 4000"
    in_blocks = policies(flags)["thompson"]["winner_share"]
    monkeypatch.setattr(Runs, "block", lambda _: 1)
    assert in_blocks == pytest.approx(policies(flags)["thompson"]["winner_share"], abs=0.035)


def test_a_billion_decisions_are_played_in_full():
    flags = "--means .4,.5 --horizon 1e9 --runs 2 --uniform-share .5 --policy imed"
    assert policies(flags)["imed"]["pseudo_regret"]["mean"] == pytest.approx(2.5e7, rel=1e-3)
