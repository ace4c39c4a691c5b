"""One selection, reward or cancel on its way: from checked arguments to the caller's result.

An item is the fields of its request message. Once made it is sure to encode, and small enough
that it cannot spoil a batch.
"""

import os
from typing import Any, TypeAlias

from banditd._decisions import Decision, Outcome, Reason, Receipt
from banditd._errors import BanditError, invalid
from banditd._experiments import Arm
from banditd._messages import checks
from banditd._messages.decode import enum_reader, qualify
from banditd.v1 import banditd_pb2 as pb

Item: TypeAlias = dict[str, Any]

IGNORED = Receipt(Outcome.IGNORED, "", 0, 0.0)
_FALLBACK = "fallback"  # in place of the id that the service would have given
_PULLS = (Reason.POLICY, Reason.UNIFORM)

_reason = enum_reader(Reason, pb.Reason.DESCRIPTOR)
_outcome = enum_reader(Outcome, pb.Outcome.DESCRIPTOR)


def selection(
    experiment: object,
    unit: object,
    fallback: object,
    force_arm: object,
    request_id: object,
    exclude_arms: object,
    context: object,
) -> Item:
    item: Item = {"experiment": checks.name("experiment", experiment)}
    if unit is not None:
        item["unit"] = checks.unit(unit)
    if force_arm is not None:
        item["force_arm"] = checks.name("force_arm", force_arm)
    if request_id is not None:
        item["request_id"] = checks.name("request_id", request_id)
    if exclude_arms is not None:
        item["exclude_arms"] = checks.excluded_arms(exclude_arms)
    if context is not None:
        item["context"] = checks.context(context, beside=item.get("exclude_arms", ()))
    # Checked now, rather than in the outage that first needs it.
    if fallback is not None and not isinstance(fallback, (str, Arm)):
        raise checks.wrong_type("fallback", "an arm's name or an Arm", fallback)
    return item


def decision_reward(
    decision: object, reward: object, experiment: str | None, metric: object, event_id: object
) -> Item | None:
    """None for a fallback, which has nothing to credit."""
    target, report = _target(decision, experiment), _report(reward, metric, event_id)
    return target and target | report


def unit_reward(
    experiment: object, unit: object, reward: object, metric: object, event_id: object
) -> Item:
    return {
        "experiment": checks.name("experiment", experiment),
        "unit": checks.unit(unit),
        "request_id": new_request_id(),  # by a retry, the unit may have another decision
        **_report(reward, metric, event_id),
    }


def _report(reward: object, metric: object, event_id: object) -> Item:
    """It always has an event id, since a retry must not add to a sum again."""
    report: Item = {
        "reward": checks.number("reward", reward),
        "event_id": new_request_id()
        if event_id is None
        else checks.identifier("event_id", event_id),
    }
    if metric is not None:
        report["metric"] = checks.name("metric", metric)
    return report


def cancel(
    decision: object, experiment: str | None, unit: object, request_id: object
) -> Item | None:
    """None for a fallback, which was no pull."""
    if sum(target is not None for target in (decision, unit, request_id)) != 1:
        raise invalid(
            "Give one of a decision, unit= and request_id=; the last two with experiment=."
        )
    if decision is not None:
        target = _target(decision, experiment)
        return target and target | {"if_given_once": False}
    experiment = checks.name("experiment", experiment)
    if unit is not None:
        return {"experiment": experiment, "unit": checks.unit(unit), "if_given_once": False}
    return cancel_request(experiment, checks.name("request_id", request_id))


def cancel_request(experiment: str, request_id: str) -> Item:
    return {"experiment": experiment, "request_id": request_id, "if_given_once": False}


def cancel_unseen(item: Item, result: object) -> Item | None:
    """For an answer that came after its caller gave up, if nobody else can know of it."""
    if type(result) is not Decision or result.reason not in _PULLS or "request_id" in item:
        return None
    return {"experiment": result.experiment, "decision_id": result.id, "if_given_once": True}


def is_reward(item: Item) -> bool:
    return "reward" in item


def is_cancel(item: Item) -> bool:
    return "if_given_once" in item


def decision(item: Item, response: pb.SelectArmResponse) -> Decision:
    experiment = item["experiment"]
    return Decision(
        experiment,
        response.arm,
        response.payload,
        qualify(experiment, response.decision_id),
        response.round,
        _reason(response.reason),
        response.propensity if response.HasField("propensity") else None,
    )


def fallback_decision(experiment: str, fallback: str | Arm, error: BanditError) -> Decision:
    arm = fallback if isinstance(fallback, Arm) else Arm(fallback)
    return Decision(
        experiment,
        arm.name,
        arm.payload,
        qualify(experiment, _FALLBACK),
        round=0,
        reason=Reason.FALLBACK,
        is_fallback=True,
        error=error.reason,
    )


def receipt(_: Item, response: pb.ReportRewardResponse) -> Receipt:
    return Receipt(_outcome(response.outcome), response.arm, response.observations, response.mean)


def is_cancelled(_: Item, response: pb.CancelDecisionResponse) -> bool:
    return response.cancelled


def _target(decision: object, experiment: str | None) -> Item | None:
    if isinstance(decision, Decision):
        decision = decision.id
    elif not isinstance(decision, str):
        raise checks.wrong_type("decision", "a Decision or its id", decision)
    experiment, wire_id = _split(decision, experiment)
    if wire_id == _FALLBACK:
        return None
    return {
        "experiment": checks.name("experiment", experiment),
        "decision_id": checks.name("decision id", wire_id),
    }


def _split(decision_id: str, experiment: str | None) -> tuple[str, str]:
    """The experiment and the service's own id, from either form of id."""
    named, tilde, wire_id = decision_id.partition("~")
    if not tilde:
        if experiment is None:
            raise invalid(
                "The decision id does not name its experiment. Pass `Decision.id` unchanged, "
                "or give the experiment as well."
            )
        return experiment, decision_id
    if experiment not in (None, named):
        raise invalid(f"The decision is of experiment {named!r}, not {experiment!r}.")
    return named, wire_id


def new_request_id() -> str:
    """From the system's randomness, so that forked workers never repeat one another's."""
    return os.urandom(12).hex()
