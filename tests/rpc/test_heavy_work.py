"""The child process that computes audits and whatever else would hold up selections."""

import asyncio
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from banditd_service import heavy
from banditd_service.domain import errors
from banditd_service.store.damage import damaged
from tests.support.api import refused
from tests.support.http import scrape
from tests.support.server import Server
from tests.support.waiting import wait_for


def heavy_children(pid):
    found = []
    for child in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.Error):
            found += [child] * ("banditd_service.heavy" in child.cmdline())
    return found


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def child_after_an_audit(server, name="shop"):
    server.api.create(name)
    server.api.audit(name)
    (child,) = heavy_children(server.process.pid)
    return child


def test_small_experiments_are_managed_without_it_and_large_ones_in_it():
    with Server() as server:
        api = server.api
        api.create("small", [{"name": arm, "payload": "x" * 16_000} for arm in "ab"])
        api.update("small", description="changed")
        api.call("AddArm", name="small", arm={"name": "c"})
        api.call("ListChanges", name="small")
        api.call("ListExperiments")
        assert len(api.get("small").arms) == 3
        assert not heavy_children(server.process.pid)

        created = api.create("large", map(str, range(2000)))
        (child,) = heavy_children(server.process.pid)
        assert child.nice() > psutil.Process(server.process.pid).nice()
        assert api.create("large", map(str, range(2000))) == created == api.get("large")
        changed = api.update("large", arms=[{"name": str(n), "payload": "p"} for n in range(2000)])
        assert changed == api.get("large") != created
        with refused("ALREADY_EXISTS", "the number of arms was 2000", reason="EXPERIMENT_EXISTS"):
            api.create("large")
        with refused("INVALID_ARGUMENT", "'0' twice", reason="INVALID_FIELD"):
            api.create("twice", "0" * 2000)


def test_selections_go_on_while_it_is_stuck_and_it_is_replaced_when_it_dies():
    with Server() as server:
        api, child = server.api, child_after_an_audit(server)
        child.suspend()
        audit = api.start("AuditRegret", name="shop")
        assert [api.select("shop").round for _ in range(50)] == list(range(1, 51))
        assert not audit.done()
        child.kill()
        with refused("INTERNAL", "heavy work was ended by signal 9"):
            audit.result()
        assert api.audit("shop").rounds == 50
        assert "heavy work was ended by signal 9" in server.log


def test_a_frozen_one_is_replaced():
    with Server() as server:
        child = child_after_an_audit(server)
        child.suspend()
        with refused("INTERNAL", "heavy work was silent"):
            server.api.audit("shop")
        assert has_ended(child)
        assert server.api.audit("shop").rounds == 0


async def test_a_job_may_take_longer_than_a_silence_may():
    assert await heavy.run(time.sleep, 12) is None


@pytest.mark.parametrize("end", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_it_ignores_signals_to_stop_and_ends_with_the_service(end):
    with Server(fresh=True) as server:
        child = child_after_an_audit(server)
        child.send_signal(signal.SIGINT)
        child.terminate()
        server.api.audit("shop")
        assert heavy_children(server.process.pid) == [child]
        server.process.send_signal(end)
        assert server.process.wait(30) == (-end if end is signal.SIGKILL else 0)
        wait_for(lambda: has_ended(child), "the child's end")
        assert "heavy work" not in server.log


@pytest.mark.skipif(sys.platform != "linux", reason="--workers needs Linux")
@pytest.mark.parametrize("end", [signal.SIGTERM, signal.SIGKILL])
def test_those_of_workers_and_of_their_parent_end_with_the_replica(redis, end):
    with Server(redis.url, "--workers", 2, fresh=True) as server:
        child_after_an_audit(server)
        wait_for(lambda: ("banditd_experiment_pulls_total", "shop") in scrape(server))
        children = heavy_children(server.process.pid)
        assert len(children) == 2
        server.process.send_signal(end)
        wait_for(lambda: all(map(has_ended, children)), "the children's end")


@pytest.mark.parametrize("end", ["return", "os.kill(os.getpid(), 9)"])
def test_an_endless_job_neither_delays_an_exit_nor_outlives_it(end):
    program = f"""
import asyncio, os, time
from banditd_service import heavy
async def main():
    endless = asyncio.create_task(heavy.run(time.sleep, 3600))
    await asyncio.sleep(0)
    print(await heavy.run(os.getpid), flush=True)
    {end}
asyncio.run(main())
"""
    # The child has these pipes too, so this returns only once both have ended.
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert (done.stdout.strip().isdigit(), done.stderr) == (True, b"")


async def test_a_job_that_ends_it_fails_alone_among_those_of_its_kind():
    jobs = heavy.run(os._exit, 3), heavy.run(abs, -1, kind=os._exit)
    failure, following = await asyncio.gather(*jobs, return_exceptions=True)
    assert (type(failure), following) == (errors.Internal, 1)
    assert "ended with status 3" in str(failure)


async def test_a_long_job_holds_up_only_its_own_kind_even_when_its_caller_has_gone(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    (file := tmp_path / "file").write_text("next")
    paths = pipe, tmp_path / "never read", file
    long, dropped, following = (asyncio.create_task(heavy.run(Path.read_text, p)) for p in paths)
    await asyncio.sleep(0)
    long.cancel()
    dropped.cancel()
    await heavy.run(time.sleep, 0.05)
    assert not following.done()
    await heavy.run(Path.write_text, pipe, "for nobody")
    assert await following == "next"


async def test_what_a_job_raises_or_logs_reaches_the_service(caplog):
    with pytest.raises(ValueError, match="not a number"):
        await heavy.run(int, "not a number")
    with pytest.raises(TypeError, match="pickle"):
        await heavy.run(memoryview, b"a result that cannot cross")
    error = await heavy.run(damaged, "shop", "rubbish in cells")
    assert (type(error), error.reason) == (errors.StateDamaged, "STATE_DAMAGED")
    assert [(each.levelname, each.message in str(error)) for each in caplog.records] == [
        ("ERROR", True)
    ]
