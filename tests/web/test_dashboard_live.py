"""The dashboard in a browser: refreshing, finding one's way, outages and signing in."""

from playwright.sync_api import expect

from tests.support.api import Api
from tests.support.server import Server
from tests.support.waiting import wait_for
from tests.web.browsing import (
    answer_password_boxes,
    assert_fits_every_screen,
    hurry_until,
    new_tab,
    traces,
    visit,
)


def test_a_refresh_keeps_scroll_search_focus_and_open_payloads(tab, server, api, name):
    arms = [{"name": f"arm {number}", "payload": "{}"} for number in range(30)]
    api.create(name, arms)
    tab.set_viewport_size({"width": 1000, "height": 400})
    visit(tab, server, name)
    tab.click("#payload-1")
    tab.fill("#search", "arm 1")
    expect(tab.locator("#arms tbody tr")).to_have_count(13)
    tab.evaluate("scrollTo(0, 300)")

    api.call("RetireArm", name=name, arm="arm 1")
    expect(tab.locator("#arms tbody th").last).to_contain_text("arm 1 Retired")
    expect(tab.locator("#search")).to_be_focused()
    expect(tab.locator("#search")).to_have_value("arm 1")
    expect(tab.locator("#arm-1 pre")).to_be_visible()
    expect(tab.locator("#arms tbody tr")).to_have_count(13)
    assert tab.evaluate("scrollY") == 300


def test_an_open_page_follows_an_experiment_through_its_life(tab, server, api, name):
    api.create(name, "abc")
    tab.set_viewport_size({"width": 360, "height": 700})
    visit(tab, server, name)
    expect(tab.locator("#verdict")).to_contain_text("No decision has been counted yet")
    expect(tab.get_by_text("Not tried")).to_have_count(3)
    expect(tab.locator("#charts")).to_be_hidden()

    decisions = api.select_many(name, 90)
    hurry_until(tab, "#regret", "once rewards arrive")
    expect(tab.get_by_text("Awaiting rewards")).to_have_count(3)
    expect(tab.locator("#totals").get_by_text("Unknown")).to_have_count(2)
    expect(tab.locator("#arms")).to_contain_text("There is no lift to show yet")
    assert set(traces(tab, "share")) == set("abc")
    assert_fits_every_screen(tab)

    api.report_many(name, [(decision, float(decision.arm == "c")) for decision in decisions])
    api.call("RetireArm", name=name, arm="b")
    api.call("PauseExperiment", name=name)
    hurry_until(tab, "h1", "Paused")
    expect(tab.locator("#arms tbody th")).to_have_text(["a Control", "c Winner", "b Retired"])
    assert traces(tab, "regret")["This experiment"]["x"][-1] == 90

    api.call("DeleteExperiment", name=name)
    hurry_until(tab, "h1", "There is no such experiment")


def test_thousands_of_arms_are_paged_and_searched_below_the_control(tab, server, api, name):
    api.create(name, [f"Headline {number}" for number in range(4475)], control="Headline 999")
    api.select_many(name, 100)
    visit(tab, server, name)
    assert list(traces(tab, "share"))[10:] == ["All other arms"]
    tab.click("#next")
    expect(tab.locator(".pager")).to_contain_text("21–40 of 4,475")
    control = tab.locator("#arms tbody th").first
    expect(control).to_have_text("Headline 999 Control")
    tab.locator("#next").scroll_into_view_if_needed()
    expect(control).to_be_in_viewport()
    tab.fill("#search", "4474 HEAD")
    expect(tab.locator("#arms tbody th")).to_have_text(["Headline 999 Control", "Headline 4474"])
    tab.fill("#search", "<none>")
    expect(tab.get_by_text("No name matches “<none>”")).to_be_visible()


def test_back_retraces_pages_filters_and_searches(own_server, tab, name):
    # On a shared server, the paused row would wait to be read behind other tests' experiments.
    for number in range(55):
        own_server.api.create(f"{name}.{number:02}")
    own_server.api.call("PauseExperiment", name=f"{name}.54")
    tab.goto(f"{own_server.http_url}/?q={name}")
    hurry_until(tab, "tbody tr:first-child", "Paused")
    pager, rows = tab.locator(".pager"), tab.locator("tbody tr")
    for shown in ("26–50", "51–55"):
        tab.click("#next")
        expect(pager).to_contain_text(shown)
    tab.click("#state-paused")
    expect(rows).to_have_count(1)
    tab.locator("#search").press_sequentially("none")
    expect(rows).to_have_count(0)

    tab.go_back()
    expect(rows).to_have_count(1)
    expect(tab.locator("#search")).to_have_value(name)
    for shown in ("51–55", "26–50", "1–25"):
        tab.go_back()
        expect(pager).to_contain_text(f" {shown} of 55")
    tab.go_forward()
    expect(pager).to_contain_text("26–50")


def test_links_reach_any_name_under_a_proxys_sub_path(tab, server, api):
    root = f"{server.http_url}/tools/bandits/"

    def forward(route):
        assert route.request.url.startswith(root)
        url = route.request.url.replace(root, f"{server.http_url}/")
        route.fulfill(response=route.fetch(url=url))

    api.create("..")
    tab.route("**/*", forward)
    tab.goto(f"{root}?q=..")
    hurry_until(tab, "tbody th", "..")
    tab.get_by_role("link", name="..", exact=True).click()
    expect(tab.locator("h1")).to_have_text(".. Running")
    tab.get_by_role("link", name="All experiments").click()
    expect(tab).to_have_url(root)
    api.call("DeleteExperiment", name="..")


def test_outages_are_announced_and_leave_the_last_figures(tab, redis):
    with Server(redis.url) as server:
        tab.goto(server.http_url)
        expect(tab.get_by_text("No experiments yet")).to_be_visible()
        server.api.create("shop")
        server.api.select_many("shop", 7)
        hurry_until(tab, "tbody", "shop")
        tab.get_by_role("link", name="shop").click()
        expect(tab.locator("#totals dd").first).to_have_text("7")

        redis.kill()
        hurry_until(tab, "#outage", "Redis is not available. These figures are stale")
        expect(tab.locator("#totals dd").first).to_have_text("7")
        assert tab.request.get(tab.url).status == 503

        redis.start()
        wait_for(lambda: tab.request.get(f"{server.http_url}/healthz").ok)
        server.api.select("shop")
        hurry_until(tab, "#totals dt + dd", "8")
        expect(tab.locator("#outage")).to_be_hidden()

        server.kill()
        hurry_until(tab, "#outage", "The service is not answering. These figures are stale")
        expect(tab.locator("#totals dd").first).to_have_text("8")


def test_a_browser_needs_a_token_that_may_read(browser, tmp_path):
    viewers = tmp_path / "viewers"
    viewers.write_text("look")
    tokens = {
        "BANDITD_ADMIN_TOKEN": "rule",
        "BANDITD_CLIENT_TOKEN": "serve",
        "BANDITD_VIEWER_TOKEN_FILE": viewers,
    }
    with (
        Server(env=tokens) as server,
        Api(server.address, "rule") as api,
        new_tab(browser) as tab,
    ):
        api.create("shop")
        for path in ("/", "/experiment?name=shop", "/static/live.js"):
            for token, status in {"": 401, "guess": 401, "serve": 403, "rule": 200}.items():
                headers = {"Authorization": f"Bearer {token}"} if token else {}
                assert tab.request.get(server.http_url + path, headers=headers).status == status

        passwords = ["serve", "look"]
        answer_password_boxes(tab, passwords)
        assert visit(tab, server, "shop").ok
        assert not passwords, "the browser did not ask again after the client token"
        api.call("PauseExperiment", name="shop")
        hurry_until(tab, "h1", "Paused")

        viewers.write_text("")
        hurry_until(tab, "#outage", "Your token is no longer accepted")
