from datetime import timedelta

import grpc
import pytest

from banditd import AsyncClient, AutoConclude, ChangeKind, Client, Conflict, FieldChange
from tests.support.waiting import wait_for


def test_the_last_thousand_changes_outlive_the_log(server, shared_redis, name):
    with Client(server.address, actor="Zoë") as bandit:
        bandit.create(name, ["a", "b"], reward_window=1, log_retention=0)
        for number in range(1, 1003):
            server.api.update(name, description=str(number))
        bandit.pause(name)
        # Only the checkpoint and the totals. An export that the trimming overtakes fails.
        wait_for(lambda: len(server.api.export(name)) == 2, ignoring=[grpc.RpcError])
        *updates, pause = bandit.changes(name)
    assert [int(each.fields[0].after) for each in updates] == list(range(4, 1003))
    assert (pause.kind, pause.actor) == (ChangeKind.PAUSED, "admin Zoë")
    assert pause.fields == (FieldChange("state", "running", "paused"),)
    assert timedelta(0) <= pause.time - updates[0].time < timedelta(minutes=5)
    assert len(server.api.call("ListChanges", name=name, page_size=5000).changes) == 100
    stored = shared_redis.client.hkeys(f"banditd:{{{name}}}:meta")
    assert sum(field.startswith("recorded:") for field in stored) == 1000


async def test_an_etag_guards_arms_too(server, name):
    async with AsyncClient(server.address) as bandit:
        first = await bandit.create(name, ["a", "b"])
        second = await bandit.add_arm(name, "c", etag=first.etag)
        for change in (bandit.add_arm, bandit.retire_arm):
            with pytest.raises(Conflict, match="has changed since"):
                await change(name, "b", etag=first.etag)
        await bandit.retire_arm(name, "b", etag=second.etag)
        kinds = [each.kind for each in await bandit.changes(name)]
    assert kinds == ["created", "arm_added", "arm_retired"]


def test_an_automatic_conclusion_is_the_services_own(server, name):
    with Client(server.address, timeout=30) as bandit:
        bandit.create(name, ["a", "b"], uniform_share=1, auto_conclude=AutoConclude())
        bandit.report_many((each, each.arm == "b") for each in bandit.select_many([name] * 200))
        wait_for(lambda: bandit.get(name).winner == "b")
        last = bandit.changes(name)[-1]
    assert (last.kind, last.actor) == ("concluded", "banditd (auto_conclude)")
