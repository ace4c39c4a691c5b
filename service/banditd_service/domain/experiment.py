"""An experiment's definition, with every default filled in. Times are in milliseconds."""

from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property

from banditd_service.domain.errors import InvalidField, WrongState, quote
from banditd_service.domain.limits import MAX_MAGNITUDE

DEFAULT_CONFIDENCE = 0.95


class Policy(StrEnum):
    """The value is what is stored, and names the policy's Python module and Lua file."""

    UCB1 = "ucb1"
    KL_UCB = "kl_ucb"
    IMED = "imed"
    THOMPSON = "thompson"


class State(StrEnum):
    RUNNING = "running"
    PAUSED = "paused"
    CONCLUDED = "concluded"


@dataclass(frozen=True, slots=True)
class Arm:
    name: str
    payload: str = ""
    retired: bool = False

    @property
    def size(self) -> int:
        return len(self.name.encode()) + len(self.payload.encode())


@dataclass(frozen=True, slots=True)
class Rewards:
    """What rewards look like: within [low, high], or unbounded with noise `sigma`.

    Formulas work on scaled rewards, (reward − offset) / scale. With `sigma`, `low` and `high`
    only keep sums from overflowing and mean nothing statistically.
    """

    low: float = 0.0
    high: float = 1.0
    default: float = 0.0
    sigma: float | None = None

    @classmethod
    def unbounded(cls, sigma: float, default: float) -> "Rewards":
        return cls(-MAX_MAGNITUDE, MAX_MAGNITUDE, default, sigma)

    @property
    def offset(self) -> float:
        return self.low if self.sigma is None else 0.0

    @property
    def scale(self) -> float:
        return self.high - self.low if self.sigma is None else self.sigma


@dataclass(frozen=True, slots=True)
class AutoConclude:
    confidence: float = DEFAULT_CONFIDENCE
    tolerance: float = 0.0
    min_duration_ms: int = 0


@dataclass(frozen=True, slots=True)
class ArmChange:
    """The arm at this index became active, or stopped being so."""

    arm: int
    active: bool


@dataclass(frozen=True)
class Experiment:
    """Arms are only ever appended, so an arm's index names it for the experiment's life."""

    name: str
    arms: tuple[Arm, ...]
    control: str
    policy: Policy
    alpha: float | None  # UCB1 only
    rewards: Rewards
    reward_window_ms: int
    unit_ttl_ms: int
    log_retention_ms: int
    uniform_share: float = 0.0
    auto_conclude: AutoConclude | None = None
    state: State = State.RUNNING
    winner: str = ""
    create_time_ms: int = 0
    etag: str = ""
    # Stretch s is the time, with a fixed set of active arms, after the first s of these.
    arm_changes: tuple[ArmChange, ...] = ()

    @cached_property
    def arm_index(self) -> dict[str, int]:
        return {arm.name: index for index, arm in enumerate(self.arms)}

    def find_arm(self, field: str, name: str) -> int:
        """The index of the arm that a request's field names."""
        if name not in self.arm_index:
            raise InvalidField(f"{field} is {quote(name)}, which is no arm; {self.arm_hint()}")
        return self.arm_index[name]

    def find_active_arm(self, field: str, name: str) -> int:
        index = self.find_arm(field, name)
        if self.arms[index].retired:
            raise WrongState(
                f"{field} is {quote(name)}, which is retired; add it again or name an active arm"
            )
        return index

    def arm_hint(self) -> str:
        shown = ", ".join(quote(arm.name) for arm in self.arms[:4])
        return f"use one of {shown}{', …' if len(self.arms) > 4 else ''}"
