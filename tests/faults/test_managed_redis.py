"""Redis as providers run it: TLS, ACLs, missing commands, and their default settings."""

import json
import re
import sys
from contextlib import ExitStack

import grpc
import pytest

from tests.support.certificates import write_certificates
from tests.support.redis_server import RedisCluster, RedisSentinel, RedisServer
from tests.support.release import ROOT, check_out_release
from tests.support.server import Server, refusal
from tests.support.waiting import wait_for

PASSWORD = "s3cret@/%"
ENCODED = "s3cret%40%2F%25"
PROGRAMS = ["redis-server", "redis-server-8", "valkey-server"]
# What Python does by itself from 3.13 on.
STRICT_TLS = """
import ssl

def create_default_context(*args, lenient=ssl.create_default_context, **options):
    context = lenient(*args, **options)
    context.verify_flags |= ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
    return context

ssl.create_default_context = create_default_context
"""


def acl_in(page=ROOT / "docs/redis.md", user="banditd"):
    rules = re.search(rf"ACL SETUSER {user} (.*?)\n```", page.read_text(), re.DOTALL)[1]
    return f"user {user} " + " ".join(rules.replace("PASSWORD", PASSWORD).split())


def commands_of_the_scripts():
    lua = "".join(path.read_text() for path in (ROOT / "service").rglob("*.lua"))
    return set(re.findall(r"redis\.p?call\(\s*'(\w+)'", lua))


def use_in_every_way(server):
    api = server.api
    wait_for(lambda: api.create("shop"), "the replica", ignoring=[grpc.RpcError])
    api.report("shop", api.select("shop", unit="u", request_id="r"), 1)
    api.call("AddArm", name="shop", arm={"name": "c"})
    assert len(api.export("shop")) > api.audit("shop").rounds == 1
    api.call("DeleteExperiment", name="shop")
    assert not api.call("ListExperiments").experiments


def warnings_of(redis):
    with Server(redis.url, env={"BANDITD_LOG_FORMAT": "json"}) as server:
        use_in_every_way(server)
        lines = [json.loads(line) for line in server.log.splitlines()]
    return [line["message"] for line in lines if line["level"] != "info"]


def test_eviction_and_no_persistence_are_warned_of_without_config(tmp_path):
    with RedisServer(tmp_path, maxmemory_policy="allkeys-lru", rename_command='CONFIG ""') as redis:
        eviction, persistence = warnings_of(redis)
    assert "allkeys-lru" in eviction
    assert "appendonly" in persistence


def test_the_providers_default_policy_and_blocked_commands_bring_no_warning(tmp_path):
    blocked = "ACL BGREWRITEAOF BGSAVE CLIENT CLUSTER COMMAND CONFIG KEYS PSYNC ROLE SYNC WAIT"
    lines = [f'rename-command {command} ""' for command in blocked.split()]
    redis = RedisServer(tmp_path, maxmemory_policy="volatile-lru", appendonly="yes", lines=lines)
    with redis:
        assert warnings_of(redis) == []


def test_without_info_it_serves_and_says_what_it_could_not_check(tmp_path):
    with RedisServer(tmp_path, rename_command='INFO ""') as redis:
        (warning,) = warnings_of(redis)
    assert "refuses INFO" in warning


@pytest.mark.parametrize(
    "line", ['rename-command WAIT ""', "user default on nopass ~* +@all -wait"]
)
def test_waiting_for_replicas_is_refused_at_start_where_wait_is(tmp_path, line):
    with RedisServer(tmp_path, lines=[line]) as redis:
        assert "needs WAIT" in refusal("--redis", redis.url, "--wait-replicas", 1)


@pytest.mark.parametrize("program", PROGRAMS)
def test_every_command_that_is_gone_or_forbidden_is_named_at_start(tmp_path, program):
    needed = sorted(commands_of_the_scripts() - {"PERSIST", "TIME"} | {"SCAN"})
    gone = [f'rename-command {command} ""' for command in needed[::2]]
    forbidden = "user default on nopass ~* +@all " + " ".join(f"-{each}" for each in needed[1::2])
    with RedisServer(tmp_path, program=program, lines=[*gone, forbidden]) as redis:
        assert refusal("--redis", redis.url).endswith(f"allow {', '.join(needed)}")


def test_the_manuals_acl_allows_every_command_of_every_script():
    used = {f"+{command.lower()}" for command in commands_of_the_scripts()}
    assert len(used) > 20
    assert used <= set(acl_in().split())


@pytest.mark.parametrize("program", PROGRAMS[1:])
def test_the_releases_acl_is_denied_nothing_by_newer_servers(tmp_path, program):
    acl = acl_in(check_out_release(tmp_path / "release") / "docs/redis.md")
    with RedisServer(tmp_path, program=program, lines=[acl]) as redis:
        with Server(f"redis://banditd:{ENCODED}@{redis.host_port}") as server:
            use_in_every_way(server)
        assert redis.client.execute_command("ACL", "LOG") == []


@pytest.mark.parametrize("layout", ["single", "sentinel", "cluster"])
def test_every_layout_works_over_tls_with_the_manuals_acl_user(tmp_path, layout):
    tls, login = write_certificates(tmp_path / "tls"), f"banditd:{ENCODED}@"
    options, query = {"tls": tls, "lines": [acl_in()]}, f"?ssl_ca_certs={tls}/ca.pem"
    with ExitStack() as stack:
        if layout == "single":
            redis = stack.enter_context(RedisServer(tmp_path, requirepass="other", **options))
            url, servers = f"rediss://{login}{redis.host_port}/3{query}", [redis]
            wrong = refusal("--redis", url.replace(ENCODED, "s3cret"))
            assert "password" in wrong
            assert "s3cret" not in wrong
            assert "certificate" in refusal("--redis", url.removesuffix(query))
            redis.client.acl_log_reset()
        elif layout == "sentinel":
            redis = RedisSentinel(tmp_path, password="other", sentinel_password="s3cret", **options)
            stack.enter_context(redis)
            for sentinel in redis.sentinels:
                sentinel.client.execute_command(
                    "ACL", "SETUSER", *acl_in(user="finder").split()[1:]
                )
            query += f"&sentinel_username=finder&sentinel_password={ENCODED}"
            url = f"rediss+sentinel://{login}{redis.hosts}/main{query}"
            servers = [*redis.servers, *redis.sentinels]
        else:
            redis = stack.enter_context(RedisCluster(tmp_path, requirepass="other", **options))
            url, servers = f"rediss+cluster://{login}{redis.hosts}{query}", redis.nodes

        server = stack.enter_context(Server(url, "--wait-replicas", int(layout == "sentinel")))
        use_in_every_way(server)
        assert "s3cret" not in server.log
        assert [denied for each in servers for denied in each.client.acl_log()] == []


def test_a_tls_cluster_that_announces_ips_is_checked_against_the_name_given(tmp_path):
    tls = write_certificates(tmp_path / "tls", names=["localhost"])
    with RedisCluster(tmp_path, tls=tls) as cluster:
        url = f"rediss+cluster://localhost:{cluster.nodes[0].port}?ssl_ca_certs={tls}/ca.pem"
        assert "add ssl_server_hostname=" in refusal("--redis", url)
        assert "Hostname mismatch" in refusal("--redis", f"{url}&ssl_server_hostname=other.test")
        with Server(f"{url}&ssl_server_hostname=localhost") as server:
            for index in range(9):
                server.api.create(f"spread-{index}")
        assert all(node.client.keys("banditd:{spread-*") for node in cluster.nodes)


def test_an_authority_without_key_usage_needs_an_option_that_keeps_verification_on(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(STRICT_TLS)
    env = {"PYTHONPATH": tmp_path} if sys.version_info < (3, 13) else {}
    tls, other = write_certificates(tmp_path / "tls", key_usage=False), tmp_path / "other"
    option = "ssl_exclude_verify_flags=VERIFY_X509_STRICT"
    with RedisServer(tmp_path, tls=tls) as redis:
        url = f"rediss://{redis.host_port}?ssl_ca_certs={tls}/ca.pem"
        assert f"add {option}" in refusal("--redis", url, env=env)
        with Server(f"{url}&{option}", env=env) as server:
            use_in_every_way(server)
        untrusted = url.replace(str(tls), str(write_certificates(other)))
        assert "verify failed" in refusal("--redis", f"{untrusted}&{option}", env=env)
