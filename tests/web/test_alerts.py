"""The rules in deploy/prometheus, under Prometheus itself."""

import json
import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import yaml

from banditd_service.app.audits import GUARDRAIL_WAIT
from banditd_service.stats.audit import warnings
from tests.support.guarded import awaiting_refunds, retired_for_refunds
from tests.support.http import fetch
from tests.support.redis_server import need
from tests.support.release import ROOT
from tests.support.samples import aimed_at
from tests.support.server import Server
from tests.support.waiting import free_port, wait_for

DEPLOY = ROOT / "deploy/prometheus"


def test_each_rule_fires_when_it_should_and_only_then():
    cases = Path(__file__).with_name("alerts_test.yml")
    for arguments in ("check", "config", DEPLOY / "prometheus.yml"), ("test", "rules", cases):
        done = subprocess.run([need("promtool"), *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


def test_every_warning_that_the_webhook_tells_of_has_an_alert_and_no_other_has(tmp_path):
    rows = [each for each in vars(warnings).values() if isinstance(each, warnings.Template)]
    cases = {(each.kind.value, each.holds_winner_back, "running") for each in rows}
    cases -= {("guardrail", False, "running")}  # a retirement, which the webhook tells as a change
    cases |= {(kind, True, "running") for kind in (GUARDRAIL_WAIT, "late_rewards")}
    cases |= {("harmful_arm", False, "concluded"), ("reversal", True, "concluded")}
    series, firing = [], []
    for number, (kind, holds, state) in enumerate(cases):
        label = f'experiment="{number}"'
        warning = f'warning{{{label}, kind="{kind}", holds_winner_back="{str(holds).lower()}"}}'
        for each in warning, f'state{{{label}, state="{state}"}}':
            series.append({"series": f"banditd_experiment_{each}", "values": "1x15"})
        if kind == "harmful_arm" or (holds and state == "running"):
            firing.append({"labels": f"{{{label}}}", "value": 1})
    count = 'count by (experiment) (ALERTS{alertstate="firing"})'
    check = {"expr": count, "eval_time": "11m", "exp_samples": firing}
    test = {"interval": "1m", "input_series": series, "promql_expr_test": [check]}
    file = tmp_path / "test.yml"
    file.write_text(yaml.dump({"rule_files": [str(DEPLOY / "alerts.yml")], "tests": [test]}))
    done = subprocess.run([need("promtool"), "test", "rules", file], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_rules_read_only_series_that_the_service_has(server):
    declared = set(re.findall(r"# TYPE (\w+)", fetch(f"{server.http_url}/metrics")[1]))
    read = re.findall(r"banditd_\w+", (DEPLOY / "alerts.yml").read_text())
    assert {name.removesuffix("_sum") for name in read} <= declared


def test_prometheus_tells_of_a_winner_that_concluded_before_any_scrape_and_of_a_guardrail(tmp_path):
    def firing():
        with suppress(OSError, ValueError):  # it is starting
            alerts = json.loads(fetch(f"http://{address}/api/v1/alerts")[1])["data"]["alerts"]
            return {each["annotations"]["summary"] for each in alerts if each["state"] == "firing"}

    address, winner = f"127.0.0.1:{free_port()}", 'Größe "XL" \\'
    command = [
        need("prometheus"),
        "--config.file=prometheus.yml",
        f"--web.listen-address={address}",
    ]
    with Server() as server:
        api = server.api
        api.create("won", ["a", winner], uniform_share=1, auto_conclude={})
        api.report_many("won", [(each, each.arm == winner) for each in api.select_many("won", 200)])
        retired_for_refunds(api, "harmed")
        awaiting_refunds(api, "waits")
        wait_for(lambda: api.get("won").winner)

        shutil.copy(DEPLOY / "alerts.yml", tmp_path)
        config = aimed_at(server, (DEPLOY / "prometheus.yml").read_text())
        (tmp_path / "prometheus.yml").write_text(config.replace("15s", "2s"))
        with subprocess.Popen([*command, "--storage.tsdb.path=data"], cwd=tmp_path) as prometheus:
            try:
                told = {f"{winner} has won won.", "An arm of harmed has harmed a guardrail."}
                wait_for(lambda: firing() == told, "both alerts")
            finally:
                prometheus.kill()
