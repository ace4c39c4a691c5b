"""Changes to a live experiment. Each returns the experiment after it, and its entry for the log."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from banditd_service.domain import checks, limits
from banditd_service.domain.definition import DEFAULT_LOG_RETENTION_MS
from banditd_service.domain.errors import (
    ArmExists,
    ArmNotFound,
    ConcurrentChange,
    InvalidField,
    WrongState,
    quote,
)
from banditd_service.domain.events import Change, ChangeKind
from banditd_service.domain.experiment import Arm, ArmChange, AutoConclude, Experiment, State

Changed = tuple[Experiment, Change]
Edit = Callable[[Experiment], Changed]

_UPDATABLE = ("arms", "control", "uniform_share", "auto_conclude", "log_retention")


@dataclass(frozen=True, slots=True)
class Update:
    """New values, of which only those named in `mask` apply."""

    mask: Sequence[str]
    etag: str = ""
    arms: Sequence[Arm] = ()
    control: str = ""
    uniform_share: float = 0.0
    auto_conclude: AutoConclude | None = None
    log_retention_ms: int | None = None

    def __post_init__(self) -> None:
        wrong = [path for path in self.mask if path not in _UPDATABLE]
        if wrong or not self.mask:
            problem = f"has {quote(wrong[0])}, which cannot be updated" if wrong else "is empty"
            raise InvalidField(f"update_mask {problem}; list some of {', '.join(_UPDATABLE)}")


def update(experiment: Experiment, new: Update) -> Changed:
    if new.etag and new.etag != experiment.etag:
        raise ConcurrentChange(
            f"etag is {quote(new.etag)}, but the experiment has changed since; read it again"
        )
    if "arms" in new.mask:
        arms = list(experiment.arms)
        for arm in new.arms:
            index = experiment.find_arm("arms[].name", arm.name)
            arms[index] = replace(arms[index], payload=arm.payload)
        experiment = replace(experiment, arms=tuple(arms))
    if "control" in new.mask:
        experiment = replace(experiment, control=new.control or experiment.arms[0].name)
    if "uniform_share" in new.mask:
        experiment = replace(experiment, uniform_share=new.uniform_share)
    if "auto_conclude" in new.mask:
        experiment = replace(experiment, auto_conclude=new.auto_conclude)
    if "log_retention" in new.mask:
        asked = new.log_retention_ms
        retention = DEFAULT_LOG_RETENTION_MS if asked is None else asked
        experiment = replace(experiment, log_retention_ms=retention)
    note = ", ".join(path for path in _UPDATABLE if path in new.mask)
    return experiment, Change(ChangeKind.UPDATED, note=note)


def add_arm(experiment: Experiment, arm: Arm) -> Changed:
    checks.check_arm_name("arm.name", arm.name)
    checks.check_size("arm.payload", arm.payload, limits.MAX_PAYLOAD_BYTES)
    if arm.retired:
        raise InvalidField("arm.retired is true; an added arm is active, so leave it unset")
    change = Change(ChangeKind.ARM_ADDED, arm.name)
    index = experiment.arm_index.get(arm.name, len(experiment.arms))
    if index < len(experiment.arms):
        known = experiment.arms[index]
        arm = replace(arm, payload=arm.payload or known.payload)
        if known == arm:
            return experiment, change
        if not known.retired:
            raise ArmExists(
                f"arm.name is {quote(arm.name)}, which is active with another payload; "
                "update the experiment to change a payload"
            )
    return _with_arm(experiment, index, arm), change


def retire_arm(experiment: Experiment, name: str) -> Changed:
    index = experiment.arm_index.get(name)
    if index is None:
        raise ArmNotFound(f"arm is {quote(name)}, which is no arm; {experiment.arm_hint()}")
    if name == experiment.control:
        raise WrongState(f"arm is {quote(name)}, the control; make another arm the control first")
    if name == experiment.winner:
        raise WrongState(f"arm is {quote(name)}, the winner; conclude on another arm first")
    arm = experiment.arms[index]
    if not arm.retired:
        experiment = _with_arm(experiment, index, replace(arm, retired=True))
    return experiment, Change(ChangeKind.ARM_RETIRED, name)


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
        raise WrongState(
            f"the experiment is concluded on {quote(experiment.winner)}; set reopen to run it again"
        )
    elif experiment.winner:
        return conclude(experiment, experiment.winner, note="resumed")
    return replace(experiment, state=State.RUNNING), Change(ChangeKind.RESUMED)


def conclude(experiment: Experiment, winner: str, note: str = "") -> Changed:
    experiment.find_active_arm("winner", winner)
    concluded = replace(experiment, state=State.CONCLUDED, winner=winner)
    return concluded, Change(ChangeKind.CONCLUDED, winner, note)
