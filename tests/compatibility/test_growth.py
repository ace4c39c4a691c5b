"""A next release, made by the steps of docs/architecture.md, beside the release.

It adds a policy, a setting with a key of its own, and a setting within a group.
"""

import ast
import json
import re
import shutil
import subprocess
import sys

import pytest

from banditd_service.store.codec import NEWEST_FORMAT
from tests.faults.record_format import dump
from tests.support.api import refused
from tests.support.http import fetch
from tests.support.redis_server import RedisServer
from tests.support.release import ROOT, code_from
from tests.support.server import Server, banditd

SERVICE = "service/banditd_service"
NEW_FILES = {
    f"{SERVICE}/stats/policies/greedy.py": """
from banditd_service.domain.experiment import Policy

POLICY = Policy("greedy", "Greedy")

def score(view):
    return view.mean

def index(scores, rewards):
    return scores
""",
    f"{SERVICE}/store/lua/policies/greedy.lua": """
local policy = {cost = 1}

function policy.index()
  return function(_, mean) return mean end
end

return policy
""",
}
# In each file, a new line for each of some declarations, by their names.
ADDITIONS = {
    "proto/banditd/v1/banditd.proto": {
        "Policy": "POLICY_GREEDY = 99;",
        "Experiment": "google.protobuf.Duration warm_up = 99;",
        "AutoConclude": "bool quietly = 99;",
    },
    "client/banditd/_experiments.py": {
        "Policy": '    GREEDY = "greedy"',
        "Experiment": "    warm_up: timedelta = timedelta()",
        "ChangeableSettings": "    warm_up: timedelta | float | None",
        "AutoConclude": "    quietly: bool = False",
    },
    f"{SERVICE}/domain/experiment.py": {
        "Experiment": "    warm_up_ms: int = setting("
        'kinds.Duration(high=60_000), "Time to warm up.", default=0, may_change=True)',
        "AutoConclude": '    quietly: bool = setting(kinds.Flag(), "Say nothing.", default=False)',
    },
    f"{SERVICE}/store/codec.py": {"_EARLIER_OMISSIONS": '_EARLIER_OMISSIONS["warm_up_ms"] = 0'},
    f"{SERVICE}/store/keys.py": {
        "_FEATURE_PARTS": '_FEATURE_PARTS["warmth"] = lambda each: each.warm_up_ms > 0'
    },
}


def add_to(file, name, line):
    """At the end of a message or an enum, or just after a class or a variable in Python."""
    text = file.read_text()
    if file.suffix == ".proto":
        found = re.search(rf"^(message|enum) {name} {{.*?^}}", text, re.MULTILINE | re.DOTALL)
        end = text.count("\n", 0, found.end())
    else:
        (end,) = (
            node.end_lineno
            for node in ast.parse(text).body
            if (isinstance(node, ast.ClassDef) and node.name == name)
            or (isinstance(node, ast.AnnAssign) and node.target.id == name)
        )
    lines = text.split("\n")
    file.write_text("\n".join([*lines[:end], line, *lines[end:]]))


@pytest.fixture(scope="module")
def next_release(tmp_path_factory):
    tree = tmp_path_factory.mktemp("next")
    for part in ("client", "service", "proto"):
        shutil.copytree(ROOT / part, tree / part, ignore=shutil.ignore_patterns("__pycache__"))
    for path, text in NEW_FILES.items():
        (tree / path).write_text(text)
    for path, additions in ADDITIONS.items():
        for name, line in additions.items():
            add_to(tree / path, name, line)
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-Iproto", "--python_out=client"]
    subprocess.run([*protoc, "banditd/v1/banditd.proto"], cwd=tree, check=True)
    return tree


@pytest.fixture(scope="module")
def shared_redis(tmp_path_factory):
    """This module's own, since neither of its replicas can read what the working tree writes."""
    with RedisServer(tmp_path_factory.mktemp("redis")) as redis:
        yield redis


@pytest.fixture(scope="module")
def old(release, shared_redis):
    with Server(shared_redis.url, env=code_from(release)) as server:
        yield server


@pytest.fixture(scope="module")
def newer(next_release, shared_redis):
    with Server(shared_redis.url, env=code_from(next_release)) as server:
        yield server


@pytest.fixture
def run(next_release, newer):
    def run(*arguments, **options):
        env = code_from(next_release) | {"BANDITD_SERVER": newer.address}
        return banditd(*arguments, env=env, **options)

    return run


@pytest.fixture
def stored(shared_redis, name):
    """The experiment's keys by part."""

    def stored():
        keys = dump(shared_redis.client, f"banditd:{{{name}}}:*")
        return {key.rpartition(":")[2]: value for key, value in keys.items()}

    return stored


def check_the_release_refuses(old, name, stored):
    def definition():
        meta = stored()["meta"]["hash"]
        return [meta[field] for field in ("format", "settings", "arms", "rounds", "events")]

    before = definition()
    for method in ("GetExperiment", "AuditRegret", "PauseExperiment", "DeleteExperiment"):
        with refused("FAILED_PRECONDITION", reason="FORMAT_TOO_NEW"):
            old.api.call(method, name=name)
    with refused("FAILED_PRECONDITION", reason="FORMAT_TOO_NEW"):
        old.api.select(name)
    assert (definition(), before[0]) == (before, str(NEWEST_FORMAT))


def test_an_experiment_of_the_release_takes_a_new_setting(
    old, newer, run, name, stored, shared_redis
):
    old.api.create(name)
    decision = old.api.select(name, unit="u")
    run("create", name, "a", "b")
    assert "warmth" not in stored()

    assert "warm up        30s" in run("update", name, "--warm-up", "30s").stdout
    check_the_release_refuses(old, name, stored)
    assert "warmth" in stored()
    assert "Warm up" in fetch(f"{newer.http_url}/experiment?name={name}")[1]
    assert newer.api.select(name, unit="u").decision_id == decision.decision_id
    assert newer.api.report(name, decision, 1).observations == 1

    shared_redis.client.delete(f"banditd:{{{name}}}:warmth")
    with refused("DATA_LOSS"):
        newer.api.select(name)
    run("delete", name)
    assert stored() == {}


def test_a_key_that_is_no_longer_needed_is_deleted_with_its_experiment(
    old, newer, run, name, stored
):
    run("create", name, "a", "b", "--warm-up", "1s")
    assert "warmth" in stored()
    run("update", name, "--warm-up", "0s")
    check_the_release_refuses(old, name, stored)
    assert newer.api.select(name).round == 1
    newer.api.call("DeleteExperiment", name=name)
    assert stored() == {}


def test_a_new_setting_is_checked_compared_and_read_from_files(old, run, name, stored, tmp_path):
    too_long = run("create", name, "a", "b", "--warm-up", "2m", check=False)
    assert "--warm-up is 2m; use 0s to 1m" in too_long.stderr
    file = tmp_path / "experiment.toml"
    file.write_text(
        f'name = "{name}"\narms = ["a", "b"]\nuniform_share = 1\n[auto_conclude]\nquietly = true'
    )
    assert json.loads(run("create", "--file", file, "--json").stdout)["auto_conclude"]["quietly"]
    check_the_release_refuses(old, name, stored)
    other = run("create", name, "a", "b", "--uniform-share", 1, "--auto-conclude", check=False)
    assert "--quietly was 'on', not 'off'" in other.stderr


def test_a_new_policy_is_served_verified_and_simulated(old, newer, run, name, stored):
    run("create", name, "a", "b", "--policy", "greedy")
    check_the_release_refuses(old, name, stored)
    first, second = newer.api.select_many(name, 2)
    newer.api.report_many(name, [(first, 0), (second, 1)])
    assert {decision.arm for decision in newer.api.select_many(name, 20)} == {"b"}
    assert json.loads(run("verify", name, "--json").stdout)["recomputed"] == 22
    assert "greedy" in run("simulate", "--means", ".1,.9", "--horizon", 50, "--runs", 2).stdout
