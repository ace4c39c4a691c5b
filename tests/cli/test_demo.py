import json
import os
import re
import subprocess

from tests.support.api import Api
from tests.support.http import fetch
from tests.support.server import BANDITD, banditd, environment
from tests.support.waiting import wait_for


def test_the_default_scenario_finds_the_best_arm_even_without_redis():
    done = banditd("demo", "--json", env={"PATH": os.devnull})
    audit = json.loads(done.stdout)
    assert audit["winner"] == max(audit["true_means"], key=audit["true_means"].get)
    assert audit["true_regret"] < audit["even_split_regret"] / 4
    assert "fakeredis" in done.stderr


def test_counts_give_the_arms_the_rates_and_the_traffic(tmp_path):
    file = tmp_path / "counts.csv"
    file.write_text("test,arm,impressions,clicks\n1,[a],900,90\n1,b,600,300\n2,a,9,1\n2,b,9,2\n")
    assert "pick one, such as --test 1" in banditd("demo", "--counts", file, check=False).stderr
    shown = banditd("demo", "--counts", file, "--test", 1, "--policy", "imed").stdout
    assert shown.startswith("Conclude the experiment on 'b'. 'b' wins")
    assert all(text in shown for text in ("[a]", "after 1,500 rounds"))
    assert re.search(r"an even split +450 +300 ", shown)


def test_keep_serves_a_dashboard_with_visitors_until_stopped_and_leaves_nothing(tmp_path, scratch):
    notes = tmp_path / "notes"
    with notes.open("w") as file:
        command, env = [*BANDITD, "demo", "--keep"], environment({"TMPDIR": scratch})
        demo = subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=file)

    def announcement():
        assert demo.poll() is None, notes.read_text()
        return re.search(r"Dashboard: (\S+)\n.*--server (\S+)\n", notes.read_text())

    try:
        dashboard, address = wait_for(announcement, "the demo's addresses").groups()
        assert fetch(dashboard)[0] == 200
        with Api(address) as api:
            rounds = api.audit("demo").rounds
            wait_for(lambda: api.audit("demo").rounds > rounds, "more visitors")
            for share in (0.5, 0.1):  # most visitors are now not enrolled, and it goes on
                api.update("demo", traffic_share=share)
                rounds = api.audit("demo").rounds
                wait_for(lambda r=rounds: api.audit("demo").rounds > r, "a share of them")
    finally:
        demo.terminate()
        demo.wait(30)
    assert "Traceback" not in notes.read_text()
    assert list(scratch.iterdir()) == []


def test_a_file_of_users_gives_amounts_and_contexts(tmp_path):
    file = tmp_path / "users.csv"
    rows = "phone,a,30\nphone,b,0\npc,a,0\npc,b,20\nphone,a,10\nphone,b,0\npc,a,0\npc,b,20\n"
    file.write_text("Gerät,variant,paid\n" + rows * 100, encoding="utf-8")
    flags = "--arm-column variant --reward-column paid --segment-column Gerät --policy thompson"
    audit = json.loads(banditd("demo", "--counts", file, *flags.split(), "--json").stdout)
    assert (audit["rounds"], audit["true_means"]) == (800, {"a": 10, "b": 10})
    assert audit["even_split_regret"] == 800 * 10
    assert audit["true_regret"] < audit["even_split_regret"] / 3
    assert {each["value"]: each["favourite"] for each in audit["segments"]} == {
        "phone": "a",
        "pc": "b",
    }
