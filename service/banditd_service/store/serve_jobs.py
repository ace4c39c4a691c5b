"""What goes into lua/serve.lua: settings, and jobs of checked items."""

import json
import random
from collections.abc import Sequence
from dataclasses import dataclass

from banditd_service.domain import buckets, checks, limits
from banditd_service.domain.errors import DecisionNotFound, InvalidField, quote
from banditd_service.domain.experiment import Experiment, State
from banditd_service.domain.traffic import Report, Select
from banditd_service.store.handle import Handle
from banditd_service.store.scripts import script

ANONYMOUS = "-"
REFUSED = "x"  # holds the place of an item that failed its checks

# A nonce need only differ from other calls': it is the signature that makes ids unguessable.
_NONCES = random.Random()


@dataclass(slots=True)
class Job:
    """Consecutive items of one kind that are remembered, or not, together."""

    kind: str  # "s" for selections, "r" for rewards
    memo: str
    fingerprint: str
    items: list[str]


def serve_settings(experiment: Experiment) -> str:
    rewards = experiment.rewards
    active = sum(not arm.retired for arm in experiment.arms)
    halted = {
        State.PAUSED: ("h", experiment.control),
        State.CONCLUDED: ("c", experiment.winner),
    }.get(experiment.state)
    settings = {
        "default": rewards.default,
        "offset": rewards.offset,
        "scale": rewards.scale,
        "bounded": rewards.sigma is None,
        "alpha": experiment.alpha or 0,
        "share": experiment.uniform_share,
        "odds": f"{_number(experiment.uniform_share)},{active}",  # what propensities follow from
        "halted": f"{halted[0]}{experiment.arm_index[halted[1]] + 1}" if halted else False,
        "window": experiment.reward_window_ms,
        "unit_ttl": experiment.unit_ttl_ms,
        "request_ttl": limits.REQUEST_ID_TTL_MS,
        "stretch": len(experiment.arm_changes),
        "bucket_share": buckets.SHARE_OF_AGE,
        "narrowest": buckets.NARROWEST_MS,
        "widest": buckets.widest_unsettled_ms(experiment),
    }
    return json.dumps(settings, separators=(",", ":"))


def select_item(handle: Handle, select: Select) -> str:
    item = _unit_item(handle, select.unit) if select.unit else ANONYMOUS
    if select.force_arm:
        return f"f{handle.experiment.find_active_arm('force_arm', select.force_arm) + 1}"
    return item


def report_item(handle: Handle, report: Report) -> str:
    decision_id, unit, reward = report.decision_id, report.unit, report.reward
    rewards = handle.experiment.rewards
    if reward is None:
        raise InvalidField("reward is missing; send a number, also when it is 0")
    checks.check_number("reward", reward, rewards.low, rewards.high)
    if unit:
        return f"{_unit_item(handle, unit)}={_number(reward)}"
    if not decision_id:
        raise InvalidField("decision_id and unit are both empty; send one of them")
    # The Python client's ids start with "<experiment>~", so that they stand alone.
    owner, _, bare_id = decision_id.rpartition("~")
    fields = handle.signer.read(bare_id)
    if fields is None or (bare_id != decision_id and owner != handle.experiment.name):
        raise DecisionNotFound(
            f"decision_id is {quote(decision_id)}, which this experiment did not issue; "
            "send an id from one of its selections, unchanged"
        )
    time_ms, nonce, round_, arm, uniform = fields
    if not round_:
        return f"i{arm}=0"
    return f"d{time_ms},{nonce},{round_},{arm},{uniform}={_number(reward)}"


def _unit_item(handle: Handle, unit: str) -> str:
    checks.check_size("unit", unit, limits.MAX_UNIT_BYTES)
    return "u" + handle.signer.digest(unit)


def _number(value: float) -> str:
    """The shortest text that reads back as the same number."""
    return str(int(value)) if value % 1 == 0 else repr(value)


async def serve(handle: Handle, jobs: Sequence[Job], seed: int) -> list[str]:
    """Answers to the first jobs, of which only the last may be short of items."""
    args: list[str | int] = [handle.serve_settings, _NONCES.getrandbits(32), seed]
    for job in jobs:
        args += (job.kind, job.memo, job.fingerprint, " ".join(job.items))
    return await handle.run(script("serve", handle.experiment.policy), args, durable=True)
