"""The page as an owner reads it: plain figures, one next step, and nothing that moves."""

import random
import re
from datetime import datetime, timedelta, timezone
from itertools import combinations, cycle

import pytest
from playwright.sync_api import expect

from tests.support.guarded import awaiting_refunds
from tests.support.server import in_process
from tests.support.visitors import Visitors
from tests.web.browsing import (
    assert_fits_every_screen,
    hurry_until,
    play_around,
    play_exactly,
    visit,
)

# Where each piece of text within an element is drawn.
BOXES = """(root) => {
    const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT), boxes = [];
    for (let node; (node = walker.nextNode()); ) {
        const range = new Range();
        range.selectNodeContents(node);
        if (node.data.trim()) boxes.push(...[...range.getClientRects()].map((r) => r.toJSON()));
    }
    return boxes;
}"""
PLACES = "rows => rows.map((row) => [row.id, Math.round(row.getBoundingClientRect().top)])"


@pytest.mark.parametrize("arm", ["👨‍👩‍👧", "می‌خواهم", "5\xa0€", "שלום (2)", "C:\\it's"])
def test_a_name_is_shown_as_it_is_and_set_apart(tab, server, api, name, arm):
    api.create(name, ["a", arm], uniform_share=1)
    play_around(api, name, {"a": 0.3, arm: 0.7}, spread=0.2)
    visit(tab, server, name)
    assert tab.locator("#verdict bdi").all_text_contents() == [arm] * 3
    pasted = tab.inner_text("#verdict h2").removeprefix("Conclude the experiment on ")[1:-2]
    assert pasted in in_process(server, "audit", name).splitlines()[0]
    in_process(server, "conclude", name, pasted)
    assert api.get(name).winner == arm


@pytest.mark.parametrize(("arms", "width"), [(12, 1280), (18, 1280), (18, 360), (30, 1280)])
def test_similar_arms_under_traffic_stay_where_they_are(tab, server, api, name, arms, width):
    rng, names = random.Random(1), [f"headline {number}" for number in range(arms)]

    def come():
        decisions = api.select_many(name, 3000)
        api.report_many(name, [(each, rng.random() < 0.3) for each in decisions])
        return f"{api.audit(name).rounds:,}"

    api.create(name, names, uniform_share=1)
    come()
    tab.set_viewport_size({"width": width, "height": 700})
    visit(tab, server, name)
    rows = tab.locator("#arms tbody tr")
    rows.nth(6).evaluate("row => row.scrollIntoView()")
    before = rows.evaluate_all(PLACES)
    for _ in range(4):
        hurry_until(tab, "#totals dt + dd", come())
        now = rows.evaluate_all(PLACES)
        tops = [[top for _, top in each[6:10]] for each in (before, now)]
        assert tops[1] == pytest.approx(tops[0], abs=2)  # a page scrolls by whole pixels
        kept = dict(now).keys() & dict(before).keys()
        assert all(new[0] == old[0] for new, old in zip(now, before, strict=True) if old[0] in kept)
        before = now
    tab.reload()
    assert [row for row, _ in rows.evaluate_all(PLACES)] != [row for row, _ in now]


def test_a_verdict_that_gets_shorter_moves_nothing_below_it(tab, server, api, name):
    api.create(name, uniform_share=1)
    play_around(api, name, {"a": 0.5, "b": 0.53}, spread=0.4)
    tab.set_viewport_size({"width": 360, "height": 700})
    visit(tab, server, name)
    top, words = tab.locator("#arms").bounding_box()["y"], tab.inner_text("#verdict h2")
    play_around(api, name, {"a": 0.53, "b": 0.5}, spread=0.4)
    hurry_until(tab, "#verdict h2", "give a tolerance")
    assert len(tab.inner_text("#verdict h2")) < len(words) - 40
    assert tab.locator("#arms").bounding_box()["y"] == top


@pytest.mark.parametrize(("arms", "values"), [(5, 5), (9, 9), (30, 3), (3, 30)])
def test_segments_are_readable_and_count_what_they_leave_out(tab, server, api, name, arms, values):
    names = [f"A rather long headline, number {number}" for number in range(arms)]
    api.create(name, names, policy="POLICY_BAYES_UCB", segment_by=["place"], uniform_share=0.8)

    def reward(context, arm, rng):
        return rng.uniform(0.2, 0.3) + 0.6 * (arm == names[-1 - int(context["place"]) % 2])

    Visitors(api, name, [{"place": str(n)} for n in range(values)], reward).come(6000)
    segments = api.audit(name).segments
    visit(tab, server, name)

    rows = tab.locator("#segments tbody tr")
    expect(rows.locator(".favourite bdi")).to_have_text([each.favourite for each in segments])
    expect(rows.locator(".favourite .better")).to_have_count(min(values, 20))
    left_out = tab.locator("#left-out-0")
    if values > 20:
        rest = 6000 - sum(each.pulls for each in segments)
        expect(left_out).to_contain_text(f"10 rarer values, with {rest:,} decisions")
        assert f"{rest:,} decisions with rarer values" in in_process(server, "audit", name)
    else:
        expect(left_out).to_contain_text(f"leaves out {arms - 4} arm")
    for width in 360, 760, 1280:
        tab.set_viewport_size({"width": width, "height": 700})
        for one, other in combinations(rows.first.evaluate(BOXES), 2):
            across = min(one["right"], other["right"]) - max(one["left"], other["left"])
            down = min(one["bottom"], other["bottom"]) - max(one["top"], other["top"])
            assert min(across, down) <= 1
    assert_fits_every_screen(tab)
    if arms == 30:
        tab.fill("#search", "number 17")
        expect(rows.first.locator("li bdi")).to_have_text([names[0], names[17]])


def test_a_conclusion_on_a_harmful_arm_comes_first_with_the_way_to_undo_it(tab, own_server):
    api = own_server.api
    for name in "a-winner", "z-shipped":
        api.create(name, "abc", uniform_share=1)
    play_around(api, "a-winner", {"a": 0.3, "b": 0.3, "c": 0.7}, spread=0.2)
    play_around(api, "z-shipped", {"a": 0.5, "b": 0.2, "c": 0.5}, spread=0.2)
    api.call("ConcludeExperiment", name="z-shipped", winner="b")
    tab.goto(own_server.http_url)
    hurry_until(tab, "tbody tr:first-child", "Harmful arm")

    tab.click("tbody tr:first-child a")
    expect(tab.locator("#verdict.trouble")).to_contain_text("everyone 'b', which is clearly")
    api.call("PauseExperiment", name="z-shipped")
    hurry_until(tab, "h1", "Paused")
    expect(tab.locator("#verdict.trouble button")).to_have_text("Reopen")
    tab.click("#verdict button")
    tab.click("dialog .primary")
    expect(tab.locator("#verdict button")).to_have_text("Retire b")


def test_an_arm_that_harms_a_guardrail_keeps_its_reason_whoever_retires_it(tab, server, api, name):
    decisions = awaiting_refunds(api, name, "abc")
    api.call("ConcludeExperiment", name=name, winner="b")
    refunds = {"a": cycle([1] + [0] * 9), "b": cycle([1, 0, 1]), "c": cycle([1] + [0] * 9)}
    api.report_many(name, [(each, next(refunds[each.arm])) for each in decisions], metric="refund")
    visit(tab, server, name)
    expect(tab.locator("#verdict h2")).to_contain_text("Reopen")
    expect(tab.locator("#verdict p")).to_contain_text("on the guardrail 'refund'")

    api.call("ConcludeExperiment", name=name, winner="a")
    api.call("RetireArm", name=name, arm="b")
    hurry_until(tab, "#arm-1", "Retired, and harmed refund")
    expect(tab.locator("#arms tbody tr").last).to_have_attribute("id", "arm-1")
    colours = tab.locator("#arm-1 .lift strong, #arm-1 th").evaluate_all(
        "all => all.map((each) => getComputedStyle(each).color)"
    )
    assert len(set(colours)) == 1, "its lift is still green"


def test_a_new_arm_without_a_lift_leaves_the_others_theirs(tab, server, api, name):
    api.create(name, uniform_share=1)
    play_exactly(api, name, {"a": 0.05, "b": 0.08}, 10_000)
    api.call("AddArm", name=name, arm={"name": "new"})
    play_exactly(api, name, {"a": 0.05, "b": 0.08, "new": 0.08}, 240)
    _, old, new = api.audit(name).arms
    assert (new.HasField("difference"), new.HasField("lift")) == (True, False)
    visit(tab, server, name)
    expect(tab.locator("#arms thead")).to_contain_text("Lift")
    expect(tab.locator("#arm-1 .lift strong")).to_have_text(f"{old.lift.estimate:+.0%}")
    expect(tab.locator("#arm-2 .lift strong")).to_have_text(re.compile(r"[\d.]+\spt"))
    assert [tab.locator(f"#arm-{n} .interval").count() for n in (1, 2)] == [1, 0]


def test_a_test_of_conversions_reads_in_percentages_with_one_next_step(tab, server, api, name):
    api.create(name, metrics=[{"name": "signed_up"}])
    play_exactly(api, name, {"a": 0.06, "b": 0.07}, 4000)
    api.report_many(
        name, [(d, d.round % 4 == 0) for d in api.select_many(name, 99)], metric="signed_up"
    )
    visit(tab, server, name)
    rate = api.audit(name).arms[0].estimate
    expect(tab.locator("#arm-0 [data-label='Conversion rate']")).to_contain_text(
        f"{100 * rate:.3g}%"
    )
    for part in "#verdict", "#arms", "#metrics table", "#totals":
        assert not re.search(r"\b0\.\d++(?!%|\spt)", tab.inner_text(part))
    expect(tab.locator("main h2").first).to_contain_text("Keep it running")
    expect(tab.locator("#warnings")).to_be_hidden()
    expect(tab.locator("#notes")).to_contain_text("Another policy may earn more")

    api.call("ConcludeExperiment", name=name, winner="a")
    hurry_until(tab, "#verdict h2", "nothing more to do")
    assert not re.search("more decision|Keep it running|Another policy", tab.inner_text("main"))


def test_no_winner_is_green_beside_advice_not_to_conclude(tab, server, api, name):
    api.create(name, policy="POLICY_BAYES_UCB", segment_by=["device"], uniform_share=0.5)

    def reward(context, arm, rng):
        return rng.uniform(0.1, 0.2) + 0.7 * ((arm == "b") == (context["device"] != "desk"))

    Visitors(api, name, [{"device": d} for d in ("desk", "phone", "tablet")], reward).come(6000)
    assert api.audit(name).winner == "b"
    visit(tab, server, name)
    expect(tab.locator("#verdict h2")).to_contain_text(re.compile("Do not conclude|Keep it"))
    expect(tab.locator(".won, .tag.good, #verdict button")).to_have_count(0)


def test_every_time_is_in_the_readers_zone(tab, server, api, name):
    created = api.create(name, uniform_share=1, auto_conclude={"min_duration": {"seconds": 86400}})
    play_around(api, name, {"a": 0.3, "b": 0.7}, spread=0.2)
    visit(tab, server, name)
    tokyo = timezone(timedelta(hours=9))
    due = datetime.fromtimestamp(created.create_time.seconds + 86400, tokyo)
    expect(tab.locator("#verdict time")).to_contain_text(f"{due:%-I:%M}")
    assert "UTC" not in tab.inner_text("body")
