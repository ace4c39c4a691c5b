"""Giving an experiment traffic, and reading its page in a browser."""

import random
import threading
from collections import Counter
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import cycle

from tests.support.waiting import wait_for

PATIENCE_MS = 90_000  # a first page, in a cold browser on a busy machine, can take half a minute


def play(api, name, rates, batches=10, size=100):
    chance = random.Random(1)
    for _ in range(batches):
        decisions = api.select_many(name, size)
        api.report_many(name, [(d, float(chance.random() < rates[d.arm])) for d in decisions])


def play_exactly(api, name, rates, count):
    """Each arm's conversions come at even steps, so that chance has no say."""
    seen, rewards = Counter(), []
    for each in api.select_many(name, count):
        seen[each.arm] += 1
        rate, n = rates[each.arm], seen[each.arm]
        rewards.append((each, int(n * rate) - int((n - 1) * rate)))
    api.report_many(name, rewards)


def play_around(api, name, means, spread):
    """Each arm's rewards lie in turn above and below its mean, so that chance has no say."""
    rewards = {arm: cycle([mean - spread, mean + spread]) for arm, mean in means.items()}
    api.report_many(name, [(d, next(rewards[d.arm])) for d in api.select_many(name, 1000)])


def new_tab(browser, **options):
    tab = browser.new_page(**options)
    tab.set_default_timeout(PATIENCE_MS)
    return tab


def visit(tab, server, name):
    return tab.goto(f"{server.http_url}/experiment?name={name}")


def answer_password_boxes(tab, passwords, name="me"):
    """Takes the next of these each time that the browser asks."""
    devtools = tab.context.new_cdp_session(tab)

    def proceed(event):
        devtools.send("Fetch.continueRequest", {"requestId": event["requestId"]})

    def answer(event):
        typed = {"response": "ProvideCredentials", "username": name, "password": passwords.pop(0)}
        reply = {"requestId": event["requestId"], "authChallengeResponse": typed}
        devtools.send("Fetch.continueWithAuth", reply)

    devtools.on("Fetch.requestPaused", proceed)
    devtools.on("Fetch.authRequired", answer)
    devtools.send("Fetch.enable", {"handleAuthRequests": True})


@contextmanager
def site(folder):
    """Serves a folder, and yields its origin."""
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield f"http://localhost:{server.server_port}"
        finally:
            server.shutdown()


def traces(tab, chart):
    """The lines that plotly has drawn, by their names in the legend."""
    tab.wait_for_selector(f"#{chart}-chart .scatterlayer .trace", state="attached")
    data = tab.eval_on_selector(f"#{chart}-chart", "chart => chart.data")
    drawn = {line["line"]["color"]: line for line in data if "line" in line}
    drawn |= {line["fillcolor"][:7]: line for line in data if "stackgroup" in line}
    return {name: drawn[colour] for name, colour in colours(tab, f"#{chart} .legend li").items()}


def colours(tab, selector):
    read = "e => [e.querySelector('bdi').textContent, e.querySelector('rect').getAttribute('fill')]"
    return dict(tab.eval_on_selector_all(selector, f"all => all.map({read})"))


def point_at(tab, chart, place):
    """The readout, with the pointer at this share of the axis."""
    traces(tab, chart)
    figure = tab.locator(f"#{chart}-chart")
    figure.hover(position={"x": 46 + place * (figure.bounding_box()["width"] - 60), "y": 100})
    return figure.locator(".readout")


def hurry_until(tab, selector, text):
    """Refreshes the page without waiting for its timer."""

    def shown():
        tab.wait_for_timeout(200)
        tab.evaluate("refresh()")
        return text in " ".join(tab.locator(f"{selector}:visible").all_inner_texts())

    wait_for(shown, f"{text!r} in {selector}")


def assert_fits_every_screen(tab):
    for width in (360, 760, 1280):
        tab.set_viewport_size({"width": width, "height": 700})
        wait_for(lambda w=width: tab.evaluate("document.documentElement.scrollWidth") <= w)
        if width < 720:  # where rows are stacked, so that no table needs scrolling
            edges = tab.eval_on_selector_all(
                "td", "cells => cells.map(cell => cell.getBoundingClientRect().right)"
            )
            assert max(edges, default=0) <= width
