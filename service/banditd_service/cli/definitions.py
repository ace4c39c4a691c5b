"""Experiments as files: what `apply` does with one, and how `show --toml` writes one.

A plan is the calls that take an experiment from what it is to what its file says. They are first
tried here, by the service's own rules. Each then carries the etag that the last one left, so none
overwrites a change by anyone else. A plan starts from the experiment as it is, so the next run
finishes one that was cut off.
"""

import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Any

import tomli_w

import banditd
from banditd._protobuf import decode, encode_experiment
from banditd.v1 import banditd_pb2 as pb
from banditd_service.cli.files.experiment import find_experiment_files, read_experiment_file
from banditd_service.cli.output import MOST_ROWS, print_json, print_rest, printable, say
from banditd_service.cli.output.experiments import EDIT_WARNING, IDLE_WEIGHTS_WARNING
from banditd_service.domain import errors, kinds, lifecycle
from banditd_service.domain.changes import FieldChange, describe, differences, implied_by_event
from banditd_service.domain.definition import as_stated, complete, with_defaults_of
from banditd_service.domain.errors import InvalidField, quote
from banditd_service.domain.experiment import Arm, Experiment, State
from banditd_service.domain.settings import settings_of
from banditd_service.rpc.messages import read_experiment, write
from banditd_service.stats.policies import POLICIES
from banditd_service.stats.wording import describe_guardrail

_SINGLE = [each for each in settings_of(Experiment) if type(each.kind) is not kinds.GroupList]
_LOST_RACE = errors.ConcurrentChange.reason, errors.ExperimentExists.reason

_Call = Callable[..., banditd.Experiment]  # which still lacks its `etag`


@dataclass(frozen=True)
class _Plan:
    wanted: Experiment  # as its file has it
    before: Experiment | None
    after: Experiment
    fields: Sequence[FieldChange]
    calls: Sequence[_Call]
    edited: Collection[str] = ()  # the arms whose payloads change
    warnings: Sequence[str] = ()
    restored: Sequence[FieldChange] = ()  # the traffic share, if it is lowered for the run

    @property
    def action(self) -> str:
        return "create" if self.before is None else "update" if self.fields else "none"


def apply_files(
    client: banditd.Client, paths: list[Path], *, is_check: bool, may_discard: bool, as_json: bool
) -> bool:
    """Says whether any experiment differed from its file."""
    plans, done = _plan_all(client, find_experiment_files(paths), may_discard), []
    try:
        for plan in plans:
            if plan.fields and not is_check:
                _carry_out(client, plan)
            done.append({"name": plan.after.name, "action": plan.action, "fields": plan.fields})
            if not as_json:
                _print_plan(plan, is_check)
    finally:
        if as_json:
            print_json(done)
    if not is_check:
        for plan in plans:
            _confirm(client, plan)
    return any(plan.fields for plan in plans)


def _plan_all(client: banditd.Client, files: Sequence[Path], may_discard: bool) -> list[_Plan]:
    """Exits if any file has a mistake, and names them all."""
    plans, problems = [], []
    file_of: dict[str, Path] = {}
    for file in files:
        culprit = ""  # the reader's errors name the file themselves
        try:
            arguments, culprit = read_experiment_file(file), f"{file}: "
            wanted = _from_arguments(arguments)
            if (first := file_of.setdefault(wanted.name, file)) != file:
                raise InvalidField(f"{first} defines {quote(wanted.name)} too; keep one")
            plans.append(plan := _plan(client, wanted))
            if plan.edited and not may_discard:
                _check_comparisons_kept(client, plan)
        except (errors.BanditError, banditd.InvalidArgument) as error:
            problems.append(printable(f"error: {culprit}{error}"))
    if problems:
        sys.exit("\n".join(problems))
    return plans


def _plan(client: banditd.Client, stated: Experiment) -> _Plan:
    name, live = stated.name, _live(client, stated.name)
    if live is None:
        create = [lambda etag: client.create(**_to_arguments(stated))]
        return _Plan(stated, None, stated, list(differences(None, stated)), create)
    wanted = with_defaults_of(live, stated)
    _check_fixed(live, wanted)
    warnings = []
    if wanted.auto_conclude and not live.auto_conclude and _was_reopened(client, name):
        wanted = replace(wanted, auto_conclude=None)  # or it would conclude on the same evidence
        warnings.append(
            "auto_conclude stays off, since the experiment was reopened; "
            "take it out of the file, or switch it on with `banditd update --auto-conclude`"
        )
    for arm in wanted.arms:
        if not arm.retired and (metric := (_find(live, arm.name) or arm).retired_for):
            warnings.append(
                f"{arm.name} stays retired, since it harmed {metric}; "
                "take it out of the file, or bring it back with `banditd add-arm`"
            )
    calls, after = _steps(client, live, wanted)
    after = complete(replace(after, traffic_share=wanted.traffic_share))

    # The traffic share falls before all else, and rises after it. With weights it falls to 0, since
    # an arm may be added before the weight that is to outweigh it.
    meanwhile = min(live.traffic_share, after.traffic_share)
    if len(calls) > 1 and any(arm.weight != 1 for arm in (*live.arms, *after.arms)):
        meanwhile = 0
    if meanwhile < live.traffic_share:
        calls.insert(0, partial(client.update, name, traffic_share=meanwhile))
    if meanwhile < after.traffic_share:
        calls.append(partial(client.update, name, traffic_share=after.traffic_share))
    restored = list(differences(replace(after, traffic_share=meanwhile), after))

    edited = _edits(live, wanted, "payload")
    warnings += [EDIT_WARNING] * bool(edited)
    fields = list(differences(live, after))
    return _Plan(stated, live, after, fields, calls, edited, warnings, restored)


def _steps(
    client: banditd.Client, live: Experiment, wanted: Experiment
) -> tuple[list[_Call], Experiment]:
    """The calls for all but the traffic share, and what they leave. Arms are added first and
    retired last, so that a new arm can replace the control."""
    calls: list[_Call] = []
    name, arguments, after = live.name, _to_arguments(wanted), live
    active = {arm.name: arm for arm in wanted.arms if not arm.retired}
    serving = {arm.name for arm in live.arms if not arm.retired}
    harmful = {arm.name for arm in live.arms if arm.retired_for}
    for arm in arguments["arms"]:
        if arm.name in active and arm.name not in serving and arm.name not in harmful:
            after, _ = lifecycle.add_arm(after, active[arm.name])
            calls.append(partial(client.add_arm, name, arm))
    complete(after)  # the service checks sizes now, before any payload has shrunk

    settings = {
        each.attribute: getattr(wanted, each.attribute)
        for each in _SINGLE
        if getattr(wanted, each.attribute) != getattr(live, each.attribute)
        and each.name != "traffic_share"
    }
    if set(wanted.metrics) != set(live.metrics):
        settings["metrics"] = wanted.metrics
    updated = [attribute.removesuffix("_ms") for attribute in settings]
    payloads, weights = _edits(after, wanted, "payload"), _edits(after, wanted, "weight")
    if updated or payloads or weights:
        settings["arms"] = [arm for arm in wanted.arms if arm.name in after.arm_index]
        mask = [*updated, "arms", "arms.weight"]
        after, _ = lifecycle.update(after, lifecycle.Update(mask, settings))
        # To `update`, None means "leave it" and False "off". Alpha goes with its policy.
        changed: dict[str, Any] = {
            key: False if arguments[key] is None and key != "alpha" else arguments[key]
            for key in updated
        }
        changed |= {"payloads": payloads or None, "weights": weights or None}
        calls.append(partial(client.update, name, **changed))

    for gone in (arm.name for arm in live.arms if arm.name in serving and arm.name not in active):
        if gone == live.winner:
            raise InvalidField(f"{quote(gone)} is the winner, which cannot be retired; put it back")
        after, _ = lifecycle.retire_arm(after, gone)
        calls.append(partial(client.retire_arm, name, gone))
    return calls, after


def _edits(live: Experiment, wanted: Experiment, attribute: str) -> dict[str, Any]:
    """The new value for each of the live arms that differs in it."""
    return {
        arm.name: value
        for arm in wanted.arms
        if (value := getattr(arm, attribute)) != getattr(_find(live, arm.name) or arm, attribute)
    }


def _was_reopened(client: banditd.Client, name: str) -> bool:
    """Whether that is what last switched `auto_conclude` off."""
    for change in reversed(client.changes(name)):
        if any(field.name == "auto_conclude" for field in change.fields):
            return change.kind is banditd.ChangeKind.RESUMED
    return False


def _check_comparisons_kept(client: banditd.Client, plan: _Plan) -> None:
    """Refuses a new payload for an arm with comparisons: undoing it would not bring them back."""
    control = plan.before and plan.before.control
    compared = {arm.name for arm in client.audit(plan.after.name).arms if arm.difference}
    for arm in plan.edited:
        if arm in compared or (compared and arm == control):
            raise InvalidField(
                f"a new payload for {quote(arm)} would discard its comparisons for good; "
                "add it as a new arm, or give --discard-comparisons"
            )


def _check_fixed(live: Experiment, wanted: Experiment) -> None:
    """Refuses a file that differs in settings which no call can change, and names them."""
    fixed = {
        each.attribute: getattr(wanted, each.attribute) for each in _SINGLE if not each.may_change
    }
    arms = tuple(replace(arm, prior=(_find(wanted, arm.name) or arm).prior) for arm in live.arms)
    problems = [
        f"{each.name} cannot change from {each.before or 'unset'} to {each.after or 'unset'}"
        for each in differences(live, replace(live, arms=arms, **fixed))
    ]
    kept = {metric.name for metric in wanted.metrics}
    problems += [f"metrics[{m.name}] cannot be removed" for m in live.metrics if m.name not in kept]
    if problems:
        raise InvalidField(
            f"{', and '.join(problems[:5])}; undo that, or give the experiment a new name"
        )


def _find(experiment: Experiment, name: str) -> Arm | None:
    return experiment.arms[experiment.arm_index[name]] if name in experiment.arm_index else None


def _carry_out(client: banditd.Client, plan: _Plan) -> None:
    calls, etag = list(plan.calls), plan.before and plan.before.etag
    while calls:
        try:
            etag = calls[0](etag=etag).etag
            del calls[0]
        except banditd.Conflict as conflict:
            if conflict.reason not in _LOST_RACE:
                raise
            rest = _rest_of(client, plan, len(calls))
            calls, etag = list(rest.calls), rest.before and rest.before.etag


def _rest_of(client: banditd.Client, plan: _Plan, calls_left: int) -> _Plan:
    """What is left to do after someone else's change. Another run with the same file makes the same
    calls, and so leaves fewer of them and no new difference. Any other change stops this run."""
    with suppress(errors.BanditError):
        rest = _plan(client, plan.wanted)
        if len(rest.calls) < calls_left and set(rest.fields) <= {*plan.fields, *plan.restored}:
            return rest
    raise _overtaken(plan)


def _confirm(client: banditd.Client, plan: _Plan) -> None:
    """Checks at the end of a run that nobody has changed the experiment since its last call."""
    live, meant = _live(client, plan.after.name), plan.after
    if not live or any(differences(live, replace(meant, state=live.state, winner=live.winner))):
        raise _overtaken(plan)


def _overtaken(plan: _Plan) -> errors.ConcurrentChange:
    return errors.ConcurrentChange(
        f"someone else changed {quote(plan.after.name)} during this run; "
        f"see `banditd history {plan.after.name}`, and apply again if your files still hold"
    )


def _live(client: banditd.Client, name: str) -> Experiment | None:
    try:
        return from_client(client.get(name))
    except banditd.NotFound:
        return None


def _print_plan(plan: _Plan, is_check: bool) -> None:
    done = {"create": "created", "update": "updated", "none": "unchanged"}[plan.action]
    would = "would be " if is_check and plan.fields else ""
    state = "" if plan.after.state is State.RUNNING else f", and stays {plan.after.state}"
    say(f"{plan.after.name}: {would}{done}{state}", "bold" if plan.fields else "")
    of_arms = [field for field in plan.fields if field.name.startswith("arms[")]
    others = [field for field in plan.fields if not field.name.startswith("arms[")]
    for field in (*others, *of_arms[:MOST_ROWS]):
        say(f"  {describe(field)}")
    print_rest(len(of_arms) - MOST_ROWS, "more arm change")
    known = plan.before.metrics if plan.before else ()
    for metric in plan.after.metrics:
        if metric.guardrail and metric not in known:
            say(f"  {metric.name} is {describe_guardrail(metric)}")
    are_weights_idle = plan.after.has_weights and not plan.after.uniform_share
    for warning in (*plan.warnings, *[IDLE_WEIGHTS_WARNING] * are_weights_idle):
        say(f"  {warning}", "yellow")


def as_toml_file(live: banditd.Experiment) -> str:
    """Without the settings that are at their defaults, or characters that steer a terminal."""
    experiment = from_client(live)
    table = _table(as_stated(experiment))
    if experiment.auto_conclude and not experiment.uniform_share:
        del table["auto_conclude"]["basis"]  # there is only one that it can be
    text = tomli_w.dumps(table)
    return "".join(
        char if char.isprintable() or char == "\n" else f"\\U{ord(char):08x}" for char in text
    )


def _table(group: Any) -> dict[str, Any]:
    return {
        each.name: _value(each.kind, value)
        for each in settings_of(group.__class__)
        if (value := getattr(group, each.attribute)) != each.default
        and each.name not in implied_by_event(group)
    }


def _value(kind: kinds.Kind, value: Any) -> object:
    match kind:
        case kinds.Group():
            return _table(value)
        case kinds.GroupList():
            return list(map(_table, value))
        case kinds.Duration() | kinds.Choice() | kinds.PolicyChoice():
            return kind.describe(value)
    return value


def _from_arguments(arguments: Mapping[str, Any]) -> Experiment:
    """What the service would make of the client's `create` with these. They go through the message
    that the call would carry, and so mean just the same."""
    settings = dict(arguments)
    return read_experiment(encode_experiment(settings.pop("name"), settings))


def _to_arguments(experiment: Experiment) -> dict[str, Any]:
    decoded = decode(banditd.Experiment, write(pb.Experiment, experiment))
    return {each.name: getattr(decoded, each.name) for each in settings_of(Experiment)}


def from_client(live: banditd.Experiment) -> Experiment:
    """Unchecked, since what is stored stands even if today's rules would refuse it."""
    kept = {name: getattr(live, name) for name in ("winner", "etag", "defaults_version")}
    created_ms = round(live.create_time.timestamp() * 1000)
    settings: Experiment = _in_domain(kinds.Group(Experiment), live)
    return replace(settings, state=State(live.state), create_time_ms=created_ms, **kept)


def _in_domain(kind: kinds.Kind, value: Any) -> Any:
    """The service's own value for one of the client's."""
    if value is None:
        return None
    if isinstance(value, StrEnum) and value.name == "UNKNOWN":
        raise errors.FormatTooNew(
            "the experiment has a setting from a later release; upgrade banditd"
        )
    match kind:
        case kinds.Duration():
            return value // timedelta(milliseconds=1)
        case kinds.Choice(members):
            return members(value)
        case kinds.PolicyChoice():
            return POLICIES[value.name.lower()]
        case kinds.GroupList(of):
            return tuple(_in_domain(kinds.Group(of), item) for item in value)
        case kinds.Group(of):
            parts = {
                each.attribute: _in_domain(each.kind, getattr(value, each.name))
                for each in settings_of(of)
            }
            return Arm(**parts, retired_for=value.retired_for) if of is Arm else of(**parts)
    return value
