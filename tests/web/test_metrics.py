import time
from types import SimpleNamespace
from unittest.mock import AsyncMock

from prometheus_client import CollectorRegistry

from banditd_service.domain.errors import StateDamaged
from banditd_service.web.metrics import MetricsPage
from tests.support.api import refused
from tests.support.guarded import awaiting_refunds, retired_for_refunds
from tests.support.http import fetch, scrape
from tests.support.server import Server
from tests.support.waiting import wait_for


def test_metrics_count_what_happened_and_take_no_label_from_a_caller():
    with Server() as server:
        api = server.api
        api.create("shop")
        decisions = api.select_many("shop", 30)
        api.report_many("shop", [(decision, decision.arm == "a") for decision in decisions])
        api.report("shop", decisions[0], 1)
        api.call("Batch", selects=[{"experiment": "invented"}])
        with refused("NOT_FOUND"):
            api.select("invented")
        wait_for(lambda: figures_of(server, "shop"))
        metrics, regret = scrape(server), api.audit("shop").regret

    assert metrics["banditd_calls_total", "OK", "Batch"] == 3
    assert metrics["banditd_calls_total", "NOT_FOUND", "SelectArm"] == 1
    assert metrics["banditd_call_seconds_count", "ReportReward"] == 1
    assert metrics["banditd_batch_items_sum",] == 61
    assert metrics["banditd_batch_item_errors_total", "NOT_FOUND"] == 1
    assert metrics["banditd_rewards_total", "recorded"] == 30
    assert metrics["banditd_rewards_total", "duplicate"] == 1
    assert metrics["banditd_redis_seconds_count",] >= 3
    assert metrics["banditd_redis_up",] == 1
    assert metrics["banditd_experiment_pulls_total", "shop"] == 30
    for figure in ("estimate", "lower", "upper"):
        assert metrics["banditd_experiment_regret", "shop", figure] == getattr(regret, figure)
    assert "invented" not in str(metrics)


def figures_of(server, name):
    prefix, metrics = "banditd_experiment_", scrape(server)
    return {
        (metric.removeprefix(prefix), *(each for each in labels if each != name)): value
        for (metric, *labels), value in metrics.items()
        if metric.startswith(prefix) and name in labels and "regret" not in metric
    }


def test_an_experiments_state_winner_and_warnings_are_series_that_outlast_an_outage(
    own_server, redis
):
    api = own_server.api
    for name in ("won", "by-hand", "damaged"):
        api.create(name, uniform_share=1)
    api.report_many("won", [(each, each.arm == "b") for each in api.select_many("won", 200)])
    api.call("Batch", rewards=[{"experiment": "won", "unit": "unknown", "reward": 1}] * 20)
    api.call("ConcludeExperiment", name="by-hand", winner="a")
    concluded = api.call("ListChanges", name="by-hand").changes[-1].time.ToMilliseconds() / 1000
    for method in ("PauseExperiment", "ResumeExperiment", "PauseExperiment"):
        api.call(method, name="by-hand")
    redis.client.set("banditd:{damaged}:counts", "rubbish")

    won = {
        ("pulls_total",): 200,
        ("rewards_total",): 200,
        ("state", "running"): 1,
        ("winner", "b"): 1,
        ("warning", "false", "unknown_units"): 1,
    }
    wait_for(lambda: figures_of(own_server, "won") == won)
    assert figures_of(own_server, "damaged") == {("state", "unreadable"): 1}
    assert figures_of(own_server, "by-hand") == {
        ("pulls_total",): 0,
        ("rewards_total",): 0,
        ("state", "paused"): 1,
        ("concluded_timestamp_seconds",): concluded,
    }
    redis.kill()
    stale_at = time.monotonic() + 6
    wait_for(lambda: scrape(own_server)["banditd_redis_up",] == 0 and time.monotonic() > stale_at)
    assert figures_of(own_server, "won") == won


async def test_an_audit_that_fails_unforeseen_keeps_no_series_from_the_others(caplog):
    service = SimpleNamespace(
        management=SimpleNamespace(names=AsyncMock(return_value=["first", "second"])),
        catalog=SimpleNamespace(use=AsyncMock(side_effect=[ZeroDivisionError, StateDamaged])),
    )
    page = MetricsPage(service, CollectorRegistry())
    for _ in range(20):  # a scrape waits only so long for the figures
        if b"second" in (text := await page.write()):
            break
    for name in ("first", "second"):
        assert f'_state{{experiment="{name}",state="unreadable"}} 1.0' in text.decode()
    assert "ZeroDivisionError" in caplog.text


def test_a_wait_for_a_guardrail_is_not_counted_as_harm(own_server):
    def warnings(name):
        return [key[1:] for key in figures_of(own_server, name) if key[0] == "warning"]

    awaiting_refunds(own_server.api, "waits")
    retired_for_refunds(own_server.api, "harmed")
    wait_for(lambda: warnings("waits"))
    assert warnings("waits") == [("true", "guardrail_wait")]
    assert warnings("harmed") == [("false", "guardrail")]


def test_past_200_experiments_running_ones_and_the_latest_concluded_keep_their_series(own_server):
    api, names = own_server.api, [f"e{index:03}" for index in range(203)]
    for name in names:
        api.create(name)
    api.call("PauseExperiment", name="e000")
    for name in ("e002", "e003", "e001"):
        api.call("ConcludeExperiment", name=name, winner="a")
    wait_for(lambda: figures_of(own_server, "e201"))
    metrics = scrape(own_server)
    have = {key[1] for key in metrics if key[0] == "banditd_experiment_state"}
    assert set(names) - have == {"e000", "e002", "e003"}
    assert metrics["banditd_experiments_truncated",] == 1


def test_metrics_need_a_viewers_token_and_health_needs_none():
    with Server(env={"BANDITD_VIEWER_TOKEN": "v", "BANDITD_CLIENT_TOKEN": "c"}) as server:
        statuses = [
            fetch(f"{server.http_url}/metrics", token)[0] for token in (None, "x", "c", "v")
        ]
        assert statuses == [401, 401, 403, 200]
        assert fetch(f"{server.http_url}/healthz")[0] == 200
