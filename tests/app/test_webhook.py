"""What a webhook is told, and that it is told once."""

import re
import time
from base64 import b64encode
from datetime import UTC, datetime

import pytest
from standardwebhooks import Webhook

from banditd import Client
from tests.support.calendar import Calendar
from tests.support.guarded import awaiting_refunds, retired_for_refunds
from tests.support.receiver import Receiver
from tests.support.redis_server import RedisServer
from tests.support.server import Server, refusal
from tests.support.visitors import Visitors
from tests.support.waiting import free_port, wait_for

DUE, TOLD, UNSENT, SENDING = (f"banditd:{{@}}:{n}" for n in ("due", "told", "unsent", "sending"))


@pytest.fixture
def redis(tmp_path):
    with RedisServer(tmp_path) as redis:
        yield redis


@pytest.fixture
def chat():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture
def server(redis, chat):
    with Server(redis.url, "--webhook", chat.url) as server:
        yield server
        assert "s3cret" not in server.log


def play(api, name, rates, count=600):
    """Each arm earns its rate exactly, as a score."""
    api.report_many(name, [(each, rates[each.arm]) for each in api.select_many(name, count)])


def hurry(redis, name):
    """Has upkeep take the turn that would come within half a minute, and the chat take all."""
    client = redis.client
    client.zadd(DUE, {name: 0})
    wait_for(lambda: client.zscore(DUE, name) > time.time() * 1000 + 4500, "a turn")
    wait_for(lambda: not client.exists(UNSENT), "the messages to be sent")


def test_each_change_is_told_once_and_in_order_by_any_number_of_replicas(redis, chat, server):
    with (
        Server(redis.url, "--webhook", chat.url, "--workers", 2),
        Server(redis.url) as without,
        Client(without.address, actor="ann") as bandit,
    ):
        names = [f"shop-{number}" for number in range(12)]
        for name in names:
            bandit.create(name, list("abc"), traffic_share=0.05)
            bandit.update(name, traffic_share=0.5)
            bandit.pause(name)
            bandit.resume(name)
            bandit.retire_arm(name, "c")
            bandit.conclude(name, "b")
            bandit.delete(name)
        wait_for(lambda: len(chat.posts) >= 7 * 12 and not redis.client.exists(UNSENT))
    for name in names:
        assert chat.texts(name, "change") == [
            f"{name} was created by admin ann.",
            f"{name} was changed by admin ann: traffic_share is now '0.5' (was '0.05').",
            f"{name} was paused by admin ann.",
            f"{name} was resumed by admin ann.",
            f"In {name}, the arm 'c' was retired by admin ann.",
            f"{name} was concluded on 'b' by admin ann.",
            f"{name} was deleted.",
        ]
    assert len({each.headers["webhook-id"] for each in chat.posts}) == len(chat.posts) == 7 * 12
    assert {field[0] for field in redis.client.hkeys(TOLD)} == {"!"}


def test_a_winner_is_told_unprompted_and_not_again_after_a_restart(redis, chat, server):
    server.api.create("shop", uniform_share=1)
    play(server.api, "shop", {"a": 0.4, "b": 0.6})
    text = chat.wait_for("winner")
    assert re.fullmatch(r"shop has a winner: 'b', which beats the control by 50% \(.*\)\.", text)
    (message,) = (each.json for each in chat.posts if each.json["type"] == "winner")
    assert set(message) == {"type", "experiment", "time", "text"}
    assert abs(datetime.fromisoformat(message["time"]) - datetime.now(UTC)).days == 0

    hurry(redis, "shop")
    server.kill()
    server.start()
    wait_for(lambda: server.api.get("shop"), ignoring=[Exception])
    play(server.api, "shop", {"a": 0.4, "b": 0.6})
    hurry(redis, "shop")
    assert chat.texts(kind="winner") == [text]


def test_a_winner_is_told_before_the_conclusion_that_it_brings(chat, server):
    server.api.create("shop", uniform_share=1, auto_conclude={})
    play(server.api, "shop", {"a": 0.6, "b": 0.4})
    chat.wait_for("concluded")
    assert [text for text in chat.texts() if "worse" not in text][1:] == [
        "shop has a winner: 'a', the control.",
        "shop was concluded on 'a' by banditd (auto_conclude).",
    ]


def test_only_warnings_that_hold_a_winner_back_or_tell_of_harm_are_told(redis, chat, server):
    api = server.api
    for name in "silent", "shipped":
        api.create(name, "abc", uniform_share=1)
    api.report_many("silent", [(d, 1) for d in api.select_many("silent", 600) if d.arm != "b"])
    api.create("advised")
    play(api, "advised", {"a": 0.01, "b": 0.01})
    play(api, "shipped", {"a": 0.5, "b": 0.1, "c": 0.5})
    api.call("ConcludeExperiment", name="shipped", winner="b")
    awaiting_refunds(api, "waits")
    for name in "silent", "advised":
        api.update(name, description="which brings a turn, and an audit")

    assert re.match(r"In silent, 'b' has had no report .*; check that", chat.wait_for("no report"))
    assert "reopen the experiment" in chat.wait_for("gives everyone 'b'", "shipped")
    chat.wait_for("reports of the guardrail 'refund' may still come", "waits")
    hurry(redis, "advised")
    assert api.audit("advised").warnings
    assert not chat.texts("advised", "warning") + chat.texts(kind="winner")


def test_tracking_that_breaks_on_a_site_is_told_once(redis, chat, server):
    site = Calendar(server, redis.client)
    site.create("test")

    def visit(person, arm):
        if site.rng.random() < (0.1 if arm == "a" else 0.1 * (site.day < 2)):
            site.report("test", person)

    for step, _ in enumerate(site.run(6, 3000, visit, every_hours=6)):
        if step > 11 and step % 3 == 0:
            hurry(redis, "test")
            site.upkeep()
    (text,) = (each for each in chat.texts(kind="warning") if "tracking" in each)
    assert text.startswith("In test, the rewards of 'b' fell around")
    assert not chat.texts(kind="winner")


def test_a_finding_that_comes_and_goes_is_news_again_only_after_a_day(redis, chat, server):
    site, api = Calendar(server, redis.client), server.api
    site.create("shop", "abc", uniform_share=1)

    def times_told(*, hours_without):
        api.call("RetireArm", name="shop", arm="c")
        hurry(redis, "shop")
        site.wait(hours_without)
        api.call("AddArm", name="shop", arm={"name": "c"})
        play(api, "shop", {"a": 0.5, "b": 0.5, "c": 0.1})
        site.wait(0.01)
        hurry(redis, "shop")
        return len(chat.texts(kind="warning"))

    play(api, "shop", {"a": 0.5, "b": 0.5, "c": 0.1})
    hurry(redis, "shop")
    assert [times_told(hours_without=hours) for hours in (1, 23, 25)] == [1, 1, 2]


def test_a_fault_in_many_arms_is_one_message(redis, chat, server):
    api, arms = server.api, [f"arm-{number}" for number in range(60)]
    api.create("shop", arms, uniform_share=1)
    for turn in range(3):
        api.report_many("shop", [(d, 1) for d in api.select_many("shop", 3000) if d.arm < "arm-2"])
        api.update("shop", description=str(turn))
        hurry(redis, "shop")
    (text,) = chat.texts(kind="warning")
    assert "arms are silent" in text


def test_a_winner_comes_with_any_advice_against_concluding(chat, server):
    server.api.create("shop", segment_by=["device"], uniform_share=0.5)

    def reward(context, arm, _):
        return 0.1 + 0.7 * ((arm == "b") == (context["device"] != "desk"))

    devices = [{"device": each} for each in ("desk", "phone", "tablet")]
    Visitors(server.api, "shop", devices, reward).come(6000)
    server.api.update("shop", description="which brings a turn")
    assert re.search("; but (do not conclude|keep it running)", chat.wait_for("has a winner"))


@pytest.mark.parametrize("damage", ["history", "outbox"])
def test_a_guardrail_acts_though_nothing_can_be_told(redis, chat, server, damage):
    if damage == "outbox":
        redis.client.set(SENDING, "junk")
    awaiting_refunds(server.api, "shop")
    if damage == "history":
        redis.client.hset("banditd:{shop}:meta", mapping={"recorded": 2, "recorded:2": "junk"})
    retired_for_refunds(server.api, "shop")
    if damage == "outbox":
        redis.client.delete(SENDING)
        chat.wait_for("'b' was retired for harming refund by banditd (guardrail)")


def test_a_replica_that_has_judged_an_experiment_tells_another_ones_new_webhook(redis, chat):
    names = [f"shop-{number}" for number in range(10)]
    with Server(redis.url) as earlier:
        for name in names:
            rule = {"min_duration": {"seconds": 864_000}}
            earlier.api.create(name, uniform_share=1, auto_conclude=rule)
            play(earlier.api, name, {"a": 0.4, "b": 0.6})
        wait_for(lambda: not redis.client.exists("banditd:{@}:awake"))
        with Server(redis.url, "--webhook", chat.url):
            wait_for(lambda: len(chat.texts(kind="winner")) == len(names))


def test_a_new_webhook_hears_what_stands_but_no_old_change(redis, chat):
    with Server(redis.url) as earlier:
        earlier.api.create("shop", uniform_share=1)
        play(earlier.api, "shop", {"a": 0.4, "b": 0.6})
        hurry(redis, "shop")
    assert not redis.client.exists(TOLD, UNSENT, SENDING)
    redis.client.delete("banditd:{@}:awake")
    with Server(redis.url, "--webhook", chat.url):
        chat.wait_for("winner")
    assert len(chat.posts) == 1


def test_a_refused_message_keeps_its_id_and_its_place_across_a_restart(redis, chat, server):
    chat.status = 503
    server.api.create("shop")
    server.api.call("PauseExperiment", name="shop")
    wait_for(lambda: len(chat.posts) >= 2 and "status 503" in server.log)
    assert server.stop() == 0
    chat.status = 200
    server.start()
    chat.wait_for("paused")
    *attempts, last = chat.posts
    assert chat.texts() == ["shop was created by admin.", "shop was paused by admin."]
    (first,) = {(each.headers["webhook-id"], each.body) for each in attempts}
    assert last.headers["webhook-id"] != first[0]


@pytest.mark.parametrize("status", [429, 307])
def test_retry_after_is_heeded_no_redirect_is_followed_and_a_day_ends_it(
    redis, chat, server, status
):
    client = redis.client
    with Receiver() as elsewhere:
        chat.status, chat.headers = status, {"Retry-After": "200", "Location": elsewhere.url}
        server.api.create("shop")
        wait_for(lambda: (client.zscore(SENDING, "shop") or 0) > (time.time() + 100) * 1000)
        server.api.create("other")
        wait_for(lambda: client.zcard(SENDING) == 2)
    assert not elsewhere.posts

    server.kill()
    client.zpopmin(UNSENT)
    ((stored, _),) = client.zpopmin(UNSENT)
    client.zadd(
        UNSENT, {re.sub(r" \d+", lambda t: f" {int(t[0]) - 86_400_001}", stored, count=1): 0}
    )
    client.zadd(SENDING, {"shop": 0})
    server.start()
    wait_for(lambda: not client.exists(UNSENT, SENDING))
    assert len(chat.posts) == 1
    assert "dropped a message on shop" in server.log


def test_a_receiver_that_hangs_holds_up_neither_upkeep_nor_other_messages(chat, server):
    chat.may_answer.clear()
    server.api.create("stuck")
    chat.wait_for("stuck")
    server.api.create("shop", uniform_share=1, auto_conclude={})
    play(server.api, "shop", {"a": 0.4, "b": 0.6})
    wait_for(lambda: server.api.get("shop").winner)
    chat.wait_for("shop was created")
    assert server.stop() == 0


@pytest.mark.parametrize("login", ["", "me:s3cret€@"])
def test_a_receiver_that_is_away_is_logged_without_its_address(login):
    url = f"http://{login}127.0.0.1:{free_port()}/s3cret"
    with Server("memory://", "--webhook", url) as server:
        server.api.create("shop")
        wait_for(lambda: "the webhook failed" in server.log)
        assert "s3cret" not in server.log


@pytest.mark.parametrize("prefix", ["whsec_", ""])
def test_a_standard_webhooks_library_accepts_the_signature(chat, prefix):
    secret = b64encode(bytes(range(32))).decode()
    env = {"BANDITD_WEBHOOK": chat.url, "BANDITD_WEBHOOK_SECRET": f"{prefix}{secret}\n"}
    with Server(env=env) as server, Client(server.address, actor="Zoë") as bandit:
        bandit.create("shop", ["a", "b"])
        chat.wait_for("Zoë")
    ((headers, body, _),) = chat.posts
    assert Webhook(secret).verify(body, headers)["experiment"] == "shop"
    assert headers["Content-Type"] == "application/json"


def test_mattermost_gets_a_type_that_it_takes():
    with Receiver(f"/hooks/{'x1' * 13}") as chat, Server("memory://", "--webhook", chat.url) as own:
        own.api.create("shop")
        chat.wait_for("created")
    assert chat.posts[0].json["type"] == "custom_change"


def test_users_text_mentions_nobody_and_forms_no_link(chat, server):
    hostile = [
        *("<!channel> <@U1> <https://x.example|y>", "@here @all ~town #tag &commat;all"),
        *("[a](//x) ![b](c)", "https://x.example www.1x.example a@b.example", "`a` *b* mailto:c"),
    ]
    with Client(server.address, actor=hostile[0]) as bandit:
        bandit.create("www.shop.example", ["a", "b"])
        bandit.update("www.shop.example", description="x\n\n[a]: //x\u202e")
        for arm in hostile:
            bandit.add_arm("www.shop.example", arm)
    wait_for(lambda: len(chat.posts) == 7)
    for text in chat.texts("www.shop.example"):
        assert not re.search(r"[<>@#~&*`\n\u202e]|\]\(|[.:][\w/]|www\.", text), text
        assert "www.shop.example" in text.replace("\u200b", "")


@pytest.mark.parametrize(
    "url", ["chat.example/s3cret", "ftp://chat.example/s3cret", "http://[s3cret"]
)
def test_what_is_no_address_is_refused_and_not_repeated(url):
    line = refusal("--redis", "memory://", "--webhook", url)
    assert "--webhook is no web address" in line
    assert "s3cret" not in line


def test_a_secret_must_be_base64(chat):
    line = refusal("--webhook", chat.url, env={"BANDITD_WEBHOOK_SECRET": "my s3cret"})
    assert "not base64" in line
    assert "s3cret" not in line
