"""Pages of other origins, in Chromium."""

import pytest
from playwright.sync_api import expect

from tests.support.api import Api
from tests.support.http import path_of
from tests.support.release import ROOT
from tests.support.samples import aimed_at, samples
from tests.support.server import Server
from tests.support.waiting import wait_for
from tests.web.browsing import new_tab, site

CALL = """async ([url, body, options]) => {
    const headers = {"content-type": "application/json", ...options.headers};
    try {
        const response = await fetch(url, {method: "POST", body, ...options, headers});
        return [response.status, await response.text()];
    } catch {
        return [0, ""];
    }
}"""
FORM = """([url, start]) => {
    document.body.innerHTML = `<form method=post enctype=text/plain action="${url}">
        <input name='${start}' value='"}'></form>`;
    document.forms[0].submit();
}"""


@pytest.fixture
def page(browser):
    with new_tab(browser) as page:
        yield page


def test_the_manuals_page_selects_and_rewards(page, tmp_path):
    ((_, html),) = samples(ROOT / "docs/http.md", "html")
    with site(tmp_path) as origin, Server("memory://", "--cors-origin", origin) as server:
        patient = html.replace("1000", "60000")
        (tmp_path / "index.html").write_text(aimed_at(server, patient))
        page.goto(origin)
        expect(page.get_by_role("button")).to_have_text("Sign up")  # there is no experiment yet

        server.api.create("signup", ["Try it free", "Join"])
        for _ in range(2):
            page.reload()
            expect(page.get_by_role("button")).to_have_text("Try it free")
        page.get_by_role("button").click()
        wait_for(
            lambda: server.api.totals("signup") == {"Try it free": (1, 1, 1), "Join": (0, 0, 0)}
        )

        headers = {"authorization": "Bearer any", "connect-timeout-ms": "60000", "traceparent": "0"}
        call = [server.http_url + path_of("SelectArm"), '{"experiment": "x"}', {"headers": headers}]
        status, text = page.evaluate(CALL, call)
        assert (status, "EXPERIMENT_NOT_FOUND" in text) == (404, True)


BEACONS = """([url, body]) => {
    const blobs = ["application/json", ""].map(type => new Blob([body], {type}));
    return [body, ...blobs].every(each => navigator.sendBeacon(url, each));
}"""
SANDBOXED = """([url, body]) => new Promise(done => {
    const frame = Object.assign(document.createElement("iframe"), {sandbox: "allow-scripts"});
    const call = JSON.stringify([url, {method: "POST", mode: "no-cors", body}]);
    frame.srcdoc = `<script>fetch(...${call}).finally(() => parent.postMessage("", "*"))</script>`;
    window.onmessage = () => done();
    document.body.append(frame);
})"""


def test_beacons_count_from_a_named_origin_and_from_no_other(page, tmp_path):
    def finished():
        return page.evaluate("performance.getEntriesByType('resource').length")

    with (
        site(tmp_path) as origin,
        site(tmp_path) as other,
        Server("memory://", "--cors-origin", origin) as server,
    ):
        server.api.create("signup")
        url, body = server.http_url + path_of("SelectArm"), '{"experiment": "signup"}'
        page.goto(other)
        assert page.evaluate(BEACONS, [url, body])
        wait_for(lambda: finished() >= 3)
        with page.expect_navigation():
            page.evaluate(FORM, [url, '{"experiment": "signup", "unit": "'])
        assert "ORIGIN_FORBIDDEN" in page.content()
        page.goto(origin)
        page.evaluate(SANDBOXED, [url, body])  # whose origin is null
        assert server.api.audit("signup").rounds == 0

        assert page.evaluate(BEACONS, [url, body])
        wait_for(lambda: server.api.audit("signup").rounds == 3)


def test_the_manuals_beacon_is_recorded_as_its_page_closes_and_hides_its_referrer(page, tmp_path):
    ((_, script),) = samples(ROOT / "docs/http.md", "js")
    with site(tmp_path) as origin, Server("memory://", "--cors-origin", origin) as server:
        server.api.create("signup")
        server.api.select("signup", unit="ann")
        (tmp_path / "index.html").write_text(
            f'<meta name="referrer" content="no-referrer"><script>const unit = "ann";'
            f"onpagehide = () => {{ {aimed_at(server, script)} }}</script>"
        )
        page.goto(origin)
        page.goto(f"{origin}/elsewhere")
        wait_for(lambda: server.api.totals("signup")["a"] == (1, 1, 1))


def try_to_pause(page, url):
    """In each way that a page has. Gives the statuses that it could read."""
    body = '{"name": "signup"}'
    ways = [{}, {"credentials": "include"}, {"mode": "no-cors", "credentials": "include"}]
    ways += [{"headers": {"content-type": "text/plain"}}, {"referrerPolicy": "no-referrer"}]
    statuses = {page.evaluate(CALL, [url, body, way])[0] for way in ways}
    page.evaluate(BEACONS, [url, body])
    with page.expect_navigation():
        page.evaluate(FORM, [url, '{"name": "signup", "etag": "'])
    return statuses


def test_with_no_token_a_site_that_was_not_named_can_change_nothing(page, tmp_path):
    with site(tmp_path) as origin, Server() as server:
        before, url = server.api.create("signup"), server.http_url + path_of("PauseExperiment")
        page.goto(origin)
        assert try_to_pause(page, url) == {0}
        assert "ORIGIN_FORBIDDEN" in page.content()
        # To the browser, a site that has pointed its name at the service is of the same origin.
        page.goto(f"{server.http_url}/livez")
        assert try_to_pause(page, url) == {403}
        assert server.api.get("signup") == before
        assert f"refused a page of '{origin}', which is no --cors-origin" in server.log


def test_a_remembered_sign_in_authorises_no_write_even_from_a_named_origin(page, tmp_path):
    server = Server(env={"BANDITD_ADMIN_TOKEN": "secret"})
    with site(tmp_path) as origin:
        server.add_flags("--cors-origin", f"{origin},{server.http_url}")
        with server, Api(server.address, "secret") as api:
            before, url = api.create("signup"), server.http_url + path_of("PauseExperiment")
            page.goto(f"http://ann:secret@{server.http_address}/")
            assert page.goto(f"{server.http_url}/metrics").status == 200  # by the remembered one
            assert try_to_pause(page, url) == {401}
            page.goto(origin)
            assert try_to_pause(page, url) == {0, 401}
            assert api.get("signup") == before
