"""A shop that lets banditd choose which teapot to show. It goes on selling while banditd is down.

With a service running, at BANDITD_SERVER if not on the default port, run it from this folder:

    pip install flask gunicorn
    flask --app shop setup
    SOLD_OUT=iron gunicorn --workers 2 shop:app
"""

import os
from contextlib import suppress
from secrets import token_hex

from flask import Flask, make_response, render_template_string, request

from banditd import BanditError, Client, Metric

PAGE = """<!doctype html>
<title>Teapots</title>
<h1 data-reason="{{ decision.reason }}">A very good {{ decision.arm }} teapot</h1>
<form method="post" action="/buy">
  <button name="teapot" value="{{ decision.arm }}">Buy it for {{ prices[decision.arm] }}</button>
  <input type="hidden" name="order" value="{{ order }}">
</form>"""
PRICES = {"clay": 29.99, "glass": 45.00, "iron": 120.00}
SOLD_OUT = os.environ.get("SOLD_OUT", "").split()
# Among buyers only, so that no teapot is blamed for selling more.
REFUND = Metric("refund", event="refund", per_reward=True, lower_is_better=True, guardrail=True)

app = Flask(__name__)
bandit = Client(os.environ.get("BANDITD_SERVER", "localhost:50051"))


@app.cli.command()
def setup():
    """Create the experiment. The shop runs without it, and without banditd, on the fallback."""
    bandit.create(
        "teapot", [*PRICES], policy="top-two", reward_event="sale", reward_max=499, metrics=[REFUND]
    )


def visitor():
    return request.cookies.get("visitor", "")[:32] or token_hex(16)


@app.get("/")
def product():
    unit, in_stock = visitor(), [teapot for teapot in PRICES if teapot not in SOLD_OUT]
    if not in_stock:
        return "Sold out."
    decision = bandit.select("teapot", unit=unit, exclude_arms=SOLD_OUT, fallback=in_stock[0])
    page = render_template_string(PAGE, decision=decision, prices=PRICES, order=token_hex(8))
    response = make_response(page)
    response.set_cookie("visitor", unit, max_age=90 * 86_400, httponly=True, samesite="Lax")
    return response


@app.post("/login")
def login():
    """All of an account's devices become one customer. A real shop checks a password first."""
    with suppress(BanditError):
        bandit.link(request.form["account"], alias=visitor())
    return "Welcome back."


@app.post("/buy")
def buy():
    """Each order adds to its customer's sum once, however often the form is sent."""
    price, order = PRICES.get(request.form["teapot"]), request.form["order"][:32]
    if not (price and order):
        return "That is no order.", 400
    bandit.track_later(visitor(), "sale", price, event_id=order)
    return "Thank you!"


@app.post("/refund")
def refund():
    bandit.track_later(visitor(), "refund")
    return "We are sorry."
