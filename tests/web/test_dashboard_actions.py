"""The dashboard's buttons: what each does, and who can set one off."""

import ssl
from base64 import b64encode
from http.client import HTTPSConnection
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from banditd import Client
from tests.support.certificates import write_certificates
from tests.support.http import post
from tests.support.server import Server
from tests.web.browsing import (
    answer_password_boxes,
    assert_fits_every_screen,
    hurry_until,
    new_tab,
    play_around,
    site,
    visit,
)

TOKENS = {f"BANDITD_{role.upper()}_TOKEN": role for role in ("admin", "viewer", "client")}
ODD = "<b>می‌خواهم</b> & \"50%\" +\xa0'x'"
PHONE = {"viewport": {"width": 360, "height": 640}, "is_mobile": True, "has_touch": True}


@pytest.fixture(scope="module")
def guarded():
    with Server(env=TOKENS) as server:
        yield server


@pytest.fixture
def bandit(server):
    with Client(server.address) as client:
        yield client


def confirm(tab, press="click"):
    getattr(tab.locator("dialog .primary"), press)()
    expect(tab.locator("dialog")).to_be_hidden()


def act(server, experiment, action="pause", headers=(), **query):
    query = {"name": experiment.name, "etag": experiment.etag, "action": action} | query
    return post(server, f"/action?{urlencode(query)}", **{"x_requested_with": "x", **dict(headers)})


def signed_in(name, token):
    return {"authorization": f"Basic {b64encode(f'{name}:{token}'.encode()).decode()}"}


@pytest.mark.parametrize("device", [{}, PHONE], ids=["desktop", "phone"])
def test_an_admin_runs_a_test_from_ramp_to_conclusion(browser, guarded, name, device):
    press = "tap" if device else "click"

    def do(button, state, arm=None, percent=None):
        before = bandit.get(name).etag
        getattr(tab.locator("#actions").get_by_role("button", name=button), press)()
        if arm:
            tab.locator("dialog select").select_option(arm)
        if percent:
            tab.locator("dialog [name=percent]").fill(percent)
        box = tab.locator("dialog").bounding_box()
        assert 0 <= box["x"] < box["x"] + box["width"] <= tab.viewport_size["width"]
        assert bandit.get(name).etag == before, "it did not wait to be confirmed"
        confirm(tab, press)
        expect(tab.locator("main")).to_contain_text(state)
        expect(tab.locator("[data-version]")).to_have_attribute(
            "data-version", bandit.get(name).etag
        )

    with Client(guarded.address, token="admin") as bandit, new_tab(browser, **device) as tab:
        bandit.create(name, ["a", "b", ODD], traffic_share=0.05)
        answer_password_boxes(tab, ["admin"], name="Zoë")
        visit(tab, guarded, name)
        do("Set traffic", "1.1% of traffic", percent="1.1")
        assert bandit.get(name).traffic_share == 0.011
        do("Pause", "Paused")
        do("Resume", "Running")
        do("Retire an arm", "Retired", arm=ODD)
        do("Conclude", "Everyone gets this", arm="b")
        assert bandit.select(name, timeout=30).arm == "b"
        do("Reopen", "Running")
        changes = bandit.changes(name)[1:]
        assert [arm.retired for arm in bandit.get(name).arms] == [False, False, True]
    kinds = "updated paused resumed arm_retired concluded resumed"
    assert [(each.kind.value, each.actor) for each in changes] == [
        (kind, "admin Zoë") for kind in kinds.split()
    ]


def test_the_next_step_is_a_button_that_the_keyboard_reaches_first(tab, server, api, bandit, name):
    def take_step(label):
        hurry_until(tab, "#verdict button", label)
        tab.locator("h1").focus()
        tab.keyboard.press("Tab")
        tab.keyboard.press("Enter")
        if label == "Set traffic":
            tab.keyboard.type("50")
        while tab.evaluate("document.activeElement.className") != "primary":
            tab.keyboard.press("Tab")
        tab.keyboard.press("Enter")
        expect(tab.locator("#done")).to_have_text("Done.")

    api.create(name, ["a", ODD, "c"], uniform_share=1)
    play_around(api, name, {"a": 0.5, ODD: 0.52, "c": 0.2}, spread=0.2)
    visit(tab, server, name)
    take_step("Retire c")
    api.update(name, traffic_share=0)
    take_step("Set traffic")
    api.call("PauseExperiment", name=name)
    take_step("Resume")
    api.update(name, traffic_share=1)
    for _ in range(8):
        play_around(api, name, {"a": 0.5, ODD: 0.52}, spread=0.2)
    api.update(name, description="so that no earlier audit is shown")
    take_step("Conclude on")

    expect(tab.locator("#verdict h2")).to_contain_text("nothing more to do")
    expect(tab.locator("#verdict button")).to_have_count(0)
    expect(tab.locator("h1")).to_be_focused()
    assert bandit.get(name).winner == ODD
    assert bandit.changes(name)[-1].actor == "admin (dashboard)"
    assert_fits_every_screen(tab)


def test_no_button_offers_to_retire_the_control(tab, server, api, name):
    api.create(name, "abc")
    decisions = api.select_many(name, 2000, exclude_arms=["a"])
    api.report_many(name, [(each, 0.5) for each in decisions])
    visit(tab, server, name)
    expect(tab.locator("#verdict h2")).to_contain_text("Make another arm the control")
    expect(tab.locator("#verdict button")).to_have_count(0)
    assert tab.locator("[data-question=retire] option").count() == 3


def test_escape_and_cancel_do_nothing_and_a_choice_is_needed(tab, server, api, name):
    etag = api.create(name).etag
    visit(tab, server, name)
    tab.locator("#switch").press("Enter")
    expect(tab.get_by_role("dialog", name=f"Pause {name}?")).to_be_visible()
    tab.keyboard.press("Enter")  # which is on Cancel
    expect(tab.locator("#switch")).to_be_focused()
    tab.click("#conclude")
    expect(tab.locator("dialog")).to_contain_text("No arm has been shown to be the best")
    tab.click("dialog .primary")
    tab.keyboard.press("Escape")
    hurry_until(tab, "h1", "Running")
    assert api.get(name).etag == etag


def test_a_change_made_while_the_question_is_open_refuses_the_action(tab, server, api, name):
    api.create(name)
    visit(tab, server, name)
    tab.click("#share")
    tab.fill("dialog [name=percent]", "30")
    etag = api.update(name, traffic_share=0.1).etag
    hurry_until(tab, "h1", "10% of traffic")
    expect(tab.locator("dialog [name=percent]")).to_have_value("30")
    tab.click("dialog .primary")
    expect(tab.locator("dialog .problem")).to_contain_text("has changed meanwhile")
    assert api.get(name).etag == etag

    tab.keyboard.press("Escape")
    tab.click("#share")
    expect(tab.locator("dialog [name=percent]")).to_have_value("10")
    tab.fill("dialog [name=percent]", "30")
    confirm(tab)
    assert api.get(name).traffic_share == 0.3


def test_an_action_that_gets_no_answer_says_so_and_can_be_sent_again(tab, server, api, name):
    api.create(name)
    visit(tab, server, name)
    tab.route("**/action?*", lambda route: route.abort(), times=1)
    tab.click("#switch")
    tab.click("dialog .primary")
    expect(tab.locator("dialog .problem")).to_contain_text("did not answer")
    confirm(tab)
    expect(tab.locator("h1")).to_contain_text("Paused")


def test_a_viewer_sees_no_button_and_only_the_admin_token_acts(browser, guarded, name):
    with Client(guarded.address, token="admin") as bandit, new_tab(browser) as tab:
        bandit.create(name, ["a", "b"])
        paused = bandit.pause(name)
        answer_password_boxes(tab, ["viewer"])
        visit(tab, guarded, name)
        expect(tab.locator("#verdict")).to_contain_text("Resume")
        expect(tab.locator("button, form[data-question]")).to_have_count(0)
        for token, status in {"": 401, "client": 401, "viewer": 403, "admin": 204}.items():
            assert bandit.get(name).etag == paused.etag
            assert act(guarded, paused, "resume", signed_in("ann", token)).status == status
        for bad in "a\nb", "x" * 129:
            refused = act(guarded, bandit.get(name), headers=signed_in(bad, "admin"))
            assert (refused.status, b"name given at sign-in" in refused.body) == (400, True)


@pytest.mark.parametrize(
    ("query", "words"),
    [
        ({"etag": ""}, "etag is missing"),
        ({"action": "delete"}, "use one of pause"),
        ({"name": "nobody"}, "no experiment"),
        ({"action": "retire", "arm": "a"}, "the control"),
        ({"action": "conclude"}, "winner"),
        *(
            ({"action": "share", "percent": bad}, "from 0 to 100")
            for bad in ("", "101", "-1", "nan", "sNaN", "1e999999999999999999999", "5,5")
        ),
    ],
)
def test_a_bad_action_is_refused_and_changes_nothing(server, api, name, query, words):
    experiment = api.create(name)
    refused = act(server, experiment, **query)
    assert (refused.status, words in refused.body.decode()) == (400, True), refused.body
    assert api.get(name).etag == experiment.etag


ATTEMPTS = """async (url) => {
    const headers = {"X-Requested-With": "fetch"}, post = {method: "POST", credentials: "include"};
    for (const more of [{headers}, {headers, mode: "no-cors"}, {}]) {
        await fetch(url, {...post, ...more}).catch(() => {});
    }
    navigator.sendBeacon(url);
    const frame = document.body.appendChild(document.createElement("iframe"));
    frame.src = url.replace("action", "experiment");
    await new Promise((loaded) => (frame.onload = loaded));
}"""
FORM = """(url) => {
    document.body.innerHTML = `<form method=post action="${url}"></form>`;
    document.forms[0].submit();
}"""


@pytest.mark.parametrize("tokens", [{}, TOKENS], ids=["open", "signed in"])
def test_no_other_sites_page_can_act_even_one_that_may_call(browser, tmp_path, tokens):
    with (
        site(tmp_path) as origin,
        Server("memory://", "--cors-origin", origin, env=tokens) as server,
        Client(server.address, token="admin") as bandit,
        new_tab(browser) as tab,
    ):
        experiment = bandit.create("shop", ["a", "b"])
        url = f"{server.http_url}/action?name=shop&action=pause&etag={experiment.etag}"
        answer_password_boxes(tab, ["admin"] * 9)
        visit(tab, server, "shop")
        for other in origin, origin.replace("localhost", "127.0.0.1"):
            tab.goto(other)
            tab.evaluate(ATTEMPTS, url)
            assert not tab.frames[1].locator("#actions").count()
            with tab.expect_navigation() as navigation:
                tab.evaluate(FORM, url)
            assert navigation.value.status == 403
        passed_on = signed_in("ann", "admin") | {"sec_fetch_site": "same-site"}
        assert act(server, experiment, headers=passed_on).status == 403
        assert tokens or act(server, experiment, headers={"host": "rebind.example"}).status == 403
        assert bandit.get("shop").etag == experiment.etag


def test_under_mutual_tls_an_action_needs_a_certificate_as_a_call_does(tmp_path):
    def send(verb, path, body=None):
        connection = HTTPSConnection(server.http_address, context=context, timeout=60)
        headers = {"X-Requested-With": "x", "Content-Type": "application/json"}
        connection.request(verb, path, body, headers)
        with connection.getresponse() as response:
            answer = response.status, response.read()
        connection.close()
        return answer

    folder = write_certificates(tmp_path)
    flags = ["--tls-cert", folder / "server.pem", "--tls-key", folder / "server.key"]
    context = ssl.create_default_context(cafile=folder / "ca.pem")
    path = "/action?name=shop&action=pause&etag=x"
    with Server("memory://", *flags, "--tls-client-ca", folder / "ca.pem") as server:
        assert send("POST", path)[0] == 403
        context.load_cert_chain(folder / "client.pem", folder / "client.key")
        assert b"there is no experiment" in send("POST", path)[1]
