"""What an experiment's page says in a browser, against real processes."""

import re
from datetime import datetime, timedelta, timezone

import pytest
from playwright.sync_api import expect

from banditd import Client
from banditd.v1 import banditd_pb2 as pb
from banditd_service.stats.wording import amount, roughly
from tests.support.guarded import REFUND, awaiting_refunds, retired_for_refunds
from tests.support.visitors import Visitors
from tests.support.waiting import wait_for
from tests.web.browsing import (
    assert_fits_every_screen,
    hurry_until,
    play,
    play_around,
    point_at,
    traces,
    visit,
)

HOSTILE = [
    "<img src=x onerror=alert(1)>",
    "<a href='x'>a</a><br><b>b</b>",
    "%{y} %{fullData.x} $x$",
    "&lt;i&gt; &#60; \"'</script>",
    "{{ 7 * 7 }} שלום 🎰",
]


def middle(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2


def test_the_page_shows_what_the_audit_says(tab, server, api, name):
    api.create(name, ["poor", "good"])
    play(api, name, {"poor": 0.45, "good": 0.65}, size=400)
    audit = api.audit(name)
    visit(tab, server, name)

    assert " ".join(tab.locator("#verdict :is(h2, p)").all_inner_texts()) == audit.verdict
    rows = tab.locator("#arms tbody tr")
    expect(rows.locator("th")).to_have_text(["poor Control", "good Winner"])
    for row, arm in zip(rows.all(), audit.arms, strict=True):
        traffic = row.locator("[data-label='Lifetime share']")
        expect(traffic).to_contain_text(f"{arm.pulls:,} decisions")
        expect(row).to_contain_text(f"{amount(100 * arm.lower)}% to {amount(100 * arm.upper)}%")
    lift = audit.arms[1].lift
    expect(rows.last.locator(".lift strong")).to_have_text(f"{lift.estimate:+,.0%}")
    expect(rows.last).to_contain_text(f"{lift.lower:+,.0%} to {lift.upper:+,.0%}")
    expect(tab.locator("#rule dd")).to_have_text("By hand, at 95% confidence, on all decisions")
    expect(tab.locator("#totals")).to_contain_text("Gain over an even split")

    regret, share = traces(tab, "regret"), traces(tab, "share")
    ours = regret["This experiment"]
    assert ours["y"][-1] == pytest.approx(audit.regret.estimate)
    ends = f"({amount(audit.regret.lower)} to {amount(audit.regret.upper)})"
    expect(point_at(tab, "regret", 1)).to_contain_text(ends)
    assert regret["An even split"]["y"][-1] > ours["y"][-1]
    assert sum(share["good"]["y"]) > sum(share["poor"]["y"])
    began = datetime.fromisoformat(share["good"]["x"][0] + "+09:00")
    created = api.get(name).create_time.ToDatetime(timezone(timedelta(hours=9)))
    assert abs(began - created) < timedelta(hours=1), "the axis is not in the viewer's time"


def test_a_plain_ab_test_plots_lift_around_zero_and_speaks_of_no_bandit(tab, server, api, name):
    rates = {"worse": 0.3, "control": 0.5, "same": 0.5, "better": 0.7}
    api.create(name, rates, control="control", uniform_share=1)
    play_around(api, name, rates, spread=0.2)
    visit(tab, server, name)

    zero = middle(tab.locator("#arms .zero").first)
    assert middle(tab.locator("#arm-1 circle")) == pytest.approx(zero, abs=1)
    worse, same, better = (tab.locator(f"#arm-{n} .interval").bounding_box() for n in (0, 2, 3))
    assert worse["x"] + worse["width"] < zero < better["x"]
    assert same["x"] < zero < same["x"] + same["width"]
    assert "An even split" not in traces(tab, "regret")
    expect(tab.locator("#settings")).to_contain_text("100% of decisions")
    assert re.fullmatch(r"−(\d+%)0\+\1", tab.text_content(".axis"))
    assert not re.search(r"\b(bandit|gain|gained|cost)\b", tab.inner_text("main").lower())


def test_differences_are_plotted_where_the_control_may_earn_nothing(tab, server, api, name):
    api.create(name, reward_min=-5, reward_max=5, default_reward=0, uniform_share=1)
    play_around(api, name, {"a": -1, "b": 1}, spread=1)
    visit(tab, server, name)
    expect(tab.locator("#arms thead")).to_contain_text("Difference")
    assert float(tab.inner_text("#arm-1 .lift strong")) == pytest.approx(2, abs=0.2)
    assert middle(tab.locator("#arm-1 circle")) > middle(tab.locator("#arm-0 circle"))


def test_close_means_have_enough_digits_to_differ(tab, server, api, name):
    api.create(name, sigma=0.2, default_reward=0, uniform_share=1)
    play_around(api, name, {"a": 120.7, "b": 121.3}, spread=0.1)
    visit(tab, server, name)
    cells = tab.locator("#arms [data-label='Mean reward']").all_inner_texts()
    first, second = ([float(each) for each in re.findall(r"[\d.]+", cell)] for cell in cells)
    assert (first[0], second[0]) == pytest.approx((120.7, 121.3), abs=0.05)
    assert first[1] < first[2] < second[1] < second[2]


def test_means_that_differ_by_next_to_nothing_get_no_more_digits(tab, server, api, name):
    api.create(name, uniform_share=1)
    decisions = api.select_many(name, 400)
    api.report_many(name, [(each, 0.3123 + 1e-7 * (each.arm == "b")) for each in decisions])
    visit(tab, server, name)
    cells = tab.locator("#arms [data-label='Mean reward']").all_inner_texts()
    assert [cell.split()[0] for cell in cells] == ["0.312", "0.312"]


def test_an_experiment_is_judged_by_its_own_stopping_rule(tab, server, api, name):
    rule = {"confidence": 0.9, "tolerance": 0.1, "min_duration": {"seconds": 1}}
    api.create(name, uniform_share=1, auto_conclude=rule)
    play_around(api, name, {"a": 0.5, "b": 0.5}, spread=0.2)
    wait_for(lambda: api.get(name).state == pb.STATE_CONCLUDED)
    assert not api.audit(name, confidence=0.9).winner
    visit(tab, server, name)

    expect(tab.locator("#verdict.won")).to_contain_text("wins")
    expect(tab.locator("#rule dd")).to_contain_text(
        "By itself, at 90% confidence, on the randomized decisions, within 0.1 of the best"
    )
    earliest = datetime.fromisoformat(tab.get_attribute("#rule time", "datetime"))
    assert earliest.timestamp() == api.get(name).create_time.seconds + 1
    tab.goto(f"{server.http_url}/?q={name}")
    hurry_until(tab, "tbody tr", "Winner")


def test_the_page_says_how_many_decisions_are_still_needed(tab, server, api, name):
    api.create(name, uniform_share=1)
    play_around(api, name, {"a": 0.5, "b": 0.53}, spread=0.4)
    visit(tab, server, name)
    needed = roughly(api.audit(name).decisions_needed)
    expect(tab.locator("#verdict")).to_contain_text(f"about {needed:,} more decisions")


def test_names_and_payloads_stay_text(tab, server, api, name):
    payload = "</pre><script>alert(1)</script>"
    arms = [*HOSTILE, "W" * 256]
    api.create(name, [{"name": arm, "payload": payload} for arm in arms])
    play(api, name, dict.fromkeys(arms, 0.1) | {HOSTILE[0]: 0.9}, batches=3)
    api.call("ConcludeExperiment", name=name, winner=arms[-1])
    visit(tab, server, name)

    assert sorted(tab.locator("#arms tbody bdi").all_text_contents()) == sorted(arms)
    assert tab.locator("#share .legend li").all_text_contents()[:-1] == HOSTILE
    assert tab.locator("#arms pre").all_text_contents() == [payload] * len(arms)
    readout = point_at(tab, "share", 0)
    for arm in HOSTILE:
        expect(readout).to_contain_text(arm)
    expect(tab.locator("main img, main script, main b, .chart a")).to_have_count(0)
    tab.mouse.move(0, 0)
    assert_fits_every_screen(tab)

    tab.goto(f"{server.http_url}/?q={name}")
    hurry_until(tab, "tbody tr", HOSTILE[0])
    expect(tab.locator("tbody tr")).to_contain_text(f"Everyone gets {arms[-1]}")
    assert_fits_every_screen(tab)


def test_an_endless_interval_is_put_in_words(tab, server, api, name):
    api.create(name, sigma=2, default_reward=0)
    api.report_many(name, [(decision, -3.0) for decision in api.select_many(name, 5)[:3]])
    visit(tab, server, name)
    expect(tab.locator("#arms")).to_contain_text("could be anything")
    expect(tab.locator("#regret")).to_contain_text("interval has no end")
    assert not {"inf", "−inf", "nan"} & set(tab.inner_text("main").split())


def test_the_page_shows_each_metrics_lift_and_who_harms_a_guardrail(tab, server, api, name):
    others = [{"name": f"{'a-long-name-' * 5}{number}"} for number in range(7)]
    api.create(name, ["plain", HOSTILE[0]], uniform_share=1, clip=True, metrics=[REFUND, *others])
    unseen, *decisions = api.select_many(name, 2000)
    api.cancel(name, unseen)
    buyer = next(each for each in decisions if each.arm == "plain")
    api.report_many(name, [(each, 2 * (each is buyer)) for each in decisions])
    refunds = [(each, each.round % 10 < (2 if each.arm == "plain" else 6)) for each in decisions]
    api.report_many(name, refunds, metric="refund")
    wait_for(lambda: api.get(name).arms[1].retired)
    api.call("AddArm", name=name, arm={"name": HOSTILE[0]})
    lift = api.audit(name).arms[1].metrics[0].lift
    visit(tab, server, name)

    expect(tab.locator("#metrics tbody th")).to_have_text(["plain", HOSTILE[0]])
    expect(tab.locator("#metrics .worse")).to_have_text(f"{lift.estimate:+,.0%}")
    expect(tab.locator("#arm-1")).to_contain_text("Harms a guardrail")
    expect(tab.locator("#news")).to_contain_text("on the guardrail 'refund'")
    expect(tab.locator("#caveats")).to_contain_text("1 decision. Clipped to the range: 1 report")
    assert_fits_every_screen(tab)


def test_an_arm_that_the_service_retired_says_why(tab, server, api, name):
    others = [{"name": "returns", "per_reward": True, "guardrail": True, "margin": 0.2}]
    retired_for_refunds(api, name, "abc", metrics=[REFUND, *others])
    api.call("RetireArm", name=name, arm="c")
    visit(tab, server, name)

    expect(tab.locator("#arm-1 .tag")).to_have_text(["Retired for harming refund"])
    expect(tab.locator("#arm-2 .tag")).to_have_text(["Retired"])
    expect(tab.locator("#warnings li")).to_contain_text(["Guardrail harmed. The service retired"])
    expect(tab.locator("#warnings .tag")).to_have_count(0)
    expect(tab.locator("#metrics thead small")).to_contain_text(
        ["raises it by over 5%", re.compile("that earned a reward.*lowers it by over 20%")]
    )
    assert_fits_every_screen(tab)


def test_a_wait_for_refunds_holds_the_winner_back_and_is_no_harm(tab, server, api, name):
    awaiting_refunds(api, name)
    visit(tab, server, name)

    expect(tab.locator("#verdict h2")).to_contain_text("to give 'refund' time to show")
    expect(tab.locator(".won, .trouble, #warnings li")).to_have_count(0)
    expect(tab.locator("#arm-1 .tag")).to_have_text(["Leader"])
    tab.goto(f"{server.http_url}/?q={name}&warning=guardrail_wait")
    hurry_until(tab, "tbody tr", "Waiting for a guardrail")
    tab.goto(f"{server.http_url}/?q={name}&warning=guardrail")
    expect(tab.locator("tbody tr")).to_have_count(0)


def test_without_a_lift_the_page_says_when_decisions_count(tab, server, api, name):
    api.create(name)
    api.select_many(name, 10)
    visit(tab, server, name)
    expect(tab.locator("#arms")).to_contain_text("with their rewards so far, after 1d, or sooner")
    expect(tab.locator("#settings")).not_to_contain_text("retention")


def test_segments_show_their_favourite_their_lifts_and_what_was_gained(tab, server, api, name):
    api.create(name, policy="POLICY_BAYES_UCB", segment_by=["device"], uniform_share=0.5)
    best = {HOSTILE[0]: "a", HOSTILE[3]: "b", "": "b"}

    def reward(context, arm, rng):
        return rng.uniform(0.2, 0.3) + 0.6 * (arm == best[context["device"]])

    Visitors(api, name, [{"device": each} for each in best], reward).come(3000)
    visit(tab, server, name)

    expect(tab.locator("#segments tbody tr")).to_have_count(3)
    for value, arm in best.items():
        row = tab.locator("#segments tbody tr", has_text=value or "Missing")
        expect(row.locator(".favourite bdi")).to_have_text(arm)
        expect(row.locator(".better" if arm == "b" else ".worse")).to_contain_text("%")
    audit, totals = api.audit(name), tab.locator("#totals")
    expect(totals).to_contain_text(re.compile(rf"even split\s+{amount(audit.gain.estimate)}"))
    expect(totals).to_contain_text(f"to {amount(-audit.regret.lower)}")
    assert traces(tab, "regret")["This experiment"]["y"][-1] < 0
    assert_fits_every_screen(tab)


def test_a_gain_of_unknown_sign_is_no_headline_and_a_harmful_favourite_is_marked(
    tab, server, api, name
):
    api.create(name, segment_by=["device"], uniform_share=0.9, metrics=[REFUND])
    decisions = api.select_many(name, 600, context={"device": "phone"})
    api.report_many(name, [(each, 0.01 * (each.arm == "b")) for each in decisions])
    api.report_many(name, [(each, each.arm == "b") for each in decisions], metric="refund")
    visit(tab, server, name)

    expect(tab.locator("#totals")).to_contain_text(re.compile(r"best single arm\s+Unknown\s+−"))
    expect(tab.locator("#segments .favourite p")).to_have_text("b Harms a guardrail")
    expect(tab.locator("#segments")).to_contain_text("as a difference in means")
    assert_fits_every_screen(tab)


def test_the_description_and_the_latest_changes_are_shown_as_text(tab, server, name):
    markup = "<img src=x onerror=alert(1)>"
    with Client(server.address, actor=markup) as bandit:
        bandit.create(name, ["a", "b"], description=markup)
        for number in range(20):
            bandit.update(name, payloads={"b": markup + "x" * 150 + str(number)})
        visit(tab, server, name)
        bandit.pause(name)
    hurry_until(tab, "#history", f"Paused by admin {markup}")
    changes = tab.locator("#history > ul > li").all_inner_texts()
    assert len(changes) == 20
    assert "state: running → paused" in changes[0]
    assert f"arms[b].payload: {markup}{'x' * 150}18 → {markup}{'x' * 150}19" in changes[1]
    assert f"banditd history {name} lists 22." in tab.inner_text("#history")
    assert tab.inner_text("#description") == markup
    assert_fits_every_screen(tab)
