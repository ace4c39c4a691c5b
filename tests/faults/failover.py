"""A Sentinel failover under load."""

import time

from redis import RedisError

from tests.faults.rig import wait_until_answering
from tests.support.ledger import Ledger
from tests.support.redis_server import RedisSentinel
from tests.support.server import Server
from tests.support.waiting import wait_for

LAG_SECONDS = 0.5


def fail_over(folder, *, wait_replicas, lagging, seed=1):
    """Kills the primary; with `lagging`, a moment after its replica lost touch with it.

    Returns the ledger, its losses, and the seconds from the kill until traffic flowed again.
    """
    flags = ("--wait-replicas", wait_replicas)
    with (
        RedisSentinel(folder) as sentinel,
        Server(sentinel.url, *flags) as one,
        Server(sentinel.url, *flags, "--seed", 2) as other,
    ):
        primary, replica = sentinel.servers
        sentinel.wait_until_watched()
        with Ledger([one, other], "failover", seed=seed) as ledger:
            ledger.wait_for_traffic(500)
            if lagging:
                replica.client.config_set("masterauth", "wrong")
                primary.client.client_kill_filter(_type="replica")
                time.sleep(LAG_SECONDS)
            primary.kill()
            killed = time.monotonic()
            wait_for(replica.is_primary, "promotion", ignoring=[RedisError])
            if wait_replicas:  # the new primary needs a replica of its own
                primary.arguments = ["--replicaof", "127.0.0.1", str(replica.port)]
                primary.start()
            ledger.wait_for_traffic()
            outage = time.monotonic() - killed
            ledger.wait_for_traffic(500)
        wait_until_answering([one, other], ledger.name)
        return ledger, ledger.losses(), outage
