import random
import re

import pytest

from banditd_service.domain.errors import InvalidField
from banditd_service.stats.simulation.runs import Runs
from tests.cli.simulating import document, invoke, policies, run

HEADER = "arm,impressions,clicks\n"
ROW_A, ROW_B = "\na,2.5", "\nb,7"
QUICK = "--policy ucb1 --runs 2"


@pytest.fixture
def file(tmp_path):
    """Gives the flag for a file with this content."""

    def file(content):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.csv"
        path.write_text(content, encoding="utf-8")
        return f"--counts {path}"

    return file


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        (
            "user,variant,converted\n1,a,TRUE\n2,b,FALSE\n3,a,FALSE\n4,b,FALSE\n5,a,TRUE\n",
            "--arm-column variant --reward-column converted",
        ),
        (
            "Day;Variant;Visitors;Orders\nMon;a;1;1\nMon;b;1;0\nTue;a;2;1\nTue;b;1;0\n",
            "--arm-column variant --pulls-column visitors --reward-column orders",
        ),
        ("test," + HEADER + "café,a,3,2\ncafe\u0301,b,2,0\n", ""),
        ("test," + HEADER + "café,a,3,2\ncafé,b,2,0\nbar,a,1,1\nbar,b,1,1\n", "--test cafe\u0301"),
        ("```csv\n" + HEADER + "a,3,2\nb,2,0\n```\n", ""),
    ],
    ids=["users", "days", "accents", "accents in a flag", "fence"],
)
def test_the_same_results_in_another_shape_simulate_alike(file, content, flags):
    clean = document(QUICK + " " + file(HEADER + "a,3,2\nb,2,0"))
    assert (clean["rounds"], clean["even_split_regret"]) == (5, pytest.approx(5 / 3))
    assert document(f"{file(content)} {flags} {QUICK}") == clean


def test_unknown_columns_are_listed_as_text_with_the_options_that_name_them(file):
    with pytest.raises(InvalidField) as refusal:
        invoke(file("Checkout test, May\nuser,variant,converted\x1b[2J\nu1,a,TRUE\n"))
    message = str(refusal.value)
    assert "line 2: the header lacks arm, impressions and clicks" in message
    assert r"'user', 'variant', 'converted\x1b[2J'" in message
    assert "--arm-column, --pulls-column and --reward-column" in message


@pytest.mark.parametrize(
    ("flags", "means", "deviation"), [("", (10, 25), 43.3), ("--reward-max 60", (10, 15), 26.0)]
)
def test_amounts_are_drawn_from_the_arms_own_rows(file, flags, means, deviation):
    counts = file("arm,paid\na,10\nb,0\nb,100\na,10\nb,0\nb,\n")
    flags += f" {counts} --reward-column paid --horizon 100 --runs 400 --uniform-share 1"
    whole = document(f"{flags} --policy imed")
    assert whole["even_split_regret"] == pytest.approx(100 * (means[1] - means[0]) / 2)
    realized = whole["policies"][0]["realized_regret"]
    error = (100 * (deviation**2 / 2 + (means[1] - means[0]) ** 2 / 4) / 400) ** 0.5
    assert realized["standard_error"] == pytest.approx(error, rel=0.15)
    assert realized["mean"] == pytest.approx(whole["even_split_regret"], abs=3 * error)


def test_each_test_draws_from_its_own_rows(file):
    counts = file("test,arm,paid\n1,a,-2\n2,a,70\n1,b,4\n2,b,30\n1,a,-2\n2,b,30\n")
    (result,) = policies(f"{counts} --reward-column paid --horizon 2 {QUICK}").values()
    assert result["pseudo_regret"]["mean"] == result["realized_regret"]["mean"] == 6 + 40


def test_sums_of_amounts_are_played_as_their_means(file):
    counts = file("day,arm,users,sales\n1,a,60,150.5\n2,a,40,49.5\n1,b,100,500\n")
    flags = f"{counts} --pulls-column users --reward-column sales {QUICK}"
    typed = document(f"--means 2,5 --horizon 200 --reward-max 50 {QUICK}")
    assert document(f"{flags} --reward-max 50") == typed
    with pytest.raises(InvalidField, match=r"sales has 5\.0; use 0 to 4"):
        invoke(f"{flags} --reward-max 4")


def test_what_is_assumed_of_a_file_of_users_is_said(file):
    counts = file("arm,impressions,paid\na,9,5\nb,9,\nB,9,NA\na,9,1")
    flags = f"{counts} --reward-column paid {QUICK}"
    notes = invoke(flags).stderr
    assert "Read as 0: 2 rows with no paid." in notes
    assert "'b' and 'B' are kept apart" in notes
    assert "add --pulls-column impressions" in notes
    with pytest.raises(InvalidField, match="--sigma is set, but the file has each decision's"):
        invoke(f"{flags} --sigma 1")


def test_what_is_assumed_of_a_file_of_totals_is_said(file):
    counts = file("day," + HEADER + "1,a,9,\n1,b,9,1\n2,,,\n3,a,1,2\n3,b,1,\n")
    assert invoke(f"{counts} {QUICK}").stderr.splitlines() == [
        "Left out: 1 row with no impressions.",
        "Read as 0: 2 rows with no clicks.",
        "Counted: 1 row with more clicks than impressions.",
    ]
    added_up = file(HEADER + "a,10,2\nb,10,1\n")
    assert document(f"{counts} {QUICK}") == document(f"{added_up} {QUICK}")


def test_files_add_up_whatever_the_form_of_each(file):
    days = (
        file(HEADER + 'a,"1,200",30\n'),
        file("Tuesday\nClicks;Arm;Impressions\n10;a;800\n50;b;1.000\n60;Total;1.800\n"),
        file(HEADER),
    )
    added_up = file(HEADER + "a,2000,40\nb,1000,50\n")
    assert document(f"{' '.join(days)} {QUICK}") == document(f"{added_up} {QUICK}")
    users = f"{file('arm,paid' + 2 * ROW_A)} {file('arm,paid' + ROW_A + ROW_B)}"
    assert run(f"{users} --reward-column paid {QUICK}").splitlines()[:2] == [
        "'a': mean 2.5 over 3 decisions",
        "'b': mean 7 over 1 decision",
    ]


def test_a_fault_among_several_files_is_named_by_its_own_file_and_line(file):
    good = file(HEADER + "a,9,1\nb,9,2\n")
    for others, words in {
        file(HEADER + "a,9,1\n\nc,1,2\n"): r"1\.csv, line 4: clicks is 2, more than",
        file("test," + HEADER + "t,a,9,1\n"): r"0\.csv, line 2: the file has no test column",
        good: "--counts has .* twice",
    }.items():
        with pytest.raises(InvalidField, match=words):
            invoke(f"{good} {others}")


def test_the_arms_and_means_that_were_read_are_printed(file):
    counts = file("test," + HEADER + "".join(f"{n // 2},v{n},1200,10\n" for n in range(24)))
    lines = run(f"{counts} --horizon 5 {QUICK}").splitlines()
    assert (lines[0], lines[20]) == (
        "Test '0', 'v0': mean 0.008333 over 1,200 decisions",
        "… and 4 more arms",
    )
    assert lines[0] in invoke(f"{counts} --horizon 5 {QUICK} --json").stderr
    assert "Means: 0.0083, 0.04\n" in run(f"--means 0.83%,4% --horizon 5 {QUICK}")
    assert "Means: 0, 5, 0, 6\n" in run(f"--means 0,5,0,6 --sigma 1 --horizon 5 {QUICK}")


# Phones are three quarters of the traffic. Over all, a earns 0.625 and b 0.375.
DEVICES = (
    "Device type," + HEADER + "phone,a,3000,2400\nphone,b,3000,600\npc,a,1000,100\npc,b,1000,900\n"
)
BY_DEVICE = "--segment-column", "device type"


@pytest.mark.parametrize("delay", [0, 30])
def test_segments_earn_more_than_any_single_arm(file, delay):
    flags = f"{file(DEVICES)} --horizon 600 --runs 30 --policy thompson --delay {delay}"
    whole = document(flags, *BY_DEVICE)
    assert (whole["segment_by"], whole["uniform_share"]) == (["device_type"], 0.05)
    assert whole["even_split_regret"] == pytest.approx(600 * (0.75 * 0.3 + 0.25 * 0.4))
    (result,) = whole["policies"]
    assert result["gain"]["mean"] > 1.5 * 600 * (0.625 - 0.5)
    realized = result["realized_regret"]
    assert realized["mean"] == pytest.approx(
        result["pseudo_regret"]["mean"], abs=3 * realized["standard_error"]
    )


def test_blocks_of_contexts_lose_as_much_as_single_decisions(file, monkeypatch):
    flags = f"{file(DEVICES)} --horizon 3000 --policy ucb1"
    in_blocks = policies(flags, *BY_DEVICE)["ucb1"]["pseudo_regret"]
    monkeypatch.setattr(Runs, "block", lambda _: 1)
    singly = policies(flags, *BY_DEVICE)["ucb1"]["pseudo_regret"]
    assert in_blocks["mean"] == pytest.approx(singly["mean"], abs=4 * singly["standard_error"])


def test_without_segment_columns_the_contexts_add_up(file):
    whole = document(f"{file(DEVICES)} --horizon 8 {QUICK}")
    assert (whole["segment_by"], whole["even_split_regret"]) == ([], pytest.approx(1))


def test_an_arm_does_not_win_by_being_given_to_better_customers(file):
    # Both earn 0.45 over all, but those who should get a earn 0.9 by it, and those of b 0.3.
    counts = file("who," + HEADER + "x,a,100,90\nx,b,100,60\ny,a,100,0\ny,b,100,30\n")
    flags = f"{counts} --segment-column who --horizon 1000 --runs 40 --policy thompson"
    (result,) = policies(flags).values()
    assert result["relative_gain"] > 0.2
    assert result["winner_share"] <= 0.05


def test_the_best_arm_over_all_contexts_is_the_right_winner(file):
    flags = f"{file(DEVICES)} --horizon 1000 --runs 20 --policy ucb1 --uniform-share .8"
    (result,) = policies(flags, *BY_DEVICE).values()
    assert (result["winner_share"], result["wrong_winner_share"]) == (1, 0)


def test_each_test_has_its_own_contexts_and_their_own_rewards(file):
    counts = file(
        "test,who,arm,paid\n1,x,a,2\n1,x,b,0\n1,,a,0\n1,,b,6\n1,,b,6\n1,,a,0\n1,,a,0\n1,,a,0\n"
        "2,y,a,90\n2,y,b,90\n2,x,a,90\n"
    )
    flags = f"{counts} --reward-column paid --segment-column who --uniform-share 1"
    whole = document(f"{flags} --horizon 40 --runs 200 --policy ucb1")
    expected = 40 * (0.25 * 1 + 0.75 * 3)
    assert whole["even_split_regret"] == pytest.approx(expected)
    for figure in "pseudo_regret", "realized_regret":
        regret = whole["policies"][0][figure]
        assert regret["mean"] == pytest.approx(expected, abs=3 * regret["standard_error"])
        assert regret["standard_error"] < 2


def test_an_arm_that_a_context_lacks_is_average_there(file):
    flags = f"{file(DEVICES + 'tv,a,2000,20')} --horizon 10 {QUICK}"
    regret = document(flags, *BY_DEVICE)["even_split_regret"]
    assert regret == pytest.approx(6 * 0.3 + 2 * 0.4 + 2 * 0)
    assert "missing from 1 of 3 contexts" in invoke(flags, *BY_DEVICE).stderr


def test_segment_columns_may_have_commas_between_them_or_in_quotes(file):
    counts = file('os,"size, cm",' + HEADER + "ios,9,a,30,2\nios,9,b,30,6\n")
    result = document(f"{counts} --horizon 10 {QUICK}", "--segment-column", 'os, "size, cm"')
    assert result["segment_by"] == ["os", "size__cm"]


def test_contexts_too_thin_to_trust_are_pointed_out(file):
    chance = random.Random(0)
    rows = (f"{n % 300},{'ab'[n // 300 % 2]},{chance.random() < 0.3}\n" for n in range(3000))
    counts = file("town,arm,won\n" + "".join(rows))
    flags = f"{counts} --reward-column won --horizon 50"
    notes = invoke(f"{flags} --segment-column town {QUICK}").stderr
    assert re.search("chance alone could explain about (90|100)%", notes)
    assert invoke(f"{file(DEVICES)} --horizon 10 {QUICK}", *BY_DEVICE).stderr == ""
