"""The service in this process, with no transport."""

import asyncio
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from banditd_service.app.access import Access
from banditd_service.app.config import Config, Endpoint
from banditd_service.app.health import Health
from banditd_service.app.service import open_service
from banditd_service.app.upkeep import Upkeep
from banditd_service.domain import errors
from banditd_service.domain.traffic import ANYONE, Batch, Outcome, Report
from banditd_service.store.redis.private import PrivateRedis
from banditd_service.store.redis.router import Router
from tests.stats.snapshots import experiment
from tests.support.redis_server import need


@asynccontextmanager
async def running(redis="memory://", folder=Path(), **environment):
    config = Config(Endpoint("127.0.0.1", 0), None, redis, folder, max_calls=2)
    async with open_service(config, Access(environment)) as service:
        yield service


def caller(token=""):
    return SimpleNamespace(
        header=lambda _: f"Bearer {token}",
        seconds_left=lambda: 1,
        held=0,
        read=lambda _: asyncio.sleep(0, b"ask"),
    )


def counted(service, method, code):
    labels = {"method": method, "code": code}
    return service.metrics.registry.get_sample_value("banditd_calls_total", labels)


async def test_roles_admission_and_metrics_hold_for_any_transport(caplog):
    async with running(BANDITD_CLIENT_TOKEN="secret") as service:

        def call(serve, method="SelectArm", token="secret"):
            return service.gate.unary(method, caller(token), serve)

        async def answer(_):
            await asyncio.sleep(0)
            return "an answer"

        calls = [call(answer, token="wrong"), call(answer, "DeleteExperiment")]
        calls += [call(lambda _: {}["a bug"]), call(answer), call(answer), call(answer)]
        assert list(map(type, await asyncio.gather(*calls, return_exceptions=True))) == [
            *(errors.TokenInvalid, errors.RoleForbidden, errors.Internal),
            *(str, str, errors.Overloaded),
        ]
        codes = ("OK", "UNAUTHENTICATED", "RESOURCE_EXHAUSTED", "INTERNAL")
        assert [counted(service, "SelectArm", code) for code in codes] == [2, 1, 1, 1]
    assert "a bug" in caplog.text


async def test_a_request_that_took_most_of_its_time_to_arrive_is_served_by_an_idle_replica():
    async with running() as service:
        large, slow = caller(), caller()
        large.read = lambda _: asyncio.sleep(0, bytes(1_000_000))
        slow.read, slow.seconds_left = lambda _: asyncio.sleep(2.1, b"ask"), lambda: 4
        for each in large, slow:
            assert await service.gate.unary("Batch", each, lambda _: asyncio.sleep(0, "served"))


async def test_batch_rules_hold_for_any_transport():
    async with running() as service:
        await service.management.create(experiment(2), "admin")
        first = await service.dispatcher.serve_one("test", ANYONE)
        reports = [("test", Report(first.id, reward=1.0))]
        batch = Batch(3, reports, [], [("absent", ANYONE), ("test", ANYONE)])
        _, (receipt,), _, (missing, second) = await service.dispatcher.serve_batch(batch)
        assert (receipt.outcome, second.round) == (Outcome.RECORDED, 2)
        assert isinstance(missing, errors.ExperimentNotFound)

        never_read = iter(pytest.fail, None)
        with pytest.raises(errors.BatchTooLarge):
            await service.dispatcher.serve_batch(Batch(10_001, *[never_read] * 3))


@pytest.mark.parametrize(
    ("owner", "chore"),
    [
        (Upkeep, "run"),
        (Router, "follow_failovers"),
        (Health, "follow_redis"),
        (Access, "follow_files"),
        (PrivateRedis, "restart_when_ended"),
    ],
)
async def test_a_background_task_that_raises_is_logged_and_restarted(
    monkeypatch, caplog, tmp_path, owner, chore
):
    need("redis-server")
    starts, restarted = [], asyncio.Event()

    async def fail_once(self):
        starts.append(self)
        if len(starts) == 1:
            raise RuntimeError("out of the blue")
        restarted.set()

    monkeypatch.setattr(owner, chore, fail_once)
    async with running(None, tmp_path):
        await asyncio.wait_for(restarted.wait(), 30)
    assert "failed and is restarted" in caplog.text
    assert "out of the blue" in caplog.text
