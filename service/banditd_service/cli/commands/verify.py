"""`banditd verify`. What needs numpy is imported only when it runs."""

import math
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import chain
from typing import TYPE_CHECKING, Any

import typer

import banditd
from banditd_service.cli.commands.export import log_pages
from banditd_service.cli.options import Name
from banditd_service.cli.output import AsJson, plain, print_json, say
from banditd_service.domain import kinds
from banditd_service.domain.experiment import Experiment
from banditd_service.domain.settings import settings_of
from banditd_service.stats.wording import count

if TYPE_CHECKING:
    from banditd_service.cli.replay import Verified

_MOST_TRIES = 5


def verify(client: banditd.Client, name: Name, as_json: AsJson = False) -> None:
    """Replay the retained log, and check every decision and the totals."""
    from banditd_service.stats.verification import Mismatch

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
    for _ in range(_MOST_TRIES - 1):
        try:
            return _replay(client, name)
        except banditd.BanditError as error:
            if error.reason != "CURSOR_EXPIRED":
                raise
    return _replay(client, name)


def _replay(client: banditd.Client, name: str) -> tuple[banditd.Experiment, "Verified"]:
    from banditd_service.cli.replay import replay, too_new

    earlier = client.get(name)  # whose policy is the log's, unless the log says otherwise
    first = next(pages := log_pages(client, name))
    experiment = client.get(name)  # only now, so that it has every metric that the log has
    if earlier.policy is banditd.Policy.UNKNOWN:
        raise too_new()
    steering = {each: getattr(earlier, each) for each in ("policy", "alpha", "half_life")}
    as_logged = _in_domain(Experiment, replace(experiment, **steering))
    as_logged = replace(as_logged, create_time_ms=_ms(experiment.create_time))
    share_since_ms = _share_since_ms(client.changes(name))
    return experiment, replay(as_logged, chain([first], pages), share_since_ms)


def _share_since_ms(changes: Sequence[banditd.Change]) -> float:
    """After when the uniform share is known to be the present one. The log does not give it."""
    for change in reversed(changes):
        if change.kind is banditd.ChangeKind.CREATED:
            return -math.inf
        if change is changes[0] or any(field.name == "uniform_share" for field in change.fields):
            return _ms(change.time)
    return math.inf


def _in_domain(of: type, settings: object) -> Any:
    """The service's own value for one of the client's. Unchecked: what is stored is replayed."""
    return of(
        **{
            each.attribute: _value(each.kind, getattr(settings, each.name))
            for each in settings_of(of)
        }
    )


def _value(kind: kinds.Kind, value: Any) -> Any:
    match kind:
        case kinds.Duration():
            return None if value is None else value // timedelta(milliseconds=1)
        case kinds.Choice(members):
            return value and members(value)
        case kinds.PolicyChoice():
            from banditd_service.stats.policies import POLICIES

            return POLICIES[value.name.lower()]
        case kinds.Group(of):
            return value and _in_domain(of, value)
        case kinds.GroupList(of):
            return tuple(_in_domain(of, item) for item in value)
    return value


def _ms(time: datetime) -> int:
    return round(time.timestamp() * 1000)
