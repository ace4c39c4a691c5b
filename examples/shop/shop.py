"""A shop that lets banditd choose its buy button. docs/client.md says how to run it."""

import os
import secrets

from flask import Flask, make_response, render_template_string, request

from banditd import Arm, Client, InvalidArgument

PAGE = """<!doctype html>
<title>Teapot</title>
<h1>A very good teapot</h1>
<form method="post" action="/buy">
  <input type="hidden" name="decision" value="{{ decision.id }}">
  <button>{{ decision.payload or decision.arm }}</button>
</form>
"""

app = Flask(__name__)
bandit = Client(os.environ.get("BANDITD_SERVER", "localhost:50051"))


@app.cli.command()
def setup():
    """Create the experiment. The shop runs without it, and without banditd, on the fallback."""
    arms = {"plain": "Buy", "urgent": "Buy it now", "gentle": "Put the kettle on"}
    bandit.create("buy-button", arms, policy="thompson")


@app.get("/")
def product():
    visitor = request.cookies.get("visitor", "")[:32] or secrets.token_hex(16)
    decision = bandit.select("buy-button", unit=visitor, fallback=Arm("plain", "Buy"))
    response = make_response(render_template_string(PAGE, decision=decision))
    response.set_cookie("visitor", visitor, max_age=90 * 86_400, httponly=True, samesite="Lax")
    return response


@app.post("/buy")
def buy():
    try:
        bandit.report_later(request.form.get("decision", ""), 1.0)
    except InvalidArgument:
        app.logger.info("A purchase came without a decision id.")
    return "Thank you!"
