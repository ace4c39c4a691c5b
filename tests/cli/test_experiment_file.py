import re

import pytest

from banditd_service.domain.errors import InvalidField

DEFINITION = """\
name = "{name}"
policy = "thompson"
reward_window = "2h"
uniform_share = 0.2

[[arms]]
name = "blue"

[[arms]]
name = "grün"
payload = '{{"size": 2}}'

[auto_conclude]
min_duration = "7d"
"""


@pytest.mark.parametrize(
    ("encoding", "newline", "frame"),
    [
        ("utf-8", "\n", "{}"),
        ("utf-8-sig", "\r\n", "{}"),
        ("utf-16", "\r\n", "{}"),
        ("utf-8", "\r", "{}"),
        ("utf-8", "\r\n", "\n```toml\n{}```\n"),
    ],
)
def test_a_file_defines_an_experiment_however_it_was_saved(
    run, name, tmp_path, encoding, newline, frame
):
    file = tmp_path / "experiment.toml"
    file.write_text(frame.format(DEFINITION.format(name=name)), encoding=encoding, newline=newline)
    created = run("create", "--file", file, "--json")
    assert (created["policy"], created["reward_window"]) == ("thompson", 7200)
    assert created["arms"][1] == {
        "name": "grün",
        "payload": '{"size": 2}',
        "retired": False,
        "prior": None,
        "retired_for": "",
        "weight": 1,
    }
    assert created["auto_conclude"]["min_duration"] == 7 * 86_400
    assert run("create", "--file", file, "--json") == created


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("reward_window", "reward-windw", "did you mean 'reward_window'?"),
        ("payload", "paylod", "'arms[1].paylod' is no setting; did you mean 'payload'?"),
        ("min_duration", "control", "move it above the first [section]"),
        ("uniform_share = 0.2", 'reward_max = "20"', "is '20'; use a number without quotes"),
        ("0.2", "20", "uniform_share is 20.0; use a number from 0 to 1 or a percentage"),
        ('"2h"', "7200", "reward_window is '7200'; use a duration"),
        ('name = "blue"', "", "arms[0].name is missing"),
        ('"thompson"', "thompson", "line 2, column 10), in 'policy = thompson'; put quotes"),
        ("policy = ", "policy\xa0= ", r"line 2, column 7). That is a no-break space, '\xa0'"),
        ('"2h"', "“2h”", "line 3, column 17). That is a left double quotation mark"),
        ("uniform_share", "\u200buniform_share", "That is a zero width space"),
        ("[auto_conclude]", "```", "in '```'"),
    ],
)
def test_a_mistake_is_named_with_its_fix(run, name, tmp_path, old, new, words):
    file = tmp_path / "experiment.toml"
    file.write_text(DEFINITION.format(name=name).replace(old, new), encoding="utf-8")
    with pytest.raises(InvalidField, match=re.escape(words)):
        run("create", "--file", file)
