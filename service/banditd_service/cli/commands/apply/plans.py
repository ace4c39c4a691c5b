"""The calls that take an experiment from what it is to what its file says.

They are first tried here, by the service's own rules. Each then carries the etag that the last one
left, so a change by anyone else stops the rest. They are worked out from the experiment as it
is, so the next run does what one that was cut off did not.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import banditd
from banditd_service.cli.definitions import from_arguments, from_service, to_arguments
from banditd_service.cli.files.experiment import read_experiment_file
from banditd_service.domain import errors, kinds, lifecycle
from banditd_service.domain.changes import FieldChange, differences
from banditd_service.domain.definition import complete, with_defaults_of
from banditd_service.domain.errors import InvalidField, quote
from banditd_service.domain.experiment import Arm, Experiment
from banditd_service.domain.settings import settings_of

_SINGLE = [each for each in settings_of(Experiment) if type(each.kind) is not kinds.GroupList]


@dataclass(frozen=True)
class Plan:
    before: Experiment | None
    after: Experiment
    fields: Sequence[FieldChange]
    # In this order, so that a new arm can become the control and the old control be retired.
    added: Sequence[str] = ()
    updated: Sequence[str] = ()  # settings
    payloads: dict[str, str] = field(default_factory=dict)
    retired: Sequence[str] = ()
    harmful: Sequence[Arm] = ()  # in the file, but retired by the service, which no file undoes

    @property
    def action(self) -> str:
        return "create" if self.before is None else "update" if self.fields else "none"


def plan_all(client: banditd.Client, files: Sequence[Path]) -> tuple[list[Plan], list[str]]:
    """The plans, and what is wrong with each file that has none."""
    plans, problems = [], []
    file_of: dict[str, Path] = {}
    for file in files:
        try:
            arguments = read_experiment_file(file)
            with _blaming(file):
                wanted = from_arguments(arguments)
                if (first := file_of.setdefault(wanted.name, file)) != file:
                    raise InvalidField(f"{first} defines {quote(wanted.name)} too; keep one")
                plans.append(_plan(_live(client, wanted.name), wanted))
        except InvalidField as problem:
            problems.append(str(problem))
    return plans, problems


def carry_out(client: banditd.Client, plan: Plan) -> None:
    try:
        if plan.fields:
            _send(client, plan)
    except banditd.Conflict as conflict:
        if conflict.reason in (errors.ConcurrentChange.reason, errors.ExperimentExists.reason):
            raise _overtaken(plan) from None
        raise


def confirm(client: banditd.Client, plan: Plan) -> None:
    """For the end of a run. Another may have changed what this one had done, or had left alone."""
    live, meant = _live(client, plan.after.name), plan.after
    if not live or any(differences(live, replace(meant, state=live.state, winner=live.winner))):
        raise _overtaken(plan)


def _overtaken(plan: Plan) -> errors.ConcurrentChange:
    return errors.ConcurrentChange(
        f"someone else changed {quote(plan.after.name)} during this run; "
        f"see `banditd history {plan.after.name}`, and apply again if your files still hold"
    )


@contextmanager
def _blaming(file: Path) -> Iterator[None]:
    try:
        yield
    except (errors.BanditError, banditd.InvalidArgument) as error:
        raise InvalidField(f"{file}: {error}") from None


def _live(client: banditd.Client, name: str) -> Experiment | None:
    try:
        return from_service(client.get(name))
    except banditd.NotFound:
        return None


def _plan(live: Experiment | None, wanted: Experiment) -> Plan:
    if live is None:
        return Plan(None, wanted, list(differences(None, wanted)))
    wanted = with_defaults_of(live, wanted)
    _check_fixed(live, wanted)
    active = {arm.name: arm for arm in wanted.arms if not arm.retired}
    after, serving = live, {arm.name for arm in live.arms if not arm.retired}

    harmful = {arm.name: arm for arm in live.arms if arm.retired_for and arm.name in active}
    added = [name for name in active if name not in serving and name not in harmful]
    for name in added:
        after, _ = lifecycle.add_arm(after, active[name])
    complete(after)  # the service checks each step, and payloads have yet to shrink

    settings = {
        each.attribute: getattr(wanted, each.attribute)
        for each in _SINGLE
        if getattr(wanted, each.attribute) != getattr(live, each.attribute)
    }
    if set(wanted.metrics) != set(live.metrics):
        settings["metrics"] = wanted.metrics
    updated = [attribute.removesuffix("_ms") for attribute in settings]
    edited = [arm for arm in wanted.arms if (_find(after, arm.name) or arm).payload != arm.payload]
    update = lifecycle.Update([*updated, "arms"], settings | {"arms": edited})
    after, _ = lifecycle.update(after, update)

    retired = [arm.name for arm in live.arms if arm.name in serving and arm.name not in active]
    for name in retired:
        if name == live.winner:
            raise InvalidField(f"{quote(name)} is the winner, which cannot be retired; put it back")
        after, _ = lifecycle.retire_arm(after, name)

    after, payloads = complete(after), {arm.name: arm.payload for arm in edited}
    fields = list(differences(live, after))
    return Plan(live, after, fields, added, updated, payloads, retired, list(harmful.values()))


def _check_fixed(live: Experiment, wanted: Experiment) -> None:
    """Names all that the file differs in, and that no call can change."""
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


def _send(client: banditd.Client, plan: Plan) -> None:
    name, arguments = plan.after.name, to_arguments(plan.after)
    if plan.before is None:
        client.create(**arguments)
        return
    etag, arms = plan.before.etag, {arm.name: arm for arm in arguments["arms"]}
    for arm in plan.added:
        etag = client.add_arm(name, arms[arm], etag=etag).etag
    if plan.updated or plan.payloads:
        # To `update`, None means "leave it" and False "off". Alpha goes with its policy.
        settings: dict[str, Any] = {
            key: False if arguments[key] is None and key != "alpha" else arguments[key]
            for key in plan.updated
        }
        etag = client.update(name, payloads=plan.payloads or None, etag=etag, **settings).etag
    for arm in plan.retired:
        etag = client.retire_arm(name, arm, etag=etag).etag
