"""Changes to a live experiment. Each returns the experiment after it, and its entry for the log."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from banditd_service.domain import errors
from banditd_service.domain.changes import Change, ChangeKind
from banditd_service.domain.errors import InvalidField, quote
from banditd_service.domain.experiment import Arm, ArmChange, Experiment, Metric, State
from banditd_service.domain.settings import Setting, check_settings, first_difference, settings_of

Changed = tuple[Experiment, Change]
Edit = Callable[[Experiment], Changed]

AFTER_A_PAUSE = "resumed"  # the note of a conclusion that only comes back into effect

_CHANGEABLE = {each.name: each for each in settings_of(Experiment) if each.may_change}
# Each of these paths changes one setting of the arms that are listed, and leaves the other alone.
_OF_ARMS = {"arms": "payload", "arms.weight": "weight"}
_PATHS = _CHANGEABLE | dict.fromkeys(_OF_ARMS, _CHANGEABLE["arms"])


@dataclass(frozen=True, slots=True)
class Update:
    """Sets what `mask` names to its value in `settings` or, where that has none, to its default."""

    mask: Sequence[str]
    settings: Mapping[str, Any]  # by attribute

    def __post_init__(self) -> None:
        wrong = [path for path in self.mask if path not in _PATHS]
        if wrong or not self.mask:
            problem = f"has {quote(wrong[0])}, which cannot be updated" if wrong else "is empty"
            raise InvalidField(f"update_mask {problem}; list some of {', '.join(_PATHS)}")

    @property
    def named(self) -> dict[str, Setting]:
        """The settings that the mask names."""
        return {each.name: each for path, each in _PATHS.items() if path in self.mask}


def update(experiment: Experiment, new: Update) -> Changed:
    named = new.named.values()
    values = {each.attribute: new.settings.get(each.attribute, each.default) for each in named}
    if "arms" in values:
        edited = [attribute for path, attribute in _OF_ARMS.items() if path in new.mask]
        values["arms"] = _edited_arms(experiment, values["arms"], edited)
    if "metrics" in values:
        values["metrics"] = _with_metrics(experiment, values["metrics"])
    if "policy" in values:
        # Parameters that the new policy does not take are unset, unless the update names them.
        for name in experiment.parameters.keys() - values["policy"].parameters.keys():
            values.setdefault(name, None)
    if "half_life_ms" in values:
        values["had_half_life"] = experiment.fades and values["half_life_ms"] is None
    note = ", ".join(path for path in _PATHS if path in new.mask)
    return replace(experiment, **values), Change(ChangeKind.UPDATED, note=note)


def _edited_arms(
    experiment: Experiment, edits: Sequence[Arm], attributes: Sequence[str]
) -> tuple[Arm, ...]:
    """All the arms. Each one that is listed takes these attributes from the list."""
    arms = list(experiment.arms)
    for edit in edits:
        index = experiment.find_arm("arms[].name", edit.name)
        arms[index] = replace(arms[index], **{each: getattr(edit, each) for each in attributes})
    return tuple(arms)


def _with_metrics(experiment: Experiment, listed: Sequence[Metric]) -> tuple[Metric, ...]:
    """All the metrics. A new one is appended, a known one is edited, and none is removed."""
    known = {metric.name: metric for metric in experiment.metrics}
    new = []
    for metric in listed:
        if metric.name not in known:
            new.append(metric)
        elif difference := first_difference(_edited(known[metric.name], metric), metric):
            raise InvalidField(
                f"metric {quote(metric.name)} exists with another definition ({difference}); "
                "repeat that, or add a metric of another name"
            )
        else:
            known[metric.name] = metric
    return *known.values(), *new


def _edited(metric: Metric, edit: Metric) -> Metric:
    attributes = (each.attribute for each in settings_of(Metric) if each.may_change)
    return replace(metric, **{each: getattr(edit, each) for each in attributes})


def add_arm(experiment: Experiment, arm: Arm) -> Changed:
    check_settings(arm, "arm.")
    if arm.retired:
        raise InvalidField("arm.retired is true; an added arm is active, so leave it unset")
    change = Change(ChangeKind.ARM_ADDED, arm.name)
    index = experiment.arm_index.get(arm.name, len(experiment.arms))
    if index < len(experiment.arms):
        known = experiment.arms[index]
        if arm.prior and arm.prior != known.prior:
            raise errors.ArmExists(
                f"arm.name is {quote(arm.name)}, which exists with another prior or none; "
                "leave the prior out, or use another name"
            )
        pardoned = tuple(filter(None, [*known.pardoned, known.retired_for]))
        payload = arm.payload or known.payload
        weight = known.weight if arm.weight == 1 else arm.weight
        arm = Arm(arm.name, payload, prior=known.prior, weight=weight, pardoned=pardoned)
        if known == arm:
            return experiment, change
        if not known.retired:
            raise errors.ArmExists(
                f"arm.name is {quote(arm.name)}, which is active with another payload or weight; "
                "update the experiment to change those"
            )
    return _with_arm(experiment, index, arm), change


def retire_arm(experiment: Experiment, name: str, guardrail: str = "") -> Changed:
    """`guardrail` is the metric that it harms, if that is why."""
    index = experiment.arm_index.get(name)
    if index is None:
        raise errors.ArmNotFound(f"arm is {quote(name)}, which is no arm; {experiment.arm_hint()}")
    if name == experiment.control:
        raise errors.WrongState(
            f"arm is {quote(name)}, the control; make another arm the control first"
        )
    if name == experiment.winner:
        raise errors.WrongState(f"arm is {quote(name)}, the winner; conclude on another arm first")
    arm = experiment.arms[index]
    if not arm.retired:
        experiment = _with_arm(experiment, index, replace(arm, retired=True, retired_for=guardrail))
    return experiment, Change(ChangeKind.ARM_RETIRED, name, guardrail and f"harms {guardrail}")


def _with_arm(experiment: Experiment, index: int, arm: Arm) -> Experiment:
    return replace(
        experiment,
        arms=(*experiment.arms[:index], arm, *experiment.arms[index + 1 :]),
        arm_changes=(*experiment.arm_changes, ArmChange(index, not arm.retired)),
    )


def pause(experiment: Experiment) -> Changed:
    return replace(experiment, state=State.PAUSED), Change(ChangeKind.PAUSED)


def resume(experiment: Experiment, reopen: bool) -> Changed:
    if experiment.winner and reopen:
        # Left on, the rule would conclude again at once, on the same evidence.
        experiment = replace(experiment, winner="", auto_conclude=None)
    elif experiment.state is State.CONCLUDED:
        raise errors.WrongState(
            f"the experiment is concluded on {quote(experiment.winner)}; set reopen to run it again"
        )
    elif experiment.winner:
        return conclude(experiment, experiment.winner, note=AFTER_A_PAUSE)
    return replace(experiment, state=State.RUNNING), Change(ChangeKind.RESUMED)


def conclude(experiment: Experiment, winner: str, note: str = "") -> Changed:
    experiment.find_active_arm("winner", winner)
    concluded = replace(experiment, state=State.CONCLUDED, winner=winner)
    return concluded, Change(ChangeKind.CONCLUDED, winner, note)
