"""How long the log lasts without `log_retention`, and what still works once it is trimmed."""

from banditd.v1 import banditd_pb2 as pb
from tests.support.api import refused
from tests.support.server import banditd, verified

META, REWARDED = "banditd:{test}:meta", "banditd:{test}:rewarded"


def first_round(site):
    site.upkeep()
    return site.api.export("test")[0].checkpoint.rounds + 1


def as_if_there_were(site, events):
    site.redis.hincrby(META, "events", events)
    site.api.select("test")


def outgrow_the_log(site):
    """All that has happened so far leaves it, and so does one more decision."""
    as_if_there_were(site, 400_000)
    site.wait(3)
    site.upkeep()
    as_if_there_were(site, 5_000_000)
    site.wait(48)
    site.upkeep()


def test_the_log_keeps_its_latest_five_million_events_and_two_days(site):
    site.create("test")
    site.api.select_many("test", 99)
    as_if_there_were(site, 400_000)
    site.wait(3)
    assert first_round(site) == 1
    as_if_there_were(site, 4_999_990)
    site.wait(200 * 24)
    assert first_round(site) == 1
    as_if_there_were(site, 400_000)
    site.wait(3)
    assert first_round(site) == 101
    as_if_there_were(site, 5_000_000)
    site.wait(44)
    assert first_round(site) == 101
    site.wait(1)
    assert first_round(site) == 102

    done = banditd("export", "test", "--server", site.server.address)
    assert len(done.stdout.splitlines()) == 2
    assert "rounds 1 to 101" in done.stderr


def test_rewards_count_once_after_their_decisions_have_left_the_log(site):
    site.create("test")
    decisions = site.api.select_many("test", 200) + [site.api.select("test") for _ in range(100)]
    site.api.report_many("test", [(each, 1) for each in decisions[:10]])
    site.api.report_many("test", [(each, 0) for each in decisions[10:20]])
    outgrow_the_log(site)
    assert first_round(site) == 302

    assert site.api.cancel("test", decisions.pop())
    receipts = site.api.report_many("test", [(each, 1) for each in decisions * 2])
    recorded = [at for at, each in enumerate(receipts) if each.outcome == pb.OUTCOME_RECORDED]
    assert recorded == list(range(10, 299))
    assert verified(site.server, "test")["rewards"] == 289

    site.wait(90 * 24)
    site.upkeep()
    words = {field.lstrip("cdt") for field in site.redis.hkeys(REWARDED)}
    assert words == {"-", str(302 // 48)}  # the placeholder, and the word that is still filling


def test_a_lost_decision_is_still_told_apart_after_its_round_has_left_the_log(site):
    site.create("test")
    backup = {key: site.redis.dump(key) for key in site.redis.keys("banditd:{test}:*")}
    lost = site.api.select("test")
    for key, value in backup.items():
        site.redis.restore(key, 0, value, replace=True)
    real = site.api.select("test")
    assert real.round == lost.round
    outgrow_the_log(site)
    assert first_round(site) == 3

    with refused("NOT_FOUND", "lost"):
        site.api.report("test", lost, 1)
    assert site.api.report("test", real, 1).outcome == pb.OUTCOME_RECORDED


def test_an_export_of_settled_decisions_says_how_many_it_leaves_out(site):
    site.create("test")
    site.api.select_many("test", 30)
    site.wait(90 * 24)
    site.api.select_many("test", 12)
    done = banditd("export", "test", "--settled", "--server", site.server.address)
    assert len(done.stdout.splitlines()) == 30
    assert "windows close: 12" in done.stderr
