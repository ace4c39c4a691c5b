"""`track`, `link`, `forget`, `select --lookup-only` and `export --units`."""

import csv
import io
import json
import re
import subprocess
from functools import partial

import pytest

from banditd_service.domain.errors import InvalidField
from tests.cli.test_export import rows_of
from tests.support.api import Api
from tests.support.server import BANDITD, Server, banditd, environment
from tests.support.waiting import wait_for


@pytest.fixture
def command(server):
    return partial(banditd, env={"BANDITD_SERVER": server.address}, check=False)


@pytest.fixture
def save(tmp_path):
    def save(content):
        data = content if isinstance(content, bytes) else content.encode()
        (tmp_path / "ids.csv").write_bytes(data)
        return tmp_path / "ids.csv"

    return save


def enrol(api, name, *units):
    api.call("Batch", selects=[{"experiment": name, "unit": unit} for unit in units])


def units_of(text):
    return [row["unit"] for row in rows_of(text)]


def test_a_person_is_followed_from_the_first_visit_to_erasure(run, api, name):
    account, cookie, event = f"{name}-account", f"{name}-cookie", f"{name} paid"
    flags = (
        "--reward-event",
        event,
        "--reward-min",
        -99,
        "--reward-max",
        99,
        "--metrics",
        f"bought,event={event}",
    )
    run("create", name, "a", "b", *flags)
    assert run("select", name, "--unit", cookie, "--lookup-only", "--json")["round"] == 0
    run("select", name, "--unit", cookie)
    assert "Nothing is recorded" in run("track", account, event)
    assert run("track", account, event, "--json") == {"reports": []}

    link = "link", account, "--alias", cookie, "--experiments", name
    assert run(*link, "--json") == {"experiment_count": 1}
    assert "are one person in 1 experiment." in run(*link)
    assert run("select", name, "--unit", account, "--lookup-only", "--json")["reason"] == "sticky"
    reports = run("track", account, event, 83.5, "--event-id", "order", "--json")["reports"]
    assert [(each["experiment"], each["metric"], each["outcome"]) for each in reports] == [
        (name, "", "recorded"),
        (name, "bought", "recorded"),
    ]
    assert re.search("bought +a +duplicate", run("track", account, event, "--event-id", "order"))
    run("track", cookie, event, "-2.05e1")
    run("track", cookie, event)
    assert api.totals(name)["a"] == (1, 1, 64)

    assert run("forget", account, "--json") == {"experiments": [name]}
    assert "Nothing is erased" in run("forget", cookie)


def test_a_track_that_is_refused_fails_as_a_reward_would(api, command, name):
    api.create(name, reward_event=name, reward_max=5000)
    enrol(api, name, "ann")
    api.call(
        "Batch", tracks=[{"unit": "ann", "event": name, "event_id": str(n)} for n in range(1000)]
    )
    done = command("track", "ann", name, "--json")
    assert (done.returncode, len(json.loads(done.stdout)["reports"])) == (1, 1)
    assert done.stderr == f"error: the event is refused by {name} (TOO_MANY_REPORTS)\n"


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("track ann paid nan", 1, "VALUE is nan"),
        ("track ann paid 5 --evnt-id 7", 2, "--evnt-id"),
        ("track ann paid --evnt-id 7", 2, "--evnt-id"),
        ("track ann --dry-run", 2, "--dry-run"),
        ("link ann --alias undefined", 1, "--alias is 'undefined'"),
        ("link ann --alias bob --experiments absent", 1, "no experiment 'absent'"),
        ("link ann", 2, "--alias"),
    ],
)
def test_a_mistake_is_named_as_it_was_typed(command, line, status, words):
    done = command(*line.split())
    assert (done.returncode, done.stdout) == (status, "")
    assert words in done.stderr


CLEAN = "ann\nZoë\n42\nnobody\n"
SAVED = {
    "clean": CLEAN,
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "UTF-16": CLEAN.encode("utf-16"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "blanks and repeats": "\n ann \t\n\nZoë\xa0\n\ufeff42\nann\n \nnobody",
    "header": "User ID\n" + CLEAN,
    "quotes": '"user_id"\n"ann"\n"Zoë" \n42\n""\n"nobody"\n',
    "empty columns": ";id;\n;ann;\n;Zoë;\n;;\n;42;\n;nobody;\n",
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_ids_are_found_however_their_file_was_saved(api, command, save, name, content):
    api.create(name)
    enrol(api, name, "42", "unlisted", "Zoë", "ann")
    done = command("export", name, "--units", save(content))
    assert units_of(done.stdout) == ["42", None, "Zoë", "ann"]
    assert done.stderr == "Ids with no decision: 1 of 4, such as 'nobody'.\n"


def test_ids_come_from_standard_input_and_are_found_in_any_state(server, api, name):
    api.create(name)
    enrol(api, name, "id", "bob")
    api.call("ConcludeExperiment", name=name, winner="a")
    line = [*BANDITD, "export", name, "--units", "-", "--format", "csv", "--server", server.address]
    text = subprocess.check_output(line, input="id\n", text=True, env=environment())
    assert [row["unit"] for row in csv.DictReader(io.StringIO(text))] == ["id", ""]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("\nid,plan\nann,pro\n", "several columns in line 2, 'id,plan'"),
        ('"ann";"pro"\n', "several columns in line 1"),
        ("bob\nann\tpro\n", "several columns in line 2"),
        ("ann\n" + "é" * 513, "line 2: the id has over 1,024 bytes"),
        ("a\n" * 5_000_001, "give at most 5,000,000"),
        (b"PK\3\4\0\0", "is a workbook"),
    ],
    ids=["commas", "semicolons", "tab", "long", "many", "workbook"],
)
def test_a_file_that_is_no_list_of_ids_is_refused(api, command, save, name, content, words):
    api.create(name)
    enrol(api, name, "ann")
    done = command("export", name, "--format", "csv", "--units", save(content))
    assert (done.returncode, done.stdout) == (1, "")
    assert words in done.stderr


def test_ids_stay_text(run, command, api, save, name):
    cells = {
        '=HYPERLINK("x","y")': '\'=HYPERLINK("x","y")',
        "007": "'007",
        "Doe, Jane": "Doe, Jane",
        "auth0|5%s": "auth0|5%s",
        "a\x1b[2J\u2028b": r"a\x1b[2J\u2028b",
    }
    api.create(name)
    enrol(api, name, *cells, ' "x" ')
    export = "export", name, "--units", save("\n".join([*cells, '" ""x"" "']))
    assert units_of(run(*export)) == [*cells, ' "x" ']
    done = command(*export, "--format", "csv")
    assert "Ids changed to stay text in a spreadsheet: 3." in done.stderr
    rows = csv.DictReader(io.StringIO(done.stdout))
    assert [row["unit"] for row in rows] == [*cells.values(), ' "x" ']


def test_of_linked_ids_the_first_in_the_file_is_shown(api, command, save, name):
    api.create(name)
    enrol(api, name, "cookie")
    api.link("account", "cookie", name)
    done = command("export", name, "--units", save("account\ncookie\n"))
    assert units_of(done.stdout) == ["account"]
    assert re.fullmatch(r".*: 0 of 2\.\n.*shares their decision: 1\.\n", done.stderr)


def test_a_metric_named_unit_gives_way_only_to_the_ids(run, api, save, name):
    api.create(name, metrics=[{"name": "unit"}], segment_by=["unit"])
    api.report(name, api.select(name, unit="ann", context={"unit": "kg"}), 0.5, metric="unit")
    assert units_of(run("export", name)) == [0.5]
    (row,) = rows_of(run("export", name, "--units", save("ann")))
    assert (row["unit"], row["metric:unit"], row["context:unit"]) == ("ann", 0.5, "kg")


def test_an_archive_has_its_ids_when_it_is_resumed_or_settled(run, api, save, name):
    api.create(name, reward_window={"seconds": 1})
    ids = [f"user-{number}" for number in range(5000)]
    enrol(api, name, *ids)
    wait_for(lambda: not any(arm.pending for arm in api.audit(name).arms), "settling")
    export = "export", name, "--units", save("\n".join(reversed(ids)))
    rows = rows_of(run(*export, "--settled"))
    assert [row["unit"] for row in rows] == ids
    assert units_of(run(*export, "--settled", "--after", rows[4500]["cursor"])) == ids[4501:]
    events = rows_of(run(*export, "--events"))
    assert [each["unit"] for each in events if each["event"] == "decision"] == ids


def test_settled_is_refused_where_it_could_only_lose_the_ids(run, api, save, name):
    api.create(name)
    with pytest.raises(InvalidField, match="no --settled row would have one"):
        run("export", name, "--settled", "--units", save("ann"))


def test_a_viewer_gets_no_ids_and_no_rows(save, name):
    tokens = {"BANDITD_ADMIN_TOKEN": "a", "BANDITD_VIEWER_TOKEN": "v"}
    with Server(env=tokens) as server, Api(server.address, "a") as api:
        api.create(name)
        env = {"BANDITD_TOKEN": "v", "BANDITD_SERVER": server.address}
        done = banditd("export", name, "--spreadsheet", "--units", save("a"), env=env, check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert "use the admin token" in done.stderr
