"""`banditd verify`."""

from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING

import typer

import banditd
from banditd_service.cli.options.values import Name
from banditd_service.cli.output import AsJson, plain, print_json, say
from banditd_service.stats.wording import count

if TYPE_CHECKING:
    from banditd_service.stats.verification.replay import Verified

_MOST_TRIES = 5


def verify(client: banditd.Client, name: Name, as_json: AsJson = False) -> None:
    """Replay the retained log, and check every decision and the totals."""
    from banditd_service.stats.verification.replay import Mismatch

    try:
        experiment, result = _replay_ahead_of_trimming(client, name)
    except Mismatch as mismatch:
        if as_json:
            print_json({"ok": False, "round": mismatch.round, "problem": mismatch.problem})
        else:
            say(f"{name} differs at {mismatch}.", "bold red")
        raise typer.Exit(1) from None
    if as_json:
        return print_json({"ok": True, **plain(result)})
    if not result.decisions:
        return say(f"{name} is sound: its log holds no decisions, and adds up to the totals.")
    decisions = count(result.recomputed, "decision")
    checked = f"{decisions} that can be recomputed gave the policy's choice or a near tie"
    if experiment.policy is banditd.Policy.TOP_TWO:
        checked = f"{decisions} of the policy gave the leader or the challenger"
    cancels = f", {count(result.cancelled, 'cancel')}" if result.cancelled else ""
    return say(
        f"{name} is sound: rounds {result.first_round:,} to {result.last_round:,}{cancels} and "
        f"{count(result.rewards, 'reward')} add up to the totals, and the {checked}."
    )


def _replay_ahead_of_trimming(
    client: banditd.Client, name: str
) -> tuple[banditd.Experiment, "Verified"]:
    from banditd_service.cli.commands.verify.replaying import replay_log

    def replay() -> tuple[banditd.Experiment, "Verified"]:
        earlier = client.get(name)  # whose policy is the log's, unless the log says otherwise
        start = next(events := client.export(name))
        experiment = client.get(name)  # only now, so that it has every metric that the log has
        steering = {each: getattr(earlier, each) for each in ("policy", "alpha", "half_life")}
        as_logged, changes = replace(experiment, **steering), client.changes(name)
        return experiment, replay_log(as_logged, changes, chain([start], events))

    for _ in range(_MOST_TRIES - 1):
        try:
            return replay()
        except banditd.BanditError as error:
            if error.reason != "CURSOR_EXPIRED":
                raise
    return replay()
