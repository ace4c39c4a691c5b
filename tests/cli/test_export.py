import csv
import io
import json
import sqlite3
from datetime import datetime

import pytest

from banditd_service.domain.errors import WrongState
from tests.site.test_log_bound import outgrow_the_log
from tests.support.server import banditd
from tests.support.waiting import wait_for


def rows_of(text):
    return [json.loads(line) for line in text.splitlines()]


def test_each_decision_is_one_row_with_its_reward(run, api, name):
    api.create(name)
    first, second, third = api.select_many(name, 3)
    api.report_many(name, [(second, 0), (first, 0.5)])
    rows = rows_of(run("export", name))

    assert [(r["round"], r["arm"], r["reward"], r["status"]) for r in rows] == [
        (1, "a", 0.5, "rewarded"),
        (2, "b", 0, "rewarded"),
        (3, third.arm, None, "pending"),
    ]
    events = rows_of(run("export", name, "--events"))
    decided, rewarded = (datetime.fromisoformat(events[at]["time"]) for at in (2, 6))
    assert rows[0]["delay"] == (rewarded - decided).total_seconds()
    assert (rows[0]["time"], rows[0]["reason"], rows[0]["propensity"]) == (
        events[2]["time"],
        "policy",
        1,
    )
    assert [event["event"] for event in events[-3:]] == ["reward", "reward", "totals"]
    assert rows_of(run("export", name, "--after", rows[0]["cursor"])) == rows[1:]


def test_settled_exports_chain_into_every_decision_exactly_once(run, api, name):
    api.create(name, reward_window={"seconds": 3})
    api.report_many(name, [(decision, 1) for decision in api.select_many(name, 10)[:4]])
    wait_for(lambda: not any(arm.pending for arm in api.audit(name).arms), "settling")
    for _ in range(2):
        api.select_many(name, 6000)

    rows = rows_of(run("export", name, "--settled"))
    assert [row["status"] for row in rows[:10]] == ["rewarded"] * 4 + ["expired"] * 6
    assert "pending" not in {row["status"] for row in rows}
    rows += rows_of(run("export", name, "--after", rows[-1]["cursor"]))
    assert [row["round"] for row in rows] == list(range(1, 12_011))


def test_arm_names_stay_text_in_a_spreadsheet(server, name):
    plain = ["7", "10% off", 'say "hi", ü']
    risky = ["=1+1", "+1", "-x", "@SUM(A1)", " =1", "'quoted", "007", "1e5", "1/2", "TRUE"]
    server.api.create(name, plain + risky)
    server.api.select_many(name, len(plain + risky))
    text = banditd("export", name, "--format", "csv", "--server", server.address).stdout
    arms = [row["arm"] for row in csv.DictReader(io.StringIO(text))]
    assert arms == plain + [f"'{arm}" for arm in risky]


def test_names_that_look_like_dates_or_errors_stay_text_for_a_spreadsheet(run, api, name):
    plain = ["7", "may", "market 2", "plan-2a", "#1", "100%s"]
    risky = ["Mar-1", "SEPT2", "1 December 2026", "5 PM", "5:30am", "#N/A", "#DIV/0!"]
    api.create(name, plain + risky)
    api.select_many(name, len(plain + risky))
    for flag in "--spreadsheet", "--format=csv":
        arms = [row["arm"] for row in csv.DictReader(io.StringIO(run("export", name, flag)))]
        assert arms == plain + [f"'{arm}" for arm in risky]


def test_a_context_value_is_one_cell_and_cannot_steer_a_terminal(run, api, name):
    cells = {
        "phone\r=1+1": r"phone\r=1+1",
        "\x1b[2J": r"\x1b[2J",
        'a,"b"\n%d': r'a,"b"\n%d',
        "a;=1+1;b": "a;'=1+1;b",
        "👨\u200d🎨; 5\xa0€": "👨\u200d🎨; 5\xa0€",
    }
    api.create(name, segment_by=["device"])
    for value in cells:
        api.select(name, context={"device": value})
    rows = csv.DictReader(io.StringIO(run("export", name, "--format", "csv"), newline=""))
    assert [row["context:device"] for row in rows] == list(cells.values())
    assert [row["context:device"] for row in rows_of(run("export", name))] == list(cells)


def test_settled_fails_on_a_log_that_is_trimmed_before_its_decisions_settle(site):
    site.create("test")
    site.api.select_many("test", 30)
    outgrow_the_log(site)
    export = "export", "test", "--settled", "--server", site.server.address
    done = banditd(*export, check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert "archive it with --events" in done.stderr
    site.wait(90 * 24)
    site.api.select("test")
    assert [row["round"] for row in rows_of(banditd(*export).stdout)] == [32]


def test_a_reward_finds_its_decision_after_thousands_of_others(run, api, name):
    api.create(name, uniform_share=1)
    decisions = api.select_many(name, 10_000)
    api.report_many(name, [(each, 1 / each.round) for each in decisions[::-3]])
    rows = rows_of(run("export", name))
    assert [row["decision_id"] for row in rows] == [f"{name}~{d.decision_id}" for d in decisions]
    assert [row["reward"] for row in rows] == [
        1 / round_ if round_ % 3 == 1 else None for round_ in range(1, 10_001)
    ]
    assert rows_of(run("export", name, "--after", rows[5000]["cursor"])) == rows[5001:]


def test_a_row_has_its_sum_its_metrics_its_exclusions_and_its_cancel(run, api, name):
    api.create(
        name, "abc", reward_max=99, aggregation="AGGREGATION_SUM", metrics=[{"name": "refund"}]
    )
    bought, unseen = api.select(name, exclude_arms=["c", "a"]), api.select(name)
    api.report_many(name, [(bought, 20), (bought, 2.5)])
    api.report(name, bought, 1, metric="refund")
    api.cancel(name, unseen)
    columns = "reward", "refund", "exclude_arms", "status"
    assert [tuple(map(row.get, columns)) for row in rows_of(run("export", name))] == [
        (22.5, 1, ["a", "c"], "rewarded"),
        (None, None, None, "cancelled"),
    ]
    events = rows_of(run("export", name, "--events"))
    assert [event["event"] for event in events[-3:]] == ["metric", "cancel", "totals"]


def test_for_a_spreadsheet_it_starts_with_a_byte_order_mark(server, name):
    server.api.create(name, ["Größe", "购买"], metrics=[{"name": "-1"}])
    server.api.select(name, exclude_arms=["购买"])
    server.api.select(name)
    marked, plain = (
        banditd("export", name, *flags, "--server", server.address).stdout
        for flags in (["--spreadsheet"], ["--format", "csv"])
    )
    assert marked == "\ufeff" + plain
    first, second = csv.DictReader(io.StringIO(plain))
    assert (first["arm"], first["exclude_arms"], second["arm"]) == ("Größe", '["购买"]', "购买")
    assert list(first)[-1] == "'-1"


@pytest.mark.parametrize(
    "flags", ["--spreadsheet --format jsonl", "--format csv --json", "--events --settled"]
)
def test_options_that_contradict_each_other_are_refused(server, name, flags):
    server.api.create(name)
    result = banditd("export", name, *flags.split(), "--server", server.address, check=False)
    assert (result.returncode, result.stdout) == (1, "")
    assert flags.split()[0] in result.stderr


def test_events_keep_the_braces_in_their_text(run, api, name):
    arms = ["{0}", "}{"]
    api.create(name, arms)
    api.select_many(name, 2)
    events = rows_of(run("export", name, "--events"))
    assert [event["arm"] for event in events if event["event"] == "decision"] == arms


def test_a_full_temporary_disk_is_a_failure_with_advice(run, api, name, monkeypatch):
    full = sqlite3.connect("")
    full.execute("PRAGMA max_page_count = 3")
    monkeypatch.setattr(sqlite3, "connect", lambda _: full)
    api.create(name)
    api.select_many(name, 1000)
    with pytest.raises(WrongState, match=r"disk is full.*TMPDIR"):
        run("export", name)
