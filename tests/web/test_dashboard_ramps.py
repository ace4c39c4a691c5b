"""Traffic shares, weights and events on the dashboard."""

import re

from playwright.sync_api import expect

from tests.web.browsing import assert_fits_every_screen, hurry_until, play, visit

EVENT = "<img src=x onerror=alert(1)> שלום" + "x" * 80


def test_a_ramp_is_marked_on_both_pages_and_on_the_chart(tab, server, api, name):
    api.create(name, uniform_share=1)
    play(api, name, {"a": 0.5, "b": 0.5}, batches=2)
    visit(tab, server, name)
    expect(tab.locator("main")).not_to_contain_text(
        re.compile("enrol|weight|event|unmatched", re.IGNORECASE)
    )

    api.update(name, traffic_share=0.05)
    experiment = {"name": name, "arms": [{"name": "a", "weight": 9}]}
    api.call("UpdateExperiment", experiment=experiment, update_mask={"paths": ["arms.weight"]})
    hurry_until(tab, "#arms", "Weight 9")
    expect(tab.locator("h1")).to_contain_text("5% of traffic")
    expect(tab.locator("#changes bdi")).to_have_text(
        ["Updated arms.weight", "Updated traffic_share"]
    )
    expect(tab.locator("#history")).to_contain_text("arms[a].weight: 1 → 9")
    expect(tab.locator("main")).not_to_contain_text(re.compile("same chance|An even split"))

    api.update(name, traffic_share=0)
    tab.goto(f"{server.http_url}/?q={name}")
    hurry_until(tab, "#experiments", "Enrolment stopped")
    assert_fits_every_screen(tab)


def test_events_are_named_as_text(tab, server, api, name):
    api.create(name, reward_event=EVENT, metrics=[{"name": "m", "event": EVENT}])
    visit(tab, server, name)
    for part in ("#settings", "#metrics"):
        expect(tab.locator(part)).to_contain_text(EVENT)
    assert_fits_every_screen(tab)
